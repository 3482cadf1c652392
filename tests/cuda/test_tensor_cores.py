"""The mma.sync and wgmma kernels, against float64."""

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
    same_parts,
    to_device,
)
from random_products import KINDS, Case
from support import quantized_like
from tilequant.ops.dispatch import strategies
from tilequant_kernels.cuda.gemm import planning
from tilequant_kernels.cuda.gemm.configs import MAX_SPLIT_K, LargeMConfig, WgmmaConfig
from tilequant_kernels.storage.base import RangeFlags

pytestmark = pytest.mark.gpu

both_planners = pytest.mark.usefixtures("both_planners")
each_half = pytest.mark.parametrize("dtype", [np.dtype(np.float16), BFLOAT16], ids=str)
each_kernel = pytest.mark.parametrize("m", [5, 13, 40])  # 13 may scale fragments, not sums


@each_half
@each_kernel
@both_planners
@pytest.mark.parametrize("name", ALL_FORMATS)
def test_every_format_at_a_ragged_shape(name, m, dtype):
    format = ALL_FORMATS[name]
    w = quantized_like(gaussian(555, ragged_columns(format, 1181)) * 0.05, format)
    x, bias = gaussian(m, w.shape[1], seed=1, dtype=dtype), gaussian(555, seed=2)
    assert tq.explain(x, w.to("cuda").T).kernel != "plain"
    assert_product(tq.matmul(x, w.to("cuda").T, bias=bias), x, w, bias)


@pytest.mark.parametrize("m", [1, 8, 9, 16, 17, 33, 64, 100, 257, 3000])
@both_planners
def test_every_tile_shape(m):
    for n, k in [(1, 32), (7, 96), (554, 544), (4096, 2880), (20000, 256), (192, 9000)]:
        w, x = tq.quantize(gaussian(n, k), "int4"), gaussian(m, k, seed=1, dtype=np.float16)
        on_gpu = w.to("cuda")
        y = x @ on_gpu.T
        assert_product(y, x, w)
        np.testing.assert_array_equal(x @ on_gpu.T, y)


@pytest.mark.parametrize("number", range(len(planning.WGMMA_CONFIGS)))
@pytest.mark.parametrize("name", ["q8_0", "q6_k"])
def test_every_wgmma_tiling_of_a_wide_format(name, number):
    """The largest have stages of half a chunk, and q8_0's K ends after one such half."""
    w = tq.quantize(gaussian(301, ragged_columns(tq.FORMATS[name], 1568)), name)
    x = gaussian(300, w.shape[1], seed=1, dtype=(np.float16, BFLOAT16)[name == "q6_k"])
    plan = tq.explain(x, (on_gpu := w.to("cuda")).T)
    outline = planning.WGMMA_CONFIGS[number]
    every = planning.wgmma_tilings(plan.device, plan.scheme, plan.problem)
    tilings = [one for one in every if one.config[:4] == outline[:4]]
    assert {one.split_k for one in tilings} == {*range(1, MAX_SPLIT_K + 1)}
    for tiling in tilings:
        assert_product(product_tiled_so(tiling, plan, x, on_gpu), x, w)


@pytest.mark.parametrize("transposed", [False, True])
def test_stream_k_on_few_tiles_and_many_gives_the_same_bits_each_time(transposed):
    """Shares that lie within one tile, that span two, and that precede whole waves."""
    for m, n, k in [(130, 5, 96), (300, 555, 4100), (1100, 4200, 900), (2100, 4200, 128)]:
        w = tq.quantize(gaussian(*(n, k)[:: -1 if transposed else 1]), "int4")
        x, bias = gaussian(m, k, seed=1, dtype=np.float16), gaussian(n, seed=2)
        host, on_gpu = (one.T if transposed else one for one in (w, w.to("cuda")))
        plan = tq.explain(x, on_gpu.T)
        every = planning.wgmma_tilings(plan.device, plan.scheme, plan.problem)
        tiling = next(one for one in every if one.config.stream_k and one.config.block_m == 256)
        y = product_tiled_so(tiling, plan, x, on_gpu, bias)
        assert_product(y, x, host, bias)
        np.testing.assert_array_equal(product_tiled_so(tiling, plan, x, on_gpu, bias), y)


