"""How a team of the wgmma kernel turns a job's stages into sums."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tilequant_kernels.codec.decoders.forms import Fragment
from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.cuda.gemm.accumulators import NO_SUMS, TILE_M, Floats, prescales_of
from tilequant_kernels.cuda.gemm.configs import StageLayout, Variant, WgmmaConfig
from tilequant_kernels.cuda.gemm.dequant.to_8bit import ByteWeights, byte_weights
from tilequant_kernels.cuda.gemm.dequant.to_half import scaled_weights, transposed_weights
from tilequant_kernels.cuda.intrinsics import instructions as op
from tilequant_kernels.cuda.intrinsics.instructions import Half2
from tilequant_kernels.cuda.intrinsics.portable import BASIC_OPS, device, fma, registers
from tilequant_kernels.cuda.intrinsics.ptx import contents
from tilequant_kernels.cuda.storage.layout import (
    BLOCK_K,
    MMA_K,
    ROW_PAIRS,
    TILE_K,
    TILE_N,
    WARP,
    TileLayout,
)
from tilequant_kernels.jit.casts import i32, u32
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.target import Device

from .producer import PipelineState, pipeline_walker

SWIZZLED = 1 << 62 | 64 << 32  # describes rows of 128 swizzled bytes, less the address
FIRST_TURN = 2  # of the block's numbered barriers; the second team's follows
PASS_ROWS = 128  # of one 8-bit wgmma, whose sums wait in registers beside the totals


class Consumer(NamedTuple):
    """Its sums are `post_scale` times too small, and carry their normalisers if `is_prescaled`.

    normalisers(job, output)                         once for each job
    consume(ring, chunks, normalisers, warp, lane)   gives the next place in the ring, and the sums
    """

    prescales: Callable[..., Any]
    consume: Callable[..., tuple[PipelineState, Floats]]
    post_scale: float
    is_prescaled: bool


def consumer(gpu: Device, scheme: Scheme, variant: Variant, config: WgmmaConfig) -> Consumer:
    layout, half2 = TileLayout.of(scheme), op.half2_of(variant.dtype)
    stage = StageLayout.of(layout, config)
    if config.x_type:
        narrow = byte_weights(gpu, scheme, variant.field, config.x_type)
        consume = _byte_consumer(stage, _strand_loader(layout, stage), narrow, config)
        return Consumer(
            device(lambda params, output: 0), consume, narrow.post_scale, is_prescaled=False
        )
    weights_of, feeder_of = (
        (transposed_weights, _transposed_feeder)
        if variant.transposed
        else (scaled_weights, _feeder)
    )
    fragment, post_scale, is_prescaled = weights_of(gpu, scheme, variant.field, half2)
    feeder = feeder_of(layout, stage, fragment)
    return Consumer(
        feeder.prescales, _half_consumer(stage, feeder, half2, config), post_scale, is_prescaled
    )


class _Feeder(NamedTuple):
    """How a warp turns a stage into wgmma's A operands.

    normalisers(job, output)                    once for each job
    load(stage, warp, lane)                     once for each stage
    fragment(loaded, step, normalisers)
    """

    prescales: Callable[..., Any]
    load: Callable[..., Any]
    fragment: Callable[..., Fragment]


def _strand_loader(layout: TileLayout, stage: StageLayout) -> Callable[..., tuple]:
    """Each warp takes one tile, and reads its own strands and its header."""
    load_strand = op.words_loader("shared", layout.strand.words, WARP)
    load_scales = op.words_loader("shared", layout.scale_words, ROW_PAIRS)
    code_bytes, scale_bytes = layout.code_bytes, layout.scale_bytes
    _, codes_at, k_tile_bytes, scales_at, *_ = stage
    last_k_tile = scales_at - codes_at - k_tile_bytes

    @device
    def load(stage: int, warp: int, lane: int) -> tuple:
        codes = stage + codes_at + warp * code_bytes
        first = load_strand(codes, lane, True)
        packed_scales = load_scales(stage + scales_at + warp * scale_bytes, lane >> 2, True)
        return (
            first,
            load_strand(codes + last_k_tile, lane, True) if last_k_tile else first,
            packed_scales,
        )

    return load


def _feeder(layout: TileLayout, stage: StageLayout, fragment_of: Callable) -> _Feeder:
    @device
    def fragment(loaded: tuple, step: int, prescales: Floats) -> Fragment:
        first, second, packed_scales = loaded
        strand = registers(first if step < TILE_K // MMA_K else second)
        return fragment_of(strand, registers(packed_scales), step, prescales)

    return _Feeder(prescales_of, _strand_loader(layout, stage), fragment)


def _transposed_feeder(layout: TileLayout, stage: StageLayout, fragment_of: Callable) -> _Feeder:
    """Each warp takes 16 columns, and each step is one tile."""
    code_bytes = layout.code_bytes
    scale_bytes = layout.scale_bytes
    from_bits = BASIC_OPS.from_bits
    _, codes_at, k_tile_bytes, scales_at, factors_at, *_ = stage

    @device
    def fragment(loaded: tuple, step: int, prescale: np.float32) -> Fragment:
        stage, warp, lane = loaded
        codes = stage + codes_at + (warp >> 2) * k_tile_bytes + step * code_bytes
        n_tile = (
            codes,
            stage + scales_at + step * scale_bytes,
            stage + factors_at + step * 8 * TILE_N,
        )
        return fragment_of(n_tile, MMA_K * (warp & 7), lane, prescale)

    prescale = device(lambda params, output: from_bits(params.prescale))
    return _Feeder(prescale, device(lambda stage, warp, lane: (stage, warp, lane)), fragment)


@device
def _descriptor(stage: int, offset: int) -> int:
    """Tells wgmma where `x` is, in units of 16 bytes. Shifted apart, the offset is a constant."""
    return SWIZZLED | u32((stage >> 4) + (offset >> 4))


def _half_consumer(
    stage: StageLayout, feeder: _Feeder, half2: Half2, config: WgmmaConfig
) -> Callable[..., Any]:
    """Scales are in the fragments, so the sums stay with the tensor cores until the job ends."""
    stage_of, full, empty, advanced = pipeline_walker(config.stages, stage.nbytes)
    (_, load, fragment_of), x_bytes, wgmmas_in_flight = (
        feeder,
        stage.x_bytes,
        config.wgmmas_in_flight,
    )
    multiply = op.wgmma(half2, config.block_m)
    keep_going = op.wgmma_waiter(wgmmas_in_flight)
    drain = op.wgmma_waiter(0)
    pin_fragment, pin_sums = op.pinner("rrrr"), op.pinner("f" * (config.block_m // 2))
    no_sums = NO_SUMS * (config.block_m // TILE_M)
    steps, parts = config.depth // MMA_K, BLOCK_K // config.depth

    @device
    def consume(
        state: PipelineState, k_blocks: int, prescales: Any, warp: int, lane: int
    ) -> tuple[PipelineState, Floats]:
        sums, previous = no_sums, empty(state)
        for k_block in range(i32(k_blocks)):
            for part in unroll(parts):
                stage = stage_of(state)
                op.barrier_wait(full(state), state.phase)
                loaded = load(stage, warp, lane)
                # Each step is a group of its own: longer groups ran up to 2.2 times slower.
                for step in unroll(steps):
                    fragment = pin_fragment(fragment_of(loaded, part * steps + step, prescales))
                    box, column = step * MMA_K // TILE_K, step * MMA_K % TILE_K
                    x = _descriptor(stage, box * x_bytes + 2 * column)
                    op.wgmma_fence()
                    sums = multiply(sums, fragment, x)
                    keep_going()
                    if step == wgmmas_in_flight - 1:  # nothing reads the previous stage any more
                        op.barrier_arrive_if(previous, k_block > 0 or part > 0)
                previous, state = empty(state), advanced(state)
        drain()
        op.barrier_arrive_if(previous, k_blocks > 0)
        return state, pin_sums(sums)

    return consume


@device
def begin_turns(warp: int) -> None:
    """Once for all of a block's jobs. Between two of them, a turn could be given twice over."""
    if warp >> 2:
        op.give_turn(FIRST_TURN)


