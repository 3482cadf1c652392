"""A search as both back ends see it: its metrics, and the keys that rank its candidates.

A key is a score and its column in one int64, which is greater for the better candidate:

    bit   63 | 62 .. 31                                | 30 .. 0
          0  | 2**31 ± the score's bits, or 0 for NaN  | MOST_VECTORS - column

No two are equal, so the best `k` do not depend on the order in which threads meet them. Every key
is positive, so a list of zeros is empty.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tilequant_kernels.jit.casts import i64

from .plan import Plan

METRICS = "dot", "cosine", "l2"
DOT, COSINE, L2 = range(len(METRICS))
MOST_VECTORS = (1 << 31) - 1

Planner = Callable[[int, int], Plan]  # for the float32 product of so many queries and vectors

_MIDDLE, _INFINITY_BITS, _NAN_BITS = 1 << 31, 0x7F800000, 0x7FC00000
_ZERO, _ONE, _MINUS_ONE = np.array([0, 1, -1], np.float32)


class SearchProblem(NamedTuple):
    """For each of the `queries`, the best `k` rows of a matrix by one of the `METRICS`."""

    queries: int
    k: int
    metric: int


class Ranking(NamedTuple):
    """A *merit* is a score, negated if less is better. A *term* is what it needs of a norm.

    term_of(metric, squares)                      from the float64 sum of a vector's squares
    merit_of(metric, dot, query_term, row_term)   for cosine and l2. It also takes register tiles.
    key_of(merit, column), merit_in(key)
    result_of(metric, key)                        the score and the column
    """

    term_of: Callable[..., np.float32]
    merit_of: Callable[..., Any]
    key_of: Callable[..., int]
    merit_in: Callable[..., np.float32]
    result_of: Callable[..., tuple[np.float32, int]]


def ranking(jit: Callable, above: Callable, to_bits: Callable, from_bits: Callable) -> Ranking:
    """In one target's words. `above(a, b, c, d)` is `c if a > b else d`."""

    @jit
    def term_of(metric: int, squares: np.float64) -> np.float32:
        if metric == L2 or squares == 0:  # a vector of zeros has a cosine of zero with any other
            return np.float32(squares)
        return np.float32(1 / math.sqrt(squares))

    @jit
    def merit_of(metric: int, dot: Any, query_term: np.float32, row_term: Any) -> Any:
        """Clipped, since rounding could leave a score that has no square root or no arccosine."""
        if metric == L2:
            merit = (dot + dot) - (row_term + query_term)
            return above(merit, _ZERO, _ZERO, merit)
        cosine = dot * row_term * query_term
        clipped = above(cosine, _ONE, _ONE, above(_MINUS_ONE, cosine, _MINUS_ONE, cosine))
        return clipped + cosine * _ZERO  # a sum that overflowed gives NaN, not one

    @jit
    def key_of(merit: np.float32, column: int) -> int:
        magnitude = i64(to_bits(merit)) & _MIDDLE - 1
        rank = _MIDDLE - magnitude if merit < _ZERO else _MIDDLE + magnitude
        return (0 if magnitude > _INFINITY_BITS else rank << 31) + MOST_VECTORS - column

    @jit
    def merit_in(key: int) -> np.float32:
        signed = (key >> 31) - _MIDDLE
        magnitude = np.float32(from_bits(min(abs(signed), _NAN_BITS)))
        return -magnitude if signed < 0 else magnitude

    @jit
    def result_of(metric: int, key: int) -> tuple[np.float32, int]:
        merit = merit_in(key)
        return abs(merit) if metric == L2 else merit, MOST_VECTORS - (key & MOST_VECTORS)

    return Ranking(term_of, merit_of, key_of, merit_in, result_of)
