"""The `mma.sync` kernel for convolutions: a patch of output pixels times a few tiles of filters.

The block copies the patch's input into a compacted stage in shared memory, once. Each lane then
hands ldmatrix the address of its own pixel's cell, so a tap is only an offset. Weights stream to
registers as they do for few rows, and a team's warps take turns along K. Teams share the stage,
and each has its own filters.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import cuda

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.cuda.gemm.accumulators import (
    NO_SUMS,
    OCTET,
    normalisers_of,
    sums_writer,
    warps_finisher,
)
from tilequant_kernels.cuda.gemm.addressing import (
    addressing,
    corner_of,
    first_cell,
    input_pixel,
    output_pixel,
    tap_cell,
)
from tilequant_kernels.cuda.gemm.configs import CELL_PADDING, Patches, Variant
from tilequant_kernels.cuda.gemm.params import Product
from tilequant_kernels.cuda.intrinsics import instructions as op
from tilequant_kernels.cuda.intrinsics.device_ops import load_shared
from tilequant_kernels.cuda.intrinsics.portable import device, follower, registers
from tilequant_kernels.cuda.runtime.kernel import Kernel
from tilequant_kernels.cuda.storage.layout import TILE, WARP, Geometry
from tilequant_kernels.jit.casts import i32, i64, u32
from tilequant_kernels.jit.unroll import unroll

from .weight_loads import PARTS, matrix_row, part_multiplier, weight_fetcher


class _Tables(NamedTuple):
    """Addresses in shared memory. The tables are filled once, before `x` is needed."""

    outputs: int  # int64 for each token: its row of `out`
    inputs: int  # int64 for each cell: its row of `x`
    offsets: int  # int32 for each part of K: where it lies from a token's first cell
    stage: int


def _table_filler(tokens: int) -> Callable[..., _Tables]:
    @device
    def fill_tables(
        job: Product, patch: int, shared: int, per_tap: int, cell_bytes: int
    ) -> _Tables:
        window, corner, parts = job.rows, corner_of(job.rows, patch), i32(job.k // STRAND)
        inputs = u32(shared + 8 * tokens)
        offsets, at = u32(inputs + 8 * window.cells), i32(cuda.threadIdx.x)
        while at < max(i32(tokens), i32(window.cells), parts):
            if at < tokens:
                op.store_shared_long(shared + 8 * at, output_pixel(window, corner, at))
            if at < window.cells:
                op.store_shared_long(inputs + 8 * at, input_pixel(window, corner, at))
            if at < parts:
                tap, within = divmod(u32(at), per_tap)
                offset = tap_cell(window, i64(tap)) * cell_bytes + 2 * STRAND * i64(within)
                op.store_shared_word(offsets + 4 * at, offset)
            at = i32(at + cuda.blockDim.x)
        return _Tables(u32(shared), inputs, offsets, u32(offsets + 4 * parts + 15 & -16))

    return fill_tables


@device
def _fill_stage(job: Product, tables: _Tables, cell_bytes: int) -> None:
    """Four lanes to a cell."""
    cell, row_bytes = i32(cuda.threadIdx.x >> 2), i32(cell_bytes - CELL_PADDING)
    while cell < i32(job.rows.cells):
        pixel = load_shared(np.int64, tables.inputs + 8 * cell)
        at = i32(16 * (cuda.threadIdx.x & 3))
        source = job.x + 2 * pixel * job.x_pitch
        exist = i32(2 * job.rows.channels if pixel >= 0 else 0)
        while at < row_bytes:
            op.copy_async_if(tables.stage + cell * cell_bytes + at, source + at, at < exist, True)
            at = i32(at + 64)
        cell = i32(cell + (cuda.blockDim.x >> 2))
    op.commit_copies()


# The segment's position is the address of the table of outputs.
_output_of = device(lambda job, segment, token: load_shared(np.int64, segment.position + 8 * token))


def multiply_patches(capability: int, scheme: Scheme, variant: Variant, shape: Patches) -> Kernel:
    halves, tiles, octets = op.halves_of(variant.dtype), shape.tiles, shape.tokens // OCTET
    rows = addressing("window", shape.tokens)._replace(target=_output_of)
    follow = follower(capability)
    wait_for_x = op.copies_waiter(0)
    multiply, (_, unit, is_normalised) = part_multiplier(
        capability, scheme, variant.field, halves, tiles, octets
    )
    finish = warps_finisher(sums_writer(variant, rows, halves, unit, is_normalised), tiles, octets)
    fetch_weights, no_entry = weight_fetcher(Geometry.of(scheme), tiles, "global.nc")
    no_queue = (no_entry,) * (2 * tiles)
    no_totals = (NO_SUMS,) * (tiles * octets)
    segment_at = rows.segment
    no_cells, no_normalisers = (u32(0),) * (octets // 2), (NO_SUMS[:2],) * tiles
    sum_bytes = 4 * shape.tokens * shape.rows
    fill_tables = _table_filler(shape.tokens)
    ahead = shape.resident == 1  # only then are there registers for the next chunk

    def kernel(job: Product) -> None:
        weights, window, lane = job.weights, job.rows, cuda.threadIdx.x & 31
        warps = i32(job.splits)
        team, warp = divmod(op.lane_zero_has(cuda.threadIdx.x >> 5), u32(warps))
        team, warp, teams = i32(team), i32(warp), i32(u32(cuda.blockDim.x >> 5) // u32(warps))
        patch, block = divmod(u32(cuda.blockIdx.x), u32(job.blocks_across))
        first_tile, parts = (i64(block) * teams + team) * tiles, i32(job.k // STRAND)
        per_tap = u32(u32(parts) // u32(window.taps))
        cell_bytes = i32(2 * STRAND * per_tap + CELL_PADDING)
        shared = op.shared_offset(cuda.shared.array(0, np.uint8, alignment=16).ctypes.data)

        queue, totals = registers(no_queue), registers(no_totals)
        cells, normalisers = registers(no_cells), registers(no_normalisers)
        fetch_weights(queue, 0, weights, warp, first_tile, lane)
        for tile in unroll(tiles):
            normalisers[tile] = normalisers_of(job, (first_tile + tile) * TILE + 2 * (lane >> 2))
        tables = fill_tables(job, patch, shared, per_tap, cell_bytes)
        token, into_step = matrix_row(lane)
        for line in unroll(octets // 2):
            cell = first_cell(window, 2 * OCTET * line + token)
            cells[line] = tables.stage + cell * cell_bytes + into_step
        cuda.syncthreads()
        follow()
        _fill_stage(job, tables, cell_bytes)
        wait_for_x()
        cuda.syncthreads()

        chunk = warp
        while PARTS * chunk < parts:
            if ahead:
                fetch_weights(queue, 1, weights, i32(chunk + warps), first_tile, lane)
            for within in unroll(PARTS):
                if PARTS * chunk + within < parts:
                    offset = load_shared(np.int32, tables.offsets + 4 * (PARTS * chunk + within))
                    multiply(totals, queue, normalisers, cells, within, offset)
            chunk = i32(chunk + warps)
            if ahead:
                for tile in unroll(tiles):
                    queue[tile] = queue[tiles + tile]
            else:
                fetch_weights(queue, 0, weights, chunk, first_tile, lane)
        cuda.syncthreads()
        finish(
            job,
            segment_at(job, tables.outputs),
            totals,
            first_tile,
            tables.stage + team * warps * sum_bytes,
            warp,
            warps,
        )

    threads, overlaps = WARP * shape.most_warps, capability >= 90
    return Kernel(kernel, rows.example, threads, shape.most_bytes, shape.resident, overlaps)
