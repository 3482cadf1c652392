"""The `mma.sync` kernel for M blocks of up to 16 rows, from sm_80.

It is also chosen for more rows if the weights are small enough to be read again from L2.

Each weight is used once, so the aim is to keep memory busy. Weights go from global memory straight
to registers, in `queue`. A thread block owns a few weight tiles, and its warps split K, taking
alternate K blocks. So no two warps need the same part of `x`, and each has stages of its own in
shared memory, with no barrier in the mainloop.
"""

from collections.abc import Callable
from typing import Any

from numba import cuda

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.cuda.gemm.accumulators import (
    NO_SUMS,
    accumulator_writer,
    prescales_of,
    warp_reducer,
)
from tilequant_kernels.cuda.gemm.addressing import addressing
from tilequant_kernels.cuda.gemm.configs import (
    TERM_BYTES,
    SmallMConfig,
    Variant,
    shared_room,
    x_pitch,
    x_terms,
)
from tilequant_kernels.cuda.gemm.dequant.shared_codebook import table_copier
from tilequant_kernels.cuda.gemm.pairing import pairing
from tilequant_kernels.cuda.gemm.params import GemmParams
from tilequant_kernels.cuda.intrinsics.instructions import (
    commit_copies,
    copies_waiter,
    copy_async_if,
    prefetch_to_l1_if,
    shared_start,
    warp_uniform,
)
from tilequant_kernels.cuda.intrinsics.portable import device, pdl_waiter, registers
from tilequant_kernels.cuda.runtime.kernel import Kernel
from tilequant_kernels.cuda.storage.layout import BLOCK_K, TILE_M, TILE_N, WARP, TileLayout
from tilequant_kernels.jit.casts import i32, i64, u32
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.target import Device

from .normalize_row import row_normalizer
from .small_m_mainloop import small_m_mainloop
from .warp_sort import warp_sorted
from .weight_loads import weight_fetcher


