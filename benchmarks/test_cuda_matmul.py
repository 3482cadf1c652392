"""`x @ w.T` on a GPU, through the public API, beside Humming, cuBLAS, `_scaled_mm` and tinygemm.

Read the closing table: it has the device's times, and pytest-benchmark's has the host's.
"""

import functools

import numpy as np
import pytest

import humming_peer
import tilequant as tq

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")

SHAPES = [(4096, 4096), (14336, 4096), (4096, 14336), (28672, 8192), (2880, 2880)]
ROWS, DTYPES = (1, 16, 64, 256, 4096), ("float16", "bfloat16")
FOUR_BITS = "int4", "mxfp4", "nvfp4", "q4_0", "q4_k", "nf4", "iq4_xs", "int4_zero"
WIDER = "q5_0", "q6_k", "mxfp6_e2m3", "q8_0", "int8", "fp8_e4m3"
FORMATS = {**tq.FORMATS, "int4_zero": tq.Format("u4", 128, "f16", zero_point=True)}
ROUNDED = (
    "int4 int8",
    "int4 fp8",
    "mxfp4 fp8",
    "int8 int8",
    "fp8_e4m3 fp8",
    "fp8_block fp8",
)
# A variant rounds `x`, turns dependent launch off, or takes the kernels for cards without wgmma.
OURS = *FOUR_BITS, *WIDER, *ROUNDED, "int4 serial", "int4 mma.sync"
ENGINES = [
    "cuBLAS dense",
    "tinygemm int4",
    "_scaled_mm fp8_e4m3",
    "_scaled_mm fp8_e4m3 fast",
    *(f"Humming {name}" for name in humming_peer.CONFIGS),
    *(f"reading {name}" for name in FOUR_BITS),
    *(f"tilequant {name}" for name in OURS),
]
STRATEGIES = [
    ("mxfp4", "placed"),
    ("mxfp4", "reinterpreted"),
    ("fp8_e4m3", "byte"),
    ("fp8_e4m3", "placed"),
]
STRATEGY_ROWS = 1, 16, 64
SAMPLE_ROWS = 64  # repeated to fill the matrix, since searching encoders are slow


def fits(name, k):
    return not FORMATS[name].layout or k % FORMATS[name].layout.values == 0


