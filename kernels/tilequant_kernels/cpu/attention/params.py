"""The struct that attention's tasks take, and what they leave for one another."""

from typing import NamedTuple

from numba.types import float32

from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.cpu.intrinsics.njit import inline
from tilequant_kernels.cpu.intrinsics.vec import copy_bytes, load, store
from tilequant_kernels.jit.params import Address
from tilequant_kernels.planning.attention import AttentionProblem, Strides

from .planning import RowBlocks
from .rows import STEP_BYTES, Rotation, Step, row_at

# The offsets in a row's *state*, which is a softmax over the keys that it has met so far.
PEAK = 0  # the largest score
TOTAL = 4  # the sum of the weights, each `2 ** (score - peak)`
DECAY = 8  # what the last rise of the peak multiplies earlier sums by
SUMS = 64  # the weighted sum of the values, in whole steps


class Stack(NamedTuple):
    """Keys or values: their stager, their `PackedWeights`, and the stored rows of each head."""

    stager: Address
    weights: Address
    pitch: int


class AttentionParams(NamedTuple):
    """The fields from the rotation's table on change with every call.

    scale_bits  the float32 that multiplies the queries, so that scores are logarithms to base 2
    length      how many keys there are
    states      [row blocks, spans, rows], if there are several spans
    """

    problem: AttentionProblem
    keys: Stack
    values: Stack
    blocks: RowBlocks
    scale_bits: int
    rotation: Rotation
    length: int = 0
    span: int = 0
    spans: int = 0
    q: Address = 0
    out: Address = 0
    states: Address = 0


LATE = "rotation.table", "length", "span", "spans", "q", "out", "states"
_NO_STRIDES, _NO_STACK = Strides(0, 0, 0), Stack(0, 0, 0)
_NO_PROBLEM = AttentionProblem(0, 0, 0, 0, 0, 0, 0, _NO_STRIDES, _NO_STRIDES)
NO_PARAMS = AttentionParams(
    _NO_PROBLEM, _NO_STACK, _NO_STACK, RowBlocks(0, 0, 0), 0, Rotation(0, 0)
)


class RowBlock(NamedTuple):
    """`rows` rows from `first`, among those that attend to one matrix of the stacks."""

    number: int
    matrix: int
    first: int
    rows: int


@inline
def row_block(params: AttentionParams, number: int) -> RowBlock:
    """Late rows see the most keys, so they come first, and short tasks even out the threads."""
    matrix, from_end = divmod(number, params.blocks.per_group)
    first = (params.blocks.per_group - 1 - from_end) * params.blocks.rows
    rows = min(params.blocks.rows, params.problem.sharing * params.problem.queries - first)
    return RowBlock(number, matrix, first, rows)


@inline
def place_of(params: AttentionParams, block: RowBlock, row: int) -> tuple[int, int, int]:
    """The batch, head and position in the queries and the result."""
    batch, group = divmod(block.matrix, params.problem.groups)
    position, head = divmod(block.first + row, params.problem.sharing)
    return batch, group * params.problem.sharing + head, position


@inline
def sums_bytes(params: AttentionParams) -> int:
    return (params.problem.size + STRAND - 1) // STRAND * STEP_BYTES


@inline
def saved_state(params: AttentionParams, block: RowBlock, span: int, row: int) -> Address:
    index = (block.number * params.spans + span) * params.blocks.rows + row
    return params.states + index * (SUMS + sums_bytes(params))


@inline
def write_result(params: AttentionParams, block: RowBlock, row: int, state: Address) -> None:
    inverse, sums = float32(1) / load(float32, state + TOTAL), state + SUMS
    for step in range(sums, sums + sums_bytes(params), STEP_BYTES):
        store(load(Step, step) * inverse, step)
    batch, head, position = place_of(params, block, row)
    target = row_at(params.out, params.problem.out, batch, head, position)
    copy_bytes(target, sums, 4 * params.problem.size)
