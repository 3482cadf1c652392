"""The wgmma kernel's tile scheduler. The producer and the consumers each walk the same list."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numba import cuda

from tilequant_kernels.cuda.gemm.addressing import Addressing, rasterize
from tilequant_kernels.cuda.gemm.configs import WgmmaConfig
from tilequant_kernels.cuda.gemm.params import GemmParams, MBlock
from tilequant_kernels.cuda.intrinsics.portable import device
from tilequant_kernels.cuda.storage.layout import BLOCK_K, TILE_N
from tilequant_kernels.jit.casts import i64, u32

from .stream_k import share_start, tile_k_blocks


class Backlog(NamedTuple):
    """A thread block's next work: the K blocks `shared` of its stream-K share, then whole tiles.

    Those go from `tile` to `tiles`, in steps of the grid's width.
    """

    shared: int
    tile: int
    tiles: int


class Work(NamedTuple):
    """The K blocks `first` to `limit` of a work tile, whose outputs start at `output`."""

    m_block: MBlock
    output: int
    first: int
    limit: int


@device
def is_pending(backlog: Backlog) -> bool:
    return (backlog.shared > 0) | (backlog.tile < backlog.tiles)


def tile_scheduler(
    addresses: Addressing, config: WgmmaConfig, outputs: int
) -> tuple[Callable[..., Backlog], Callable[..., Any]]:
    """Make `backlog = begin(params)` and `work, backlog = take(params, backlog)`.

    A work tile has `outputs` columns of the result.
    A cluster's blocks lie along the grid's y, and take alternate K blocks. Contiguous shares would
    need a division, which would delay the first copy.
    """
    m_blocks, m_block_at, stream_k = addresses.m_blocks, addresses.m_block, config.stream_k

    @device
    def begin(params: GemmParams) -> Backlog:
        block, tiles = u32(cuda.blockIdx.x), u32(m_blocks(params) * params.n_blocks)
        if not stream_k:
            return Backlog(u32(0), block, tiles)
        share = u32(share_start(params, block + 1) - share_start(params, block))
        return Backlog(share, u32(params.stream_k.tiles + block), tiles)

    @device
    def take(params: GemmParams, backlog: Backlog) -> tuple[Work, Backlog]:
        shared, tile, tiles = backlog
        is_shared, number, last = stream_k and shared > 0, tile, u32(0)
        if is_shared:
            position = u32(share_start(params, cuda.blockIdx.x) + shared - 1)
            number, last = divmod(position, tile_k_blocks(params))
        row, column = rasterize(number, m_blocks(params), u32(params.n_blocks))
        m_block = m_block_at(params, row)
        output = (m_block.n_start & -TILE_N) + i64(column) * outputs
        if is_shared:
            limit = u32(last + 1)
            taken = min(shared, limit)
            rest = Backlog(u32(shared - taken), tile, tiles)
            return Work(m_block, output, u32(limit - taken), limit), rest
        first = u32(m_block.k_start // BLOCK_K + cuda.blockIdx.y)
        limit = u32((m_block.k_stop + BLOCK_K - 1) // BLOCK_K)
        return Work(m_block, output, first, limit), Backlog(
            u32(0), u32(tile + cuda.gridDim.x), tiles
        )

    return begin, take
