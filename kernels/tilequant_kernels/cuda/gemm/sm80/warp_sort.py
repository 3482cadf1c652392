"""The small-M kernel's `Addressing` for up to 32 routes. It saves the launch of a sorting kernel.

Each lane reads one route, and `match.any` gives it the mask of all lanes with the same expert.
There is an M block for each route. It has rows only if that route is the first of a run of
`block_m` to its expert, and its `position` is the mask of that expert's routes from there on.
"""

from numba import cuda

from tilequant_kernels.cuda.gemm.addressing import Addressing
from tilequant_kernels.cuda.gemm.params import (
    GemmParams,
    IndexTable,
    MBlock,
    WarpRoutes,
    example_with,
    table_entry,
)
from tilequant_kernels.cuda.intrinsics.ptx import device, ptx
from tilequant_kernels.jit.casts import i32, i64, u32
from tilequant_kernels.planning.problem import INVALID, PADDING

_lanes_that_match = ptx("match.any.sync.b32 $0, $1, -1;", "r", "r")
_from_lane = ptx("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "r", "rr")
_count_bits = ptx("popc.b32 $0, $1;", "r", "r", pure=True)


@device
def _route_of(m_block: MBlock, token: int) -> int:
    """The index of the `token`-th set bit of the mask."""
    mask = u32(m_block.position)
    for _ in range(token):
        mask = u32(mask & mask - 1)  # clears the lowest set bit
    return i64(_count_bits(~mask & mask - 1))


def warp_sorted(block_m: int) -> Addressing:
    @device
    def m_block(params: GemmParams, number: int) -> MBlock:
        routes, lane, expert = params.row_info, cuda.threadIdx.x & 31, INVALID - 1
        if lane < params.m:
            token, slot = divmod(u32(lane), u32(routes.slots))
            offset = i64(token) * routes.table.stride + i64(slot) * routes.slot_stride
            expert = table_entry(routes.table, offset)
            expert = expert if PADDING <= expert < routes.experts else INVALID
        alike = _from_lane(_lanes_that_match(expert), number)
        matrix, later = i64(i32(_from_lane(expert, number))), u32(alike >> number << number)
        leads = _count_bits(alike ^ later) % block_m == 0
        rows, exists = min(i64(_count_bits(later)), block_m) * leads, matrix >= 0
        return MBlock(
            i64(later), rows, matrix, matrix * routes.pitch * exists, 0, params.k * exists, 0, 0, 0
        )

    @device
    def source(params: GemmParams, m_block: MBlock, token: int) -> int:
        return i64(u32(_route_of(m_block, token)) // u32(params.row_info.routes_per_x_row))

    @device
    def target(params: GemmParams, m_block: MBlock, token: int) -> int:
        return _route_of(m_block, token) if token < m_block.rows else -1

    example = example_with(WarpRoutes(IndexTable(), 0, 0, 0, 0, 0))
    count = device(lambda params: u32(params.m))
    return Addressing(example, count, m_block, source, target)
