"""A matrix in host memory."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.cpu.intrinsics.njit import Task
from tilequant_kernels.cpu.runtime import pool, thread_count
from tilequant_kernels.cpu.runtime.loader import address_of, compiled, host_isa, pack_params
from tilequant_kernels.jit.params import per_scale_tensor
from tilequant_kernels.layout.counting import ceil_div
from tilequant_kernels.storage.base import Band, Storage, bands, channel_scale_product, padded

from . import pack
from .layout import CACHE_LINE, PackedWeights, lanes_of, panel_fact


def _aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(nbytes + CACHE_LINE, np.uint8)
    return raw[-address_of(raw) % CACHE_LINE :][:nbytes].view(dtype).reshape(shape)


class HostMatrix(Storage):
    """Holds the panels that `layout.py` describes."""

    device = "cpu"

    def __init__(self, scheme: Scheme, rows: int, columns: int) -> None:
        super().__init__(scheme, rows, columns)
        lanes = lanes_of(rows, columns, host_isa().nr)
        self.isa = replace(host_isa(), is_narrow=lanes < host_isa().nr)
        self.fact = panel_fact(scheme, rows, columns, self.isa.nr)
        self.buffers = {name: _aligned_zeros(*one) for name, one in self.fact.buffers.items()}
        codes, self._channel_scales, *self._scale_tensors = self.buffers.values()
        group_scales = [self._scale_tensors[position] for position in scheme.group_scales]
        self.packed = PackedWeights(
            rows,
            columns,
            steps=ceil_div(columns, STRAND),
            lanes=lanes,
            codes=address_of(codes),
            stream_bytes=self.fact.buffers["codes"].nbytes // len(codes),
            channel_scales=address_of(self._channel_scales),
            scale_tensors=per_scale_tensor([address_of(scales) for scales in group_scales]),
            widths=per_scale_tensor([scales.shape[1] for scales in group_scales]),
        )

    def write(self, first_row: int, band: Band) -> None:
        self.fact.require_band(first_row, band)
        nr, lanes, count = self.isa.nr, self.packed.lanes, len(band.codes)
        rows = np.arange(first_row, first_row + count)
        codes = padded(band.codes, 1, STRAND)
        self._transfer(pack.write_codes, self.scheme.field.bits, rows, codes)
        panels = ceil_div(count, nr)
        for target, scales in zip(self._scale_tensors, band.scale_tensors, strict=True):
            lines = padded(scales, lanes, 1).reshape(panels, lanes, scales.shape[1]).swapaxes(1, 2)
            target[first_row // nr :][:panels, : scales.shape[1]] = lines
        if self.scheme.channel_scales:
            self._channel_scales[first_row:][:count] = channel_scale_product(
                self.scheme, band.scale_tensors
            )
        self.range_flags = self.range_flags.including(self.scheme, band)

    def read(self, rows: np.ndarray) -> Band:
        self.fact.require_rows(rows)
        codes = np.empty((len(rows), self.packed.steps * STRAND), np.uint8)
        self._transfer(pack.read_codes, self.scheme.field.bits, rows, codes)
        panel, lane = np.divmod(rows, self.isa.nr)
        scale_tensors = (
            stored[panel, : scales.width(self.columns), lane]
            for stored, scales in zip(self._scale_tensors, self.scheme.scale_tensors, strict=True)
        )
        return Band(codes[:, : self.columns], tuple(scale_tensors))

    def dequantize(self, shape: tuple[int, ...], axes: tuple[int, ...], dtype: np.dtype) -> Any:
        out = np.empty((self.rows, self.columns), dtype)
        for band in [slice(0, self.rows)] if dtype == np.float32 else bands(*out.shape):
            values = out[band] if dtype == np.float32 else np.empty(out[band].shape, np.float32)
            self.pick(np.arange(band.start, band.stop), values)
            if dtype != np.float32:
                with np.errstate(over="ignore", invalid="ignore"):
                    out[band] = values
        return out.reshape(shape).transpose(axes)

    def pick(self, rows: np.ndarray, out: np.ndarray, stream: int = 0) -> None:
        self._transfer(pack.read_values, self.scheme, rows, out)

    def like(self, scheme: Scheme, rows: int, columns: int) -> Storage:
        return HostMatrix(scheme, rows, columns)

    def _transfer(
        self, make: Callable[..., Task], option: Any, rows: np.ndarray, plain: np.ndarray
    ) -> None:
        indices = np.ascontiguousarray(rows, np.int64)
        params = pack.PackParams(self.packed, len(rows), address_of(indices), address_of(plain))
        entry = compiled(make, pack.NO_PACK_PARAMS, option, self.isa)
        pool.run(
            entry, pack_params(params), ceil_div(len(rows), pack.ROWS_PER_TASK), thread_count.count
        )
