"""Addressing for up to 32 routes, which one warp sorts with a vote. It spares a whole launch.

Segment `r` belongs to route `r`. It has rows only if that route begins a group of `tokens`
routes to one expert. Its `position` is a mask of the routes from there on that share the expert.
"""

from numba import cuda

from tilequant_kernels.cuda.gemm.addressing import Addressing
from tilequant_kernels.cuda.gemm.params import (
    FewRoutes,
    Product,
    Segment,
    Table,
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
def _route_of(segment: Segment, token: int) -> int:
    mask = u32(segment.position)
    for _ in range(token):
        mask = u32(mask & mask - 1)
    return i64(_count_bits(~mask & mask - 1))


def few_routes(tokens: int) -> Addressing:
    @device
    def segment(job: Product, number: int) -> Segment:
        routes, lane, expert = job.rows, cuda.threadIdx.x & 31, INVALID - 1
        if lane < job.m:
            token, slot = divmod(u32(lane), u32(routes.slots))
            offset = i64(token) * routes.table.stride + i64(slot) * routes.slot_stride
            expert = table_entry(routes.table, offset)
            expert = expert if PADDING <= expert < routes.experts else INVALID
        alike = _from_lane(_lanes_that_match(expert), number)
        matrix, later = i64(i32(_from_lane(expert, number))), u32(alike >> number << number)
        leads = _count_bits(alike ^ later) % tokens == 0
        rows, exists = min(i64(_count_bits(later)), tokens) * leads, matrix >= 0
        return Segment(
            i64(later), rows, matrix, matrix * job.n * exists, 0, job.k * exists, 0, 0, 0
        )

    @device
    def source(job: Product, segment: Segment, token: int) -> int:
        return i64(u32(_route_of(segment, token)) // u32(job.rows.sharing))

    @device
    def target(job: Product, segment: Segment, token: int) -> int:
        return _route_of(segment, token) if token < segment.rows else -1

    example, count = example_with(FewRoutes(Table(), 0, 0, 0, 0)), device(lambda job: u32(job.m))
    return Addressing(example, count, segment, source, target)
