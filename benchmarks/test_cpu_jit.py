"""What `tilequant.jit` adds to a kernel, and how fast a user's loop reads packed values."""

import numba
import numpy as np
import pytest

import tilequant as tq
from racing import seconds_of
from tilequant import jit

REPEATS = 10_000


@numba.njit(nogil=True)
def product(x, w):
    return x @ w.T


@numba.njit(nogil=True)
def products(x, w):
    total = 0.0
    for _ in range(REPEATS):
        total += (x @ w.T)[0, 0]
    return total


@numba.njit
def by_values(w):
    total = 0.0
    for i in range(w.shape[0]):
        for j in range(w.shape[1]):
            total += jit.value(w, i, j)
    return total


@numba.njit
def by_rows(w):
    total, row = 0.0, np.empty(w.shape[1], np.float32)
    for i in range(len(w)):
        total += jit.row(w, i, row)[0]
    return total


@pytest.fixture(scope="module")
def tiny():
    """The time of so small a product bounds the overhead, and includes making the result."""
    return np.ones((1, 64), np.float32), tq.quantize(np.ones((32, 64)), "q4_0")


def test_tiny_product_inside_njit(benchmark, record, tiny):
    assert products(*tiny) == 64 * REPEATS
    benchmark(products, *tiny)
    record("a tiny product", "tilequant q4_0 inside njit", benchmark.stats["median"] / REPEATS)


@pytest.mark.parametrize("call", [product, product.py_func], ids=["through njit", "in Python"])
def test_tiny_product_from_python(benchmark, record, request, tiny, call):
    assert call(*tiny).sum() == 32 * 64
    benchmark(call, *tiny)
    record(
        "a tiny product", f"tilequant q4_0 {request.node.callspec.id}", benchmark.stats["median"]
    )


@pytest.mark.parametrize("m", [1, 64])
def test_large_product(benchmark, record, m):
    """The same kernel on the same threads, so the two times should agree."""
    random = np.random.default_rng(0)
    x = random.standard_normal((m, 4096), np.float32)
    w = tq.quantize(random.standard_normal((32, 4096)), "q4_0")[np.arange(4096) % 32]
    calls = {"through njit": lambda: product(x, w), "in Python": lambda: x @ w.T}
    assert np.array_equal(*(call() for call in calls.values()))
    benchmark(calls["through njit"])
    turns = [[seconds_of(call) for call in calls.values()] for _ in range(50)]
    for name, seconds in zip(calls, np.median(turns, axis=0), strict=True):
        record(f"{m} x 4096 x 4096", f"tilequant q4_0 {name}", seconds)


@pytest.mark.parametrize("format", ["q4_0", "int8"])
@pytest.mark.parametrize("read", [by_values, by_rows], ids=["value", "row"])
def test_reading(benchmark, record, request, format, read):
    w = tq.quantize(np.random.default_rng(0).standard_normal((1000, 1024)), format)
    dense = w.dequantize(np.float64)
    assert np.isclose(read(w), (dense if read is by_values else dense[:, 0]).sum())
    benchmark(read, w)
    record("reading 1000 x 1024", f"tilequant {format} {read.__name__}", benchmark.stats["median"])
