"""The wgmma kernel's consumers: how a warpgroup turns the stages of one work tile into sums."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tilequant_kernels.codec.decoders.forms import Fragment
from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.cuda.gemm.accumulators import NO_SUMS, Floats, prescales_of
from tilequant_kernels.cuda.gemm.configs import StageLayout, Variant, WgmmaConfig
from tilequant_kernels.cuda.gemm.dequant.to_8bit import ByteWeights, byte_weights
from tilequant_kernels.cuda.gemm.dequant.to_half import scaled_weights, transposed_weights
from tilequant_kernels.cuda.gemm.pairing import holds_gate, pairing
from tilequant_kernels.cuda.intrinsics import instructions as op
from tilequant_kernels.cuda.intrinsics.instructions import Half2
from tilequant_kernels.cuda.intrinsics.portable import BASIC_OPS, device, fma, registers
from tilequant_kernels.cuda.intrinsics.ptx import contents
from tilequant_kernels.cuda.storage.layout import (
    BLOCK_K,
    MMA_K,
    ROW_PAIRS,
    TILE_K,
    TILE_M,
    TILE_N,
    WARP,
    TileLayout,
)
from tilequant_kernels.jit.casts import i32, u32
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.counting import ceil_div
from tilequant_kernels.layout.target import Device

from .producer import PipelineState, pipeline_walker

SWIZZLED = 1 << 62 | 64 << 32  # a matrix descriptor for the 128-byte swizzle, with no address
FIRST_TURN = 2  # the named barrier at which warpgroup 0 awaits its turn. Warpgroup 1 has the next.
PASS_ROWS = 128  # of `x` in one 8-bit wgmma: its sums and the totals must both fit in registers


class Consumer(NamedTuple):
    """The true sums are its own times `post_scale`, and over their prescales if `is_prescaled`.

    prescales(params, output)                        once for each work tile
    consume(state, k_blocks, prescales, warp, lane)  gives the next pipeline state, and the sums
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
        consume = _byte_consumer(stage, _strand_loader(layout, stage, variant), narrow, config)
        return Consumer(
            device(lambda params, output: 0), consume, narrow.post_scale, is_prescaled=False
        )
    weights_of, source_of = (
        (transposed_weights, _transposed_source)
        if variant.transposed
        else (scaled_weights, _direct_source)
    )
    fragment, post_scale, is_prescaled = weights_of(gpu, scheme, variant)
    source = source_of(layout, stage, variant, fragment)
    return Consumer(
        source.prescales, _half_consumer(stage, source, half2, config), post_scale, is_prescaled
    )


class _FragmentSource(NamedTuple):
    """How a warp turns a stage into wgmma's A operands.

    prescales(params, output)          once for each work tile
    load(stage, warp, lane)            once for each stage
    fragment(loaded, step, prescales)  once for each wgmma
    """

    prescales: Callable[..., Any]
    load: Callable[..., Any]
    fragment: Callable[..., Fragment]


def _strand_loader(
    layout: TileLayout, stage: StageLayout, variant: Variant
) -> Callable[..., tuple]:
    """Each warp has 16 weight rows, and reads their strands and packed scales into registers."""
    load_strand = op.words_loader("shared", layout.strand.words, WARP)
    load_scales = op.words_loader("shared", layout.scale_words, ROW_PAIRS)
    code_bytes, scale_bytes = layout.code_bytes, layout.scale_bytes
    _, codes_at, k_tile_bytes, scales_at, *_ = stage
    last_k_tile = scales_at - codes_at - k_tile_bytes
    strand_of, is_paired = pairing(variant).strand, variant.steps.is_paired
    gate_tiles = k_tile_bytes // code_bytes // 2

    @device
    def load(stage: int, warp: int, lane: int) -> tuple:
        n_tile, lane = strand_of(warp, lane)
        if is_paired and not holds_gate():
            n_tile += gate_tiles
        codes = stage + codes_at + n_tile * code_bytes
        first = load_strand(codes, lane, True)
        packed_scales = load_scales(stage + scales_at + n_tile * scale_bytes, lane >> 2, True)
        return (
            first,
            load_strand(codes + last_k_tile, lane, True) if last_k_tile else first,
            packed_scales,
        )

    return load


