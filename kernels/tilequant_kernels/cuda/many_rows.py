"""The `wgmma` kernel, for many rows of `x` on Hopper.

One thread keeps the copy engine filling a ring of stages, each a chunk of `x`, codes and
headers. Teams of four warps decode weights into registers, where they are wgmma's A operand.
Blocks stay resident and take jobs in turn. When jobs are too few to fill the card, the blocks of
a cluster split one job along K, and add their sums through each other's shared memory.

Nothing here may divide floats or 64-bit integers, as `range` with a variable step does. Those are
calls, and a call anywhere makes ptxas run the wgmmas one at a time.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from ..casts import i32, u32
from ..layout.scheme import Scheme
from ..unroll import unroll
from . import instructions as op
from .addressing import Product, Segment, addressing
from .epilogue import NO_SUMS, OCTET, Floats, Writer, added, normalisers_of, sums_writer
from .fragments import Fragment
from .instructions import Halves
from .kernel import Kernel
from .portable import device, ops_for, registers
from .ring import Ring, job_finder, producer, ring_walker
from .scaling import weights_across, weights_along
from .slabs import CHUNK, PAIRS, SLAB, STEP, TILE, WARP, Geometry
from .tiles import ManyRows, Stage, Variant

TEAM = 4 * WARP
SWIZZLED = 1 << 62 | 64 << 32  # describes rows of 128 swizzled bytes, less the address


class _Feeder(NamedTuple):
    """How a warp turns a stage into wgmma's A operands.

    normalisers(job, output)                    once for each job
    load(stage, warp, lane)                     once for each stage
    fragment(loaded, step, normalisers)
    """

    normalisers: Callable[..., Any]
    load: Callable[..., Any]
    fragment: Callable[..., Fragment]


def _feeder_along(geometry: Geometry, stage: Stage, fragment_of: Callable) -> _Feeder:
    """Each warp takes one tile, and reads its own strands."""
    load_strand = op.words_loader("shared", geometry.bits, WARP)
    load_header = op.words_loader("shared", geometry.header_words, PAIRS)
    code_bytes, header_bytes = geometry.code_bytes, geometry.header_bytes
    _, codes_at, slab_bytes, headers_at, *_ = stage

    @device
    def load(stage: int, warp: int, lane: int) -> tuple:
        codes = stage + codes_at + warp * code_bytes
        first = load_strand(codes, lane, True)
        header = load_header(stage + headers_at + warp * header_bytes, lane >> 2, True)
        return first, load_strand(codes + slab_bytes, lane, True), header

    @device
    def fragment(loaded: tuple, step: int, normalisers: Floats) -> Fragment:
        first, second, header = loaded
        strand = registers(first if step < SLAB // STEP else second)
        return fragment_of(strand, registers(header), step, normalisers)

    return _Feeder(normalisers_of, load, fragment)


def _feeder_across(geometry: Geometry, stage: Stage, fragment_of: Callable) -> _Feeder:
    """Each warp takes 16 columns, and each step is one tile."""
    code_bytes = geometry.code_bytes
    header_bytes = geometry.header_bytes
    from_bits = ops_for(0).from_bits
    _, codes_at, slab_bytes, headers_at, factors_at, *_ = stage

    @device
    def fragment(loaded: tuple, step: int, normaliser: np.float32) -> Fragment:
        stage, warp, lane = loaded
        codes = stage + codes_at + (warp >> 2) * slab_bytes + step * code_bytes
        tile = codes, stage + headers_at + step * header_bytes, stage + factors_at + step * 8 * TILE
        return fragment_of(tile, STEP * (warp & 7), lane, normaliser)

    normaliser = device(lambda job, output: from_bits(job.normaliser))
    return _Feeder(normaliser, device(lambda stage, warp, lane: (stage, warp, lane)), fragment)


def _consumer(stage: Stage, feeder: _Feeder, halves: Halves, shape: ManyRows) -> Callable[..., Any]:
    """Make `ring, sums = consume(ring, chunks, normalisers, warp, lane)`."""
    stage_of, full, empty, advanced = ring_walker(shape.stages, stage.nbytes)
    (_, load, fragment_of), x_bytes, lag = feeder, stage.x_bytes, shape.lag
    multiply = op.wgmma(halves, shape.tokens)
    keep_going = op.wgmma_waiter(lag)
    drain = op.wgmma_waiter(0)
    pin_fragment, pin_sums = op.pinner("rrrr"), op.pinner("f" * (shape.tokens // 2))
    no_sums = NO_SUMS * (shape.tokens // OCTET)

    @device
    def consume(
        ring: Ring, chunks: int, normalisers: Any, warp: int, lane: int
    ) -> tuple[Ring, Floats]:
        sums, previous = no_sums, empty(ring)
        for chunk in range(i32(chunks)):
            stage = stage_of(ring)
            op.barrier_wait(full(ring), ring.phase)
            loaded = load(stage, warp, lane)
            # Each step is a group of its own: longer groups ran up to 2.2 times slower.
            for step in unroll(CHUNK // STEP):
                fragment = pin_fragment(fragment_of(loaded, step, normalisers))
                x = SWIZZLED | u32((stage >> 4) + (step // 4 * x_bytes + step % 4 * 2 * STEP >> 4))
                op.wgmma_fence()
                sums = multiply(sums, fragment, x)
                keep_going()
                if step == lag - 1:  # nothing reads the previous stage any more
                    op.barrier_arrive_if(previous, chunk > 0)
            previous, ring = empty(ring), advanced(ring)
        drain()
        op.barrier_arrive_if(previous, chunks > 0)
        return ring, pin_sums(sums)

    return consume


def _finisher(writer: Writer, shape: ManyRows) -> Callable[..., None]:
    """Make `finish(job, segment, sums, token, output, shared)` for one lane."""
    (prepare, write), octets, threads = writer, shape.tokens // OCTET, TEAM * shape.teams

    @device
    def four(sums: Any, octet: int) -> Floats:
        return sums[4 * octet], sums[4 * octet + 1], sums[4 * octet + 2], sums[4 * octet + 3]

    @device
    def finish(
        job: Product, segment: Segment, sums: Any, token: int, output: int, shared: int
    ) -> None:
        place, splits = prepare(job, segment, token, output), i32(job.splits)
        if splits == 1:
            for octet in unroll(octets):
                write(job, segment, place, octet, four(sums, octet))
            return
        op.sync_threads_of(threads)  # the ring is free now, since this was the block's only job
        for octet in unroll(octets):
            op.store_shared_four(shared + 16 * threads * octet, four(sums, octet))
        op.sync_cluster()
        mine = i32(u32(cuda.blockIdx.x) % u32(splits))
        while mine < octets:
            total: Floats = NO_SUMS
            for rank in range(splits):
                total = added(total, op.load_neighbour_four(shared + 16 * threads * mine, rank))
            write(job, segment, place, mine, total)
            mine = i32(mine + splits)
        op.sync_cluster()  # a block's memory must outlive its neighbours' reads

    return finish


def multiply_many_rows(
    capability: int, scheme: Scheme, variant: Variant, shape: ManyRows
) -> Kernel:
    geometry, halves, across = Geometry.of(scheme), op.halves_of(variant.dtype), variant.across
    stage, rows = Stage.of(geometry, shape), addressing(variant.mode, shape.tokens)
    weights = (weights_across if across else weights_along)(
        capability, scheme, variant.field, halves
    )
    feeder = (_feeder_across if across else _feeder_along)(geometry, stage, weights.fragment)
    produce = producer(geometry, rows, shape, across)
    consume = _consumer(stage, feeder, halves, shape)
    finish = _finisher(
        sums_writer(variant, rows, halves, weights.unit, weights.is_normalised), shape
    )
    (count, locate), normalisers_for = job_finder(rows, shape), feeder.normalisers
    stages, consumers, is_listed = shape.stages, TEAM * shape.teams, variant.mode == "listed"
    _, full, empty, _ = ring_walker(stages, stage.nbytes)

    def kernel(job: Product) -> None:
        thread = cuda.threadIdx.x
        lane, warp = thread & 31, i32(op.lane_zero_has(thread >> 5))
        shared = op.shared_offset(cuda.shared.array(0, np.uint8, alignment=16).ctypes.data)
        ring = Ring(u32(shared + 1023 & -1024), u32(0), u32(0))  # swizzling repeats every 1024
        if thread < stages:
            op.barrier_init(full(Ring(ring.base, u32(thread), u32(0))), 1)
            op.barrier_init(empty(Ring(ring.base, u32(thread), u32(0))), consumers)
        cuda.syncthreads()
        op.let_next_kernel_start()
        if is_listed or warp < consumers // WARP:
            op.wait_for_previous_kernel()

        if warp >= consumers // WARP:
            if thread == consumers:
                produce(job, ring)
            return
        # What lane zero has is known to be uniform, which loops around a wgmma must be.
        number, jobs = u32(cuda.blockIdx.x), op.lane_zero_has(count(job))
        while number < jobs:
            segment, first_output, first, limit = locate(job, number)
            number = u32(number + cuda.gridDim.x)
            output = first_output + warp * TILE + 2 * (lane >> 2)
            chunks = op.lane_zero_has(limit - first)
            ring, sums = consume(ring, chunks, normalisers_for(job, output), warp, lane)
            finish(job, segment, registers(sums), 2 * (lane & 3), output, ring.base + 16 * thread)

    return Kernel(
        kernel, rows.example, shape.threads, shape.shared_bytes(geometry), shape.resident, True
    )
