"""`topk` on a GPU, against float64."""

import numpy as np
import pytest

import tilequant as tq
from gpu_support import BFLOAT16, to_device
from search_support import (
    METRICS,
    assert_best,
    assert_found,
    best_first,
    exact_scores,
    small_integers,
)
from support import CHECKPOINTS, gaussian, quantized, weights
from tilequant_kernels.jit.compiler_thread import imported

gpu, portable = pytest.mark.gpu, pytest.mark.portable


@pytest.fixture
def launch():
    return imported("tilequant_kernels.cuda.search.launch")


def on_host(found):
    return [one.copy_to_host() for one in found]


@portable
def test_spans_and_waves(launch, monkeypatch):
    monkeypatch.setattr(launch, "WORKSPACE_FLOATS", 4)
    monkeypatch.setattr(launch, "WAVE_QUERIES", (2, 2))
    x, w = gaussian(3, 1, 8).astype(np.float16), quantized("int8", 37, 8)
    scores, indices = on_host(tq.topk(to_device(x), w.to("cuda").T, 2, metric="cosine"))
    assert scores.dtype == np.float16
    assert_best((scores, indices), x, w, 2, "cosine", tolerance=1e-3)


@portable
def test_parts_break_ties_alike_and_put_nan_last(launch, monkeypatch):
    monkeypatch.setattr(launch, "ROUND", 4)
    monkeypatch.setattr(launch, "_LISTS_PER_PART", 0)
    x, w = small_integers(2, 150, 4)
    x[1, 0] = np.nan
    expected = best_first(exact_scores(x, w, "dot")[0], 6)
    assert_found(tq.topk(x, w.to("cuda").T, 6), expected)


@portable
@pytest.mark.parametrize("k", [1, 23, 75])
def test_lists_shorter_and_longer_than_a_round(k):
    x, w = small_integers(1, 75, 4)
    assert_found(tq.topk(x, w.to("cuda").T, k), best_first(exact_scores(x, w, "dot")[0], k))


@portable
@pytest.mark.parametrize("metric", METRICS)
def test_rows_past_the_end_never_win_a_tile(metric):
    """Both padding and a truncated row would outscore every vector."""
    index, rows = tq.Buffer("int8", (48, 8), device="cuda"), -1 - abs(weights(33, 8))
    rows[5] = [1, *[-0.2] * 7]
    index.append(np.vstack([rows, np.ones((1, 8))]))
    index.truncate(33)
    assert tq.topk(np.ones(8), index.tensor.T, 1, metric=metric)[1] == [5]


@portable
def test_norms_follow_a_buffer():
    x, index = gaussian(8), tq.Buffer("int8", (32, 8), device="cuda")
    for kept, added in (0, 18), (18, 1), (15, 2):
        index.truncate(kept)
        index.append(weights(added, 8, seed=added))
        w = index.tensor
        assert_best(tq.topk(x, w.T, len(w), metric="l2"), x, w.to("cpu"), len(w), "l2")


@portable
def test_empty_results_and_refusals():
    w, x = tq.quantize(np.ones((3, 8)), "int8"), to_device(gaussian(2, 8))
    scores, indices = tq.topk(x, w.to("cuda").T, 0)
    assert (scores.shape, indices.shape, indices.dtype) == ((2, 0), (2, 0), np.int64)
    with pytest.raises(ValueError, match="the weights are on cpu"):
        tq.topk(x, w.T, 1)


