"""Float32 `x` on the tensor cores, as three bfloat16 terms, against float64."""

import numpy as np
import pytest

import tilequant as tq
from gpu_support import ALL_FORMATS, assert_product, gaussian, product_tiled_so, ragged_columns
from support import quantized_like
from tilequant_kernels.cuda.gemm import planning

pytestmark = pytest.mark.gpu

each_kernel = pytest.mark.parametrize("m", [5, 40])
both_planners = pytest.mark.usefixtures("both_planners")


def product(x, w, **options):
    on_gpu = w.to("cuda").T
    assert tq.explain(x, on_gpu).kernel == "mma.sync"
    return tq.matmul(x, on_gpu, **options)


@pytest.mark.parametrize("name", ALL_FORMATS)
def test_every_format_in_the_first_and_the_last_tiling(name):
    format = ALL_FORMATS[name]
    w = quantized_like(gaussian(555, ragged_columns(format, 1181)) * 0.05, format)
    x, bias = gaussian(43, w.shape[1], seed=1), gaussian(555, seed=2)
    plan = tq.explain(x, (on_gpu := w.to("cuda")).T)
    small_m, *_, large_m = planning.mma_sync_tilings(plan.device, plan.scheme, plan.problem)
    for tiling in small_m, large_m:
        assert_product(product_tiled_so(tiling, plan, x, on_gpu, bias), x, w, bias)


@each_kernel
@both_planners
def test_every_bit_of_x_counts_at_any_size(m):
    w = tq.from_parts("int8", np.eye(70, dtype=np.int8), np.ones(70))
    x = gaussian(m, 70) * np.float32(2) ** np.linspace(-90, 125, m, dtype=int)[:, None]
    np.testing.assert_array_equal(product(x.astype("f"), w), x.astype("f"))


@each_kernel
@both_planners
@pytest.mark.parametrize("name", ["int8", "q4_1", "nf4"])
def test_the_longest_sum_of_like_terms(name, m):
    k = planning.LONGEST_K["float32"]
    w, x = tq.quantize(np.full((3, k), 0.1, "f"), name), np.full((m, k), 0.3, "f")
    expected = k * float(x[0, 0]) * float(w.dequantize()[0, 0])
    np.testing.assert_allclose(product(x, w), expected, rtol=1e-5)


@each_kernel
@both_planners
def test_special_values_stay_in_their_rows(m):
    w, x = tq.quantize(np.ones((9, 70)), "int8"), np.ones((m, 70), "f")
    x[1, 69], x[2, 0], x[3, 5] = np.nan, np.inf, np.uint32(0x7F800001).view("f")
    np.testing.assert_allclose(product(x, w)[:5, 0], [70, np.nan, np.inf, np.nan, 70], rtol=1e-5)


@each_kernel
@both_planners
@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "nf4"])
def test_weights_and_x_far_from_one(name, m):
    for weight, activation in [(1e12, 1e-20), (1e-12, 1e20), (1e-12, 1e-12), (1e12, 1e12)]:
        w, x = tq.quantize(gaussian(64, 256) * weight, name), gaussian(m, 256, seed=1) * activation
        assert_product(x @ w.to("cuda").T, x, w)
