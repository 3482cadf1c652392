"""`topk` on the CPU, against float64."""

import tracemalloc
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import tilequant as tq
from search_support import (
    METRICS,
    assert_best,
    assert_found,
    best_first,
    exact_scores,
    small_integers,
)
from support import CHECKPOINTS, STRIDES, gaussian, quantized, threads, weights
from tilequant_kernels.cpu.search import launch
from tilequant_kernels.cpu.storage.matrix import HostMatrix


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    ("name", "m", "n", "columns", "k"),
    [
        ("int8", 1, 3001, 77, 10),
        ("int8", 301, 333, 40, 7),
        ("int8", 30, 1, 5, 1),
        ("q4_0", 5, 700, 288, 700),
        ("q4_k", 23, 260, 256, 33),
        ("nvfp4", 2, 129, 48, 1),
    ],
)
def test_it_finds_the_best(name, m, n, columns, k, metric):
    x, w = gaussian(m, columns), quantized(name, n, columns)
    assert_best(tq.topk(x, w.T, k, metric=metric), x, w, k, metric)


@pytest.mark.parametrize("activations", [None, "int8"])
@pytest.mark.parametrize("m", [1, 7, 300])
def test_scores_are_the_products_own_at_any_thread_count(m, activations):
    x, w = gaussian(m, 96), quantized("int8", 5000, 96)
    expected = best_first(tq.matmul(x, w.T, activations=activations), 20)
    for count in 1, 2, 7:
        with threads(count):
            assert_found(tq.topk(x, w.T, 20, activations=activations), expected)


@pytest.mark.parametrize("metric", ["dot", "l2"])
@pytest.mark.parametrize("count", [1, 5])
def test_ties_go_to_the_lower_index(metric, count):
    x, w = small_integers(9, 6000)
    with threads(count):
        found = tq.topk(x, w.T, 100, metric=metric)
    assert_found(found, best_first(exact_scores(x, w, metric)[0], 100, metric))


@pytest.mark.parametrize("metric", ["cosine", "l2"])
def test_a_vector_and_its_copies_are_its_nearest(metric):
    w = quantized("int8", 401, 64)[np.arange(1203) % 401]
    scores, indices = tq.topk(w[:40], w.T, 3, metric=metric, activations="int8")
    assert (indices == np.arange(40)[:, None] + [0, 401, 802]).all()
    assert (scores >= 0).all() if metric == "l2" else (scores <= 1).all()


def test_many_queries_go_in_waves(monkeypatch):
    monkeypatch.setattr(launch, "_WAVE_NUMBERS", 4 * 40)
    x, w = gaussian(11, 40), quantized("int8", 200, 40)
    assert_best(tq.topk(x, w.T, 3, metric="l2"), x, w, 3, "l2")


def test_the_matrix_of_scores_never_exists():
    x, w = gaussian(256, 32), quantized("int8", 20_000, 32)
    with threads(2):
        tq.topk(x, w.T, 10)
        tracemalloc.start()
        tq.topk(x, w.T, 10)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < 4 * len(x) * len(w) / 20


@pytest.mark.parametrize("metric", METRICS)
def test_nan_comes_last_and_stays_in_its_row(metric):
    x, (codes, scales, *_) = gaussian(3, 32), quantized("int8", 300, 32).parts()
    x[1, 5], scales[[0, 200]] = np.nan, np.nan
    w = tq.from_parts("int8", codes, scales)
    scores, indices = tq.topk(x, w.T, 300, metric=metric)
    assert np.isnan(scores[1]).all()
    assert (indices[1] == np.arange(300)).all()
    assert (indices[::2, -2:] == [0, 200]).all()
    assert (np.isnan(scores[::2]) == (np.arange(300) >= 298)).all()
    assert_found(tq.topk(x, w.T, 4, metric=metric), (scores[:, :4], indices[:, :4]))


def test_infinities_rank_as_numbers():
    x, w = small_integers(1, 200)
    x[0, 0] = np.inf
    with np.errstate(invalid="ignore"):
        expected = best_first(x @ w.dequantize().T, 180)
    assert_found(tq.topk(x, w.T, 180), expected)


def test_cosines_of_zero_tiny_and_huge_vectors():
    x = gaussian(3, 32) * np.float32([[1], [0], [1e-3]])
    w = tq.quantize(gaussian(4, 32, seed=1) * np.float32([[1e-25], [0], [1e25], [1]]), "int8")
    assert_best(tq.topk(x, w.T, 4, metric="cosine"), x, w, 4, "cosine")
    scores, indices = tq.topk(x[0] * 1e25, w.T, 4, metric="cosine")
    assert indices[-1] == 2
    assert np.isnan(scores[-1])  # its sum overflowed


@pytest.mark.parametrize("shape", [(40,), (2, 3, 40)])
def test_leading_axes_are_kept(shape):
    x, w = gaussian(*shape), quantized("int8", 90, 40)
    assert_best(tq.topk(x.tolist(), w.T, np.int8(4), metric="l2"), x, w, 4, "l2")


