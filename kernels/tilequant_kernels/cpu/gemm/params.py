"""The job that a product's kernels read: its arrays, and its list of segments."""

from typing import NamedTuple

from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.cpu.intrinsics.njit import inline, struct_reader
from tilequant_kernels.cpu.storage.layout import NO_WEIGHTS, PackedWeights
from tilequant_kernels.jit.params import Address

from .m_blocks import MBlock


class GemmParams(NamedTuple):
    """Rows of `x` are `k` float32 long, and rows of `out` are `n`. Both are contiguous.

    `bias` may be null. So may `order` and `sources`, if rows keep their places.
    """

    weights: PackedWeights
    n: int
    k: int
    n_blocks: int
    task_panels: int
    x: Address = 0
    out: Address = 0
    bias: Address = 0
    bias_pitch: int = 0
    order: Address = 0
    sources: Address = 0
    m_blocks: Address = 0
    x_blocks: Address = 0
    panels_per_m_block: int = 0
    pieces_per_x_panel: int = 0


NO_GEMM_PARAMS = GemmParams(NO_WEIGHTS, 0, 0, 0, 0)
_read_m_block, _M_BLOCK_BYTES = struct_reader(MBlock._make([0] * len(MBlock._fields)))


@inline
def m_block_at(params: GemmParams, number: int) -> MBlock:
    return _read_m_block(params.m_blocks + number * _M_BLOCK_BYTES)


@inline
def steps_of(m_block: MBlock) -> tuple[int, int]:
    return m_block.low // STRAND, (m_block.high + STRAND - 1) // STRAND
