"""Device functions that read strands and headers, for every tier."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..casts import i64
from ..decoders import Ops
from ..layout.fields import Field
from ..layout.scheme import Scheme
from ..strands import STRAND, Cursor, group_reader
from ..terms import Term, Terms, block_terms, value_decoder
from ..unroll import unroll
from .kernel import Address
from .portable import device, load, registers
from .slabs import CHUNK, LANE_CELLS, PAIRS, SLAB, SLOT_CELLS, WARP, Geometry, Slabs, word_places

Words = Any  # a strand's or a header's words, in registers


@device
def word_of(words: Words, index: int) -> int:
    return i64(words[index])


def header_reader(word: Callable[[Any, int], int]) -> Callable[[Any, int, int], int]:
    """Make `code(header, first bit, bits)`, given `word(header, index)`."""

    @device
    def code(header: Any, bit: int, bits: int) -> int:
        value = word(header, bit >> 5) >> (bit & 31)
        if 32 % bits and (bit & 31) + bits > 32:
            value |= word(header, (bit >> 5) + 1) << 32 - (bit & 31)
        return value & (1 << bits) - 1

    return code


def header_terms(scheme: Scheme, ops: Ops, word: Callable[[Any, int], int] = word_of) -> Terms:
    """The terms for a cursor `(header, column in the chunk, row in the pair)`."""
    header_code = header_reader(word)
    entries = {entry.position: entry for entry in Geometry.of(scheme).entries}

    def fetch(slot: int) -> Term:
        _, first_bit, bits, span = entries[scheme.inner[slot]]

        @device
        def code(cursor: Cursor) -> int:
            header, column, row = cursor
            return header_code(header, first_bit + (column // span * 2 + row) * bits, bits)

        return code

    return block_terms(scheme, fetch, ops)


def code_reader(geometry: Geometry) -> Callable[[Words, int], int]:
    """Make `code(strand, slot)`."""
    bits, lane_bits = geometry.bits, geometry.lane_bits
    read_group, per_group = group_reader(bits, lane_bits, word_of, device), 32 // lane_bits

    @device
    def code(strand: Words, slot: int) -> int:
        group = read_group(strand, slot // per_group)
        return group >> slot % per_group * lane_bits & (1 << bits) - 1

    return code


def _word_loader(count: int, lanes: int) -> Callable[..., None]:
    places = word_places(count, lanes)

    @device
    def load_words(words: Words, address: Address, lane: int) -> None:
        for index in unroll(count):
            words[index] = load(np.uint32, address + places[index][0] + lane * places[index][1])

    return load_words


def strand_loader(geometry: Geometry) -> tuple[Callable[..., None], tuple, tuple]:
    """Make `load_strand(strand, header, weights, slab, tile, lane)`, and blanks for the two."""
    load_codes = _word_loader(geometry.bits, WARP)
    load_header = _word_loader(geometry.header_words, PAIRS)
    code_bytes, header_bytes = geometry.code_bytes, geometry.header_bytes

    @device
    def load_strand(
        strand: Words, header: Words, weights: Slabs, slab: int, tile: int, lane: int
    ) -> None:
        load_codes(strand, weights.codes + (slab * weights.tiles + tile) * code_bytes, lane)
        address = weights.headers + (slab // 2 * weights.tiles + tile) * header_bytes
        load_header(header, address, int(LANE_CELLS[lane, 0]) // 2)

    blank = (np.uint32(0),)
    return load_strand, blank * geometry.bits, blank * (geometry.header_words + 1)


def strand_decoder(scheme: Scheme, field: Field, ops: Ops, put: Callable) -> Callable[..., None]:
    """Make `decode(weights, slab, tile, lane, target)` for the portable kernels.

    It calls `put(target, row in the tile, column in the slab, value)` for each of the 32 values.
    """
    geometry = Geometry.of(scheme)
    (load_strand, no_strand, no_header), code = strand_loader(geometry), code_reader(geometry)
    value = value_decoder(scheme, field, header_terms(scheme, ops), ops)
    slots = tuple(map(tuple, SLOT_CELLS.tolist()))

    @device
    def decode(weights: Slabs, slab: int, tile: int, lane: int, target: Any) -> None:
        strand, header = registers(no_strand), registers(no_header)
        load_strand(strand, header, weights, slab, tile, lane)
        top, left = int(LANE_CELLS[lane, 0]), int(LANE_CELLS[lane, 1])
        factors = weights.factors + 8 * (2 * PAIRS * tile + top)
        outer = load(np.float32, factors), load(np.float32, factors + 8)
        for slot in unroll(STRAND):
            row, column = slots[slot]
            cursor = header, slab * SLAB % CHUNK + column, row
            put(target, top + row, left + column, value(code(strand, slot), cursor, outer[row]))

    return decode
