"""Products whose dtype follows NumPy's promotion, as SciPy's solvers and `einsum` expect."""

from math import prod
from typing import Any

import numpy as np

from tilequant.core.tensor_base import TensorBase
from tilequant.ops.matmul import matmul

from . import decoding

DTYPES = {np.dtype(name) for name in ("float32", "float64", "complex64", "complex128")}


def operator_product(a: Any, b: Any, **options: Any) -> Any:
    """`a @ b`. Of two tensors, `matmul` decodes the smaller, which a script may not expect."""
    if isinstance(a, TensorBase) and isinstance(b, TensorBase):
        with decoding.on_behalf_of("A product of two tensors"):
            decoding.warn_if_large(min(a, b, key=lambda w: prod(w.shape)))
    return matmul(a, b, **options)


def product(x: np.ndarray, w: TensorBase, dtype: np.dtype, is_left: bool = False) -> Any:
    """`x @ w`, or if `is_left`, `w @ x`, in one of `DTYPES`."""
    if dtype.kind == "c":
        real, imaginary = (
            product(one, w, np.finfo(dtype).dtype, is_left) for one in (x.real, x.imag)
        )
        result = np.array(real, dtype)
        result.imag = imaginary
        return result
    x = x.astype(dtype, copy=False)
    return matmul(w, x, dtype=dtype) if is_left else matmul(x, w, dtype=dtype)


def as_operator(op: str, w: TensorBase, x: Any) -> Any:
    """`w @ x` for `matvec` and its kin, which `op` names."""
    if isinstance(x, list | tuple):
        x = np.asarray(x)
    shape, takes_vector = tuple(getattr(x, "shape", ())), op.endswith("vec")
    if w.ndim != 2:
        raise ValueError(f"{op}: needs a matrix, but this has {w.ndim} axes. Index it, or use @.")
    depth = w.shape[1]
    wanted = [(depth,), (depth, 1)] if takes_vector else [(depth, *shape[-1:])] * (len(shape) == 2)
    if shape not in wanted:
        form = f"({depth},) or ({depth}, 1)" if takes_vector else f"({depth}, columns)"
        raise ValueError(f"{op}: x must be an array of shape {form}, but has shape {shape}.")
    # SciPy finds an operator's dtype with a vector of int8, and its solvers take complex vectors.
    if isinstance(x, np.ndarray) and x.dtype.kind in "biuc":
        return product(x, w, np.result_type(np.float32, x.dtype), is_left=True)
    return matmul(w, x, dtype=double_for(x))


def double_for(x: Any) -> type | None:
    """`matmul`'s dtype, for any library's array."""
    return np.float64 if str(getattr(x.dtype, "name", x.dtype)).endswith("float64") else None
