"""The `mma.sync` kernel, for up to 16 rows of `x` at a time, from sm_80.

Each weight is used once, so the aim is to keep memory busy. Weights are the 16-row A operand,
and go from memory straight to registers; `x` goes through a ring that is private to each warp.
A block owns a few tiles, its warps take turns along K, and scales multiply the float32 sums.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda

from ..casts import i32, i64, u32
from ..layout.scheme import Scheme
from ..unroll import unroll
from .addressing import Product, addressing
from .epilogue import NO_SUMS, OCTET, Floats, sums_writer, warps_finisher
from .fragments import Decode, fragment_decoder
from .instructions import (
    Halves,
    commit_copies,
    copies_waiter,
    copy_async_if,
    halves_of,
    lane_zero_has,
    load_matrices,
    shared_offset,
)
from .kernel import Kernel
from .portable import device, fma, follower, ops_for, registers
from .readers import header_terms
from .slabs import CHUNK, SLAB, STEP, TILE, WARP, Geometry
from .streaming import weight_fetcher
from .tiles import X_PITCH, FewRows, Variant

STEPS = CHUNK // STEP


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


def _chunk_multiplier(
    capability: int, scheme: Scheme, decode: Decode, gain: float, halves: Halves, shape: FewRows
) -> Callable[..., None]:
    """Make `multiply(totals, queue, slot, stage)`, which adds one chunk to a warp's totals."""
    scale_of, _, _, shift_of = header_terms(scheme, ops_for(capability))
    tiles, octets, mma = shape.tiles, shape.tokens // OCTET, halves.mma
    span, is_affine, per_gain = scheme.span(CHUNK), scheme.is_affine, np.float32(1 / gain)
    ones, no_octets = (u32(halves.pair(1)),) * 4, (NO_SUMS,) * octets
    no_x = ((u32(0),) * 2,) * (octets * STEPS)

    @device
    def scaled(sums: Floats, first: np.float32, second: np.float32, totals: Floats) -> Floats:
        upper = fma(sums[0], first, totals[0]), fma(sums[1], first, totals[1])
        return (*upper, fma(sums[2], second, totals[2]), fma(sums[3], second, totals[3]))

    @device
    def multiply(totals: Any, queue: Any, slot: int, stage: int) -> None:
        x = registers(no_x)
        for at in unroll(octets * STEPS // 2):
            octet, pair = divmod(at, STEPS // 2)
            a, b, c, d = load_matrices(stage + octet * OCTET * X_PITCH + 4 * STEP * pair)
            x[2 * at], x[2 * at + 1] = (a, b), (c, d)
        for at in unroll(CHUNK // span * tiles):
            part, tile = divmod(at, tiles)
            first, second, words = queue[slot * tiles + tile]
            sums, x_sums, header = registers(no_octets), registers(no_octets), registers(words)
            for within in unroll(span // STEP):
                step = part * span // STEP + within
                strand = registers(first if step < SLAB // STEP else second)
                fragment = decode(strand, step % (SLAB // STEP))
                for octet in unroll(octets):
                    sums[octet] = mma(fragment, x[octet * STEPS + step], sums[octet])
                    if is_affine:  # the same for every tile, so the compiler does it once
                        x_sums[octet] = mma(ones, x[octet * STEPS + step], x_sums[octet])
            upper, lower = (header, part * span, 0), (header, part * span, 1)
            scales = scale_of(upper), scale_of(lower)
            for octet in unroll(octets):
                total = scaled(sums[octet], *scales, totals[tile * octets + octet])
                if is_affine:
                    shifts = shift_of(upper, scales[0]), shift_of(lower, scales[1])
                    total = scaled(x_sums[octet], shifts[0] * per_gain, shifts[1] * per_gain, total)
                totals[tile * octets + octet] = total

    return multiply


def multiply_few_rows(capability: int, scheme: Scheme, variant: Variant, shape: FewRows) -> Kernel:
    halves, (tokens, tiles, warps, depth, resident) = halves_of(variant.dtype), shape
    decode, gain = fragment_decoder(capability, scheme, variant.field, halves)
    multiply = _chunk_multiplier(capability, scheme, decode, gain, halves, shape)
    rows, octets, stage_bytes = addressing(variant.mode, tokens), tokens // OCTET, tokens * X_PITCH
    example, segments, segment_at, source_of, _, _ = rows
    writer = sums_writer(variant, rows, halves, gain * scheme.unit, is_normalised=False)
    fetch_weights, no_entry = weight_fetcher(Geometry.of(scheme), tiles)
    fetch_x, wait_for_x, drain_x = _x_fetcher(tokens), copies_waiter(depth - 1), copies_waiter(0)
    no_queue, no_totals = (no_entry,) * (depth * tiles), (NO_SUMS,) * (tiles * octets)
    finish, follow = warps_finisher(writer, tiles, octets), follower(capability)
    is_listed, no_sources = variant.mode != "dense", (0,) * (tokens // 2)

    def kernel(job: Product) -> None:
        weights, lane = job.weights, cuda.threadIdx.x & 31
        warp = i32(lane_zero_has(cuda.threadIdx.x >> 5))
        number, block = divmod(u32(cuda.blockIdx.x), u32(job.blocks_across))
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
                multiply(totals, queue, slot, stage + (lane & 7) * X_PITCH + (lane >> 3) * 16)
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
