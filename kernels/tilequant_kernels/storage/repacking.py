"""Repacking: from rows as a file holds them, straight to a device's words.

A bit map compiles to a *program*, which is data, so each device has one kernel for all formats.
The program covers a *period*: the fewest blocks that fill whole source words and whole strands.
Each of its instructions makes one word from a few *moves*:

    word = flip ^ (rotate_left(source[w0], r0) & mask0) ^ (rotate_left(source[w1], r1) & mask1) ..

The first instructions make indices into the map's table. Their entries become source words -1, -2
and so on. The others each make a word of a strand, or the code of a scale.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from math import gcd, lcm
from typing import NamedTuple

import numpy as np

from tilequant_kernels.codec.strands import STRAND, Strand
from tilequant_kernels.layout.bit_maps import CODES, ONE, ZERO, BitMap, Origins, stream_map, widened
from tilequant_kernels.layout.counting import ceil_div, round_up

WORD_BITS = 32
MOST_WORDS = 4096  # in a period, since the CPU holds a line of scratch for each
# The byte offsets of the int32 fields of an instruction, and its size. Its moves lie between two
# byte offsets in the program. In period `p`, it makes element `p * PER_PERIOD + INDEX` of a target.
FIRST_MOVE, END_OF_MOVES, FLIP, TARGET, INDEX, PER_PERIOD, INSTRUCTION_BYTES = range(0, 28, 4)
SOURCE_WORD, ROTATION, MASK, MOVE_BYTES = range(0, 16, 4)
# Likewise the int64 fields of a target. There is one for each word of a strand, and then one for
# each scale tensor. The CPU's outer axis counts panels, and a GPU's counts rows.
ADDRESS, OUTER_STRIDE, STRIDE, ITEM_BYTES, TARGET_BYTES = range(0, 40, 8)
ROWS_IN_ORDER = 0x76543210


class RawArray(NamedTuple):
    """Some rows as a file holds them: `words` is [rows, any], and its `bit_map` reads each row.

    With `row_slots`, as in AWQ, eight rows share each 32-bit word instead, and nibble `i` of
    `row_slots` says which nibble is the `i`th row's. `forget` is told of words that are done with.
    """

    words: np.ndarray
    bit_map: BitMap
    row_slots: int = 0
    forget: Callable[[np.ndarray], None] = lambda words: None

    @staticmethod
    def of(key: int, numbers: np.ndarray) -> "RawArray":
        """For unpacked numbers."""
        return RawArray(numbers, stream_map(8 * numbers.itemsize, key))

    @property
    def height(self) -> int:
        return len(self.words) * (8 if self.row_slots else 1)

    @property
    def item_bits(self) -> int:
        """What one row has of each of the `words`."""
        return 4 if self.row_slots else 8 * self.words.itemsize

    @property
    def is_column_major(self) -> bool:
        """Whether neighbouring rows lie side by side, as GPTQ's do."""
        size = self.words.itemsize
        return bool(self.row_slots) or (self.words.strides[0] == size != self.words.strides[1])

    @property
    def word_bits(self) -> int:
        """The bits of a row in each of a program's source words."""
        return self.item_bits if self.is_column_major else WORD_BITS

    def blocks(self, lengths: tuple[int, ...]) -> int:
        """In a row whose arrays have these lengths."""
        key, origins = next(iter(self.bit_map.arrays.items()))
        return lengths[key] // origins.shape[1]

    def holds(self, lengths: tuple[int, ...]) -> bool:
        blocks, arrays = self.blocks(lengths), self.bit_map.arrays
        are_whole = all(blocks * arrays[key].shape[1] == lengths[key] for key in arrays)
        return are_whole and blocks * self.bit_map.nbits <= self.words.shape[1] * self.item_bits

    def addressable(self) -> "RawArray":
        """With rows or columns contiguous, as kernels need. That seldom takes a copy."""
        size = self.words.itemsize
        axis = 0 if self.is_column_major and size <= 4 else 1
        if self.words.strides[axis] == size:
            return self
        return self._replace(words=self.words.copy("F" if self.row_slots else "C"))


class Program(NamedTuple):
    """`code` is int32: the instructions, their moves, and from byte `table_at` the table.

    It reads `words` source words. Those of the next period start `period_words` later.
    """

    code: np.ndarray
    look_ups: int
    instructions: int
    table_at: int
    words: int
    period_words: int


class Pass(NamedTuple):
    """A program, and the periods of each row that it is for."""

    program: Program
    first_period: int
    periods: int

    def pieces(self, count: int) -> Iterator["Pass"]:
        size = ceil_div(self.periods, count)
        for done in range(0, self.periods, size):
            yield Pass(self.program, self.first_period + done, min(size, self.periods - done))

    @property
    def words(self) -> slice:
        """The source words that it reads."""
        each = self.program.period_words
        return slice(self.first_period * each, (self.first_period + self.periods) * each)


