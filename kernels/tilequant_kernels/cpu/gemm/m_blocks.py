"""A product is a list of segments: runs of result rows that share a matrix and a range of K."""

from typing import NamedTuple

import numpy as np

from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.planning.problem import Listing, Problem


class Segment(NamedTuple):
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
    records: int


class Schedule(NamedTuple):
    """int64 arrays. `order` and `sources` give each position's row of the result and of `x`."""

    segments: np.ndarray
    order: np.ndarray | None = None
    sources: np.ndarray | None = None
    blanks: np.ndarray | None = None


def _strided(listing: Listing, strides: tuple[int, ...]) -> np.ndarray:
    offsets = np.zeros(1, np.int64)
    for size, stride in zip(listing.shape, strides, strict=True):
        offsets = (offsets[:, None] + np.arange(size) * stride).reshape(-1)
    return offsets


def _matrices(listing: Listing, table: np.ndarray, m: int) -> np.ndarray:
    """Each result row's matrix, or a negative number."""
    if listing.kind == "routes":
        return table.reshape(-1)
    if listing.kind == "row ends":
        groups = np.searchsorted(table, np.arange(m), side="right")
        return np.where(groups < len(table), groups, -1)
    return _strided(listing, listing.w_strides)


def schedule(problem: Problem, table: np.ndarray, most_rows: int) -> Schedule:
    """Segments have at most `most_rows` rows. `table` is the listing's, and has been checked."""
    listing, counts = problem.listing, np.array([problem.m])
    rest: tuple[np.ndarray, ...] = ()
    if listing is not None:
        matrices = _matrices(listing, table, problem.m)
        counts, order = np.bincount(matrices + 1, minlength=1), np.argsort(matrices, kind="stable")
        blanks, order, counts = order[: counts[0]], order[counts[0] :], counts[1:]
        rest = order, _strided(listing, listing.x_strides)[order], blanks

    pieces = -(-counts // most_rows)
    matrix = np.repeat(np.arange(len(counts)), pieces)
    done = (np.arange(len(matrix)) - (pieces.cumsum() - pieces)[matrix]) * most_rows
    rows, zeros = np.minimum(counts[matrix] - done, most_rows), np.zeros_like(matrix)
    if problem.cuts_depth:
        first, low, high, shift = zeros, np.append(0, table)[matrix], table[matrix], zeros
    elif problem.across:
        first, low, high, shift = zeros, *(problem.k * (matrix + at) for at in (0, 1, 0))
    else:
        first, low, high, shift = matrix * problem.n, zeros, zeros + problem.k, zeros
    sizes = rows * (-(-high // STRAND) - low // STRAND)
    fields = rows.cumsum() - rows, rows, first, low, high, shift, matrix, sizes.cumsum() - sizes
    # A last, empty segment says where the records end.
    end = (0,) * (len(fields) - 1) + (sizes.sum(),)
    return Schedule(np.vstack([np.column_stack(fields), end]).astype(np.int64), *rest)
