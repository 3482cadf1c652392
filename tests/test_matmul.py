"""The `matmul` call on the CPU: shapes, dtypes, bias, out, strides, torch and refusals."""

import tracemalloc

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
    reference_product,
    threads,
)

N, K = 37, 96
DTYPES = [np.dtype(np.float32), np.dtype(np.float16), BF16]
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
both_roundings = pytest.mark.parametrize("activations", [None, "int8"])


@pytest.fixture(scope="module")
def w():
    return quantized("q4_0", N, K)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("batch", [(), (1,), (2, 7), (2, 1, 3), (0,), (2, 0, 3)])
def test_weights_on_the_right(w, batch):
    x = gaussian(*batch, K)
    assert_close(x @ w.T, reference_product(x, w))
    assert_close(x @ w[3], x.astype(float) @ w.dequantize()[3])


@pytest.mark.parametrize("shape", [(K,), (K, 1), (K, 19), (2, 3, K, 5), (K, 0), (0, K, 2)])
def test_weights_on_the_left(w, shape):
    x = gaussian(*shape)
    assert_close(w @ x, w.dequantize() @ x.astype(float))
    assert_close(w[3] @ x, w.dequantize()[3] @ x.astype(float))


@both_roundings
def test_more_than_65535_rows(w, activations):
    x = gaussian(120, K)  # enough rows to take the same kernel alone
    y = tq.matmul(np.tile(x, (550, 1)), w.T, activations=activations)
    assert_same(y, np.tile(tq.matmul(x, w.T, activations=activations), (550, 1)))


def test_a_tensor_of_more_than_two_billion_values():
    n, k = (1 << 16) + 40, 1 << 15
    values = np.lib.stride_tricks.sliding_window_view(gaussian(n + k - 1), k)
    w, x = tq.quantize(values, "tq2_0"), gaussian(k, seed=1)
    rows = np.r_[0:n:1000, n - 80 : n]
    expected = tq.quantize(values[rows], "tq2_0")
    assert w[rows].tobytes() == expected.tobytes()
    assert_same((x @ w.T)[rows], x @ expected.T)


def test_a_long_contraction_stays_within_tolerance():
    w = quantized("q4_0", 33, 1 << 16)
    for x in (gaussian(1, 1 << 16), gaussian(13, 1 << 16)):
        assert_close(x @ w.T, reference_product(x, w))


def test_float64_and_lists_give_float32(w):
    x = np.arange(2 * K).reshape(2, K)
    for given in (x.astype(np.float64), x.tolist()):
        assert (given @ w.T).dtype == np.float32
        assert_same(given @ w.T, x.astype(np.float32) @ w.T)


def test_fp8_activations_are_within_their_tolerance(w):
    x = gaussian(19, K)
    assert_close(tq.matmul(x, w.T, activations="fp8"), reference_product(x, w), 4e-2)


@every_dtype
def test_bias_is_added_before_the_one_rounding(w, dtype):
    x, bias = gaussian(19, K).astype(dtype), gaussian(2 * N, seed=1)[::2].astype(dtype)
    y = tq.matmul(x, w.T, bias=bias)
    assert_close(y, reference_product(x, w) + bias.astype(float), TOLERANCES[dtype.name])
    assert_same(y, tq.matmul(x.astype(np.float32), w.T, bias=bias).astype(dtype))


def test_a_float16_result_overflows_to_infinity_quietly():
    w = tq.quantize(np.ones((1, 32)), "q4_0")
    assert np.full(32, 3000, np.float16) @ w.T == np.inf


@both_roundings
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64])
@pytest.mark.parametrize("layout", STRIDES)
def test_strides_change_nothing(w, layout, dtype, activations):
    x = STRIDES[layout](gaussian(19, K).astype(dtype))
    expected = tq.matmul(np.array(x, dtype, order="C"), w.T, activations=activations)
    y = tq.matmul(x, w.T, activations=activations)
    assert y.dtype == expected.dtype
    assert_same(y, expected)
    assert_same(tq.matmul(w, x.T, activations=activations), expected.T)


def test_activations_cut_from_a_buffer_of_nan():
    w, buffer = quantized("int4", N, 47), np.full((21, 64), np.nan, np.float32)
    x = buffer[1:-1, 5:52]
    x[:] = gaussian(19, 47)
    assert_close(x @ w.T, reference_product(x, w))


