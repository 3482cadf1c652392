"""The `mma.sync` kernel for many rows of `x`, on cards from sm_80 that have no `wgmma`.

Each warp streams tiles of its own to registers, a slab ahead, so a block decodes every weight
once. The warps share the block's rows of `x`, which fill one stage while the other is read.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.cuda.gemm.accumulators import NO_SUMS, OCTET, normalisers_of, sums_writer
from tilequant_kernels.cuda.gemm.addressing import addressing, banded
from tilequant_kernels.cuda.gemm.configs import X_PITCH, Blocked, Variant
from tilequant_kernels.cuda.gemm.params import Product, Segment
from tilequant_kernels.cuda.intrinsics import instructions as op
from tilequant_kernels.cuda.intrinsics.portable import device, registers
from tilequant_kernels.cuda.runtime.kernel import Kernel
from tilequant_kernels.cuda.storage.layout import CHUNK, TILE, WARP, Geometry, Slabs
from tilequant_kernels.jit.casts import i32, i64, u32
from tilequant_kernels.jit.unroll import unroll

from .weight_loads import PARTS, matrix_row, part_multiplier, weight_fetcher

PIECES = CHUNK // 8  # the 16-byte copies in a chunk of one row
# Hides where an address came from, or each offset from it would hold a register through the loop.
_fresh = op.pinner("r")


def _x_fetcher(shape: Blocked) -> Callable[..., None]:
    """Addresses come from a table in shared memory: there are no registers to spare for them."""
    rows_at_once = shape.warps * WARP // PIECES
    turns = shape.tokens // rows_at_once

    @device
    def fetch(stage: int, sources: int, columns: int, chunk: int) -> None:
        first, piece = i32(cuda.threadIdx.x >> 4), i32(cuda.threadIdx.x & PIECES - 1)
        column = i64(i32(chunk * CHUNK + 8 * piece))
        target, entry = _fresh(stage + first * X_PITCH + 16 * piece), _fresh(sources + 8 * first)
        for turn in unroll(turns):
            source = op.load_shared_long(entry + 8 * turn * rows_at_once) + 2 * column
            op.copy_past_l1_if(
                target + turn * rows_at_once * X_PITCH, source, column < columns, True
            )
        op.commit_copies()

    return fetch


def _weight_prefetcher(geometry: Geometry, tiles: int) -> Callable[..., None]:
    """Loads are only a slab ahead, too little for memory, so each lane asks for one line sooner."""
    code_bytes, header_bytes = geometry.code_bytes, geometry.header_bytes

    @device
    def prefetch(weights: Slabs, chunk: int, first: int, lane: int) -> None:
        slab, at = i32(2 * chunk + (lane >> 4)), i32(128 * (lane & 15))
        codes = weights.codes + i64(u32(slab * weights.tiles + first)) * code_bytes
        headers = weights.headers + i64(u32(chunk * weights.tiles + first)) * header_bytes
        op.prefetch_if(codes + at, (slab < weights.slabs) & (at < tiles * code_bytes))
        op.prefetch_if(headers + at, (slab < weights.slabs) & (at < tiles * header_bytes))

    return prefetch


def multiply_blocked(capability: int, scheme: Scheme, variant: Variant, shape: Blocked) -> Kernel:
    halves, (tokens, tiles, warps, resident) = op.halves_of(variant.dtype), shape
    rows, octets, stage_bytes = addressing(variant.mode, tokens), tokens // OCTET, tokens * X_PITCH
    multiply, weights = part_multiplier(capability, scheme, variant.field, halves, tiles, octets)
    prepare, write = sums_writer(variant, rows, halves, weights.unit, weights.is_normalised)
    # ptxas would delay `.nc` loads until just before their use, to save registers.
    fetcher = functools.partial(
        weight_fetcher, Geometry.of(scheme), tiles, "global.L1::no_allocate"
    )
    (fetch_first, no_entry), (fetch_second, _) = fetcher((0,)), fetcher((1,))
    fetch_x, wait_for_x = _x_fetcher(shape), op.copies_waiter(0)
    prefetch = _weight_prefetcher(Geometry.of(scheme), tiles)
    no_queue, no_totals = (no_entry,) * (2 * tiles), (NO_SUMS,) * (tiles * octets)
    no_lines, no_normalisers = (u32(0),) * (octets // 2), (NO_SUMS[:2],) * tiles
    _, segments, segment_at, source_of, _, _ = rows

    @device
    def summed(job: Product, segment: Segment, first_tile: int, totals: Any) -> None:
        lane, chunks = cuda.threadIdx.x & 31, i32((segment.high + CHUNK - 1) // CHUNK)
        shared = op.shared_offset(cuda.shared.array(0, np.uint8, alignment=16).ctypes.data)
        queue = registers(no_queue)
        lines = registers(no_lines)
        normalisers = registers(no_normalisers)
        for tile in unroll(tiles):
            normalisers[tile] = normalisers_of(job, (first_tile + tile) * TILE + 2 * (lane >> 2))
        token_in_line, into_step = matrix_row(lane)
        fetch_first(queue, 1, job.weights, 0, first_tile, lane)
        sources, token = shared + 2 * stage_bytes, i64(cuda.threadIdx.x)
        if token < tokens:  # a short segment repeats all its rows: copies of one would queue at L2
            row = source_of(job, segment, i64(u32(token) % u32(segment.rows)))
            op.store_shared_long(sources + 8 * token, job.x + 2 * row * job.x_pitch)
        cuda.syncthreads()
        fetch_x(shared, sources, job.k, 0)
        for chunk in range(chunks):
            for tile in unroll(tiles):
                queue[tile] = queue[tiles + tile]
            fetch_second(queue, 0, job.weights, i32(chunk), first_tile, lane)
            wait_for_x()
            cuda.syncthreads()
            line = _fresh(shared + (chunk & 1) * stage_bytes + token_in_line * X_PITCH + into_step)
            for at in unroll(octets // 2):
                lines[at] = line + at * 2 * OCTET * X_PITCH
            for part in unroll(PARTS):
                if part == 1:  # the tensor cores have work to hide it
                    fetch_x(shared + (chunk + 1 & 1) * stage_bytes, sources, job.k, chunk + 1)
                if part == PARTS - 1:
                    prefetch(job.weights, i32(chunk + 2), first_tile, lane)
                if part == PARTS // 2:
                    fetch_first(queue, 1, job.weights, i32(chunk + 1), first_tile, lane)
                    cuda.syncwarp()
                multiply(totals, queue, normalisers, lines, part, part * 2 * CHUNK // PARTS)
        wait_for_x()

    def kernel(job: Product) -> None:
        lane, warp = cuda.threadIdx.x & 31, i32(op.lane_zero_has(cuda.threadIdx.x >> 5))
        count, across = segments(job), u32(job.blocks_across)
        if cuda.blockIdx.x >= count * across:
            return
        number, block = banded(u32(cuda.blockIdx.x), count, across)
        segment, totals = segment_at(job, number), registers(no_totals)
        first_tile = segment.first // TILE + (i64(block) * warps + warp) * tiles
        summed(job, segment, first_tile, totals)
        for tile in unroll(tiles):
            place = prepare(
                job, segment, 2 * (lane & 3), (first_tile + tile) * TILE + 2 * (lane >> 2)
            )
            for octet in unroll(octets):
                write(job, segment, place, octet, totals[tile * octets + octet])

    # No dependent launch: blocks that start early crowd onto whichever processors are idle.
    return Kernel(kernel, rows.example, WARP * warps, shape.shared_bytes, resident)
