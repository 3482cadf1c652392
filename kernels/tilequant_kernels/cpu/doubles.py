"""Products in double precision on the CPU, of exactly the values that `dequantize` gives.

A task decodes a few rows of a few hundred columns into L1, as float64, and every row of `x` uses
them there. Tasks own their outputs, and the shapes alone decide where sums are split, so the
number of threads cannot change the result.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba.types import float64

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.jit.params import Address
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.counting import ceil_div, round_up
from tilequant_kernels.planning.doubles import Batches
from tilequant_kernels.storage.column_permutation import ColumnOrder

from .intrinsics.isa import Isa
from .intrinsics.njit import Task, inline
from .intrinsics.primitives import Tile, Vec
from .intrinsics.vec import convert, fold, load, row_of, splat, store, zeros
from .runtime import pool, thread_count
from .runtime.loader import address_of, compiled, pack_params
from .storage.layout import NO_WEIGHTS, PackedWeights
from .storage.matrix import HostMatrix
from .storage.pack import row_decoder

ROWS, COLUMNS, LANES = 4, 256, 8  # of the stage, and of a vector
_PITCH = 8 * COLUMNS
_TASK_ROWS = 32  # a panel
_SPAN_ROWS = 2048  # across the blocks, a task sums at least this many rows
_MOST_PARTIAL_SUMS = 1 << 20
_Line, _Lines, _One = Vec(float64, LANES), Vec(float64, LANES, ROWS), Vec(float64, 1, ROWS)


class DoubleParams(NamedTuple):
    """Each batch multiplies `m` rows of `x` by a matrix of `height` rows.

    table  int64    [batches, 2]: its first row in `x`, and its first stored row
    x      float64  [rows, x_pitch], padded with zeros
    out    float64  [spans, batches, m, out_pitch], which starts as zeros
    """

    weights: PackedWeights
    height: int
    m: int
    batches: int
    span_rows: int
    table: Address
    x: Address
    x_pitch: int
    out: Address
    out_pitch: int


_NO_PARAMS = DoubleParams(NO_WEIGHTS, *[0] * 9)


def _stager(scheme: Scheme, isa: Isa) -> Callable[..., int]:
    """Make `stage(weights, row, count, left, scratch)`, which gives the padded columns staged."""

    @inline
    def put(target: Address, column: int, values: Tile) -> None:
        store(convert(values, float64), target + 8 * column)

    decode = row_decoder(scheme, scheme.field, isa, put)

    @inline
    def stage(weights: PackedWeights, row: int, count: int, left: int, scratch: Address) -> int:
        columns = min(COLUMNS, weights.columns - left)
        steps = (columns + STRAND - 1) // STRAND
        for at in range(ROWS):
            line, first = scratch + at * _PITCH, left // STRAND
            if at < count:
                decode(weights, row + at, first, first + steps, line - 8 * left)
            # Padding may decode to NaN, which a zero in `x` would not cancel.
            for column in range(columns if at < count else 0, steps * STRAND):
                store(np.float64(0), line + 8 * column)
        return steps * STRAND

    return stage


def along_blocks(scheme: Scheme, isa: Isa) -> Task:
    """`x @ w.T`. A task takes a span of the weights' rows."""
    stage = _stager(scheme, isa)

    @inline
    def task(params: DoubleParams, number: int, scratch: Address) -> None:
        span, batch = divmod(number, params.batches)
        x_row = load(np.int64, params.table + 16 * batch)
        top = load(np.int64, params.table + 16 * batch + 8)
        stop = min((span + 1) * params.span_rows, params.height)
        for left in range(0, params.weights.columns, COLUMNS):
            for row in range(span * params.span_rows, stop, ROWS):
                width = stage(params.weights, top + row, stop - row, left, scratch)
                for m in range(params.m):
                    x, sums = params.x + 8 * ((x_row + m) * params.x_pitch + left), zeros(_Lines)
                    for at in range(0, 8 * width, 8 * LANES):
                        sums += load(_Lines, scratch + at, _PITCH) * load(_Line, x + at)
                    out = params.out + 8 * ((batch * params.m + m) * params.out_pitch + row)
                    store(load(_One, out, 8) + fold(sums, _One), out, 8)

    return task


def across_blocks(scheme: Scheme, isa: Isa) -> Task:
    """`x @ w`. A task takes a span of the weights' rows, and one stage's columns."""
    stage = _stager(scheme, isa)

    @inline
    def task(params: DoubleParams, number: int, scratch: Address) -> None:
        part, piece = divmod(number, (params.weights.columns + COLUMNS - 1) // COLUMNS)
        (span, batch), left = divmod(part, params.batches), piece * COLUMNS
        x_row = load(np.int64, params.table + 16 * batch)
        top = load(np.int64, params.table + 16 * batch + 8)
        stop = min((span + 1) * params.span_rows, params.height)
        for row in range(span * params.span_rows, stop, ROWS):
            width = stage(params.weights, top + row, stop - row, left, scratch)
            for m in range(params.m):
                x = splat(_Lines, params.x + 8 * ((x_row + m) * params.x_pitch + row), 8)
                out = params.out + 8 * ((part * params.m + m) * params.out_pitch + left)
                for at in range(0, 8 * width, 8 * LANES):
                    terms, total = load(_Lines, scratch + at, _PITCH) * x, load(_Line, out + at)
                    for index in unroll(ROWS):
                        total += row_of(terms, index)
                    store(total, out + at)

    return task


def multiply(
    matrix: HostMatrix, order: ColumnOrder | None, batches: Batches, x: np.ndarray
) -> np.ndarray:
    """From floats of (..., depth) to float64 of (batches, m, outputs)."""
    count, m, height = len(batches.table), batches.m, batches.height
    if order and not batches.transposed:
        x = x.take(order.columns, axis=-1)
    padded = np.zeros((*x.shape[:-1], round_up(x.shape[-1], STRAND)))
    padded[..., : x.shape[-1]] = x
    if batches.transposed:
        make, outputs, pieces = across_blocks, matrix.columns, ceil_div(matrix.columns, COLUMNS)
        most_spans = max(1, _MOST_PARTIAL_SUMS // (count * m * outputs))
        span_rows = round_up(max(_SPAN_ROWS, ceil_div(height, most_spans)), _TASK_ROWS)
    else:
        make, outputs, pieces, span_rows = along_blocks, height, 1, _TASK_ROWS
    spans = ceil_div(height, span_rows)
    sums = np.zeros((spans if batches.transposed else 1, count, m, round_up(outputs, STRAND)))
    table = batches.table * (1, height + matrix.gap)
    arrays = address_of(padded), padded.shape[-1], address_of(sums), sums.shape[-1]
    params = DoubleParams(matrix.packed, height, m, count, span_rows, address_of(table), *arrays)
    entry = compiled(make, _NO_PARAMS, matrix.scheme, matrix.isa)
    pool.run(entry, pack_params(params), spans * count * pieces, thread_count.count)
    sums = (sums.sum(axis=0) if len(sums) > 1 else sums[0])[..., :outputs]
    return sums.take(order.places, axis=-1) if order and batches.transposed else sums
