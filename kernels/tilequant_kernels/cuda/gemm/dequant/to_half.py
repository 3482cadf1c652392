"""Fragments of whole weights, scales included, for kernels that use each weight many times.

Scales multiply the levels as halves. A normaliser keeps them from overflowing, and headroom,
where there is any, moves them as far from the subnormals as is then safe.
"""

from collections.abc import Callable
from math import floor, log2
from typing import NamedTuple

import numpy as np

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import Cursor, bit_planes
from tilequant_kernels.cuda.intrinsics.device_ops import load_shared
from tilequant_kernels.cuda.intrinsics.instructions import (
    Floats,
    Half2,
    doubled_halves,
    permute_bytes,
)
from tilequant_kernels.cuda.intrinsics.portable import device, ops_for, registers
from tilequant_kernels.cuda.storage.layout import (
    BLOCK_K,
    MMA_K,
    ROW_PAIRS,
    TILE_K,
    WARP,
    TileLayout,
)
from tilequant_kernels.cuda.storage.readers import Words, packed_scale_readers
from tilequant_kernels.jit.casts import i32, i64, u32
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.fields import Field

from .fragments import NEGATIVE_ZEROS, Fragment, fragment_decoder

_NO_SHIFTS = (u32(NEGATIVE_ZEROS),) * 2


class ScaledWeights(NamedTuple):
    """The fragments are the weights times their normaliser, if `is_prescaled`, over `unit`."""

    fragment: Callable[..., Fragment]
    unit: float
    is_prescaled: bool = True


def _headroom(scheme: Scheme, gain: float) -> float:
    return 2.0 ** min(14, floor(log2(2**15 * scheme.peak_level / gain)))


def scaled_weights(capability: int, scheme: Scheme, field: Field, half2: Half2) -> ScaledWeights:
    """`fragment(strand, packed_scales, step of the k_block, the two rows' prescales)`."""
    decoder, fma, pack = fragment_decoder(capability, scheme, field, half2), *half2[2:4]
    if not scheme.group_scales:
        levels, gain = decoder.lifted(half2)
        bare = device(lambda strand, packed_scales, step, prescales: levels(strand, step % 4))
        return ScaledWeights(bare, gain * scheme.unit, is_prescaled=False)
    scale_of, _, _, shift_of = packed_scale_readers(scheme, ops_for(capability))
    (decode, gain, lift), group_size, is_affine = (
        decoder,
        scheme.group_size(BLOCK_K),
        scheme.is_affine,
    )
    # Factors are fewer than levels, so they take the lift, which leaves them no headroom.
    has_lift, lifts = lift != 1, half2.pair(lift)
    headroom = 1.0 if has_lift else _headroom(scheme, gain)
    for_scales, for_shifts = np.float32(headroom * gain), np.float32(headroom)

    @device
    def terms(cursor: Cursor, prescale: np.float32) -> Floats:
        scale = scale_of(cursor)
        shift = shift_of(cursor, scale)
        return scale * (prescale * for_scales), shift * (prescale * for_shifts)

    @device
    def fragment(strand: Words, packed_scales: Words, step: int, prescales: Floats) -> Fragment:
        column = step * MMA_K // group_size * group_size
        first = terms((packed_scales, column, 0), prescales[0])
        second = terms((packed_scales, column, 1), prescales[1])
        factors = pack(first[0], second[0])
        scales = doubled_halves(fma(factors, lifts, NEGATIVE_ZEROS) if has_lift else factors)
        shifts = doubled_halves(pack(first[1], second[1])) if is_affine else _NO_SHIFTS
        upper, lower = (scales[0], shifts[0]), (scales[1], shifts[1])
        a, b, c, d = decode(strand, step % 4)
        return fma(a, upper), fma(b, lower), fma(c, upper), fma(d, lower)

    return ScaledWeights(fragment, scheme.unit / headroom)


