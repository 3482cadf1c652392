"""`quantize(..., hessian=)`, against its objective in float64 and a textbook GPTQ."""

import numpy as np
import pytest

import tilequant as tq

K = 256
# One of each kind of grid. They share their searches with other tests, which saves compiling.
FORMATS = [
    *("q4_0", "q4_1", "q8_0", "q4_k", "q6_k", "iq4_xs", "tq2_0", "mxfp4", "nvfp4", "nf4", "int4"),
    "fp8_e4m3",
    tq.Format("u4", 128, "f16", zero_point=True),
    tq.Format("q4s", (16, 32), "f32"),
]


def inputs(samples=1024, columns=K, seed=0):
    """Correlated, and with columns of very different sizes."""
    random = np.random.default_rng(seed)
    mixing = random.standard_normal((columns, columns)) / np.arange(1, columns + 1)[:, None] ** 0.7
    return random.standard_normal((samples, columns)) @ mixing * random.lognormal(size=columns)


def weights(*shape):
    return np.random.default_rng(1).standard_normal(shape).astype(np.float32)


def losses(w, q, x):
    return np.square((np.float64(q.dequantize()) - w) @ x.T).sum(-1)


def both(w, format, x):
    """Each row's loss with the Hessian, and with only its diagonal."""
    hessian = x.T @ x
    weighed = tq.quantize(w, format, method="search", importance=hessian.diagonal())
    ours = tq.quantize(w, format, hessian=hessian)
    assert (ours.format, ours.shape, ours.nbytes) == (weighed.format, w.shape, weighed.nbytes)
    return losses(w, ours, x), losses(w, weighed, x)


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_every_row_gains_on_importance(format):
    ours, weighed = both(weights(40, K), format, inputs())
    assert (ours <= weighed).all()
    assert ours.sum() < 0.5 * weighed.sum()


def test_it_matches_or_beats_gptq_on_the_same_scales():
    w, x = weights(32, K), inputs()
    ours, hessian = tq.quantize(w, "q4_0", hessian=x.T @ x), x.T @ x
    order = np.argsort(-hessian.diagonal())
    scales = np.float64(ours.parts().scales).repeat(32, 1)[:, order]
    damped = hessian[order][:, order] + 0.01 * hessian.diagonal().mean() * np.eye(K)
    upper, moved = np.linalg.cholesky(np.linalg.inv(damped)).T, np.float64(w[:, order])
    for k in range(K):
        rounded = (moved[:, k] / scales[:, k]).round().clip(-8, 7) * scales[:, k]
        moved[:, k:] -= np.outer((moved[:, k] - rounded) / upper[k, k], upper[k, k:])
    theirs = np.square((moved - w[:, order]) @ x.T[order]).sum()
    assert losses(w, ours, x).sum() < theirs


@pytest.mark.parametrize("trouble", ["dead", "few", "one", "repeated"])
def test_awkward_inputs(trouble):
    x = inputs({"few": 20, "one": 1}.get(trouble, 1024))
    x[:, ::3] *= trouble != "dead"
    if trouble == "repeated":
        x[:, 1::2] = x[:, ::2]
    ours, weighed = both(w := weights(32, K), "q4_0", x)
    assert (ours <= weighed).all()
    assert ours.sum() < 0.5 * weighed.sum()
    # Columns that the samples say nothing about must still be near.
    error = tq.quantize(w, "q4_0", hessian=np.float32(x).T @ np.float32(x)).dequantize() - w
    assert np.sqrt(np.mean(error**2)) < 0.4


def test_outliers_neither_drown_the_rest_nor_overfit():
    w, x = weights(32, K), inputs(4096)
    x[:, 5::100] *= 1e4
    hessian, unseen = x[:2048].T @ x[:2048], x[2048:]
    weighed = tq.quantize(w, "q4_0", method="search", importance=hessian.diagonal())
    ratios = losses(w, tq.quantize(w, "q4_0", hessian=hessian), unseen) / losses(w, weighed, unseen)
    assert np.median(ratios) < 0.5


@pytest.mark.parametrize("shape", [(K,), (3, 7, K), (5, 200), (700, K)])
def test_other_shapes(shape):
    ours, weighed = both(weights(*shape), "int4", inputs(columns=shape[-1]))
    assert (ours <= weighed).all()
    assert ours.sum() < 0.6 * weighed.sum()


@pytest.mark.parametrize("shape", [(0, K), (4, 0)])
def test_nothing_to_encode(shape):
    assert tq.quantize(np.zeros(shape), "q4_0", hessian=np.eye(shape[1])).shape == shape


@pytest.mark.parametrize("power", [-90, 90])
def test_the_units_of_either_do_not_matter(power):
    w, hessian = weights(16, K), inputs().T @ inputs()
    w[3], w[4, :32] = 0, 0
    scaled = tq.quantize(np.ldexp(w, power), "mxfp4", hessian=np.ldexp(hessian, 10 * power))
    expected = tq.quantize(w, "mxfp4", hessian=hessian).dequantize()
    np.testing.assert_array_equal(scaled.dequantize(), np.ldexp(expected, power))


def test_no_samples_or_no_correlation_is_a_plain_search():
    w = weights(16, K)
    expected = tq.quantize(w, "q4_0", method="search").tobytes()
    for hessian in np.zeros((K, K)), np.eye(K):
        assert tq.quantize(w, "q4_0", hessian=hessian).tobytes() == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hessian": np.ones(K)}, r"shape \(256, 256\)"),
        ({"hessian": np.eye(K, dtype=complex)}, "real numbers"),
        ({"hessian": np.full((K, K), np.nan)}, "finite"),
        ({"hessian": -np.eye(K)}, "semidefinite"),
        ({"hessian": 2 - np.eye(K)}, "semidefinite"),
        ({"hessian": 1 - np.eye(K)}, "semidefinite"),
        ({"hessian": np.eye(K), "method": "up"}, "method is 'up'"),
        ({"hessian": np.eye(K), "importance": np.ones(K)}, "importance or hessian"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        tq.quantize(weights(2, K), "q4_0", **options)


def test_a_weight_that_is_not_finite_is_named():
    (w := weights(2, K))[1, 7] = np.inf
    with pytest.raises(ValueError, match=r"x\[1, 7\] is inf"):
        tq.quantize(w, "q4_0", hessian=np.eye(K))