@gpu
@pytest.mark.usefixtures("both_planners")
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    ("name", "m", "n", "columns", "k"),
    [("int8", 1, 9001, 77, 10), ("int8", 70, 1500, 64, 7), ("q4_k", 3, 1300, 256, 1300)],
)
def test_it_finds_the_best(launch, monkeypatch, name, m, n, columns, k, metric):
    monkeypatch.setattr(launch, "WORKSPACE_FLOATS", m * n // 48)
    x, w = gaussian(m, columns), quantized(name, n, columns)
    found = on_host(tq.topk(to_device(x), w.to("cuda").T, k, metric=metric))
    assert_best(found, x, w, k, metric)


@gpu
@pytest.mark.usefixtures("both_planners")
@pytest.mark.parametrize(
    ("name", "m", "n", "columns", "metric"),
    [
        ("int8", 13, 2001, 384, "l2"),
        ("int8", 300, 2001, 136, "cosine"),
        ("fp8_e4m3", 45, 209, 4096, "l2"),  # so few tiles that the blocks of a cluster split K
        ("nf4", 45, 2001, 128, "dot"),
    ],
)
def test_16_bit_queries(name, m, n, columns, metric):
    x, w = gaussian(m, columns).astype(np.float16), quantized(name, n, columns)
    found = on_host(tq.topk(to_device(x), w.to("cuda").T, 3, metric=metric))
    assert_best(found, x, w, 3, metric, tolerance=1e-3)


@gpu
@pytest.mark.usefixtures("plain_kernel")
@pytest.mark.parametrize(("m", "metric"), [(3, "cosine"), (45, "l2")])
def test_a_card_without_tensor_cores(m, metric):
    x, w = gaussian(m, 96), quantized("q8_0", 1001, 96)
    assert_best(tq.topk(x, w.to("cuda").T, 5, metric=metric), x, w, 5, metric)


@gpu
def test_rounded_queries_only_choose_the_tiles():
    x, w = gaussian(100, 200), quantized("int8", 3000, 200)
    scores, indices = tq.topk(x, w.to("cuda").T, 10, activations="int8")
    exact = exact_scores(x, w, "dot")[0]
    np.testing.assert_allclose(scores, np.take_along_axis(exact, indices, 1), rtol=1e-5)
    wanted = best_first(exact, 10)[1]
    assert (indices[..., None] == wanted[:, None]).sum() >= 0.99 * wanted.size


@gpu
@pytest.mark.parametrize("metric", ["l2", "cosine"])
@pytest.mark.parametrize(("dtype", "activations"), [(BFLOAT16, None), (np.float32, "int8")])
def test_a_vector_is_found_among_its_near_copies(dtype, activations, metric):
    """Weights that were rounded to 16 bits would not match their norms."""
    vectors = gaussian(1024, 256)
    vectors[::16] = vectors[0] + 0.02 * gaussian(64, 256, seed=1)
    w = tq.quantize(vectors, "q8_0")
    x = to_device(w.dequantize()[:640:16].astype(dtype))
    found = tq.topk(x, w.to("cuda").T, 1, metric=metric, activations=activations)
    assert on_host(found)[1].ravel().tolist() == list(range(0, 640, 16))


@gpu
@pytest.mark.parametrize(("scale", "metric"), [(np.inf, "dot"), (3e37, "cosine")])
def test_a_vector_whose_score_is_nan_displaces_no_other(scale, metric):
    codes, scales = np.ones((64, 32), np.int8), np.ones((64, 1), np.float32)
    codes[:, 0], codes[40, 0], scales[2] = 0, 1, scale
    w = tq.from_parts("int8", codes, scales).to("cuda")
    found = tq.topk(to_device(np.ones(32, np.float16)), w.T, 1, metric=metric)
    assert on_host(found)[1] == [40]


@gpu
def test_a_large_k_takes_fewer_queries_at_once(launch, monkeypatch):
    monkeypatch.setattr(launch, "KEY_BYTES", 0)
    x, w = gaussian(17, 64), quantized("int8", 300, 64)
    assert_best(tq.topk(x, w.to("cuda").T, 50), x, w, 50, "dot")


@gpu
def test_a_nan_vector_hides_none_of_its_tile():
    codes, scales = np.ones((64, 32), np.int8), np.arange(64, dtype=np.float32)[:, None]
    scales[[48, 62]] = np.nan
    w = tq.from_parts("int8", codes, scales).to("cuda")
    for x in np.ones(32, np.float32), np.ones((40, 32), np.float16):
        assert (on_host(tq.topk(to_device(x), w.T, 2))[1] == [63, 61]).all()


@gpu
@pytest.mark.parametrize("k", [1, 100, 1500, 5000])
def test_ties_go_to_the_lower_index(k):
    x, w = small_integers(3, 30_000)
    expected = best_first(exact_scores(x, w, "l2")[0], k, "l2")
    assert_found(tq.topk(x, w.to("cuda").T, k, metric="l2"), expected)


@gpu
def test_scores_that_only_rise():
    scales = np.arange(1, 5001, dtype=np.float32)[:, None]
    w = tq.from_parts("int8", np.ones((5000, 32), np.int8), scales).to("cuda")
    assert (tq.topk(np.ones(32), w.T, 200)[1] == np.arange(4999, 4799, -1)).all()


@gpu
def test_copies_of_a_vector_tie_across_spans(launch, monkeypatch):
    monkeypatch.setattr(launch, "WORKSPACE_FLOATS", 3 * 19)
    w = quantized("int8", 401, 64)[np.arange(1203) % 401].to("cuda")
    _, indices = on_host(tq.topk(w[:3], w.T, 3, metric="cosine"))
    assert (indices == np.arange(3)[:, None] + [0, 401, 802]).all()


@gpu
def test_scattered_blocks_and_bfloat16():
    w = tq.load(CHECKPOINTS / "vectors" / "gptq-v1-4bit")["layer.weight"]
    x = gaussian(3, 160).astype(BFLOAT16)
    scores, indices = on_host(tq.topk(to_device(x), w.to("cuda").T, 6, metric="l2"))
    assert scores.dtype == BFLOAT16
    assert_best((scores, indices), x, w, 6, "l2", tolerance=8e-3)


@gpu
def test_cupy_on_its_own_stream():
    cupy = pytest.importorskip("cupy")
    x, w = gaussian(3, 128), quantized("int8", 900, 64)
    vectors = w.to("cuda").T
    with cupy.cuda.Stream(non_blocking=True):
        found = [one.get() for one in tq.topk(cupy.asarray(x)[:, ::2], vectors, 6, metric="l2")]
    assert_best(found, x[:, ::2], w, 6, "l2")


@gpu
def test_torch_at_full_size():
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(gaussian(600, 64)).cuda()
    w = tq.quantize(torch.from_numpy(gaussian(100_001, 64, seed=1)).cuda(), "int8")
    exact = x.double() @ torch.as_tensor(w.dequantize(), device="cuda").double().T
    scores, indices = tq.topk(x, w.T, 10)
    for expected in exact.topk(10).values, exact.gather(1, indices):
        torch.testing.assert_close(scores.double(), expected, rtol=1e-5, atol=0)
    assert indices.sort().values.diff().all()


@gpu
def test_a_graph_sees_new_queries():
    torch = pytest.importorskip("torch")
    w, x = quantized("int8", 900, 64), torch.zeros(3, 64, device="cuda")
    vectors, graph = w.to("cuda").T, torch.cuda.CUDAGraph()
    tq.topk(x, vectors, 6, metric="cosine")
    with torch.cuda.graph(graph):
        found = tq.topk(x, vectors, 6, metric="cosine")
    for seed in range(2):
        x.copy_(torch.from_numpy(queries := gaussian(3, 64, seed=seed)))
        graph.replay()
        assert_best([one.cpu().numpy() for one in found], queries, w, 6, "cosine")


@gpu
def test_a_graph_cannot_compute_norms(launch, monkeypatch):
    w = quantized("int8", 40, 64).to("cuda")
    monkeypatch.setattr(launch.runtime, "is_capturing", lambda stream: True)
    with pytest.raises(ValueError, match="once before capturing"):
        tq.topk(gaussian(64), w.T, 1, metric="l2")
