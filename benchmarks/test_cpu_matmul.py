"""`x @ w.T` on the CPU, beside ggml, onnxruntime and NumPy, with equal threads.

Read the closing table: it has each engine's time, and pytest-benchmark's has the whole race's.
"""

import functools

import numpy as np
import pytest

import ceilings
import ggml_peer
import tilequant as tq
from racing import Race

SHAPES = [(4096, 4096), (14336, 4096), (4096, 14336), (2880, 2880), (1536, 576)]
ROWS = 1, 4, 16, 64, 512
GGML_TYPES = [name for name in ggml_peer.TYPES if name != "ggml_mxfp4"]  # mxfp4 stands for it
FLOAT_FORMATS = "q4_0", "q4_k", "mxfp4", "nvfp4", "nf4", "int4", "q8_0", "int8", "fp8_e4m3", "mxfp8"
SAMPLE_ROWS = 32  # repeated to fill the matrix, since searching encoders are slow

every_m = pytest.mark.parametrize("m", ROWS, ids="m{}_".format)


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


@functools.lru_cache(maxsize=len(FLOAT_FORMATS))
def quantized(name, shape):
    few = tq.quantize(sample(shape[1]), name)
    return [few[np.arange(shape[0]) % SAMPLE_ROWS].T for _ in range(copies(shape))]


def ours(name, shape, x, activations):
    weights = quantized(name, shape)[: copies(shape, len(x))]
    return [lambda w=w: tq.matmul(x, w, activations=activations) for w in weights]


@functools.lru_cache(maxsize=1)
def ggml_paths(name, shape):
    ggml, (n, k) = ggml_peer.library(), shape
    stored = name, repeated(ggml.encode(name, sample(k)), n), k, copies(shape), tq.get_num_threads()
    paths = {path: ggml_peer.GgmlWeights(*stored, path) for path in ggml.paths}
    return {path: weights for path, weights in paths.items() if weights.is_supported}


@functools.lru_cache(maxsize=1)
def dense(shape):
    return [repeated(sample(shape[1]), shape[0]).T for _ in range(copies(shape))]


def onnxruntime(n, x, count):
    """MatMulNBits in its int8 mode. One graph holds all copies: each session has its own pool."""
    runtime, onnx = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx")
    k = x.shape[1]
    codes, scales = tq.quantize(sample(k), "int4")[np.arange(n) % SAMPLE_ROWS].parts()[:2]
    nibbles = np.pad(codes + 8, ((0, 0), (0, -k % 128))).astype(np.uint8)
    packed = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).reshape(n, -1, 64)
    options = {"K": k, "N": n, "bits": 4, "block_size": 128, "accuracy_level": 4}
    nodes, constants = [], []
    for index in range(count):
        packed[0, 0, 0] = index  # or equal constants could be merged
        names = ["x", f"w{index}", f"s{index}"]
        constants.append(onnx.numpy_helper.from_array(packed, names[1]))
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
    return [lambda: session.run(None, {"x": x})[0]]


def activations_for(m, shape):
    return np.random.default_rng(1).standard_normal((m, shape[1]), np.float32)


def race(benchmark, record, shape, x, activations, turns, products_per_call=1):
    exact = np.einsum("mk,nk->mn", x[-4:], sample(shape[1]))
    for engine, calls in turns.items():
        format = engine.split()[1]
        coarse = format in tq.FORMATS and tq.FORMATS[format].bits_per_weight < 3
        # Each of our tensors plans its first product. The peers have one plan for all.
        for call in calls if "tilequant" in engine else calls[:1]:
            error = np.linalg.norm(call()[-4:, -SAMPLE_ROWS:] - exact) / np.linalg.norm(exact)
            assert error < (0.95 if coarse else 0.25), engine

    benchmark.group = "CPU, {} x, N = {}, K = {}, M = {}".format(activations, *shape, len(x))
    peak = ceilings.multiplying(activations)
    contest = Race({**turns, "peak": [peak] * 2})
    benchmark.pedantic(contest.run, (3,))
    times = contest.seconds
    facts = {"shape": shape, "m": len(x), "activations": activations}
    facts |= {"bandwidth": contest.bytes_per_second, "peak": peak.amount / times.pop("peak")}
    for engine, seconds in times.items():
        record(benchmark.group, engine, seconds / products_per_call, **facts)


@every_m
@pytest.mark.parametrize("name", GGML_TYPES, scope="module")
def test_against_ggml(benchmark, record, shape, name, m):
    if not fits(name, shape):
        pytest.skip("K is not whole blocks")
    x = activations_for(m, shape)
    turns = {f"tilequant {name}": ours(name, shape, x, "int8")}
    paths = ggml_paths(name, shape)
    for path, weights in paths.items():
        # With many rows the plain path is far behind any other, and slow to time.
        if path != "CPU" or len(paths) == 1 or m < 64:
            turns[f"ggml {name} {path}"] = weights.products(x)[: copies(shape, m)]
    race(benchmark, record, shape, x, "int8", turns)


@every_m
def test_against_onnxruntime(benchmark, record, shape, m):
    x, count, peer = activations_for(m, shape), copies(shape, m), "onnxruntime int4"
    calls = ours("int4", shape, x, "int8")
    # The peer runs all its copies in one call, so ours are timed as one too.
    turns = {
        "tilequant int4": [lambda: [call() for call in calls][-1]],
        peer: onnxruntime(shape[0], x, count),
    }
    race(benchmark, record, shape, x, "int8", turns, count)


@every_m
def test_against_numpy(benchmark, record, shape, m):
    x, names = activations_for(m, shape), [name for name in FLOAT_FORMATS if fits(name, shape)]
    turns = {f"tilequant {name}": ours(name, shape, x, None) for name in names}
    turns["NumPy dense"] = [lambda w=w: x @ w for w in dense(shape)[: copies(shape, m)]]
    # OpenBLAS would take every core, whatever the container's quota or our setting.
    with pytest.importorskip("threadpoolctl").threadpool_limits(tq.get_num_threads()):
        race(benchmark, record, shape, x, "float32", turns)
