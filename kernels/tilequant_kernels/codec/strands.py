"""Strands: 32 codes of any width, packed in that many 32-bit words. Both layouts are made of them.

A code's bits are split into bit planes 8, 4, 2 or 1 bits wide, so that no code straddles two
words: a 5-bit code has a plane of 4 and a plane of 1. Each plane is an ordinary `Packing`.

Kernels read a vector of consecutive codes at a time, one into each `lane_bits`-wide lane of a
word. The codes are stored in the order that makes this one shift and one mask for each plane.
These are the words of 5-bit codes with 8-bit lanes, highest bits on the left. A number stands for
that code's bits in the plane:

                     byte 3       byte 2       byte 1       byte 0
    bits 0-3  word 0 [  7 |  3 ]  [  6 |  2 ]  [  5 |  1 ]  [  4 |  0 ]
              word 1 [ 15 | 11 ]  [ 14 | 10 ]  [ 13 |  9 ]  [ 12 |  8 ]   and so on, to word 3
    bit 4     word 4 [31 .. 7 3]  [30 .. 6 2]  [29 .. 5 1]  [28 .. 4 0]
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from tilequant_kernels.layout.fields import Index

from .decoders.ops import Lanes
from .packing import Packing

STRAND = 32
Cursor = Any  # whatever a back end needs to find a strand or a block


class BitPlane(NamedTuple):
    """Some bits of every code, from `low_bit` up. Its words follow the strand's `first_word`."""

    packing: Packing
    low_bit: int
    first_word: int

    @property
    def width(self) -> int:
        return 32 // self.packing.factor

    @property
    def words(self) -> int:
        return self.packing.elements(STRAND)


class Strand(NamedTuple):
    """The layout of 32 codes of `bits` bits."""

    bits: int
    lane_bits: int

    @property
    def planes(self) -> tuple[BitPlane, ...]:
        found: list[BitPlane] = []
        for width in (8, 4, 2, 1):
            if self.bits & width:
                low_bit, first_word = sum(p.width for p in found), sum(p.words for p in found)
                found.append(BitPlane(Packing(Index(width)), low_bit, first_word))
        return tuple(found)

    @property
    def words(self) -> int:
        return sum(plane.words for plane in self.planes)

    @property
    def codes_per_vector(self) -> int:
        return 32 // self.lane_bits

    @property
    def plane_constants(self) -> tuple[tuple[int, int, int, int], ...]:
        """The planes as kernels take them: (width, low bit, first word, mask in every lane)."""
        ones = sum(1 << lane for lane in range(0, 32, self.lane_bits))
        return tuple(
            (p.width, p.low_bit, p.first_word, ones * ((1 << p.width) - 1)) for p in self.planes
        )


def vector_reader(layout: Strand, word: Callable, jit: Callable) -> Callable:
    """Make `read_vector(strand, index)`, given `word(strand, position)`."""
    from tilequant_kernels.jit.unroll import unroll  # planners read this module, without Numba

    planes, lane_bits, count = layout.plane_constants, layout.lane_bits, len(layout.planes)

    @jit
    def read_vector(strand: Cursor, index: int) -> Lanes:
        codes = word(strand, 0) & 0
        for plane in unroll(count):
            width, low, first_word, mask = planes[plane]
            position, shift = divmod(index * width, lane_bits)
            held = word(strand, first_word + position)
            moved = held >> (shift - low) if shift >= low else held << (low - shift)
            codes |= moved & (mask << low)
        return codes

    return read_vector


def word_writer(layout: Strand, vector: Callable, jit: Callable) -> Callable:
    """Make `make_word(source, position)`, given `vector(source, index)`: the reader's inverse."""
    from tilequant_kernels.jit.unroll import unroll

    planes, lane_bits = zip(layout.planes, layout.plane_constants, strict=True), layout.lane_bits
    plane_of_word = tuple(constants for plane, constants in planes for _ in range(plane.words))
    most_vectors = layout.planes[-1].packing.factor // layout.codes_per_vector

    @jit
    def make_word(source: Cursor, position: int) -> Lanes:
        width, low, first_word, mask = plane_of_word[position]
        vectors = lane_bits // width
        word = vector(source, 0) & 0
        # NVVM unrolls only a count that is constant from the start, so wide planes repeat vectors.
        for slot in unroll(most_vectors):
            codes = vector(source, (position - first_word) * vectors + slot % vectors)
            word |= ((codes >> low) & mask) << (slot % vectors * width)
        return word

    return make_word
