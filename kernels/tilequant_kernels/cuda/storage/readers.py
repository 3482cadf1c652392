"""Device functions that read strands and packed scales, for every kernel."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tilequant_kernels.codec.block_scales import Reader, ScaleReaders, scale_readers, value_decoder
from tilequant_kernels.codec.decoders.ops import Ops, Words
from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.stand_ins import from_levels
from tilequant_kernels.codec.strands import STRAND, Cursor, vector_reader
from tilequant_kernels.cuda.intrinsics.portable import device, load, ops_for, registers
from tilequant_kernels.jit.casts import i32, i64
from tilequant_kernels.jit.params import Address
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.fields import Field
from tilequant_kernels.layout.target import Device

from .layout import (
    BLOCK_K,
    ROW_PAIRS,
    TILE_K,
    WARP,
    PackedWeights,
    TileLayout,
    fragment_order,
    word_places,
)

NO_VALUES = (np.float32(0),) * STRAND


@device
def word_of(words: Words, index: int) -> int:
    return i64(words[index])


def scale_code_reader(word: Callable[[Any, int], int]) -> Callable[[Any, int, int], int]:
    """Make `code(packed_scales, first bit, bits)`, given `word(packed_scales, index)`."""

    @device
    def code(packed_scales: Any, bit: int, bits: int) -> int:
        value = word(packed_scales, bit >> 5) >> (bit & 31)
        if 32 % bits and (bit & 31) + bits > 32:
            value |= word(packed_scales, (bit >> 5) + 1) << 32 - (bit & 31)
        return value & (1 << bits) - 1

    return code


_code_in_registers = scale_code_reader(word_of)


def packed_scale_readers(
    scheme: Scheme, ops: Ops, scale_code: Callable[[Any, int, int], int] = _code_in_registers
) -> ScaleReaders:
    """The scales at a cursor `(packed_scales, column in the K block, row in the pair)`."""
    entries = {entry.position: entry for entry in TileLayout.of(scheme).entries}

    def fetch(slot: int) -> Reader:
        position, first_bit, bits, group_size = entries[scheme.group_scales[slot]]
        convert_pair: Any = ops.pair_converters.get(scheme.scale_tensors[position].field)

        @device
        def code(cursor: Cursor) -> int:
            packed_scales, column, row = cursor
            return scale_code(
                packed_scales, first_bit + (column // group_size * 2 + row) * bits, bits
            )

        @device
        def number(cursor: Cursor) -> np.float32:  # one instruction converts both rows' scales
            packed_scales, column, row = cursor
            both = convert_pair(
                scale_code(packed_scales, first_bit + column // group_size * 16, 16)
            )
            return both[1] if row else both[0]

        return number if convert_pair else code

    converted = dict.fromkeys(ops.pair_converters, device(lambda number: number))
    return scale_readers(scheme, fetch, ops._replace(converters={**ops.converters, **converted}))


def bound_finder(scheme: Scheme, ops: Ops) -> Callable[[Words, int], int]:
    """Make `bound(packed_scales, row)`: a bound on a K block's weights, before channel scales.

    It is a float32's bits, which compare as the floats do, with NaN the greatest.
    """
    (scale_of, _, _, shift_of), to_bits = packed_scale_readers(scheme, ops), ops.to_bits
    group_size = scheme.group_size(BLOCK_K)
    peak = from_levels(scheme, ops, scheme.codes().peak_level)
    is_affine = scheme.is_affine

    @device
    def bound(packed_scales: Words, row: int) -> int:
        greatest = i32(0)
        for part in unroll(BLOCK_K // group_size):
            scale = scale_of((packed_scales, part * group_size, row))
            reach = abs(scale) * peak(0)
            if is_affine:
                reach += abs(shift_of((packed_scales, part * group_size, row), scale))
            greatest = max(greatest, i32(to_bits(reach) & 0x7FFFFFFF))
        return greatest

    return bound


def code_reader(layout: TileLayout) -> Callable[[Words, int], int]:
    """Make `code(strand, slot)`."""
    bits, lane_bits = layout.strand
    read_vector = vector_reader(layout.strand, word_of, device)
    per_vector = layout.strand.codes_per_vector

    @device
    def code(strand: Words, slot: int) -> int:
        group = read_vector(strand, slot // per_vector)
        return group >> slot % per_vector * lane_bits & (1 << bits) - 1

    return code


def word_locator(words: int, lanes: int) -> Callable[[int, int], int]:
    """Make `offset(index, lane)`: `word_places`, for an index that is not a constant."""
    whole = words // 4 * 4

    @device
    def offset(index: int, lane: int) -> int:
        is_last = index == words - 1 and words % 2 == 1
        first, width = (index & -4, 4) if index < whole else (index, 1) if is_last else (whole, 2)
        return 4 * (lanes * first + lane * width + index - first)

    return offset


def _word_loader(count: int, lanes: int) -> Callable[..., None]:
    places = word_places(count, lanes)

    @device
    def load_words(words: Words, address: Address, lane: int) -> None:
        for index in unroll(count):
            words[index] = load(np.uint32, address + places[index][0] + lane * places[index][1])

    return load_words


def strand_loader(gpu: Device, layout: TileLayout) -> tuple[Callable[..., None], tuple, tuple]:
    """Make `load_strand(strand, packed_scales, weights, k_tile, n_tile, lane)`.

    It also gives tuples of zeros from which to make the two arrays of registers.
    """
    lane_origins = fragment_order(gpu).lane_origins
    load_codes = _word_loader(layout.strand.words, WARP)
    load_scales = _word_loader(layout.scale_words, ROW_PAIRS)
    code_bytes, scale_bytes = layout.code_bytes, layout.scale_bytes

    @device
    def load_strand(
        strand: Words,
        packed_scales: Words,
        weights: PackedWeights,
        k_tile: int,
        n_tile: int,
        lane: int,
    ) -> None:
        load_codes(strand, weights.codes + (k_tile * weights.n_tiles + n_tile) * code_bytes, lane)
        address = weights.scales + (k_tile // 2 * weights.n_tiles + n_tile) * scale_bytes
        load_scales(packed_scales, address, int(lane_origins[lane, 0]) // 2)

    blank = (np.uint32(0),)
    return load_strand, blank * layout.strand.words, blank * (layout.scale_words + 1)


def strand_decoder(gpu: Device, scheme: Scheme, field: Field) -> Callable[..., None]:
    """Make `decode(weights, k_tile, n_tile, lane, values)`: the portable form, to 32 floats."""
    layout, ops = TileLayout.of(scheme), ops_for(gpu)
    lane_origins, _, slots = fragment_order(gpu)
    (load_strand, no_strand, no_scales), code = strand_loader(gpu, layout), code_reader(layout)
    value = value_decoder(scheme, field, packed_scale_readers(scheme, ops), ops)

    @device
    def fill(
        values: Any, strand: Words, packed_scales: Words, left: int, channel_scales: tuple
    ) -> None:
        for slot in unroll(STRAND):
            row, column = slots[slot]
            values[slot] = value(
                code(strand, slot), (packed_scales, left + column, row), channel_scales[row]
            )

    @device
    def decode(weights: PackedWeights, k_tile: int, n_tile: int, lane: int, values: Any) -> None:
        strand, packed_scales = registers(no_strand), registers(no_scales)
        load_strand(strand, packed_scales, weights, k_tile, n_tile, lane)
        factors = weights.factors + 8 * (2 * ROW_PAIRS * n_tile + int(lane_origins[lane, 0]))
        channel_scales = load(np.float32, factors), load(np.float32, factors + 8)
        if k_tile % 2:  # two copies, since only a constant index keeps an array in registers
            fill(values, strand, packed_scales, TILE_K, channel_scales)
        else:
            fill(values, strand, packed_scales, 0, channel_scales)

    return decode
