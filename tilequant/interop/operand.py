"""`Operand`: any library's array, read as quickly as can be for a call that may be a repeat."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from tilequant_kernels.cuda.runtime.workspace import current_runtime
from tilequant_kernels.storage.views import View

from . import gpu_arrays, host_arrays
from .gpu_arrays import Library


class Operand:
    """An argument of the operation `op`, which its errors call `what`.

    data     a NumPy array that shares its memory if it can, or the address of a GPU array
    layout   everything about it that a check or a launch depends on, starting with its shape
    library  that of a GPU array, or None
    """

    __slots__ = ("data", "given", "layout", "library", "what")
    data: Any
    layout: tuple
    library: Library | None

    def __init__(self, op: str, what: str, given: Any) -> None:
        self.given, self.what = given, what
        kind: Any = type(given)
        if kind is np.ndarray:  # `_read_numpy`, without the calls
            self.data, self.library = given, None
            self.layout = given.shape, given.strides, given.dtype, given.flags.writeable, kind
        else:
            self.data, self.layout, self.library = _reader_for(kind)(op, what, given)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.layout[0])

    def view(self, op: str, integers: bool = False) -> View:
        """Its layout in full. An array on a GPU must hold floats, or else integers."""
        if self.library:
            return self.library.view(op, self.what, self.given, integers)
        array = self.data
        return View(0, array.shape, array.strides, array.dtype, "cpu", array.flags.writeable)

    def float_view(self, op: str) -> View:
        view = self.view(op)
        host_arrays.require_float(op, self.what, view.dtype.name)
        return view


@contextlib.contextmanager
def after_streams_of(arrays: Iterable[Operand | None], ours: int, device: str) -> Iterator[None]:
    """Start after the work on these arrays' streams, and make those wait for ours."""
    runtime = current_runtime()
    on_device = [(one.library, one.given) for one in arrays if one and one.library]
    streams = {library.stream(given) for library, given in on_device}
    theirs = [stream for stream in streams if stream not in (None, ours)]
    with runtime.using(device):
        for stream in theirs:
            runtime.wait_for(stream, ours)
        yield
        for stream in theirs:
            runtime.wait_for(ours, stream)
    for library, given in on_device:
        library.release(given)


_Reading = tuple[Any, tuple, Library | None]


def _read_numpy(op: str, what: str, x: np.ndarray, kind: Any) -> _Reading:
    return x, (x.shape, x.strides, x.dtype, x.flags.writeable, kind), None


def _read_torch(op: str, what: str, x: Any) -> _Reading:
    if x.requires_grad:
        host_arrays.require_no_gradient(op, what, x)
    if x.is_cuda:
        return gpu_arrays.torch_library().read(op, what, x)
    return _read_numpy(op, what, host_arrays.torch_as_numpy(op, what, x), type(x))


def _read_other(op: str, what: str, x: Any) -> _Reading:
    if host_arrays.is_on_gpu(x):
        return gpu_arrays.library_of(x).read(op, what, x)
    array = host_arrays.as_numpy(op, what, x)
    if isinstance(x, list | tuple):
        array = host_arrays.as_floats(op, what, x) if array.dtype.kind in "iu" else array
    # A prepared call puts its results on the device of the array that it first met.
    return _read_numpy(op, what, array, (type(x), str(host_arrays.placement_of(x))))


@functools.cache
def _reader_for(kind: type) -> Callable[[str, str, Any], _Reading]:
    torch = sys.modules.get("torch")
    return _read_torch if torch and issubclass(kind, torch.Tensor) else _read_other
