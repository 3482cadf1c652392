"""Cuts a product's rows into M blocks, as its plan says. The loop nests know only these blocks."""

from typing import NamedTuple

import numpy as np

from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.layout.axes import M
from tilequant_kernels.planning.plan import tile_size
from tilequant_kernels.planning.problem import PADDING, Grouping

from .plan import CpuPlan

_NO_TABLE = np.zeros(0, np.int64)


class MBlock(NamedTuple):
    """Up to MC rows of the result that share a matrix and a range of K.

    position, rows   where they start in the sorted order, and how many there are
    matrix           which of the stack, for its bias
    n_start          where the result's first column lies on the weights' output axis
    k_start, k_stop  the range of the weights' other axis that is summed
    x_shift          index `i` on that axis meets column `i - x_shift` of `x`
    staged_x_panels  how many of its panels of `x` go to the staged micro-kernel
    x_blocks         how many blocks of packed `x` come before its own
    """

    position: int
    rows: int
    matrix: int = 0
    n_start: int = 0
    k_start: int = 0
    k_stop: int = 0
    x_shift: int = 0
    staged_x_panels: int = 0
    x_blocks: int = 0


class Schedule(NamedTuple):
    """int64 arrays. Only a grouped product has the last three.

    m_blocks        a row for each `MBlock`
    x_block_starts  each one's `x_blocks`, and then the total
    order, sources  each sorted position's row of the result, and of `x`
    padding_rows    the result's rows that have no matrix, and are zeros
    """

    m_blocks: np.ndarray
    x_block_starts: np.ndarray
    order: np.ndarray | None = None
    sources: np.ndarray | None = None
    padding_rows: np.ndarray | None = None


def _strided(grouping: Grouping, strides: tuple[int, ...]) -> np.ndarray:
    offsets = np.zeros(1, np.int64)
    for size, stride in zip(grouping.shape, strides, strict=True):
        offsets = (offsets[:, None] + np.arange(size) * stride).reshape(-1)
    return offsets


def _matrix_of_each_row(grouping: Grouping, table: np.ndarray, m: int) -> np.ndarray:
    if grouping.kind == "routes":
        return table.reshape(-1)
    if grouping.kind == "row ends":
        groups = np.searchsorted(table, np.arange(m), side="right")
        return np.where(groups < len(table), groups, PADDING)
    return _strided(grouping, grouping.w_strides)


def schedule(plan: CpuPlan, gap: int, table: np.ndarray = _NO_TABLE) -> Schedule:
    """`gap` stored rows lie between a stack's matrices. `table` has checked routes or ends."""
    problem, mc = plan.problem, tile_size(plan, "task", M)
    counts = np.array([problem.m])
    sorting: tuple[np.ndarray, ...] = ()
    if grouping := problem.grouping:
        matrices = _matrix_of_each_row(grouping, table, problem.m)
        counts, order = np.bincount(matrices + 1, minlength=1), np.argsort(matrices, kind="stable")
        padding_rows, order, counts = order[: counts[0]], order[counts[0] :], counts[1:]
        sorting = order, _strided(grouping, grouping.x_strides)[order], padding_rows

    blocks = -(-counts // mc)
    matrix = np.repeat(np.arange(len(counts)), blocks)
    rows_before = (np.arange(len(matrix)) - (blocks.cumsum() - blocks)[matrix]) * mc
    rows = np.minimum(counts[matrix] - rows_before, mc)
    n_start = k_start = x_shift = np.zeros_like(matrix)
    if problem.is_k_grouped:
        k_start, k_stop = np.append(0, table)[matrix], table[matrix]
    elif problem.transposed:  # the stack's matrices follow one another along the summed axis
        k_start = x_shift = matrix * (problem.k + gap)
        k_stop = k_start + problem.k
    else:
        n_start, k_stop = matrix * (problem.n + gap), k_start + problem.k
    starts = np.append(0, (rows * (-(-k_stop // STRAND) - k_start // STRAND)).cumsum())
    columns = MBlock._make(
        [
            rows.cumsum() - rows, rows, matrix, n_start, k_start, k_stop, x_shift,
            plan.staged_x_panels(rows), starts[:-1],
        ]
    )  # fmt: skip
    return Schedule(np.column_stack(columns).astype(np.int64), starts, *sorting)
