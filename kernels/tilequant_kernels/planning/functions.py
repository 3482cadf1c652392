"""The constants of the nonlinearities, which both back ends compute by the same formulas."""

import math
from collections.abc import Callable

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

LOG2_E = np.float32(math.log2(math.e))
# GELU's usual approximation is `x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x))`.
GELU_LINEAR = np.float32(math.sqrt(8 / math.pi))
GELU_CUBIC = np.float32(0.044715 * math.sqrt(8 / math.pi))
_FAR_TAIL = 15  # standard deviations, beyond which the probability underflows


def fitted(exact: Callable[[float], float], degree: int, *domain: float) -> tuple[np.float32, ...]:
    """The polynomial through `exact` at Chebyshev's nodes, nearly the best. Highest power first."""
    series = Chebyshev.interpolate(np.vectorize(exact), degree, domain).convert(kind=Polynomial)
    return tuple(map(np.float32, series.coef[::-1]))


def _tail_exponent(t: float) -> float:
    x = 3 / t - 3
    return math.log2(math.erfc(x / math.sqrt(2)) / 2 / t) + x * x / 2 * math.log2(math.e)


# With `t = 3 / (3 + |x|)`, the normal distribution's tail is `t * exp(-x * x / 2) * 2**this(t)`.
# That keeps its relative accuracy, which `(1 + erf) / 2` would lose.
TAIL_CORRECTION = fitted(_tail_exponent, 8, 3 / (3 + _FAR_TAIL), 1)
