"""Other libraries' arrays in GPU memory: where they lie, their stream, and how to make one."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tilequant_kernels.cuda.runtime.workspace import Workspace, current_runtime
from tilequant_kernels.jit.params import Address
from tilequant_kernels.layout.numbers import as_dtype
from tilequant_kernels.storage.views import View, dense_strides

from . import dlpack, host_arrays, torch_compat

Shape = tuple[int, ...]
Allocator = Callable[[Any], tuple[Any, Address]]  # makes an array beside the one that it is given
_ALIGNMENT = 16  # the most that any kernel asks of an address


def _require_kind(op: str, what: str, dtype: str, integers: bool) -> None:
    if not integers:
        host_arrays.require_float(op, what, dtype)
    elif not dtype.startswith(("int", "uint")):
        raise host_arrays.not_integers(op, what, dtype)


class Library:
    """Any array with `__cuda_array_interface__`. Results are Numba device arrays."""

    has_current_stream = False  # if not, each array names its own
    is_lent = False  # whether `release` and `in_kind` do anything
    scratch: Callable[[Any, int], tuple[Any, Address]] | None = None  # from the library's own pool

    def read(self, op: str, what: str, x: Any) -> tuple[Address, tuple, "Library"]:
        """An `Operand`'s data, layout and library. It leaves the checks to `view`."""
        view = self._unchecked_view(op, what, x)
        return view.address, (*view[1:], view.address % _ALIGNMENT, self), self

    def view(self, op: str, what: str, x: Any, integers: bool = False) -> View:
        view = self._unchecked_view(op, what, x)
        dtype = view.dtype
        _require_kind(op, what, dtype.name if dtype.isnative else dtype.str, integers)
        if any(offset % dtype.itemsize for offset in (view.address, *view.strides)):
            raise ValueError(f"{op}: {what} is not aligned to its {dtype} elements. Copy it.")
        return view

    def _unchecked_view(self, op: str, what: str, x: Any) -> View:
        interface = x.__cuda_array_interface__
        # The interface has no name for bfloat16, so ask the array first.
        named = getattr(x, "dtype", None)
        dtype = named if isinstance(named, np.dtype) else np.dtype(interface["typestr"])
        (address, read_only), shape = interface["data"], tuple(interface["shape"])
        strides = tuple(interface.get("strides") or dense_strides(shape, dtype.itemsize))
        return View(address, shape, strides, dtype, current_runtime().owner(address), not read_only)

    def stream(self, x: Any) -> int | None:
        """The stream that work on `x` is ordered on. None means that none is pending."""
        interface = x.__cuda_array_interface__
        return interface.get("stream") or interface.get("captured_stream")

    def workspace(self, x: Any) -> Workspace:
        return Workspace(self.stream(x) or 0, self.scratch, x)

    def allocator(self, example: Any, device: str, shape: Shape, dtype: np.dtype) -> Allocator:
        """For dense arrays, beside others that are like `example`."""
        runtime = current_runtime()

        def allocate(like: Any) -> tuple[Any, Address]:
            with runtime.using(device):
                strides = dense_strides(shape, dtype.itemsize)
                made = runtime.new_array(shape, strides, dtype, self.stream(like) or 0)
            return made, made.__cuda_array_interface__["data"][0]

        return allocate

    def release(self, x: Any) -> None:
        """The kernels that use `x` are launched. Its library may reuse its memory after this."""

    def in_kind(self, like: Any, made: Any) -> Any:
        """What an allocator made, as the caller gets it. `like` has been released."""
        return made


class _Lender(Library):
    """JAX, or any other with DLPack. Results are its own kind, if it has an array API namespace."""

    is_lent = True

    def _unchecked_view(self, op: str, what: str, x: Any) -> View:
        return dlpack.borrowed(op, what, x)[0]

    def stream(self, x: Any) -> int:
        return 0

    def allocator(self, example: Any, device: str, shape: Shape, dtype: np.dtype) -> Allocator:
        if not dlpack.namespace_of(example):
            return super().allocator(example, device, shape, dtype)
        runtime, dense = current_runtime(), View.dense(0, shape, dtype)._replace(device=device)
        nbytes = dense.size * dtype.itemsize

        def allocate(like: Any) -> tuple[Any, Address]:
            with runtime.using(device):
                memory = runtime.allocate(nbytes, unset=nbytes)
            return dlpack.Loan(dense.at(memory.address), memory), memory.address

        return allocate

    def release(self, x: Any) -> None:
        """It waits, since DLPack has no way to make the lender's own stream wait for ours."""
        runtime = current_runtime()
        with runtime.using(dlpack.device_of(x)):
            runtime.synchronize()

    def in_kind(self, like: Any, made: Any) -> Any:
        if not (namespace := dlpack.namespace_of(like)):
            return made
        return dlpack.require_dtype(namespace, namespace.from_dlpack(made), made.view.dtype)


