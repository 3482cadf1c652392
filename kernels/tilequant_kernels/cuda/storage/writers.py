"""Device functions that store strands and packed scales, and the kernel that finishes each row."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from tilequant_kernels.codec.decoders import decoder
from tilequant_kernels.codec.decoders.ops import Words
from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import word_writer
from tilequant_kernels.cuda.intrinsics.portable import (
    atomic_max,
    device,
    load,
    ops_for,
    registers,
    store,
    store_four,
)
from tilequant_kernels.cuda.runtime.kernel import Kernel
from tilequant_kernels.jit.params import Address
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.target import Device

from .layout import (
    BLOCK_K,
    NO_WEIGHTS,
    ROW_PAIRS,
    TILE_N,
    WARP,
    PackedWeights,
    TileLayout,
    prescale_bits,
    word_places,
)
from .readers import bound_finder

NON_FINITE, NAN_CODES = 1, 2


def _word_storer(count: int, lanes: int) -> Callable[..., None]:
    places, fours = word_places(count, lanes), count // 4

    @device
    def store_words(words: Words, address: Address, lane: int) -> None:
        for four in unroll(fours):
            at = 4 * four
            piece = words[at], words[at + 1], words[at + 2], words[at + 3]
            store_four(address + places[at][0] + 16 * lane, piece)
        for later in unroll(count % 4):
            offset, stride = places[4 * fours + later]
            store(np.uint32(words[4 * fours + later]), address + offset + lane * stride)

    return store_words


def strand_storer(layout: TileLayout) -> Callable[..., None]:
    """Make `store_strand(codes, first, weights, k_tile, n_tile, lane)`, for 32 codes by slot."""
    word_count = layout.strand.words
    lane_bits = layout.strand.lane_bits
    code_bytes = layout.code_bytes
    store_words = _word_storer(word_count, WARP)
    per_vector = layout.strand.codes_per_vector
    blank = (np.uint32(0),) * word_count

    @device
    def vector(source: tuple, index: int) -> int:
        codes, first = source
        joined = 0
        for lane in unroll(per_vector):
            joined |= int(codes[first + index * per_vector + lane]) << lane * lane_bits
        return joined

    make_word = word_writer(layout.strand, vector, device)

    @device
    def store_strand(
        codes: Any, first: int, weights: PackedWeights, k_tile: int, n_tile: int, lane: int
    ) -> None:
        words = registers(blank)
        for index in unroll(word_count):
            words[index] = make_word((codes, first), index)
        store_words(words, weights.codes + (k_tile * weights.n_tiles + n_tile) * code_bytes, lane)

    return store_strand


def scales_storer(gpu: Device, scheme: Scheme, code_of: Callable[..., int]) -> Callable[..., None]:
    """Make `store_scales(source, weights, k_block, n_tile, pair)`.

    `code_of(source, position, row in the pair, column in the K block)` gives each scale's code.
    Until `row_factors_kernel` runs, a row's prescale holds the largest bound on its weights seen so
    far.
    """
    layout, ops = TileLayout.of(scheme), ops_for(gpu)
    cells = [
        (position, index % 2, index // 2 * group_size, first_bit + index * bits)
        for position, first_bit, bits, group_size in layout.entries
        for index in range(2 * BLOCK_K // group_size)
    ]
    count, places = len(cells), (*cells, (0, 0, 0, 0))  # Numba types no empty tuple
    channel_count, channel_scales = len(scheme.channel_scales), (*scheme.channel_scales, 0)
    store_words, scale_bytes = _word_storer(layout.scale_words, ROW_PAIRS), layout.scale_bytes
    bound_of, blank = bound_finder(scheme, ops), (np.uint32(0),) * (layout.scale_words + 1)

    @device
    def store_scales(
        source: Any, weights: PackedWeights, k_block: int, n_tile: int, pair: int
    ) -> None:
        packed_scales = registers(blank)
        for cell in unroll(count):
            position, row, column, bit = places[cell]
            code = int(code_of(source, position, row, column)) << (bit & 31)
            packed_scales[bit >> 5] |= code & 0xFFFFFFFF
            packed_scales[(bit >> 5) + 1] |= code >> 32
        store_words(
            packed_scales, weights.scales + (k_block * weights.n_tiles + n_tile) * scale_bytes, pair
        )
        for row in unroll(2):
            at = 8 * (TILE_N * n_tile + 2 * pair + row)
            atomic_max(weights.factors + at + 4, bound_of(packed_scales, row))
            for index in unroll(channel_count):
                if k_block == 0:
                    code = code_of(source, channel_scales[index], row, 0)
                    store(np.uint32(code), weights.channel_scales + at + 4 * index)

    return store_scales


class RangeScan(NamedTuple):
    """`findings` is two uint32, from which the host makes the matrix's `RangeFlags`.

    The first is the worst of 0, `NON_FINITE` and `NAN_CODES`. The second is the bits of a bound on
    every weight.
    """

    weights: PackedWeights
    findings: Address


def row_factors_kernel(gpu: Device, scheme: Scheme) -> Kernel:
    """A thread for each row multiplies its channel scales, and turns its bound into a prescale."""
    ops, prescale = ops_for(gpu), device(prescale_bits)
    to_bits, from_bits, count = ops.to_bits, ops.from_bits, len(scheme.channel_scales)
    first, second = (
        decoder(scheme.scale_tensors[at].field, ops) for at in (*scheme.channel_scales, 0, 0)[:2]
    )

    def kernel(params: RangeScan) -> None:
        row = cuda.blockIdx.x * WARP + cuda.threadIdx.x
        if row >= params.weights.rows:
            return
        factors, product = params.weights.factors + 8 * row, np.float32(1)
        for index in range(count):
            code = load(np.uint32, params.weights.channel_scales + 8 * row + 4 * index)
            product = product * (second(code) if index else first(code))
        bound = load(np.uint32, factors + 4)
        reach = abs(from_bits(bound) * product)
        if reach < np.inf:
            atomic_max(params.findings + 4, to_bits(reach))
        else:
            atomic_max(params.findings, NON_FINITE)
        store(np.float32(product), factors)
        store(np.uint32(prescale(bound)), factors + 4)

    return Kernel(kernel, RangeScan(NO_WEIGHTS, 0), WARP)
