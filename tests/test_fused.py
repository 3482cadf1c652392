"""`norm`, `function`, `gate` and `residual`, against float64."""

import gc
import math
import weakref

import numpy as np
import pytest

import tilequant as tq
from support import (
    BF16,
    STRIDES,
    TOLERANCES,
    assert_close,
    assert_same,
    gaussian,
    quantized,
    threads,
)
from transformer_support import FUNCTIONS, fused_reference

pytestmark = pytest.mark.cpu_kernels

K, N = 288, 70
# The reference rounds `x` to int8 too, but from float64, so a few near ties go the other way.
TIES = 3e-4
NORM = 1 + gaussian(K, seed=5) / 4, 1e-5


def check(a, b, tolerance=TOLERANCES["float32"], **steps):
    if steps.get("activations"):
        tolerance = TIES
    expected = fused_reference(a, b, **steps)
    assert_close(got := tq.matmul(a, b, **steps), expected, tolerance)
    return got


def every_step(m, gate, n=N):
    residual, bias = gaussian(m, n, seed=2), gaussian(n, seed=3)
    return {"norm": NORM, "function": "silu", "gate": gate, "residual": residual, "bias": bias}


@pytest.mark.parametrize("m", [1, 5, 61, 300])
@pytest.mark.parametrize("activations", [None, "int8"])
def test_each_step_alone_and_all_together(m, activations):
    x, w, gate = gaussian(m, K), quantized("q4_0", N, K), quantized("q4_0", N, K, seed=1)
    steps = every_step(m, gate.T)
    for chosen in [*({name: steps[name]} for name in steps), steps]:
        check(x, w.T, activations=activations, **chosen)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_is_exact_at_each_value_even_in_its_tail(name):
    values = np.linspace(-12, 12, 4001, dtype=np.float32)
    values = np.append(
        values, np.float32([0, 1e-30, -1e-30, 90, 1e30, -1e30, 3e38, np.inf, np.nan])
    )
    zeros = tq.quantize(np.zeros((len(values), 32)), "q4_0")
    got = tq.matmul(np.ones(32), zeros.T, bias=values, function=name)
    with np.errstate(all="ignore"):
        expected = FUNCTIONS[name](values.astype(float))
    # Far out, a rounding of the exponent alone costs more than the usual tolerance.
    np.testing.assert_allclose(got, expected, rtol=2e-5, atol=1e-36)
    near = abs(values) < 4
    np.testing.assert_allclose(got[near], expected[near], rtol=2e-6)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_functions_are_those_of_torch(name):
    functional = pytest.importorskip("torch").nn.functional
    x, w = pytest.importorskip("torch").tensor(gaussian(3, K)), quantized("q4_0", N, K)
    options = {"approximate": "tanh"} if name == "gelu_tanh" else {}
    theirs = getattr(functional, name.removesuffix("_tanh"))
    weight, residual = x[0] / 2, x[:, :N]
    expected = theirs(functional.rms_norm(x, (K,), weight, 0.5) @ w.T, **options) + residual
    got = tq.matmul(x, w.T, norm=(weight, 0.5), function=name, residual=residual)
    assert type(got) is type(x)
    assert_close(got, expected)


@pytest.mark.parametrize("m", [2, 40])
@pytest.mark.parametrize("activations", [None, "int8"])
@pytest.mark.parametrize("names", [("q4_0", "q8_0"), ("q4_1", "q4_0"), ("q8_0", "mxfp4")])
def test_a_gate_in_another_format(names, activations, m):
    w, gate = (quantized(name, N, K, seed=seed) for seed, name in enumerate(names))
    check(gaussian(m, K), w.T, activations=activations, **every_step(m, gate.T))


def test_weights_and_gates_blocked_along_either_axis():
    along, across = quantized("q4_0", 64, K).T, quantized("q4_0", K, 64, seed=1)
    for b, gate in (along, across), (across, along), (across, across):
        check(gaussian(7, K), b, **every_step(7, gate, 64))


def test_stacks_vectors_and_weights_on_the_left():
    stack, gates = quantized("q4_0", 3, N, K), quantized("q4_0", 3, N, K, seed=1)
    steps = {"norm": NORM, "function": "gelu"}
    check(gaussian(2, 1, 5, K), stack.mT, gate=gates.mT, residual=gaussian(2, 3, 5, N), **steps)
    check(gaussian(5, N), stack, norm=(gaussian(N), 0.1))
    check(gaussian(K), stack[0].T, gate=gates[0].T, residual=gaussian(N), **steps)
    check(gaussian(5, K), stack[0, 0], gate=gates[0, 0], residual=gaussian(5), **steps)
    check(stack[0], gaussian(K, 5), function="relu", residual=gaussian(N, 5))
    check(stack[0], gaussian(K, 5), bias=gaussian(5), residual=gaussian(N, 5))
    check(stack[0], gates[0, :3].T, **steps)  # the larger is decoded, since it has the norm


@pytest.mark.parametrize("k", [1, 31, 33, 257, 9000])
def test_a_norm_of_any_length(k):
    check(gaussian(3, k), quantized("int8", 5, k).T, norm=(gaussian(k, seed=1), 0))


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_a_norm_whose_squares_are_beyond_float32(size):
    check(gaussian(3, K) * np.float32(size), quantized("q4_0", N, K).T, norm=(NORM[0], 0))


@pytest.mark.parametrize("stray", [np.nan, np.inf])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_what_is_not_finite_reaches_only_its_own_row(stray, function):
    x, w = gaussian(30, K), quantized("q4_0", N, K)
    clean = tq.matmul(x, w.T, norm=NORM, gate=w.T, function=function)
    x[4, 9], clean[4] = stray, np.nan
    assert_same(tq.matmul(x, w.T, norm=NORM, gate=w.T, function=function), clean)


