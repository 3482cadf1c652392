"""The fact of a packed matrix: which buffers it needs, and what may be done with them.

Kernels check no bounds. So a matrix's memory is allocated from its fact, and every band that is
written, row that is read and product that is bound is first checked against it.
"""

from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.planning.problem import Problem

from .base import BAND_ROWS, Band
from .repacking import RawArray


class Buffer(NamedTuple):
    shape: tuple[int, ...]
    dtype: DTypeLike

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * np.dtype(self.dtype).itemsize


class PackedFact(NamedTuple):
    """A matrix in one back end's layout, without its data. `buffers` includes all padding."""

    scheme: Scheme
    rows: int
    columns: int
    buffers: Mapping[str, Buffer]

    def require_band(self, first_row: int, band: Band) -> None:
        count = len(band.codes)
        wanted = [((count, self.columns), np.dtype(np.uint8))] + [
            ((count, scales.width(self.columns)), scales.dtype)
            for scales in self.scheme.scale_tensors
        ]
        given = [(array.shape, array.dtype) for array in (band.codes, *band.scale_tensors)]
        if given != wanted or first_row % BAND_ROWS or not 0 <= first_row <= self.rows - count:
            raise self._misfit(f"a band of {given} at row {first_row}")

    @property
    def lengths(self) -> tuple[int, ...]:
        """The numbers in a row: of the codes, and then of each scale tensor."""
        return self.columns, *(one.width(self.columns) for one in self.scheme.scale_tensors)

    def require_raw(self, first_row: int, arrays: Sequence[RawArray]) -> None:
        """Between them the arrays must give every number once, and hold all the bits for it."""
        lengths, count = self.lengths, arrays[0].height
        keys = sorted(key for raw in arrays for key in raw.bit_map.arrays)
        fits = keys == list(range(len(lengths))) and all(
            raw.height == count and raw.holds(lengths) for raw in arrays
        )
        if not fits or first_row % BAND_ROWS or not 0 <= first_row <= self.rows - count:
            given = [(raw.words.shape, raw.words.dtype) for raw in arrays]
            raise self._misfit(f"a band of {given} at row {first_row}")

    def require_rows(self, rows: np.ndarray) -> None:
        if rows.size and not 0 <= rows.min() <= rows.max() < self.rows:
            raise self._misfit(f"rows {rows.min()} to {rows.max()}")

    def require_problem(self, scheme: Scheme, problem: Problem) -> None:
        if scheme != self.scheme or problem.stored_shape != (self.rows, self.columns):
            raise self._misfit(f"a plan for {problem.stored_shape} weights in {scheme}")

    def _misfit(self, what: str) -> ValueError:
        return ValueError(f"A packed matrix of {(self.rows, self.columns)} cannot take {what}.")
