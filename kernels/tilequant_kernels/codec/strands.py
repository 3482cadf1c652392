"""Strands: 32 codes of any width in that many 32-bit words. Both kernel layouts are made of them.

A code's bits are split into planes 8, 4, 2 or 1 bits wide, so a 5-bit code has a plane of 4 and
a plane of 1. Codes are read a group at a time, one to each `lane_bits`-wide lane of a word: a
shift and a mask per plane, whatever the width.
"""

from collections.abc import Callable
from typing import Any

from .decoders import Lanes

STRAND = 32
Cursor = Any  # whatever a back end needs to find a strand or a block


def bit_planes(bits: int, lane_bits: int) -> tuple[tuple[int, int, int], ...]:
    """(width, lowest bit, mask of a lane's bits in every lane). Plane order is word order."""
    found, low = [], 0
    for width in (8, 4, 2, 1):
        if bits & width:
            mask = sum(((1 << width) - 1) << lane for lane in range(0, 32, lane_bits))
            found.append((width, low, mask))
            low += width
    return tuple(found)


def vector_reader(bits: int, lane_bits: int, word: Callable, jit: Callable) -> Callable:
    """Make `read_vector(strand, index)`, given `word(strand, position)`."""
    from tilequant_kernels.jit.unroll import (
        unroll,  # planning reads this module, and must not import Numba
    )

    layers = bit_planes(bits, lane_bits)
    count = len(layers)

    @jit
    def read_vector(strand: Cursor, index: int) -> Lanes:
        codes = word(strand, 0) & 0
        for plane in unroll(count):
            width, low, mask = layers[plane]
            position, shift = divmod(index * width, lane_bits)
            held = word(strand, low + position)
            moved = held >> (shift - low) if shift >= low else held << (low - shift)
            codes |= moved & (mask << low)
        return codes

    return read_vector


def word_writer(bits: int, lane_bits: int, vector: Callable, jit: Callable) -> Callable:
    """Make `make_word(source, position)`, given `vector(source, index)`: the reader's inverse."""
    from tilequant_kernels.jit.unroll import unroll

    layers = bit_planes(bits, lane_bits)
    most_vectors = lane_bits // layers[-1][0]
    plane_of_word = tuple(plane for plane in layers for _ in range(plane[0]))

    @jit
    def make_word(source: Cursor, position: int) -> Lanes:
        width, low, mask = plane_of_word[position]
        vectors = lane_bits // width
        word = vector(source, 0) & 0
        for slot in unroll(most_vectors):  # NVVM unrolls only what is constant from the start
            codes = vector(source, (position - low) * vectors + slot % vectors)
            word |= ((codes >> low) & mask) << (slot % vectors * width)
        return word

    return make_word
