"""The `wgmma` kernel, for many rows of `x` on Hopper. It is warp-specialised and persistent.

One producer thread (`producer.py`) has the TMA fill a pipeline of stages in shared memory, each
with `x`, codes and scales. Consumer warpgroups (`consumer.py`) decode the weights into registers,
where they are wgmma's A operand. Thread blocks take work tiles in turn. When there are too few
tiles to fill the card, the blocks of a cluster split one along K, and add up their sums through
distributed shared memory. When they would leave a wave part full, see `stream_k.py`.

Nothing here may divide floats or 64-bit integers, as `range` with a variable step does. Those
divisions are calls, and a call anywhere makes ptxas run the wgmmas one at a time.
"""

from collections.abc import Callable
from typing import Any

from numba import cuda

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.cuda.gemm.accumulators import (
    NO_SUMS,
    Floats,
    Writer,
    accumulator_writer,
    added,
    four_of,
    tiles_writer,
    x_scale_applier,
)
from tilequant_kernels.cuda.gemm.addressing import addressing
from tilequant_kernels.cuda.gemm.configs import MAX_SPLIT_K, StageLayout, Variant, WgmmaConfig
from tilequant_kernels.cuda.gemm.dequant.shared_codebook import table_copier
from tilequant_kernels.cuda.gemm.epilogue import reads_memory
from tilequant_kernels.cuda.gemm.pairing import pairing
from tilequant_kernels.cuda.gemm.params import GemmParams, MBlock
from tilequant_kernels.cuda.intrinsics import instructions as op
from tilequant_kernels.cuda.intrinsics.portable import device, registers
from tilequant_kernels.cuda.runtime.kernel import Kernel
from tilequant_kernels.cuda.storage.layout import TILE_M, WARP, TileLayout
from tilequant_kernels.jit.casts import i32, u32
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.target import Device

from .consumer import begin_turns, consumer, end_turns
from .producer import PipelineState, pipeline_walker, producer
from .scheduler import is_pending, tile_scheduler
from .stream_k import partial_sum_exchange, tile_k_blocks


def _split_k_reducer(writer: Writer, config: WgmmaConfig) -> Callable[..., None]:
    """Make `reduce_and_write(params, m_block, place, sums, mailbox)` for one lane.

    With split-K, M tile `i` is owned by block `i % split_k` of the cluster. Every block sends each
    of its M tiles to the owner, which adds them in a fixed order and runs the epilogue. `mailbox`
    has the address of the lane's first slot, in the idle stages, and of the mbarrier that counts
    arrivals.
    """
    m_tiles, slot_bytes = config.block_m // TILE_M, 16 * config.consumers
    (_, fetch, write), stream_k = writer, config.stream_k
    write_all = tiles_writer(writer, m_tiles)

    @device
    def exchange(sums: Any, rank: int, split_k: int, slots: int, barrier: int) -> None:
        op.sync_cluster()  # every block's stages are free now: a cluster has only one work tile
        owner, owned = i32(0), i32(0)
        for m_tile in unroll(m_tiles):
            slot = slots + (m_tile - owner + rank) * slot_bytes
            op.send_four(slot, barrier, owner, rank, four_of(sums, m_tile))
            owned = i32(owned + (owner == rank))
            owner = i32(0 if owner + 1 == split_k else owner + 1)
        if cuda.threadIdx.x == 0:
            op.barrier_expect(barrier, owned * (split_k - 1) * slot_bytes)
        op.wait_for_neighbours(barrier)

    @device
    def reduce_and_write(
        params: GemmParams, m_block: MBlock, place: Any, sums: Any, mailbox: tuple[int, int]
    ) -> None:
        split_k = i32(params.split_k)
        if stream_k or split_k == 1:
            write_all(params, m_block, place, sums)
            return
        (slot, barrier), mine = mailbox, i32(cuda.blockIdx.y)
        exchange(sums, mine, split_k, slot, barrier)
        while mine < m_tiles:
            total: Floats = NO_SUMS
            inputs = fetch(params, m_block, place, mine)
            for sender in unroll(MAX_SPLIT_K):
                if sender < split_k:
                    total = added(total, op.load_shared_four(slot + sender * slot_bytes))
            write(params, m_block, place, mine, total, inputs)
            mine, slot = i32(mine + split_k), u32(slot + split_k * slot_bytes)

    return reduce_and_write


