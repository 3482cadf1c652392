"""The float64 oracle for `topk`."""

import numpy as np

import tilequant as tq

METRICS = "dot", "cosine", "l2"


def exact_scores(x, vectors, metric):
    """Every score, and the size that its rounding errors are a fraction of."""
    x, vectors = np.asarray(x, np.float64), np.asarray(vectors, np.float64)
    ours, theirs = np.linalg.norm(x, axis=-1, keepdims=True), np.linalg.norm(vectors, axis=-1)
    if metric == "l2":
        return ((x[..., None, :] - vectors) ** 2).sum(-1), ours**2 + theirs**2
    dots, sizes = x @ vectors.T, ours * theirs
    return (dots, sizes) if metric == "dot" else (dots / np.where(sizes, sizes, 1), sizes * 0 + 1)


def best_first(scores, k, metric="dot"):
    """A stable sort gives ties to the lower index, and puts NaN last."""
    indices = np.argsort(scores if metric == "l2" else -scores, kind="stable")[..., :k]
    return np.take_along_axis(scores, indices, -1), indices


def assert_best(found, x, vectors, k, metric, tolerance=1e-5):
    """Distinct columns with their own scores, as good as the best to within rounding."""
    (scores, indices), (exact, sizes) = found, exact_scores(x, vectors, metric)
    assert scores.shape == indices.shape == (*np.shape(x)[:-1], k)
    assert indices.dtype == np.int64
    assert indices.min() >= 0
    assert np.diff(np.sort(indices)).all()
    (best, wanted), scores = best_first(exact, k, metric), scores.astype(np.float64)
    slack = tolerance * np.maximum(*(np.take_along_axis(sizes, at, -1) for at in (indices, wanted)))
    assert (abs(scores - np.take_along_axis(exact, indices, -1)) <= slack).all()
    assert (abs(scores - best) <= slack).all()
    assert (np.diff(scores) * (1 if metric == "l2" else -1) >= 0).all()


def assert_found(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def small_integers(queries, vectors, columns=32):
    """Queries, and an int8 index, whose scores are exact in float32 and often tie."""
    random = np.random.default_rng(vectors)
    codes = random.integers(-1, 2, (vectors, columns), np.int8)
    w = tq.from_parts("int8", codes, np.ones((vectors, 1), np.float32))
    return random.integers(-1, 2, (queries, columns)).astype(np.float32), w
