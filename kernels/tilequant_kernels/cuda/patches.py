"""The `mma.sync` kernel for convolutions: a patch of output pixels times a few tiles of filters.

The block copies the patch's input into a compacted stage in shared memory, once. Each lane then
hands ldmatrix the address of its own pixel's cell, so a tap is only an offset. Weights stream to
registers as they do for few rows, and a team's warps take turns along K. Teams share the stage,
and each has its own filters.
"""

from typing import Any

import numpy as np
from numba import cuda

from ..casts import i32, i64, u32
from ..layout.scheme import Scheme
from ..strands import STRAND
from ..unroll import unroll
from . import instructions as op
from .addressing import Product, addressing, corner_of, first_cell, input_pixel, tap_cell
from .device_ops import load_shared
from .epilogue import NO_SUMS, OCTET, normalisers_of, sums_writer, warps_finisher
from .few_rows import weight_fetcher
from .kernel import Kernel
from .portable import device, follower, registers
from .scaling import weights_along
from .slabs import CHUNK, TILE, WARP, Geometry
from .tiles import CELL_PADDING, Patches, Variant

PARTS = CHUNK // STRAND  # one ldmatrix reads 32 columns, which never straddle two taps


@device
def _fill_stage(job: Product, patch: int, stage: int, cell_bytes: int) -> None:
    """Four lanes to a cell."""
    window, cell = job.rows, i32(cuda.threadIdx.x >> 2)
    corner = corner_of(window, patch)
    while cell < window.cells:
        pixel = input_pixel(window, corner, cell)
        source, exist = (
            job.x + 2 * pixel * job.x_pitch,
            i32(2 * window.channels if pixel >= 0 else 0),
        )
        for at in range(i32(16 * (cuda.threadIdx.x & 3)), i32(cell_bytes - CELL_PADDING), i32(64)):
            op.copy_async_if(stage + cell * cell_bytes + at, source + at, at < exist, True)
        cell = i32(cell + (cuda.blockDim.x >> 2))
    op.commit_copies()


def multiply_patches(capability: int, scheme: Scheme, variant: Variant, shape: Patches) -> Kernel:
    halves, tiles, octets = op.halves_of(variant.dtype), shape.tiles, shape.tokens // OCTET
    rows, follow, wait_for_x = (
        addressing("window", shape.tokens),
        follower(capability),
        op.copies_waiter(0),
    )
    fragment_of, unit, is_normalised = weights_along(capability, scheme, variant.field, halves)
    finish = warps_finisher(sums_writer(variant, rows, halves, unit, is_normalised), tiles, octets)
    (fetch_weights, no_entry), mma = weight_fetcher(Geometry.of(scheme), tiles), halves.mma
    no_queue, no_totals, segment_at = (
        (no_entry,) * (2 * tiles),
        (NO_SUMS,) * (tiles * octets),
        rows.segment,
    )
    no_cells, no_normalisers = (u32(0),) * octets, (NO_SUMS[:2],) * tiles
    sum_bytes = 4 * shape.tokens * shape.rows
    ahead = shape.resident == 1  # only then are there registers for the next chunk
    no_fragments = ((u32(0),) * 4,) * (2 * tiles)

    @device
    def multiply(
        totals: Any, queue: Any, normalisers: Any, cells: Any, part: int, offset: int
    ) -> None:
        fragments = registers(no_fragments)
        for at in unroll(2 * tiles):
            first, second, header = queue[at // 2]
            strand, step = registers(first if part < PARTS // 2 else second), 2 * part + at % 2
            fragments[at] = fragment_of(strand, registers(header), step, normalisers[at // 2])
        for octet in unroll(octets):
            a, b, c, d = op.load_matrices(cells[octet] + offset)
            for tile in unroll(tiles):
                sums = mma(fragments[2 * tile], a, b, totals[tile * octets + octet])
                totals[tile * octets + octet] = mma(fragments[2 * tile + 1], c, d, sums)

    def kernel(job: Product) -> None:
        weights, window, lane = job.weights, job.rows, cuda.threadIdx.x & 31
        warps = i32(job.splits)
        team, warp = divmod(op.lane_zero_has(cuda.threadIdx.x >> 5), u32(warps))
        team, warp, teams = i32(team), i32(warp), i32(u32(cuda.blockDim.x >> 5) // u32(warps))
        patch, block = divmod(u32(cuda.blockIdx.x), u32(job.blocks_across))
        first_tile, parts = (i64(block) * teams + team) * tiles, i32(job.k // STRAND)
        per_tap = u32(u32(parts) // u32(window.taps))
        cell_bytes = i32(2 * STRAND * per_tap + CELL_PADDING)
        stage = op.shared_offset(cuda.shared.array(0, np.uint8, alignment=16).ctypes.data)
        offsets = u32(stage + window.cells * cell_bytes)

        queue, totals = registers(no_queue), registers(no_totals)
        cells, normalisers = registers(no_cells), registers(no_normalisers)
        fetch_weights(queue, 0, weights, warp, first_tile, lane)
        for tile in unroll(tiles):
            normalisers[tile] = normalisers_of(job, (first_tile + tile) * TILE + 2 * (lane >> 2))
        for octet in unroll(octets):
            cell = first_cell(window, OCTET * octet + (lane & 7))
            cells[octet] = stage + cell * cell_bytes + 16 * (lane >> 3)
        part = i32(cuda.threadIdx.x)
        while part < parts:
            tap, within = divmod(u32(part), per_tap)
            offset = tap_cell(window, i64(tap)) * cell_bytes + 2 * STRAND * i64(within)
            op.store_shared_word(offsets + 4 * part, offset)
            part = i32(part + cuda.blockDim.x)
        follow()
        _fill_stage(job, patch, stage, cell_bytes)
        wait_for_x()
        cuda.syncthreads()

        chunk = warp
        while PARTS * chunk < parts:
            if ahead:
                fetch_weights(queue, 1, weights, i32(chunk + warps), first_tile, lane)
            for within in unroll(PARTS):
                if PARTS * chunk + within < parts:
                    offset = load_shared(np.int32, offsets + 4 * (PARTS * chunk + within))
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
            segment_at(job, patch),
            totals,
            first_tile,
            stage + team * warps * sum_bytes,
            warp,
            warps,
        )

    threads, overlaps = WARP * shape.most_warps, capability >= 90
    return Kernel(kernel, rows.example, threads, shape.most_bytes, shape.resident, overlaps)
