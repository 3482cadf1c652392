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
from ..layout.fields import Field
from ..layout.scheme import Scheme
from ..unroll import unroll
from .epilogue import NO_SUMS, Floats, added, bias_of, factors_of, place_of, sums_writer
from .fragments import Decode, fragment_decoder
from .instructions import (
    STREAMED,
    Halves,
    commit_copies,
    copies_waiter,
    copy_async_if,
    halves_of,
    lane_zero_has,
    let_next_kernel_start,
    load_matrices,
    load_shared_four,
    shared_offset,
    store_shared_four,
    wait_for_previous_kernel,
    words_loader,
)
from .kernel import Kernel
from .portable import device, fma, ops_for, registers
from .readers import header_terms
from .slabs import CHUNK, PAIRS, SLAB, STEP, TILE, WARP, Geometry, Slabs
from .tiles import NO_PRODUCT, X_PITCH, FewRows, Product

STEPS = CHUNK // STEP
OCTET = 8  # the tokens of one MMA


def _weight_fetcher(geometry: Geometry, tiles: int) -> tuple[Callable[..., None], tuple]:
    """Make `fetch(queue, slot, weights, chunk, tile, lane)`, and a blank entry for the queue.

    An entry is a tile's two strands and its header.
    """
    load_strand = words_loader(STREAMED, geometry.bits, WARP)
    load_header = words_loader(STREAMED, geometry.header_words, PAIRS)
    code_bytes, header_bytes = geometry.code_bytes, geometry.header_bytes

    @device
    def fetch(queue: Any, slot: int, weights: Slabs, chunk: int, first: int, lane: int) -> None:
        left, passed = i32(weights.slabs - 2 * chunk), u32(chunk * weights.tiles)
        codes = weights.codes + i64(u32(2 * passed + first)) * code_bytes
        headers = weights.headers + i64(u32(passed + first)) * header_bytes
        # A last chunk of one slab reads it twice, against zeros from `x`.
        second = codes + i64(u32(weights.tiles if left > 1 else 0)) * code_bytes
        for tile in unroll(tiles):
            queue[slot * tiles + tile] = (
                load_strand(codes + tile * code_bytes, lane, left > 0),
                load_strand(second + tile * code_bytes, lane, left > 0),
                load_header(headers + tile * header_bytes, lane >> 2, left > 0),
            )

    strand, header = ((u32(0),) * max(n, 1) for n in (geometry.bits, geometry.header_words))
    return fetch, (strand, strand, header)


def _x_fetcher(tokens: int) -> Callable[..., None]:
    @device
    def fetch(stage: int, job: Product, first: int, chunk: int, lane: int) -> None:
        token, column = lane >> 4, (lane & 15) * 8
        room = i32(min(job.m - first, tokens) - token)
        source = job.x + 2 * ((first + token) * job.x_pitch + column) + 2 * CHUNK * i64(chunk)
        exists = i32(job.weights.columns - column - chunk * CHUNK) > 0
        for pair in unroll(tokens // 2):
            target = stage + (token + 2 * pair) * X_PITCH + 2 * column
            copy_async_if(target, source + 4 * pair * job.x_pitch, exists, room > 2 * pair)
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


def multiply_few_rows(
    capability: int, scheme: Scheme, field: Field, dtype: str, shape: FewRows
) -> Kernel:
    halves, (tokens, tiles, warps, depth, resident) = halves_of(dtype), shape
    decode, gain = fragment_decoder(capability, scheme, field, halves)
    multiply = _chunk_multiplier(capability, scheme, decode, gain, halves, shape)
    fetch_weights, no_entry = _weight_fetcher(Geometry.of(scheme), tiles)
    fetch_x, wait_for_x, write = _x_fetcher(tokens), copies_waiter(depth - 1), sums_writer(halves)
    octets, stage_bytes, warp_bytes = tokens // OCTET, tokens * X_PITCH, shape.shared_bytes // warps
    no_queue, no_totals = (no_entry,) * (depth * tiles), (NO_SUMS,) * (tiles * octets)
    drain_x = copies_waiter(0)
    unit, overlaps = np.float32(gain * scheme.unit), capability >= 90

    def kernel(job: Product) -> None:
        weights, lane = job.weights, cuda.threadIdx.x & 31
        warp = i32(lane_zero_has(cuda.threadIdx.x >> 5))
        across = u32((weights.tiles + tiles - 1) // tiles)
        token_block, tile_block = divmod(u32(cuda.blockIdx.x), across)
        first_token, first_tile = i64(token_block) * tokens, i64(tile_block) * tiles
        shared = shared_offset(cuda.shared.array(0, np.uint8, alignment=16).ctypes.data)
        ring, chunks = shared + warp * warp_bytes, i32(weights.slabs + 1 >> 1)

        queue, totals = registers(no_queue), registers(no_totals)
        for slot in unroll(depth):
            fetch_weights(queue, slot, weights, warp + slot * warps, first_tile, lane)
        if overlaps:  # the kernel before may still be writing `x`, but never the weights
            let_next_kernel_start()
            wait_for_previous_kernel()
        for slot in unroll(depth):
            fetch_x(ring + slot * stage_bytes, job, first_token, warp + slot * warps, lane)

        chunk = warp
        while chunk < chunks:
            for slot in unroll(depth):
                stage = ring + slot * stage_bytes
                wait_for_x()
                multiply(totals, queue, slot, stage + (lane & 7) * X_PITCH + (lane >> 3) * 16)
                later = i32(chunk + depth * warps)
                fetch_weights(queue, slot, weights, later, first_tile, lane)
                cuda.syncwarp()
                fetch_x(stage, job, first_token, later, lane)
                chunk = i32(chunk + warps)
                if chunk >= chunks:
                    break

        # The warps' totals meet in shared memory, and are added in a fixed order.
        drain_x()
        for part in unroll(tiles * octets):
            store_shared_four(ring + 16 * (part * WARP + lane), totals[part])
        cuda.syncthreads()
        for part in range(warp, tiles * octets, warps):
            row = (first_tile + part // octets) * TILE + 2 * (lane >> 2)
            factors, sums = factors_of(job, row), NO_SUMS
            for other in unroll(warps):
                theirs = shared + other * warp_bytes + 16 * (part * WARP + lane)
                sums = added(sums, load_shared_four(theirs))
            target, room = place_of(job, first_token + part % octets * OCTET + 2 * (lane & 3), row)
            sums = sums[0] * unit, sums[1] * unit, sums[2] * unit, sums[3] * unit
            biases = bias_of(job, row), bias_of(job, row + 1)
            write(target, 2 * job.out_pitch, room, sums, (factors[0], factors[2]), biases)

    return Kernel(kernel, NO_PRODUCT, WARP * warps, shape.shared_bytes, resident, overlaps)
