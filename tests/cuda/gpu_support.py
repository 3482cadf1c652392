"""Device arrays and references for tests that run on a GPU or in the simulator."""

from unittest import mock

import ml_dtypes
import numpy as np

import tilequant as tq
from tilequant_kernels.cuda.gemm import planning

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
TOLERANCES = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3}

# Between them they reach each code width, kind of scale and kind of block that no preset does.
CUSTOM = {
    "u4 zero": tq.Format("u4", 128, "f16", zero_point=True),
    "u8 zero row": tq.Format("u8", "row", "bf16", zero_point=True),
    "u1 book": tq.Format("u1", 48, "f32", codebook=[-1, 1]),
    "u3 book": tq.Format("u3", 64, "f16", codebook=np.sinh(np.linspace(-9, 9, 8)) * 1e3),
    "u7 book": tq.Format("u7", 32, "f16", tensor_scale=True, codebook=np.linspace(-1, 2, 128)),
    "u1 zero": tq.Format("u1", 16, "ue4m3", zero_point=True),
    "u4 offset": tq.Format("u4", 64, "bf16", offset=True),
    "u5 offset row": tq.Format("u5", "row", "f32", offset=True),
    "q2s tile": tq.Format("q2s", (24, 256), "ue8m0"),
    "e4m3 tensor": tq.Format("e4m3", "tensor", "f16"),
}
ALL_FORMATS = {**tq.FORMATS, **CUSTOM}


def gaussian(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def ragged_columns(format, about):
    """A length near `about` that ends as awkwardly as the format allows."""
    return -(-about // format.layout.values) * format.layout.values if format.layout else about


def to_device(array):
    """A dense device array, through the runtime so that the simulator has one too."""
    from tilequant_kernels.cuda.runtime.current import runtime

    array = np.ascontiguousarray(array)
    with runtime.using("cuda:0"):
        made = runtime.new_array(array.shape, array.strides, array.dtype)
        if array.size:
            runtime.upload(array, made.__cuda_array_interface__["data"][0])
    return made


def same_parts(ours, theirs):
    def arrays(tensor):
        for part in tensor.parts():
            yield from part if isinstance(part, tuple) else [part] * (part is not None)

    pairs = zip(arrays(ours), arrays(theirs), strict=True)
    return all(a.shape == b.shape and a.tobytes() == b.tobytes() for a, b in pairs)


def assert_product(y, x, w, bias=0):
    expected = x.astype(np.float64) @ np.asarray(w, np.float64).T + np.float64(bias)
    assert (y.shape, y.dtype) == (expected.shape, x.dtype)
    error = np.linalg.norm(y.astype(np.float64) - expected)
    assert error <= TOLERANCES[x.dtype.name] * np.linalg.norm(expected)


def product_tiled_so(tiling, plan, x, w, bias=None):
    forced = planning.planned(tq.devices()[1], plan.scheme, plan.field, plan.problem, tiling)
    with mock.patch.object(planning, "plan_product", return_value=forced):
        w._storage.prepared_calls.clear()
        out = np.full((len(x), len(w)), np.nan, x.dtype)
        return tq.matmul(x, w.T, bias=bias, out=out)
