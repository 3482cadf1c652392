"""`norm`, `function`, `gate` and `residual` on a GPU, against float64."""

import gc
import weakref

import numpy as np
import pytest

import tilequant as tq
from gpu_support import BFLOAT16, TOLERANCES, gaussian, to_device
from support import CHECKPOINTS, assert_close, assert_same, quantized
from tilequant_kernels.cuda.gemm import planning
from tilequant_kernels.cuda.gemm.configs import WgmmaConfig
from transformer_support import FUNCTIONS, fused_reference

gpu, portable = pytest.mark.gpu, pytest.mark.portable
K, N = 1152, 200


def moved(given):
    if isinstance(given, tuple):
        return moved(given[0]), given[1]
    if isinstance(given, tq.QuantizedTensor):
        return given.to("cuda")
    return to_device(given) if isinstance(given, np.ndarray) else given


def check(a, b, tolerance=None, activations=None, **steps):
    on_gpu = {name: moved(one) for name, one in steps.items()}
    got = tq.matmul(moved(a), moved(b), activations=activations, **on_gpu).copy_to_host()
    assert_close(got, fused_reference(a, b, **steps), tolerance or TOLERANCES[got.dtype.name])
    return got


def every_step(m, gate, dtype=np.float16):
    k, n = gate.shape[-2:]
    return {
        "norm": ((1 + gaussian(k, seed=5) / 4).astype(dtype), 1e-5),
        "function": "silu",
        "gate": gate,
        "residual": gaussian(m, n, seed=2, dtype=dtype),
        "bias": gaussian(n, seed=3),
    }


def pair(name, *shape, gate_name=None):
    return quantized(name, *shape).mT, quantized(gate_name or name, *shape, seed=1).mT


@portable
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_the_plain_kernel_with_host_and_device_arrays(dtype, plain_kernel):
    x, (w, gate) = gaussian(2, 32, dtype=dtype), pair("q4_0", 5, 32, gate_name="q8_0")
    got = check(x, w, **(steps := every_step(2, gate, dtype)))
    assert_same(tq.matmul(x, w.to("cuda"), **steps | {"gate": gate.to("cuda")}), got)


@pytest.mark.parametrize("name", FUNCTIONS)
@portable
def test_a_function_is_exact_at_each_value_even_in_its_tail(name, plain_kernel):
    values = np.float32([*np.linspace(-12, 12, 55), 0, 1e-30, 90, 1e30, -1e30, np.inf, np.nan])
    zeros = tq.quantize(np.zeros((len(values), 32)), "q4_0").to("cuda")
    got = tq.matmul(np.ones(32), zeros.T, bias=values, function=name)
    with np.errstate(all="ignore"):
        expected = FUNCTIONS[name](values.astype(float))
    np.testing.assert_allclose(got, expected, rtol=2e-5, atol=1e-36)
    near = abs(values) < 4
    np.testing.assert_allclose(got[near], expected[near], rtol=2e-6)


@gpu
@pytest.mark.parametrize("step", ["norm", "function", "gate", "residual"])
@pytest.mark.parametrize("m", [1, 70])
def test_each_step_alone(m, step, both_planners):
    w, gate = pair("q4_0", N, K)
    check(gaussian(m, K, dtype=np.float16), w, **{step: every_step(m, gate)[step]})


@gpu
@pytest.mark.parametrize("m", [1, 11, 300])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("q4_0", np.float16),
        ("q4_0", np.float32),
        ("q4_k", BFLOAT16),
        ("int8", np.float16),
        ("nf4", np.float16),
        ("nvfp4", BFLOAT16),
    ],
    ids=str,
)
def test_all_steps_together(m, name, dtype, both_planners):
    w, gate = pair(name, N - 2 * (m == 11), 1280)
    check(gaussian(m, 1280, dtype=dtype), w, **every_step(m, gate, dtype))


