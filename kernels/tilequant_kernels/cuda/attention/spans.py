"""How attention's thread blocks divide the work, and how their results are merged.

A thread block takes a row block, some rows of queries that share a head of keys, and one span of
the keys that they see. The grid has room for `spans` of them. The length on the device decides how
many are used, so one captured launch serves any length.

A span's result for one row is its *state*: the weighted mean of its values, then the reference
that was subtracted from its scores, and the sum of its weights. Scores are in powers of two.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import cuda

from tilequant_kernels.cuda.intrinsics.portable import (
    device,
    exp2,
    fma,
    load,
    pdl_waiter,
    reciprocal,
    registers,
    store,
    store_float,
)
from tilequant_kernels.cuda.runtime.kernel import Kernel
from tilequant_kernels.cuda.storage.growing import LENGTH, OVERFLOWED, Stack
from tilequant_kernels.cuda.storage.layout import NO_WEIGHTS
from tilequant_kernels.jit.casts import i64, u32
from tilequant_kernels.jit.params import Address
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.target import Device

from .rows import Heads, Rotation, row_at

SPAN_KEYS = 128  # a span has a multiple of these
LOWEST = np.float32(-3e38)  # the reference before any key: with infinity, differences are NaN
MERGE_THREADS, _MERGED_AT_ONCE = 64, 16
_ZERO = np.float32(0)


class AttentionParams(NamedTuple):
    """Most are as in `AttentionProblem`. `scale_bits` are a float32's.

    row_blocks  for each head of keys, of `block_rows` rows each. A position's rows are neighbours.
    states      float32 [heads of keys, rows, spans, size + 2]
    """

    q: Heads
    out: Heads
    states: Address
    rotation: Rotation
    keys: Stack
    values: Stack
    matrices: int
    groups: int
    sharing: int
    queries: int
    size: int
    behind: int
    ahead: int
    scale_bits: int
    block_rows: int
    row_blocks: int
    spans: int


_NO_STACK = Stack(NO_WEIGHTS, 0, 0)
NO_PARAMS = AttentionParams._make(
    [Heads(), Heads(), 0, Rotation(), _NO_STACK, _NO_STACK, *[0] * 11]
)


class Task(NamedTuple):
    """A thread block's work: the keys `start` to `stop`, which are `span` of the `spans` in use."""

    matrix: int
    first_row: int
    length: int
    span: int
    spans: int
    start: int
    stop: int


@device
def _length_of(stack: Stack) -> int:
    if not stack.state:
        return stack.capacity
    length = i64(load(np.uint32, stack.state + LENGTH))
    return 0 if load(np.uint32, stack.state + OVERFLOWED) else length


