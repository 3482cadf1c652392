"""DLPack, by which JAX and the array API's libraries lend their memory and borrow ours.

NumPy speaks it only for host memory and its own dtypes, so the capsules are read here.
"""

import ctypes
import functools
from types import SimpleNamespace
from typing import Any

import numpy as np

from tilequant_kernels.layout.numbers import as_dtype
from tilequant_kernels.storage.views import View, dense_strides

_CPU, _CUDA, _CUDA_PINNED, _CUDA_MANAGED = 1, 2, 3, 13  # dlpack.h's device types
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}  # its type codes
_CODES = {kind: code for code, kind in _KINDS.items()}
_READ_ONLY = 1  # a flag of the versioned capsule
_DEFAULT_STREAM = 1  # the protocol's name for CUDA's stream 0


class _Tensor(ctypes.Structure):
    """`DLTensor`, with which an unversioned capsule begins. Its strides count elements."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    """`DLManagedTensorVersioned`."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _opened(capsule: Any) -> tuple[_Tensor, bool]:
    """Its tensor, which lasts as long as the capsule, and whether that is said to be writable."""
    address = _pointer_in(capsule, name := _name_of(capsule))
    if name == b"dltensor":
        return _Tensor.from_address(address), False
    versioned = _Versioned.from_address(address)
    return versioned.tensor, not versioned.flags & _READ_ONLY


@functools.cache
def is_spoken_by(kind: type) -> bool:
    """Whether arrays of this type are best met through DLPack, torch's and CuPy's aside."""
    if issubclass(kind, np.ndarray) or not hasattr(kind, "__dlpack__"):
        return False
    return hasattr(kind, "__array_namespace__") or not hasattr(kind, "__cuda_array_interface__")


def device_of(x: Any) -> str | None:
    """Such as "cuda:0". None if it cannot be lent: it is sharded, traced, or on other hardware."""
    kind: type = type(x)
    if not is_spoken_by(kind):
        return None
    try:
        device_type, ordinal = x.__dlpack_device__()
    except (AttributeError, BufferError):
        return None
    if device_type in (_CUDA, _CUDA_MANAGED):
        return f"cuda:{ordinal}"
    return "cpu" if device_type in (_CPU, _CUDA_PINNED) else None


def borrowed(op: str, what: str, x: Any) -> tuple[View, Any]:
    """Where `x` lies, and its capsule. On a GPU, work on stream 0 now comes after its own."""
    device = device_of(x)
    stream = None if device == "cpu" else _DEFAULT_STREAM
    try:
        capsule = x.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # which is how the protocol finds that a library predates version 1
        capsule = x.__dlpack__(stream=stream)
    tensor, is_writable = _opened(capsule)
    kind = _KINDS.get(tensor.code)
    if kind is None or tensor.bits % 8 or tensor.lanes != 1:
        raise TypeError(
            f"{op}: {what} holds {getattr(x, 'dtype', 'a type')}, which cannot be read. Convert "
            "it to float32 first."
        )
    dtype = as_dtype(kind if kind == "bool" else f"{kind}{tensor.bits}")
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = dense_strides(shape, dtype.itemsize)
    if tensor.strides:
        strides = tuple(step * dtype.itemsize for step in tensor.strides[: tensor.ndim])
    address = (tensor.data or 0) + tensor.byte_offset
    is_immutable = type(x).__module__.startswith("jax")
    return View(address, shape, strides, dtype, device, is_writable and not is_immutable), capsule


def _bits_at(view: View, owner: Any) -> np.ndarray:
    """An array of opaque elements at any address, which keeps `owner` alive."""
    size = view.dtype.itemsize
    interface = {
        "version": 3,
        "data": (view.address, not view.writable),
        "shape": view.shape,
        "strides": view.strides,
        "typestr": np.dtype(f"u{size}" if size <= 8 else f"V{size}").str,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


def as_numpy(op: str, what: str, x: Any) -> np.ndarray:
    """Of an array in host memory, which it shares."""
    view, capsule = borrowed(op, what, x)
    if not view.size:  # it may have no address
        return np.empty(view.shape, view.dtype)
    return _bits_at(view, capsule).view(view.dtype)


class Loan:
    """An array in our memory, for a library's `from_dlpack`. No kernel may still be writing it."""

    def __init__(self, view: View, owner: Any) -> None:
        self.view, self._owner = view, owner

    def __dlpack_device__(self) -> tuple[int, int]:
        backend, _, ordinal = str(self.view.device).partition(":")
        return (_CPU, 0) if backend == "cpu" else (_CUDA, int(ordinal))

    def __dlpack__(self, **requests: Any) -> Any:
        # NumPy makes the capsule, and never reads the elements. Its deleter is in C, so a library
        # may call it from any thread, even as Python exits. Only the labels need correcting.
        capsule = _bits_at(self.view, self._owner).__dlpack__()
        tensor, _ = _opened(capsule)
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        tensor.code = _CODES[self.view.dtype.name.rstrip("0123456789")]
        return capsule


def namespace_of(x: Any) -> Any:
    """The array API's module for `x`, or None if it names none."""
    kind: type = type(x)
    has_one = is_spoken_by(kind) and hasattr(kind, "__array_namespace__")
    return x.__array_namespace__() if has_one else None


def require_dtype(namespace: Any, result: Any, dtype: np.dtype) -> Any:
    """`result`, unless its library has rounded doubles in silence, as JAX does by default."""
    if dtype == np.float64 and result.dtype != namespace.float64:
        raise TypeError(
            f"The result is float64, which {namespace.__name__} would round to {result.dtype}. "
            "In JAX, set jax_enable_x64. Or pass a NumPy array."
        )
    return result