class _CuPy(Library):
    has_current_stream = True

    def _unchecked_view(self, op: str, what: str, x: Any) -> View:
        return View(x.data.ptr, x.shape, x.strides, x.dtype, f"cuda:{x.device.id}")

    def stream(self, x: Any) -> int:
        return sys.modules["cupy"].cuda.get_current_stream(x.device.id).ptr

    def scratch(self, like: Any, nbytes: int) -> tuple[Any, Address]:
        with like.device:
            memory = sys.modules["cupy"].cuda.alloc(nbytes)
        return memory, memory.ptr

    def allocator(self, example: Any, device: str, shape: Shape, dtype: np.dtype) -> Allocator:
        def allocate(like: Any) -> tuple[Any, Address]:
            with like.device:
                made = sys.modules["cupy"].empty(shape, dtype)
            return made, made.data.ptr

        return allocate


class _Torch(Library):
    has_current_stream = True

    def __init__(self) -> None:
        self._torch = torch = sys.modules["torch"]
        self._strided, self._current_stream = torch.strided, torch_compat.current_stream_reader()
        self._workspace_on = functools.lru_cache(maxsize=256)(
            lambda stream, ordinal: Workspace(stream, self.scratch, ordinal)
        )

    def read(self, op: str, what: str, x: Any) -> tuple[Address, tuple, Library]:
        if x.layout is not self._strided or x.is_neg():
            raise ValueError(f"{op}: {what} is not a plain tensor. Use .to_dense() or .clone().")
        address = x.data_ptr()
        return address, (x.shape, x.stride(), x.dtype, x.get_device(), address % _ALIGNMENT), self

    def view(self, op: str, what: str, x: Any, integers: bool = False) -> View:
        _require_kind(op, what, name := str(x.dtype).removeprefix("torch."), integers)
        address, (shape, steps, _, ordinal, _), _ = self.read(op, what, x)
        strides = tuple([step * x.itemsize for step in steps])
        return View(address, tuple(shape), strides, as_dtype(name), f"cuda:{ordinal}")

    def stream(self, x: Any) -> int:
        return self._current_stream(x.get_device())

    def workspace(self, x: Any) -> Workspace:
        ordinal = x.get_device()
        return self._workspace_on(self._current_stream(ordinal), ordinal)

    def scratch(self, like: Any, nbytes: int) -> tuple[Any, Address]:
        """`like` is only the GPU's ordinal, so that workspaces can be kept."""
        memory = self._torch.empty(nbytes, dtype=self._torch.uint8, device=like)
        return memory, memory.data_ptr()

    def allocator(self, example: Any, device: str, shape: Shape, dtype: np.dtype) -> Allocator:
        own_dtype = getattr(self._torch, dtype.name)
        is_plain = own_dtype is example.dtype and shape  # torch parses bare extents fastest

        def allocate(like: Any) -> tuple[Any, Address]:
            made = like.new_empty(*shape) if is_plain else like.new_empty(shape, dtype=own_dtype)
            return made, made.data_ptr()

        return allocate


torch_library = functools.cache(_Torch)
_CUPY, _LENDER, _ANY_OTHER = _CuPy(), _Lender(), Library()


@functools.cache
def _library_of_type(kind: type) -> Library:
    roots = {base.__module__.partition(".")[0] for base in kind.__mro__}
    if "torch" in roots:
        return torch_library()
    return _CUPY if "cupy" in roots else _LENDER if dlpack.is_spoken_by(kind) else _ANY_OTHER


def library_of(x: Any) -> Library:
    library = _library_of_type(type(x))  # type: ignore[arg-type]
    return _ANY_OTHER if library is _LENDER and not dlpack.device_of(x) else library


def require_beside(op: str, what: str, view: View, device: str) -> None:
    """Refuse an array that is not on the weights' GPU."""
    if device == "cpu" or view.device not in (device, None):
        there = view.device or "cuda"
        raise ValueError(
            f"{op}: {what} is on {there}, but the weights are on {device}. "
            f"Move them with w.to({there!r})."
        )


def to_device(array: np.ndarray, device: str) -> Any:
    """A dense copy, as a Numba device array."""
    runtime, array = current_runtime(), np.ascontiguousarray(array, array.dtype.newbyteorder("="))
    with runtime.using(device):
        made = runtime.new_array(
            array.shape, dense_strides(array.shape, array.itemsize), array.dtype
        )
        if array.size:
            runtime.upload(array, made.__cuda_array_interface__["data"][0])
    return made


def to_host(view: View, device: str, stream: int) -> np.ndarray:
    """A copy with the same strides, once `stream` is done."""
    runtime, (low, high) = current_runtime(), view.reach()
    if not view.size:
        return np.empty(view.shape, view.dtype)
    span = np.empty(high - low, np.uint8)
    with runtime.using(device):
        runtime.synchronize(stream)
        runtime.download(view.address + low, span)
    return np.ndarray(view.shape, view.dtype, span, -low, view.strides)