@every_dtype
@pytest.mark.parametrize("layout", ["every other row", "transposed", "reversed", "unaligned"])
def test_out_may_have_any_strides(w, layout, dtype):
    x = gaussian(19, K).astype(dtype)
    out = STRIDES[layout](np.zeros((19, N), dtype))
    assert tq.matmul(x, w.T, out=out) is out
    assert_same(out, x @ w.T)
    out = STRIDES[layout](np.zeros((N, 19), dtype))
    assert tq.matmul(w, x.T, out=out) is out
    assert_same(out, w @ x.T)


@both_roundings
@pytest.mark.parametrize("shift", [0, 1, -1])
def test_out_may_overlap_the_input_and_the_bias(shift, activations):
    w, buffer = quantized("q4_0", 256, 256), gaussian(302, 256)
    x, out = buffer[1:301], buffer[1 + shift :][:300]
    expected = tq.matmul(x, w.T, bias=out[0], activations=activations)
    with threads(3):
        tq.matmul(x, w.T, bias=out[0], activations=activations, out=out)
    assert_same(out, expected)


def test_many_shapes_on_one_tensor(w):
    x = gaussian(300, K)
    expected = reference_product(x, w)
    for m in range(1, 301):
        assert_close(x[:m] @ w.T, expected[:m])


@pytest.mark.parametrize("name", ["q4_0", "int4"])
def test_products_never_expand_the_weights(name):
    blocks, x = quantized(name, 512, 4096), gaussian(13, 4096)
    calls = [{"activations": None}, {"activations": "int8"}]
    expected = [tq.matmul(x, blocks.T, **options) for options in calls]  # compiling allocates too
    tracemalloc.start()
    try:
        w = tq.concatenate([blocks] * 4)
        tracemalloc.reset_peak()
        for options, wanted in zip(calls, expected, strict=True):
            assert np.array_equal(tq.matmul(x, w.T, **options)[:, :512], wanted)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.1 * w.nbytes


@every_dtype
def test_torch_tensors_come_back_in_kind(torch, w, dtype):
    x, bias = gaussian(2, 7, K).astype(dtype), gaussian(N).astype(dtype)
    kind = getattr(torch, dtype.name)
    given, given_bias = (torch.from_numpy(a.astype(np.float32)).to(kind) for a in (x, bias))
    out = torch.empty(2, 7, N, dtype=kind)
    assert tq.matmul(given, w.T, out=out) is out
    for y, expected in [
        (given @ w.T, x @ w.T),
        (out, x @ w.T),
        (w @ given.mT, w @ x.mT),
        (given[0, 0] @ w[0], x[0, 0] @ w[0]),
        (tq.matmul(given, w.T, bias=given_bias), tq.matmul(x, w.T, bias=bias)),
    ]:
        assert y.dtype == kind
        assert_same(y.float().numpy(), expected)
    assert tq.quantize(given, "q4_0").tobytes() == tq.quantize(x, "q4_0").tobytes()


def test_torch_indices_and_dtypes(torch, w):
    assert_same(w[torch.tensor([[3, 1]])], w.dequantize()[[[3, 1]]])
    assert w.to(torch.device("cpu")).dequantize(torch.bfloat16).dtype == BF16


def test_gradients_are_never_dropped_silently(torch, w):
    x = torch.ones(K, requires_grad=True)
    with pytest.raises(ValueError, match="detach"):
        tq.matmul(x, w.T)
    with torch.no_grad():
        assert_same(tq.matmul(x, w.T).numpy(), np.ones(K) @ w.T)


