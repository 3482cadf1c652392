"""`topk` on 500,000 vectors of 384 in int8 on a GPU, beside torch in float16."""

import pytest

import tilequant as tq
from test_cuda_layers import timed

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")

VECTORS, COLUMNS, K = 500_000, 384, 10


@pytest.mark.parametrize("engine", ["torch dense", "tilequant int8"])
@pytest.mark.parametrize("m", [1, 256])
def test_search(benchmark, record, m, engine):
    vectors = torch.nn.functional.normalize(torch.randn(VECTORS, COLUMNS, device="cuda"))
    queries, b = vectors[:m].half(), vectors.half().T
    w = tq.quantize(vectors, "int8")
    searches = {
        "torch dense": lambda: torch.topk(queries @ b, K),
        "tilequant int8": lambda: tq.topk(queries, w.T, K),
    }
    group, work = f"best {K} of {VECTORS}, M = {m}", m * vectors.numel()
    _, indices = timed(benchmark, record, group, engine, [searches[engine]], work)
    assert indices[:, 0].tolist() == list(range(m))
