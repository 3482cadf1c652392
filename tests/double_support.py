"""What the tests of float64 products share, on the CPU and on a GPU."""

import numpy as np

from tilequant.tensor import assemble

# The shapes of `x` and of the stored weights, whether those are swapped, and whether on the left.
SHAPES = [
    ((40,), (40,), False, False),
    ((3, 40), (40,), False, False),
    ((40, 3), (40,), False, True),
    ((2, 3, 40), (5, 40), True, False),
    ((2, 40, 3), (5, 40), False, True),
    ((5, 3), (5, 40), True, True),
    ((40,), (2, 5, 40), False, True),
    ((5,), (2, 5, 40), False, False),
    ((2, 1, 1, 40), (3, 5, 40), True, False),
    ((2, 3, 5), (2, 5, 40), False, False),
    ((2, 40, 3), (2, 5, 40), False, True),
    ((0, 40), (5, 40), True, False),
    ((3, 0), (5, 0), True, False),
    ((3, 0), (0, 40), False, False),
]


def doubles(*shape):
    """They use all of float64's bits, so rounding them to float32 anywhere would show."""
    return np.random.default_rng(shape).standard_normal(shape)


def scattered(w):
    """With its columns shuffled, as GPTQ's desc_act leaves them."""
    return assemble(w.fact, w.device, w._read, order=np.random.default_rng(0).permutation(w.fact.k))


def assert_doubles(got, expected):
    assert (got.shape, got.dtype) == (expected.shape, np.float64)
    assert np.linalg.norm(got - expected) <= 1e-14 * np.linalg.norm(expected)
