"""Rows that a device repacks itself, straight from the bytes of a file or a buffer."""

import contextlib
import mmap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilequant_kernels.cpu.runtime import thread_count
from tilequant_kernels.layout.counting import round_up
from tilequant_kernels.storage.base import BAND_ROWS, Band, Storage
from tilequant_kernels.storage.repacking import RawArray

from .facts import BlockQuantFact

# A band is an eighth of the tensor, which bounds the memory in use beside it, within these sizes.
# A GPU always takes the largest, since each band costs it several calls of the driver.
_SMALLEST_BAND, _LARGEST_BAND = 4 << 20, 32 << 20
_LARGEST_FAULT = 2 << 20  # touching a byte of a file may map the pages this far around it


class FileMapping(mmap.mmap):
    """A read-only mapping of a file, so any page of it that is dropped comes back when touched."""

    def drop(self, array: np.ndarray) -> None:
        """Take an array's pages out of this process's memory. They stay in the page cache."""
        origin = np.frombuffer(self, np.uint8).ctypes.data
        start, end = (address - origin for address in np.lib.array_utils.byte_bounds(array))
        start -= start % _LARGEST_FAULT
        if hasattr(mmap, "MADV_DONTNEED"):
            with contextlib.suppress(OSError):  # as it is for locked pages
                self.madvise(mmap.MADV_DONTNEED, start, end - start)


def drop_if_mapped(array: np.ndarray) -> None:
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    if isinstance(owner, FileMapping) and array.size:
        owner.drop(array)


@dataclass(frozen=True)
class RawRows:
    """A reader of bands that can also give the same rows as they are stored."""

    band_of: Callable[[slice], Band]
    arrays_of: Callable[[slice], list[RawArray]]

    def __call__(self, rows: slice) -> Band:
        return self.band_of(rows)

    def repack_into(self, storage: Storage, fact: BlockQuantFact) -> None:
        for rows in self._bands(fact, storage.device):
            arrays = [raw._replace(forget=drop_if_mapped) for raw in self.arrays_of(rows)]
            storage.repack(rows.start, arrays, thread_count.count)
            for raw in arrays:
                # Every band of a column-major array touches all of its pages.
                if not raw.is_column_major or rows.stop == fact.m:
                    drop_if_mapped(raw.words)

    def _bands(self, fact: BlockQuantFact, device: str) -> Iterable[slice]:
        """The CPU takes column-major codes whole, and goes through them by columns."""
        few = slice(0, min(BAND_ROWS, fact.m))
        if fact.m and device == "cpu" and self.arrays_of(few)[0].is_column_major:
            return [slice(0, fact.m)]
        return _raw_bands(fact, device)


def _raw_bands(fact: BlockQuantFact, device: str) -> Iterator[slice]:
    eighth = min(max(fact.nbytes // 8, _SMALLEST_BAND), _LARGEST_BAND)
    nbytes = eighth if device == "cpu" else _LARGEST_BAND
    height = round_up(max(1, nbytes * fact.m // max(1, fact.nbytes)), BAND_ROWS)
    return (slice(start, min(start + height, fact.m)) for start in range(0, fact.m, height))
