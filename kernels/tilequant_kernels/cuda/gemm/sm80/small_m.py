"""The `mma.sync` kernel, for up to 16 rows of `x` at a time, from sm_80.

Each weight is used once, so the aim is to keep memory busy. Weights are the 16-row A operand,
and go from memory straight to registers; `x` goes through a ring that is private to each warp.
A block owns a few tiles, and its warps take turns along K.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.cuda.gemm.accumulators import (
    NO_SUMS,
    OCTET,
    normalisers_of,
    sums_writer,
    warps_finisher,
)
from tilequant_kernels.cuda.gemm.addressing import addressing
from tilequant_kernels.cuda.gemm.configs import X_PITCH, FewRows, Variant
from tilequant_kernels.cuda.gemm.params import Product
from tilequant_kernels.cuda.intrinsics.instructions import (
    commit_copies,
    copies_waiter,
    copy_async_if,
    halves_of,
    lane_zero_has,
    prefetch_to_l1_if,
    shared_offset,
)
from tilequant_kernels.cuda.intrinsics.portable import device, follower, registers
from tilequant_kernels.cuda.runtime.kernel import Kernel
from tilequant_kernels.cuda.storage.layout import CHUNK, TILE, WARP, Geometry
from tilequant_kernels.jit.casts import i32, i64, u32
from tilequant_kernels.jit.unroll import unroll

from .small_m_mainloop import chunk_multiplier
from .warp_sort import few_routes
from .weight_loads import weight_fetcher


def _x_fetcher(tokens: int) -> Callable[..., None]:
    """Make `fetch(stage, job, sources, room, chunk, lane)`. A lane copies from every other row."""

    @device
    def fetch(stage: int, job: Product, sources: Any, room: int, chunk: int, lane: int) -> None:
        column = (lane & 15) * 8
        exists = i32(job.k - column - chunk * CHUNK) > 0
        for pair in unroll(tokens // 2):
            target = stage + ((lane >> 4) + 2 * pair) * X_PITCH + 2 * column
            copy_async_if(target, sources[pair] + 2 * CHUNK * i64(chunk), exists, room > 2 * pair)
        commit_copies()

    return fetch


def multiply_few_rows(capability: int, scheme: Scheme, variant: Variant, shape: FewRows) -> Kernel:
    halves, (tokens, tiles, warps, depth, resident, _) = halves_of(variant.dtype), shape
    multiply, unit, is_normalised = chunk_multiplier(
        capability, scheme, variant.field, halves, shape
    )
    rows = few_routes(tokens) if variant.mode == "few routes" else addressing(variant.mode, tokens)
    octets, stage_bytes = tokens // OCTET, tokens * X_PITCH
    example, segments, segment_at, source_of, _, _ = rows
    writer = sums_writer(variant, rows, halves, unit, is_normalised)
    fetch_weights, no_entry = weight_fetcher(Geometry.of(scheme), tiles)
    fetch_x, wait_for_x, drain_x = _x_fetcher(tokens), copies_waiter(depth - 1), copies_waiter(0)
    no_queue, no_totals = (no_entry,) * (depth * tiles), (NO_SUMS,) * (tiles * octets)
    finish, follow = warps_finisher(writer, tiles, octets), follower(capability)
    no_normalisers = (NO_SUMS[:2],) * tiles
    is_listed, no_sources = variant.mode != "dense", (0,) * (tokens // 2)

    def kernel(job: Product) -> None:
        weights, lane = job.weights, cuda.threadIdx.x & 31
        warp = i32(lane_zero_has(cuda.threadIdx.x >> 5))
        number, block = u32(0), u32(cuda.blockIdx.x)
        if block >= job.blocks_across:  # a division would delay the first load
            number, block = divmod(block, u32(job.blocks_across))
        if is_listed:
            follow()
            if number >= segments(job):
                return
        segment = segment_at(job, number)
        if is_listed and not segment.rows:
            return
        first_tile = segment.first // TILE + i64(block) * tiles
        shared = shared_offset(cuda.shared.array(0, np.uint8, alignment=16).ctypes.data)
        ring, chunks = shared + warp * depth * stage_bytes, i32((segment.high + CHUNK - 1) // CHUNK)

        queue, totals, sources = registers(no_queue), registers(no_totals), registers(no_sources)
        for slot in unroll(depth):
            fetch_weights(queue, slot, weights, warp + slot * warps, first_tile, lane)
        normalisers = registers(no_normalisers)
        for tile in unroll(tiles):
            normalisers[tile] = normalisers_of(job, (first_tile + tile) * TILE + 2 * (lane >> 2))
        # The finish reads the rows' factors, and must not wait for memory.
        prefetch_to_l1_if(weights.factors + 8 * TILE * (first_tile + lane), lane < tiles)
        room = i32(segment.rows - (lane >> 4))
        for pair in unroll(tokens // 2):
            token = (lane >> 4) + 2 * pair
            row = source_of(job, segment, min(token, segment.rows - 1) if is_listed else token)
            sources[pair] = job.x + 2 * row * job.x_pitch + 16 * (lane & 15)
        if not is_listed:  # the kernel before may still be writing `x`, but never the weights
            follow()
        for slot in unroll(depth):
            fetch_x(ring + slot * stage_bytes, job, sources, room, warp + slot * warps, lane)

        chunk = warp
        while chunk < chunks:
            for slot in unroll(depth):
                stage = ring + slot * stage_bytes
                wait_for_x()
                multiply(totals, queue, slot, stage, lane, normalisers)
                later = i32(chunk + depth * warps)
                fetch_weights(queue, slot, weights, later, first_tile, lane)
                cuda.syncwarp()
                fetch_x(stage, job, sources, room, later, lane)
                chunk = i32(chunk + warps)
                if chunk >= chunks:
                    break
        drain_x()
        cuda.syncthreads()
        finish(job, segment, totals, first_tile, shared, warp, warps)

    return Kernel(kernel, example, WARP * warps, shape.shared_bytes, resident, capability >= 90)
