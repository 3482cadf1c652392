"""Bit maps: where a file keeps each bit of the codes and scales. They drive all repacking.

A stored row is a run of like blocks. For each bit of each number in a block, a map gives its
*origins*, whose XOR it is. Most bits have one: their place in the block, counted from the lowest
bit of its first byte. A format that does more than move bits looks some up in a table first.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

Origins = np.ndarray  # int32 [terms, numbers, bits of each]
CODES = 0  # the key of the codes among a map's arrays. Scale tensor `i` has `i + 1`.
# Origins of constant bits. Other negative origins are bits of the table's entries.
ZERO, ONE = -(1 << 31), 1 - (1 << 31)
_NO_INDICES, _NO_TABLE = np.zeros((1, 0, 0), np.int32), np.zeros(0, np.uint32)


@dataclass(frozen=True, eq=False)
class BitMap:
    """A block of `nbits` bits, which holds some numbers of each of the `arrays`.

    Each of the `indices` picks a 32-bit entry of the `table`, whose bits `entry_bits` names.
    """

    nbits: int
    arrays: Mapping[int, Origins]
    indices: Origins = field(default_factory=lambda: _NO_INDICES)
    table: np.ndarray = field(default_factory=lambda: _NO_TABLE)

    def repeated(self, count: int) -> "BitMap":
        """The map of `count` blocks, taken as one."""
        block = np.arange(count, dtype=np.int32)[:, None, None]

        def in_each_block(origins: Origins) -> Origins:
            stride = np.where(origins < 0, -32 * self.indices.shape[1], self.nbits)
            moved = origins[:, None] + block * (stride * (origins > ONE)).astype(np.int32)[:, None]
            return moved.reshape(len(origins), count * origins.shape[1], origins.shape[2])

        arrays = {key: in_each_block(origins) for key, origins in self.arrays.items()}
        return BitMap(count * self.nbits, arrays, in_each_block(self.indices), self.table)

    def with_array(self, key: int, origins: Origins) -> "BitMap":
        return replace(self, arrays={**self.arrays, key: origins})

    def reordered(self, columns: np.ndarray) -> "BitMap":
        """For a map of codes alone: that of a whole row, taking these columns in turn."""
        row = self.repeated(len(columns) // self.arrays[CODES].shape[1])
        return row.with_array(CODES, row.arrays[CODES].take(columns, axis=1))

    def translated(self, key: int, table: np.ndarray) -> "BitMap":
        """For a map with no table yet: each number of one array becomes its entry in `table`."""
        _, count, bits = self.arrays[key].shape
        entries = entry_bits(np.arange(count)[:, None], np.arange(bits))
        looking_up = replace(self, indices=self.arrays[key], table=table.astype(np.uint32))
        return looking_up.with_array(key, entries[None])


def entry_bits(index: np.ndarray, bit: np.ndarray) -> np.ndarray:
    """The origin of a bit of the entry that one of a map's indices picks.

    It is as if the entries were words that lay before the block, the first one nearest.
    """
    return (bit - 32 * (index + 1)).astype(np.int32)


def constant(number: int, count: int, bits: int) -> Origins:
    origins = np.where(number >> np.arange(bits) & 1, ONE, ZERO).astype(np.int32)
    return np.broadcast_to(origins, (1, count, bits))


def widened(origins: Origins, bits: int, low: int = 0) -> Origins:
    """The numbers shifted left by `low`, in fields of `bits` bits."""
    grown = np.full((*origins.shape[:2], bits), ZERO, np.int32)
    grown[..., low : low + origins.shape[2]] = origins
    return grown


def xor(*terms: Origins) -> Origins:
    return np.concatenate(terms)


@functools.cache
def stream_map(bits: int, key: int = CODES, flip: int = 0, high_first: bool = False) -> BitMap:
    """Numbers end to end, lowest first unless each byte has its `high_first`, XORed with `flip`."""
    count = 8 // bits if high_first else 1
    origins = np.arange(count * bits, dtype=np.int32).reshape(1, count, bits)[:, ::-1]
    terms = [origins, constant(flip, count, bits)] if flip else [origins]
    return BitMap(count * bits, {key: xor(*terms)})


def traced(read: Callable[[np.ndarray], Sequence[np.ndarray]], nbytes: int) -> list[Origins]:
    """The origins of the uint16 arrays that `read` makes of rows of `nbytes`, by moving bits.

    Row `r` of the probe sets the bits whose places, counted from one, have bit `r`. So down the
    rows of a result, each of its bits spells out where it came from.
    """
    places = np.arange(1, 8 * nbytes + 1)
    digits = np.arange(int(places[-1]).bit_length())
    probe = np.packbits(places >> digits[:, None] & 1, axis=1, bitorder="little")

    def origins_of(numbers: np.ndarray) -> Origins:
        bits = np.arange(int(numbers.max()).bit_length())
        spelt = ((numbers[..., None] >> bits & 1) << digits[:, None, None]).sum(axis=0)
        return np.where(spelt, spelt - 1, ZERO).astype(np.int32)[None]

    return [origins_of(numbers) for numbers in read(probe)]
