"""Attention's loop nest, with an online softmax. A task is one row block times one span of keys.

    for each chunk of keys:
        for each panel of them: decode it; for each MR rows: score
        for each row: turn the scores into weights, and update its state
        for each step of the values' columns: decode it; for each MR rows: add to the sums

So a task holds only one chunk's scores, and what it decodes stays in L1. Within a task, keys are
counted from the first of their head.
"""

from collections.abc import Callable

import numpy as np
from numba.types import float32, int32, int64

from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.cpu.intrinsics.elementary import exp2
from tilequant_kernels.cpu.intrinsics.njit import Task, inline, routine
from tilequant_kernels.cpu.intrinsics.primitives import Tile, Vec
from tilequant_kernels.cpu.intrinsics.vec import (
    add_outer,
    copy_bytes,
    filled,
    fma,
    fold,
    lane,
    largest,
    load,
    maximum,
    store,
    view,
    zeros,
)
from tilequant_kernels.cpu.runtime.atomics import call_pointer
from tilequant_kernels.jit.params import Address
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.numbers import F32
from tilequant_kernels.planning.attention import LARGEST_HEAD

from .params import (
    DECAY,
    PEAK,
    SUMS,
    TOTAL,
    AttentionParams,
    RowBlock,
    place_of,
    row_block,
    saved_state,
    sums_bytes,
    write_result,
)
from .planning import BLOCK_ROWS, CHUNK
from .rows import STEP_BYTES, Step, fetch_row, row_at

# The bytes between rows. Each has a spare cache line, so that a tile's rows share no cache set.
_QUERY, _STATE, _SCORES = 4 * LARGEST_HEAD + 64, SUMS + 4 * LARGEST_HEAD, 4 * CHUNK + 64
# The offsets of these in a task's scratch. The stage comes first.
_QUERIES_AT = LARGEST_HEAD * STEP_BYTES
_STATES_AT = _QUERIES_AT + BLOCK_ROWS * _QUERY
_SCORES_AT = _STATES_AT + BLOCK_ROWS * _STATE
_SEEN_AT = _SCORES_AT + BLOCK_ROWS * _SCORES  # for each row, the first key it sees, and the limit
_EXTENT_AT = _SEEN_AT + BLOCK_ROWS * 16

_HIDDEN, _NO_PEAK = np.float32(-np.inf), np.float32(-F32.largest)  # their difference is not NaN
_One, _OneWord = Vec(float32, 1), Vec(int32, 1)
_UNROLLED = 4

Range = tuple[int, int]  # the first of some keys, and the limit


@inline
def _seen_by(scratch: Address, row: int, rows: int, keys: Range) -> Range:
    """Those of `keys` that any of these rows sees. The limit may be below the first."""
    seen = scratch + _SEEN_AT + 16 * row
    return max(load(int64, seen), keys[0]), min(load(int64, seen + 16 * rows - 8), keys[1])


@inline
def _clear(state: Address, nbytes: int) -> None:
    store(_NO_PEAK, state + PEAK)
    store(np.float32(0), state + TOTAL)
    for at in range(0, nbytes, STEP_BYTES):
        store(zeros(Step), state + SUMS + at)


@routine
def _begin(params: AttentionParams, block: RowBlock, height: int, scratch: Address) -> None:
    """Fill `height` rows, which are whole tiles. Any past the block repeat its last."""
    problem, scale = params.problem, lane(view(filled(_OneWord, params.scale_bits), float32), 0)
    for row in range(height):
        batch, head, position = place_of(params, block, min(row, block.rows - 1))
        query = scratch + _QUERIES_AT + row * _QUERY
        source = row_at(params.q, problem.q, batch, head, position)
        fetch_row(source, problem.size, params.rotation, position, query)
        for step in range(query, query + sums_bytes(params), STEP_BYTES):
            store(load(Step, step) * scale, step)
        _clear(scratch + _STATES_AT + row * _STATE, sums_bytes(params))
        own, seen = params.length - problem.queries + position, scratch + _SEEN_AT + 16 * row
        store(max(own - problem.behind, 0), seen)
        store(min(own + problem.ahead + 1, params.length), seen + 8)


