"""The `mma.sync` kernel for many rows of `x`, on cards from sm_80 that have no `wgmma`.

Each warp loads weight tiles of its own to registers, one K tile ahead, so a thread block decodes
every weight once. The warps share the block's rows of `x`, double-buffered in shared memory.
"""

import functools
from collections.abc import Callable
from typing import Any

from numba import cuda

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.cuda.gemm.accumulators import (
    NO_INPUTS,
    NO_SUMS,
    accumulator_writer,
    prescales_of,
)
from tilequant_kernels.cuda.gemm.addressing import addressing, rasterize
from tilequant_kernels.cuda.gemm.configs import TERM_BYTES, LargeMConfig, Variant, x_pitch, x_terms
from tilequant_kernels.cuda.gemm.dequant.shared_codebook import table_copier
from tilequant_kernels.cuda.gemm.pairing import pairing
from tilequant_kernels.cuda.gemm.params import GemmParams, MBlock
from tilequant_kernels.cuda.intrinsics import instructions as op
from tilequant_kernels.cuda.intrinsics.portable import device, prefetch_if, registers
from tilequant_kernels.cuda.runtime.kernel import Kernel
from tilequant_kernels.cuda.storage.layout import (
    BLOCK_K,
    TILE_M,
    TILE_N,
    WARP,
    PackedWeights,
    TileLayout,
)
from tilequant_kernels.jit.casts import i32, i64, u32
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.target import Device

from .multipliers import multiplier
from .weight_loads import PARTS, weight_fetcher

PIECES = BLOCK_K // 8  # the 16-byte copies in one row of a K block
# Hides from the compiler where an address came from. It would otherwise compute every offset from
# it before the loop, and keep each in a register.
_opaque = op.pinner("r")


def _x_fetcher(config: LargeMConfig, dtype: str) -> Callable[..., None]:
    """The rows' addresses come from a table in shared memory, since no registers are spare."""
    rows_at_once = config.warps * WARP // PIECES
    turns, terms, pitch = config.block_m // rows_at_once, x_terms(dtype), x_pitch(dtype)

    @device
    def fetch(stage: int, sources: int, columns: int, k_block: int) -> None:
        first, piece = i32(cuda.threadIdx.x >> 4), i32(cuda.threadIdx.x & PIECES - 1)
        column = i64(i32(k_block * BLOCK_K + 8 * piece))
        into_row = i64(i32(k_block * terms * TERM_BYTES + 16 * piece))
        target, entry = _opaque(stage + first * pitch + 16 * piece), _opaque(sources + 8 * first)
        for turn in unroll(turns):
            source = op.load_shared_long(entry + 8 * turn * rows_at_once) + into_row
            for term in unroll(terms):
                at = turn * rows_at_once * pitch + term * TERM_BYTES
                op.copy_past_l1_if(target + at, source + term * TERM_BYTES, column < columns, True)
        op.commit_copies()

    return fetch


