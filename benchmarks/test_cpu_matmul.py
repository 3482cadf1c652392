"""`x @ w.T` on the CPU, beside ggml, onnxruntime and NumPy, with equal threads.

`x` is recorded from real models.
The closing table has every engine's time in the race. pytest-benchmark's has one product of ours.
"""

import functools
from typing import NamedTuple

import numpy as np
import pytest

import ceilings
import ggml_peer
import recorded
import tilequant as tq
from checks import check_product, checked_int8_error
from racing import Race, Turn, track

# No tile was tuned on these: Llama 3.2 3B's down projection, and Qwen2.5 1.5B's up projection.
SHAPES = [(3072, 8192), (8960, 1536)]
ROWS = 1, 8, 16, 64, 512
GGML_TYPES = [name for name in ggml_peer.TYPES if name != "ggml_mxfp4"]  # mxfp4 stands for it
FLOAT_FORMATS = "q4_0", "q4_k", "mxfp4", "nvfp4", "nf4", "int4", "q8_0", "int8", "fp8_e4m3", "mxfp8"
SAMPLE_ROWS = 32  # repeated to fill the matrix, since searching encoders are slow

every_m = pytest.mark.parametrize("m", ROWS, ids="m{}_".format)


class Engine(NamedTuple):
    calls: Turn
    rows: np.ndarray  # the sample, as this engine dequantizes it


def copies(shape, m=1):
    """Enough for a turn to last some milliseconds."""
    return min(64, -(-min(250 << 20, (4 << 30) // m) // (shape[0] * shape[1])))


def sample(k):
    return np.random.default_rng(0).standard_normal((SAMPLE_ROWS, k), np.float32)


def repeated(rows, n):
    return np.tile(rows, (n // SAMPLE_ROWS, 1))


def fits(name, shape):
    layout = tq.FORMATS[name].layout
    return not layout or shape[1] % layout.values == 0


@functools.cache
def ggml_blocks(name, k):
    return ggml_peer.library().encode(name, sample(k))


@functools.lru_cache(maxsize=len(FLOAT_FORMATS))
def quantized(name, shape):
    if tq.FORMATS[name].layout:
        few = tq.frombuffer(ggml_blocks(name, shape[1]), name, (SAMPLE_ROWS, shape[1]))
    else:
        few = tq.quantize(sample(shape[1]), name)
    return [few[np.arange(shape[0]) % SAMPLE_ROWS].T for _ in range(copies(shape))]


def ours(name, shape, x, activations):
    weights = quantized(name, shape)[: copies(shape, len(x))]
    calls = [lambda w=w: tq.matmul(x, w, activations=activations) for w in weights]
    return Engine(calls, weights[0].T[:SAMPLE_ROWS].dequantize())


@functools.lru_cache(maxsize=1)
def ggml_paths(name, shape):
    """The dequantized sample, and the weights in each buffer type that takes them."""
    ggml, (n, k) = ggml_peer.library(), shape
    blocks = ggml_blocks(name, k)
    stored = name, repeated(blocks, n), k, copies(shape), tq.get_num_threads()
    paths = {path: ggml_peer.GgmlWeights(*stored, path) for path in ggml.paths}
    supported = {path: weights for path, weights in paths.items() if weights.is_supported}
    return ggml.decode(name, blocks, (SAMPLE_ROWS, k)), supported


@functools.lru_cache(maxsize=1)
def dense(shape):
    return [repeated(sample(shape[1]), shape[0]).T for _ in range(copies(shape))]


def onnxruntime(n, x, count):
    """MatMulNBits in its int8 mode. One graph holds all copies: each session has its own pool."""
    runtime, onnx = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx")
    k = x.shape[1]
    few = tq.quantize(sample(k), "int4")
    codes, scales = few[np.arange(n) % SAMPLE_ROWS].parts()[:2]
    nibbles = np.pad(codes + 8, ((0, 0), (0, -k % 128))).astype(np.uint8)
    packed = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).reshape(n, -1, 64)
    options = {"K": k, "N": n, "bits": 4, "block_size": 128, "accuracy_level": 4}
    nodes, constants = [], []
    for index in range(count):
        names = ["x", f"w{index}", f"s{index}"]
        constants.append(onnx.numpy_helper.from_array(packed, names[1]))
        packed[0, 0, 0] = packed[SAMPLE_ROWS, 0, 0] ^ (index + 1)  # equal constants could be merged
        constants.append(onnx.numpy_helper.from_array(scales.astype("f").ravel(), names[2]))
        nodes.append(
            onnx.helper.make_node(
                "MatMulNBits", names, [f"y{index}"], domain="com.microsoft", **options
            )
        )
    source, *results = (
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None, None])
        for name in ["x", *(f"y{index}" for index in range(count))]
    )
    opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)]
    graph = onnx.helper.make_graph(nodes, "products", [source], results, constants)
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)
    settings = runtime.SessionOptions()
    settings.intra_op_num_threads = tq.get_num_threads()
    session = runtime.InferenceSession(model.SerializeToString(), settings)
    return Engine([lambda: session.run(None, {"x": x})[0]], few.dequantize())


