"""`matmul(..., dtype=)`, and SciPy's solvers on it."""

import math
import tracemalloc

import numpy as np
import pytest

import tilequant as tq
from double_support import SHAPES, assert_doubles, doubles, scattered
from support import BF16, STRIDES, assert_close, gaussian, quantized, threads


@pytest.mark.cpu_kernels
def test_sums_are_exact_to_double_precision():
    w, x = quantized("int8", 5, 1024), doubles(1024)
    exact = [math.fsum(row * x) for row in np.asarray(w, float)]
    assert_doubles(tq.matmul(w, x, dtype=np.float64), np.array(exact))


@pytest.mark.parametrize(("name", "k"), [("q4_k", 768), ("int8", 2100)])
def test_both_directions_use_the_decoded_values(name, k):
    for n in 3, 71:
        w, x, grad = quantized(name, n, k), doubles(3, k), doubles(3, n)
        assert_doubles(tq.matmul(x, w.T, dtype=float), x @ np.asarray(w, float).T)
        assert_doubles(tq.matmul(grad, w, dtype=float), grad @ np.asarray(w, float))


@pytest.mark.parametrize(("x_shape", "w_shape", "swaps", "is_left"), SHAPES)
def test_shapes_follow_numpy(x_shape, w_shape, swaps, is_left):
    w, x = quantized("int8", *w_shape), doubles(*x_shape)
    a, b = (w.mT if swaps else w, x)[:: 1 if is_left else -1]
    expected = np.asarray(a, float) @ np.asarray(b, float)
    bias = doubles(*expected.shape[-1:])
    assert_doubles(tq.matmul(a, b, dtype=float), expected)
    assert_doubles(tq.matmul(a, b, bias=bias, dtype=float), expected + bias)


@pytest.mark.parametrize("layout", STRIDES)
def test_any_strides(layout):
    w, x = quantized("int8", 40, 40), STRIDES[layout](doubles(3, 40))
    assert_doubles(np.matmul(x, w.T, dtype=float), x @ np.asarray(w, float).T)


def test_out_may_overlap_the_inputs():
    w, x = quantized("int8", 40, 40), doubles(3, 40)
    expected = x @ np.asarray(w, float).T + x[0]
    assert tq.matmul(x, w.T, bias=x[0], out=x, dtype=float) is x
    assert_doubles(x, expected)


def test_scattered_blocks_and_a_buffers_gaps():
    buffer = tq.Buffer("int8", (2, 40, 48))
    buffer.append(gaussian(2, 7, 48))
    for w in scattered(quantized("int8", 7, 48)), buffer.tensor:
        x, grad, values = doubles(3, 48), doubles(3, 7), np.asarray(w, float)
        assert_doubles(tq.matmul(x, w.mT, dtype=float), x @ values.mT)
        assert_doubles(tq.matmul(grad, w, dtype=float), grad @ values)


def test_a_nan_reaches_only_its_own_row():
    w, x, grad = quantized("int8", 7, 45), doubles(3, 45), doubles(3, 7)
    x[1, 0], grad[1, 0] = np.nan, np.inf
    for y in tq.matmul(x, w.T, dtype=float), tq.matmul(grad, w, dtype=float):
        assert np.isfinite(y).sum(axis=1).tolist() == [y.shape[1], 0, y.shape[1]]


def test_a_tall_tensor_stays_packed_and_threads_change_nothing():
    w, x, grad = quantized("int8", 9001, 300), doubles(300), doubles(9001)
    results = []
    for count in 1, 3:
        with threads(count):
            results.append(np.r_[w.matvec(x), w.rmatvec(grad)])
    np.testing.assert_array_equal(*results)
    assert_doubles(results[0], np.r_[np.asarray(w, float) @ x, grad @ np.asarray(w, float)])
    tracemalloc.start()
    try:
        w.matvec(x), w.rmatvec(grad)
        assert tracemalloc.get_traced_memory()[1] < w.nbytes / 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("given", [np.float16, BF16])
