"""The wgmma kernel's producer: its pipeline of stages, and the TMA copies."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tilequant_kernels.cuda.gemm.addressing import Addressing
from tilequant_kernels.cuda.gemm.configs import FACTOR_BYTES, StageLayout, Variant, WgmmaConfig
from tilequant_kernels.cuda.gemm.params import GemmParams, MBlock
from tilequant_kernels.cuda.intrinsics import instructions as op
from tilequant_kernels.cuda.intrinsics.portable import device
from tilequant_kernels.cuda.storage.layout import BLOCK_K, TILE_K, TILE_N, PackedWeights, TileLayout
from tilequant_kernels.jit.casts import i64, u32
from tilequant_kernels.jit.unroll import unroll

from .scheduler import is_pending, tile_scheduler


class PipelineState(NamedTuple):
    """A stage of the circular pipeline that starts at `base`.

    `phase` flips each time round, as the phases of the stage's mbarriers do.
    """

    base: int
    stage: int
    phase: int


def pipeline_walker(stages: int, stage_bytes: int) -> tuple[Callable[..., Any], ...]:
    """Make `stage(state)`, its mbarriers `full(state)` and `empty(state)`, and `advanced(state)`.

    The producer waits for a stage to be empty, and the consumers wait for it to be full.
    """
    barriers = stages * stage_bytes

    @device
    def advanced(state: PipelineState) -> PipelineState:
        is_last = state.stage == stages - 1
        return PipelineState(
            state.base, u32(0 if is_last else state.stage + 1), u32(state.phase ^ is_last)
        )

    return (
        device(lambda state: u32(state.base + state.stage * stage_bytes)),
        device(lambda state: u32(state.base + barriers + 16 * state.stage)),
        device(lambda state: u32(state.base + barriers + 16 * state.stage + 8)),
        advanced,
    )


def producer(
    layout: TileLayout, addresses: Addressing, config: WgmmaConfig, variant: Variant
) -> Callable[..., None]:
    """Make `produce(params, state)`. A stage holds whole weight tiles, even if it is transposed.

    A paired gate's tiles take the first half of each place for them.
    """
    transposed, is_paired, matrices = (
        variant.transposed,
        variant.steps.is_paired,
        variant.steps.matrices,
    )
    stage_layout = StageLayout.of(layout, config)
    x_bytes, codes_at, k_tile_bytes, scales_at, factors_at, used, stage_bytes = stage_layout
    stage_of, full, empty, advanced = pipeline_walker(config.stages, stage_bytes)
    begin, take = tile_scheduler(addresses, config, config.block_n // matrices)
    has_factors = config.has_factors
    boxes = config.boxes
    code_bytes, scale_bytes = layout.code_bytes, layout.scale_bytes
    k_tiles, stage_k, parts = config.k_tiles, config.stage_k, BLOCK_K // config.stage_k
    codes_size, scales_size = k_tile_bytes // matrices, (factors_at - scales_at) // matrices

    @device
    def copy_weights(
        weights: PackedWeights, stage: int, barrier: int, part: int, n_tile: int, side: int
    ) -> None:
        k_block = part // parts
        for half in unroll(k_tiles):
            # A last K block of one tile reads it twice. The duplicate is multiplied by zeros.
            k_tile = min(k_tiles * part + half, weights.k_tiles - 1)
            codes = weights.codes + (k_tile * weights.n_tiles + n_tile) * code_bytes
            target = stage + codes_at + half * k_tile_bytes + side * codes_size
            op.tma_copy_bytes(target, codes, codes_size, barrier)
        if scale_bytes:
            scales = weights.scales + (k_block * weights.n_tiles + n_tile) * scale_bytes
            op.tma_copy_bytes(stage + scales_at + side * scales_size, scales, scales_size, barrier)
        if has_factors:
            op.tma_copy_bytes(
                stage + factors_at, weights.factors + 8 * TILE_N * n_tile, FACTOR_BYTES, barrier
            )

    @device
    def fill(
        params: GemmParams, state: PipelineState, m_block: MBlock, output: int, step: int
    ) -> None:
        stage, barrier = stage_of(state), full(state)
        op.barrier_wait(empty(state), state.phase ^ 1)
        op.barrier_expect(barrier, used)
        left, top = (output, step * stage_k) if transposed else (step * stage_k, output)
        if is_paired:
            copy_weights(params.fused.gate, stage, barrier, left // stage_k, top // TILE_N, 0)
        copy_weights(params.weights, stage, barrier, left // stage_k, top // TILE_N, matrices - 1)
        op.wait_for_previous_kernel()  # only now: it may be writing `x`, but never weights
        for box in unroll(boxes):
            column = (step * boxes + box) * TILE_K - m_block.tma_shift  # in 16-bit elements
            op.tma_copy_box(
                stage + box * x_bytes, op.tensor_map(), column, m_block.tma_row, barrier
            )

    @device
    def produce(params: GemmParams, state: PipelineState) -> None:
        backlog = begin(params)
        while is_pending(backlog):
            (m_block, output, k_block, limit), backlog = take(params, backlog)
            while k_block < limit:
                for part in unroll(parts):
                    fill(params, state, m_block, output, i64(k_block) * parts + part)
                    state = advanced(state)
                k_block = u32(k_block + params.split_k)

    return produce
