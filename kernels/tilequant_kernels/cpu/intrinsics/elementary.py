"""Exponentials and the normal distribution, on tiles of float32. Both keep NaN."""

import math
from collections.abc import Callable

import numpy as np
from numba.types import float32, int32

from tilequant_kernels.codec.encode.rounding import MAGNITUDE, ROUNDER
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.planning.functions import LOG2_E, TAIL_CORRECTION, fitted

from .njit import inline
from .primitives import Tile
from .vec import above, fma, view


def _polynomial(coefficients: tuple[np.float32, ...]) -> Callable[..., Tile]:
    first, second, rest, count = *coefficients[:2], coefficients[2:], len(coefficients) - 2

    @inline
    def evaluate(x: Tile) -> Tile:
        total = fma(x, first, second)
        for index in unroll(count):
            total = fma(total, x, rest[index])
        return total

    return evaluate


# Fitting the slope of the chord from zero keeps the powers of whole numbers exact.
_chord_slope = _polynomial(
    fitted(lambda x: math.expm1(x * math.log(2)) / x if x else math.log(2), 4, -0.5, 0.5)
)
_tail_correction = _polynomial(TAIL_CORRECTION)


@inline
def exp2(x: Tile) -> Tile:
    """Within 3e-7. It is zero from -126.5 down, and infinity from 127.5 up."""
    x = above(-127.0, x, -127.0, x)
    x = above(x, 128.0, 128.0, x)
    rounded = x + ROUNDER
    fraction, power = x - (rounded - ROUNDER), view(view(rounded, int32) + 127 << 23, float32)
    return fma(_chord_slope(fraction), fraction, 1.0) * power


@inline
def normal_cdf(x: Tile) -> Tile:
    distance = view(view(x, int32) & MAGNITUDE, float32)
    t = 3.0 / (3.0 + distance)
    tail = t * exp2(fma(x * x, -LOG2_E / 2, _tail_correction(t)))
    return above(x, 0.0, 1.0 - tail, tail)