def _direct_source(
    layout: TileLayout, stage: StageLayout, variant: Variant, fragment_of: Callable
) -> _FragmentSource:
    @device
    def fragment(loaded: tuple, step: int, prescales: Floats) -> Fragment:
        first, second, packed_scales = loaded
        strand = registers(first if step < TILE_K // MMA_K else second)
        return fragment_of(strand, registers(packed_scales), step, prescales)

    weights_of = pairing(variant).weights
    prescales = device(lambda params, output: prescales_of(weights_of(params), output))
    return _FragmentSource(prescales, _strand_loader(layout, stage, variant), fragment)


def _transposed_source(
    layout: TileLayout, stage: StageLayout, variant: Variant, fragment_of: Callable
) -> _FragmentSource:
    """Each warp has 16 stored columns, and each step sums over one tile's 16 stored rows."""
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
    return _FragmentSource(
        prescale, device(lambda stage, warp, lane: (stage, warp, lane)), fragment
    )


@device
def _descriptor(stage: int, offset: int) -> int:
    """Where `x` is, in units of 16 bytes. Shifting the two apart keeps the offset a constant."""
    return SWIZZLED | u32((stage >> 4) + (offset >> 4))


def _half_consumer(
    stage: StageLayout, source: _FragmentSource, half2: Half2, config: WgmmaConfig
) -> Callable[..., Any]:
    """Scales are in the fragments, so the sums stay with the tensor cores until the tile ends."""
    stage_of, full, empty, advanced = pipeline_walker(config.stages, stage.nbytes)
    _, load, fragment_of = source
    x_bytes = stage.x_bytes
    wgmmas_in_flight = config.wgmmas_in_flight
    multiply = op.wgmma(half2, config.block_m)
    commit_and_wait = op.wgmma_waiter(wgmmas_in_flight)
    drain = op.wgmma_waiter(0)
    pin_fragment, pin_sums = op.pinner("rrrr"), op.pinner("f" * (config.block_m // 2))
    no_sums = NO_SUMS * (config.block_m // TILE_M)
    steps, has_two_stages = config.stage_k // MMA_K, config.stage_k < BLOCK_K

    @device
    def consume_stage(progress: tuple, k_block: int, part: int, thread: tuple) -> tuple:
        (sums, previous, state), (prescales, warp, lane) = progress, thread
        stage = stage_of(state)
        op.barrier_wait(full(state), state.phase)
        loaded = load(stage, warp, lane)
        # Each wgmma is committed alone: longer commit groups ran up to 2.2 times slower.
        for step in unroll(steps):
            fragment = pin_fragment(fragment_of(loaded, part * steps + step, prescales))
            box, column = step * MMA_K // TILE_K, step * MMA_K % TILE_K
            x = _descriptor(stage, box * x_bytes + 2 * column)
            op.wgmma_fence()
            sums = multiply(sums, fragment, x)
            commit_and_wait()
            if step == wgmmas_in_flight - 1:  # nothing reads the previous stage any more
                op.barrier_arrive_if(previous, k_block > 0 or part > 0)
        return sums, empty(state), advanced(state)

    @device
    def consume(
        state: PipelineState, k_blocks: int, prescales: Any, warp: int, lane: int
    ) -> tuple[PipelineState, Floats]:
        progress, thread = (no_sums, empty(state), state), (prescales, warp, lane)
        for k_block in range(i32(k_blocks)):
            # No loop: NVVM may refuse to unroll one this long, and put the scales in local memory.
            progress = consume_stage(progress, k_block, 0, thread)
            if has_two_stages:
                progress = consume_stage(progress, k_block, 1, thread)
        sums, previous, state = progress
        drain()
        op.barrier_arrive_if(previous, k_blocks > 0)
        return state, pin_sums(sums)

    return consume


@device
def begin_turns(warp: int) -> None:
    """Give warpgroup 0 the first turn, once for the whole kernel.

    Done for each work tile, a warpgroup that was ahead could arrive at a barrier twice.
    """
    if warp >> 2:
        op.give_turn(FIRST_TURN)


@device
def end_turns(warp: int) -> None:
    """Take the last turn that warpgroup 1 gave, so that no arrival is left pending."""
    if not warp >> 2:
        op.take_turn(FIRST_TURN)


def _byte_consumer(
    stage: StageLayout, load: Callable[..., tuple], weights: ByteWeights, config: WgmmaConfig
) -> Callable[..., Any]:
    """The 8-bit mainloop, as a ping-pong: one warpgroup multiplies while the other scales.

    Each K block's sums are scaled into float32 totals. FP8 sums must leave the tensor cores that
    often anyway, since those keep only some 14 bits. Barriers enforce the turns: left alone, the
    warpgroups fall into step, and the tensor cores idle while both scale.
    """
    stage_of, full, empty, advanced = pipeline_walker(config.stages, stage.nbytes)
    passes, (prepare, rows_of, _, name) = ceil_div(config.block_m, PASS_ROWS), weights
    block_m = config.block_m // passes
    multiply, count = op.byte_wgmma(name, block_m), block_m // 2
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
