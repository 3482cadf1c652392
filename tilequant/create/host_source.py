"""The float arrays that `quantize` reads, a band of rows at a time, wherever they are."""

from collections.abc import Iterator
from math import prod

import numpy as np

from tilequant.interop import host_arrays
from tilequant_kernels.codec.encode.request import RUN, Encoding, Report
from tilequant_kernels.cpu.runtime import thread_count
from tilequant_kernels.jit.compiler_thread import imported
from tilequant_kernels.storage.base import BAND_ROWS, Storage, bands

_ENCODER = "tilequant_kernels.cpu.quantize.encode"
_SEARCHED_VALUES = 1 << 19  # for each thread; a fifth of a second of the slowest search
_FEEDBACK_ROWS = 64  # for each thread, which holds that many side by side


class HostSource:
    """An array in host memory, of any float type and strides. It is never copied whole."""

    device = "cpu"

    def __init__(self, array: np.ndarray) -> None:
        self.array, self.shape, self.dtype = array, array.shape, array.dtype

    def is_ready(self) -> bool:
        return self.dtype == host_arrays.FLOAT32 and self.array.flags.c_contiguous

    def bands(self) -> Iterator[slice]:
        """Each band costs some Python, so they are larger when they need no conversion."""
        rows, columns = prod(self.shape[:-1]), self.shape[-1]
        return bands(rows, columns, count=5 if self.is_ready() and columns % RUN == 0 else 32)

    def searched_bands(self, has_feedback: bool) -> Iterator[slice]:
        """A search is up to 100 times slower, and Ctrl-C is heard only between bands."""
        most = _SEARCHED_VALUES * min(thread_count.count, 8)
        multiple = _FEEDBACK_ROWS * thread_count.count if has_feedback else BAND_ROWS
        return bands(prod(self.shape[:-1]), self.shape[-1], multiple, most=most)

    def values(self, rows: slice) -> np.ndarray:
        """Flat rows, in the array's own dtype."""
        array, leading = np.atleast_2d(self.array), self.shape[:-1]
        if array.ndim == 2:
            return array[rows]
        if array.flags.c_contiguous:
            return array.reshape(prod(leading), self.shape[-1])[rows]
        return array[np.unravel_index(np.arange(rows.start, rows.stop), leading)]

    def ranges(self, rows: slice, length: int | None) -> np.ndarray:
        return imported(_ENCODER).block_ranges(host_arrays.as_float32(self.values(rows)), length)

    def encode(
        self, rows: slice, encoding: Encoding, ranges: np.ndarray | None, target: Storage
    ) -> Report:
        values = host_arrays.as_float32(self.values(rows))
        band, report = imported(_ENCODER).encode_band(values, encoding, ranges)
        if encoding.feedback and np.isfinite(report.peak) and not report.refused:
            band = encoding.feedback(values, band)
        target.write(rows.start, band)
        return report

    def errors(
        self, rows: slice, encoding: Encoding, ranges: np.ndarray, norms: np.ndarray
    ) -> np.ndarray:
        """Each block's squared error under these ranges, once multiplied by its norm."""
        errors = norms.astype(np.float32, order="C")
        values = host_arrays.as_float32(self.values(rows))
        imported(_ENCODER).encode_band(values, encoding, ranges, errors)
        return errors
