"""A matrix in host memory."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.cpu.intrinsics.njit import Task
from tilequant_kernels.cpu.runtime import pool, thread_count
from tilequant_kernels.cpu.runtime.loader import address_of, compiled, host_isa, pack_job
from tilequant_kernels.jit.params import per_grid
from tilequant_kernels.layout.counting import ceil_div
from tilequant_kernels.storage.base import Band, Storage, bands, outer_scales, padded

from . import pack
from .layout import CACHE_LINE, Panels


def _aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(nbytes + CACHE_LINE, np.uint8)
    return raw[-address_of(raw) % CACHE_LINE :][:nbytes].view(dtype).reshape(shape)


class HostMatrix(Storage):
    """Holds the layout that `panels` describes."""

    device = "cpu"

    def __init__(self, scheme: Scheme, rows: int, columns: int) -> None:
        super().__init__(scheme, rows, columns)
        self.isa, steps = host_isa(), ceil_div(columns, STRAND)
        lanes = self.isa.panel_rows
        panels = ceil_div(rows, lanes)
        # The odd lines keep the streams out of each other's cache sets.
        stream_bytes = 4 * panels * steps * lanes + 5 * CACHE_LINE
        self._codes = _aligned_zeros((scheme.field.bits, stream_bytes), np.uint8)
        self._outer = _aligned_zeros((panels * lanes * bool(scheme.outer),), np.float32)
        self._grids = tuple(
            _aligned_zeros((panels, grid.width(steps * STRAND), lanes), grid.dtype)
            for grid in scheme.grids
        )
        inner = [self._grids[position] for position in scheme.inner]
        self.memory = self._codes, self._outer, self._grids
        self.panels = Panels(
            rows,
            columns,
            steps,
            address_of(self._codes),
            stream_bytes,
            address_of(self._outer),
            grids=per_grid([address_of(grid) for grid in inner]),
            widths=per_grid([grid.shape[1] for grid in inner]),
        )

    def write(self, first_row: int, band: Band) -> None:
        lanes, count = self.isa.panel_rows, len(band.codes)
        rows = np.arange(first_row, first_row + count)
        codes = padded(band.codes, 1, STRAND)
        self._transfer(pack.write_codes, self.scheme.field.bits, rows, codes)
        panels = ceil_div(count, lanes)
        for target, grid in zip(self._grids, band.grids, strict=True):
            lines = padded(grid, lanes, 1).reshape(panels, lanes, grid.shape[1]).swapaxes(1, 2)
            target[first_row // lanes :][:panels, : grid.shape[1]] = lines
        if self.scheme.outer:
            self._outer[first_row:][:count] = outer_scales(self.scheme, band.grids)
        self.hazards = self.hazards.including(self.scheme, band)

    def read(self, rows: np.ndarray) -> Band:
        codes = np.empty((len(rows), self.panels.steps * STRAND), np.uint8)
        self._transfer(pack.read_codes, self.scheme.field.bits, rows, codes)
        panel, lane = np.divmod(rows, self.isa.panel_rows)
        grids = (
            stored[panel, : grid.width(self.columns), lane]
            for stored, grid in zip(self._grids, self.scheme.grids, strict=True)
        )
        return Band(codes[:, : self.columns], tuple(grids))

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
        job = pack.Transfer(self.panels, len(rows), address_of(indices), address_of(plain))
        entry = compiled(make, pack.NO_TRANSFER, option, self.isa)
        pool.run(entry, pack_job(job), ceil_div(len(rows), pack.ROWS_PER_TASK), thread_count.count)
