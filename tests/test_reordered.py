"""Tensors whose blocks are scattered over K, as GPTQ's `desc_act` leaves them."""

import pickle

import numpy as np
import pytest

import tilequant as tq
from support import CHECKPOINTS, assert_close, assert_same, gaussian
from transformer_support import fused_reference


@pytest.fixture(scope="module")
def w():
    return tq.load(CHECKPOINTS / "vectors" / "gptq-v1-4bit")["layer.weight"]


def test_products_either_way_and_on_either_side(w):
    x, grad, dense = gaussian(5, 160), gaussian(5, 32), w.dequantize().astype(float)
    for _ in range(2):  # the second call takes a shortcut
        assert_close(x @ w.T, x @ dense.T)
        assert_close(grad @ w, grad @ dense)
    assert_close(tq.matmul(w, x.T, bias=x[:, 0]), dense @ x.T + x[:, 0])
    assert_close(w.T @ grad.T, dense.T @ grad.T)
    assert_close(tq.matmul(grad, w, bias=x[0], out=np.empty_like(x)), grad @ dense + x[0])
    assert_close(x[0] @ w[3], np.array(x[0] @ dense[3]))
    assert_close(tq.grouped_matmul(grad, w, [7, 32])[0], grad[:, :7] @ dense[:7])


@pytest.mark.parametrize("transposed", [False, True])
def test_fused_steps(w, transposed):
    pair = w, tq.quantize(w.dequantize(), w.format)
    scattered, plain = (one if transposed else one.T for one in pair)
    k, n = plain.shape
    x, steps = gaussian(5, k), {"norm": (gaussian(k), 0), "residual": gaussian(5, n)}
    for b, gate in (scattered, None), (scattered,) * 2, (scattered, plain), (plain, scattered):
        steps |= {"gate": gate, "function": "gelu", "bias": gaussian(n)}
        assert_close(tq.matmul(x, b, **steps), fused_reference(x, b, **steps))


def test_rows_keep_the_order(w):
    dense = w.dequantize()
    assert_same(w.T.dequantize(), dense.T)
    assert_same(w[[9, 2]].dequantize(), dense[[9, 2]])
    assert_same(tq.concatenate([w[5:], w[:5]]).dequantize(), np.roll(dense, -5, 0))
    assert_same(pickle.loads(pickle.dumps(w.T)).dequantize(), dense.T)
    x, experts = gaussian(1, 160), w[np.arange(32).reshape(2, 16)]
    assert_close(tq.routed_matmul(x, experts.mT, [[1]])[0], x @ dense[16:].T.astype(float))


def test_what_needs_runs_of_columns_is_refused(w, tmp_path):
    plain = tq.quantize(w.dequantize(), w.format)
    calls = (
        w.parts,
        lambda: w[:, :64],
        lambda: tq.concatenate([plain, w]),
        lambda: tq.grouped_matmul(gaussian(2, 160), w.T, [64, 160]),
    )
    for call in calls:
        with pytest.raises(ValueError, match="scattered"):
            call()
