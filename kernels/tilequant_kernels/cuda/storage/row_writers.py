"""Device functions that overwrite one row of a packed matrix, as a buffer needs.

A row shares its words with its neighbour, which another thread may be writing. So atomics clear and
set only its own bits. They return nothing, so nobody waits for them.
"""

from collections.abc import Callable
from math import gcd
from typing import Any, NamedTuple

import numpy as np

from tilequant_kernels.codec.block_scales import Reader, scale_readers
from tilequant_kernels.codec.decoders import decoder
from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.stand_ins import from_levels
from tilequant_kernels.cuda.intrinsics.portable import atomic_and, atomic_or, device, ops_for, store
from tilequant_kernels.jit.casts import i64
from tilequant_kernels.jit.params import Address
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.target import Device

from .layout import (
    BLOCK_K,
    QUAD,
    ROW_PAIRS,
    TILE_K,
    TILE_N,
    WARP,
    PackedWeights,
    TileLayout,
    prescale_bits,
)
from .readers import word_locator

_WORD = (1 << 32) - 1


class RowWriters(NamedTuple):
    """`source` is whatever `code_of` reads the scales' codes from.

    put_codes(weights, row, even column, its code, the next column's)
    put_scales(weights, row, column, source)  for each multiple of `group_size`. It gives a bound on
                                              that group's weights, before the channel scale.
    put_factors(weights, row, source, bound, is_held)  last. It gives a bound on the weights.

    A row that is not held gets a NaN factor, so that whatever reads it gives NaN.
    """

    put_codes: Callable[..., None]
    put_scales: Callable[..., np.float32]
    put_factors: Callable[..., np.float32]
    group_size: int


@device
def _not_negative(index: int) -> int:
    """Once the compiler knows that, a division by a power of two is one shift."""
    return index & 0x7FFFFFFF


@device
def _replace_bits(address: Address, mask: int, bits: int) -> None:
    atomic_and(address, ~mask & _WORD)
    atomic_or(address, bits & mask & _WORD)


def _codes_writer(layout: TileLayout) -> Callable[..., None]:
    strand, code_bytes = layout.strand, layout.code_bytes
    planes, lane_bits, per_vector = (
        strand.plane_constants,
        strand.lane_bits,
        strand.codes_per_vector,
    )
    offset_of, count, is_bytes = word_locator(strand.words, WARP), len(planes), strand.bits == 8

    @device
    def put_codes(weights: PackedWeights, row: int, column: int, first: int, second: int) -> None:
        row, column = _not_negative(row), _not_negative(column)
        tile = weights.codes + (column // TILE_K * weights.n_tiles + row // TILE_N) * code_bytes
        lane = row % TILE_N // 2 * QUAD + column % 8 // 2
        vector, within = divmod(column % TILE_K // 8 * 4 + row % 2 * 2, per_vector)  # of its slot
        for plane in unroll(count):
            width, low, first_word, _ = planes[plane]
            position, shift = divmod(vector * width, lane_bits)
            word, bit = tile + offset_of(first_word + position, lane), within * lane_bits + shift
            both, ones = (
                (first >> low) % (1 << width) | second >> low << lane_bits,
                (1 << width) - 1,
            )
            if is_bytes:
                store(np.uint16(both), word + bit // 8)
            else:
                _replace_bits(word, (ones | ones << lane_bits) << bit, both << bit)

    return put_codes


def row_writers(gpu: Device, scheme: Scheme, code_of: Callable[[Any, int, int], int]) -> RowWriters:
    """`code_of(source, position, column)` gives the code in a scale tensor that covers a column."""
    layout, ops = TileLayout.of(scheme), ops_for(gpu)
    count, entries = len(layout.entries), (*map(tuple, layout.entries), (0, 0, 0, BLOCK_K))
    offset_of, scale_bytes = word_locator(layout.scale_words, ROW_PAIRS), layout.scale_bytes

    def fetch(slot: int) -> Reader:
        position = scheme.group_scales[slot]
        return device(lambda cursor: code_of(cursor[0], position, cursor[1]))

    scale_of, _, _, shift_of = scale_readers(scheme, fetch, ops)
    peak, is_affine = from_levels(scheme, ops, scheme.codes().peak_level), scheme.is_affine

    @device
    def put_scales(weights: PackedWeights, row: int, column: int, source: Any) -> np.float32:
        row, column = _not_negative(row), _not_negative(column)
        tile = weights.scales + (column // BLOCK_K * weights.n_tiles + row // TILE_N) * scale_bytes
        for entry in unroll(count):
            position, first_bit, bits, group_size = entries[entry]
            index, bit = divmod(
                first_bit + (column % BLOCK_K // group_size * 2 + row % 2) * bits, 32
            )
            word, pair = tile + offset_of(index, row % TILE_N // 2), row % TILE_N // 2
            code, mask = i64(code_of(source, position, column)), (1 << bits) - 1 << bit
            if bits == 16:
                store(np.uint16(code), word + bit // 8)
                continue
            _replace_bits(word, mask, code << bit)
            if mask >> 32:
                _replace_bits(tile + offset_of(index + 1, pair), mask >> 32, code << bit >> 32)
        scale = scale_of((source, column))
        bound = abs(scale) * peak(0)
        return bound + abs(shift_of((source, column), scale)) if is_affine else bound

    has_channel_scale = bool(scheme.channel_scales)  # one at most, since none spans rows
    decode, prescale, to_bits = (
        decoder(scheme.scale_tensors[0].field, ops),
        device(prescale_bits),
        ops.to_bits,
    )

    @device
    def put_factors(
        weights: PackedWeights, row: int, source: Any, bound: np.float32, is_held: bool
    ) -> np.float32:
        factor = np.float32(1)
        if has_channel_scale:
            store(np.uint32(code_of(source, 0, 0)), weights.channel_scales + 8 * row)
            factor = np.float32(decode(code_of(source, 0, 0)))
        store(factor if is_held else np.float32(np.nan), weights.factors + 8 * row)
        store(np.uint32(prescale(i64(to_bits(bound)))), weights.factors + 8 * row + 4)
        return abs(bound * factor)

    group_size = gcd(BLOCK_K, *(entry.group_size for entry in layout.entries))
    return RowWriters(_codes_writer(layout), put_scales, put_factors, group_size)
