"""`topk` on 500,000 vectors of 384 in int8 on a GPU, beside torch on dense vectors."""

import pytest

import tilequant as tq
from test_cuda_layers import timed

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")

VECTORS, COLUMNS = 500_000, 384


@pytest.mark.parametrize("engine", ["torch dense", "tilequant int8"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("k", [10, 100, 1000])
@pytest.mark.parametrize("m", [1, 256])
def test_search(benchmark, record, m, k, dtype, engine):
    vectors = torch.nn.functional.normalize(torch.randn(VECTORS, COLUMNS, device="cuda"))
    queries, b = vectors[:m].to(dtype), vectors.to(dtype).T
    w = tq.quantize(vectors, "int8")
    searches = {
        "torch dense": lambda: torch.topk(queries @ b, k),
        "tilequant int8": lambda: tq.topk(queries, w.T, k),
    }
    group, work = f"best {k} of {VECTORS} in {dtype}, M = {m}", m * vectors.numel()
    _, indices = timed(benchmark, record, group, engine, [searches[engine]], work)
    assert indices[:, 0].tolist() == list(range(m))
