"""The portable kernels: on a GPU in every format, and in the simulator in a telling few."""

import pickle

import numpy as np
import pytest

import tilequant as tq
from gpu_support import (
    ALL_FORMATS,
    BFLOAT16,
    assert_product,
    gaussian,
    ragged_columns,
    same_parts,
    to_device,
)
from support import CHECKPOINTS, IQ_TYPES, quantized_like
from tilequant.interop.gpu_arrays import Library

pytestmark = pytest.mark.portable

SIMULATED_FORMATS = [
    "q4_0",
    "q8_0",
    "int4",
    "int8",
    "mxfp4",
    "nvfp4",
    "fp8_e4m3",
    "fp8_e5m2",
    "q5_1",
    "q3_k",
    "nf4",
    "q1_0",
    "iq1_s",
    "iq1_m",
]
each_format = pytest.mark.parametrize(
    "format",
    [
        pytest.param(format, id=name, marks=[pytest.mark.gpu] * (name not in SIMULATED_FORMATS))
        for name, format in ALL_FORMATS.items()
    ],
)


@each_format
def test_moving_decoding_and_encoding_match_the_cpu(format):
    values = gaussian(19, ragged_columns(format, 141)).astype(BFLOAT16)  # bfloat16 makes ties
    values[3], values[4, 5:] = 0, 0
    host = quantized_like(values, format)
    moved = host.to("cuda")
    assert moved.device == "cuda:0"
    assert same_parts(moved, host)
    np.testing.assert_array_equal(moved.dequantize().copy_to_host(), host.dequantize())
    if format.name not in IQ_TYPES:
        encoded = tq.quantize(to_device(values), format)
        assert encoded.device == "cuda:0"
        assert same_parts(encoded, host)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float32, np.float16, BFLOAT16, np.float64])
@pytest.mark.parametrize("name", ["q4_0", "nvfp4", "int8"])
def test_whole_aligned_slabs_encode_and_decode_as_on_the_cpu(name, dtype):
    values = gaussian(83, 448).astype(dtype)
    host, encoded = tq.quantize(values, name), tq.quantize(to_device(values), name)
    assert same_parts(encoded, host)
    np.testing.assert_array_equal(encoded.dequantize(dtype).copy_to_host(), host.dequantize(dtype))
    x = gaussian(70, 448, dtype=np.float16)
    assert_product(x @ encoded.T, x, host)


@each_format
def test_plain_product(format, plain_kernel):
    w = quantized_like(gaussian(7, ragged_columns(format, 70)), format)
    x, bias = gaussian(3, w.shape[1], seed=1), gaussian(7, seed=2)
    assert tq.explain(x, w.to("cuda").T).kernel == "plain"
    assert_product(tq.matmul(x, w.to("cuda").T, bias=bias), x, w, bias)


@pytest.fixture(scope="module")
def weights():
    host = tq.quantize(gaussian(5, 32), "q4_0")
    return host, host.to("cuda")


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BFLOAT16])
def test_a_device_array_gives_a_device_array(weights, dtype):
    x = gaussian(2, 9, 32, dtype=dtype)
    assert_product((to_device(x) @ weights[1].T).copy_to_host(), x, weights[0])


def test_weights_on_the_left_and_float64(weights):
    x = gaussian(32, 3)
    assert_product((weights[1] @ to_device(x.astype(float))).copy_to_host().T, x.T, weights[0])


def test_vectors(weights):
    x = gaussian(32)
    assert_product((to_device(x) @ weights[1].T).copy_to_host(), x, weights[0])
    assert_product(x @ weights[1][2], x, weights[0][2])


def test_out_may_be_the_input():
    w, x = tq.quantize(gaussian(32, 32), "q4_0"), gaussian(2, 32)
    both = to_device(x)
    assert tq.matmul(both, w.to("cuda").T, out=both) is both
    assert_product(both.copy_to_host(), x, w)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 4, 32), (2, 0, 32), (2, 3, 0)])
def test_empty_products(m, n, k):
    w = tq.quantize(to_device(np.ones((n, k), np.float32)), "int8")
    y = tq.matmul(np.ones((m, k), np.float16), w.T, bias=np.arange(float(n)))
    np.testing.assert_array_equal(y, np.broadcast_to(np.arange(n), (m, n)))
    assert w.to("cpu").shape == (n, k)


