"""The codes of a layer whose scales are stored apart: how each library packs them."""

from dataclasses import dataclass
from math import prod

import numpy as np

from tilequant.convert import bitstreams
from tilequant_kernels.jit.lock_free import cached_property
from tilequant_kernels.layout.bit_maps import CODES, BitMap, stream_map
from tilequant_kernels.layout.counting import ceil_div
from tilequant_kernels.storage.repacking import MOST_WORDS, RawArray

AWQ_SLOTS = 0x73625140  # nibble `i` of this is the nibble of a word that holds its `i`th row


def flat_rows(words: np.ndarray) -> np.ndarray:
    return words.reshape(prod(words.shape[:-1]), words.shape[-1])


@dataclass(frozen=True, eq=False)
class StoredCodes:
    """Each row of `words` is a stream of `columns` codes of `bits` bits, lowest first.

    high_first  each byte has its first code in its high nibble
    row_slots   instead, each word has a column of eight rows, as `RawArray` describes
    flip        is XORed into every code
    order       the stored column that each column of a band comes from
    """

    words: np.ndarray
    bits: int
    columns: int
    high_first: bool = False
    row_slots: int = 0
    flip: int = 0
    order: np.ndarray | None = None

    @staticmethod
    def of(words: np.ndarray, bits: int, columns: int, high_first: bool = False) -> "StoredCodes":
        if 8 * words.itemsize * words.shape[-1] < bits * columns:
            raise ValueError(
                f"{words.dtype} of shape {words.shape} cannot hold rows of {columns} codes."
            )
        return StoredCodes(flat_rows(words), bits, columns, high_first)

    def _words_of(self, rows: slice) -> np.ndarray:
        return (
            self.words[rows.start // 8 : ceil_div(rows.stop, 8)]
            if self.row_slots
            else self.words[rows]
        )

    def unpacked(self, rows: slice) -> np.ndarray:
        """One unsigned code to a byte."""
        words = self._words_of(rows)
        if self.row_slots:
            shifts = 4 * (self.row_slots >> np.arange(0, 32, 4, dtype=np.int32)[:, None] & 7)
            codes = (np.ascontiguousarray(words)[:, None] >> shifts & 15).astype(np.uint8)
            codes = flat_rows(codes)[rows.start % 8 :][: rows.stop - rows.start]
        else:
            words = words << 4 | words >> 4 if self.high_first else words
            codes = bitstreams.unpack(words, self.bits, self.columns)
        codes = codes if self.order is None else codes.take(self.order, axis=1)
        return codes ^ np.uint8(self.flip) if self.flip else codes

    @property
    def can_stay_raw(self) -> bool:
        """To reorder columns, a kernel must hold a whole row."""
        return (
            self.order is None
            or self.words.shape[1] * ceil_div(self.words.itemsize, 4) <= MOST_WORDS
        )

    @cached_property
    def _bit_map(self) -> BitMap:
        in_order = stream_map(self.bits, CODES, self.flip, self.high_first)
        return in_order if self.order is None else in_order.reordered(self.order)

    def raw(self, rows: slice) -> RawArray:
        return RawArray(self._words_of(rows), self._bit_map, self.row_slots)