def wgmma_kernel(gpu: Device, scheme: Scheme, variant: Variant, config: WgmmaConfig) -> Kernel:
    layout, addresses = TileLayout.of(scheme), addressing(variant.mode, config.block_m)
    prescales_for, consume, post_scale, is_prescaled = consumer(gpu, scheme, variant, config)
    writer = accumulator_writer(variant, addresses, post_scale, is_prescaled)
    prepare, output_of = writer.prepare, pairing(variant).output
    (send, receive), stream_k = partial_sum_exchange(config), config.stream_k
    copy_table, table_bytes = table_copier(scheme, variant), variant.table_bytes
    wait_for_table = op.copies_waiter(0)
    reduce_and_write = _split_k_reducer(writer, config)
    apply_x_scales = x_scale_applier(config.block_m // TILE_M)
    produce = producer(layout, addresses, config, variant)
    begin, take = tile_scheduler(addresses, config, config.block_n // variant.steps.matrices)
    is_8bit = bool(config.x_type)
    few, many = (40, 232) if config.warpgroups == 2 else (32, 160)  # all that an SM has
    give_registers, take_registers = op.register_setter("dec", few), op.register_setter("inc", many)
    stage, borrows = StageLayout.of(layout, config), config.borrows_registers
    stages = config.stages
    consumers = config.consumers
    is_grouped = variant.mode == "grouped"
    (_, full, empty, _), warps = pipeline_walker(stages, stage.nbytes), config.threads // WARP

    def kernel(params: GemmParams) -> None:
        thread = cuda.threadIdx.x
        lane, warp = thread & 31, i32(op.warp_uniform(thread >> 5))
        shared = op.shared_start() + table_bytes
        state = PipelineState(u32(shared + 1023 & -1024), u32(0), u32(0))  # aligned for the swizzle
        after_stages = PipelineState(state.base, u32(stages), u32(0))
        mailbox = state.base + 16 * thread, full(after_stages)
        # Different warps initialise the barrier pairs, since one warp's lanes would do it serially.
        slot = lane * warps + warp
        if slot <= stages:
            op.barrier_init(full(PipelineState(state.base, u32(slot), u32(0))), 1)
            op.barrier_init(empty(PipelineState(state.base, u32(slot), u32(0))), consumers)
            op.publish_barriers()
        if thread == consumers:
            op.prefetch_tensor_map(op.tensor_map())
        cuda.syncthreads()
        op.let_next_kernel_start()
        if is_grouped:  # the previous kernel writes the M blocks
            op.wait_for_previous_kernel()

        if warp >= consumers // WARP:
            if borrows:
                give_registers()
            if warp == consumers // WARP and op.is_elected():
                produce(params, state)
            return
        if borrows:
            take_registers()
        if table_bytes:
            copy_table(thread, consumers)
            wait_for_table()
            op.sync_consumers(consumers)
        if is_8bit:
            begin_turns(warp)
        backlog = begin(params)
        # ptxas must know that the bounds of every loop around a wgmma are uniform.
        while op.warp_uniform(is_pending(backlog)):
            (m_block, first_output, first, limit), backlog = take(params, backlog)
            output = first_output + output_of(0, warp, lane)
            split_k, prescales = u32(params.split_k), prescales_for(params, output)
            k_blocks = op.warp_uniform(u32(limit - first + split_k - 1) // split_k)
            if reads_memory(params):  # which the previous kernel may be writing
                op.wait_for_previous_kernel()
            place = prepare(params, m_block, 2 * (lane & 3), output)  # while `x` is on its way
            state, sums = consume(state, k_blocks, prescales, warp, lane)
            op.wait_for_previous_kernel()  # it may be reading `out`
            totals = registers(sums)
            if stream_k and limit < tile_k_blocks(params):
                send(params, totals)
                continue
            if stream_k:
                receive(params, totals, first)
            if is_8bit:
                apply_x_scales(params, m_block.position + 2 * (lane & 3), totals)
            reduce_and_write(params, m_block, place, totals, mailbox)
        if is_8bit:
            end_turns(warp)

    example, nbytes = addresses.example, table_bytes + config.shared_bytes(layout)
    return Kernel(kernel, example, config.threads, nbytes, config.occupancy, uses_pdl=True)
