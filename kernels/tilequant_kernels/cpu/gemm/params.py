"""The struct that the GEMM's tasks take."""

from typing import NamedTuple

from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.cpu.intrinsics.njit import inline, struct_reader
from tilequant_kernels.cpu.storage.layout import NO_WEIGHTS, PackedWeights
from tilequant_kernels.jit.params import Address

from .m_blocks import MBlock


class GemmParams(NamedTuple):
    """Rows of `x` are `k` float32 long, and rows of `out` are `n`. Both are contiguous.

    n_blocks, task_panels  the tasks that share an M block, and the weight panels of each
    bias_pitch             the floats from one matrix's bias to the next
    m_blocks               a table of `MBlock`
    order, sources         each sorted position's row of `out` and of `x`; null if rows stay put
    panels_per_m_block     the most panels of `x` that an M block has
    pieces_per_x_panel     the tasks that share the packing of one
    eps_bits, norm         the float64 under the root of an RMS norm of `x`, and its weights
    function               the entry point of a nonlinearity
    gates, residual        arrays like `out`, which multiply the sums and are added to them
    x_blocks               scratch for the packed `x`

    The fields from `norm` on change with every call. Those that a product lacks are null.
    """

    weights: PackedWeights
    n: int
    k: int
    n_blocks: int
    task_panels: int
    bias_pitch: int = 0
    m_blocks: Address = 0
    order: Address = 0
    sources: Address = 0
    panels_per_m_block: int = 0
    pieces_per_x_panel: int = 0
    eps_bits: int = 0
    function: Address = 0
    norm: Address = 0
    gates: Address = 0
    residual: Address = 0
    x: Address = 0
    bias: Address = 0
    out: Address = 0
    x_blocks: Address = 0


NO_GEMM_PARAMS = GemmParams(NO_WEIGHTS, 0, 0, 0, 0)
_read_m_block, _M_BLOCK_BYTES = struct_reader(MBlock._make([0] * len(MBlock._fields)))


@inline
def m_block_at(params: GemmParams, number: int) -> MBlock:
    return _read_m_block(params.m_blocks + number * _M_BLOCK_BYTES)


@inline
def steps_of(m_block: MBlock) -> tuple[int, int]:
    """The first step of 32 columns that the M block sums, and the limit."""
    return m_block.k_start // STRAND, (m_block.k_stop + STRAND - 1) // STRAND
