"""How attention's thread blocks divide the work, and how their results are merged.

A thread block takes a row block, some rows of queries that share a head of keys, and one *span* of
the keys that they see: every so many rounds of them. The grid has room for `spans`. The length on
the device decides how many are used, so one captured launch serves any length.

A span's result for one row is its *state*: the weighted mean of its values, the reference that was
subtracted from its scores, and the sum of its weights. Scores are in powers of two.

    | mean of each column | padding to `width` | reference | total | padding to 16 bytes |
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
    load_floats,
    pdl_waiter,
    reciprocal,
    registers,
    store,
    store_float,
)
from tilequant_kernels.cuda.runtime.kernel import Kernel
from tilequant_kernels.cuda.storage.growing import LENGTH, Stack
from tilequant_kernels.cuda.storage.layout import NO_WEIGHTS
from tilequant_kernels.jit.casts import i32, i64, u32
from tilequant_kernels.jit.params import Address
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.target import Device
from tilequant_kernels.planning.attention import LARGEST_GPU_CAPACITY, LARGEST_HEAD

from .planning import Config
from .rows import Heads, Rotation, row_at

LOWEST = np.float32(-3e38)  # the reference before any key: with infinity, differences are NaN
MERGE_THREADS, _MERGED_AT_ONCE = LARGEST_HEAD // 4, 16
_ZERO, _NAN = np.float32(0), np.float32(np.nan)


class AttentionParams(NamedTuple):
    """Most are as in `AttentionProblem`. `scale_bits` are a float32's.

    row_blocks  for each head of keys. A position's rows are neighbours.
    states      [heads of keys, rows, spans]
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
    row_blocks: int
    spans: int


_NO_STACK = Stack(NO_WEIGHTS, 0, 0)
NO_PARAMS = AttentionParams._make(
    [Heads(), Heads(), 0, Rotation(), _NO_STACK, _NO_STACK, *[0] * 10]
)


class Place(NamedTuple):
    """What a thread block knows before it reads the length. `q` and `out` are its first head's."""

    matrix: int
    first_row: int
    span: int
    q: Address
    out: Address


class Task(NamedTuple):
    """The keys `start` to `stop`, of which this span's first round begins at `first`."""

    length: int
    spans: int
    start: int
    stop: int
    first: int


@device
def _length_of(stack: Stack) -> int:
    """The flag for an overflow is the word after the length, and so makes it huge."""
    return load(np.int64, stack.state + LENGTH) if stack.state else stack.capacity