def test_indexing_joining_and_pickling_stay_on_the_device(weights):
    host, w = weights
    joined = pickle.loads(pickle.dumps(tq.concatenate([w[[4, 0]], w[1:2]])))
    assert joined.device == "cuda:0"
    np.testing.assert_array_equal(np.asarray(joined), host.dequantize()[[4, 0, 1]])


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
def test_a_transposed_view_decodes_transposed(weights, dtype):
    host, w = weights
    np.testing.assert_array_equal(w.T.dequantize(dtype).copy_to_host(), host.T.dequantize(dtype))


@pytest.mark.parametrize("method", ["search", "up", "even"])
def test_methods_give_the_cpus_bytes(method):
    values = gaussian(3, 40)
    ours = tq.quantize(to_device(values), "mxfp4", method=method)
    assert ours.device == "cuda:0"
    assert same_parts(ours, tq.quantize(values, "mxfp4", method=method))


def test_nan_codes_leave_placement():
    w = tq.from_parts("fp8_e4m3", [[0x38, 0x7F], [0x38, 0x38]], [1.0, 1.0]).to("cuda")
    x = np.ones((1, 2), np.float16)
    np.testing.assert_array_equal(tq.matmul(x, w.T, decode="placed"), [[np.nan, 2]])


@pytest.mark.parametrize(
    ("value", "message"), [(np.nan, r"x\[1, 2\] is nan"), (-np.inf, "-inf"), (6e5, "600000")]
)
def test_values_that_cannot_be_held_are_refused(value, message):
    values = np.ones((2, 32), np.float32)
    values[1, 2] = value
    with pytest.raises(ValueError, match=message):
        tq.quantize(to_device(values), "q4_0")


def test_misplaced_and_misshapen_arrays_are_refused(weights):
    host, w = weights
    x = to_device(gaussian(2, 32))
    with pytest.raises(ValueError, match=r"w\.to\('cuda:0'\)"):
        x @ host.T
    with pytest.raises(ValueError, match="bias is a ndarray in host memory"):
        tq.matmul(x, w.T, bias=np.zeros(5))
    with pytest.raises(ValueError, match=r"out must have shape \(2, 5\)"):
        tq.matmul(x, w.T, out=x)
    with pytest.raises(TypeError, match="int32"):
        to_device(np.ones((2, 32), np.int32)) @ w.T
    with pytest.raises(ValueError, match="there is no cuda:99"):
        host.to("cuda:99")


def test_reordered_weights(tmp_path):
    w = tq.load(CHECKPOINTS / "vectors" / "gptq-v1-4bit")["layer.weight"][:8]
    on_gpu, x, grad = w.to("cuda"), gaussian(2, 160), gaussian(2, 8)
    np.testing.assert_array_equal(on_gpu.T.dequantize().copy_to_host(), w.dequantize().T)
    assert_product(x @ on_gpu.T, x, w)
    assert_product((to_device(x) @ on_gpu.T).copy_to_host(), x, w)
    across = tq.matmul(to_device(grad), on_gpu, bias=to_device(x[0]))
    assert_product(across.copy_to_host(), grad, w.T, x[0])
    tq.save(tmp_path / "a.safetensors", {"w": on_gpu})
    np.testing.assert_array_equal(tq.load(tmp_path)["w"], w.dequantize())


def test_picking_rows(weights):
    (on_host, w), rows = weights, np.array([4, -1, 0, 5])
    arrays = to_device(rows), to_device(np.zeros((4, w.shape[1]), np.float32))
    w._storage.pick(*(Library().view("", "", a, integers=a is arrays[0]) for a in arrays))
    values = arrays[1].copy_to_host()
    np.testing.assert_array_equal(values[::2], on_host.dequantize()[rows[::2]])
    assert np.isnan(values[1::2]).all()


def test_an_array_of_ids_picks_rows():
    on_host, ids = tq.quantize(np.linspace(-1, 1, 40 * 32).reshape(40, 32), "q8_0"), [[39], [2]]
    assert on_host.to("cuda")[np.array(ids)].tobytes() == on_host[ids].tobytes()