def _quarter_reader(layout: TileLayout) -> Callable[..., None]:
    """Make `read(strand, address, lane, quarter)`, which brings four of a strand's codes, two rows
    by two columns, from shared memory to where a decoder looks for its first four."""
    lane_bits, widths = layout.lane_bits, bit_planes(layout.bits, layout.lane_bits)
    count = len(widths)

    @device
    def read(strand: Words, address: int, lane: int, quarter: int) -> None:
        for plane in unroll(count):
            width, low, _ = widths[plane]
            position, shift = divmod(quarter * lane_bits // 8 * width, lane_bits)
            if lane_bits == 4:
                shift += quarter % 2 * 16
            offset = 4 * (WARP * (low + position // 4 * 4) + lane * min(width, 4) + position % 4)
            strand[low] = load_shared(np.uint32, address + offset) >> shift

    return read


def _shared_scales_reader(words: int) -> Callable[[Cursor, int], int]:
    whole = words // 4 * 4

    @device
    def word(packed_scales: Cursor, index: int) -> int:
        address, pair = packed_scales
        is_last = index == words - 1 and words % 2 == 1
        first, width = (index & -4, 4) if index < whole else (index, 1) if is_last else (whole, 2)
        offset = 4 * (ROW_PAIRS * first + pair * width + index - first)
        return i64(load_shared(np.uint32, address + offset))

    return word


def transposed_weights(
    capability: int, scheme: Scheme, field: Field, half2: Half2
) -> ScaledWeights:
    """`fragment(n_tile, column, lane, prescale)`: 16 columns of a chunk, transposed.

    `n_tile` has the addresses of a tile's codes, headers and factors in shared memory.

    No lanes trade registers. Each reads its four values for a pair of rows from the strand that
    happens to hold them, and one byte shuffle turns those rows into columns.
    """
    decode, gain = fragment_decoder(capability, scheme, field, half2).lifted(half2)
    fma, pack = half2.fma, half2.pack
    layout, headroom = TileLayout.of(scheme), _headroom(scheme, gain)
    word, read_quarter = _shared_scales_reader(layout.scale_words), _quarter_reader(layout)
    scale_of, _, _, shift_of = packed_scale_readers(scheme, ops_for(capability), word)
    for_scales, for_shifts = np.float32(headroom * gain), np.float32(headroom)
    no_strand = (u32(0),) * layout.bits
    has_channel_scales = bool(scheme.channel_scales)
    is_affine = scheme.is_affine

    @device
    def terms(cursor: Cursor, factors: int, prescale: np.float32) -> Floats:
        scale, channel_scales = scale_of(cursor), prescale
        if has_channel_scales:
            channel_scales *= load_shared(np.float32, factors + 8 * cursor[2])
        return scale * (channel_scales * for_scales), shift_of(cursor, scale) * (
            channel_scales * for_shifts
        )

    @device
    def two_rows(n_tile: Cursor, column: int, lane: int, pair: int, prescale: np.float32) -> tuple:
        (codes, scales_at, factors), strand = n_tile, registers(no_strand)
        read_quarter(strand, codes, 4 * pair + (lane >> 2 & 3), column % TILE_K // 8 + (lane >> 4))
        upper, lower, _, _ = decode(strand, 0)
        first = terms(((scales_at, pair), column, 0), factors + 16 * pair, prescale)
        second = terms(((scales_at, pair), column, 1), factors + 16 * pair, prescale)
        scales = pack(first[0], second[0])
        shifts = pack(first[1], second[1]) if is_affine else u32(NEGATIVE_ZEROS)
        left, right = permute_bytes(upper, lower, 0x5410), permute_bytes(upper, lower, 0x7632)
        return fma(left, scales, shifts), fma(right, scales, shifts)

    @device
    def fragment(n_tile: Cursor, column: int, lane: int, prescale: np.float32) -> Fragment:
        pair = i32(lane & 3)
        upper = two_rows(n_tile, column, lane, pair, prescale)
        return upper + two_rows(n_tile, column, lane, pair + 4, prescale)

    return ScaledWeights(fragment, scheme.unit / headroom)
