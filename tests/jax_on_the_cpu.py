"""JAX's arrays on two CPU devices. test_other_arrays.py runs this."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilequant as tq
from double_support import assert_doubles, doubles
from support import TOLERANCES, assert_close, assert_same, gaussian, quantized
from tilequant.interop import dlpack
from tilequant_kernels.storage.views import View

w = quantized("int8", 7, 48)
values = np.asarray(w, float)
for dtype, tolerance in TOLERANCES.items():
    for device in jax.devices():
        x = jax.device_put(given := gaussian(4, 48).astype(dtype), device)
        y = x @ w.T
        assert isinstance(y, jax.Array)
        assert (y.dtype, y.device) == (x.dtype, device)
        assert_close(y, given.astype(float) @ values.T, tolerance)
    # The two halves of the route that arrays on a GPU take.
    assert_same(dlpack.as_numpy("test", "x", x), given)
    assert not dlpack.borrowed("test", "x", x)[0].writable
    view = View(given.ctypes.data, given.shape, given.strides, given.dtype, "cpu")
    assert_same(lent := jnp.from_dlpack(dlpack.Loan(view, given)), given)
    assert lent.dtype == given.dtype

rows = jax.NamedSharding(jax.make_mesh((2,), ("rows",)), jax.sharding.PartitionSpec("rows"))
x = jnp.asarray(gaussian(4, 48))
for y in jax.device_put(x, rows) @ w.T, (w @ x.T).T:
    assert isinstance(y, jax.Array)
    assert_close(y, np.asarray(x) @ values.T)
assert isinstance(x[0] @ w[0], jax.Array)
assert isinstance(tq.resample(x[None], 2), jax.Array)
assert all(isinstance(one, jax.Array) for one in tq.topk(x, w.T, 2))
ids = np.arange(3)
assert_same(
    jnp.from_dlpack(dlpack.Loan(View(ids.ctypes.data, (3,), (8,), ids.dtype, "cpu"), ids)), ids
)
assert_same(w[jnp.asarray([3, 1])], w[[3, 1]])

with pytest.raises(jax.errors.TracerArrayConversionError):
    jax.jit(lambda x: x @ w.T)(x)
result = jax.ShapeDtypeStruct((4, 7), jnp.float32)
assert_same(
    jax.jit(lambda x: jax.pure_callback(lambda x: np.asarray(x) @ w.T, result, x))(x), x @ w.T
)

with pytest.raises(TypeError, match="jax_enable_x64"):
    tq.matmul(x, w.T, dtype=np.float64)
jax.config.update("jax_enable_x64", True)
assert_doubles(np.asarray(w.matvec(jnp.asarray(doubles(48)))), values @ doubles(48))
print("passed")
