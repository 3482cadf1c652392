"""The `mma.sync` kernel for convolutions, as an implicit GEMM: output pixels times filters.

A thread block copies the input of its output tile into a stage in shared memory, once. Each lane
then gives ldmatrix the address of its own pixel's cell, so a filter tap is only an offset. Weights
go straight to registers, as in the small-M kernel. The warps form a `warps_n` by `warps_k` grid:
they share the stage, have their own filters along N, and take alternate K blocks.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import cuda

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.cuda.gemm.accumulators import (
    NO_SUMS,
    accumulator_writer,
    prescales_of,
    warp_reducer,
)
from tilequant_kernels.cuda.gemm.addressing import (
    addressing,
    corner_of,
    first_cell,
    input_pixel,
    output_pixel,
    tap_cell,
)
from tilequant_kernels.cuda.gemm.configs import CELL_PADDING, ConvConfig, Variant
from tilequant_kernels.cuda.gemm.params import GemmParams
from tilequant_kernels.cuda.intrinsics import instructions as op
from tilequant_kernels.cuda.intrinsics.device_ops import load_shared
from tilequant_kernels.cuda.intrinsics.portable import device, pdl_waiter, registers
from tilequant_kernels.cuda.runtime.kernel import Kernel
from tilequant_kernels.cuda.storage.layout import TILE_M, TILE_N, WARP, TileLayout
from tilequant_kernels.jit.casts import i32, i64, u32
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.target import Device

from .weight_loads import PARTS, matrix_row, part_multiplier, weight_fetcher


class _Tables(NamedTuple):
    """Addresses in shared memory. The tables are filled once, before `x` is needed."""

    outputs: int  # int64 for each token: its row of `out`
    inputs: int  # int64 for each cell: its row of `x`
    offsets: int  # int32 for each 32 columns of K: their bytes from a token's first cell
    stage: int


def _table_filler(block_m: int) -> Callable[..., _Tables]:
    @device
    def fill_tables(
        params: GemmParams, out_tile: int, shared: int, per_tap: int, cell_bytes: int
    ) -> _Tables:
        im2col = params.row_info
        corner = corner_of(im2col, out_tile)
        parts = i32(params.k // STRAND)
        inputs = u32(shared + 8 * block_m)
        offsets, at = u32(inputs + 8 * im2col.cells), i32(cuda.threadIdx.x)
        while at < max(i32(block_m), i32(im2col.cells), parts):
            if at < block_m:
                op.store_shared_long(shared + 8 * at, output_pixel(im2col, corner, at))
            if at < im2col.cells:
                op.store_shared_long(inputs + 8 * at, input_pixel(im2col, corner, at))
            if at < parts:
                tap, within = divmod(u32(at), per_tap)
                offset = tap_cell(im2col, i64(tap)) * cell_bytes + 2 * STRAND * i64(within)
                op.store_shared_word(offsets + 4 * at, offset)
            at = i32(at + cuda.blockDim.x)
        return _Tables(u32(shared), inputs, offsets, u32(offsets + 4 * parts + 15 & -16))

    return fill_tables


@device
def _fill_stage(params: GemmParams, tables: _Tables, cell_bytes: int) -> None:
    """Four lanes copy each cell, with zeros for padding pixels and channels."""
    cell, row_bytes = i32(cuda.threadIdx.x >> 2), i32(cell_bytes - CELL_PADDING)
    while cell < i32(params.row_info.cells):
        pixel = load_shared(np.int64, tables.inputs + 8 * cell)
        at = i32(16 * (cuda.threadIdx.x & 3))
        source = params.x + 2 * pixel * params.x_pitch
        exist = i32(2 * params.row_info.channels if pixel >= 0 else 0)
        while at < row_bytes:
            op.copy_async_if(tables.stage + cell * cell_bytes + at, source + at, at < exist, True)
            at = i32(at + 64)
        cell = i32(cell + (cuda.blockDim.x >> 2))
    op.commit_copies()


# This kernel's `MBlock.position` is the address of `_Tables.outputs`.
_output_of = device(
    lambda params, m_block, token: load_shared(np.int64, m_block.position + 8 * token)
)


def conv_kernel(gpu: Device, scheme: Scheme, variant: Variant, config: ConvConfig) -> Kernel:
    n_tiles, m_tiles = config.n_tiles, config.block_m // TILE_M
    addresses = addressing("conv", config.block_m)._replace(target=_output_of)
    pdl_wait = pdl_waiter(gpu)
    wait_for_x = op.copies_waiter(0)
    multiply, (_, post_scale, is_prescaled) = part_multiplier(
        gpu, scheme, variant, n_tiles, m_tiles
    )
    reduce_and_write = warp_reducer(
        accumulator_writer(variant, addresses, post_scale, is_prescaled), n_tiles, m_tiles
    )
    fetch_weights, no_entry = weight_fetcher(TileLayout.of(scheme), n_tiles, "global.nc")
    no_queue = (no_entry,) * (2 * n_tiles)
    no_totals = (NO_SUMS,) * (n_tiles * m_tiles)
    m_block_at = addresses.m_block
    no_cells, no_prescales = (u32(0),) * (m_tiles // 2), (NO_SUMS[:2],) * n_tiles
    sum_bytes = 4 * config.block_m * config.block_n
    fill_tables = _table_filler(config.block_m)
    double_buffers = config.occupancy == 1  # only then are there registers to spare

    def kernel(params: GemmParams) -> None:
        weights, im2col, lane = params.weights, params.row_info, cuda.threadIdx.x & 31
        warps_k = i32(params.split_k)
        warp_n, warp = divmod(op.warp_uniform(cuda.threadIdx.x >> 5), u32(warps_k))
        warp_n, warp = i32(warp_n), i32(warp)
        warps_n = i32(u32(cuda.blockDim.x >> 5) // u32(warps_k))
        out_tile, block = divmod(u32(cuda.blockIdx.x), u32(params.n_blocks))
        first_n_tile, parts = (i64(block) * warps_n + warp_n) * n_tiles, i32(params.k // STRAND)
        per_tap = u32(u32(parts) // u32(im2col.taps))
        cell_bytes = i32(2 * STRAND * per_tap + CELL_PADDING)
        shared = op.shared_start()

        queue, totals = registers(no_queue), registers(no_totals)
        cells, prescales = registers(no_cells), registers(no_prescales)
        fetch_weights(queue, 0, weights, warp, first_n_tile, lane)
        for n_tile in unroll(n_tiles):
            prescales[n_tile] = prescales_of(
                weights, (first_n_tile + n_tile) * TILE_N + 2 * (lane >> 2)
            )
        tables = fill_tables(params, out_tile, shared, per_tap, cell_bytes)
        token, into_step = matrix_row(lane)
        for line in unroll(m_tiles // 2):
            cell = first_cell(im2col, 2 * TILE_M * line + token)
            cells[line] = tables.stage + cell * cell_bytes + into_step
        cuda.syncthreads()
        pdl_wait()
        _fill_stage(params, tables, cell_bytes)
        wait_for_x()
        cuda.syncthreads()

        k_block = warp
        while PARTS * k_block < parts:
            if double_buffers:
                fetch_weights(queue, 1, weights, i32(k_block + warps_k), first_n_tile, lane)
            for within in unroll(PARTS):
                if PARTS * k_block + within < parts:
                    offset = load_shared(np.int32, tables.offsets + 4 * (PARTS * k_block + within))
                    multiply(totals, queue, prescales, cells, within, offset)
            k_block = i32(k_block + warps_k)
            if double_buffers:
                for n_tile in unroll(n_tiles):
                    queue[n_tile] = queue[n_tiles + n_tile]
            else:
                fetch_weights(queue, 0, weights, k_block, first_n_tile, lane)
        cuda.syncthreads()
        reduce_and_write(
            params,
            m_block_at(params, tables.outputs),
            totals,
            first_n_tile,
            tables.stage + warp_n * warps_k * sum_bytes,
            warp,
            warps_k,
        )

    threads, uses_pdl = WARP * config.most_warps, gpu.capability >= 90
    return Kernel(kernel, addresses.example, threads, config.most_bytes, config.occupancy, uses_pdl)
