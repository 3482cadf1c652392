"""The body of the small-M kernel's mainloop: how a warp adds one K block to its totals.

The two forms differ in where the group scales go. The planner picks the cheaper.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.cuda.gemm.accumulators import NO_SUMS, Floats, scaled_and_added
from tilequant_kernels.cuda.gemm.configs import SmallMConfig, Variant, x_pitch
from tilequant_kernels.cuda.gemm.dequant.fragments import lifted_decoder
from tilequant_kernels.cuda.intrinsics.instructions import half2_of, load_matrices
from tilequant_kernels.cuda.intrinsics.portable import device, registers
from tilequant_kernels.cuda.storage.layout import BLOCK_K, MMA_K, TILE_K, TILE_M
from tilequant_kernels.jit.casts import u32
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.target import Device

from .group_scales import group_scale_reader
from .multipliers import multiplier
from .weight_loads import PARTS

STEPS = BLOCK_K // MMA_K


class Mainloop(NamedTuple):
    """`multiply(totals, queue, slot in it, stage of x, lane, each tile's prescales)`.

    The true sums are the totals times `post_scale`, and over their prescales if `is_prescaled`.
    """

    multiply: Callable[..., None]
    no_totals: tuple[Floats, ...]
    post_scale: float
    is_prescaled: bool


def small_m_mainloop(
    gpu: Device, scheme: Scheme, variant: Variant, config: SmallMConfig
) -> Mainloop:
    make = _by_parts if config.scales_weights or variant.dtype == "float32" else _scaling_sums
    return make(gpu, scheme, variant, config)


def _by_parts(gpu: Device, scheme: Scheme, variant: Variant, config: SmallMConfig) -> Mainloop:
    """As the kernel for many rows does."""
    assert config.stages == 1
    line_of, multiply_part, no_totals, post_scale, is_prescaled = multiplier(
        gpu, scheme, variant, config.n_tiles, config.block_m // TILE_M
    )

    @device
    def multiply(totals: Any, queue: Any, _: int, stage: int, lane: int, prescales: Any) -> None:
        for part in unroll(PARTS):
            multiply_part(totals, queue, prescales, stage + line_of(lane), part)

    return Mainloop(multiply, no_totals, post_scale, is_prescaled)


def _scaling_sums(gpu: Device, scheme: Scheme, variant: Variant, config: SmallMConfig) -> Mainloop:
    """Sum each group's bare levels on the tensor cores, and scale those sums in float32."""
    decode, decoder_scale = lifted_decoder(gpu, scheme, variant)
    half2, pitch = half2_of(variant.dtype), x_pitch(variant.dtype)
    scales_of = group_scale_reader(gpu, scheme, decoder_scale)
    n_tiles, m_tiles, mma = config.n_tiles, config.block_m // TILE_M, half2.mma
    group_size = scheme.group_size(BLOCK_K)
    is_affine = scheme.is_affine
    ones, no_m_tiles = (u32(half2.pair(1)),) * 4, (NO_SUMS,) * m_tiles
    no_x = ((u32(0),) * 2,) * (m_tiles * STEPS)

    @device
    def multiply(totals: Any, queue: Any, slot: int, stage: int, lane: int, _: Any) -> None:
        x, line = registers(no_x), stage + (lane & 7) * pitch + (lane >> 3) * 16
        for at in unroll(m_tiles * STEPS // 2):
            m_tile, pair = divmod(at, STEPS // 2)
            a, b, c, d = load_matrices(line + m_tile * TILE_M * pitch + 4 * MMA_K * pair)
            x[2 * at], x[2 * at + 1] = (a, b), (c, d)
        for at in unroll(BLOCK_K // group_size * n_tiles):
            part, n_tile = divmod(at, n_tiles)
            first, second, words = queue[slot * n_tiles + n_tile]
            sums = registers(no_m_tiles)
            x_sums = registers(no_m_tiles)
            upper, lower, upper_shift, lower_shift = scales_of(words, part * group_size)
            for within in unroll(group_size // MMA_K):
                step = part * group_size // MMA_K + within
                strand = registers(first if step < TILE_K // MMA_K else second)
                fragment = decode(strand, step % (TILE_K // MMA_K))
                for m_tile in unroll(m_tiles):
                    sums[m_tile] = mma(fragment, x[m_tile * STEPS + step], sums[m_tile])
                    if is_affine:  # sums of `x`, for the shift, which all N tiles share
                        x_sums[m_tile] = mma(ones, x[m_tile * STEPS + step], x_sums[m_tile])
            for m_tile in unroll(m_tiles):
                tile = n_tile * m_tiles + m_tile
                total = scaled_and_added(sums[m_tile], upper, lower, totals[tile])
                if is_affine:
                    total = scaled_and_added(x_sums[m_tile], upper_shift, lower_shift, total)
                totals[tile] = total

    return Mainloop(multiply, no_m_tiles * n_tiles, decoder_scale * scheme.unit, is_prescaled=False)
