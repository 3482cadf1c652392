"""A product in double precision, as both back ends take it."""

from typing import NamedTuple

import numpy as np

from .problem import Problem


class Batches(NamedTuple):
    """Each multiplies `m` consecutive rows of `x` by one matrix, of `height` stored rows.

    table  int64 [batches, 2]: the first of those rows of `x`, and the matrix's number
    """

    table: np.ndarray
    m: int
    height: int
    transposed: bool

    @staticmethod
    def of(problem: Problem) -> "Batches":
        height = problem.k if problem.transposed else problem.n
        if (grouping := problem.grouping) is None:
            return Batches(np.zeros((1, 2), np.int64), problem.m, height, problem.transposed)
        shape, m = grouping.shape, 1
        strides = np.array([grouping.x_strides, grouping.w_strides], np.int64).T
        if strides[-1].tolist() == [1, 0]:  # the last axis runs along rows that share a matrix
            shape, m, strides = shape[:-1], shape[-1], strides[:-1]
        places = np.indices(shape, np.int64).reshape(len(shape), -1).T
        return Batches(places @ strides, m, height, problem.transposed)