@device
def query_of(params: AttentionParams, row: int) -> int:
    """Rows past the last count as that one."""
    return min(i64(u32(row) // u32(params.sharing)), params.queries - 1)


@device
def head_row(params: AttentionParams, array: Heads, matrix: int, row: int) -> Address:
    """In `q` or the result."""
    batch, group = divmod(u32(matrix), u32(params.groups))
    head = i64(group) * params.sharing + i64(u32(row) % u32(params.sharing))
    return row_at(array, i64(batch), head, query_of(params, row))


@device
def seen_by(params: AttentionParams, length: int, row: int) -> tuple[int, int]:
    """The start and the stop of a row's keys."""
    position = length - params.queries + query_of(params, row)
    return max(position - params.behind, 0), max(min(position + params.ahead + 1, length), 0)


@device
def _task_of(params: AttentionParams, matrix: int, first_row: int, span: int) -> Task:
    """Buffers that overflowed, or differ in length, count as empty. That gives NaN."""
    length = _length_of(params.keys)
    length = length if length == _length_of(params.values) else 0
    start = seen_by(params, length, first_row)[0]
    stop = seen_by(params, length, first_row + params.block_rows - 1)[1]
    units = u32(max(stop - start + SPAN_KEYS - 1, SPAN_KEYS) // SPAN_KEYS)
    each = u32(units + params.spans - 1) // u32(params.spans)
    used, keys = i64(u32(units + each - 1) // u32(each)), i64(each) * SPAN_KEYS
    start += span * keys
    return Task(matrix, first_row, length, span, used, start, min(start + keys, stop))


@device
def own_task(params: AttentionParams) -> Task:
    """The last row blocks start first, since under a causal mask they have the most keys."""
    rest, matrix = divmod(u32(cuda.blockIdx.x), u32(params.matrices))
    span, from_end = divmod(u32(rest), u32(params.row_blocks))
    first_row = (params.row_blocks - 1 - i64(from_end)) * params.block_rows
    return _task_of(params, i64(matrix), first_row, i64(span))


@device
def _state_at(params: AttentionParams, matrix: int, row: int, span: int) -> Address:
    index = (matrix * params.sharing * params.queries + row) * params.spans + span
    return params.states + 4 * (params.size + 2) * index


def state_merger(load: Callable, at_once: int) -> Callable[..., tuple]:
    """Make `merged(first state, bytes to the next, count, size, column)`: one column's state."""
    blank = ((_ZERO,) * 3,) * at_once

    @device
    def merged(first: Address, stride: int, count: int, size: int, column: int) -> tuple:
        mean, reference, total, states = _ZERO, LOWEST, _ZERO, registers(blank)
        for done in range(0, count, at_once):
            highest = reference
            for at in unroll(at_once):  # with no branch, so that the loads overlap
                state = first + min(done + at, count - 1) * stride
                theirs = load(np.float32, state + 4 * size), load(np.float32, state + 4 * size + 4)
                weight = theirs[1] if done + at < count else _ZERO
                states[at] = load(np.float32, state + 4 * column), theirs[0], weight
                highest = max(highest, theirs[0])
            earlier = total = total * exp2(reference - highest)
            for at in unroll(at_once):
                value, theirs_reference, weight = states[at]
                states[at] = value, highest, weight * exp2(theirs_reference - highest)
                total += states[at][2]
            share = _ZERO if total == 0 else reciprocal(total)
            mean, reference = mean * (earlier * share), highest
            for at in unroll(at_once):
                mean = fma(states[at][0], states[at][2] * share, mean)
        return mean, reference, total

    return merged


def state_writer(kind: int) -> Callable[..., None]:
    """Make `write(params, task, row, column, state)`. The state of the only span is the result."""

    @device
    def write(params: AttentionParams, task: Task, row: int, column: int, state: tuple) -> None:
        mean, reference, total = state
        if task.spans == 1:
            target = head_row(params, params.out, task.matrix, row)
            store_float(mean if total > 0 else np.float32(np.nan), target, column, kind)
            return
        target = _state_at(params, task.matrix, row, task.span)
        store(np.float32(mean), target + 4 * column)
        if column == 0:
            store(np.float32(reference), target + 4 * params.size)
            store(np.float32(total), target + 4 * params.size + 4)

    return write


def merge_spans(gpu: Device, kind: int) -> Kernel:
    """A thread takes one column of one row. It adds the spans in order, so results repeat."""
    merged, write, pdl_wait = (
        state_merger(load, _MERGED_AT_ONCE),
        state_writer(kind),
        pdl_waiter(gpu),
    )

    def kernel(params: AttentionParams) -> None:
        pieces = u32((params.size + MERGE_THREADS - 1) // MERGE_THREADS)
        index, piece = divmod(u32(cuda.blockIdx.x), pieces)
        matrix, row = divmod(u32(index), u32(params.sharing * params.queries))
        first_row = i64(row) - i64(u32(row) % u32(params.block_rows))
        column, size = i64(piece) * MERGE_THREADS + cuda.threadIdx.x, params.size
        pdl_wait()
        spans = _task_of(params, i64(matrix), first_row, 0).spans
        if spans > 1 and column < size:
            first = _state_at(params, i64(matrix), i64(row), 0)
            state = merged(first, 4 * (size + 2), spans, size, column)
            write(params, Task(i64(matrix), 0, 0, 0, 1, 0, 0), i64(row), column, state)

    return Kernel(kernel, NO_PARAMS, MERGE_THREADS, uses_pdl=gpu.capability >= 90)
