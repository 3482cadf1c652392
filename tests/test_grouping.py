"""Routed and grouped products, against loops over the dequantized matrices."""

import numpy as np
import pytest

import tilequant as tq
from test_batches import assert_close, exact, normal, views


def routed(a, b, routes, bias=None):
    matrices, routes = np.asarray(b, np.float64), np.asarray(routes)
    inputs = np.broadcast_to(a[:, None] if a.ndim == 2 else a, (*routes.shape, a.shape[-1]))
    sums = np.einsum("msk,mskn->msn", inputs, matrices[routes])
    if bias is not None:
        sums += np.broadcast_to(bias, (len(matrices), sums.shape[-1]))[routes]
    return np.where(routes[..., None] < 0, 0, sums)


@pytest.mark.parametrize("n", [1, 37, 64])
@pytest.mark.parametrize("tokens", [0, 1, 7, 200])
def test_routes(tokens, n):
    routes = np.random.default_rng(tokens).integers(-1, 4, (tokens, 3))
    for b in views((5, 70, n)):
        for a, bias in [(normal(tokens, 70), normal(5, n)), (normal(tokens, 3, 70), normal(n))]:
            assert_close(tq.routed_matmul(a, b, routes, bias=bias), routed(a, b, routes, bias))


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.uint64, ">i8"])
def test_routes_of_any_integer_type_and_a_crowded_expert(dtype):
    b, a = tq.quantize(normal(4, 40, 64), "mxfp4").mT, normal(400, 64)
    routes = np.full((2, 400), 2, dtype).T
    assert_close(tq.routed_matmul(a, b, routes, activations="int8"), routed(a, b, routes), 1.2e-2)


def test_padding_repeats_and_idle_experts():
    codes, scales = tq.quantize(normal(4, 8, 32), "mxfp4").parts()[:2]
    scales.view(np.uint8)[[1, 3]] = 255  # reading an idle expert would give NaN
    b = tq.from_parts("mxfp4", codes, scales).mT
    a = normal(3, 32)
    routes = [[0, -1], [2, 2], [-1, -1]]
    y = tq.routed_matmul(a, b, routes, out=np.full((3, 2, 8), np.nan, np.float32))
    assert_close(y, routed(a, b, routes))
    assert not y[2].any()
    with pytest.raises(ValueError, match=r"routes\[1, 0\] is 4, but there are 4 experts"):
        tq.routed_matmul(a, b, [[0, 0], [4, 0], [0, 0]])


def test_many_routes_go_in_waves():
    b, a = tq.quantize(normal(3, 2, 64), "int4").mT, normal(9000, 64)
    routes = np.random.default_rng(0).integers(0, 3, (9000, 8))
    assert_close(tq.routed_matmul(a, b, routes), routed(a, b, routes))


@pytest.mark.parametrize("ends", [[10, 10, 33, 50], [0, 0, 0, 0], [0, 5, 20, 41]])
def test_groups_of_rows(ends):
    routes = np.searchsorted(ends, np.arange(50), "right")[:, None]
    routes[routes == 4] = -1
    for b in views((4, 70, 37)):
        a, bias = normal(50, 70), normal(4, 37)
        assert_close(tq.grouped_matmul(a, b, ends, bias=bias), routed(a, b, routes, bias)[:, 0])


@pytest.mark.parametrize("ends", [[7, 7, 64, 290, 300], [0, 13], [300], []])
@pytest.mark.parametrize("m", [3, 30])
def test_groups_along_k(m, ends):
    pairs = [(normal(m, 300), b) for b in views((300, 37))]
    pairs += [(a, b) for a in views((m, 300)) for b in (normal(300, 37), *views((300, 37)))]
    for a, b in pairs:
        left, right, bias = np.asarray(a), np.asarray(b), normal(len(ends), 37)
        cuts = map(slice, [0, *ends], ends)
        expected = np.reshape([exact(left[:, cut], right[cut]) for cut in cuts], (-1, m, 37))
        expected += bias[:, None]
        assert_close(tq.grouped_matmul(a, b, ends, bias=bias), expected)


def test_nan_stays_in_its_group_along_k():
    a = normal(2, 64)
    a[1, 9] = np.nan
    for b in views((64, 5)):
        y = tq.grouped_matmul(a, b, [9, 10, 64], activations="int8")
        assert np.argwhere(np.isnan(y).any(axis=-1)).tolist() == [[1, 1]]


def test_a_nan_weight_stays_in_its_group_along_k():
    codes = np.full((4, 64), 0x38)
    codes[1, 20] = 0x7F
    w = tq.from_parts("fp8_e4m3", codes, np.ones(4))
    y = tq.grouped_matmul(normal(1, 64), w.T, [10, 10, 15, 30, 64])
    assert np.argwhere(np.isnan(y)).tolist() == [[3, 0, 1]]


STACK, A = tq.quantize(np.ones((4, 8, 32)), "int4"), np.ones((3, 32))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tq.routed_matmul(A, STACK.mT, [[0], [-2], [0]]), ValueError, "is -2"),
        (
            lambda: tq.routed_matmul(A, STACK.mT, np.full((3, 1), 2**64 - 1)),
            ValueError,
            "4 experts",
        ),
        (lambda: tq.routed_matmul(A, STACK[:0].mT, [[0]] * 3), ValueError, "Use -1 for none"),
        (lambda: tq.routed_matmul(A, STACK.mT, [[0.0]] * 3), TypeError, "must hold integers"),
        (lambda: tq.routed_matmul(A, STACK.mT, [0, 1, 2]), ValueError, r"routes of shape \(M, S\)"),
        (lambda: tq.routed_matmul(A, STACK.mT, [[0]]), ValueError, r"routes \(1, 1\) and a"),
        (lambda: tq.routed_matmul(A, STACK, [[0]] * 3), ValueError, r"pass experts\.mT"),
        (lambda: tq.routed_matmul(A, STACK[0].T, [[0]] * 3), ValueError, "must be a stack"),
        (lambda: tq.routed_matmul(A, np.ones((4, 32, 8)), [[0]] * 3), TypeError, "Quantize"),
        (lambda: tq.routed_matmul(A, STACK.mT, [[0]] * 3, bias=A), ValueError, r"\(4, 8\) or"),
        (lambda: tq.grouped_matmul(A, STACK.mT, [2, 1, 3, 3]), ValueError, r"ends\[1\] is 1"),
        (lambda: tq.grouped_matmul(A, STACK.mT, [1, 2, 3, 4]), ValueError, "3 rows of a"),
        (lambda: tq.grouped_matmul(A, STACK.mT, [1, 2]), ValueError, r"ends \(2,\)"),
        (lambda: tq.grouped_matmul(A, STACK[0].T, [33]), ValueError, "32 columns of a"),
        (lambda: tq.grouped_matmul(A, STACK[0].T, [-1]), ValueError, "is -1"),
        (lambda: tq.grouped_matmul(A[0], STACK[0].T, [1]), ValueError, r"a \(32,\)"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
