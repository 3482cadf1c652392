"""Other libraries' arrays in GPU memory: where they lie, their stream, and how to make one."""

import functools
import sys
from typing import Any

import numpy as np

from tilequant_kernels.cuda.runtime.views import View, dense_strides
from tilequant_kernels.cuda.runtime.workspace import Workspace
from tilequant_kernels.layout.numbers import as_dtype

from . import host_arrays

Shape = tuple[int, ...]


def _require_kind(op: str, what: str, dtype: str, integers: bool) -> None:
    if not integers:
        host_arrays.require_float(op, what, dtype)
    elif not dtype.startswith(("int", "uint")):
        raise host_arrays.not_integers(op, what, dtype)


class Library:
    """Any array with `__cuda_array_interface__`. Results are Numba device arrays."""

    def view(self, op: str, what: str, x: Any, integers: bool = False) -> View:
        from tilequant_kernels.cuda.runtime.current import runtime

        interface = x.__cuda_array_interface__
        # The interface has no name for bfloat16, so ask the array first.
        named = getattr(x, "dtype", None)
        dtype = named if isinstance(named, np.dtype) else np.dtype(interface["typestr"])
        _require_kind(op, what, dtype.name if dtype.isnative else dtype.str, integers)
        (address, read_only), shape = interface["data"], tuple(interface["shape"])
        strides = tuple(interface.get("strides") or dense_strides(shape, dtype.itemsize))
        if any(offset % dtype.itemsize for offset in (address, *strides)):
            raise ValueError(f"{op}: {what} is not aligned to its {dtype} elements. Copy it.")
        return View(address, shape, strides, dtype, runtime.owner(address), not read_only)

    def stream(self, x: Any) -> int:
        return x.__cuda_array_interface__.get("stream") or 0

    def workspace(self, x: Any) -> Workspace:
        return Workspace(self.stream(x))

    def empty(self, like: Any, device: str, shape: Shape, dtype: np.dtype) -> tuple[Any, View]:
        """A new array beside `like`, and its view."""
        from tilequant_kernels.cuda.runtime.current import runtime

        strides = dense_strides(shape, dtype.itemsize)
        with runtime.using(device):
            made = runtime.new_array(shape, strides, dtype, self.stream(like))
        return made, View(made.__cuda_array_interface__["data"][0], shape, strides, dtype)


class _CuPy(Library):
    def view(self, op: str, what: str, x: Any, integers: bool = False) -> View:
        _require_kind(op, what, x.dtype.name, integers)
        if any(offset % x.itemsize for offset in (x.data.ptr, *x.strides)):
            raise ValueError(f"{op}: {what} is not aligned to its {x.dtype} elements. Copy it.")
        return View(x.data.ptr, x.shape, x.strides, x.dtype, f"cuda:{x.device.id}")

    def stream(self, x: Any) -> int:
        return sys.modules["cupy"].cuda.get_current_stream(x.device.id).ptr

    def workspace(self, x: Any) -> Workspace:
        def allocate(nbytes: int) -> tuple[Any, int]:
            with x.device:
                memory = sys.modules["cupy"].cuda.alloc(nbytes)
            return memory, memory.ptr

        return Workspace(self.stream(x), allocate)

    def empty(self, like: Any, device: str, shape: Shape, dtype: np.dtype) -> tuple[Any, View]:
        with like.device:
            made = sys.modules["cupy"].empty(shape, dtype)
        return made, View(made.data.ptr, shape, made.strides, dtype)


class _Torch(Library):
    def __init__(self) -> None:
        self.torch = torch = sys.modules["torch"]
        names = "float64", "float32", "float16", "bfloat16"
        self.dtypes = {getattr(torch, name): as_dtype(name) for name in names}
        self.own_dtypes = {ours: theirs for theirs, ours in self.dtypes.items()}

    def view(self, op: str, what: str, x: Any, integers: bool = False) -> View:
        if integers or (dtype := self.dtypes.get(x.dtype)) is None:
            _require_kind(op, what, name := str(x.dtype).removeprefix("torch."), integers)
            dtype = np.dtype(name)
        if x.layout is not self.torch.strided or x.is_neg():
            raise ValueError(f"{op}: {what} is not a plain tensor. Use .to_dense() or .clone().")
        strides = tuple([stride * dtype.itemsize for stride in x.stride()])
        return View(x.data_ptr(), tuple(x.shape), strides, dtype, f"cuda:{x.get_device()}")

    def stream(self, x: Any) -> int:
        # The public accessor builds a Stream object, which costs more than the launch.
        return self.torch._C._cuda_getCurrentRawStream(x.get_device())

    def workspace(self, x: Any) -> Workspace:
        def allocate(nbytes: int) -> tuple[Any, int]:
            memory = x.new_empty(nbytes, dtype=self.torch.uint8)
            return memory, memory.data_ptr()

        return Workspace(self.stream(x), allocate)

    def empty(self, like: Any, device: str, shape: Shape, dtype: np.dtype) -> tuple[Any, View]:
        made = like.new_empty(shape, dtype=self.own_dtypes[dtype])
        return made, View.dense(made.data_ptr(), shape, dtype)


@functools.cache
def _library_of_type(kind: type) -> Library:
    roots = {base.__module__.partition(".")[0] for base in kind.__mro__}
    return _Torch() if "torch" in roots else _CuPy() if "cupy" in roots else Library()


def library_of(x: Any) -> Library:
    return _library_of_type(type(x))  # type: ignore[arg-type]


def require_beside(op: str, what: str, view: View, device: str) -> None:
    """Refuse an array that is not on the weights' GPU."""
    if device == "cpu" or view.device not in (device, None):
        there = view.device or "cuda"
        raise ValueError(
            f"{op}: {what} is on {there}, but the weights are on {device}. "
            f"Move them with w.to({there!r})."
        )


def view_beside(op: str, what: str, x: Any, device: str, integers: bool = False) -> View:
    if not host_arrays.is_on_gpu(x):
        raise ValueError(
            f"{op}: the float operand is on {device}, but {what} is a {type(x).__name__} in host "
            "memory. Copy it to the GPU."
        )
    view = library_of(x).view(op, what, x, integers)
    require_beside(op, what, view, device)
    return view
