"""On the CPU, `activations="int8"` is as exact as ggml's scale for every 32 values, or more."""

import numpy as np
import pytest

import tilequant as tq
from support import (
    EVERY_FORMAT,
    INT8_TOLERANCE,
    assert_as_exact_as_q8_0,
    assert_close,
    assert_same,
    columns_for,
    gaussian,
    quantized,
    reference_product,
    with_outliers,
)

# Under any other format `x` stays float32.
ROUNDED = [name for name, format in EVERY_FORMAT.items() if format.scheme.codes().as_bytes]


@pytest.mark.parametrize("name", ROUNDED)
def test_outliers_cost_no_more_than_under_q8_0(name):
    w, x = quantized(name, 150, columns_for(name, 700)), with_outliers(53, columns_for(name, 700))
    assert tq.explain(x, w.T, activations="int8").activations == "int8"
    y = tq.matmul(x, w.T, activations="int8")
    assert_as_exact_as_q8_0(y, x, w)
    for m in (1, 2, 11):
        assert_same(tq.matmul(x[:m], w.T, activations="int8"), y[:m])


def test_routed_and_grouped_products_round_alike():
    w, x, routes = quantized("q4_0", 2, 150, 704), with_outliers(70, 704), np.arange(70) // 64
    routed = tq.routed_matmul(x, w.mT, routes[:, None], activations="int8")[:, 0]
    assert_same(tq.grouped_matmul(x, w.mT, [64, 70], activations="int8"), routed)
    for expert in (0, 1):
        rows = routes == expert
        assert_as_exact_as_q8_0(routed[rows], x[rows], w[expert])


@pytest.mark.parametrize("name", ["int8", "int4", "q4_0", "q6_k"])
def test_an_outlier_touches_only_its_own_32_columns(name):
    values = gaussian(64, 1024)
    values[:, 32:64] = 0
    w, x = tq.quantize(values, name), gaussian(4, 1024, seed=1)
    x[:, 40] = 1e6
    assert_close(tq.matmul(x, w.T, activations="int8"), reference_product(x, w), INT8_TOLERANCE)