@pytest.mark.parametrize("layout", STRIDES)
def test_any_strides(layout):
    x, w = STRIDES[layout](gaussian(5, 40)), quantized("int8", 90, 40)
    assert_best(tq.topk(x, w.T, 4, metric="cosine"), x, w, 4, "cosine")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_scores_are_rounded_only_after_ranking(dtype):
    x, w = gaussian(4, 40).astype(dtype), quantized("int8", 900, 40)
    scores, indices = tq.topk(x.astype(np.float32), w.T, 500)
    found = tq.topk(x, w.T, 500)
    assert found[0].dtype == (x @ w.T).dtype
    assert_found(found, (scores.astype(found[0].dtype), indices))


def test_torch_gets_tensors():
    torch = pytest.importorskip("torch")
    x, w = torch.from_numpy(gaussian(4, 40)).bfloat16(), quantized("int8", 90, 40)
    scores, indices = tq.topk(x, w.T, 5)
    expected = torch.topk(x.double() @ torch.from_numpy(w.dequantize()).double().T, 5)
    assert torch.equal(indices, expected.indices)
    torch.testing.assert_close(scores, expected.values.bfloat16())


def test_scattered_blocks():
    w = tq.load(CHECKPOINTS / "vectors" / "gptq-v1-4bit")["layer.weight"]
    assert_best(tq.topk(x := gaussian(5, 160), w.T, 6, metric="l2"), x, w, 6, "l2")


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    ("m", "n", "columns", "k"), [(0, 9, 8, 3), (2, 9, 8, 0), (2, 0, 8, 0), (2, 9, 0, 3)]
)
def test_empty_inputs(m, n, columns, k, metric):
    w = tq.quantize(np.ones((n, columns)), "int8")
    scores, indices = tq.topk(np.ones((m, columns)), w.T, k, metric=metric)
    assert (scores.shape, scores.dtype, indices.dtype) == ((m, k), np.float32, np.int64)
    assert_found((scores, indices), (np.zeros((m, k)), np.tile(np.arange(k), (m, 1))))


@pytest.mark.parametrize("metric", ["cosine", "l2"])
def test_a_growing_index_decodes_each_row_once(metric):
    x, index, decoded = gaussian(3, 40), tq.Buffer("int8", (64, 40)), []
    with mock.patch.object(HostMatrix, "pick", autospec=True, side_effect=HostMatrix.pick) as pick:
        for seed, count in enumerate([50, 7, 100, 1]):  # it moves at the third
            index.append(weights(count, 40, seed=seed))
            pick.reset_mock()
            tq.topk(x[0], index.tensor.T, 1, metric=metric)
            found = tq.topk(x, index.tensor.T, len(index), metric=metric)
            decoded += [row for call in pick.call_args_list for row in call.args[1]]
            assert_best(found, x, index.tensor, len(index), metric)
    assert decoded == list(range(158))


@pytest.mark.parametrize("keeps_the_view", [False, True])
@pytest.mark.parametrize("added", [30, 90])
def test_rows_that_replace_truncated_ones_get_their_own_norms(keeps_the_view, added):
    x, index = gaussian(3, 40), tq.Buffer("int8", (64, 40))
    index.append(weights(60, 40))
    tq.topk(x, index.tensor.T, 1, metric="l2")
    views = [index.tensor] * keeps_the_view
    index.truncate(20)
    index.append(gaussian(added, 40))
    for w in index.tensor, *views:
        assert_best(tq.topk(x, w.T, len(w), metric="l2"), x, w, len(w), "l2")


def test_norms_that_moved_with_a_growing_buffer_are_forgotten_too():
    x, index = gaussian(3, 40), tq.Buffer("int8", (32, 40))
    index.append(10 * gaussian(32, 40, seed=1))
    tq.topk(x, index.tensor.T, 1, metric="l2")
    index.append(gaussian(8, 40, seed=2))
    index.truncate(16)
    index.append(gaussian(16, 40, seed=3))
    assert_best(tq.topk(x, index.tensor.T, 32, metric="l2"), x, index.tensor, 32, "l2")


def test_refusals():
    x, w = gaussian(2, 32), quantized("int8", 32, 32)
    for error, message, arguments, options in [
        (ValueError, "k can be 0 to 32, but got 33", (x, w.T, 33), {}),
        (ValueError, "k can be 0 to 32, but got -1", (x, w.T, -1), {}),
        (TypeError, "k must be an integer", (x, w.T, 2.0), {}),
        (TypeError, "k must be an integer", (x, w.T, True), {}),
        (TypeError, "k must be an integer", (x, w.T, np.array([1, 2])), {}),
        (ValueError, "'dot', 'cosine' or 'l2'", (x, w.T, 1), {"metric": "ip"}),
        (ValueError, "cannot round activations", (x, w.T, 1), {"activations": "int4"}),
        (ValueError, "do not match", (x[:, :31], w.T, 1), {}),
        (ValueError, "scalar", (1.0, w.T, 1), {}),
        (ValueError, "pass w.T", (x, w, 1), {}),
        (ValueError, "one matrix", (x, w[0], 1), {}),
        (ValueError, "one matrix", (x, quantized("int8", 2, 8, 32).mT, 1), {}),
        (TypeError, "must be a QuantizedTensor", (w, x.T, 1), {}),
        (TypeError, r"Use its \.tensor", (x, tq.Buffer("int8", (8, 32)), 1), {}),
        (TypeError, "holds int32", (x.astype(np.int32), w.T, 1), {}),
    ]:
        with pytest.raises(error, match=f"topk: .*{message}"):
            tq.topk(*arguments, **options)