@device
def query_of(params: AttentionParams, row: int) -> int:
    """Rows past the last count as that one."""
    return i32(min(u32(u32(row) // u32(params.sharing)), u32(params.queries - 1)))


@device
def row_offset(params: AttentionParams, array: Heads, row: int) -> int:
    """From a `Place`'s address in `q` or the result."""
    head = i64(u32(u32(row) % u32(params.sharing)))
    return head * array.head + query_of(params, row) * array.position


@device
def seen_by(params: AttentionParams, length: int, row: int) -> tuple[int, int]:
    """The start and the stop of a row's keys."""
    position = length - params.queries + query_of(params, row)
    start, stop = max(position - params.behind, 0), min(position + params.ahead + 1, length)
    return i32(start), i32(max(stop, 0))


@device
def place_of(params: AttentionParams, matrix: int, first_row: int, span: int) -> Place:
    batch, group = divmod(u32(matrix), u32(params.groups))
    head = i64(group) * params.sharing
    q, out = row_at(params.q, i64(batch), head, 0), row_at(params.out, i64(batch), head, 0)
    return Place(i32(matrix), i32(first_row), i32(span), q, out)


def task_finder(config: Config) -> tuple[Callable[..., Place], Callable[..., Task], Callable]:
    """Make `place_at(params, block)`, `task_of(params, place)` and `task_at(.., length)`."""
    block_rows, round_keys, alignment = config.rows, config.round_keys, config.alignment

    @device
    def place_at(params: AttentionParams, block: int) -> Place:
        """The last row blocks start first, since under a causal mask they have the most keys."""
        rest, matrix = divmod(u32(block), u32(params.matrices))
        span, from_end = divmod(u32(rest), u32(params.row_blocks))
        return place_of(params, matrix, (params.row_blocks - 1 - i64(from_end)) * block_rows, span)

    @device
    def task_at(params: AttentionParams, place: Place, length: int) -> Task:
        start = seen_by(params, length, place.first_row)[0]
        stop = seen_by(params, length, place.first_row + block_rows - 1)[1]
        first = i32(start - (place.matrix * params.keys.pitch + start) % alignment)
        rounds = max(i32(i32(stop - first + round_keys - 1) // round_keys), i32(1))
        spans = min(rounds, i32(params.spans))
        return Task(i32(length), spans, start, stop, i32(first + place.span * round_keys))

    @device
    def task_of(params: AttentionParams, place: Place) -> Task:
        """Buffers that overflowed, or differ in length, count as empty. That gives NaN."""
        keys, values = _length_of(params.keys), _length_of(params.values)
        return task_at(
            params, place, keys if keys == values and keys <= LARGEST_GPU_CAPACITY else 0
        )

    return place_at, task_of, task_at


def state_merger(load_four: Callable, at_once: int) -> Callable[..., tuple]:
    """Make `merged(first state, bytes to the next, count, width, column)`, for four columns."""
    zeros = (_ZERO,) * 4
    blank, no_weights = (zeros,) * at_once, (_ZERO,) * at_once

    @device
    def merged(first: Address, stride: int, count: int, width: int, column: int) -> tuple:
        means, reference, total, done = registers(zeros), LOWEST, _ZERO, i32(0)
        theirs, tails, weights = registers(blank), registers(blank), registers(no_weights)
        while done < count:
            highest = reference
            for at in unroll(at_once):  # with no branch, so that the loads overlap
                state = first + i32(min(i32(done + at), i32(count - 1)) * i32(stride))
                theirs[at], tails[at] = load_four(state + 4 * column), load_four(state + 4 * width)
            for at in unroll(at_once):
                highest = max(highest, tails[at][0])
            earlier = total = total * exp2(reference - highest)
            for at in unroll(at_once):
                weight = tails[at][1] * exp2(tails[at][0] - highest)
                weights[at] = weight if done + at < count else _ZERO
                total += weights[at]
            share = _ZERO if total == 0 else reciprocal(total)
            for side in unroll(4):
                means[side] *= earlier * share
            for at in unroll(at_once):
                four = registers(theirs[at])
                for side in unroll(4):
                    means[side] = fma(four[side], weights[at] * share, means[side])
            reference, done = highest, i32(done + at_once)
        return (means[0], means[1], means[2], means[3]), reference, total

    return merged


def state_writer(config: Config, columns: int) -> Callable[..., None]:
    """Make `write(params, place, spans, row, column, state)`, for a state of so many columns.

    The state of the only span is the result.
    """
    kind, width, state_bytes = config.out_kind, config.width, config.state_bytes

    @device
    def write(
        params: AttentionParams, place: Place, spans: int, row: int, column: int, state: tuple
    ) -> None:
        means, reference, total = registers(state[0]), state[1], state[2]
        if spans == 1:
            target = place.out + row_offset(params, params.out, row)
            for at in unroll(columns):
                if column + at < params.size:
                    store_float(means[at] if total > 0 else _NAN, target, column + at, kind)
            return
        target = _first_state(params, place, row, state_bytes) + place.span * state_bytes
        for at in unroll(columns):
            store(np.float32(means[at]), target + 4 * (column + at))
        if column == 0:
            store(np.float32(reference), target + 4 * width)
            store(np.float32(total), target + 4 * width + 4)

    return write


@device
def _first_state(params: AttentionParams, place: Place, row: int, state_bytes: int) -> Address:
    index = place.matrix * params.sharing * params.queries + row
    return params.states + index * params.spans * state_bytes


def merge_spans(gpu: Device, config: Config) -> Kernel:
    """A thread block takes a row, and adds its spans in order, so that results repeat."""
    merged, write = state_merger(load_floats, _MERGED_AT_ONCE), state_writer(config, 4)
    pdl_wait, (_, task_of, _) = pdl_waiter(gpu), task_finder(config)
    block_rows, width, state_bytes = config.rows, config.width, config.state_bytes

    def kernel(params: AttentionParams) -> None:
        matrix, row = divmod(u32(cuda.blockIdx.x), u32(params.sharing * params.queries))
        place, column = (
            place_of(params, matrix, row // block_rows * block_rows, 0),
            i32(4 * cuda.threadIdx.x),
        )
        pdl_wait()
        spans = task_of(params, place).spans
        if spans > 1 and column < width:
            first = _first_state(params, place, i64(row), state_bytes)
            write(
                params, place, 1, i64(row), column, merged(first, state_bytes, spans, width, column)
            )

    return Kernel(kernel, NO_PARAMS, MERGE_THREADS, uses_pdl=gpu.capability >= 90)
