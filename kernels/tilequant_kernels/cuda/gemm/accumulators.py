"""Takes the tensor cores' accumulators through the epilogue, and stores them.

For one MMA a lane has four sums: two neighbouring tokens of one output, then the same two of the
next output. `output` counts along the weights' N, and is always even.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from tilequant_kernels.cuda.intrinsics.instructions import (
    Floats,
    half2_of,
    inverse,
    load_four,
    load_shared_four,
    load_two,
    store_float_if,
    store_half_if,
    store_shared_four,
    store_two_if,
    store_word_if,
)
from tilequant_kernels.cuda.intrinsics.portable import BASIC_OPS, device, fma, registers
from tilequant_kernels.cuda.storage.layout import TILE_M, TILE_N, WARP
from tilequant_kernels.jit.casts import i32
from tilequant_kernels.jit.params import Address
from tilequant_kernels.jit.unroll import unroll

from .addressing import Addressing
from .configs import Variant
from .epilogue import finish, load_addend
from .params import GemmParams, MBlock

NO_SUMS = (np.float32(0),) * 4


@device
def added(a: Floats, b: Floats) -> Floats:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]


@device
def scaled_and_added(sums: Floats, upper: np.float32, lower: np.float32, totals: Floats) -> Floats:
    """With a scale for each of the two outputs."""
    first = fma(sums[0], upper, totals[0]), fma(sums[1], upper, totals[1])
    return (*first, fma(sums[2], lower, totals[2]), fma(sums[3], lower, totals[3]))


@device
def four_of(sums: Any, m_tile: int) -> Floats:
    """One MMA's worth of a wgmma's sums."""
    return sums[4 * m_tile], sums[4 * m_tile + 1], sums[4 * m_tile + 2], sums[4 * m_tile + 3]


@device
def prescales_of(params: GemmParams, output: int) -> Floats:
    """Of the weight rows `output` and `output + 1`."""
    factors = load_four(params.weights.factors + 8 * output)
    return factors[1], factors[3]


class Writer(NamedTuple):
    """Device functions.

    prepare(params, m_block, token, output)      loads what a lane's two outputs need, its `place`
    write(params, m_block, place, m_tile, sums)  finishes and stores one MMA's four sums
    """

    prepare: Callable[..., Any]
    write: Callable[..., None]


def _pair_storers(dtype: str) -> tuple[Callable[..., None], Callable[..., None]]:
    """Make `store_both(target, pair, is_wanted)` and `store_either(target, pair, left, right)`."""
    pack = half2_of(dtype).pack

    @device
    def either_half(target: Address, pair: Floats, has_left: bool, has_right: bool) -> None:
        halves, is_whole = pack(pair), has_left & has_right & (target & 3 == 0)
        store_word_if(target, halves, is_whole)
        store_half_if(target, halves, has_left & ~is_whole)
        store_half_if(target + 2, halves >> 16, has_right & ~is_whole)

    @device
    def either_float(target: Address, pair: Floats, has_left: bool, has_right: bool) -> None:
        store_float_if(target, pair[0], has_left)
        store_float_if(target + 4, pair[1], has_right)

    if dtype == "float32":
        return store_two_if, either_float
    return device(lambda at, pair, wanted: store_word_if(at, pack(pair), wanted)), either_half


def accumulator_writer(
    variant: Variant, addresses: Addressing, post_scale: float, is_prescaled: bool
) -> Writer:
    """The true sums are these times `post_scale`, and over their prescales if `is_prescaled`."""
    target_of, transposed = addresses.target, variant.transposed
    (store_both, store_either), size = (
        _pair_storers(variant.dtype),
        np.dtype(variant.dtype).itemsize,
    )
    from_bits, zero, factor = BASIC_OPS.from_bits, np.float32(0), np.float32(post_scale)

    @device
    def column_terms(params: GemmParams, m_block: MBlock, output: int) -> tuple[Floats, Floats]:
        """The scales and the addends of two neighbouring outputs."""
        column = output - m_block.n_start
        addends = load_addend(params, m_block, column), load_addend(params, m_block, column + 1)
        if transposed:
            scale = inverse(from_bits(params.prescale)) * factor
            return (scale, scale), addends
        upper, upper_prescale, lower, lower_prescale = load_four(
            params.weights.factors + 8 * output
        )
        if is_prescaled:
            upper, lower = upper * inverse(upper_prescale), lower * inverse(lower_prescale)
        return (upper, lower) if m_block.matrix >= 0 else (zero, zero), addends

    @device
    def finished_pair(sums: Floats, token: int, terms: tuple[Floats, Floats]) -> Floats:
        (upper, lower), addends = terms
        first, second = (sums[1], sums[3]) if token else (sums[0], sums[2])
        if not transposed:
            first, second = first * factor, second * factor
        return finish(first, upper, addends[0]), finish(second, lower, addends[1])

    @device
    def prepare_dense(params: GemmParams, m_block: MBlock, token: int, output: int) -> tuple:
        target = params.out + size * ((m_block.position + token) * params.out_pitch + output)
        return (
            target,
            i32(m_block.rows - token if output < params.n else 0),
            column_terms(params, m_block, output),
        )

    @device
    def write_dense(
        params: GemmParams, m_block: MBlock, place: tuple, m_tile: int, sums: Floats
    ) -> None:
        first, room, terms = place
        for token in unroll(2):
            target = first + (TILE_M * m_tile + token) * (size * params.out_pitch)
            store_both(target, finished_pair(sums, token, terms), room > TILE_M * m_tile + token)

    @device
    def prepare_scattered(params: GemmParams, m_block: MBlock, token: int, output: int) -> tuple:
        return token, output - m_block.n_start, column_terms(params, m_block, output)

    @device
    def write_scattered(
        params: GemmParams, m_block: MBlock, place: tuple, m_tile: int, sums: Floats
    ) -> None:
        """For rows that lie anywhere, and a matrix that may start at an odd output."""
        first, column, terms = place
        # Predicates, not branches: NVVM would copy the rest of the unrolled loop into each branch.
        has_left = (column >= 0) & (column < params.n)
        has_right = (column >= -1) & (column < params.n - 1)
        for token in unroll(2):
            row = target_of(params, m_block, first + TILE_M * m_tile + token)
            target = params.out + size * (row * params.out_pitch + column)
            pair = finished_pair(sums, token, terms)
            store_either(target, pair, (row >= 0) & has_left, (row >= 0) & has_right)

    if variant.mode == "dense":
        return Writer(prepare_dense, write_dense)
    return Writer(prepare_scattered, write_scattered)


def x_scale_applier(m_tiles: int) -> Callable[..., None]:
    """Make `scale(params, position, sums)`, which multiplies by the scales of a quantized `x`.

    `position` is the lane's first token. `params.row_info` is the address of a float32 for each
    row, padded to whole M blocks.
    """
    blank = (NO_SUMS[:2],) * m_tiles

    @device
    def scale(params: GemmParams, position: int, sums: Any) -> None:
        scales = registers(blank)
        for m_tile in unroll(m_tiles):  # all at once, so that their latencies overlap
            scales[m_tile] = load_two(params.row_info + 4 * (position + TILE_M * m_tile))
        for m_tile in unroll(m_tiles):
            first, second = scales[m_tile]
            for at in unroll(4):
                sums[4 * m_tile + at] *= second if at % 2 else first

    return scale


def warp_reducer(writer: Writer, n_tiles: int, m_tiles: int) -> Callable[..., None]:
    """Make `reduce_and_write`, for warps that have split K between them.

    Their sums meet in shared memory, which must be free. They are added in a fixed order, so that
    results repeat.
    """
    prepare, write = writer
    warp_bytes = 16 * WARP * n_tiles * m_tiles

    @device
    def reduce_and_write(
        params: GemmParams,
        m_block: MBlock,
        totals: Any,
        first_n_tile: int,
        shared: int,
        warp: int,
        warps: int,
    ) -> None:
        lane, part = cuda.threadIdx.x & 31, warp
        for mine in unroll(n_tiles * m_tiles):
            store_shared_four(shared + warp * warp_bytes + 16 * (mine * WARP + lane), totals[mine])
        cuda.syncthreads()
        while part < n_tiles * m_tiles:
            output = (first_n_tile + part // m_tiles) * TILE_N + 2 * (lane >> 2)
            place, sums = prepare(params, m_block, 2 * (lane & 3), output), NO_SUMS
            for other in range(warps):
                theirs = shared + other * warp_bytes + 16 * (part * WARP + lane)
                sums = added(sums, load_shared_four(theirs))
            write(params, m_block, place, part % m_tiles, sums)
            part = i32(part + warps)

    return reduce_and_write
