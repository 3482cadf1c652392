"""Other libraries' arrays in host memory: reading them, and answering in kind."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tilequant_kernels.jit.compiler_thread import imported
from tilequant_kernels.jit.float_mode import in_default_mode
from tilequant_kernels.layout.numbers import F32, as_dtype

from . import dlpack

FLOAT32 = F32.dtype
FLOAT_NAMES = {"float64", "float32", "float16", "bfloat16"}
_converted = in_default_mode(np.ascontiguousarray)


def is_torch(x: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def is_array(x: Any) -> bool:
    return isinstance(x, np.ndarray) or is_torch(x)


def is_on_gpu(x: Any) -> bool:
    if type(x) is np.ndarray:
        return False
    if is_torch(x):
        return x.is_cuda
    return dlpack.device_of(x) not in (None, "cpu") or hasattr(x, "__cuda_array_interface__")


def require_no_gradient(op: str, what: str, x: Any) -> None:
    if is_torch(x) and x.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise ValueError(
            f"{op}: {what} requires a gradient, which this call would drop. "
            "Use .detach(), or run under torch.no_grad()."
        )


def write_notifier(out: Any) -> Callable[[Any], None] | None:
    """What tells autograd that a tensor like `out` has changed, or None if it is no tensor."""
    return sys.modules["torch"].autograd.graph.increment_version if is_torch(out) else None


def as_numpy(op: str, what: str, x: Any) -> np.ndarray:
    """`x` as a NumPy array, sharing its memory where it has any."""
    if is_torch(x):
        return torch_as_numpy(op, what, x)
    if is_on_gpu(x):
        raise not_in_host_memory(op, what)
    if isinstance(x, imported("numpy.ma").MaskedArray):
        raise TypeError(f"{op}: {what} is masked, and the mask would be lost. Use .filled(0).")
    if dlpack.device_of(x) and not _converts_itself(x):
        return dlpack.as_numpy(op, what, x)
    try:
        return np.asarray(x)
    except ValueError as error:
        raise ValueError(f"{op}: {what} is not a rectangular array of numbers: {error}") from None


def _converts_itself(x: Any) -> bool:
    """JAX does, even from types that DLPack lacks. A library with dtypes of its own may refuse."""
    has_own_dtypes = hasattr(x, "__array_namespace__") and not isinstance(x.dtype, np.dtype)
    return hasattr(x, "__array__") and not has_own_dtypes


def torch_as_numpy(op: str, what: str, x: Any) -> np.ndarray:
    if (narrow := _narrow_float(x.dtype)) is None:
        try:
            return x.numpy()
        except (RuntimeError, TypeError):  # torch makes the checks below itself, and faster
            pass
    if not x.is_cpu or x.layout is not sys.modules["torch"].strided:
        raise ValueError(
            f"{op}: {what} is a {x.layout} tensor on {x.device}, but must be dense and in "
            "host memory. Use .cpu() or .to_dense()."
        )
    if x.is_neg() or x.is_conj():
        copy = torch_as_numpy(op, what, x.resolve_conj().resolve_neg())
        copy.flags.writeable = False  # since a write would never reach `x`
        return copy
    if narrow:
        return x.detach().view(narrow[0]).numpy().view(narrow[1])
    return x.detach().numpy()


@functools.cache
def _narrow_float(dtype: Any) -> tuple[Any, np.dtype] | None:
    """For the floats that NumPy knows only through ml_dtypes: torch's integer for them, and it."""
    name = str(dtype).removeprefix("torch.")
    if not name.startswith(("bfloat", "float8")):
        return None
    return getattr(sys.modules["torch"], f"int{8 * dtype.itemsize}"), as_dtype(name)


def not_in_host_memory(op: str, what: str) -> ValueError:
    return ValueError(f"{op}: {what} is on a GPU, but must be in host memory. Copy it over.")


def as_floats(op: str, what: str, x: Any) -> np.ndarray:
    """A NumPy array of real floats. Lists may hold integers; arrays of them may be codes."""
    array = x if type(x) is np.ndarray else as_numpy(op, what, x)
    if array.dtype == FLOAT32:
        return array
    if isinstance(x, list | tuple) and array.dtype.kind in "iu":
        return array.astype(FLOAT32)
    require_float(op, what, array.dtype.name)
    return array


def require_float(op: str, what: str, dtype: str) -> None:
    if dtype not in FLOAT_NAMES:
        raise not_floats(op, what, dtype)


def not_floats(op: str, what: str, dtype: str) -> TypeError:
    return TypeError(
        f"{op}: {what} holds {dtype}, but must hold float32, float16, bfloat16 or float64. "
        "If these are values, convert them to float32 first."
    )


def not_integers(op: str, what: str, dtype: str) -> TypeError:
    return TypeError(f"{op}: {what} must hold integers, but holds {dtype}. Convert it first.")


def as_contiguous(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """What is too large for `dtype` becomes infinity."""
    if array.dtype == dtype:
        return np.ascontiguousarray(array, dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        return _converted(array, dtype)


def as_float32(array: np.ndarray) -> np.ndarray:
    return as_contiguous(array, FLOAT32)


def result_dtype(dtype: np.dtype) -> np.dtype:
    return FLOAT32 if dtype.itemsize > 2 else dtype if dtype.isnative else np.dtype(dtype.name)


def as_result_dtype(op: str, dtype: Any, verb: str = "decode to") -> np.dtype:
    """A dtype that values can be decoded to, from NumPy's or torch's name for it."""
    name = "float32" if dtype is None else str(dtype).removeprefix("torch.")
    try:
        chosen = as_dtype(name if name in FLOAT_NAMES else dtype)
    except TypeError:
        chosen = np.dtype(object)
    if chosen.name not in FLOAT_NAMES or not chosen.isnative:
        raise TypeError(
            f"{op}: cannot {verb} {dtype!r}. Use float32, float16, bfloat16 or float64."
        )
    return chosen


def converter_to_kind(
    example: Any, shape: tuple[int, ...], dtype: np.dtype
) -> Callable[[np.ndarray], Any] | None:
    """What makes a result the kind of array that `example` is, or None if it is already."""
    if not is_torch(example):
        if namespace := dlpack.namespace_of(example):
            return functools.partial(_in_namespace, namespace, placement_of(example))
        return None if shape else lambda result: result[()]
    torch = sys.modules["torch"]
    if dtype.type.__name__ == "bfloat16":
        return lambda result: torch.from_numpy(result.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy


def placement_of(x: Any) -> Any:
    """The array API's device of `x`. None if it has no such thing, or is spread over several."""
    return getattr(x, "device", None) if dlpack.device_of(x) else None


def _in_namespace(namespace: Any, device: Any, result: np.ndarray) -> Any:
    made = namespace.asarray(result, **({} if device is None else {"device": device}))
    return dlpack.require_dtype(namespace, made, result.dtype)


def in_kind(example: Any, result: np.ndarray) -> Any:
    """`result` as the kind of array that `example` is."""
    convert = converter_to_kind(example, result.shape, result.dtype)
    return convert(result) if convert else result