def _x_fetcher(block_m: int, dtype: str) -> Callable[..., None]:
    """Make `fetch(stage, params, sources, rows_left, k_block, lane)`, which starts the copies.

    Half a warp copies one row, so a lane has 16 bytes of every other row.
    """
    terms, pitch = x_terms(dtype), x_pitch(dtype)

    @device
    def fetch(
        stage: int, params: GemmParams, sources: Any, rows_left: int, k_block: int, lane: int
    ) -> None:
        column = (lane & 15) * 8
        exists = i32(params.k - column - k_block * BLOCK_K) > 0
        for pair in unroll(block_m // 2):
            target = stage + ((lane >> 4) + 2 * pair) * pitch + 2 * column
            source = sources[pair] + terms * TERM_BYTES * i64(k_block)
            for term in unroll(terms):
                at = term * TERM_BYTES
                copy_async_if(target + at, source + at, exists, rows_left > 2 * pair)
        commit_copies()

    return fetch


def small_m_kernel(gpu: Device, scheme: Scheme, variant: Variant, config: SmallMConfig) -> Kernel:
    block_m, n_tiles, most_warps, stages, _ = config
    multiply, no_totals, post_scale, is_prescaled = small_m_mainloop(gpu, scheme, variant, config)
    addresses = (
        warp_sorted(block_m) if variant.mode == "warp sorted" else addressing(variant.mode, block_m)
    )
    m_tiles, stage_bytes = block_m // TILE_M, block_m * x_pitch(variant.dtype)
    example, m_blocks, m_block_at, source_of, _, _ = addresses
    writer = accumulator_writer(variant, addresses, post_scale, is_prescaled)
    lanes, stored_tiles = pairing(variant), n_tiles // variant.steps.matrices
    weights_of, _, output_of = lanes
    normalize, keeps_x, pitch = (
        row_normalizer(variant),
        bool(variant.steps.norm),
        x_pitch(variant.dtype),
    )
    fetch_weights, no_entry = weight_fetcher(TileLayout.of(scheme), n_tiles, lanes=lanes)
    fetch_x, no_queue = _x_fetcher(block_m, variant.dtype), (no_entry,) * (stages * n_tiles)
    wait_for_table, wait_for_x, drain_x = map(copies_waiter, (stages, stages - 1, 0))
    copy_table, table_bytes = table_copier(scheme, variant), variant.table_bytes
    reduce_and_write, pdl_wait = warp_reducer(writer, n_tiles, m_tiles, lanes), pdl_waiter(gpu)
    x_stages = 0 if keeps_x else stages
    no_prescales = (NO_SUMS[:2],) * n_tiles
    is_grouped, no_sources = variant.mode != "dense", (0,) * (block_m // 2)

    def kernel(params: GemmParams) -> None:
        weights, lane = weights_of(params), cuda.threadIdx.x & 31
        warp, warps = i32(warp_uniform(cuda.threadIdx.x >> 5)), i32(params.split_k)
        number, block = u32(0), u32(cuda.blockIdx.x)
        if block >= params.n_blocks:  # a division would delay the first load
            number, block = divmod(block, u32(params.n_blocks))
        if is_grouped:  # the previous kernel may be writing the routes
            pdl_wait()
            if number >= m_blocks(params):
                return
        m_block = m_block_at(params, number)
        if is_grouped and not m_block.rows:
            return
        first_n_tile = m_block.n_start // TILE_N + i64(block) * stored_tiles
        shared = shared_start() + table_bytes
        first_stage = shared + warp * stages * stage_bytes
        k_blocks = i32((m_block.k_stop + BLOCK_K - 1) // BLOCK_K)

        queue, totals, sources = registers(no_queue), registers(no_totals), registers(no_sources)
        for slot in unroll(stages):
            fetch_weights(queue, slot, weights, warp + slot * warps, first_n_tile, lane)
        copy_table(cuda.threadIdx.x, cuda.blockDim.x)
        prescales = registers(no_prescales)
        for n_tile in unroll(n_tiles):
            prescales[n_tile] = prescales_of(weights, output_of(first_n_tile, n_tile, lane))
        # The epilogue reads these rows' factors. Fetch them now, so that it need not wait.
        factors = weights.factors + 8 * TILE_N * (first_n_tile + (lane & 15))
        prefetch_to_l1_if(factors, lane & 15 < stored_tiles)
        rows_left = i32(m_block.rows - (lane >> 4))
        for pair in unroll(block_m // 2):
            token = (lane >> 4) + 2 * pair
            row = source_of(params, m_block, min(token, m_block.rows - 1) if is_grouped else token)
            sources[pair] = params.x + 2 * row * params.x_pitch + 16 * (lane & 15)
        if not is_grouped:  # only now: the previous kernel may be writing `x`, but never weights
            pdl_wait()
        normalize(params, shared, k_blocks, warp, warps)
        for slot in unroll(x_stages):
            target = first_stage + slot * stage_bytes
            fetch_x(target, params, sources, rows_left, warp + slot * warps, lane)
        if table_bytes and not keeps_x:
            wait_for_table()
            cuda.syncthreads()

        k_block = warp
        while k_block < k_blocks:
            for slot in unroll(stages):
                stage = first_stage + slot * stage_bytes
                if keeps_x:
                    stage = shared + k_block * pitch
                else:
                    wait_for_x()
                multiply(totals, queue, slot, stage, lane, prescales)
                later = i32(k_block + stages * warps)
                fetch_weights(queue, slot, weights, later, first_n_tile, lane)
                if not keeps_x:
                    cuda.syncwarp()
                    fetch_x(stage, params, sources, rows_left, later, lane)
                k_block = i32(k_block + warps)
                if k_block >= k_blocks:
                    break
        drain_x()
        cuda.syncthreads()
        reduce_and_write(params, m_block, totals, first_n_tile, shared, warp, warps)

    return Kernel(
        kernel, example, WARP * most_warps, shared_room(gpu), uses_pdl=gpu.capability >= 90
    )
