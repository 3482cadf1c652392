"""Finishing a tensor-core product: outer scales, bias, rounding, and the store.

A lane's four sums are for two neighbouring tokens of one output, then of the next output.
`output` counts along the weights' axis, and is always even.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from tilequant_kernels.cuda.intrinsics.instructions import (
    Floats,
    Half2,
    inverse,
    load_four,
    load_shared_four,
    load_two,
    store_half_if,
    store_shared_four,
    store_word_if,
)
from tilequant_kernels.cuda.intrinsics.portable import BASIC_OPS, device, fma, registers
from tilequant_kernels.cuda.storage.layout import TILE_N, WARP
from tilequant_kernels.jit.casts import i32
from tilequant_kernels.jit.unroll import unroll

from .addressing import Addressing, bias_of
from .configs import Variant
from .params import GemmParams, MBlock

NO_SUMS = (np.float32(0),) * 4
TILE_M = 8  # the tokens of one MMA


@device
def added(a: Floats, b: Floats) -> Floats:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]


@device
def prescales_of(params: GemmParams, output: int) -> Floats:
    factors = load_four(params.weights.factors + 8 * output)
    return factors[1], factors[3]


class Writer(NamedTuple):
    """Device functions.

    prepare(job, segment, token, output)     gives a lane's `place`
    write(job, segment, place, octet, sums)
    """

    prepare: Callable[..., Any]
    write: Callable[..., None]


def sums_writer(
    variant: Variant, rows: Addressing, half2: Half2, post_scale: float, is_prescaled: bool
) -> Writer:
    """Sums are `post_scale` times too small, and carry their normalisers if `is_prescaled`."""
    pack, target_of, transposed, gain = (
        half2.pack,
        rows.target,
        variant.transposed,
        np.float32(post_scale),
    )
    from_bits, zero = BASIC_OPS.from_bits, np.float32(0)

    @device
    def terms(params: GemmParams, m_block: MBlock, output: int) -> tuple[Floats, Floats]:
        column = output - m_block.first
        biases = bias_of(params, m_block, column), bias_of(params, m_block, column + 1)
        if transposed:
            scale = inverse(from_bits(params.prescale)) * gain
            return (scale, scale), biases
        upper, upper_prescale, lower, lower_prescale = load_four(
            params.weights.factors + 8 * output
        )
        if is_prescaled:
            upper, lower = upper * inverse(upper_prescale), lower * inverse(lower_prescale)
        return (upper, lower) if m_block.matrix >= 0 else (zero, zero), biases

    @device
    def rounded(sums: Floats, token: int, terms: tuple[Floats, Floats]) -> int:
        (upper, lower), biases = terms
        first, second = (sums[1], sums[3]) if token else (sums[0], sums[2])
        if not transposed:
            first, second = first * gain, second * gain
        return pack(fma(first, upper, biases[0]), fma(second, lower, biases[1]))

    @device
    def prepare_dense(params: GemmParams, m_block: MBlock, token: int, output: int) -> tuple:
        target = params.out + 2 * ((m_block.position + token) * params.out_pitch + output)
        return (
            target,
            i32(m_block.rows - token if output < params.n else 0),
            terms(params, m_block, output),
        )

    @device
    def write_dense(
        params: GemmParams, m_block: MBlock, place: tuple, m_tile: int, sums: Floats
    ) -> None:
        first, room, terms = place
        for token in unroll(2):
            target = first + (TILE_M * m_tile + token) * (2 * params.out_pitch)
            store_word_if(target, rounded(sums, token, terms), room > TILE_M * m_tile + token)

    @device
    def prepare_scattered(params: GemmParams, m_block: MBlock, token: int, output: int) -> tuple:
        return token, output - m_block.first, terms(params, m_block, output)

    @device
    def write_scattered(
        params: GemmParams, m_block: MBlock, place: tuple, m_tile: int, sums: Floats
    ) -> None:
        first, column, terms = place
        # No branches: NVVM would copy the rest of an unrolled epilogue into each.
        has_left = (column >= 0) & (column < params.n)
        has_right = (column >= -1) & (column < params.n - 1)
        for token in unroll(2):
            row = target_of(params, m_block, first + TILE_M * m_tile + token)
            target, pair = (
                params.out + 2 * (row * params.out_pitch + column),
                rounded(sums, token, terms),
            )
            is_whole = has_left & has_right & (target & 3 == 0)
            store_word_if(target, pair, (row >= 0) & is_whole)
            store_half_if(target, pair, (row >= 0) & has_left & ~is_whole)
            store_half_if(target + 2, pair >> 16, (row >= 0) & has_right & ~is_whole)

    if variant.mode == "dense":
        return Writer(prepare_dense, write_dense)
    return Writer(prepare_scattered, write_scattered)


def token_scaler(m_tiles: int) -> Callable[..., None]:
    """Make `scale(params, position, sums)` for rounded rows of `x`, from a lane's first token.

    `params.rows` has a float32 for each row, padded to whole segments.
    """
    blank = (NO_SUMS[:2],) * m_tiles

    @device
    def scale(params: GemmParams, position: int, sums: Any) -> None:
        scales = registers(blank)
        for m_tile in unroll(m_tiles):  # all at once, so that their latencies overlap
            scales[m_tile] = load_two(params.rows + 4 * (position + TILE_M * m_tile))
        for m_tile in unroll(m_tiles):
            first, second = scales[m_tile]
            for at in unroll(4):
                sums[4 * m_tile + at] *= second if at % 2 else first

    return scale


def warps_finisher(writer: Writer, n_tiles: int, m_tiles: int) -> Callable[..., None]:
    """Make `finish`, for warps that took turns along K.

    Their totals meet in shared memory, which must be free, and are added in a fixed order.
    """
    prepare, write = writer
    warp_bytes = 16 * WARP * n_tiles * m_tiles

    @device
    def finish(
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

    return finish
