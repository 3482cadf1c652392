"""`topk` on 500,000 vectors of 384 in int8, beside faiss's SQ8 on as many threads.

    python benchmarks/embeddings.py minilm.npy TEXT...
    EMBEDDINGS=minilm.npy pytest benchmarks/test_cpu_search.py -s

Recall is on those embeddings. For speed they are repeated, with noise, to fill the index.

A *shortlist* engine also keeps a 4-bit copy. It scans that for twice `K` candidates, and scores
only those in 8 bits.
"""

import functools
import os
import statistics

import numpy as np
import pytest

import tilequant as tq
from racing import Race, seconds_of, track, wait_for_quiet

faiss = pytest.importorskip("faiss")
pytestmark = pytest.mark.skipif("EMBEDDINGS" not in os.environ, reason="needs EMBEDDINGS")

VECTORS, QUERIES, K, APPENDED = 500_000, 1000, 10, 1000
NOISE = 0.5  # of a vector's length, so that its copies are neighbours but not ties
FAISS_INDEXES = {
    "SQ8": (faiss.IndexScalarQuantizer, faiss.ScalarQuantizer.QT_8bit),
    "uniform": (faiss.IndexScalarQuantizer, faiss.ScalarQuantizer.QT_8bit_uniform),
    "shortlist": (faiss.IndexSQFastScan, faiss.ScalarQuantizer.QT_8bit),
}


@functools.cache
def real():
    """Queries, and other vectors."""
    return np.split(np.load(os.environ["EMBEDDINGS"]), [QUERIES])


@functools.cache
def filled():
    vectors = np.resize(real()[1], (VECTORS, real()[1].shape[1]))
    random, scale = np.random.default_rng(0), NOISE / vectors.shape[1] ** 0.5
    for band in np.split(vectors, 100):
        band += scale * random.standard_normal(band.shape, np.float32)
        band /= np.linalg.norm(band, axis=1, keepdims=True)
    return vectors


def our_index(format, vectors):
    index = tq.Buffer(format, (0, vectors.shape[1]))
    index.append(vectors)
    return index


def faiss_index(kind, vectors, shards=1):
    """faiss gives each query to one thread. Shards share a query among them."""
    faiss.omp_set_num_threads(tq.get_num_threads())
    (make, quantizer), columns = FAISS_INDEXES[kind], vectors.shape[1]
    parts = [make(columns, quantizer, faiss.METRIC_INNER_PRODUCT) for _ in range(shards)]
    for part, rows in zip(parts, np.array_split(vectors, shards), strict=True):
        part.train(vectors[:50_000])
        part.add(rows)
    index = faiss.IndexShards(columns, True, True)
    for part in parts:
        index.add_shard(part)
    return index if shards > 1 else parts[0]


def engines(vectors, is_one_query=False):
    """Functions from queries to scores and indices."""
    index, coarse = our_index("int8", vectors), our_index("int4", vectors)

    def exhaustive(queries):
        return tq.topk(queries, index.tensor.T, K, activations="int8")

    def by_shortlist(queries):
        _, shortlist = tq.topk(queries, coarse.tensor.T, 2 * K, activations="int8")
        scores = np.einsum("qck,qk->qc", index.tensor[shortlist].dequantize(), queries)
        best = np.argsort(-scores)[:, :K]
        return [np.take_along_axis(one, best, 1) for one in (scores, shortlist)]

    found = {"tilequant int8": exhaustive, "tilequant int8 shortlist": by_shortlist}
    for kind in FAISS_INDEXES:
        for shards in {1, tq.get_num_threads() if is_one_query else 1}:
            name = f"faiss int8 {kind}" + " in shards" * (shards > 1)
            found[name] = functools.partial(faiss_index(kind, vectors, shards).search, k=K)
    return found


def test_recall():
    queries, vectors = real()
    wanted, recalls = np.argsort(-np.float64(queries) @ np.float64(vectors).T)[:, :K], {}
    for name, search in engines(vectors).items():
        recalls[name] = (search(queries)[1][:, :, None] == wanted[:, None]).sum() / wanted.size
        print(f"\n{name:32} recall@{K} {recalls[name]:.4f}", end="")
    assert recalls["tilequant int8"] > max(recalls.values()) - 0.005


@pytest.mark.parametrize("m", [1, 256])
def test_search(benchmark, record, m):
    queries, searches = real()[0][:m], engines(filled(), is_one_query=m == 1)
    exact = np.sort(queries[:1] @ filled().T)[:, : -K - 1 : -1]
    for search in searches.values():
        np.testing.assert_allclose(search(queries[:1])[0], exact, atol=5e-3)
    calls = {name: functools.partial(search, queries) for name, search in searches.items()}
    race = Race({name: [call] * (4 if m == 1 else 1) for name, call in calls.items()})
    race.run(5 if m == 1 else 2)
    track(benchmark, [calls["tilequant int8"]])
    for name, seconds in race.seconds.items():
        record(f"CPU, best {K} of {VECTORS}, M = {m}", name, seconds)


def test_append(benchmark, record):
    """The slowest is the one that finds its index full, and doubles it."""
    ours, batches = our_index("int8", filled()), np.split(filled()[: 50 * APPENDED], 50)
    theirs = {f"faiss int8 {kind}": faiss_index(kind, filled()).add for kind in ("SQ8", "uniform")}
    for name, add in {"tilequant int8": ours.append, **theirs}.items():
        wait_for_quiet()
        times = [seconds_of(functools.partial(add, batch)) for batch in batches]
        record(f"CPU, appending {APPENDED} rows, median", name, statistics.median(times))
        record(f"CPU, appending {APPENDED} rows, slowest", name, max(times))
    assert len(ours) == VECTORS + len(batches) * APPENDED
    benchmark.pedantic(ours.append, batches[:1], rounds=20)
