"""The body of the small-M kernel's mainloop: how a warp adds one K block to its totals.

The two forms differ in where the group scales go. The planner picks the cheaper.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.cuda.gemm.accumulators import NO_SUMS, Floats
from tilequant_kernels.cuda.gemm.configs import X_PITCH, SmallMConfig
from tilequant_kernels.cuda.gemm.dequant.fragments import lifted_decoder
from tilequant_kernels.cuda.intrinsics.instructions import Half2, load_matrices
from tilequant_kernels.cuda.intrinsics.portable import device, fma, ops_for, registers
from tilequant_kernels.cuda.storage.layout import BLOCK_K, MMA_K, TILE_K, TILE_M
from tilequant_kernels.cuda.storage.readers import packed_scale_readers
from tilequant_kernels.jit.casts import u32
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.fields import Field
from tilequant_kernels.layout.target import Device

from .weight_loads import PARTS, matrix_row, part_multiplier

STEPS = BLOCK_K // MMA_K


class Mainloop(NamedTuple):
    """`multiply(totals, queue, slot in it, stage of x, lane, each tile's prescales)`.

    The true sums are the totals times `post_scale`, and over their prescales if `is_prescaled`.
    """

    multiply: Callable[..., None]
    post_scale: float
    is_prescaled: bool


def small_m_mainloop(
    gpu: Device, scheme: Scheme, field: Field, half2: Half2, config: SmallMConfig
) -> Mainloop:
    make = _scaling_weights if config.scales_weights else _scaling_sums
    return make(gpu, scheme, field, half2, config)


def _scaling_weights(
    gpu: Device, scheme: Scheme, field: Field, half2: Half2, config: SmallMConfig
) -> Mainloop:
    """Scale each fragment, as the kernels for many rows do."""
    assert (config.block_m, config.stages) == (2 * TILE_M, 1)
    multiply_part, weights = part_multiplier(gpu, scheme, field, half2, config.n_tiles, 2)

    @device
    def multiply(totals: Any, queue: Any, _: int, stage: int, lane: int, prescales: Any) -> None:
        token, into_step = matrix_row(lane)
        lines = (stage + token * X_PITCH + into_step,)
        for part in unroll(PARTS):
            multiply_part(totals, queue, prescales, lines, part, 2 * STRAND * part)

    return Mainloop(multiply, weights.post_scale, weights.is_prescaled)


def _scaling_sums(
    gpu: Device, scheme: Scheme, field: Field, half2: Half2, config: SmallMConfig
) -> Mainloop:
    """Sum each group's bare levels on the tensor cores, and scale those sums in float32."""
    decode, decoder_scale = lifted_decoder(gpu, scheme, field, half2)
    scale_of, _, _, shift_of = packed_scale_readers(scheme, ops_for(gpu))
    n_tiles, m_tiles, mma = config.n_tiles, config.block_m // TILE_M, half2.mma
    group_size = scheme.group_size(BLOCK_K)
    is_affine = scheme.is_affine
    per_decoder_scale = np.float32(1 / decoder_scale)
    ones, no_m_tiles = (u32(half2.pair(1)),) * 4, (NO_SUMS,) * m_tiles
    no_x = ((u32(0),) * 2,) * (m_tiles * STEPS)

    @device
    def scaled(sums: Floats, first: np.float32, second: np.float32, totals: Floats) -> Floats:
        upper = fma(sums[0], first, totals[0]), fma(sums[1], first, totals[1])
        return (*upper, fma(sums[2], second, totals[2]), fma(sums[3], second, totals[3]))

    @device
    def multiply(totals: Any, queue: Any, slot: int, stage: int, lane: int, _: Any) -> None:
        x, line = registers(no_x), stage + (lane & 7) * X_PITCH + (lane >> 3) * 16
        for at in unroll(m_tiles * STEPS // 2):
            m_tile, pair = divmod(at, STEPS // 2)
            a, b, c, d = load_matrices(line + m_tile * TILE_M * X_PITCH + 4 * MMA_K * pair)
            x[2 * at], x[2 * at + 1] = (a, b), (c, d)
        for at in unroll(BLOCK_K // group_size * n_tiles):
            part, n_tile = divmod(at, n_tiles)
            first, second, words = queue[slot * n_tiles + n_tile]
            sums = registers(no_m_tiles)
            x_sums = registers(no_m_tiles)
            packed_scales = registers(words)
            for within in unroll(group_size // MMA_K):
                step = part * group_size // MMA_K + within
                strand = registers(first if step < TILE_K // MMA_K else second)
                fragment = decode(strand, step % (TILE_K // MMA_K))
                for m_tile in unroll(m_tiles):
                    sums[m_tile] = mma(fragment, x[m_tile * STEPS + step], sums[m_tile])
                    if is_affine:  # sums of `x`, for the shift, which all N tiles share
                        x_sums[m_tile] = mma(ones, x[m_tile * STEPS + step], x_sums[m_tile])
            upper = (packed_scales, part * group_size, 0)
            lower = (packed_scales, part * group_size, 1)
            scales = scale_of(upper), scale_of(lower)
            for m_tile in unroll(m_tiles):
                total = scaled(sums[m_tile], *scales, totals[n_tile * m_tiles + m_tile])
                if is_affine:
                    shifts = shift_of(upper, scales[0]), shift_of(lower, scales[1])
                    total = scaled(
                        x_sums[m_tile],
                        shifts[0] * per_decoder_scale,
                        shifts[1] * per_decoder_scale,
                        total,
                    )
                totals[n_tile * m_tiles + m_tile] = total

    return Mainloop(multiply, decoder_scale * scheme.unit, is_prescaled=False)
