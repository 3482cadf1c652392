"""A matrix in a GPU's memory."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.cuda.intrinsics.portable import KINDS
from tilequant_kernels.cuda.runtime.current import runtime
from tilequant_kernels.cuda.runtime.kernel import Allocation
from tilequant_kernels.jit.params import Address, per_scale_tensor
from tilequant_kernels.layout.counting import ceil_div, round_up
from tilequant_kernels.layout.target import Device
from tilequant_kernels.planning.conv_windows import Convolution, Im2col, im2col_at, im2col_tables
from tilequant_kernels.storage.base import Band, RangeFlags, Storage, bands
from tilequant_kernels.storage.repacking import RawArray
from tilequant_kernels.storage.views import View

from . import pack, repack
from .dense_io import WARPS, Dense
from .layout import (
    QUAD,
    TILE_K,
    TILE_N,
    WARP,
    PackedWeights,
    TileLayout,
    prescale_bits,
    tile_fact,
)
from .pack import DeviceBand, PackParams
from .writers import NAN_CODES, RangeScan, row_factors_kernel

_ALIGNMENT = 256
_RANGE_SCAN_BYTES = 8
_LARGEST_BAND = 1 << 25  # values


def _end_to_end(sizes: list[int]) -> list[int]:
    """The offsets of arrays of these sizes laid end to end, and then their total size."""
    return np.cumsum([0, *(round_up(size, _ALIGNMENT) for size in sizes)]).tolist()


def is_extreme(largest_weight: np.floating) -> bool:
    return not 2.0**-64 < largest_weight < 2.0**64


class DeviceMatrix(Storage):
    """Holds the tiles that `layout.py` describes, in one allocation."""

    gap = 0  # the spare rows after each matrix of a stack

    def __init__(
        self, scheme: Scheme, rows: int, columns: int, gpu: Device, zeroed: bool = False
    ) -> None:
        super().__init__(scheme, rows, columns)
        self.gpu, self.device, self.fact = gpu, gpu.name, tile_fact(scheme, rows, columns)
        n_tiles, k_tiles = ceil_div(rows, TILE_N), ceil_div(columns, TILE_K)
        sizes = [buffer.nbytes for buffer in self.fact.buffers.values()]
        *offsets, nbytes = _end_to_end([*sizes, _RANGE_SCAN_BYTES])
        written = k_tiles * n_tiles * TileLayout.of(scheme).code_bytes  # so it needs no zeros
        with runtime.using(self.device):
            self._memory = runtime.allocate(nbytes, unset=0 if zeroed else written)
        *buffers, self._range_scan = (self._memory.address + offset for offset in offsets)
        self.packed = PackedWeights(rows, columns, n_tiles, k_tiles, *buffers)
        self._tables: dict[tuple, Allocation] = {}

    @contextlib.contextmanager
    def _staging(self, count: int, pitch: int) -> Iterator[DeviceBand]:
        """Scratch for a band of `count` rows."""
        widths = [scales.width(self.columns) for scales in self.scheme.scale_tensors]
        sizes = [
            n * scales.dtype.itemsize
            for n, scales in zip(widths, self.scheme.scale_tensors, strict=True)
        ]
        *offsets, nbytes = _end_to_end([count * size for size in (pitch, *sizes)])
        with runtime.using(self.device), runtime.borrow(nbytes) as start:
            codes, *scale_tensors = (start + offset for offset in offsets)
            yield DeviceBand(
                count, pitch, codes, per_scale_tensor(scale_tensors), per_scale_tensor(widths)
            )

    @contextlib.contextmanager
    def uploaded(self, band: Band) -> Iterator[DeviceBand]:
        with self._staging(len(band.codes), self.columns) as staged:
            arrays = (band.codes, *band.scale_tensors)
            addresses = (staged.codes, *staged.scale_tensors)
            for array, address in zip(arrays, addresses, strict=False):
                runtime.upload(np.ascontiguousarray(array), address)
            yield staged

    def write(self, first_row: int, band: Band) -> None:
        self.fact.require_band(first_row, band)
        with self.uploaded(band) as staged:
            self._write_staged(first_row, staged)

    def repack(self, first_row: int, arrays: Sequence[RawArray], threads: int) -> None:
        self.fact.require_raw(first_row, arrays)
        with self._staging(arrays[0].height, round_up(self.columns, STRAND)) as staged:
            repack.unpack(self.gpu, self.fact, arrays, staged, threads)
            self._write_staged(first_row, staged)

    def _write_staged(self, first_row: int, staged: DeviceBand) -> None:
        blocks = ceil_div(staged.height, TILE_N) * max(self.packed.k_tiles, 1)
        params = PackParams(self.packed, staged, first_row, self._range_scan)
        runtime.launcher(self.gpu, pack.write_band, self.scheme)(params, blocks)

    def finish(self) -> None:
        range_scan = np.zeros(2, np.uint32)
        with runtime.using(self.device):
            finish_rows = runtime.launcher(self.gpu, row_factors_kernel, self.scheme)
            finish_rows(RangeScan(self.packed, self._range_scan), ceil_div(self.rows, WARP))
            runtime.download(self._range_scan, range_scan)  # it waits for the writes
        extreme = is_extreme(range_scan.view(np.float32)[1])
        self.range_flags = RangeFlags(
            int(range_scan[0]) == NAN_CODES, non_finite=bool(range_scan[0]), extreme=extreme
        )
        self.prescale = prescale_bits(int(range_scan[1]))

    def like(self, scheme: Scheme, rows: int, columns: int) -> Storage:
        return DeviceMatrix(scheme, rows, columns, self.gpu)

    @contextlib.contextmanager
    def _unpacked(self, rows: np.ndarray) -> Iterator[DeviceBand]:
        self.fact.require_rows(rows)
        count, indices = len(rows), np.ascontiguousarray(self._stored(rows), np.int64)
        with self._staging(count, self.columns) as staged, runtime.borrow(indices.nbytes) as wanted:
            runtime.upload(indices, wanted)
            blocks = ceil_div(count * max(self.packed.k_tiles, 1) * QUAD, WARP)
            params = PackParams(self.packed, staged, wanted, 0)
            runtime.launcher(self.gpu, pack.read_band, self.scheme)(params, blocks)
            yield staged

    def _stored(self, rows: np.ndarray) -> np.ndarray:
        """Where these rows lie, if there are gaps."""
        return rows

    def read(self, rows: np.ndarray) -> Band:
        codes = np.empty((len(rows), self.columns), np.uint8)
        scale_tensors = [
            np.empty((len(rows), one.width(self.columns)), one.dtype)
            for one in self.scheme.scale_tensors
        ]
        with self._unpacked(rows) as staged:
            for array, address in zip(
                (codes, *scale_tensors), (staged.codes, *staged.scale_tensors), strict=False
            ):
                runtime.download(address, array)
        return Band(codes, tuple(scale_tensors))

    def gathered(self, rows: np.ndarray) -> "DeviceMatrix":
        """The codes never leave the GPU."""
        new = DeviceMatrix(self.scheme, len(rows), self.columns, self.gpu)
        for band in bands(new.rows, new.columns, count=1, most=_LARGEST_BAND):
            with self._unpacked(rows[band]) as staged:
                new._write_staged(band.start, staged)
        new.finish()
        return new

    @functools.cached_property
    def without_gaps(self) -> "DeviceMatrix":
        """Kept, since a captured graph may read it."""
        return self.gathered(np.arange(self.rows))

    def dequantize(self, shape: tuple[int, ...], axes: tuple[int, ...], dtype: np.dtype) -> Any:
        view = View.dense(0, shape, dtype).transpose(axes)
        with runtime.using(self.device):
            out = runtime.new_array(view.shape, view.strides, dtype)
            address = out.__cuda_array_interface__["data"][0]
            decode = runtime.launcher(self.gpu, pack.read_values, self.scheme, KINDS[dtype])
            for run in self._runs():
                params = pack.DequantizeParams(run, Dense(address, run.rows, self.columns))
                decode(params, ceil_div(ceil_div(run.rows, TILE_N) * run.k_tiles, WARPS))
                address += run.rows * self.columns * dtype.itemsize
            runtime.synchronize()  # whichever stream reads it next, it is complete
        return out

    def _runs(self) -> Iterator[PackedWeights]:
        """Its rows, in pieces that have no gaps."""
        yield self.packed

    def pick(self, rows: View, out: View, stream: int = 0) -> None:
        """If there are gaps, `rows` count them."""
        packed = (
            self.packed._replace(rows=self.packed.n_tiles * TILE_N) if self.gap else self.packed
        )
        params = pack.PickParams(packed, rows.size, rows.address, out.address, KINDS[out.dtype])
        blocks = ceil_div(rows.size * QUAD, WARP) * self.packed.k_tiles
        with runtime.using(self.device):
            runtime.launcher(self.gpu, pack.pick_rows, self.scheme)(params, blocks, stream)

    def constant(self, array: np.ndarray) -> Address:
        """A copy that lasts as long as the weights, since a captured graph may read it."""
        if (key := (array.tobytes(),)) not in self._tables:
            self._tables.setdefault(key, runtime.constant(array))
        return self._tables[key].address

    def im2col(self, conv: Convolution, out_tile: tuple[int, ...]) -> Im2col:
        """Its tables last as long as the weights, since a captured graph may read them."""
        key = conv[1:], out_tile
        if key not in self._tables:
            tables = im2col_tables(conv, out_tile)
            with runtime.using(self.device):
                memory = runtime.allocate(tables.nbytes)
                runtime.upload(tables, memory.address)
                runtime.synchronize()
            self._tables.setdefault(key, memory)
        return im2col_at(conv, out_tile, self._tables[key].address)
