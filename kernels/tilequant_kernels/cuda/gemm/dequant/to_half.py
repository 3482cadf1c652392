"""Fragments of float16 or bfloat16 weights with their group scales already multiplied in.

Kernels that use a weight for many rows of `x` scale it once, here, and the sums can then stay in
the tensor cores to the end. Float16 has little range, so each row is first multiplied by its
prescale, which brings it within one, and then by a headroom, which moves it as far above the
subnormals as is safe. The epilogue undoes both.
"""

from collections.abc import Callable
from math import floor, log2
from typing import NamedTuple

import numpy as np

from tilequant_kernels.codec.decoders.forms import Fragment
from tilequant_kernels.codec.decoders.ops import Words
from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import Cursor
from tilequant_kernels.cuda.gemm.configs import Variant
from tilequant_kernels.cuda.intrinsics.device_ops import load_shared
from tilequant_kernels.cuda.intrinsics.instructions import (
    Floats,
    doubled_halves,
    half2_of,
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
from tilequant_kernels.cuda.storage.readers import (
    packed_scale_readers,
    scale_code_reader,
    word_locator,
)
from tilequant_kernels.jit.casts import i32, i64, u32
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.axes import N
from tilequant_kernels.layout.target import Device

from .fragments import NEGATIVE_ZEROS, fragment_decoder, lifted_decoder

_NO_SHIFTS = (u32(NEGATIVE_ZEROS),) * 2


class ScaledWeights(NamedTuple):
    """A weight is its fragment times `post_scale`, over its row's prescale if `is_prescaled`."""

    fragment: Callable[..., Fragment]
    post_scale: float
    is_prescaled: bool = True


def _headroom(scheme: Scheme, decoder_scale: float) -> float:
    """The largest power of two that overflows neither a prescaled weight nor its scale."""
    return 2.0 ** min(14, floor(log2(2**15 * scheme.codes().peak_level / decoder_scale)))


def scaled_weights(gpu: Device, scheme: Scheme, variant: Variant) -> ScaledWeights:
    """`fragment(strand, packed_scales, step in the K block, the two rows' prescales)`."""
    half2 = half2_of(variant.dtype)
    decoder, fma, pack = fragment_decoder(gpu, scheme, variant), half2.fma, half2.pack
    if not scheme.group_scales:
        levels, decoder_scale = lifted_decoder(gpu, scheme, variant)
        bare = device(lambda strand, packed_scales, step, prescales: levels(strand, step % 4))
        return ScaledWeights(bare, decoder_scale * scheme.unit, is_prescaled=False)
    scale_of, _, _, shift_of = packed_scale_readers(scheme, ops_for(gpu))
    decode, decoder_scale, lift = decoder
    group_size = scheme.group_size(BLOCK_K)
    is_affine = scheme.is_affine
    # Fold the decoder's power-of-two lift into the block scales. That costs one multiplication per
    # block instead of one per weight. A lifted scale can come near the format's maximum, so no
    # headroom may be folded in as well.
    has_lift, lifts = lift != 1, half2.pair(lift)
    headroom = 1.0 if has_lift else _headroom(scheme, decoder_scale)
    for_scales, for_shifts = np.float32(headroom * decoder_scale), np.float32(headroom)

    @device
    def scale_and_shift(cursor: Cursor, prescale: np.float32) -> Floats:
        scale = scale_of(cursor)
        shift = shift_of(cursor, scale)
        return scale * (prescale * for_scales), shift * (prescale * for_shifts)

    @device
    def fragment(strand: Words, packed_scales: Words, step: int, prescales: Floats) -> Fragment:
        column = step * MMA_K // group_size * group_size
        first = scale_and_shift((packed_scales, column, 0), prescales[0])
        second = scale_and_shift((packed_scales, column, 1), prescales[1])
        factors = pack(first[0], second[0])
        scales = doubled_halves(fma(factors, lifts, NEGATIVE_ZEROS) if has_lift else factors)
        shifts = doubled_halves(pack(first[1], second[1])) if is_affine else _NO_SHIFTS
        upper, lower = (scales[0], shifts[0]), (scales[1], shifts[1])
        a, b, c, d = decode(strand, step % 4)
        return fma(a, upper), fma(b, lower), fma(c, upper), fma(d, lower)

    return ScaledWeights(fragment, scheme.unit / headroom)


def _quarter_reader(layout: TileLayout) -> Callable[..., None]:
    """Make `read(strand, address, lane, quarter)`, for a tile in shared memory.

    It fetches four codes of `lane`'s strand, two rows by two columns, and shifts them to where a
    decoder looks for a strand's first four.
    """
    lane_bits, planes = layout.strand.lane_bits, layout.strand.plane_constants
    count = len(planes)

    @device
    def read(strand: Words, address: int, lane: int, quarter: int) -> None:
        for plane in unroll(count):
            width, _, first_word, _ = planes[plane]
            position, shift = divmod(quarter * lane_bits // 8 * width, lane_bits)
            if lane_bits == 4:
                shift += quarter % 2 * 16
            offset = 4 * (
                WARP * (first_word + position // 4 * 4) + lane * min(width, 4) + position % 4
            )
            strand[first_word] = load_shared(np.uint32, address + offset) >> shift

    return read


def _shared_scales_reader(words: int) -> Callable[[Cursor, int], int]:
    """Make `word((address, pair), index)`, for packed scales in shared memory."""
    offset_of = word_locator(words, ROW_PAIRS)

    @device
    def word(packed_scales: Cursor, index: int) -> int:
        address, pair = packed_scales
        return i64(load_shared(np.uint32, address + offset_of(index, pair)))

    return word


def transposed_weights(gpu: Device, scheme: Scheme, variant: Variant) -> ScaledWeights:
    """`fragment(tile, column, lane, prescale)`, for a product that sums over the stored rows.

    The fragment is 16 columns of a tile, transposed. `tile` has the addresses of its codes, packed
    scales and factors in shared memory. No lanes trade registers: each reads two rows by two
    columns from the strand that holds them, and a byte permute turns those rows into columns.
    """
    decode, decoder_scale = lifted_decoder(gpu, scheme, variant)
    fma, pack = half2_of(variant.dtype).fma, half2_of(variant.dtype).pack
    layout, headroom = TileLayout.of(scheme), _headroom(scheme, decoder_scale)
    word, read_quarter = _shared_scales_reader(layout.scale_words), _quarter_reader(layout)
    scale_of, _, _, shift_of = packed_scale_readers(scheme, ops_for(gpu), scale_code_reader(word))
    for_scales, for_shifts = np.float32(headroom * decoder_scale), np.float32(headroom)
    no_strand = (u32(0),) * layout.strand.words
    has_channel_scales = scheme.loads_channel_scales_in_mainloop(N)
    is_affine = scheme.is_affine

    @device
    def scale_and_shift(cursor: Cursor, factors: int, prescale: np.float32) -> Floats:
        scale, factor = scale_of(cursor), prescale
        if has_channel_scales:
            factor *= load_shared(np.float32, factors + 8 * cursor[2])
        return scale * (factor * for_scales), shift_of(cursor, scale) * (factor * for_shifts)

    @device
    def two_rows(tile: Cursor, column: int, lane: int, pair: int, prescale: np.float32) -> tuple:
        (codes, scales_at, factors), strand = tile, registers(no_strand)
        read_quarter(strand, codes, 4 * pair + (lane >> 2 & 3), column % TILE_K // 8 + (lane >> 4))
        upper, lower, _, _ = decode(strand, 0)
        first = scale_and_shift(((scales_at, pair), column, 0), factors + 16 * pair, prescale)
        second = scale_and_shift(((scales_at, pair), column, 1), factors + 16 * pair, prescale)
        scales = pack(first[0], second[0])
        shifts = pack(first[1], second[1]) if is_affine else u32(NEGATIVE_ZEROS)
        left, right = permute_bytes(upper, lower, 0x5410), permute_bytes(upper, lower, 0x7632)
        return fma(left, scales, shifts), fma(right, scales, shifts)

    @device
    def fragment(tile: Cursor, column: int, lane: int, prescale: np.float32) -> Fragment:
        pair = i32(lane & 3)
        upper = two_rows(tile, column, lane, pair, prescale)
        return upper + two_rows(tile, column, lane, pair + 4, prescale)

    return ScaledWeights(fragment, scheme.unit / headroom)
