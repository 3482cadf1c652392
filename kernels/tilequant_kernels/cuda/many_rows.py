"""The `wgmma` kernel, for many rows of `x` on Hopper.

One thread keeps the copy engine filling a ring of stages, each a chunk of `x`, codes and
headers. Teams of four warps decode weights into registers, where they are wgmma's A operand.
Blocks stay resident and take jobs in turn. When jobs are too few to fill the card, the blocks of
a cluster split one job along K, and add their sums through each other's shared memory.

Nothing here may divide floats or 64-bit integers, as `range` with a variable step does. Those are
calls, and a call anywhere makes ptxas run the wgmmas one at a time.
"""

from collections.abc import Callable
from math import floor, log2
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from ..casts import i32, i64, u32
from ..layout.fields import Field
from ..layout.scheme import Scheme
from ..unroll import unroll
from . import instructions as op
from .epilogue import NO_SUMS, Floats, added, bias_of, factors_of, place_of, sums_writer
from .fragments import NEGATIVE_ZEROS, Fragment, fragment_decoder
from .instructions import Halves
from .kernel import Kernel
from .portable import device, ops_for, registers
from .ptx import ptx
from .readers import Words, header_terms
from .slabs import CHUNK, PAIRS, SLAB, STEP, TILE, WARP, Geometry
from .tiles import NO_PRODUCT, ManyRows, Product, Stage

TEAM = 4 * WARP
BAND = 8  # token blocks that run together, so that they share weights in L2
SWIZZLED = 1 << 62 | 64 << 32  # describes rows of 128 swizzled bytes, less the address
ONE = np.float32(1)
inverse = ptx("rcp.approx.ftz.f32 $0, $1;", "f", "f", pure=True)  # exact for a power of two


class Ring(NamedTuple):
    """A place in the ring. Barriers flip `phase` each time round."""

    base: int
    slot: int
    phase: int


def _ring_walker(stages: int, stage_bytes: int) -> tuple[Callable[..., Any], ...]:
    """Make `stage(ring)`, its barriers `full(ring)` and `empty(ring)`, and `advanced(ring)`."""
    barriers = stages * stage_bytes

    @device
    def advanced(ring: Ring) -> Ring:
        is_last = ring.slot == stages - 1
        return Ring(ring.base, u32(0 if is_last else ring.slot + 1), u32(ring.phase ^ is_last))

    return (
        device(lambda ring: u32(ring.base + ring.slot * stage_bytes)),
        device(lambda ring: u32(ring.base + barriers + 16 * ring.slot)),
        device(lambda ring: u32(ring.base + barriers + 16 * ring.slot + 8)),
        advanced,
    )