def passes(raw: RawArray, lengths: tuple[int, ...], strand: Strand) -> Iterator[Pass]:
    """One for the whole periods of rows whose arrays have these lengths, and one for the rest."""
    bit_map, word_bits = raw.bit_map, raw.word_bits
    period = _period(bit_map, word_bits)
    whole, left = divmod(raw.blocks(lengths), period)
    if whole:
        yield Pass(_program(bit_map, period, word_bits, strand), 0, whole)
    if left:
        yield Pass(_program(bit_map, left, word_bits, strand), whole, 1)


def _period(bit_map: BitMap, word_bits: int) -> int:
    codes = bit_map.arrays[CODES].shape[1] if CODES in bit_map.arrays else STRAND
    return lcm(word_bits // gcd(word_bits, bit_map.nbits), STRAND // gcd(STRAND, codes))


# A map that reorders columns is large and serves one tensor, so its programs must go with it.
_programs: weakref.WeakKeyDictionary[BitMap, dict[tuple, Program]] = weakref.WeakKeyDictionary()


def _program(bit_map: BitMap, blocks: int, word_bits: int, strand: Strand) -> Program:
    known, key = _programs.setdefault(bit_map, {}), (blocks, word_bits, strand)
    if key not in known:
        known[key] = _compiled(bit_map, *key)
    return known[key]


def _compiled(bit_map: BitMap, blocks: int, word_bits: int, strand: Strand) -> Program:
    """For the first `blocks` of a period."""
    period, span = _period(bit_map, word_bits), bit_map.repeated(blocks) if blocks > 1 else bit_map
    look_ups = span.indices.shape[1]
    assert span.nbits <= MOST_WORDS * word_bits
    words, places = [widened(span.indices, WORD_BITS)], [np.zeros((3, look_ups), int)]
    for key, origins in span.arrays.items():
        per_period = period * bit_map.arrays[key].shape[1]
        if key == CODES:
            words.append(_strand_words(origins, strand))
            index, target = np.divmod(np.arange(words[-1].shape[1]), strand.words)
            per_period //= STRAND
        else:
            words.append(widened(origins, WORD_BITS))
            index, target = np.arange(origins.shape[1]), np.array(strand.words + key - 1)
        places.append(np.stack(np.broadcast_arrays(target, index, per_period)))

    counts, moves, flips = map(np.concatenate, zip(*(_moves(w, word_bits) for w in words)))  # noqa: B905
    ends = INSTRUCTION_BYTES * len(counts) + MOVE_BYTES * counts.cumsum()
    instructions = np.vstack([ends - MOVE_BYTES * counts, ends, flips, np.hstack(places)]).T
    return Program(
        np.concatenate([instructions, moves, span.table], None, dtype=np.int32, casting="unsafe"),
        look_ups,
        len(counts),
        table_at=int(ends[-1]),
        words=ceil_div(span.nbits, word_bits),
        period_words=period * bit_map.nbits // word_bits,
    )


@functools.cache
def _strand_bits(strand: Strand) -> np.ndarray:
    """[words, 32]: `8 * code + bit` for each bit of a strand."""
    held = np.empty((strand.words, WORD_BITS), int)
    vector, lane = np.divmod(codes := np.arange(STRAND), strand.codes_per_vector)
    for width, low, first_word, _ in strand.plane_constants:
        position, shift = np.divmod(vector * width, strand.lane_bits)
        for bit in range(width):
            held[first_word + position, lane * strand.lane_bits + shift + bit] = (
                8 * codes + low + bit
            )
    return held


def _strand_words(codes: Origins, strand: Strand) -> Origins:
    terms, count, bits = codes.shape
    grown = np.full((terms, round_up(count, STRAND), 8), ZERO, np.int32)
    grown[:, :count, :bits] = codes
    words = grown.reshape(terms, -1, 8 * STRAND).take(_strand_bits(strand), axis=2)
    return words.reshape(terms, -1, WORD_BITS)


def _moves(words: Origins, word_bits: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each word its count of moves, then all the moves, then for each word its flip.

    A move takes every bit that comes from one source word by one rotation.
    """
    ones = np.packbits(words == ONE, axis=2, bitorder="little").view("<u4")[..., 0]
    by_word = words.swapaxes(0, 1).reshape(words.shape[1], len(words) * WORD_BITS)
    place = np.flatnonzero(by_word > ONE)
    origin, word, bit = by_word.take(place), place // by_word.shape[1], place & 31
    if word_bits < WORD_BITS:  # each narrow source word has a whole one to itself
        origin = np.where(origin < 0, origin, origin // word_bits * WORD_BITS + origin % word_bits)
    # Sorting brings together the bits of a move: word, source word, rotation and bit.
    source = origin.view(np.uint32).astype(np.int64) >> 5
    keys = np.sort(word << 37 | source << 10 | (bit - origin & 31) << 5 | bit)
    starts = np.flatnonzero(np.diff(keys >> 5, prepend=-1))
    masks, keys = np.bitwise_xor.reduceat(1 << (keys & 31), starts), keys[starts]
    moves = np.stack([(keys >> 5).astype(np.int32) >> 5, keys >> 5 & 31, masks], axis=1)
    return np.bincount(keys >> 37, minlength=len(by_word)), moves, np.bitwise_xor.reduce(ones)