@pytest.mark.parametrize("m", [3, 13])
@pytest.mark.parametrize("name", ["q4_k", "nf4", "u7 book"])
def test_every_tiling_for_few_rows(name, m):
    format = ALL_FORMATS[name]
    w = tq.quantize(gaussian(77, ragged_columns(format, 2950)), format)
    x = gaussian(m, w.shape[1], seed=1, dtype=np.float16)
    plan = tq.explain(x, (on_gpu := w.to("cuda")).T)
    for tiling in planning.small_m_tilings(plan.device, plan.scheme, plan.problem):
        assert_product(product_tiled_so(tiling, plan, x, on_gpu), x, w)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_codebooks_that_share_kernels_keep_their_own_values(dtype):
    values, x = gaussian(300, 512), gaussian(40, 512, seed=1, dtype=dtype)
    for seed in 2, 3, 2:
        levels = np.sort(np.tanh(gaussian(16, seed=seed)))
        format = tq.Format("u4", 64, "f16", codebook=levels)
        w, on_gpu = tq.quantize(values, format), tq.quantize(to_device(values), format)
        assert same_parts(on_gpu, w)
        np.testing.assert_array_equal(np.asarray(on_gpu), w.dequantize())
        for rows in x[:1], x:
            plan = tq.explain(rows, on_gpu.T)
            every = planning.tensor_core_tilings(
                plan.device, plan.scheme, plan.problem, RangeFlags(), None
            )
            for tiling in {one.shared_codebook: one for one in every}.values():
                assert_product(product_tiled_so(tiling, plan, rows, on_gpu), rows, w)


@pytest.mark.parametrize("m", [17, 40, 100])
def test_small_weights_are_read_again_for_each_16_rows(m):
    w, x = tq.quantize(gaussian(555, 544), "int4"), gaussian(m, 544, seed=1, dtype=np.float16)
    plan = tq.explain(x, (on_gpu := w.to("cuda")).T)
    tiling = next(planning.small_m_tilings(plan.device, plan.scheme, plan.problem))
    assert_product(product_tiled_so(tiling, plan, x, on_gpu), x, w)


@pytest.mark.parametrize(
    ("m", "n", "k", "config"),
    [
        (16, 4096, 4096, "SmallMConfig"),
        (64, 4096, 4096, "WgmmaConfig"),  # split along K
        (300, 14336, 1024, "WgmmaConfig"),
        (2048, 4096, 2048, "WgmmaConfig"),  # persistent
    ],
)
def test_real_layers_run_the_plan_that_explain_gives(m, n, k, config):
    if tq.devices()[1].isa != "sm_90":
        pytest.skip("names Hopper's choices")
    w, x = tq.quantize(gaussian(n, k), "int4"), gaussian(m, k, seed=1, dtype=np.float16)
    on_gpu = w.to("cuda")
    assert_product(x @ on_gpu.T, x, w)
    (call,) = on_gpu._storage.prepared_calls.values()
    assert call.plan == tq.explain(x, on_gpu.T)
    assert type(call.plan.config).__name__ == config


@each_half
@each_kernel
@both_planners
@pytest.mark.parametrize("value", ["e2m1", "e2m3", "e3m2", "e4m3", "e5m2", "q8f", "q4f", "q2f"])
def test_every_strategy_reads_every_finite_code_exactly(value, m, dtype):
    format = tq.Format(value, "row", "f32")
    field, count = format.scheme.field, 1 << format.scheme.field.bits
    codes = np.arange(count)[np.isfinite(format.scheme.levels)] - count // 2 * (value[0] == "q")
    in_every_column = codes.take(np.add.outer(np.arange(count), np.arange(64)), mode="wrap")
    w = tq.from_parts(format, in_every_column, np.ones(count))
    on_gpu = w.to("cuda")
    for decode in strategies(field, tq.devices()[1]):
        for first in range(0, 64, m):
            picks = np.eye(64 + m, 64, dtype=dtype)[first : first + m]
            expected = picks.astype(np.float32) @ w.dequantize().T
            got = tq.matmul(picks, on_gpu.T, decode=decode)
            np.testing.assert_array_equal(got.astype(np.float32), expected, decode)


