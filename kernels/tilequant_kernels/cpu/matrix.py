"""A matrix in host memory, and the launch of a product on it."""

import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import threads
from ..jobs import per_grid
from ..layout.axes import M, N
from ..layout.packing import ceil_div, round_up
from ..layout.scheme import Scheme
from ..plan import Plan
from ..storage import Band, Storage, bands, outer_scales, padded
from ..strands import STRAND
from . import activations, loops, pool, transfer
from .isa import ByteLevels, Dot
from .jit import Address, Task
from .native import compiled, host_isa, pack_job
from .panels import Panels

_CACHE_LINE = 64


def address_of(array: np.ndarray) -> Address:
    return array.ctypes.data


def _aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(nbytes + _CACHE_LINE, np.uint8)
    return raw[-address_of(raw) % _CACHE_LINE :][:nbytes].view(dtype).reshape(shape)


class HostMatrix(Storage):
    """Holds the layout that `panels` describes."""

    device = "cpu"

    def __init__(self, scheme: Scheme, rows: int, columns: int) -> None:
        super().__init__(scheme, rows, columns)
        self.isa, steps = host_isa(), ceil_div(columns, STRAND)
        lanes = self.isa.panel_rows
        panels = ceil_div(rows, lanes)
        # The odd lines keep the streams out of each other's cache sets.
        stream_bytes = 4 * panels * steps * lanes + 5 * _CACHE_LINE
        self._codes = _aligned_zeros((scheme.field.bits, stream_bytes), np.uint8)
        self._outer = _aligned_zeros((panels * lanes * bool(scheme.outer),), np.float32)
        self._grids = tuple(
            _aligned_zeros((panels, grid.width(steps * STRAND), lanes), grid.dtype)
            for grid in scheme.grids
        )
        inner = [self._grids[position] for position in scheme.inner]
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
        self._transfer(transfer.write_codes, self.scheme.field.bits, rows, codes)
        panels = ceil_div(count, lanes)
        for target, grid in zip(self._grids, band.grids, strict=True):
            lines = padded(grid, lanes, 1).reshape(panels, lanes, grid.shape[1]).swapaxes(1, 2)
            target[first_row // lanes :][:panels, : grid.shape[1]] = lines
        if self.scheme.outer:
            self._outer[first_row:][:count] = outer_scales(self.scheme, band.grids)
        self.hazards = self.hazards.including(self.scheme, band)

    def read(self, rows: np.ndarray) -> Band:
        codes = np.empty((len(rows), self.panels.steps * STRAND), np.uint8)
        self._transfer(transfer.read_codes, self.scheme.field.bits, rows, codes)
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
            rows = np.arange(band.start, band.stop)
            self._transfer(transfer.read_values, self.scheme, rows, values)
            if dtype != np.float32:
                with np.errstate(over="ignore", invalid="ignore"):
                    out[band] = values
        return out.reshape(shape).transpose(axes)

    def bind(self, plan: Plan) -> "HostProduct":
        return HostProduct(self.panels, plan)

    def _transfer(
        self, make: Callable[..., Task], option: Any, rows: np.ndarray, plain: np.ndarray
    ) -> None:
        indices = np.ascontiguousarray(rows, np.int64)
        job = transfer.Transfer(self.panels, len(rows), address_of(indices), address_of(plain))
        entry = compiled(make, transfer.NO_TRANSFER, option, self.isa)
        pool.run(entry, pack_job(job), ceil_div(len(rows), transfer.ROWS_PER_TASK), threads.count)


class HostProduct:
    """A plan, compiled and bound to a matrix. Calling it costs little more than the kernels."""

    _ADDRESSES = struct.Struct("4q")  # the last fields of `activations.Product`

    def __init__(self, panels: Panels, plan: Plan) -> None:
        scheme, field, isa = plan.scheme, plan.field, host_isa()
        levels = ByteLevels.of(scheme, field) if plan.activations == "int8" else None
        rounding: tuple[int, Dot | None, float]
        if levels:
            rounding = isa.int8_rows, Dot.of(isa, scheme, levels), levels.unit * scheme.unit
            make = loops.multiply_int8
        else:
            rounding, make = (isa.float_rows, None, 1.0), loops.multiply_float
        record = activations.Record.of(scheme, rounded=levels is not None)
        self._pack = compiled(activations.pack_strips, activations.NO_PRODUCT, record, *rounding)
        self._multiply = compiled(make, activations.NO_PRODUCT, scheme, field, isa)

        m, task = plan.partitioning.space.size(M), plan.partitioning.tile(1)
        self._strips, self._tasks = ceil_div(m, rounding[0]), plan.partitioning.workers
        self._threads, self._padded_n = plan.tuning, round_up(panels.rows, isa.panel_rows)
        self._record_bytes = m * panels.steps * record.nbytes
        self._head = pack_job((panels, m, task.size(M), task.size(N) // isa.panel_rows))

    def from_host(self, x: np.ndarray, bias: np.ndarray | None, out: np.ndarray) -> None:
        """`x` and `out` are contiguous float32 of the planned shapes. They may overlap."""
        records = np.empty(self._record_bytes, np.uint8)
        bias_address = 0
        if bias is not None:
            whole_panels = np.zeros(self._padded_n, np.float32)
            whole_panels[: len(bias)] = bias
            bias_address = address_of(whole_panels)
        addresses = address_of(x), bias_address, address_of(records), address_of(out)
        job = self._head + self._ADDRESSES.pack(*addresses)
        pool.run(self._pack, job, self._strips, self._threads)
        pool.run(self._multiply, job, self._tasks, self._threads)