@device
def end_turns(warp: int) -> None:
    if not warp >> 2:
        op.take_turn(FIRST_TURN)


def _byte_consumer(
    stage: StageLayout, load: Callable[..., tuple], weights: ByteWeights, config: WgmmaConfig
) -> Callable[..., Any]:
    """Each chunk's sums are scaled into float32 totals, while the other team has the cores.

    The teams take strict turns: left alone, they fall into step and scale at the same time.
    FP8 sums must leave the cores that often anyway, since those keep only some 14 bits.
    """
    stage_of, full, empty, advanced = pipeline_walker(config.stages, stage.nbytes)
    block_m, (prepare, rows_of, _, name) = min(config.block_m, PASS_ROWS), weights
    multiply, passes, count = op.byte_wgmma(name, block_m), config.block_m // block_m, block_m // 2
    widen = BASIC_OPS.to_float if name == "s8" else device(lambda sum: sum)
    no_totals, no_bytes = NO_SUMS * (config.block_m // TILE_M), (u32(0),) * (2 * BLOCK_K // MMA_K)

    @device
    def decoded(loaded: tuple) -> tuple[Any, Floats]:
        first, second, words = loaded
        packed_scales, fragments = registers(words), registers(no_bytes)
        scales, terms = prepare(packed_scales)
        for step in unroll(BLOCK_K // MMA_K):
            strand = registers(first if step < TILE_K // MMA_K else second)
            fragments[2 * step], fragments[2 * step + 1] = rows_of(
                strand, packed_scales, step, terms
            )
        return contents(fragments, no_bytes), scales

    @device
    def consume(
        state: PipelineState, k_blocks: int, _: int, warp: int, lane: int
    ) -> tuple[PipelineState, Floats]:
        totals, turn = registers(no_totals), FIRST_TURN + (warp >> 2)
        for _k_block in range(i32(k_blocks)):
            stage = stage_of(state)
            op.barrier_wait(full(state), state.phase)
            fragments, scales = decoded(load(stage, warp, lane))
            for part in unroll(passes):
                x = _descriptor(stage, part * block_m * BLOCK_K)
                sums = registers(multiply(fragments, x, turn, turn ^ 1))
                op.barrier_arrive_if(empty(state), part == passes - 1)
                for at in unroll(count):
                    scale = scales[1] if at & 2 else scales[0]
                    totals[part * count + at] = fma(
                        widen(sums[at]), scale, totals[part * count + at]
                    )
            state = advanced(state)
        return state, contents(totals, no_totals)

    return consume