def test_autograd_notices_a_write_to_a_tensor_that_it_saved(torch, w):
    x, factor = torch.ones(w.shape[1]), torch.ones(len(w), requires_grad=True)
    for _ in "first call", "repeated call":
        saved = torch.ones(len(w))
        loss = (factor * saved).sum()
        tq.matmul(x, w.T, out=saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    with torch.inference_mode():  # whose tensors have no version
        assert torch.equal(tq.matmul(x, w.T, out=torch.ones(len(w))), saved)


def test_a_negated_view_is_read_but_never_written(torch, w):
    def negated_ones(size):
        return torch.full((size,), 1j).conj().imag

    x = negated_ones(w.shape[1])
    assert_same(tq.matmul(x, w.T, out=torch.ones(len(w))), -np.ones(w.shape[1]) @ w.T)
    with pytest.raises(ValueError, match="negated view"):
        tq.matmul(x, w.T, out=negated_ones(len(w)))


def test_torch_tensors_without_dense_data_are_refused(torch, w):
    for x in (torch.ones(2, K).to_sparse(), torch.ones(2, K, device="meta")):
        with pytest.raises(ValueError, match="dense and in host memory"):
            tq.matmul(x, w.T)


X = np.ones((2, K), np.float32)
OUT = np.zeros((2, N), np.float32)


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (X[:, :64], {}, ValueError, r"\(2, 64\) and \(96, 37\)"),
        (2.0, {}, ValueError, "scalar"),
        (X.astype(np.int8), {}, TypeError, "int8.*float32"),
        (X.astype(np.complex64), {}, TypeError, "complex64"),
        (None, {}, TypeError, "float32"),
        (X, {"activations": "int4"}, ValueError, "'int4'.*'int8'"),
        (X, {"activations": ["int8"]}, ValueError, "'int8'"),
        (X, {"decode": "placed"}, ValueError, "q4_0 has no 'placed'.*'unsigned'"),
        (X, {"decode": 1}, TypeError, "strategy"),
        (X, {"bias": np.ones(N + 1)}, ValueError, r"\(37,\).*\(38,\)"),
        (X, {"bias": 1.0}, ValueError, "bias"),
        (X, {"bias": np.ones(N, int)}, TypeError, "bias holds int"),
        (X, {"out": OUT.T}, ValueError, r"out must have shape \(2, 37\)"),
        (X, {"out": OUT.astype(float)}, ValueError, "float32.*float64"),
        (X, {"out": STRIDES["big-endian"](OUT)}, ValueError, "dtype"),
        (X, {"out": STRIDES["read-only"](OUT)}, ValueError, "read-only"),
        (X, {"out": np.ndarray((2, N), "f", OUT, strides=(0, 4))}, ValueError, "broadcast"),
        (X, {"out": OUT.tolist()}, TypeError, "out must be an array"),
    ],
)
def test_bad_input_is_refused(w, x, options, error, message):
    with pytest.raises(error, match=f"matmul: .*{message}"):
        tq.matmul(x, w.T, **options)


@pytest.mark.parametrize("bias", [2.0, np.float32(2), np.array(2, "f2")], ids=type)
def test_a_scalar_bias_suits_a_single_column(w, bias):
    x = gaussian(w.shape[1])
    for a, b in (x, w[0]), (x, w[:1].T), (w, x[:, None]):
        assert_same(tq.matmul(a, b, bias=bias), tq.matmul(a, b, bias=[2]))
    with pytest.raises(ValueError, match="one value for each output column"):
        tq.matmul(x, w.T, bias=bias)


def test_a_forgotten_transpose_is_named(w):
    with pytest.raises(ValueError, match=r"write x @ w\.T"):
        X @ w


def test_one_operand_must_be_quantized():
    with pytest.raises(TypeError, match="Quantize"):
        tq.matmul(X, X.T)


def test_numpys_own_products_stay_packed(w, monkeypatch):
    expected = X @ w.T
    monkeypatch.delattr(tq.QuantizedTensor, "__array__")
    np.testing.assert_array_equal(np.matmul(X, w.T), expected)
    np.testing.assert_array_equal(np.dot(X, w.T), expected)
    np.testing.assert_array_equal(np.linalg.matmul(X, w.T), expected)
    assert isinstance(X[0] @ w[0], np.float32)
    square = w[np.arange(w.shape[1]) % len(w)].T
    for x in X.copy(), X[0].copy():
        product, alias = x @ square, x
        x @= square
        np.testing.assert_array_equal(alias, product)
    with pytest.raises(TypeError, match="dequantize"):
        X[0] * w


def test_a_repeated_call_follows_its_own_arrays_and_options(w):
    wide = np.hstack([np.sin(X.cumsum(1)), -np.sin(X.cumsum(1))]).astype(np.float32)
    first, second = (np.ascontiguousarray(half) for half in np.hsplit(wide, 2))
    expected = first @ w.T
    for _ in range(2):
        np.testing.assert_array_equal(second @ w.T, -expected)
        np.testing.assert_array_equal(wide[:, : X.shape[1]] @ w.T, expected)
        np.testing.assert_array_equal(first.astype(">f4") @ w.T, expected)
        assert (tq.matmul(first, w.T, activations="int8") != expected).any()
        with pytest.raises(TypeError, match="int32"):
            first.view(np.int32) @ w.T
