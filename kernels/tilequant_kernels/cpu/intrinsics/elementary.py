"""Exponentials and the normal distribution, on tiles of float32. Both keep NaN."""

import math
from collections.abc import Callable

import numpy as np
from numba.types import float32, int32
from numpy.polynomial import Chebyshev, Polynomial

from tilequant_kernels.codec.encode.rounding import MAGNITUDE, ROUNDER
from tilequant_kernels.jit.unroll import unroll

from .njit import inline
from .primitives import Tile
from .vec import above, fma, view

LOG2_E = np.float32(math.log2(math.e))
_FAR_TAIL = 15  # standard deviations, beyond which the probability underflows


def _fitted(exact: Callable[[float], float], degree: int, *domain: float) -> Callable[..., Tile]:
    """Make the polynomial through `exact` at Chebyshev's nodes, which is nearly the best one."""
    series = Chebyshev.interpolate(np.vectorize(exact), degree, domain).convert(kind=Polynomial)
    first, second, *others = map(np.float32, series.coef[::-1])
    rest, count = tuple(others), len(others)

    @inline
    def evaluate(x: Tile) -> Tile:
        total = fma(x, first, second)
        for index in unroll(count):
            total = fma(total, x, rest[index])
        return total

    return evaluate


# Fitting the slope of the chord from zero keeps the powers of whole numbers exact.
_chord_slope = _fitted(
    lambda x: math.expm1(x * math.log(2)) / x if x else math.log(2), 4, -0.5, 0.5
)


@inline
def exp2(x: Tile) -> Tile:
    """Within 3e-7. It is zero from -126.5 down, and infinity from 127.5 up."""
    x = above(-127.0, x, -127.0, x)
    x = above(x, 128.0, 128.0, x)
    rounded = x + ROUNDER
    fraction, power = x - (rounded - ROUNDER), view(view(rounded, int32) + 127 << 23, float32)
    return fma(_chord_slope(fraction), fraction, 1.0) * power


def _tail_exponent(t: float) -> float:
    """What is left of the tail's logarithm without its known decay. It is smooth in `t`."""
    x = 3 / t - 3
    return math.log2(math.erfc(x / math.sqrt(2)) / 2 / t) + x * x / 2 * math.log2(math.e)


_tail_correction = _fitted(_tail_exponent, 8, 3 / (3 + _FAR_TAIL), 1)


@inline
def normal_cdf(x: Tile) -> Tile:
    """The lower tail keeps its relative accuracy, which `(1 + erf) / 2` would lose."""
    distance = view(view(x, int32) & MAGNITUDE, float32)
    t = 3.0 / (3.0 + distance)
    tail = t * exp2(fma(x * x, -LOG2_E / 2, _tail_correction(t)))
    return above(x, 0.0, 1.0 - tail, tail)
