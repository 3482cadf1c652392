"""Stream-K: thread blocks share some work tiles by K blocks, so that no wave is left part full.

The K blocks of those tiles, end to end, are cut into equal shares:

    work tiles     |    0    |    1    |    2    |    3    |
    thread blocks  |      0     |      1      |      2     |

A thread block goes through its share backwards. So it meets first the one tile that it cannot
finish, and leaves those sums in global memory. It meets last the one that others began, and adds
their sums to its own, in a fixed order. It waits only for blocks of lower index, which started
before it and wait for nothing until their sums are out, so none can deadlock.

Each thread has a flag for its sums, which their reader lowers again. A raised flag is its address
mixed with 64 random bits, which stale memory does not hold. So the scratch needs no clearing, which
would take a launch.
"""

from collections.abc import Callable
from typing import Any

from numba import cuda

from tilequant_kernels.cuda.gemm.accumulators import NO_SUMS, added, four_of
from tilequant_kernels.cuda.gemm.configs import WgmmaConfig
from tilequant_kernels.cuda.gemm.params import GemmParams
from tilequant_kernels.cuda.intrinsics import instructions as op
from tilequant_kernels.cuda.intrinsics.portable import device, registers
from tilequant_kernels.cuda.storage.layout import BLOCK_K, TILE_M
from tilequant_kernels.jit.casts import i64, u32
from tilequant_kernels.jit.params import Address
from tilequant_kernels.jit.unroll import unroll


@device
def share_start(params: GemmParams, block: int) -> int:
    """The first K block of a thread block's share, counted through all the shared tiles."""
    return u32(block * params.stream_k.share + min(u32(block), u32(params.stream_k.longer)))


@device
def tile_k_blocks(params: GemmParams) -> int:
    return u32((params.k + BLOCK_K - 1) // BLOCK_K)


def partial_sum_exchange(config: WgmmaConfig) -> tuple[Callable[..., None], Callable[..., None]]:
    """Make `send(params, sums)` and `receive(params, sums, first K block that they cover)`."""
    m_tiles, tile_bytes = config.block_m // TILE_M, 16 * config.consumers
    slot_bytes, flags_at = config.partial_bytes, m_tiles * tile_bytes
    batch = max(size for size in range(1, 9) if m_tiles % size == 0)  # loads in flight at once
    no_batch = (NO_SUMS,) * batch

    @device
    def slot_of(params: GemmParams, block: int) -> Address:
        return params.stream_k.partials + i64(block) * slot_bytes + 16 * cuda.threadIdx.x

    @device
    def flag_of(params: GemmParams, slot: Address) -> tuple[Address, int]:
        """Its address, and its value when raised."""
        return slot + flags_at, slot ^ params.stream_k.salt

    @device
    def send(params: GemmParams, sums: Any) -> None:
        slot = slot_of(params, cuda.blockIdx.x)
        for m_tile in unroll(m_tiles):
            op.store_four_in_l2(slot + m_tile * tile_bytes, four_of(sums, m_tile))
        op.release_flag(flag_of(params, slot))

    @device
    def add_from(slot: Address, sums: Any) -> None:
        theirs = registers(no_batch)
        for turn in unroll(m_tiles // batch):
            for at in unroll(batch):
                theirs[at] = op.load_four_from_l2(slot + (turn * batch + at) * tile_bytes)
            for at in unroll(batch):
                to = 4 * (turn * batch + at)
                both = added(four_of(sums, turn * batch + at), theirs[at])
                sums[to], sums[to + 1], sums[to + 2], sums[to + 3] = both

    @device
    def receive(params: GemmParams, sums: Any, first: int) -> None:
        block = u32(cuda.blockIdx.x)
        tile_start = u32(share_start(params, block) - first)
        while first and share_start(params, block) > tile_start:
            block = u32(block - 1)
            op.acquire_and_clear_flag(flag_of(params, slot_of(params, block)))
            add_from(slot_of(params, block), sums)

    return send, receive