@gpu
@pytest.mark.parametrize("kind", ["split", "stream", "three warpgroups", "mma.sync", "int8"])
def test_each_way_of_summing_many_rows(kind, monkeypatch):
    def cost(device, scheme, problem, tiling):
        config = tiling.config
        if not isinstance(config, WgmmaConfig):
            return -config.block_m * (kind == "mma.sync")
        is_wanted = {
            "split": tiling.split_k == 3,
            "stream": config.stream_k,
            "three warpgroups": config.warpgroups == 3,
            "int8": config.x_type,
        }
        return -config.block_m * bool(is_wanted.get(kind))

    monkeypatch.setattr(planning, "microseconds", cost)
    if kind == "mma.sync":
        monkeypatch.setattr(planning, "WGMMA_CAPABILITY", None)
    x, (w, gate), rounds = gaussian(270, K, dtype=np.float16), pair("int4", N, K), kind == "int8"
    # The gate's error and the weights' add up.
    check(x, w, 2 * 1.2e-2 * rounds, "int8" if rounds else None, **every_step(270, gate))


@gpu
@pytest.mark.parametrize("m", [1, 70])
def test_a_gate_in_another_format_or_across_its_blocks(m, both_planners):
    x, (w, gate) = gaussian(m, 256, dtype=np.float16), pair("q4_0", 64, 256, gate_name="q8_0")
    across = quantized("q4_0", 256, 64, seed=2)
    for b, g in (w, gate), (w, across), (across, across):
        check(x, b, **every_step(m, g))


@gpu
@pytest.mark.parametrize("m", [1, 5])
def test_reordered_weights(m):
    w = tq.load(CHECKPOINTS / "vectors" / "gptq-v1-4bit")["layer.weight"]
    for b in w.T, w:
        check(gaussian(m, len(b), dtype=np.float16), b, **every_step(m, b))


@gpu
def test_stacks_vectors_and_weights_on_the_left():
    (stack, gates), f16 = pair("q4_0", 3, 70, 288), np.float16
    steps = {"norm": (gaussian(288), 0.1), "function": "gelu"}
    x = gaussian(2, 1, 5, 288, dtype=f16)
    check(x, stack, gate=gates, residual=gaussian(2, 3, 5, 70), **steps)
    check(x[0, 0, 0], stack[0], gate=gates[0], residual=gaussian(70, dtype=float), **steps)
    check(stack[0].T, x[0, 0].T, function="relu", residual=gaussian(70, 5))
    check(stack[0].T, x[0, 0].T, bias=gaussian(5), residual=gaussian(70, 5, dtype=f16))


@gpu
@pytest.mark.parametrize("m", [1, 3])
@pytest.mark.parametrize("k", [8, 33, 136, 9000, 20000])
def test_a_norm_of_any_length(m, k):
    check(
        gaussian(m, k, dtype=np.float16), quantized("int8", 40, k).T, norm=(gaussian(k, seed=1), 0)
    )


@gpu
@pytest.mark.parametrize("m", [1, 3])
@pytest.mark.parametrize(
    ("dtype", "size"), [(BFLOAT16, 1e-30), (BFLOAT16, 1e30), ("f2", 1e4)], ids=str
)
def test_a_norm_whose_squares_are_beyond_its_dtype(m, dtype, size):
    x = (gaussian(m, K) * np.float32(size)).astype(dtype)
    check(x, quantized("q4_0", N, K).T, norm=((9 * gaussian(K, seed=1)).astype(dtype), 0))


@gpu
@pytest.mark.parametrize("m", [11, 300])
def test_what_is_not_finite_reaches_only_its_own_row(m, both_planners):
    x, (w, gate) = gaussian(m, 1280, dtype=np.float16), pair("q4_0", N, 1280)
    clean, steps = check(x, w, **every_step(m, gate)), every_step(m, gate)
    x[4, 9], x[7, 0], clean[[4, 7]] = np.nan, np.inf, np.nan
    on_gpu = {name: moved(one) for name, one in steps.items()}
    assert_same(tq.matmul(moved(x), moved(w), **on_gpu).copy_to_host(), clean)


@gpu
@pytest.mark.parametrize("gate_name", ["q4_0", "q8_0"])
@pytest.mark.parametrize("m", [1, 20, 200])
def test_experts(gate_name, m):
    x, (experts, gate) = (
        gaussian(m, 288, dtype=np.float16),
        pair("q4_0", 4, 70, 288, gate_name=gate_name),
    )
    routes, bias = np.random.default_rng(0).integers(-1, 4, (m, 3)), gaussian(4, 70)
    every = fused_reference(x, experts, bias=bias[:, None], gate=gate, function="silu")
    expected = every[routes, np.arange(m)[:, None]] * (routes >= 0)[..., None]
    arrays = map(moved, (x, experts, routes))
    got = tq.routed_matmul(*arrays, bias=moved(bias), gate=moved(gate), function="silu")
    assert_close(got.copy_to_host(), expected, TOLERANCES["float16"])