def _weight_prefetcher(layout: TileLayout, n_tiles: int, is_paired: bool) -> Callable[..., None]:
    """One K tile ahead is too near to hide global memory, so each lane also prefetches to L2."""
    code_bytes, scale_bytes = layout.code_bytes, layout.scale_bytes
    lines = 8 if is_paired else 16  # of 128 bytes, in each K tile of a lane's own matrix

    @device
    def prefetch(weights: PackedWeights, k_block: int, first: int, lane: int) -> None:
        k_tile, at = i32(2 * k_block + (lane // lines & 1)), i32(128 * (lane % lines))
        codes = weights.codes + i64(u32(k_tile * weights.n_tiles + first)) * code_bytes
        scales = weights.scales + i64(u32(k_block * weights.n_tiles + first)) * scale_bytes
        prefetch_if(codes + at, (k_tile < weights.k_tiles) & (at < n_tiles * code_bytes))
        prefetch_if(scales + at, (k_tile < weights.k_tiles) & (at < n_tiles * scale_bytes))

    return prefetch


def large_m_kernel(gpu: Device, scheme: Scheme, variant: Variant, config: LargeMConfig) -> Kernel:
    block_m, n_tiles, warps, occupancy = config
    addresses = addressing(variant.mode, block_m)
    m_tiles = block_m // TILE_M
    stage_bytes, copy_table = block_m * x_pitch(variant.dtype), table_copier(scheme, variant)
    line_of, multiply, no_totals, post_scale, is_prescaled = multiplier(
        gpu, scheme, variant, n_tiles, m_tiles
    )
    lanes, stored_tiles = pairing(variant), n_tiles // variant.steps.matrices
    weights_of, _, output_of = lanes
    prepare, fetch, write = accumulator_writer(variant, addresses, post_scale, is_prescaled)
    # Not `.nc` loads: to save registers, ptxas would delay those until just before their use.
    fetcher = functools.partial(
        weight_fetcher, TileLayout.of(scheme), n_tiles, "global.L1::no_allocate", lanes=lanes
    )
    (fetch_first, no_entry), (fetch_second, _) = fetcher((0,)), fetcher((1,))
    fetch_x, wait_for_x = _x_fetcher(config, variant.dtype), op.copies_waiter(0)
    prefetch = _weight_prefetcher(TileLayout.of(scheme), stored_tiles, variant.steps.is_paired)
    table_bytes, no_inputs = variant.table_bytes, (NO_INPUTS,) * m_tiles
    no_queue, no_prescales = (no_entry,) * (2 * n_tiles), (NO_SUMS[:2],) * n_tiles
    _, m_blocks, m_block_at, source_of, _, _ = addresses

    @device
    def mainloop(params: GemmParams, m_block: MBlock, first_n_tile: int, totals: Any) -> None:
        lane, k_blocks = cuda.threadIdx.x & 31, i32((m_block.k_stop + BLOCK_K - 1) // BLOCK_K)
        shared = op.shared_start() + table_bytes
        weights, queue = weights_of(params), registers(no_queue)
        prescales = registers(no_prescales)
        for n_tile in unroll(n_tiles):
            prescales[n_tile] = prescales_of(weights, output_of(first_n_tile, n_tile, lane))
        copy_table(cuda.threadIdx.x, cuda.blockDim.x)  # it arrives with the first stage
        fetch_first(queue, 1, weights, 0, first_n_tile, lane)
        sources, token = shared + 2 * stage_bytes, i64(cuda.threadIdx.x)
        # Pad a short M block by cycling through its rows. Repeating one would serialise at L2.
        if token < block_m:
            row = source_of(params, m_block, i64(u32(token) % u32(m_block.rows)))
            op.store_shared_long(sources + 8 * token, params.x + 2 * row * params.x_pitch)
        cuda.syncthreads()
        fetch_x(shared, sources, params.k, 0)
        for k_block in range(k_blocks):
            for n_tile in unroll(n_tiles):
                queue[n_tile] = queue[n_tiles + n_tile]
            fetch_second(queue, 0, weights, i32(k_block), first_n_tile, lane)
            wait_for_x()
            cuda.syncthreads()
            line = _opaque(shared + (k_block & 1) * stage_bytes + line_of(lane))
            for part in unroll(PARTS):
                if part == 1:  # by now the tensor cores have work that hides these instructions
                    fetch_x(
                        shared + (k_block + 1 & 1) * stage_bytes, sources, params.k, k_block + 1
                    )
                if part == PARTS - 1:
                    prefetch(weights, i32(k_block + 2), first_n_tile, lane)
                if part == PARTS // 2:
                    fetch_first(queue, 1, weights, i32(k_block + 1), first_n_tile, lane)
                    cuda.syncwarp()
                multiply(totals, queue, prescales, line, part)
        wait_for_x()

    def kernel(params: GemmParams) -> None:
        lane, warp = cuda.threadIdx.x & 31, i32(op.warp_uniform(cuda.threadIdx.x >> 5))
        count, n_blocks = m_blocks(params), u32(params.n_blocks)
        if cuda.blockIdx.x >= count * n_blocks:
            return
        number, block = rasterize(u32(cuda.blockIdx.x), count, n_blocks)
        m_block, totals = m_block_at(params, number), registers(no_totals)
        first_n_tile = m_block.n_start // TILE_N + (i64(block) * warps + warp) * stored_tiles
        mainloop(params, m_block, first_n_tile, totals)
        for n_tile in unroll(n_tiles):
            place = prepare(params, m_block, 2 * (lane & 3), output_of(first_n_tile, n_tile, lane))
            inputs = registers(no_inputs)
            for m_tile in unroll(m_tiles):
                inputs[m_tile] = fetch(params, m_block, place, m_tile)
            for m_tile in unroll(m_tiles):
                sums = totals[n_tile * m_tiles + m_tile]
                write(params, m_block, place, m_tile, sums, inputs[m_tile])

    # No dependent launch: blocks that started early would crowd onto the first SMs to fall idle.
    nbytes = table_bytes + config.shared_bytes(variant.dtype)
    return Kernel(kernel, addresses.example, WARP * warps, nbytes, occupancy)
