"""JAX's, the array API's and Dask's arrays, and DLPack itself, in host memory."""

import gc
import weakref
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import tilequant as tq
from double_support import SHAPES, assert_doubles, doubles
from support import BF16, TOLERANCES, assert_close, assert_same, gaussian, quantized, run_python
from tilequant.interop import dlpack
from tilequant_kernels.storage.views import View


@pytest.fixture(scope="module")
def w():
    return quantized("int8", 7, 48)


def test_jax_gets_its_own_kind():
    """In a process of its own, since JAX's threads would trouble the tests that fork."""
    if not find_spec("jax"):
        pytest.skip("needs JAX")
    script = Path(__file__).with_name("jax_on_the_cpu.py")
    flags = "--xla_force_host_platform_device_count=2"
    assert run_python(script, JAX_PLATFORMS="cpu", XLA_FLAGS=flags) == "passed"


def test_the_array_api_gets_its_own_kind_on_its_own_device(w):
    xp, values = pytest.importorskip("array_api_strict"), np.broadcast_to(doubles(48), (3, 48))
    expected = values @ np.asarray(w, float).T
    for device in xp.Device("CPU_DEVICE"), xp.Device("device1"):
        x = xp.asarray(values, device=device)
        y = tq.matmul(x, w.T, bias=xp.zeros(7, device=device))
        assert (type(y), y.dtype, y.device) == (type(x), xp.float32, device)
        assert_close(np.from_dlpack(y), expected)
        assert_doubles(np.from_dlpack(w.matmat(x.T)), expected.T)
    assert_same(tq.quantize(x, "int8"), tq.quantize(values, "int8"))
    assert_same(w[xp.asarray([3, 1])], w[[3, 1]])
    with pytest.raises(TypeError, match="holds int64"):
        w @ xp.ones(48, dtype=xp.int64)


class OnlyDLPack:
    """Of the protocol before version 1."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, stream=None):
        return self._array.__dlpack__(stream=stream)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_an_array_with_only_dlpack_is_read(w, dtype):
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(gaussian(100, 4)).to(getattr(torch, dtype))[2:98:2, 1:].T
    y = OnlyDLPack(x) @ w.T
    assert (type(y), y.dtype.name) == (np.ndarray, dtype)
    assert_close(y, x.double().numpy() @ np.asarray(w, float).T, TOLERANCES[dtype])
    assert (OnlyDLPack(x[:0]) @ w.T).shape == (0, 7)
    with pytest.raises(TypeError, match="cannot be read"):
        OnlyDLPack(x.to(torch.float8_e4m3fn)) @ w.T


@pytest.mark.parametrize("dtype", [np.float16, BF16, np.float32, np.float64])
def test_a_loan_lasts_as_long_as_its_borrower(dtype):
    torch, values = pytest.importorskip("torch"), gaussian(3, 5).astype(dtype)
    view = View(values.ctypes.data, values.shape, values.strides, values.dtype, "cpu")
    tensor, owner = torch.from_dlpack(dlpack.Loan(view, values)), weakref.ref(values)
    assert str(tensor.dtype) == f"torch.{values.dtype}"
    assert_same(tensor.double(), values)
    del values
    assert owner() is not None
    del tensor
    gc.collect()
    assert owner() is None


@pytest.fixture
def lazy():
    """Makes Dask arrays with small chunks. Its `reads` lists those that were computed."""
    dask, dask_array = pytest.importorskip("dask"), pytest.importorskip("dask.array")

    def make(array):
        def read(chunk):
            make.reads.append(chunk.shape)
            return chunk

        chunks = [16 if size > 16 else 2 for size in array.shape]
        return dask_array.from_array(array, chunks).map_blocks(
            read, meta=np.empty((0,) * array.ndim, array.dtype)
        )

    make.reads = []
    with dask.config.set(scheduler="synchronous"):
        yield make


@pytest.mark.parametrize(("x_shape", "w_shape", "swaps", "is_left"), SHAPES)
def test_dask_stays_lazy(lazy, x_shape, w_shape, swaps, is_left):
    w, x = quantized("int8", *w_shape), doubles(*x_shape)
    a, b = (w.mT if swaps else w, lazy(x))[:: 1 if is_left else -1]
    expected = np.asarray(a, float) @ np.asarray(b, float)
    bias, lazy.reads = doubles(*expected.shape[-1:]), []
    singles, exact = [a @ b, np.matmul(a, b)], tq.matmul(a, b, bias=bias, dtype=float)
    assert not lazy.reads
    for y in singles:
        assert (y.shape, y.dtype, y.compute().dtype) == (expected.shape, np.float32, np.float32)
        assert_close(y.compute(), expected)
    assert_doubles(exact.compute(), expected + bias)


def test_dask_keeps_its_chunks_and_takes_fused_steps(lazy, w):
    x, residual = gaussian(5, 48), gaussian(5, 7)
    steps = {"norm": (x[0], 1e-5), "gate": w.T, "function": "silu", "bias": [*range(7)]}
    y = tq.matmul(lazy(x), w.T, residual=lazy(residual), **steps)
    assert (y.chunks, np.dot(lazy(x), w.T).chunks, lazy.reads) == (((2, 2, 1), (7,)),) * 2 + ([],)
    assert_close(y.compute(), tq.matmul(x, w.T, residual=residual, **steps))
    masked = lazy(x)[lazy(x)[:, 0] > 0] @ w.T
    assert np.isnan(masked.shape[0])
    assert_close(masked.compute(), x[x[:, 0] > 0] @ w.T)
    assert_close(lazy(x).dot(w.T).compute(), x @ w.T)


@pytest.mark.skipif(not hasattr(np, "matvec"), reason="new in NumPy 2.2")
def test_dask_stays_lazy_in_matvec_and_vecmat(lazy, w):
    x = doubles(5, 48)
    products = np.matvec(w, lazy(x)), np.vecmat(lazy(x), w.T), w.matmat(lazy(x.T)).T
    assert not lazy.reads
    for y in products:
        assert_doubles(y.compute(), x @ np.asarray(w, float).T)


def test_dask_is_checked_at_once(lazy, w):
    x = gaussian(5, 48)
    with pytest.raises(ValueError, match="do not match"):
        lazy(x) @ w
    with pytest.raises(TypeError, match="holds int64"):
        lazy(x.astype(np.int64)) @ w.T
    for options in {"bias": x[0]}, {"residual": x}, {"function": "tanh"}, {"gate": w}:
        with pytest.raises(ValueError, match="matmul: "):
            tq.matmul(lazy(x), w.T, **options)
    assert not lazy.reads
