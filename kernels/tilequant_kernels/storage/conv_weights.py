"""Convolution weights are stored with a row for each tap, but multiplied with one for each filter.

That implicit-GEMM layout lays a filter's rows end to end, without loss. It is made at the first
convolution, and replaces the layout that it came from, unless a GPU has already multiplied that.
"""

from dataclasses import replace
from math import gcd
from typing import Any

import numpy as np

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.jit.float_mode import in_default_mode
from tilequant_kernels.jit.native_threads import ForkSafeLock
from tilequant_kernels.layout.counting import round_up

from .base import Band, Storage, bands
from .column_permutation import ColumnOrder

_LARGEST_GROUP = 128  # a scale for a whole tap is repeated this often, so few kernels are compiled


class ConvWeights(Storage):
    """Reads as the matrix that it was made from. `matrix` is what products use."""

    def __init__(self, source: Storage, taps: int) -> None:
        super().__init__(source.scheme, source.rows, source.columns)
        self.device, self.range_flags, self.taps = source.device, source.range_flags, taps
        self.width = round_up(self.columns, STRAND)
        scale_tensors = (
            replace(scales, block=gcd(scales.block or _LARGEST_GROUP, self.width))
            for scales in self.scheme.scale_tensors
        )
        scheme = replace(self.scheme, scale_tensors=tuple(scale_tensors))
        self.matrix = source.like(scheme, self.rows // taps, taps * self.width)
        for filters in bands(self.matrix.rows, self.matrix.columns):
            rows = np.arange(filters.start * taps, filters.stop * taps)
            self.write(filters.start * taps, source.read(rows))
        self.matrix.finish()

    def write(self, first_row: int, band: Band) -> None:
        filters, per_filter = len(band.codes) // self.taps, []
        for held, old, new in zip(
            band.scale_tensors,
            self.scheme.scale_tensors,
            self.matrix.scheme.scale_tensors,
            strict=True,
        ):
            columns = np.minimum(np.arange(0, self.width, new.block), self.columns - 1)
            per_filter.append(held[:, columns // (old.block or self.width)].reshape(filters, -1))
        codes = np.pad(band.codes, ((0, 0), (0, self.width - self.columns))).reshape(filters, -1)
        self.matrix.write(first_row // self.taps, Band(codes, tuple(per_filter)))

    def read(self, rows: np.ndarray) -> Band:
        filters, which = np.unique(rows // self.taps, return_inverse=True)
        (codes, scale_tensors), tap, per_tap = self.matrix.read(filters), rows % self.taps, []
        for held, old, new in zip(
            scale_tensors, self.scheme.scale_tensors, self.matrix.scheme.scale_tensors, strict=True
        ):
            places = np.arange(0, self.columns, old.block or self.width) // (new.block or 1)
            by_tap = held.reshape(len(filters), self.taps, new.width(self.width))
            per_tap.append(by_tap[which, tap][:, places])
        codes = codes.reshape(len(filters), self.taps, self.width)[which, tap, : self.columns]
        return Band(codes, tuple(per_tap))

    def like(self, scheme: Scheme, rows: int, columns: int) -> Storage:
        return self.matrix.like(scheme, rows, columns)

    def by_taps(self) -> Storage:
        plain = self.like(self.scheme, self.rows, self.columns)
        for rows in bands(self.rows, self.columns):
            plain.write(rows.start, self.read(np.arange(rows.start, rows.stop)))
        plain.finish()
        return plain

    def dequantize(self, shape: tuple[int, ...], axes: tuple[int, ...], dtype: np.dtype) -> Any:
        return self.by_taps().dequantize(shape, axes, dtype)


class StorageHandle:
    """The one copy of a tensor's weights, which its views share, in the layout last used."""

    # A forked child can redo an interrupted repack, since `storage` is assigned last.
    _repacking = ForkSafeLock()

    def __init__(self, storage: Storage, order: ColumnOrder | None = None) -> None:
        self.storage, self.order = storage, order
        self._retired: dict[int, Storage] = {}

    def laid_out(self, taps: int = 1) -> Storage:
        """The storage, repacked if need be so that its matrix has each `taps` rows end to end."""
        held = self.storage
        if (settled := held.settled()) is not held:
            held = self.storage = settled
        if _taps_of(held) != taps:
            with self._repacking.current:
                held = self.storage = self._repacked(self.storage, taps)
        return held

    def replace(self, copy: Storage) -> None:
        """Hold the same weights in other memory. A captured graph may still read the old."""
        self._replaced = [
            one for one in (self.storage, *self._retired.values()) if one.prepared_calls
        ]
        self.storage, self._retired = copy, {}

    @in_default_mode
    def _repacked(self, held: Storage, taps: int) -> Storage:
        if held.device != "cpu" and held.prepared_calls:
            self._retired[_taps_of(held)] = held  # a captured graph may still read it
        if _taps_of(held) == taps or taps in self._retired:
            return self._retired.get(taps, held)
        return held.by_taps() if isinstance(held, ConvWeights) else ConvWeights(held, taps)


def _taps_of(storage: Storage) -> int:
    return storage.taps if isinstance(storage, ConvWeights) else 1


def matrix_in(storage: Storage) -> Storage:
    """What kernels read."""
    return storage.matrix if isinstance(storage, ConvWeights) else storage
