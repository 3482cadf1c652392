"""Fragments of whole weights, scales included, for kernels that use each weight many times.

Scales multiply the levels as halves. A normaliser keeps them from overflowing, and headroom,
where there is any, moves them as far from the subnormals as is then safe.
"""

from collections.abc import Callable
from math import floor, log2
from typing import NamedTuple

import numpy as np

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import Cursor, planes
from tilequant_kernels.cuda.intrinsics.device_ops import load_shared
from tilequant_kernels.cuda.intrinsics.instructions import (
    Floats,
    Halves,
    doubled_halves,
    permute_bytes,
)
from tilequant_kernels.cuda.intrinsics.portable import device, ops_for, registers
from tilequant_kernels.cuda.storage.layout import CHUNK, PAIRS, SLAB, STEP, WARP, Geometry
from tilequant_kernels.cuda.storage.readers import Words, header_terms
from tilequant_kernels.jit.casts import i32, i64, u32
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.fields import Field

from .fragments import NEGATIVE_ZEROS, Fragment, fragment_decoder

_NO_SHIFTS = (u32(NEGATIVE_ZEROS),) * 2


class Weights(NamedTuple):
    """The fragments are the weights times their normaliser, if `is_normalised`, over `unit`."""

    fragment: Callable[..., Fragment]
    unit: float
    is_normalised: bool = True


def _headroom(scheme: Scheme, gain: float) -> float:
    return 2.0 ** min(14, floor(log2(2**15 * scheme.peak_level / gain)))


def weights_along(capability: int, scheme: Scheme, field: Field, halves: Halves) -> Weights:
    """`fragment(strand, header, step of the chunk, the two rows' normalisers)`."""
    decoder, fma, pack = fragment_decoder(capability, scheme, field, halves), *halves[2:4]
    if not scheme.inner:
        levels, gain = decoder.lifted(halves)
        bare = device(lambda strand, header, step, normalisers: levels(strand, step % 4))
        return Weights(bare, gain * scheme.unit, is_normalised=False)
    scale_of, _, _, shift_of = header_terms(scheme, ops_for(capability))
    (decode, gain, lift), span, is_affine = decoder, scheme.span(CHUNK), scheme.is_affine
    # Factors are fewer than levels, so they take the lift, which leaves them no headroom.
    has_lift, lifts = lift != 1, halves.pair(lift)
    headroom = 1.0 if has_lift else _headroom(scheme, gain)
    for_scales, for_shifts = np.float32(headroom * gain), np.float32(headroom)

    @device
    def terms(cursor: Cursor, normaliser: np.float32) -> Floats:
        scale = scale_of(cursor)
        shift = shift_of(cursor, scale)
        return scale * (normaliser * for_scales), shift * (normaliser * for_shifts)

    @device
    def fragment(strand: Words, header: Words, step: int, normalisers: Floats) -> Fragment:
        column = step * STEP // span * span
        first = terms((header, column, 0), normalisers[0])
        second = terms((header, column, 1), normalisers[1])
        factors = pack(first[0], second[0])
        scales = doubled_halves(fma(factors, lifts, NEGATIVE_ZEROS) if has_lift else factors)
        shifts = doubled_halves(pack(first[1], second[1])) if is_affine else _NO_SHIFTS
        upper, lower = (scales[0], shifts[0]), (scales[1], shifts[1])
        a, b, c, d = decode(strand, step % 4)
        return fma(a, upper), fma(b, lower), fma(c, upper), fma(d, lower)

    return Weights(fragment, scheme.unit / headroom)


def _quarter_reader(geometry: Geometry) -> Callable[..., None]:
    """Make `read(strand, address, lane, quarter)`, which brings four of a strand's codes, two rows
    by two columns, from shared memory to where a decoder looks for its first four."""
    lane_bits, widths = geometry.lane_bits, planes(geometry.bits, geometry.lane_bits)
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


def _shared_header_reader(words: int) -> Callable[[Cursor, int], int]:
    whole = words // 4 * 4

    @device
    def word(header: Cursor, index: int) -> int:
        address, pair = header
        is_last = index == words - 1 and words % 2 == 1
        first, width = (index & -4, 4) if index < whole else (index, 1) if is_last else (whole, 2)
        offset = 4 * (PAIRS * first + pair * width + index - first)
        return i64(load_shared(np.uint32, address + offset))

    return word


def weights_across(capability: int, scheme: Scheme, field: Field, halves: Halves) -> Weights:
    """`fragment(tile, column, lane, normaliser)`: 16 columns of a chunk, transposed.

    `tile` has the addresses of a tile's codes, headers and factors in shared memory.

    No lanes trade registers. Each reads its four values for a pair of rows from the strand that
    happens to hold them, and one byte shuffle turns those rows into columns.
    """
    decode, gain = fragment_decoder(capability, scheme, field, halves).lifted(halves)
    fma, pack = halves.fma, halves.pack
    geometry, headroom = Geometry.of(scheme), _headroom(scheme, gain)
    word, read_quarter = _shared_header_reader(geometry.header_words), _quarter_reader(geometry)
    scale_of, _, _, shift_of = header_terms(scheme, ops_for(capability), word)
    for_scales, for_shifts = np.float32(headroom * gain), np.float32(headroom)
    no_strand = (u32(0),) * geometry.bits
    has_outer = bool(scheme.outer)
    is_affine = scheme.is_affine

    @device
    def terms(cursor: Cursor, factors: int, normaliser: np.float32) -> Floats:
        scale, outer = scale_of(cursor), normaliser
        if has_outer:
            outer *= load_shared(np.float32, factors + 8 * cursor[2])
        return scale * (outer * for_scales), shift_of(cursor, scale) * (outer * for_shifts)

    @device
    def two_rows(tile: Cursor, column: int, lane: int, pair: int, normaliser: np.float32) -> tuple:
        (codes, headers, factors), strand = tile, registers(no_strand)
        read_quarter(strand, codes, 4 * pair + (lane >> 2 & 3), column % SLAB // 8 + (lane >> 4))
        upper, lower, _, _ = decode(strand, 0)
        first = terms(((headers, pair), column, 0), factors + 16 * pair, normaliser)
        second = terms(((headers, pair), column, 1), factors + 16 * pair, normaliser)
        scales = pack(first[0], second[0])
        shifts = pack(first[1], second[1]) if is_affine else u32(NEGATIVE_ZEROS)
        left, right = permute_bytes(upper, lower, 0x5410), permute_bytes(upper, lower, 0x7632)
        return fma(left, scales, shifts), fma(right, scales, shifts)

    @device
    def fragment(tile: Cursor, column: int, lane: int, normaliser: np.float32) -> Fragment:
        pair = i32(lane & 3)
        upper = two_rows(tile, column, lane, pair, normaliser)
        return upper + two_rows(tile, column, lane, pair + 4, normaliser)

    return Weights(fragment, scheme.unit / headroom)
