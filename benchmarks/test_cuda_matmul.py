"""`x @ w.T` on a GPU, through the public API, beside Humming, cuBLAS, `_scaled_mm` and tinygemm.

Read the closing table: it has the device's times, and pytest-benchmark's has the host's.
"""

import functools

import pytest

import cuda_shapes
import humming_peer
import tilequant as tq
from tilequant_kernels.cuda.gemm import planning

torch, _ = pytest.importorskip("torch"), pytest.importorskip("numba_cuda")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")

from cuda_weights import (  # noqa: E402
    SAMPLE_ROWS,
    dense,
    error_of,
    fits,
    quantized,
    quantized_sample,
    sample,
    sample_values,
)
from graphs import Replay, copies  # noqa: E402

SHAPES = [*cuda_shapes.REAL_LAYERS, *cuda_shapes.random_shapes(8)]
FOUR_BITS = "int4", "q4_0", "mxfp4", "nvfp4", "q4_k", "nf4", "iq4_xs"
WIDER = "q6_k", "q8_0", "fp8_e4m3"
ROUNDED = "int4 int8", "mxfp4 fp8", "fp8_e4m3 fp8"
# A variant rounds `x`, turns dependent launch off, or takes the kernels for cards without wgmma.
OURS = {
    "float16": (*FOUR_BITS, *WIDER, *ROUNDED, "int4 serial", "int4 mma.sync"),
    "bfloat16": ("int4", "mxfp4"),
    "float32": FOUR_BITS,
}
PEERS = {
    "float16": ("Humming int4", "_scaled_mm fp8_e4m3", "_scaled_mm fp8_e4m3 fast", "reading int4"),
    "bfloat16": ("tinygemm int4",),
    "float32": (),
}
STRATEGIES = [
    ("mxfp4", "placed"),
    ("mxfp4", "reinterpreted"),
    ("fp8_e4m3", "byte"),
    ("fp8_e4m3", "placed"),
]
STRATEGY_ROWS = 1, 16, 64
TOLERANCES = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3, "int8": 1.2e-2, "fp8": 4e-2}
PEER_TOLERANCE = 0.2  # from the floats, since each peer quantizes them in its own way


def is_raced(engine, band):
    """Rounding `x` is for many rows. tinygemm is for a few, and reading is the ceiling for one."""
    if engine.endswith((" int8", " fp8")) or "_scaled_mm" in engine:
        return band[0] > 64
    return band[1] <= {"reading": 1, "tinygemm": 64}.get(engine.split()[0], band[1])


def ours(x, n, k, name, variant=None, decode=None):
    activations = variant if variant in ("int8", "fp8") else None
    weights = quantized(name, n, k)
    for w in weights:
        w._storage.prepared_calls.clear()  # it may hold another variant's plan
    return [lambda w=w: tq.matmul(x, w.T, activations=activations, decode=decode) for w in weights]


def cublas(x, n, k, name):
    weights = [dense(n, k).to(x.dtype) for _ in range(copies(x.itemsize * n * k))]
    return [lambda w=w: x @ w.T for w in weights]


def tinygemm(x, n, k, name):
    parts = quantized_sample(name, k).parts()[:2]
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
    (codes, scales), fused = to_fp8(dense(n, k)), torch.compile(to_fp8, dynamic=True)

    def product(w):
        rounded, x_scales = fused(x)
        options = {"out_dtype": torch.bfloat16, "use_fast_accum": variant == "fast"}
        return torch._scaled_mm(rounded, w.T, x_scales, scales.T, **options)

    return [functools.partial(product, codes.clone()) for _ in range(copies(n * k))]


