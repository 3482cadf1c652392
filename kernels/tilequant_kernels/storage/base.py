"""What the back ends have in common: a matrix is held once, in its device's packed layout.

It goes in and comes out in bands: a few rows, unpacked to one code for each byte. Encoders, files
and devices meet in bands, so each needs one converter, not one for every other. For speed, a
file's rows can also go in as they are, with a map of their bits: see `repacking.py`.
"""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.layout.counting import round_up
from tilequant_kernels.layout.numbers import F32

from .repacking import RawArray
from .row_terms import RowTerms

BAND_ROWS = 32  # bands start on multiples of this, which every layout's tile height divides
TAME_SCALE = 2.0**16  # scales up to here overflow nothing, so float16's need no scan


class Band(NamedTuple):
    """Some rows of a matrix.

    codes          uint8 [rows, columns]
    scale_tensors  the codes of each of the scheme's scale tensors, unsigned [rows, its width]
    """

    codes: np.ndarray
    scale_tensors: tuple[np.ndarray, ...]


def bands(
    rows: int, columns: int, multiple: int = BAND_ROWS, count: int = 32, most: int = 1 << 22
) -> Iterator[slice]:
    """About `count` slices of rows, which keep temporaries small and let Ctrl-C through."""
    values = min(max(rows * columns // count, 1 << 17), most)
    height = round_up(max(1, values // max(1, columns)), multiple)
    return (slice(start, min(start + height, rows)) for start in range(0, rows, height))


def padded(array: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """A contiguous matrix, grown with zeros to whole multiples of `rows` and `columns`."""
    shape = round_up(array.shape[0], rows), round_up(array.shape[1], columns)
    if shape == array.shape:
        return np.ascontiguousarray(array)
    grown = np.zeros(shape, array.dtype)
    grown[: array.shape[0], : array.shape[1]] = array
    return grown


class RangeFlags(NamedTuple):
    """What in a matrix's data would make a fast path wrong. The dispatcher reads these."""

    nan_codes: bool = False  # placement reads E4M3's NaN as 480
    largest_scale: float = TAME_SCALE  # CPU: times a lift or an int8 sum, it may overflow
    non_finite: bool = False  # GPU: a weight read past the sum's range is not cancelled by a zero
    extreme: bool = False  # GPU: too large or small for any prescale to bring into FP8's range
    has_spare_rows: bool = False  # GPU: a buffer's, between its matrices, which may hold anything

    def overflows(self, factor: float) -> bool:
        """Whether a scale times `factor` could pass float32's limit."""
        return self.largest_scale * factor > F32.largest


class Storage(ABC):
    """A matrix on one device. It is written once, band by band, and then only read."""

    device: str

    def __init__(self, scheme: Scheme, rows: int, columns: int) -> None:
        self.scheme, self.rows, self.columns = scheme, rows, columns
        self.range_flags = RangeFlags()
        self.prepared_calls: dict[Any, Any] = {}  # by the layouts of their arrays
        self.row_terms = RowTerms(rows)

    @abstractmethod
    def write(self, first_row: int, band: Band) -> None:
        """Store a band. `first_row` is a multiple of `BAND_ROWS`."""

    def repack(self, first_row: int, arrays: Sequence[RawArray], threads: int) -> None:
        """Like `write`, for rows as a file holds them. The host may use `threads` threads."""
        raise NotImplementedError

    def finish(self) -> None:  # noqa: B027
        """Make the written bands visible to every later product."""

    def settled(self) -> Storage:
        """One that kernels can read: itself, unless it only stands for some rows of another."""
        return self

    def alias(self) -> Storage:
        """The same rows, for a tensor of another shape, which the prepared calls would not suit."""
        twin = copy.copy(self)
        twin.prepared_calls = {}
        return twin

    @abstractmethod
    def like(self, scheme: Scheme, rows: int, columns: int) -> Storage:
        """Room for another matrix on the same device."""

    @abstractmethod
    def read(self, rows: np.ndarray) -> Band:
        """The rows with these indices, exactly as they were written."""

    def gathered(self, rows: np.ndarray) -> Storage:
        """A new matrix of the rows with these indices."""
        new = self.like(self.scheme, len(rows), self.columns)
        for band in bands(new.rows, new.columns):
            new.write(band.start, self.read(rows[band]))
        new.finish()
        return new

    @abstractmethod
    def dequantize(self, shape: tuple[int, ...], axes: tuple[int, ...], dtype: np.dtype) -> Any:
        """The values, as an array on this device: given `shape`, then transposed to `axes`."""

    def pick(self, rows: Any, out: Any, stream: int = 0) -> None:
        """Decode the int64 `rows` into `out`: contiguous arrays, or on a GPU dense views.

        On the CPU `out` is float32 and the rows must exist. On a GPU, others give NaN.
        """
        raise NotImplementedError