@pytest.mark.parametrize("gate_name", [None, "q4_0", "q4_1"])
@pytest.mark.parametrize("shift", [0, -3, 40])
@pytest.mark.parametrize("stack", [(), (2,)])
def test_every_input_may_overlap_the_result(gate_name, shift, stack):
    w, memory = quantized("q4_0", *stack, K, K), gaussian(2 * 32 * K + 100)
    shape, gate = (*stack, 32, K), gate_name and quantized(gate_name, *stack, K, K, seed=1).mT
    out, x = (memory[at : at + math.prod(shape)].reshape(shape) for at in (50, 50 + shift))
    steps = {"norm": (memory[60 : 60 + K], 1e-5), "gate": gate, "residual": x}
    expected = fused_reference(x, w.mT, **steps)
    assert tq.matmul(x, w.mT, out=out, **steps) is out
    assert_close(out, expected)


@pytest.mark.parametrize("layout", STRIDES)
def test_awkward_layouts(layout):
    w, awkward = quantized("q4_0", N, K), STRIDES[layout]
    norm = awkward(gaussian(2, K))[1], 1e-5
    check(awkward(gaussian(4, K)), w.T, norm=norm, residual=awkward(gaussian(4, N)))


@pytest.mark.parametrize("dtype", [np.dtype("f2"), BF16], ids=str)
def test_half_precision(dtype):
    x, w = gaussian(4, K).astype(dtype), quantized("q4_0", N, K)
    steps = {"norm": (NORM[0].astype(dtype), 1e-5), "gate": w.T, "residual": x[:, :N]}
    assert check(x, w.T, TOLERANCES[dtype.name], **steps).dtype == dtype


def test_threads_change_no_bit():
    x, w, gate = gaussian(50, K), quantized("q4_0", 900, K), quantized("q4_0", 900, K, seed=1)
    results = []
    for count in 1, 2, 7:
        with threads(count):
            results.append(tq.matmul(x, w.T, activations="int8", **every_step(50, gate.T, 900)))
    assert_same(results[1:], [results[0]] * 2)


def test_each_gate_is_its_own_and_is_not_kept_alive():
    x, w = gaussian(2, K), quantized("q4_0", N, K)
    for seed in range(4):
        gate = quantized("q4_0", N, K, seed=seed)
        check(x, w.T, gate=gate.T)
        memory = weakref.ref(gate._storage)
        del gate
        gc.collect()
        assert memory() is None


@pytest.mark.parametrize("gate_name", [None, "q4_0", "q4_1"])
@pytest.mark.parametrize("m", [1, 50])
def test_experts(gate_name, m):
    x, experts, bias = gaussian(m, K), quantized("q4_0", 4, N, K), gaussian(4, N)
    gate = gate_name and quantized(gate_name, 4, N, K, seed=1).mT
    routes = np.random.default_rng(0).integers(-1, 4, (m, 3))
    every = fused_reference(x, experts.mT, bias=bias[:, None], gate=gate, function="silu")
    expected = every[routes, np.arange(m)[:, None]] * (routes >= 0)[..., None]
    got = tq.routed_matmul(x, experts.mT, routes, bias=bias, gate=gate, function="silu")
    assert_close(got, expected)


def test_nothing_to_sum_or_to_give():
    w, residual = quantized("int8", 3, 0), gaussian(2, 3)
    got = tq.matmul(np.ones((2, 0)), w.T, norm=(np.ones(0), 0), gate=w.T, residual=residual)
    assert_same(got, residual)
    w = quantized("q4_0", N, K)
    assert tq.matmul(np.ones((0, K)), w.T, **every_step(0, w.T)).shape == (0, N)


@pytest.mark.parametrize(
    ("steps", "error", "message"),
    [
        ({"function": "tanh"}, ValueError, "no function 'tanh'. Use one of 'relu'"),
        ({"function": np.tanh}, ValueError, "no function"),
        ({"norm": NORM[0]}, TypeError, r"a pair, \(weight, eps\)"),
        ({"norm": (NORM[0], None)}, TypeError, "eps must be a number"),
        ({"norm": (NORM[0], -1)}, ValueError, "finite and not negative"),
        ({"norm": (NORM[0], np.nan)}, ValueError, "finite and not negative"),
        ({"norm": (NORM[0][1:], 0)}, ValueError, r"shape \(288,\), but has shape \(287,\)"),
        ({"norm": (np.ones(K, int), 0)}, TypeError, "weight holds int64"),
        ({"residual": gaussian(N)}, ValueError, r"result's shape, \(2, 70\)"),
        ({"gate": gaussian(K, N)}, TypeError, "gate must be a QuantizedTensor"),
        ({"gate": quantized("q4_0", N, K)}, ValueError, "transpose it too"),
    ],
)
def test_refusals(steps, error, message):
    out = np.zeros((2, N), np.float32)
    with pytest.raises(error, match=message):
        tq.matmul(gaussian(2, K), quantized("q4_0", N, K).T, out=out, **steps)
    assert not out.any()


def test_weights_on_the_left_refuse_what_would_apply_to_them():
    w, x = quantized("q4_0", N, K), gaussian(K, 2)
    for steps in {"norm": NORM}, {"gate": w}, {"function": "relu", "bias": gaussian(2)}:
        with pytest.raises((TypeError, ValueError), match=r"as x @ w\.T"):
            tq.matmul(w, x, **steps)
