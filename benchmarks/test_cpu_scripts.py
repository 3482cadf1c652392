"""What a numeric script asks of a tensor, against NumPy on the decoded array."""

import numpy as np
import pytest

import tilequant as tq
from racing import Race, track

N, K = 500_000, 384
JOBS = {
    "float64 matvec": lambda a, x, grad: np.einsum("nk,k", a, x[0], optimize=True),
    "float64 rmatvec": lambda a, x, grad: np.einsum("nk,n", a, grad, optimize=True),
    "float64, 16 vectors": lambda a, x, grad: np.inner(x, a),
    "row norms": lambda a, x, grad: np.linalg.norm(a, axis=1),
}


@pytest.fixture(scope="module", params=["int8", "q4_0"])
def w(request):
    rows = np.random.default_rng(0).standard_normal((N // 100, K), np.float32)
    return tq.quantize(rows, request.param)[np.arange(N) % len(rows)]


@pytest.mark.parametrize("job", JOBS)
def test_against_the_decoded_array(benchmark, record, w, job):
    random, run = np.random.default_rng(1), JOBS[job]
    x, grad = random.standard_normal((16, K)), random.standard_normal(N)
    dense = w.dequantize(np.float64 if "float64" in job else np.float32)
    expected = run(dense, x, grad)
    error = np.linalg.norm(run(w, x, grad) - expected) / np.linalg.norm(expected)
    assert error < (1e-13 if "float64" in job else 1e-6)
    ours = [lambda: run(w, x, grad)]
    race = Race({f"tilequant {w.format}": ours, "numpy dense": [lambda: run(dense, x, grad)]})
    race.run(3)
    for engine, seconds in race.seconds.items():
        record(f"{job}, {N} x {K} in {w.format}", engine, seconds)
    track(benchmark, ours)
