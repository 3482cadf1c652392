"""Device functions that read strands and headers, for every tier."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tilequant_kernels.codec.block_scales import Term, Terms, block_terms, value_decoder
from tilequant_kernels.codec.decoders import Ops
from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import STRAND, Cursor, group_reader
from tilequant_kernels.cuda.intrinsics.portable import device, load, registers
from tilequant_kernels.jit.casts import i32, i64
from tilequant_kernels.jit.params import Address
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.fields import Field

from .layout import CHUNK, LANE_CELLS, PAIRS, SLAB, SLOTS, WARP, Geometry, Slabs, word_places

Words = Any  # a strand's or a header's words, in registers
NO_VALUES = (np.float32(0),) * STRAND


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
        position, first_bit, bits, span = entries[scheme.inner[slot]]
        convert_pair: Any = ops.pair_converters.get(scheme.grids[position].field)

        @device
        def code(cursor: Cursor) -> int:
            header, column, row = cursor
            return header_code(header, first_bit + (column // span * 2 + row) * bits, bits)

        @device
        def number(cursor: Cursor) -> np.float32:  # the two rows share the conversion
            header, column, row = cursor
            both = convert_pair(header_code(header, first_bit + column // span * 16, 16))
            return both[1] if row else both[0]

        return number if convert_pair else code

    converted = dict.fromkeys(ops.pair_converters, device(lambda number: number))
    return block_terms(scheme, fetch, ops._replace(converters={**ops.converters, **converted}))


def bound_finder(scheme: Scheme, ops: Ops) -> Callable[[Words, int], int]:
    """Make `bound(header, row)`: how far a chunk's values can reach, before the outer scales.

    It is a float32's bits, so that NaN is the greatest.
    """
    (scale_of, _, _, shift_of), to_bits = header_terms(scheme, ops), ops.to_bits
    span, peak, is_affine = scheme.span(CHUNK), np.float32(scheme.peak_level), scheme.is_affine

    @device
    def bound(header: Words, row: int) -> int:
        greatest = i32(0)
        for part in unroll(CHUNK // span):
            scale = scale_of((header, part * span, row))
            reach = abs(scale) * peak
            if is_affine:
                reach += abs(shift_of((header, part * span, row), scale))
            greatest = max(greatest, i32(to_bits(reach) & 0x7FFFFFFF))
        return greatest

    return bound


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


def strand_decoder(scheme: Scheme, field: Field, ops: Ops) -> Callable[..., None]:
    """Make `decode(weights, slab, tile, lane, values)`, which fills 32 floats by slot."""
    geometry = Geometry.of(scheme)
    (load_strand, no_strand, no_header), code = strand_loader(geometry), code_reader(geometry)
    value = value_decoder(scheme, field, header_terms(scheme, ops), ops)

    @device
    def fill(values: Any, strand: Words, header: Words, left: int, outer: tuple) -> None:
        for slot in unroll(STRAND):
            row, column = SLOTS[slot]
            values[slot] = value(code(strand, slot), (header, left + column, row), outer[row])

    @device
    def decode(weights: Slabs, slab: int, tile: int, lane: int, values: Any) -> None:
        strand, header = registers(no_strand), registers(no_header)
        load_strand(strand, header, weights, slab, tile, lane)
        factors = weights.factors + 8 * (2 * PAIRS * tile + int(LANE_CELLS[lane, 0]))
        outer = load(np.float32, factors), load(np.float32, factors + 8)
        if slab % 2:  # registers can be picked only by constants
            fill(values, strand, header, SLAB, outer)
        else:
            fill(values, strand, header, 0, outer)

    return decode