@portable
def test_nothing_to_sum_or_to_give():
    w, residual = quantized("int8", 3, 0).T.to("cuda"), gaussian(2, 3)
    assert_same(
        tq.matmul(np.ones((2, 0)), w, norm=(np.ones(0), 0), gate=w, residual=residual), residual
    )
    w = quantized("q4_0", 3, 32).T.to("cuda")
    assert tq.matmul(np.ones((0, 32)), w, **every_step(0, w)).shape == (0, 3)


@portable
def test_arrays_in_the_wrong_place_are_refused():
    x, w = gaussian(2, 32), quantized("q4_0", 32, 32).T
    with pytest.raises(ValueError, match="Move one"):
        tq.matmul(x, w, gate=w.to("cuda"))
    with pytest.raises(ValueError, match="residual is a ndarray in host memory"):
        tq.matmul(moved(x), moved(w), residual=x)


@gpu
def test_a_gate_is_not_kept_alive():
    x, (w, gate) = gaussian(1, K, dtype=np.float16), map(moved, pair("q4_0", N, K))
    tq.matmul(x, w, gate=gate)
    memory = weakref.ref(gate._storage)
    del gate
    gc.collect()
    assert memory() is None


@gpu
@pytest.mark.parametrize("shift", [0, -3, 40])
@pytest.mark.parametrize("m", [1, 300])
def test_every_input_may_overlap_the_result(m, shift, both_planners):
    torch = pytest.importorskip("torch")
    (w, gate), memory = pair("q4_0", K, K), torch.randn(m * K + 128, device="cuda").half()
    out, x = (memory[at : at + m * K].view(m, K) for at in (64, 64 + shift))
    for weight, a in (memory[72 : 72 + K], x), (memory[:K].clone(), x.clone()):
        steps = {"norm": (weight.cpu().numpy(), 1e-5), "gate": gate, "residual": x.cpu().numpy()}
        expected = fused_reference(a.cpu().numpy(), w, **steps)
        tq.matmul(a, moved(w), norm=(weight, 1e-5), gate=moved(gate), residual=x, out=out)
        assert_close(out.cpu().numpy(), expected, TOLERANCES["float16"])
        memory.normal_()


@gpu
@pytest.mark.parametrize("library", ["torch", "cupy"])
@pytest.mark.parametrize("m", [1, 11])
def test_strided_arrays_of_each_library(library, m):
    xp, (w, gate) = pytest.importorskip(library), pair("q4_0", N, 1280)
    x, steps = gaussian(m, 1280, dtype=np.float16), every_step(m, gate)

    def strided(array):
        on_gpu = xp.asarray(array.repeat(2, -1))
        return (on_gpu.cuda() if library == "torch" else on_gpu)[..., ::2]

    arrays = {name: strided(steps[name]) for name in ("bias", "residual")}
    norm = strided(steps["norm"][0]), 1e-5
    y = tq.matmul(strided(x), moved(w), norm=norm, gate=moved(gate), function="silu", **arrays)
    assert_close(np.array(y.tolist()), fused_reference(x, w, **steps), TOLERANCES["float16"])


@gpu
@pytest.mark.parametrize("m", [1, 300])
def test_a_graph_sees_new_input(m):
    torch = pytest.importorskip("torch")
    (w, gate), graph = map(moved, pair("q4_0", K, K)), torch.cuda.CUDAGraph()
    x, weight = (torch.ones(shape, device="cuda").half() for shape in ((m, K), K))
    with torch.cuda.graph(graph):
        y = tq.matmul(x, w, norm=(weight, 1e-5), gate=gate, function="silu", residual=x)
    x.normal_(), weight.normal_()
    graph.replay()
    a, norm = x.cpu().numpy(), (weight.cpu().numpy(), 1e-5)
    expected = fused_reference(a, w, norm=norm, gate=gate, function="silu", residual=a)
    assert_close(y.cpu().numpy(), expected, TOLERANCES["float16"])
