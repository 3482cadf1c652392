"""Float64 products, NumPy's functions and DLPack, with weights on a GPU."""

import os
from types import SimpleNamespace

import numpy as np
import pytest

import tilequant as tq
from double_support import SHAPES, assert_doubles, doubles, scattered
from gpu_support import BFLOAT16, TOLERANCES, assert_product, gaussian, same_parts, to_device
from support import assert_close, quantized
from tilequant.interop import dlpack, gpu_arrays

portable, gpu = pytest.mark.portable, pytest.mark.gpu


@pytest.fixture
def w():
    return tq.quantize(gaussian(24, 64), "int4").to("cuda")


@portable
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "swaps", "is_left"),
    [pytest.param(*one, marks=[gpu] * (at not in (0, 12))) for at, one in enumerate(SHAPES)],
)
def test_float64_products_follow_numpy(x_shape, w_shape, swaps, is_left):
    host, x = quantized("int4", *w_shape), doubles(*x_shape)
    w, values = (one.mT if swaps else one for one in (host.to("cuda"), np.asarray(host, float)))
    expected = values @ x if is_left else x @ values
    bias, step = doubles(*expected.shape[-1:] or (1,)), 1 if is_left else -1
    assert_doubles(tq.matmul(*(w, x)[::step], dtype=float), expected)
    y = tq.matmul(*(w, to_device(x))[::step], bias=to_device(bias), dtype=float)
    assert_doubles(y.copy_to_host(), expected + bias.squeeze())


@portable
def test_float64_in_bands_with_scattered_blocks_and_a_buffers_gaps(monkeypatch):
    monkeypatch.setattr("tilequant_kernels.cuda.doubles.BAND_VALUES", 3 * 16)
    buffer = tq.Buffer("q8_0", (2, 8, 32), device="cuda")
    buffer.append(gaussian(2, 2, 32))
    for w in scattered(quantized("int4", 5, 16)).to("cuda"), buffer.tensor:
        values = np.asarray(w, float)
        x, grad = doubles(w.shape[-1]), doubles(w.shape[-2]).astype(np.float16)
        assert_doubles(tq.matmul(w, x, dtype=float), values @ x)
        assert_doubles(tq.matmul(to_device(grad), w, dtype=float).copy_to_host(), grad @ values)
        assert_close(np.linalg.norm(w, axis=-1), np.linalg.norm(values, axis=-1))
        flat = np.asarray(w.reshape(1, -1, w.shape[-1]))
        np.testing.assert_array_equal(flat.ravel(), values.ravel())


@portable
def test_halves_can_give_float32(w):
    x = gaussian(2, 64, dtype=np.float16)
    assert_product(tq.matmul(to_device(x), w.T, dtype="f4").copy_to_host(), np.float32(x), w)
    assert_product(tq.matmul(x, w.T, dtype="f4"), np.float32(x), w)


@gpu
def test_scipy_and_numpy_on_a_tall_tensor():
    solvers = pytest.importorskip("scipy.sparse.linalg")
    w = tq.quantize(gaussian(50_001, 100), "int4").to("cuda")
    values, b = np.asarray(w, float), doubles(50_001)
    x = solvers.lsqr(w, b, atol=1e-15, btol=1e-15)[0]
    assert_close(x, np.linalg.lstsq(values, b)[0], 1e-12)
    assert_doubles(np.einsum("nk,k", w, x), values @ x)
    assert_close(np.linalg.norm(w, axis=1), np.linalg.norm(values, axis=1))


@gpu
def test_float64_takes_torchs_strides_and_stream_but_no_graph(w):
    torch = pytest.importorskip("torch")
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.from_numpy(doubles(128, 5)).cuda()[::2].T
        out = torch.from_numpy(doubles(24, 5)).cuda().T
        expected = x.cpu().numpy() @ np.asarray(w, float).T
        assert_doubles(w.matmat(x.T).T.cpu().numpy(), expected)
        expected += out[0].cpu().numpy()
        assert tq.matmul(x, w.T, bias=out[0], out=out, dtype=torch.float64) is out
        assert_doubles(out.cpu().numpy(), expected)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x = x + 1
        with pytest.raises(ValueError, match="captured"):
            tq.matmul(x, w.T, dtype=float)


