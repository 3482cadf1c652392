"""NumPy's matmul rules: stacks, vectors, either side quantized, along or across the blocks."""

import tracemalloc

import numpy as np
import pytest

import tilequant as tq

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def assert_close(ours, exact, tolerance=1e-5):
    assert ours.shape == np.shape(exact)
    assert np.linalg.norm(ours - exact) <= tolerance * np.linalg.norm(exact)


def exact(a, b):
    return np.asarray(a, np.float64) @ np.asarray(b, np.float64)


def views(shape, format="int4"):
    """Quantized tensors of `shape`, with blocks along each of the last two axes."""
    yield tq.quantize(normal(*shape), format)
    if len(shape) > 1:
        yield tq.quantize(normal(*shape).swapaxes(-1, -2), format).mT


SHAPES = [
    ((70,), (70,)),
    ((70,), (70, 37)),
    ((29, 70), (70,)),
    ((29, 70), (70, 37)),
    ((3, 14, 70), (70, 37)),
    ((14, 70), (3, 70, 37)),
    ((70,), (2, 3, 70, 5)),
    ((3, 14, 70), (70,)),
    ((3, 14, 70), (3, 70, 64)),
    ((2, 1, 5, 33), (3, 33, 7)),
    ((2, 3, 5, 33), (2, 1, 33, 7)),
    ((5, 33), (1, 1, 33, 7)),
    ((2, 300, 40), (2, 40, 130)),
    ((0, 5, 33), (0, 33, 7)),
    ((2, 0, 33), (2, 33, 7)),
    ((2, 5, 0), (2, 0, 7)),
    ((2, 5, 33), (2, 33, 0)),
]


@pytest.mark.cpu_kernels
@pytest.mark.parametrize(("left", "right"), SHAPES)
def test_either_or_both_operands_quantized_either_way(left, right):
    for a in [normal(*left), *views(left)]:
        for b in [*[normal(*right)] * isinstance(a, tq.QuantizedTensor), *views(right)]:
            expected = exact(a, b)
            assert_close(a @ b, expected)
            bias = normal(*expected.shape[-1:] or (1,))
            assert_close(tq.matmul(a, b, bias=bias), expected + bias.reshape(expected.shape[-1:]))


@pytest.mark.parametrize("format", ["q4_k", "q5_1", "nvfp4", "int8", "fp8_block", "nf4"])
def test_across_the_blocks_in_each_kind_of_format(format):
    w, grad = tq.quantize(normal(300, 256), format), normal(25, 300)
    assert tq.explain(grad, w).kernel == "staged"
    assert_close(grad @ w, exact(grad, w))


def test_stacks_with_int8_activations():
    w, x = tq.quantize(normal(3, 37, 96), "q4_0"), normal(3, 9, 96)
    assert tq.explain(x, w.mT, activations="int8").activations == "int8"
    assert_close(tq.matmul(x, w.mT, activations="int8"), exact(x, w.mT), 1.2e-2)


def test_a_stack_whose_matrices_are_scattered():
    w, x = tq.quantize(normal(5, 3, 40), "int4"), normal(2, 40)
    scattered = w.T.mT.T.mT  # (3, 40, 5)
    assert_close(x @ scattered, exact(x, scattered))
    with pytest.raises(ValueError, match=r"Use \.mT"):
        normal(2, 3) @ w.T


def test_out_may_be_the_input_of_a_stack():
    w, x = tq.quantize(normal(3, 40, 40), "int4"), normal(3, 5, 40)
    expected = exact(x, w.mT)
    assert_close(tq.matmul(x, w.mT, out=x), expected)


def test_nan_in_a_neighbouring_matrix_or_row_stays_there():
    w, x = tq.quantize(normal(3, 37, 40), "int4"), normal(3, 5, 37)
    x[1, 2, 36] = np.nan
    assert np.argwhere(np.isnan(x @ w).any(axis=-1)).tolist() == [[1, 2]]


def test_more_than_65535_batches():
    w, x = tq.quantize(normal(70000, 1, 32), "int4"), normal(70000, 1, 32)
    assert_close(x @ w.mT, exact(x, w.mT))


def test_no_weight_is_expanded():
    w, x = tq.quantize(normal(4, 1024, 1024), "int4"), normal(16, 1024)
    small = tq.quantize(x, "int4")
    products = [lambda: x @ w, lambda: x @ w.mT, lambda: w @ x.T, lambda: small @ w.mT]
    for product in products:
        product()
        tracemalloc.start()
        product()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < w.nbytes / 2


def test_batches_that_do_not_broadcast_are_refused():
    with pytest.raises(ValueError, match=r"\(2, 5, 32\) and \(3, 32, 4\) do not broadcast"):
        normal(2, 5, 32) @ tq.quantize(normal(3, 4, 32), "int4").mT
