"""Products on the FP8 and int8 tensor cores, against float64."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilequant as tq
from gpu_support import (
    ALL_FORMATS,
    BFLOAT16,
    assert_product,
    gaussian,
    product_tiled_so,
    ragged_columns,
)
from tilequant_kernels.cuda.gemm import planning
from tilequant_kernels.cuda.gemm.configs import SmallMConfig
from tilequant_kernels.cuda.gemm.dequant.eligible_8bit import conversion_to_8bit

pytestmark = pytest.mark.gpu

TOLERANCES = {"int8": 1.2e-2, "fp8": 4e-2}
TOPS = {"int8": 127, "fp8": 448}
PAIRS = [
    (name, activations)
    for name, format in ALL_FORMATS.items()
    for activations in TOLERANCES
    if conversion_to_8bit(format.scheme, activations)
]
each_rounding = pytest.mark.parametrize("activations", TOLERANCES)


@pytest.fixture(autouse=True)
def always_rounded(monkeypatch):
    """Small products would not repay the rounding, so the planner is left no other choice."""
    if tq.devices()[1].isa != "sm_90":
        pytest.skip("needs wgmma")
    every, candidates = planning.wgmma_tilings, planning.tensor_core_tilings

    def rounded_only(device, scheme, problem, rounding=None):
        return (t for t in every(device, scheme, problem, rounding) if t.config.x_type == rounding)

    def without_small_m(*arguments):
        found = list(candidates(*arguments))
        return [one for one in found if not isinstance(one.config, SmallMConfig)] or found

    monkeypatch.setattr(planning, "wgmma_tilings", rounded_only)
    monkeypatch.setattr(planning, "tensor_core_tilings", without_small_m)


def product(x, w, activations, **options):
    on_gpu = w.to("cuda").T
    assert tq.explain(x, on_gpu, activations=activations).activations == activations
    return tq.matmul(x, on_gpu, activations=activations, **options)


def on_the_grid(m, k, activations, dtype=np.float16):
    """Rows that rounding does not change, each at a size of its own."""
    x = np.random.default_rng(1).integers(-15, 16, (m, k)) * 8.0
    x[:, 0] = TOPS[activations]
    return (x * 2.0 ** -(7 + np.arange(m)[:, None] % 5)).astype(dtype)


@pytest.mark.parametrize(("name", "activations"), PAIRS)
def test_every_format_is_within_tolerance(name, activations):
    format = ALL_FORMATS[name]
    heavy_tails = np.random.default_rng(0).standard_t(4, (139, ragged_columns(format, 14331)))
    w = tq.quantize(heavy_tails * 0.05, format)
    x = gaussian(70, w.shape[1], seed=1, dtype=np.float16)
    expected = x.astype(float) @ np.asarray(w, float).T
    error = np.linalg.norm(product(x, w, activations) - expected) / np.linalg.norm(expected)
    assert error < TOLERANCES[activations]


@pytest.mark.parametrize(
    ("name", "activations", "dtype"),
    [
        ("int8", "int8", np.float16),  # a scale for each channel
        ("int4", "int8", BFLOAT16),  # for each group
        ("int4", "fp8", np.float16),
        ("fp8_e5m2", "fp8", np.float16),
        ("fp8_block", "fp8", BFLOAT16),  # for each tile
        ("mxfp4", "fp8", np.float16),  # powers of two within a chunk
    ],
)
def test_weights_that_bytes_hold_lose_nothing(name, activations, dtype):
    for m, n, k in [(33, 7, 96), (300, 555, 1181), (3000, 1500, 256), (40, 64, 20000)]:
        sizes = 2.0 ** (np.arange(n)[:, None] % 3 + np.arange(k) // 128 % 2)
        w, bias = tq.quantize(gaussian(n, k) * sizes / 16, name), gaussian(n, seed=2)
        x = on_the_grid(m, k, activations, dtype)
        assert_product(product(x, w, activations, bias=bias), x, w, bias)


@pytest.mark.parametrize("outline", planning.WGMMA_8BIT_CONFIGS, ids=lambda one: one.block_m)
def test_every_tile_height_with_and_without_stream_k(outline):
    w, x = tq.quantize(gaussian(700, 1181) / 16, "int4"), on_the_grid(500, 1181, "int8")
    plan = tq.explain(x, (on_gpu := w.to("cuda")).T, activations="int8")
    for tiling in planning.wgmma_tilings(plan.device, plan.scheme, plan.problem, "int8"):
        if tiling.config.block_m == outline.block_m:
            assert_product(product_tiled_so(tiling, plan, x, on_gpu), x, w)


@each_rounding
def test_a_long_sum_of_like_terms_keeps_its_last_ones(activations):
    w = tq.quantize(np.ones((16, 16384)), "int8" if activations == "int8" else "fp8_e4m3")
    y = product(np.full((40, 16384), 3, np.float16), w, activations)
    np.testing.assert_allclose(y.astype(float), 3 * 16384, rtol=1e-3)


@each_rounding
def test_special_rows_stay_to_themselves(activations):
    w, x = tq.quantize(gaussian(40, 200), "int4"), gaussian(40, 200, dtype=BFLOAT16)
    clean = product(x, w, activations)
    x[1, 199], x[3, 0], x[5], x[7], x[9] = np.nan, -np.inf, 0, x[7] * 2.0**-80, x[9] * 2.0**80
    y = product(x, w, activations)
    assert not np.isfinite(y[[1, 3]]).any()
    clean[5], clean[7], clean[9] = 0, clean[7] * 2.0**-80, clean[9] * 2.0**80
    np.testing.assert_array_equal(np.delete(y, [1, 3], 0), np.delete(clean, [1, 3], 0))


@pytest.mark.parametrize("size", [2.0**-110, 2.0**120])
def test_weights_of_extreme_size_are_not_narrowed(size):
    w = tq.quantize(gaussian(40, 256) * size, "mxfp4")
    x = (gaussian(40, 256, seed=1) / 64).astype(BFLOAT16)
    assert_product(tq.matmul(x, w.to("cuda").T, activations="fp8"), x, w)


def test_streams_threads_and_graphs_share_no_scratch():
    torch = pytest.importorskip("torch")
    w = tq.quantize(gaussian(200, 544), "int4").to("cuda")
    base = torch.as_tensor(on_the_grid(64, 544, "int8")).cuda()

    def work(seed):
        with torch.cuda.stream(torch.cuda.Stream()):
            inputs = [base.roll(seed + turn, 0) for turn in range(30)]
            for x, y in [(x, tq.matmul(x, w.T, activations="int8")) for x in inputs]:
                assert_product(y.cpu().numpy(), x.cpu().numpy(), w)

    torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    x, graph = torch.zeros_like(base), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = tq.matmul(x, w.T, activations="int8")
    x.copy_(base)
    graph.replay()
    assert_product(y.cpu().numpy(), x.cpu().numpy(), w)
