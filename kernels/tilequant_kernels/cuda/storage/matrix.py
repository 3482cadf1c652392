"""A matrix in a GPU's memory."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.cuda.intrinsics.portable import KINDS
from tilequant_kernels.cuda.runtime.current import runtime
from tilequant_kernels.cuda.runtime.kernel import Allocation
from tilequant_kernels.cuda.runtime.views import View
from tilequant_kernels.jit.params import per_grid
from tilequant_kernels.layout.counting import ceil_div, round_up
from tilequant_kernels.layout.target import Device
from tilequant_kernels.planning.conv_windows import Convolution, Window, window_at, window_tables
from tilequant_kernels.storage.base import Band, Hazards, Storage

from . import pack
from .dense_io import WARPS, Dense
from .layout import QUAD, SLAB, SLACK_TILES, TILE, WARP, Geometry, Slabs, normaliser_bits
from .pack import DeviceBand, Transfer
from .writers import NAN_CODES, Survey, write_factors

_ALIGNMENT = 256


def _packed(sizes: list[int]) -> list[int]:
    """The offsets of arrays of these sizes laid end to end, and then their total size."""
    return np.cumsum([0, *(round_up(size, _ALIGNMENT) for size in sizes)]).tolist()


class DeviceMatrix(Storage):
    """Holds the layout that `slabs` describes, in one allocation."""

    def __init__(self, scheme: Scheme, rows: int, columns: int, gpu: Device) -> None:
        super().__init__(scheme, rows, columns)
        self.gpu, self.device, geometry = gpu, gpu.name, Geometry.of(scheme)
        tiles, slabs = ceil_div(rows, TILE), ceil_div(columns, SLAB)
        *offsets, nbytes = _packed(
            [
                (max(slabs, 1) * tiles + SLACK_TILES) * geometry.code_bytes,
                (ceil_div(max(slabs, 1), 2) * tiles + SLACK_TILES) * geometry.header_bytes,
                (tiles + SLACK_TILES) * TILE * 8,
                tiles * TILE * 8 * bool(scheme.outer),
                8,
            ]
        )
        with runtime.using(self.device):
            self._memory = runtime.allocate(nbytes, unset=slabs * tiles * geometry.code_bytes)
        *arrays, self._survey = (self._memory.address + offset for offset in offsets)
        self.slabs = Slabs(rows, columns, tiles, slabs, *arrays)
        self._tables: dict[tuple, Allocation] = {}

    @contextlib.contextmanager
    def _staging(self, count: int) -> Iterator[DeviceBand]:
        """Scratch for a band of `count` rows."""
        widths = [grid.width(self.columns) for grid in self.scheme.grids]
        sizes = [n * grid.dtype.itemsize for n, grid in zip(widths, self.scheme.grids, strict=True)]
        *offsets, nbytes = _packed([count * size for size in (self.columns, *sizes)])
        with runtime.using(self.device), runtime.borrow(nbytes) as start:
            codes, *grids = (start + offset for offset in offsets)
            yield DeviceBand(count, codes, per_grid(grids), per_grid(widths))

    def write(self, first_row: int, band: Band) -> None:
        with self._staging(len(band.codes)) as staged:
            arrays, addresses = (band.codes, *band.grids), (staged.codes, *staged.grids)
            for array, address in zip(arrays, addresses, strict=False):
                runtime.upload(np.ascontiguousarray(array), address)
            blocks = ceil_div(staged.height, TILE) * max(self.slabs.slabs, 1)
            job = Transfer(self.slabs, staged, first_row, self._survey)
            runtime.launcher(self.gpu, pack.write_band, self.scheme)(job, blocks)

    def finish(self) -> None:
        survey = np.zeros(2, np.uint32)
        with runtime.using(self.device):
            sum_up = runtime.launcher(self.gpu, write_factors, self.scheme)
            sum_up(Survey(self.slabs, self._survey), ceil_div(self.rows, WARP))
            runtime.download(self._survey, survey)  # it waits for the writes
        is_extreme = not 2.0**-64 < survey.view(np.float32)[1] < 2.0**64  # the largest weight
        self.hazards = Hazards(
            int(survey[0]) == NAN_CODES, non_finite=bool(survey[0]), extreme=is_extreme
        )
        self.normaliser = normaliser_bits(int(survey[1]))

    def like(self, scheme: Scheme, rows: int, columns: int) -> Storage:
        return DeviceMatrix(scheme, rows, columns, self.gpu)

    def read(self, rows: np.ndarray) -> Band:
        count, indices = len(rows), np.ascontiguousarray(rows, np.int64)
        codes = np.empty((count, self.columns), np.uint8)
        grids = [np.empty((count, g.width(self.columns)), g.dtype) for g in self.scheme.grids]
        with self._staging(count) as staged, runtime.borrow(indices.nbytes) as wanted:
            runtime.upload(indices, wanted)
            blocks = ceil_div(count * max(self.slabs.slabs, 1) * QUAD, WARP)
            job = Transfer(self.slabs, staged, wanted, 0)
            runtime.launcher(self.gpu, pack.read_band, self.scheme)(job, blocks)
            for array, address in zip((codes, *grids), (staged.codes, *staged.grids), strict=False):
                runtime.download(address, array)
        return Band(codes, tuple(grids))

    def dequantize(self, shape: tuple[int, ...], axes: tuple[int, ...], dtype: np.dtype) -> Any:
        view = View.dense(0, shape, dtype).transpose(axes)
        with runtime.using(self.device):
            out = runtime.new_array(view.shape, view.strides, dtype)
            address = out.__cuda_array_interface__["data"][0]
            job = pack.Decoding(self.slabs, Dense(address, self.rows, self.columns))
            blocks = ceil_div(self.slabs.tiles * self.slabs.slabs, WARPS)
            runtime.launcher(self.gpu, pack.read_values, self.scheme, KINDS[dtype])(job, blocks)
            runtime.synchronize()  # whichever stream reads it next, it is complete
        return out

    def pick(self, rows: View, out: View, stream: int = 0) -> None:
        job = pack.Picking(self.slabs, rows.size, rows.address, out.address, KINDS[out.dtype])
        blocks = ceil_div(rows.size * self.slabs.slabs * QUAD, WARP)
        with runtime.using(self.device):
            runtime.launcher(self.gpu, pack.pick_rows, self.scheme)(job, blocks, stream)

    def window(self, conv: Convolution, patch: tuple[int, ...]) -> Window:
        """Its tables last as long as the weights, since a captured graph may read them."""
        key = conv[1:], patch
        if key not in self._tables:
            tables = window_tables(conv, patch)
            with runtime.using(self.device):
                memory = runtime.allocate(tables.nbytes)
                runtime.upload(tables, memory.address)
                runtime.synchronize()
            self._tables.setdefault(key, memory)
        return window_at(conv, patch, self._tables[key].address)
