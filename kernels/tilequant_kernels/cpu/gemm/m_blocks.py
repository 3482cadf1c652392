"""A product is a list of segments: runs of result rows that share a matrix and a range of K."""

from typing import NamedTuple

import numpy as np

from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.planning.problem import Grouping, Problem


class MBlock(NamedTuple):
    """`rows` rows, from `position` in the product's order.

    first      where the result's first column lies on the weights' output axis
    low, high  the range of the weights' other axis that is summed
    shift      that axis's index, less the column of `x` that it meets
    matrix     which of the stack, for its bias
    records    how many records come before the segment's own
    """

    position: int
    rows: int
    first: int
    low: int
    high: int
    shift: int
    matrix: int
    x_blocks: int


class Schedule(NamedTuple):
    """int64 arrays. `order` and `sources` give each position's row of the result and of `x`."""

    m_blocks: np.ndarray
    order: np.ndarray | None = None
    sources: np.ndarray | None = None
    blanks: np.ndarray | None = None


def _strided(grouping: Grouping, strides: tuple[int, ...]) -> np.ndarray:
    offsets = np.zeros(1, np.int64)
    for size, stride in zip(grouping.shape, strides, strict=True):
        offsets = (offsets[:, None] + np.arange(size) * stride).reshape(-1)
    return offsets


def _matrices(grouping: Grouping, table: np.ndarray, m: int) -> np.ndarray:
    """Each result row's matrix, or a negative number."""
    if grouping.kind == "routes":
        return table.reshape(-1)
    if grouping.kind == "row ends":
        superblocks = np.searchsorted(table, np.arange(m), side="right")
        return np.where(superblocks < len(table), superblocks, -1)
    return _strided(grouping, grouping.w_strides)


def schedule(problem: Problem, table: np.ndarray, most_rows: int) -> Schedule:
    """Segments have at most `most_rows` rows. `table` is the listing's, and has been checked."""
    grouping, counts = problem.grouping, np.array([problem.m])
    rest: tuple[np.ndarray, ...] = ()
    if grouping is not None:
        matrices = _matrices(grouping, table, problem.m)
        counts, order = np.bincount(matrices + 1, minlength=1), np.argsort(matrices, kind="stable")
        blanks, order, counts = order[: counts[0]], order[counts[0] :], counts[1:]
        rest = order, _strided(grouping, grouping.x_strides)[order], blanks

    pieces = -(-counts // most_rows)
    matrix = np.repeat(np.arange(len(counts)), pieces)
    done = (np.arange(len(matrix)) - (pieces.cumsum() - pieces)[matrix]) * most_rows
    rows, zeros = np.minimum(counts[matrix] - done, most_rows), np.zeros_like(matrix)
    if problem.is_k_grouped:
        first, low, high, shift = zeros, np.append(0, table)[matrix], table[matrix], zeros
    elif problem.transposed:
        first, low, high, shift = zeros, *(problem.k * (matrix + at) for at in (0, 1, 0))
    else:
        first, low, high, shift = matrix * problem.n, zeros, zeros + problem.k, zeros
    sizes = rows * (-(-high // STRAND) - low // STRAND)
    fields = rows.cumsum() - rows, rows, first, low, high, shift, matrix, sizes.cumsum() - sizes
    # A last, empty segment says where the records end.
    end = (0,) * (len(fields) - 1) + (sizes.sum(),)
    return Schedule(np.vstack([np.column_stack(fields), end]).astype(np.int64), *rest)
