"""Encoding and decoding on one thread, beside ggml's C, and the memory that encoding takes."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import ggml_peer
import tilequant as tq
from checks import check_product
from support import IQ_TYPES, quantized_like, relative_error
from tilequant.files.gguf_tensors import as_stored

SHAPE = (1024, 4096)
ENGINES = [f"tilequant {name}" for name in tq.FORMATS] + [
    f"ggml {name}" for name in ggml_peer.TYPES
]
ENCODERS = [engine for engine in ENGINES if engine.split()[1] not in IQ_TYPES]


def each_of(engines):
    return pytest.mark.parametrize("engine", engines, ids=lambda name: name.replace(" ", "-"))


@pytest.fixture(scope="module")
def values():
    threads = tq.get_num_threads()
    tq.set_num_threads(1)
    yield np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    tq.set_num_threads(threads)


def largest_error(name):
    """A little over what rounding Gaussian values to the format's levels must cost."""
    format = tq.FORMATS[name]
    if format.value.startswith("e"):
        return 0.3 / 2**format.scheme.field.value_format.mantissa_bits
    if name in ("q1_0", "q2_0"):
        return {"q1_0": 0.62, "q2_0": 0.78}[name]
    return 2.6 / (3 if format.scheme.is_ternary else 2**format.scheme.field.bits)


@each_of(ENCODERS)
def test_encode(benchmark, record, values, engine):
    library, name = engine.split()
    benchmark.group = f"encoding {SHAPE} on one thread"
    if library == "ggml":
        ggml = ggml_peer.library()
        decoded = ggml.decode(name, benchmark(ggml.encode, name, values), SHAPE)
    else:
        tq.quantize(values[:1], name)
        decoded = benchmark(tq.quantize, values, name).dequantize()
    assert relative_error(decoded, values) < largest_error(name)
    record(benchmark.group, engine, benchmark.stats["median"])


@each_of(ENGINES)
def test_decode(benchmark, record, values, engine):
    library, name = engine.split()
    benchmark.group = f"decoding {SHAPE} on one thread"
    if library == "ggml":
        w = quantized_like(values, as_stored(tq.FORMATS[name]))
        blocks = np.frombuffer(w.tobytes(), np.uint8)
        decoded = benchmark(ggml_peer.library().decode, name, blocks, SHAPE)
    else:
        w = quantized_like(values, tq.FORMATS[name])
        w.dequantize()
        decoded = benchmark(w.dequantize)
    check_product(engine, values[:4] @ w.T, values[:4], decoded)  # the kernels decode on their own
    record(benchmark.group, engine, benchmark.stats["median"])


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("name", ["q4_0", "nvfp4", "q4_k", "fp8_block"])
def test_encoding_memory(benchmark, values, name, dtype):
    """The peak beyond the input and the result, as a share of those two."""
    x = np.tile(values.astype(dtype), (4, 1))
    tq.quantize(x[:1], name)
    tracemalloc.start()
    w = benchmark.pedantic(tq.quantize, (x, name))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    extra = benchmark.extra_info["extra_memory"] = (peak - w.nbytes) / (x.nbytes + w.nbytes)
    print(f" {name} from {x.dtype}: {extra:.1%} extra memory")
    assert extra < 0.1


@pytest.mark.parametrize("rows", [1, 4])
def test_memory_of_a_few_rows(benchmark, values, rows):
    """What 16 million values in so few rows keep, as a multiple of `nbytes`."""
    x = np.resize(values, (rows, (1 << 24) // rows))
    tq.quantize(x[:, :4096], "q4_0")  # so that compiling is not counted
    tracemalloc.start()
    w = benchmark.pedantic(tq.quantize, (x, "q4_0"))
    kept = benchmark.extra_info["kept_memory"] = tracemalloc.get_traced_memory()[0] / w.nbytes
    tracemalloc.stop()
    print(f" {rows} rows keep {kept:.3f} times nbytes")
    assert kept < 1.05