def test_halves_can_give_wider_results(given):
    w, x = quantized("int8", 7, 48), gaussian(3, 48).astype(given)
    expected = x.astype(float) @ np.asarray(w, float).T
    assert (x @ w.T).dtype == tq.matmul(x, w.T, dtype=given).dtype == given
    assert_doubles(tq.matmul(x, w.T, dtype="float64"), expected)
    assert_close(single := tq.matmul(x, w.T, dtype=np.float32), expected)
    assert single.dtype == np.float32


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dtype": int}, TypeError, "cannot give"),
        ({"dtype": np.float16}, TypeError, "needs a float operand of float16"),
        ({"dtype": float, "function": "relu"}, ValueError, "only other options"),
        ({"dtype": float, "activations": "int8"}, ValueError, "only other options"),
        ({"dtype": float, "out": np.empty((3, 7), "f")}, ValueError, "dtype float64"),
        ({"dtype": float, "bias": np.ones(3)}, ValueError, "one value for each"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    with pytest.raises(error, match=f"matmul: .*{message}"):
        tq.matmul(doubles(3, 48), quantized("int8", 7, 48).T, **options)


@pytest.mark.parametrize("dtype", ["f4", "f8", ">f8", "i1", "i8", "?", "c8", "c16"])
def test_the_four_products_follow_numpys_promotion(dtype):
    w = quantized("int8", 7, 48)
    for vector, matrix, values in (
        (w.matvec, w.matmat, np.asarray(w)),
        (w.rmatvec, w.rmatmat, np.asarray(w).T),
    ):
        x = (9 * doubles(values.shape[1], 3) * (1 + 2j if "c" in dtype else 1)).astype(dtype)
        for product, given in (vector, x[:, 0]), (vector, x[:, :1]), (matrix, x):
            got, expected = product(given), values @ given
            assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
            assert abs(got - expected).max() < 50 * np.finfo(got.dtype).eps * abs(expected).max()


def test_the_four_products_check_shapes():
    w = quantized("int8", 7, 48)
    for product, shape in (w.matvec, (7,)), (w.rmatvec, (7, 2)), (w.matmat, (48,)):
        with pytest.raises(ValueError, match=f"{product.__name__}: x must be"):
            product(np.ones(shape))
    with pytest.raises(ValueError, match="needs a matrix"):
        w[0].matvec(np.ones(48))


@pytest.fixture(scope="module")
def solvers():
    return pytest.importorskip("scipy.sparse.linalg")


@pytest.fixture(scope="module")
def definite():
    """Its one scale keeps it symmetric."""
    codes = np.random.default_rng(0).integers(-2, 3, (96, 96))
    codes = codes + codes.T + 90 * np.eye(96, dtype=int)
    return tq.from_parts("int8", codes, np.full((96, 1), 0.0123))


def test_cg_and_lsqr_reach_double_precision(solvers, definite):
    b = doubles(96)
    x, failed = solvers.cg(definite, b, rtol=1e-13)
    assert not failed
    assert_close(np.asarray(definite, float) @ x, b, 1e-12)
    tall, b = quantized("int8", 300, 40), doubles(300)
    x = solvers.lsqr(tall, b, atol=1e-15, btol=1e-15)[0]
    assert_close(x, np.linalg.lstsq(np.asarray(tall, float), b)[0], 1e-12)


@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-5), (np.float64, 1e-12)])
def test_eigsh_and_svds_work_in_the_operators_dtype(solvers, definite, dtype, tolerance):
    def operator(w):
        return solvers.LinearOperator(w.shape, w.matvec, w.rmatvec, dtype=dtype) if dtype else w

    values = solvers.eigsh(operator(definite), 3, v0=doubles(96))[0]
    assert_close(values, np.linalg.eigvalsh(np.asarray(definite, float))[-3:], tolerance)
    tall = quantized("int8", 300, 40)
    values = solvers.svds(operator(tall), 3, v0=doubles(40))[1]
    assert_close(values, np.linalg.svdvals(np.asarray(tall, float))[2::-1], tolerance)
