"""A matrix in host memory."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from tilequant_kernels.codec.scheme import ScaleTensor, Scheme
from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.cpu.intrinsics.njit import Task
from tilequant_kernels.cpu.runtime import pool, thread_count
from tilequant_kernels.cpu.runtime.loader import address_of, compiled, host_isa, pack_params
from tilequant_kernels.jit.params import per_scale_tensor
from tilequant_kernels.layout.bit_maps import CODES
from tilequant_kernels.layout.counting import ceil_div
from tilequant_kernels.layout.fields import Float, Fp8, Quant
from tilequant_kernels.layout.numbers import E4M3
from tilequant_kernels.storage.base import TAME_SCALE, Band, Storage, bands
from tilequant_kernels.storage.repacking import Pass, RawArray, passes

from . import pack, repack
from .layout import CACHE_LINE, PackedWeights, lanes_of, panel_fact, strand_of

_PIECE_BYTES = 2 << 20


def _aligned(shape: tuple[int, ...], dtype: Any, zeroed: bool) -> np.ndarray:
    nbytes = prod(shape) * np.dtype(dtype).itemsize
    raw = (np.zeros if zeroed else np.empty)(nbytes + CACHE_LINE, np.uint8)
    return raw[-address_of(raw) % CACHE_LINE :][:nbytes].view(dtype).reshape(shape)


def _largest_scale(scales: ScaleTensor, stored: np.ndarray) -> float:
    """The largest magnitude other than NaN, or 0 for a type whose numbers are all tame."""
    if not isinstance(scales.field, Float | Fp8) or scales.field.format.largest <= TAME_SCALE:
        return 0
    # A float's bits sort as its magnitude does, so only the largest of each sign needs decoding.
    signed = stored.view(f"i{stored.itemsize}")
    ends = np.array([stored.max(initial=0), signed.max(initial=0)], stored.dtype)
    if not np.isnan(peak := float(abs(scales.decode(ends)).max())):
        return peak
    return max(
        float(np.fmax.reduce(abs(scales.decode(panel)), None, initial=0)) for panel in stored
    )


def _run_in_pieces(raw: RawArray, work: Pass, panels: repack.Panels, threads: int) -> bool:
    """Any rows of a column-major file touch all of its pages, so it is forgotten by columns."""
    if not raw.is_column_major:
        return repack.run(raw, work, panels, threads)
    has_nan = False
    for piece in work.pieces(ceil_div(raw.words.nbytes, _PIECE_BYTES) or 1):
        has_nan |= repack.run(raw, piece, panels, threads)
        raw.forget(raw.words[:, piece.words])
    return has_nan


class HostMatrix(Storage):
    """Holds the panels that `layout.py` describes."""

    device = "cpu"
    gap = 0  # the unused rows that are stored between two matrices of a stack

    def __init__(self, scheme: Scheme, rows: int, columns: int, zeroed: bool = False) -> None:
        super().__init__(scheme, rows, columns)
        lanes = lanes_of(rows, columns, host_isa().nr)
        self.isa = replace(host_isa(), is_narrow=True) if lanes < host_isa().nr else host_isa()
        self.fact = panel_fact(scheme, rows, columns, self.isa.nr)
        self.buffers = {name: _aligned(*one, zeroed) for name, one in self.fact.buffers.items()}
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
        # Writing rows fills whole lines. Only what follows the last line needs zeros.
        codes[:, ceil_div(rows, lanes) * self.packed.steps * lanes :] = 0
        self._channel_scales[rows:] = 0
        for stored, length in zip(self._scale_tensors, self.fact.lengths[1:], strict=True):
            stored[:, length:] = 0
        line_bytes = 4 * lanes
        streams = [
            (address_of(one), self.packed.steps * line_bytes, line_bytes, 4) for one in codes
        ]
        others = [(address_of(one), *one.strides[:2], one.itemsize) for one in self._scale_tensors]
        # For each stream and scale tensor: its address, then a panel's, line's and lane's bytes.
        self.targets = np.array(streams + others, np.int64)

    def write(self, first_row: int, band: Band) -> None:
        self.fact.require_band(first_row, band)
        arrays = [RawArray.of(*pair) for pair in enumerate((band.codes, *band.scale_tensors))]
        self._repack(first_row, arrays, thread_count.count)

    def repack(self, first_row: int, arrays: Sequence[RawArray], threads: int) -> None:
        self.fact.require_raw(first_row, arrays)
        self._repack(first_row, arrays, threads)

    def _repack(self, first_row: int, arrays: Sequence[RawArray], threads: int) -> None:
        nr, strand, lengths = self.isa.nr, strand_of(self.scheme.field.bits), self.fact.lengths
        panels = repack.Panels(address_of(self.targets), first_row // nr, self.packed.lanes, nr)
        for raw in map(RawArray.addressable, arrays):
            for work in passes(raw, lengths, strand):
                has_nan = _run_in_pieces(raw, work, panels, threads)
                if has_nan and CODES in raw.bit_map.arrays and self.scheme.field == Quant(E4M3):
                    self.range_flags = self.range_flags._replace(nan_codes=True)

    def finish(self) -> None:
        pairs = list(zip(self.scheme.scale_tensors, self._scale_tensors, strict=True))
        products = self._channel_scales[: self.rows]
        products[:] = 1
        with np.errstate(over="ignore", invalid="ignore"):
            for scales, stored in (pairs[position] for position in self.scheme.channel_scales):
                products *= scales.decode(stored[:, 0].reshape(-1)[: self.rows])
        peaks = [_largest_scale(*pairs[position]) for position in self.scheme.group_scales]
        self.range_flags = self.range_flags._replace(largest_scale=max([TAME_SCALE, *peaks]))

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

    def gathered(self, rows: np.ndarray) -> Storage:
        """One panel's worth, such as a token's embedding, goes straight from lane to lane."""
        if not 0 < len(rows) <= self.isa.nr:
            return super().gathered(rows)
        self.fact.require_rows(rows)
        new = HostMatrix(self.scheme, len(rows), self.columns, zeroed=True)
        panel, lane = np.divmod(rows, self.isa.nr)
        new._lines()[:, 0, :, : len(rows)] = self._lines()[:, panel, :, lane].transpose(1, 2, 0)
        lengths = self.fact.lengths[1:]
        for old, held, length in zip(self._scale_tensors, new._scale_tensors, lengths, strict=True):
            held[0, :length, : len(rows)] = old[panel, :length, lane].T
        new.range_flags = self.range_flags
        new.finish()
        return new

    def _lines(self) -> np.ndarray:
        """The codes, as [strand words, panels, steps, lanes]."""
        codes = self.buffers["codes"]
        shape = ceil_div(self.rows, self.isa.nr), self.packed.steps, self.packed.lanes
        return codes[:, : prod(shape)].reshape(len(codes), *shape)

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
