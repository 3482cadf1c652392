"""Floats and integers of unusual widths on a GPU, against the CPU and float64."""

import numpy as np
import pytest

import tilequant as tq
from gpu_support import BFLOAT16, TOLERANCES, assert_product, gaussian, same_parts, to_device
from small_numbers import COMPILED, every_value, hard_cases
from support import assert_close, reference_product
from tilequant import Format
from transformer_support import attention_reference

gpu, portable = pytest.mark.gpu, pytest.mark.portable
F16, F32 = np.float16, np.float32
FORMATS = {
    **COMPILED,
    "e1m1": Format("e1m1", "row", "f32"),
    "e0m7": Format("e0m7", 32, "f16"),
    "e5m1": Format("e5m1", 32, "f32"),
    "q7f": Format("q7f", 128, "f16"),
}


@portable
@pytest.mark.parametrize(
    "value", [pytest.param(one, marks=[gpu] * (one != "e3m0")) for one in FORMATS]
)
def test_encoding_and_decoding_match_the_cpu(value):
    top = every_value(value).max()
    x = np.resize(hard_cases(value).clip(-top, top), (16, 100))
    x[:, ::16] = top  # which makes the scales one, and so keeps the ties
    host, encoded = tq.quantize(x, FORMATS[value]), tq.quantize(to_device(x), FORMATS[value])
    assert same_parts(encoded, host)
    np.testing.assert_array_equal(host.to("cuda").dequantize().copy_to_host(), host.dequantize())


@portable
def test_stochastic_rounding_gives_the_cpus_bytes():
    x, options = gaussian(5, 100), {"method": "stochastic", "rng": 1}
    encoded = tq.quantize(to_device(x), "int4", **options)
    assert encoded.device == "cuda:0"
    assert same_parts(encoded, tq.quantize(x, "int4", **options))


@gpu
@pytest.mark.parametrize(("m", "dtype"), [(1, F16), (1, F32), (130, F16), (130, BFLOAT16)])
@pytest.mark.parametrize("value", FORMATS)
def test_products(value, m, dtype, both_planners):
    x, w = gaussian(m, 300, seed=1, dtype=dtype), tq.quantize(gaussian(70, 300), FORMATS[value])
    assert_product(x @ w.to("cuda").T, x, w)


@gpu
@pytest.mark.parametrize("value", ["e3m0", "e2m2", "q3s"])
def test_products_across_the_blocks(value):
    x, w = gaussian(40, 70, seed=1, dtype=F16), tq.quantize(gaussian(70, 300), FORMATS[value])
    assert_product(x @ w.to("cuda"), x, w.T)


@gpu
@pytest.mark.parametrize("dtype", [F16, BFLOAT16, F32])
def test_levels_far_below_the_largest_are_not_lost(dtype):
    values = np.copysign(2.0 ** np.rint(gaussian(32, 128)), gaussian(32, 128, seed=2))
    w, x = tq.from_parts(FORMATS["e7m0"], values, np.ones((32, 4))), gaussian(20, 128, dtype=dtype)
    assert_product(x @ w.to("cuda").T, x, values)


@gpu
def test_fp8_activations(monkeypatch):
    from tilequant_kernels.cuda.gemm import planning

    if tq.devices()[1].capability != 90:
        pytest.skip("needs wgmma")
    monkeypatch.setattr(
        planning, "microseconds", lambda *all: not getattr(all[3].config, "x_type", 0)
    )
    x, w = gaussian(130, 256, seed=1, dtype=F16), tq.quantize(gaussian(70, 256), FORMATS["e3m0"])
    moved = w.to("cuda")
    assert tq.explain(x, moved.T, activations="fp8").activations == "fp8"
    assert_close(tq.matmul(x, moved.T, activations="fp8"), reference_product(x, w), 4e-2)


@gpu
@pytest.mark.parametrize("value", ["e3m0", "e7m0"])
def test_buffers_and_attention(value):
    q, *new = (gaussian(2, 20, 64, seed=seed, dtype=F16) for seed in range(3))
    k, v = (tq.Buffer(FORMATS[value], (2, 32, 64), device="cuda") for _ in new)
    got = tq.attention(q, k, v, append=new, causal=True)
    assert same_parts(k.tensor, tq.quantize(new[0], FORMATS[value]))
    expected = attention_reference(q, k.tensor, v.tensor, causal=True)
    assert_close(got, expected, TOLERANCES["float16"])