def _job_finder(shape: ManyRows) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Make `count(job)` and `locate(job, number)`: first token, first tile, range of chunks."""
    tokens, tiles = shape.tokens, shape.rows // TILE

    @device
    def extents(job: Product) -> tuple[int, int]:
        return u32((job.m + tokens - 1) // tokens), u32((job.weights.tiles + tiles - 1) // tiles)

    @device
    def count(job: Product) -> int:
        down, across = extents(job)
        return u32(down * across * job.splits)

    @device
    def locate(job: Product, number: int) -> tuple[int, int, int, int]:
        (down, across), chunks, splits = extents(job), (job.weights.slabs + 1) >> 1, u32(job.splits)
        block, part = divmod(u32(number), splits)
        band, inside = divmod(u32(block), u32(BAND * across))
        column, row = divmod(u32(inside), u32(min(BAND, down - band * BAND)))
        first, limit = u32(part * chunks) // splits, u32((part + 1) * chunks) // splits
        return u32((band * BAND + row) * tokens), u32(column * tiles), u32(first), u32(limit)

    return count, locate


def _producer(geometry: Geometry, shape: ManyRows) -> Callable[..., None]:
    x_bytes, codes_at, slab_bytes, headers_at, used, stage_bytes = Stage.of(geometry, shape)
    stage_of, full, empty, advanced = _ring_walker(shape.stages, stage_bytes)
    (count, locate), code_bytes = _job_finder(shape), geometry.code_bytes
    header_bytes = geometry.header_bytes

    @device
    def produce(job: Product, ring: Ring) -> None:
        weights, number = job.weights, u32(cuda.blockIdx.x)
        while number < count(job):
            token, tile, first, limit = locate(job, number)
            number = u32(number + cuda.gridDim.x)
            for chunk in range(i64(first), i64(limit)):
                stage, barrier = stage_of(ring), full(ring)
                op.barrier_wait(empty(ring), ring.phase ^ 1)
                op.barrier_expect(barrier, used)
                for half in unroll(2):
                    # A last chunk of one slab reads it twice, against zeros from `x`.
                    slab = min(2 * chunk + half, weights.slabs - 1)
                    codes = weights.codes + (slab * weights.tiles + tile) * code_bytes
                    op.copy_bulk(stage + codes_at + half * slab_bytes, codes, slab_bytes, barrier)
                if header_bytes:
                    headers = weights.headers + (chunk * weights.tiles + tile) * header_bytes
                    op.copy_bulk(stage + headers_at, headers, used - headers_at, barrier)
                op.wait_for_previous_kernel()  # it may be writing `x`, but never the weights
                for half in unroll(2):
                    column = chunk * CHUNK + half * SLAB
                    op.copy_box(stage + half * x_bytes, op.tensor_map(), column, token, barrier)
                ring = advanced(ring)

    return produce


def _weight_decoder(
    capability: int, scheme: Scheme, field: Field, halves: Halves
) -> tuple[Callable[..., Fragment], float]:
    """Make `weights(strand, header, step, normalisers)`, and say how much too small they are.

    Scales multiply the weights as halves. The row's normaliser keeps them from overflowing, and
    `headroom` lifts them as far from the subnormals as is then safe.
    """
    (decode, gain), fma, pack = fragment_decoder(capability, scheme, field, halves), *halves[2:4]
    if not scheme.inner:
        return device(lambda strand, header, step, normalisers: decode(strand, step % 4)), gain
    scale_of, _, _, shift_of = header_terms(scheme, ops_for(capability))
    headroom = 2.0 ** min(14, floor(log2(2**15 * scheme.peak_level / gain)))
    for_scales, for_shifts = np.float32(headroom * gain), np.float32(headroom)
    span, is_affine = scheme.span(CHUNK), scheme.is_affine

    @device
    def terms(header: Words, step: int, row: int, normaliser: np.float32) -> tuple[int, int]:
        cursor = header, step * STEP // span * span, row
        scale = scale_of(cursor)
        factor = scale * (normaliser * for_scales)
        shift = shift_of(cursor, scale) * (normaliser * for_shifts)
        return pack(factor, factor), pack(shift, shift) if is_affine else u32(NEGATIVE_ZEROS)

    @device
    def weights(strand: Words, header: Words, step: int, normalisers: Floats) -> Fragment:
        a, b, c, d = decode(strand, step % 4)
        upper, lower = (
            terms(header, step, 0, normalisers[0]),
            terms(header, step, 1, normalisers[1]),
        )
        return fma(a, upper), fma(b, lower), fma(c, upper), fma(d, lower)

    return weights, 1 / headroom


def _consumer(
    geometry: Geometry, weights_of: Callable, halves: Halves, shape: ManyRows
) -> Callable[..., Ring]:
    """Make `consume(sums, ring, chunks, normalisers, warp, lane)`, which returns the ring."""
    x_bytes, codes_at, slab_bytes, headers_at, _, stage_bytes = Stage.of(geometry, shape)
    stage_of, full, empty, advanced = _ring_walker(shape.stages, stage_bytes)
    tiles, lag, multiply = shape.tiles, shape.lag, op.wgmma(halves, shape.tokens)
    keep_going, drain = op.wgmma_waiter(lag), op.wgmma_waiter(0)
    pin_fragment, pin_sums = op.pinner("rrrr"), op.pinner("f" * (shape.tokens // 2))
    load_strand = op.words_loader("shared", geometry.bits, WARP)
    load_header = op.words_loader("shared", geometry.header_words, PAIRS)
    code_bytes, header_bytes = geometry.code_bytes, geometry.header_bytes
    no_strands = ((u32(0),) * geometry.bits,) * (2 * tiles)
    no_headers = ((u32(0),) * max(geometry.header_words, 1),) * tiles
    no_fragments = ((u32(0),) * 4,) * tiles

    @device
    def consume(sums: Any, ring: Ring, chunks: int, normalisers: Any, warp: int, lane: int) -> Ring:
        strands, headers, fragments = (
            registers(no_strands),
            registers(no_headers),
            registers(no_fragments),
        )
        previous = empty(ring)
        for chunk in range(i32(chunks)):
            stage = stage_of(ring)
            op.barrier_wait(full(ring), ring.phase)
            for tile in unroll(tiles):
                mine = warp * tiles + tile
                codes = stage + codes_at + mine * code_bytes
                strands[2 * tile] = load_strand(codes, lane, True)
                headers[tile] = load_header(
                    stage + headers_at + mine * header_bytes, lane >> 2, True
                )
                strands[2 * tile + 1] = load_strand(codes + slab_bytes, lane, True)
            # Each step is a group of its own: longer groups ran up to 2.2 times slower.
            for step in unroll(CHUNK // STEP):
                for tile in unroll(tiles):
                    strand, header = (
                        registers(strands[2 * tile + step // 4]),
                        registers(headers[tile]),
                    )
                    fragments[tile] = pin_fragment(
                        weights_of(strand, header, step, normalisers[tile])
                    )
                x = SWIZZLED | u32((stage >> 4) + (step // 4 * x_bytes + step % 4 * 2 * STEP >> 4))
                op.wgmma_fence()
                for tile in unroll(tiles):
                    sums[tile] = multiply(sums[tile], fragments[tile], x)
                keep_going()
                if step == lag - 1:  # nothing reads the previous stage any more
                    op.barrier_arrive_if(previous, chunk > 0)
            previous, ring = empty(ring), advanced(ring)
        drain()
        for tile in unroll(tiles):
            sums[tile] = pin_sums(sums[tile])
        op.barrier_arrive_if(previous, True)
        return ring

    return consume


def _finisher(scheme: Scheme, gain: float, halves: Halves, shape: ManyRows) -> Callable[..., None]:
    """Make `finish(job, sums, token, row, shared)` for the tiles of one lane."""
    write, octets, tiles = sums_writer(halves), shape.tokens // 8, shape.tiles
    unit, is_normalised, threads = (
        np.float32(gain * scheme.unit),
        bool(scheme.inner),
        TEAM * shape.teams,
    )

    @device
    def row_terms(job: Product, row: int) -> tuple[Floats, Floats]:
        upper, upper_normaliser, lower, lower_normaliser = factors_of(job, row)
        if is_normalised:
            upper, lower = upper * inverse(upper_normaliser), lower * inverse(lower_normaliser)
        return (upper * unit, lower * unit), (bias_of(job, row), bias_of(job, row + 1))

    @device
    def four(sums: Any, octet: int) -> Floats:
        return sums[4 * octet], sums[4 * octet + 1], sums[4 * octet + 2], sums[4 * octet + 3]

    @device
    def finish_alone(job: Product, sums: Any, token: int, row: int) -> None:
        pitch = 2 * job.out_pitch
        for tile in unroll(tiles):
            scales, biases = row_terms(job, row + tile * TILE)
            (target, room), mine = place_of(job, token, row + tile * TILE), registers(sums[tile])
            for octet in unroll(octets):
                write(target, pitch, i32(room - 8 * octet), four(mine, octet), scales, biases)
                target += 8 * pitch

    @device
    def finish_together(job: Product, sums: Any, token: int, row: int, shared: int) -> None:
        op.sync_threads_of(threads)  # the ring is free now, since this was the block's only job
        for tile in unroll(tiles):
            mine = registers(sums[tile])
            for octet in unroll(octets):
                op.store_shared_four(
                    shared + 16 * threads * (tile * octets + octet), four(mine, octet)
                )
        op.sync_cluster()
        splits, pitch = i32(job.splits), 2 * job.out_pitch
        for tile in unroll(tiles):
            scales, biases = row_terms(job, row + tile * TILE)
            target, room = place_of(job, token, row + tile * TILE)
            octet = i32(u32(cuda.blockIdx.x) % u32(splits))
            while octet < octets:
                total, theirs = NO_SUMS, shared + 16 * threads * (tile * octets + octet)
                for rank in range(splits):
                    total = added(total, op.load_neighbour_four(theirs, rank))
                write(target + 8 * octet * pitch, pitch, room - 8 * octet, total, scales, biases)
                octet = i32(octet + splits)
        op.sync_cluster()  # a block's memory must outlive its neighbours' reads

    @device
    def finish(job: Product, sums: Any, token: int, row: int, shared: int) -> None:
        if job.splits == 1:
            finish_alone(job, sums, token, row)
        else:
            finish_together(job, sums, token, row, shared)

    return finish


def multiply_many_rows(
    capability: int, scheme: Scheme, field: Field, dtype: str, shape: ManyRows
) -> Kernel:
    geometry, halves = Geometry.of(scheme), op.halves_of(dtype)
    weights_of, gain = _weight_decoder(capability, scheme, field, halves)
    produce, consume = _producer(geometry, shape), _consumer(geometry, weights_of, halves, shape)
    finish, (count, locate) = _finisher(scheme, gain, halves, shape), _job_finder(shape)
    stages, tiles, consumers = shape.stages, shape.tiles, TEAM * shape.teams
    _, full, empty, _ = _ring_walker(stages, Stage.of(geometry, shape).nbytes)
    no_sums, no_normalisers = (NO_SUMS * (shape.tokens // 8),) * tiles, ((ONE, ONE),) * tiles

    def kernel(job: Product) -> None:
        thread = cuda.threadIdx.x
        lane, warp = thread & 31, op.lane_zero_has(thread >> 5)
        shared = op.shared_offset(cuda.shared.array(0, np.uint8, alignment=16).ctypes.data)
        ring = Ring(u32(shared + 1023 & -1024), u32(0), u32(0))  # swizzling repeats every 1024
        if thread < stages:
            op.barrier_init(full(Ring(ring.base, u32(thread), u32(0))), 1)
            op.barrier_init(empty(Ring(ring.base, u32(thread), u32(0))), consumers)
        cuda.syncthreads()
        op.let_next_kernel_start()

        if warp >= consumers // WARP:
            if thread == consumers:
                produce(job, ring)
        else:
            op.wait_for_previous_kernel()
            number = u32(cuda.blockIdx.x)
            while number < count(job):
                token, first_tile, first, limit = locate(job, number)
                number = u32(number + cuda.gridDim.x)
                row = (i64(first_tile) + warp * tiles) * TILE + 2 * (lane >> 2)
                sums, normalisers = registers(no_sums), registers(no_normalisers)
                for tile in unroll(tiles):
                    factors = factors_of(job, row + tile * TILE)
                    normalisers[tile] = factors[1], factors[3]
                ring = consume(sums, ring, limit - first, normalisers, warp, lane)
                finish(job, sums, i64(token) + 2 * (lane & 3), row, ring.base + 16 * thread)

    shared_bytes = shape.shared_bytes(geometry)
    return Kernel(kernel, NO_PRODUCT, shape.threads, shared_bytes, shape.resident, True)
