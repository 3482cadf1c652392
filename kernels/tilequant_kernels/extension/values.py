"""Reads one value from either device's layout. It has no branches, so it can be traced.

Each maker takes `load(dtype, address)`, and makes `value(weights, row, column)`, which checks no
bounds. cpu/storage/layout.py and cuda/storage/layout.py draw the layouts.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tilequant_kernels.codec.block_scales import Reader, scale_readers, value_decoder
from tilequant_kernels.codec.decoders.ops import Lanes, Ops
from tilequant_kernels.codec.packing import WORD
from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import STRAND, Cursor, Strand
from tilequant_kernels.cpu.storage.layout import strand_of
from tilequant_kernels.cuda.intrinsics.isa import pieces
from tilequant_kernels.cuda.storage.layout import (
    BLOCK_K,
    MMA_K,
    QUAD,
    ROW_PAIRS,
    TILE_K,
    TILE_N,
    WARP,
    TileLayout,
)
from tilequant_kernels.jit.params import WHOLE_ROW

Load = Callable[[np.dtype, Lanes], Lanes]
ValueReader = Callable[[Any, Lanes, Lanes], Lanes]
_FLOAT32 = np.dtype(np.float32)


def _code_in(strand: Strand, word: Callable[[Lanes], Lanes], slot: Lanes) -> Lanes:
    """The code in one slot, given the strand's `word(position)`."""
    vector, lane = slot // strand.codes_per_vector, slot % strand.codes_per_vector
    code = 0
    for width, low, first_word, _ in strand.plane_constants:
        held = word(first_word + vector * width // strand.lane_bits)
        shift = lane * strand.lane_bits + vector * width % strand.lane_bits
        code |= (held >> shift & (1 << width) - 1) << low
    return code


def panel_reader(scheme: Scheme, nr: int, ops: Ops, load: Load) -> ValueReader:
    """For the CPU's panels."""

    def fetch(slot: int) -> Reader:
        scales = scheme.scale_tensors[scheme.group_scales[slot]]

        def code(cursor: Cursor) -> Lanes:
            weights, row, column = cursor
            line = row // nr * weights.widths[slot] + column // (scales.block or WHOLE_ROW)
            index = line * weights.lanes + row % nr
            return load(scales.dtype, weights.scale_tensors[slot] + index * scales.dtype.itemsize)

        return code

    decode = value_decoder(scheme, scheme.field, scale_readers(scheme, fetch, ops), ops)
    strand = strand_of(scheme.field.bits)

    def value(weights: Any, row: Lanes, column: Lanes) -> Lanes:
        line = row // nr * weights.steps + column // STRAND
        address = weights.codes + 4 * (line * weights.lanes + row % nr)
        code = _code_in(
            strand, lambda at: load(WORD, address + at * weights.stream_bytes), column % STRAND
        )
        channel_scale = np.float32(1)
        if scheme.channel_scales:
            channel_scale = load(_FLOAT32, weights.channel_scales + 4 * row)
        return decode(code, (weights, row, column), channel_scale)

    return value


def _word_offset(words: int, lanes: int, lane: Lanes, index: Lanes) -> Lanes:
    """Where one of a lane's words lies in a tile, as `word_places` has it."""
    first, width = index & -4, 4
    for start, size in pieces(words)[words // 4 :]:  # those of fewer than four words
        is_reached = index >= start
        first, width = first + is_reached * (start - first), width + is_reached * (size - width)
    return 4 * (lanes * first + lane * width + index - first)


def tile_reader(scheme: Scheme, ops: Ops, load: Load) -> ValueReader:
    """For a GPU's tiles."""
    layout = TileLayout.of(scheme)
    entries = {entry.position: entry for entry in layout.entries}

    def scale_word(cursor: Cursor, index: Lanes) -> Lanes:
        weights, row, column = cursor
        tile = column // BLOCK_K * weights.n_tiles + row // TILE_N
        offset = _word_offset(layout.scale_words, ROW_PAIRS, row % TILE_N // 2, index)
        return load(WORD, weights.scales + tile * layout.scale_bytes + offset)

    def fetch(slot: int) -> Reader:
        _, first_bit, bits, group_size = entries[scheme.group_scales[slot]]

        def code(cursor: Cursor) -> Lanes:
            _, row, column = cursor
            bit = first_bit + (column % BLOCK_K // group_size * 2 + row % 2) * bits
            held = scale_word(cursor, bit >> 5)
            if 32 % bits:  # the code may straddle two words
                held |= scale_word(cursor, bit + bits - 1 >> 5) << 32
            return held >> (bit & 31) & (1 << bits) - 1

        return code

    decode = value_decoder(scheme, scheme.field, scale_readers(scheme, fetch, ops), ops)

    def value(weights: Any, row: Lanes, column: Lanes) -> Lanes:
        tile = column // TILE_K * weights.n_tiles + row // TILE_N
        address = weights.codes + tile * layout.code_bytes
        lane = row % TILE_N // 2 * QUAD + column // 2 % QUAD
        slot = column % TILE_K // (MMA_K // 2) * 4 + row % 2 * 2 + column % 2

        def word(index: Lanes) -> Lanes:
            return load(WORD, address + _word_offset(layout.strand.words, WARP, lane, index))

        channel_scale = np.float32(1)
        if scheme.channel_scales:
            channel_scale = load(_FLOAT32, weights.factors + 8 * row)
        return decode(_code_in(layout.strand, word, slot), (weights, row, column), channel_scale)

    return value