def _micro_kernel(nr: int, mr: int, line_bytes: int, row_bytes: int) -> Callable[..., Tile]:
    """Make `multiply(rows, lines, depth)`: MR rows of `depth` floats, times as many lines of NR."""
    Sums, Line = Vec(float32, nr, mr), Vec(float32, nr)
    has_two_chains = mr <= 2  # so few sums cannot hide the latency of an FMA

    @inline
    def multiply(rows: Address, lines: Address, depth: int) -> Tile:
        sums = other = zeros(Sums)
        for _ in range(depth // _UNROLLED):
            for at in unroll(_UNROLLED):
                sums = add_outer(
                    sums, load(Line, lines + at * line_bytes), rows + 4 * at, row_bytes
                )
                if has_two_chains:
                    sums, other = other, sums
            rows, lines = rows + 4 * _UNROLLED, lines + _UNROLLED * line_bytes
        for at in range(depth % _UNROLLED):
            sums = add_outer(sums, load(Line, lines + at * line_bytes), rows + 4 * at, row_bytes)
        return sums + other if has_two_chains else sums

    return multiply


def _softmax(nr: int) -> Callable[..., None]:
    Line = Vec(float32, nr)

    @inline
    def weigh(scores: Address, keys: Range, seen: Range, state: Address) -> None:
        """Replace one row's scores for `keys`, which are whole lines, by their weights."""
        for key in range(keys[0], min(seen[0], keys[1])):
            store(_HIDDEN, scores + 4 * key)
        for key in range(max(seen[1], keys[0]), keys[1]):
            store(_HIDDEN, scores + 4 * key)
        earlier = load(float32, state + PEAK)
        peaks, totals = filled(Line, earlier), zeros(Line)
        for key in range(keys[0], keys[1], nr):
            peaks = maximum(load(Line, scores + 4 * key), peaks)
        peaks = largest(peaks)
        for key in range(keys[0], keys[1], nr):
            weights = exp2(load(Line, scores + 4 * key) - peaks)
            store(weights, scores + 4 * key)
            totals += weights
        decay = exp2(filled(_One, earlier - lane(peaks, 0)))
        store(lane(peaks, 0), state + PEAK)
        store(fma(decay, load(float32, state + TOTAL), fold(totals, _One)), state + TOTAL)
        store(decay, state + DECAY)

    return weigh


def attend(nr: int, mr: int) -> Task:
    by_keys = _micro_kernel(nr, mr, 4 * nr, _QUERY)
    by_values = _micro_kernel(nr, mr, STEP_BYTES, _SCORES)
    weigh, Sums = _softmax(nr), Vec(float32, nr, mr)

    @routine
    def score(params: AttentionParams, base: int, keys: Range, rows: int, scratch: Address) -> None:
        """`base` is the stored row of key 0, and `keys` begin a panel."""
        for first in range(keys[0], keys[1], nr):
            call_pointer(params.keys.stager, params.keys.weights, (base + first) // nr, scratch)
            for row in range(0, rows, mr):
                low, high = _seen_by(scratch, row, mr, (first, min(first + nr, keys[1])))
                if low < high:
                    sums = by_keys(
                        scratch + _QUERIES_AT + row * _QUERY, scratch, params.problem.size
                    )
                    store(
                        sums, scratch + _SCORES_AT + row * _SCORES + 4 * (first - keys[0]), _SCORES
                    )

    @routine
    def weigh_rows(keys: Range, rows: int, scratch: Address) -> None:
        for first in range(0, rows, mr):
            low, high = _seen_by(scratch, first, mr, keys)
            lines = low - (low - keys[0]) % nr, high + (keys[0] - high) % nr
            for row in range(first, first + mr * (low < high)):
                scores = scratch + _SCORES_AT + row * _SCORES - 4 * keys[0]
                state = scratch + _STATES_AT + row * _STATE
                weigh(scores, lines, _seen_by(scratch, row, 1, keys), state)

    @routine
    def mix(params: AttentionParams, base: int, keys: Range, rows: int, scratch: Address) -> None:
        """It stops at the block's last key. Rows past a buffer's length may hold NaN."""
        (first, limit), extent = _seen_by(scratch, 0, rows, keys), scratch + _EXTENT_AT
        store(base + first, extent)
        store(base + limit, extent + 8)
        for step in range(sums_bytes(params) // STEP_BYTES):
            store(step, extent + 16)
            call_pointer(params.values.stager, params.values.weights, extent, scratch)
            for row in range(0, rows, mr):
                low, high = _seen_by(scratch, row, mr, keys)
                weights = scratch + _SCORES_AT + row * _SCORES + 4 * (low - keys[0])
                state, lines = (
                    scratch + _STATES_AT + row * _STATE,
                    scratch + (low - first) * STEP_BYTES,
                )
                for column in range(0, STRAND * (low < high), nr):
                    held = state + SUMS + step * STEP_BYTES + 4 * column
                    sums = by_values(weights, lines + 4 * column, high - low)
                    sums = add_outer(sums, load(Sums, held, _STATE), state + DECAY, _STATE)
                    store(sums, held, _STATE)

    @inline
    def task(params: AttentionParams, number: int, scratch: Address) -> None:
        block, span = row_block(params, number // params.spans), number % params.spans
        rows = (block.rows + mr - 1) // mr * mr
        _begin(params, block, rows, scratch)
        key_base, value_base = block.matrix * params.keys.pitch, block.matrix * params.values.pitch
        low, high = _seen_by(scratch, 0, rows, (0, params.length))
        start = low - (key_base + low) % nr + span * params.span
        stop = high if span + 1 == params.spans else min(start + params.span, high)
        for first in range(start, stop, CHUNK):
            keys = first, min(first + CHUNK, stop)
            score(params, key_base, keys, rows, scratch)
            weigh_rows(keys, rows, scratch)
            mix(params, value_base, keys, rows, scratch)
        for row in range(block.rows):
            state = scratch + _STATES_AT + row * _STATE
            if params.spans == 1:
                write_result(params, block, row, state)
            else:
                copy_bytes(saved_state(params, block, span, row), state, SUMS + sums_bytes(params))

    return task


def merge_spans() -> Task:
    """A task adds up one row block's states, in the order of their spans."""

    @inline
    def merge(params: AttentionParams, number: int, state: Address) -> None:
        block = row_block(params, number)
        for row in range(block.rows):
            _clear(state, sums_bytes(params))
            peak, total = _NO_PEAK, np.float32(0)
            for span in range(params.spans):
                peak = max(peak, load(float32, saved_state(params, block, span, row) + PEAK))
            for span in range(params.spans):
                part = saved_state(params, block, span, row)
                share = lane(exp2(load(_One, part + PEAK) - peak), 0)
                total += share * load(float32, part + TOTAL)
                for at in range(SUMS, SUMS + sums_bytes(params), STEP_BYTES):
                    store(fma(load(Step, part + at), share, load(Step, state + at)), state + at)
            store(total, state + TOTAL)
            write_result(params, block, row, state)

    return merge
