"""`x @ w.T` on the CPU, beside ggml, onnxruntime and NumPy, with equal threads.

Each engine goes through copies of the weights that total far more than any cache.
"""

import functools
import itertools
import time

import numpy as np
import pytest

import ggml_peer
import tilequant as tq

WORKING_SET = 400 << 20
SAMPLE_ROWS = 32  # repeated to fill the matrix, since searching encoders are slow


def copies(nbytes):
    return -(-WORKING_SET // nbytes)


def sample(k):
    return np.random.default_rng(0).standard_normal((SAMPLE_ROWS, k), np.float32)


def repeated(rows, n):
    return np.tile(rows, (n // SAMPLE_ROWS, 1))


def ours(name, activations, n, x):
    few = tq.quantize(sample(x.shape[1]), name)
    rows = np.arange(n) % SAMPLE_ROWS
    ring = itertools.cycle([few[rows].T for _ in range(copies(few.nbytes * n // SAMPLE_ROWS))])
    return lambda: tq.matmul(x, next(ring), activations=activations), 1


def ggml(name, n, x):
    blocks = repeated(ggml_peer.library().encode(name, sample(x.shape[1])), n)
    return ggml_peer.GgmlProduct(name, blocks, x, copies(blocks.nbytes), tq.get_num_threads()), 1


def numpy(n, x):
    w = repeated(sample(x.shape[1]), n)
    ring = itertools.cycle([w.copy().T for _ in range(copies(w.nbytes))])
    return lambda: x @ next(ring), 1


def onnxruntime(n, x):
    """MatMulNBits in its int8 mode. One graph holds all copies: each session has its own pool."""
    runtime, onnx = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx")
    k = x.shape[1]
    codes, scales = tq.quantize(repeated(sample(k), n), "int4").parts()[:2]
    nibbles = np.pad(codes + 8, ((0, 0), (0, -k % 128))).astype(np.uint8)
    packed = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).reshape(n, -1, 64)
    count = copies(packed.nbytes) if len(x) < 64 else 1  # from there on, arithmetic is the limit
    options = {"K": k, "N": n, "bits": 4, "block_size": 128, "accuracy_level": 4}
    nodes, constants = [], []
    for index in range(count):
        names = ["x", f"w{index}", f"s{index}"]
        constants.append(
            onnx.numpy_helper.from_array(np.roll(packed, SAMPLE_ROWS * index, 0), names[1])
        )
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
    return lambda: session.run(None, {"x": x})[0], count


ENGINES = {"numpy dense": numpy, "onnxruntime int4": onnxruntime}
for name in ("q4_0", "q8_0", "q4_k", "mxfp4", "int4", "int8", "nvfp4", "fp8_e4m3"):
    ENGINES[f"tilequant {name} float32"] = functools.partial(ours, name, None)
    if name != "fp8_e4m3":
        ENGINES[f"tilequant {name} int8"] = functools.partial(ours, name, "int8")
    if name in ggml_peer.TYPES:
        ENGINES[f"ggml {name}"] = functools.partial(ggml, name)


@pytest.mark.parametrize("engine", ENGINES, ids=lambda engine: engine.replace(" ", "-"))
@pytest.mark.parametrize("m", [1, 16, 512], ids="m{}_".format)
def test_cpu_matmul(benchmark, record, shape, m, engine):
    n, k = shape
    if "_k" in engine and k % 256:
        pytest.skip("K is not whole blocks")
    x = np.random.default_rng(1).standard_normal((m, k), np.float32)
    run, products = ENGINES[engine](n, x)
    exact = np.einsum("mk,nk->mn", x, sample(k))
    assert np.linalg.norm(run()[:, -SAMPLE_ROWS:] - exact) < 0.2 * np.linalg.norm(exact)
    time.sleep(0.3)  # until the last engine's threads stop spinning
    benchmark.group = f"CPU, N = {n}, K = {k}, M = {m}"
    benchmark(run)
    record(benchmark.group, engine, benchmark.stats["median"] / products)


def test_tiny_product(benchmark, record):
    x, w = np.ones((1, 64), np.float32), tq.quantize(np.ones((32, 64)), "q4_0")
    assert (x @ w.T).sum() == 32 * 64
    benchmark.group = "CPU, a tiny product"
    benchmark(lambda: x @ w.T)
    record(benchmark.group, "tilequant q4_0", benchmark.stats["median"])