@functools.lru_cache(maxsize=len(humming_peer.CONFIGS))
def humming_layers(name, n, k, dtype):
    return humming_peer.layers(name, dense(n, k), dtype, copies(n * k // 2))


def humming(x, n, k, name):
    return humming_peer.calls(humming_layers(name, n, k, x.dtype), x)


def reading(x, n, k, name):
    import cuda_ceilings

    return cuda_ceilings.reading(int(n * k * tq.FORMATS[name].bits_per_weight / 8))


LIBRARIES = {
    "tilequant": ours,
    "cuBLAS": cublas,
    "tinygemm": tinygemm,
    "_scaled_mm": scaled_mm,
    "Humming": humming,
    "reading": reading,
}


def timed(benchmark, calls, x, n, k, name=None):
    """The seconds of a call, and its error: from `name`'s own values, or else from the floats."""
    replay = Replay(calls, len(x) * n * k * (12 if x.dtype == torch.float32 else 1))
    benchmark.pedantic(replay, rounds=3)
    rows = sample_values(name, k) if name else sample(k)
    return replay.seconds, 0 if replay.result is None else error_of(replay.result, x, rows)


def pytest_generate_tests(metafunc):
    if "engine" in metafunc.fixturenames:
        cases = [
            pytest.param(dtype, band, engine, id=f"{dtype}-m{band[1]}_-{engine.replace(' ', '-')}")
            for dtype, names in OURS.items()
            for band in cuda_shapes.BANDS
            for engine in ("cuBLAS dense", *PEERS[dtype], *(f"tilequant {name}" for name in names))
            if is_raced(engine, band)
        ]
        metafunc.parametrize(("dtype", "band", "engine"), cases)


def test_cuda_matmul(benchmark, record, monkeypatch, shape, dtype, band, engine):
    import cuda_ceilings

    (n, k), (library, name, *variant) = shape, engine.split()
    if name in tq.FORMATS and not fits(name, k):
        pytest.skip("K is not whole blocks")
    if variant == ["serial"]:
        monkeypatch.setattr("tilequant_kernels.cuda.runtime.launch.dependent_launch", False)
    if variant == ["mma.sync"]:
        monkeypatch.setattr(planning, "WGMMA_CAPABILITY", None)
        monkeypatch.setattr(planning, "plan_product", planning.plan_product.__wrapped__)  # uncached
    m = cuda_shapes.rows_for(shape)[cuda_shapes.BANDS.index(band)]
    x = torch.randn(m, k, device="cuda").to(getattr(torch, dtype))
    benchmark.group = f"{torch.cuda.get_device_name()}, {dtype}, N = {n}, K = {k}, M = {m}"
    calls, is_ours = LIBRARIES[library](x, n, k, name, *variant), library == "tilequant"
    seconds, error = timed(benchmark, calls, x, n, k, name if is_ours else None)
    facts = {"shape": shape, "m": m, "band": band, "activations": dtype, "seed": cuda_shapes.SEED}
    if is_ours:
        kind = dtype
        if variant in (["int8"], ["fp8"]):  # the dispatcher rounds only where that pays
            kind = tq.explain(x, quantized(name, n, k)[0].T, activations=variant[0]).activations
            facts["declined"] = kind == dtype
        facts |= {"bits": tq.FORMATS[name].bits_per_weight, "error": error}
        facts["bandwidth"] = cuda_ceilings.read_bandwidth()
        facts["peak"] = cuda_ceilings.multiply_adds_per_second(kind != dtype)
    assert error < (TOLERANCES[kind] if is_ours else PEER_TOLERANCE)
    record(benchmark.group, engine, seconds, **facts)


@pytest.mark.parametrize("m", STRATEGY_ROWS, ids="m{}_".format)
@pytest.mark.parametrize(("name", "decode"), STRATEGIES)
def test_decoding_strategies(benchmark, record, m, name, decode):
    x, n, k = torch.randn(m, 4096, device="cuda").half(), 14336, 4096
    seconds, error = timed(benchmark, ours(x, n, k, name, decode=decode), x, n, k, name)
    assert error < TOLERANCES["float16"]
    group = f"decoding strategies, M = {m}"
    record(group, f"tilequant {name} {decode}", seconds, strategy=f"{name} {decode}", m=m)


@pytest.mark.parametrize("m", [1, 64])
def test_host_time_of_an_eager_call(benchmark, record, m):
    x, w = torch.randn(m, 256, device="cuda").half(), tq.quantize(dense(256, 256), "int4")
    assert (x @ w.T).shape == (m, 256)
    benchmark.pedantic(lambda: x @ w.T, rounds=20, iterations=100)
    record(f"host time, M = {m}", "tilequant int4", benchmark.stats["median"])
