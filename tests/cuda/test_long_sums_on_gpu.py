"""Like terms all round the same way, so their errors add up where those of random ones cancel."""

import numpy as np
import pytest

import tilequant as tq
from support import assert_close, gaussian, quantized, reference_product

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 1e-3)])
@pytest.mark.parametrize("name", ["q4_0", "int8"])
@pytest.mark.parametrize(("m", "n"), [(1, 3), (25, 3), (300, 200)])
def test_a_million_like_terms(m, n, name, dtype, tolerance):
    k = 1 << 20
    row, x = tq.quantize(np.full((1, k), 0.1, "f"), name), np.full((m, k), 0.3, dtype)
    expected = k * float(x[0, 0]) * float(row.dequantize()[0, 0])
    np.testing.assert_allclose(x @ row[[0] * n].to("cuda").T, expected, rtol=tolerance)


@pytest.mark.parametrize("k", [16384, 16448, 40000])
def test_sums_that_end_at_and_after_a_carry(k):
    w, x = quantized("int8", 70, k), gaussian(31, k, seed=1)
    assert_close(x @ w.to("cuda").T, reference_product(x, w))