@functools.lru_cache(maxsize=1)
def dense(n, k):
    rows = np.random.default_rng(0).standard_normal((SAMPLE_ROWS, k), np.float32) / 16
    return torch.as_tensor(rows).cuda().repeat(n // SAMPLE_ROWS, 1)


@functools.lru_cache(maxsize=16)
def quantized(name, n, k):
    from graphs import copies

    count = copies(int(n * k * FORMATS[name].bits_per_weight / 8))
    if not FORMATS[name].recipe.budgets:
        return [tq.quantize(dense(n, k), FORMATS[name]) for _ in range(count)]
    few = tq.quantize(dense(n, k)[:SAMPLE_ROWS], name)
    return [few[np.arange(n) % SAMPLE_ROWS] for _ in range(count)]


def ours(x, n, k, name, variant=None, decode=None):
    activations = variant if variant in ("int8", "fp8") else None
    weights = quantized(name, n, k)
    for w in weights:
        w._storage.prepared_calls.clear()  # it may hold another variant's plan
    return [lambda w=w: tq.matmul(x, w.T, activations=activations, decode=decode) for w in weights]


def cublas(x, n, k, name):
    from graphs import copies

    weights = [dense(n, k).to(x.dtype) for _ in range(copies(2 * n * k))]
    return [lambda w=w: x @ w.T for w in weights]


def tinygemm(x, n, k, name):
    from graphs import copies

    if x.dtype != torch.bfloat16 or k % 128 or len(x) > 64:
        pytest.skip("tinygemm is for a few rows of bfloat16 and whole groups")
    parts = tq.quantize(dense(n, k)[:SAMPLE_ROWS], name).parts()[:2]
    codes, scales = (torch.as_tensor(part).cuda().repeat(n // SAMPLE_ROWS, 1) for part in parts)
    nibbles = (codes + 8).to(torch.uint8)
    packed = torch._convert_weight_to_int4pack(nibbles[:, ::2] << 4 | nibbles[:, 1::2], 8)
    terms = torch.stack([scales.T, torch.zeros_like(scales.T)], -1).bfloat16()
    pairs = [(packed.clone(), terms.clone()) for _ in range(copies(packed.nbytes))]
    return [lambda w=w, s=s: torch._weight_int4pack_mm(x, w, 128, s) for w, s in pairs]


def to_fp8(rows):
    scales = rows.abs().amax(1, keepdim=True).float() / 448
    return (rows / scales).to(torch.float8_e4m3fn), scales


def scaled_mm(x, n, k, name, variant=None):
    """With a scale for each row of both. `torch.compile` fuses the rounding into one kernel."""
    from graphs import copies

    (codes, scales), fused = to_fp8(dense(n, k)), torch.compile(to_fp8, dynamic=True)

    def product(w):
        rounded, x_scales = fused(x)
        options = {"out_dtype": torch.bfloat16, "use_fast_accum": variant == "fast"}
        return torch._scaled_mm(rounded, w.T, x_scales, scales.T, **options)

    return [functools.partial(product, codes.clone()) for _ in range(copies(n * k))]


@functools.lru_cache(maxsize=len(humming_peer.CONFIGS))
def humming_layers(name, n, k, dtype):
    from graphs import copies

    return humming_peer.layers(name, dense(n, k), dtype, copies(n * k // 2))


def humming(x, n, k, name):
    return humming_peer.calls(humming_layers(name, n, k, x.dtype), x)


def reading(x, n, k, name):
    import cuda_ceilings

    return cuda_ceilings.reading(int(n * k * FORMATS[name].bits_per_weight / 8))


LIBRARIES = {
    "tilequant": ours,
    "cuBLAS": cublas,
    "tinygemm": tinygemm,
    "_scaled_mm": scaled_mm,
    "Humming": humming,
    "reading": reading,
}


def timed(benchmark, calls, x, n, k):
    from graphs import Replay

    replay = Replay(calls, len(x))
    if replay.result is not None:
        exact = x[-16:].float() @ dense(n, k)[:SAMPLE_ROWS].T
        assert (replay.result[-16:, -SAMPLE_ROWS:] - exact).norm() < 0.2 * exact.norm()
    benchmark.pedantic(replay, rounds=3)
    return replay.seconds


def pytest_generate_tests(metafunc):
    if "engine" in metafunc.fixturenames:
        cases = [(m, e) for m in ROWS for e in ENGINES if m == 1 or "reading" not in e]
        metafunc.parametrize(
            ("m", "engine"), cases, ids=[f"m{m}_-{e.replace(' ', '-')}" for m, e in cases]
        )


@pytest.mark.parametrize("dtype", DTYPES)
def test_cuda_matmul(benchmark, record, monkeypatch, shape, dtype, m, engine):
    import cuda_ceilings

    (n, k), (library, name, *variant) = shape, engine.split()
    if name in FORMATS and not fits(name, k):
        pytest.skip("K is not whole blocks")
    if variant == ["serial"]:
        monkeypatch.setattr("tilequant_kernels.cuda.runtime.launch.dependent_launch", False)
    if variant == ["mma.sync"]:
        monkeypatch.setattr("tilequant_kernels.cuda.gemm.planning.WGMMA_CAPABILITY", None)
    x = torch.randn(m, k, device="cuda").to(getattr(torch, dtype))
    benchmark.group = f"{torch.cuda.get_device_name()}, {dtype}, N = {n}, K = {k}, M = {m}"
    seconds = timed(benchmark, LIBRARIES[library](x, n, k, name, *variant), x, n, k)
    facts = {"shape": shape, "m": m, "activations": dtype}
    if library == "tilequant":
        facts["bits"] = FORMATS[name].bits_per_weight
        facts["bandwidth"] = cuda_ceilings.read_bandwidth()
        rounds = variant in (["int8"], ["fp8"])
        if rounds:  # the dispatcher rounds only where that pays
            plan = tq.explain(x, quantized(name, n, k)[0].T, activations=variant[0])
            facts["declined"], rounds = plan.activations == dtype, plan.activations != dtype
        facts["peak"] = cuda_ceilings.multiply_adds_per_second(rounds)
    record(benchmark.group, engine, seconds, **facts)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("m", STRATEGY_ROWS, ids="m{}_".format)
@pytest.mark.parametrize(("name", "decode"), STRATEGIES)
def test_decoding_strategies(benchmark, record, dtype, m, name, decode):
    x, n, k = torch.randn(m, 4096, device="cuda").to(getattr(torch, dtype)), 14336, 4096
    seconds = timed(benchmark, ours(x, n, k, name, decode=decode), x, n, k)
    group = f"decoding strategies, {dtype}, M = {m}"
    record(group, f"tilequant {name} {decode}", seconds, strategy=f"{name} {decode} {dtype}", m=m)


@pytest.mark.parametrize("m", [1, 64])
def test_host_time_of_an_eager_call(benchmark, record, m):
    x, w = torch.randn(m, 256, device="cuda").half(), tq.quantize(dense(256, 256), "int4")
    assert (x @ w.T).shape == (m, 256)
    benchmark.pedantic(lambda: x @ w.T, rounds=20, iterations=100)
    record(f"host time, M = {m}", "tilequant int4", benchmark.stats["median"])
