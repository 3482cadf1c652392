"""The `wgmma` kernel, for many rows of `x` on Hopper.

One thread keeps the copy engine filling a ring of stages, each with `x`, codes and
headers. Teams of four warps decode weights into registers, where they are wgmma's A operand.
Blocks stay resident and take jobs in turn. When jobs are too few to fill the card, the blocks of
a cluster split one job along K, and send their sums to each other's shared memory.

Nothing here may divide floats or 64-bit integers, as `range` with a variable step does. Those are
calls, and a call anywhere makes ptxas run the wgmmas one at a time.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.cuda.gemm.accumulators import (
    NO_SUMS,
    OCTET,
    Floats,
    added,
    sums_writer,
    token_scaler,
)
from tilequant_kernels.cuda.gemm.addressing import addressing
from tilequant_kernels.cuda.gemm.configs import MOST_SPLITS, ManyRows, Stage, Variant
from tilequant_kernels.cuda.gemm.params import Product, Segment
from tilequant_kernels.cuda.intrinsics import instructions as op
from tilequant_kernels.cuda.intrinsics.portable import device, registers
from tilequant_kernels.cuda.runtime.kernel import Kernel
from tilequant_kernels.cuda.storage.layout import TILE, WARP, Geometry
from tilequant_kernels.jit.casts import i32, u32
from tilequant_kernels.jit.unroll import unroll

from .consumer import begin_turns, consumer, end_turns
from .producer import Ring, job_finder, producer, ring_walker

TEAM = 4 * WARP


def _finisher(write: Callable[..., None], shape: ManyRows) -> Callable[..., None]:
    """Make `finish(job, segment, place, sums, inbox)` for one lane.

    The blocks that split a job take turns to own its octets, and send the others to their owners.
    `inbox` is the address of the lane's first slot, and of the barrier that counts what arrives.
    """
    octets, slot_bytes = shape.tokens // OCTET, 16 * TEAM * shape.teams

    @device
    def four(sums: Any, octet: int) -> Floats:
        return sums[4 * octet], sums[4 * octet + 1], sums[4 * octet + 2], sums[4 * octet + 3]

    @device
    def exchange(sums: Any, rank: int, splits: int, slots: int, barrier: int) -> None:
        op.sync_cluster()  # every ring is free now, since this was each block's only job
        owner, owned = i32(0), i32(0)
        for octet in unroll(octets):
            slot = slots + (octet - owner + rank) * slot_bytes
            op.send_four(slot, barrier, owner, rank, four(sums, octet))
            owned = i32(owned + (owner == rank))
            owner = i32(0 if owner + 1 == splits else owner + 1)
        if cuda.threadIdx.x == 0:
            op.barrier_expect(barrier, owned * (splits - 1) * slot_bytes)
        op.wait_for_neighbours(barrier)

    @device
    def finish(
        job: Product, segment: Segment, place: Any, sums: Any, inbox: tuple[int, int]
    ) -> None:
        splits = i32(job.splits)
        if splits == 1:
            for octet in unroll(octets):
                write(job, segment, place, octet, four(sums, octet))
            return
        (slot, barrier), mine = inbox, i32(cuda.blockIdx.y)
        exchange(sums, mine, splits, slot, barrier)
        while mine < octets:
            total: Floats = NO_SUMS
            for sender in unroll(MOST_SPLITS):
                if sender < splits:
                    total = added(total, op.load_shared_four(slot + sender * slot_bytes))
            write(job, segment, place, mine, total)
            mine, slot = i32(mine + splits), u32(slot + splits * slot_bytes)

    return finish


def multiply_many_rows(
    capability: int, scheme: Scheme, variant: Variant, shape: ManyRows
) -> Kernel:
    geometry, rows = Geometry.of(scheme), addressing(variant.mode, shape.tokens)
    normalisers_for, consume, unit, is_normalised = consumer(capability, scheme, variant, shape)
    prepare, write = sums_writer(variant, rows, op.halves_of(variant.dtype), unit, is_normalised)
    finish, scale_tokens = _finisher(write, shape), token_scaler(shape.tokens // OCTET)
    produce = producer(geometry, rows, shape, variant.across)
    (count, locate), is_rounded = job_finder(rows, shape), bool(shape.rounding)
    give_registers, take_registers = op.register_setter("dec", 40), op.register_setter("inc", 232)
    stage, borrows = Stage.of(geometry, shape), shape.borrows_registers
    stages, consumers, is_listed = shape.stages, TEAM * shape.teams, variant.mode == "listed"
    (_, full, empty, _), warps = ring_walker(stages, stage.nbytes), shape.threads // WARP

    def kernel(job: Product) -> None:
        thread = cuda.threadIdx.x
        lane, warp = thread & 31, i32(op.lane_zero_has(thread >> 5))
        shared = op.shared_offset(cuda.shared.array(0, np.uint8, alignment=16).ctypes.data)
        ring = Ring(u32(shared + 1023 & -1024), u32(0), u32(0))  # swizzling repeats every 1024
        after_stages = Ring(ring.base, u32(stages), u32(0))
        inbox = ring.base + 16 * thread, full(after_stages)
        slot = lane * warps + warp  # a warp's lanes would set up barriers one after another
        if slot <= stages:
            op.barrier_init(full(Ring(ring.base, u32(slot), u32(0))), 1)
            op.barrier_init(empty(Ring(ring.base, u32(slot), u32(0))), consumers)
            op.publish_barriers()
        if thread == consumers:
            op.prefetch_tensor_map(op.tensor_map())
        cuda.syncthreads()
        op.let_next_kernel_start()
        if is_listed:
            op.wait_for_previous_kernel()

        if warp >= consumers // WARP:
            if borrows:
                give_registers()
            if warp == consumers // WARP and op.is_elected():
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
            splits, normalisers = u32(job.splits), normalisers_for(job, output)
            chunks = op.lane_zero_has(u32(limit - first + splits - 1) // splits)
            if job.bias:
                op.wait_for_previous_kernel()
            place = prepare(job, segment, 2 * (lane & 3), output)  # while `x` is on its way
            ring, sums = consume(ring, chunks, normalisers, warp, lane)
            op.wait_for_previous_kernel()
            totals = registers(sums)
            if is_rounded:
                scale_tokens(job, segment.position + 2 * (lane & 3), totals)
            finish(job, segment, place, totals, inbox)
        if is_rounded:
            end_turns(warp)

    return Kernel(
        kernel, rows.example, shape.threads, shape.shared_bytes(geometry), shape.resident, True
    )