@each_kernel
@both_planners
@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "mxfp8", "q4_0"])
def test_scales_beyond_float16_with_a_lift(name, m):
    for weight, activation in [(1000, 1e-3), (1e5, 1e-3), (1e-4, 1e3)]:
        w = tq.quantize(gaussian(64, 256) * weight, name)
        x = (gaussian(m, 256, seed=1) * activation).astype(np.float16)
        assert_product(x @ w.to("cuda").T, x, w)


@each_kernel
@both_planners
def test_the_ends_of_e8m0(m):
    w = tq.from_parts("mxfp4", np.full((3, 32), 2), np.array([[0], [134], [255]], np.uint8))
    y = np.eye(m, 32, dtype=BFLOAT16) @ w.to("cuda").T
    np.testing.assert_array_equal(y[0].astype(float), [2.0**-127, 128, np.nan])


@each_kernel
@both_planners
@pytest.mark.parametrize("name", ["int4", "q4_1"])
def test_nan_stays_in_its_row(name, m):
    w, x = tq.quantize(gaussian(40, 96), name), gaussian(m, 96, dtype=np.float16)
    x[1, 95], x[3, 0] = np.nan, np.inf
    y = x @ w.to("cuda").T
    assert np.flatnonzero(~np.isfinite(y).all(axis=1)).tolist() == [1, 3]


@pytest.mark.parametrize("number", range(1 + len(planning.LARGE_M_CONFIGS)))
@pytest.mark.parametrize("turn", [0, 1])
def test_the_kernels_for_cards_without_wgmma(number, turn):
    name = ("int4", "fp8_e4m3", "nvfp4", "q5_k")[(number + 2 * turn) % 4]
    dtype = (np.float16, BFLOAT16)[turn]
    w = tq.quantize(gaussian(301, ragged_columns(tq.FORMATS[name], 547)), name)
    x, bias = gaussian(150, w.shape[1], dtype=dtype), gaussian(301, seed=2)
    on_gpu, gpu = w.to("cuda"), tq.devices()[1]
    plan = tq.explain(x, on_gpu.T, target="sm_80")
    tilings = list(planning.mma_sync_tilings(gpu, plan.scheme, plan.problem))
    assert_product(product_tiled_so(tilings[-1 - number], plan, x, on_gpu, bias), x, w, bias)


def test_routes_on_cards_without_wgmma(monkeypatch):
    monkeypatch.setattr(planning, "WGMMA_CAPABILITY", None)
    experts, x = tq.quantize(gaussian(3, 4100, 200), "int4"), gaussian(900, 200, dtype=np.float16)
    routes, on_gpu = np.random.default_rng(0).integers(-1, 3, (900, 2)), experts.to("cuda")
    y = tq.routed_matmul(x, on_gpu.mT, routes)
    (call,) = on_gpu._storage.prepared_calls.values()
    assert isinstance(call.plan.config, LargeMConfig)
    assert not y[routes < 0].any()
    for expert in range(3):
        assert_product(y[routes == expert], x[np.nonzero(routes == expert)[0]], experts[expert])


def test_routes_in_half_stages(monkeypatch):
    monkeypatch.setattr(planning, "WGMMA_CONFIGS", (WgmmaConfig(block_m=256, warpgroups=2),))
    monkeypatch.setattr(planning, "RAGGED_WGMMA_CONFIGS", ())
    experts, x = tq.quantize(gaussian(3, 200, 416), "q8_0"), gaussian(900, 416, dtype=np.float16)
    routes, on_gpu = np.random.default_rng(0).integers(0, 3, (900, 2)), experts.to("cuda")
    y = tq.routed_matmul(x, on_gpu.mT, routes)
    (call,) = on_gpu._storage.prepared_calls.values()
    assert call.plan.config.k_tiles == 1
    for expert in range(3):
        assert_product(y[routes == expert], x[np.nonzero(routes == expert)[0]], experts[expert])


@pytest.mark.parametrize("kind", sorted(set(KINDS)))
@both_planners
def test_random_products(kind):
    for seed in range(100):
        Case(seed, ["int4"], "cuda", [kind]).check()
