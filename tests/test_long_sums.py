"""Like terms all round the same way, so their errors add up where those of random ones cancel."""

import numpy as np
import pytest

import tilequant as tq
from support import assert_close, gaussian, quantized, reference_product

K = 1 << 20


def assert_every_value(got, x, w):
    expected = K * float(x.flat[0]) * float(w[:1].dequantize().flat[0])
    np.testing.assert_allclose(got, expected, rtol=1e-5)


@pytest.mark.parametrize("activations", [None, "int8"])
@pytest.mark.parametrize("name", ["q4_0", "int8"])
@pytest.mark.parametrize("m", [1, 3, 25])
def test_a_million_like_terms(m, name, activations):
    w, x = tq.quantize(np.full((3, K), 0.1, "f"), name), np.full((m, K), 0.3, "f")
    assert_every_value(tq.matmul(x, w.T, activations=activations), x, w)


def test_a_million_like_terms_of_a_gradient():
    w, grad = tq.quantize(np.full((K, 32), 0.1, "f"), "q4_0"), np.full((2, K), 0.3, "f")
    assert_every_value(grad @ w, grad, w)


def test_a_million_like_terms_of_a_convolution():
    w = tq.quantize(np.full((2, 16, K // 16), 0.1, "f"), "q4_0")
    x = np.full((1, 17, K // 16), 0.3, "f")
    assert_every_value(tq.conv(x, w), x, w)


@pytest.mark.parametrize("k", [8192, 8224, 16384, 16416, 32768, 40000])
def test_sums_that_end_at_and_after_a_carry(k):
    w, bias = quantized("q4_0", 70, k), gaussian(70)
    for m in (1, 5, 31):
        x = gaussian(m, k, seed=1)
        assert_close(tq.matmul(x, w.T, bias=bias), reference_product(x, w) + bias)