def activations_for(m, shape):
    return recorded.activations(m, shape[1])


def race(shape, x, activations, engines, products_per_call=1):
    """Checks the engines. Gives each one's seconds for a product, and the facts for the report."""
    check, errors = checked_int8_error if activations == "int8" else check_product, {}
    for name, (calls, rows) in engines.items():
        errors[name] = check(name, calls[0](), x, rows)
        # Each of our tensors plans its first product. The peers have one plan for all.
        for call in calls[1:] * ("tilequant" in name):
            call()

    peak = ceilings.multiplying(activations)
    contest = Race({name: engine.calls for name, engine in engines.items()} | {"peak": [peak] * 2})
    contest.run(3)
    times = contest.seconds
    facts = {"shape": shape, "m": len(x), "activations": activations, "errors": errors}
    facts |= {"bandwidth": contest.bytes_per_second, "peak": peak.amount / times.pop("peak")}
    return {name: seconds / products_per_call for name, seconds in times.items()}, facts


def file_results(benchmark, record, our_calls, times, facts):
    benchmark.group = "CPU, {activations} x, N = {shape[0]}, K = {shape[1]}, M = {m}".format(
        **facts
    )
    track(benchmark, our_calls)
    shared = {key: fact for key, fact in facts.items() if key != "errors"}
    for name, seconds in times.items():
        record(benchmark.group, name, seconds, error=facts["errors"][name], **shared)


@every_m
@pytest.mark.parametrize("name", GGML_TYPES, scope="module")
def test_against_ggml(benchmark, record, shape, name, m):
    if not fits(name, shape):
        pytest.skip("K is not whole blocks")
    x = activations_for(m, shape)
    rows, paths = ggml_paths(name, shape)
    engines = {f"tilequant {name}": (own := ours(name, shape, x, "int8"))}
    for path, weights in paths.items():
        engines[f"ggml {name} {path}"] = Engine(weights.products(x)[: copies(shape, m)], rows)
    file_results(benchmark, record, own.calls, *race(shape, x, "int8", engines))


@every_m
def test_against_onnxruntime(benchmark, record, shape, m):
    x, count = activations_for(m, shape), copies(shape, m)
    calls, rows = ours("int4", shape, x, "int8")
    # The peer runs all its copies in one call, so ours race as one too.
    engines = {
        "tilequant int4": Engine([lambda: [call() for call in calls][-1]], rows),
        "onnxruntime int4": onnxruntime(shape[0], x, count),
    }
    file_results(benchmark, record, calls, *race(shape, x, "int8", engines, count))


@functools.cache
def race_with_numpy(shape, m):
    """All formats run in one race, so that NumPy has no more turns than any of them."""
    x, names = activations_for(m, shape), [name for name in FLOAT_FORMATS if fits(name, shape)]
    engines = {f"tilequant {name}": ours(name, shape, x, None) for name in names}
    calls = [lambda w=w: x @ w for w in dense(shape)[: copies(shape, m)]]
    engines["NumPy dense"] = Engine(calls, sample(shape[1]))
    # OpenBLAS would take every core, whatever the container's quota or our setting.
    with pytest.importorskip("threadpoolctl").threadpool_limits(tq.get_num_threads()):
        return race(shape, x, "float32", engines)


@every_m
@pytest.mark.parametrize("name", FLOAT_FORMATS)
def test_against_numpy(benchmark, record, shape, name, m):
    if not fits(name, shape):
        pytest.skip("K is not whole blocks")
    times, facts = race_with_numpy(shape, m)
    pair = {engine: times[engine] for engine in (f"tilequant {name}", "NumPy dense")}
    own = ours(name, shape, activations_for(m, shape), None)
    file_results(benchmark, record, own.calls, pair, facts)