class OnlyDLPack:
    """The least that an array can offer."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class Lent(OnlyDLPack):
    """With a namespace that keeps what it is lent, so that the simulator can play a library."""

    @staticmethod
    def of(values):
        array = to_device(values)
        view = gpu_arrays.library_of(array)._unchecked_view("test", "x", array)
        return Lent(dlpack.Loan(view, array))

    def __array_namespace__(self):
        return SimpleNamespace(from_dlpack=Lent, float64=np.float64)

    dtype = property(lambda self: dlpack.borrowed("test", "x", self)[0].dtype)

    def copy_to_host(self):
        return gpu_arrays.to_host(dlpack.borrowed("test", "x", self)[0], "cuda:0", 0)


@portable
def test_every_operation_answers_a_lender_in_kind(w):
    x, host = gaussian(2, 64, dtype=BFLOAT16), w.to("cpu")
    results = {
        "product": (tq.matmul(Lent.of(x), w.T, bias=Lent.of(x[0, :24])), x @ host.T + x[0, :24]),
        "float64": (
            tq.matmul(Lent.of(x[0]), w[0], dtype=float),
            np.float64(x[0]) @ np.asarray(w[0]),
        ),
        "resample": (tq.resample(Lent.of(x[None]), 3), tq.resample(x[None], 3)),
    }
    for got, expected in results.values():
        assert (type(got), got.dtype) == (Lent, expected.dtype)
        assert_close(got.copy_to_host(), expected, TOLERANCES["bfloat16"])
    assert same_parts(tq.quantize(Lent.of(x), "int4"), tq.quantize(x, "int4"))
    assert same_parts(w[Lent.of(np.array([5, 1]))], host[[5, 1]])
    with pytest.raises(ValueError, match=r"w\.to\('cuda:0'\)"):
        Lent.of(x) @ host.T
    with pytest.raises(ValueError, match="read-only"):
        tq.matmul(Lent.of(x), w.T, out=Lent.of(x[:, :24]))


@pytest.fixture
def no_copies(monkeypatch):
    """Call it, and whatever then passes through the host fails."""

    def forbid():
        for name in "upload", "download":
            monkeypatch.setattr(
                gpu_arrays.current_runtime(), name, lambda *_: pytest.fail("It was copied.")
            )

    return forbid


@gpu
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_torch_behind_dlpack_alone(w, dtype, no_copies, monkeypatch):
    torch = pytest.importorskip("torch")

    class WithNamespace(OnlyDLPack):
        def __array_namespace__(self):
            return SimpleNamespace(from_dlpack=lambda loan: WithNamespace(torch.from_dlpack(loan)))

    fresh = torch.randn(130, 5, device="cuda").to(getattr(torch, dtype))
    x = torch.zeros_like(fresh)[2::2].T
    no_copies()
    WithNamespace(x) @ w.T  # compiles, which would otherwise outlast the sleep
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        x.copy_(fresh[2::2].T)
        y, bare = WithNamespace(x) @ w.T, OnlyDLPack(x) @ w.T
    monkeypatch.undo()
    assert (type(y), y.array.dtype, y.array.device) == (WithNamespace, x.dtype, x.device)
    expected = x.double().cpu().numpy() @ np.asarray(w, float).T
    assert_close(y.array.double().cpu().numpy(), expected, TOLERANCES[dtype])
    bare = gpu_arrays.to_host(gpu_arrays.library_of(bare).view("test", "y", bare), "cuda:0", 0)
    assert_close(bare, expected, TOLERANCES[dtype])


@pytest.fixture(scope="module")
def jax():
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # other tests need the memory
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX's CUDA plugin")
    return jax


@gpu
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_jax_stays_on_the_gpu(w, jax, dtype, no_copies, monkeypatch):
    values = gaussian(5, 64).astype(dtype)
    x = jax.numpy.asarray(values)
    no_copies()
    with jax.transfer_guard_device_to_host("disallow"):
        results = [(x + x) @ w.T for _ in range(3)]  # whose operands are freed at once
    monkeypatch.undo()
    for y in results:
        assert isinstance(y, jax.Array)
        assert y.device == x.device
        assert_product(np.asarray(y), values + values, w)
    assert same_parts(tq.quantize(x, "int4"), tq.quantize(values, "int4"))
    with pytest.raises(ValueError, match="weights are on cpu"):
        x @ w.to("cpu").T


@gpu
def test_jax_in_attention_in_topk_and_as_an_index(w, jax):
    q, rows = gaussian(2, 1, 64, dtype=np.float16), gaussian(2, 9, 64, dtype=np.float16)
    buffer = tq.Buffer("q8_0", (2, 16, 64), device="cuda")
    buffer.append(jax.numpy.asarray(rows))
    y, keys = tq.attention(jax.numpy.asarray(q), buffer, buffer), tq.quantize(rows, "q8_0")
    assert isinstance(y, jax.Array)
    assert_close(np.asarray(y), tq.attention(np.float32(q), keys, keys), 2 * TOLERANCES["float16"])
    scores, ids = tq.topk(jax.numpy.asarray(rows[0]), w.T, 3)
    assert isinstance(scores, jax.Array)
    assert isinstance(ids, jax.Array)
    np.testing.assert_array_equal(np.asarray(ids), tq.topk(rows[0], w.T, 3)[1])
    for index in np.array([5, 1], np.int32), np.arange(24) % 5 == 0:
        assert same_parts(w[jax.numpy.asarray(index)], w[index])
