"""`x @ w.T` on a GPU, through the public API, beside cuBLAS and PyTorch's tinygemm.

Read the closing table: it has the device's times, and pytest-benchmark's has the host's.
"""

import functools

import pytest

import tilequant as tq

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")

FORMATS = "int4", "q4_0", "mxfp4", "nvfp4", "nf4", "q4_k", "q6_k", "q8_0", "int8", "fp8_e4m3"
ENGINES = ["cuBLAS dense", "tinygemm int4", "tilequant int4 serial"]
ENGINES += [f"tilequant {name}" for name in FORMATS]


@functools.lru_cache(maxsize=1)
def dense(n, k):
    return torch.randn(n, k, device="cuda", generator=torch.Generator("cuda").manual_seed(0)) / 16


@functools.lru_cache(maxsize=len(FORMATS))
def quantized(name, n, k):
    from graphs import copies

    w = tq.quantize(dense(n, k), name, method="up" if name.endswith("_k") else None)
    return [w, *(w[:] for _ in range(copies(w.nbytes) - 1))]


def calls_of(engine, x, n, k):
    from graphs import copies

    library, name = engine.split()[:2]
    if library == "tilequant":
        return [lambda w=w: x @ w.T for w in quantized(name, n, k)]
    if library == "cuBLAS":
        weights = [dense(n, k).to(x.dtype) for _ in range(copies(2 * n * k))]
        return [lambda w=w: x @ w.T for w in weights]
    if x.dtype != torch.bfloat16 or k % 128 or len(x) > 64:
        pytest.skip("tinygemm is for a few rows of bfloat16 and whole groups")
    codes, scales = (torch.as_tensor(part).cuda() for part in quantized(name, n, k)[0].parts()[:2])
    nibbles = (codes + 8).to(torch.uint8)
    packed = torch._convert_weight_to_int4pack(nibbles[:, ::2] << 4 | nibbles[:, 1::2], 8)
    terms = torch.stack([scales.T, torch.zeros_like(scales.T)], -1).bfloat16()
    pairs = [(packed.clone(), terms.clone()) for _ in range(copies(packed.nbytes))]
    return [lambda w=w, s=s: torch._weight_int4pack_mm(x, w, 128, s) for w, s in pairs]


@pytest.mark.parametrize("engine", ENGINES, ids=lambda engine: engine.replace(" ", "-"))
@pytest.mark.parametrize("m", [1, 16, 64, 256, 4096], ids="m{}_".format)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_cuda_matmul(benchmark, record, monkeypatch, shape, dtype, m, engine):
    from graphs import Replay

    n, k = shape
    if "_k" in engine and k % 256:
        pytest.skip("K is not whole blocks")
    if engine.endswith("serial"):
        monkeypatch.setattr("tilequant_kernels.cuda.launch.dependent_launch", False)
    x = torch.randn(m, k, device="cuda").to(getattr(torch, dtype))
    replay = Replay(calls_of(engine, x, n, k), m)
    exact = x[:16].float() @ dense(n, k).T
    assert (replay.result[:16] - exact).norm() < 0.2 * exact.norm()
    benchmark.group = f"{torch.cuda.get_device_name()}, {dtype}, N = {n}, K = {k}, M = {m}"
    benchmark.pedantic(replay, rounds=5)
    record(benchmark.group, engine, replay.seconds)


@pytest.mark.parametrize("m", [1, 64])
def test_host_time_of_an_eager_call(benchmark, record, m):
    x, w = torch.randn(m, 256, device="cuda").half(), tq.quantize(dense(256, 256), "int4")
    assert (x @ w.T).shape == (m, 256)
    benchmark.group = f"host time, M = {m}"
    benchmark(lambda: x @ w.T)
    record(benchmark.group, "tilequant int4", benchmark.stats["median"])
