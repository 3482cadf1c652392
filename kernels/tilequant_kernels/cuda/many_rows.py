"""The `wgmma` kernel, for many rows of `x` on Hopper.

One thread keeps the copy engine filling a ring of stages, each with `x`, codes and
headers. Teams of four warps decode weights into registers, where they are wgmma's A operand.
Blocks stay resident and take jobs in turn. When jobs are too few to fill the card, the blocks of
a cluster split one job along K, and add their sums through each other's shared memory.

Nothing here may divide floats or 64-bit integers, as `range` with a variable step does. Those are
calls, and a call anywhere makes ptxas run the wgmmas one at a time.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda

from ..casts import i32, u32
from ..layout.scheme import Scheme
from ..unroll import unroll
from . import instructions as op
from .addressing import Product, Segment, addressing
from .consumers import begin_turns, consumer, end_turns
from .epilogue import NO_SUMS, OCTET, Floats, Writer, added, sums_writer, token_scaler
from .kernel import Kernel
from .portable import device, registers
from .ring import Ring, job_finder, producer, ring_walker
from .slabs import TILE, WARP, Geometry
from .tiles import ManyRows, Stage, Variant

TEAM = 4 * WARP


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
    geometry, rows = Geometry.of(scheme), addressing(variant.mode, shape.tokens)
    normalisers_for, consume, unit, is_normalised = consumer(capability, scheme, variant, shape)
    writer = sums_writer(variant, rows, op.halves_of(variant.dtype), unit, is_normalised)
    finish, scale_tokens = _finisher(writer, shape), token_scaler(shape.tokens // OCTET)
    produce = producer(geometry, rows, shape, variant.across)
    (count, locate), is_rounded = job_finder(rows, shape), bool(shape.rounding)
    give_registers, take_registers = op.register_setter("dec", 40), op.register_setter("inc", 232)
    stage, borrows = Stage.of(geometry, shape), shape.borrows_registers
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
            if borrows:
                give_registers()
            if thread == consumers:
                produce(job, ring)
            return
        if borrows:
            take_registers()
        # What lane zero has is known to be uniform, which loops around a wgmma must be.
        number, jobs = u32(cuda.blockIdx.x), op.lane_zero_has(count(job))
        if is_rounded:
            begin_turns(warp)
        while number < jobs:
            segment, first_output, first, limit = locate(job, number)
            number = u32(number + cuda.gridDim.x)
            output = first_output + warp * TILE + 2 * (lane >> 2)
            chunks = op.lane_zero_has(limit - first)
            ring, sums = consume(ring, chunks, normalisers_for(job, output), warp, lane)
            totals = registers(sums)
            if is_rounded:
                scale_tokens(job, segment.position + 2 * (lane & 3), totals)
            finish(job, segment, totals, 2 * (lane & 3), output, ring.base + 16 * thread)
        if is_rounded:
            end_turns(warp)

    return Kernel(
        kernel, rows.example, shape.threads, shape.shared_bytes(geometry), shape.resident, True
    )
