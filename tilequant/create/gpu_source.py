"""The arrays on a GPU that `quantize` reads."""

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np

from tilequant.core import hardware
from tilequant.interop import gpu_arrays
from tilequant_kernels.codec.encode.request import Encoding, Report
from tilequant_kernels.cuda.quantize import encode
from tilequant_kernels.cuda.runtime.current import runtime
from tilequant_kernels.cuda.runtime.strided_copy import copy
from tilequant_kernels.layout.counting import round_up
from tilequant_kernels.storage.base import BAND_ROWS, bands
from tilequant_kernels.storage.views import View

from .host_source import HostSource

_BAND_VALUES = 1 << 28


class RemoteSource(HostSource):
    """An array on a GPU whose bands come to the host to be encoded, as searches and draws need."""

    def __init__(self, x: Any) -> None:
        library = gpu_arrays.library_of(x)
        view = library.view("quantize", "x", x)
        self.gpu = hardware.present("quantize", view.device or "cuda")
        self.device, self.shape, self.dtype = self.gpu.name, view.shape, view.dtype
        columns = view.shape[-1] if view.shape else 1
        with runtime.using(self.device):
            runtime.synchronize(library.stream(x) or 0)  # a refusal needs the values anyway
            if view.size and view.row_pitch(columns) != columns * view.dtype.itemsize:
                self._dense = runtime.allocate(view.size * view.dtype.itemsize)
                dense = View.dense(self._dense.address, view.shape, view.dtype)
                copy(self.gpu, view, dense, 0)
                view = dense
        self._matrix = View.dense(view.address, (prod(view.shape[:-1]), columns), view.dtype)

    def bands(self) -> Iterator[slice]:
        return bands(prod(self.shape[:-1]), self.shape[-1], count=4)

    def _band(self, rows: slice) -> View:
        first = self._matrix.item(rows.start)
        return View.dense(first.address, (rows.stop - rows.start, *first.shape), first.dtype)

    def values(self, rows: slice) -> np.ndarray:
        band = self._band(rows)
        values = np.empty(band.shape, band.dtype)
        if values.size:
            with runtime.using(self.device):
                runtime.download(band.address, values)
        return values


class GpuSource(RemoteSource):
    """An array on a GPU that is encoded there."""

    def bands(self) -> Iterator[slice]:
        """Each band waits for the host and needs next to no scratch, so they are large."""
        rows, columns = self._matrix.shape
        height = round_up(max(1, _BAND_VALUES // max(1, columns)), BAND_ROWS)
        return (slice(start, min(start + height, rows)) for start in range(0, rows, height))

    def ranges(self, rows: slice, length: int | None) -> np.ndarray:
        return encode.block_ranges(self.gpu, self._band(rows), length)

    def encode(
        self, rows: slice, encoding: Encoding, ranges: np.ndarray | None, target: Any
    ) -> Report:
        if not self.shape[-1]:
            return super().encode(rows, encoding, ranges, target)
        return encode.encode_band(self._band(rows), encoding, ranges, target, rows.start)
