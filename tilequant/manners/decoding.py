"""Decoding for NumPy: a band of rows at a time, or all of it with a warning."""

import contextlib
import inspect
import itertools
import traceback
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from math import prod
from types import FrameType

import numpy as np

from tilequant.core.tensor_base import TensorBase
from tilequant_kernels.cuda.runtime.workspace import Scratch, Workspace, current_runtime
from tilequant_kernels.jit.float_mode import in_default_mode
from tilequant_kernels.storage.views import View

QUIET_BYTES = 64_000_000
_BAND_VALUES = 1 << 18  # float32 that stay in L2 between decoding and reading
_GPU_BAND_VALUES = 1 << 22  # each band costs a wait for the GPU
_CONVERTERS = {"numpy", "scipy"}  # whose functions may call `np.asarray` without asking the tensor
_LIBRARIES = {*_CONVERTERS, "tilequant", "tilequant_kernels"}


@dataclass
class _Call:
    name: str
    decoded_bytes: int = 0


_numpy_call: ContextVar[_Call | None] = ContextVar("numpy_call", default=None)


@contextlib.contextmanager
def on_behalf_of(name: str) -> Iterator[None]:
    """Count what is decoded against a NumPy function, or against the one that called it."""
    token = _numpy_call.set(_numpy_call.get() or _Call(name))
    try:
        yield
    finally:
        _numpy_call.reset(token)


def warn_if_large(w: TensorBase) -> None:
    """Before all of `w` is decoded. A script's own `np.asarray` asks for that, so it is quiet."""
    call, nbytes = _numpy_call.get(), 4 * prod(w.shape)
    if call is None and nbytes > QUIET_BYTES:
        call = _converting_call()
    if call is None or call.decoded_bytes > QUIET_BYTES:
        return
    call.decoded_bytes += nbytes
    if call.decoded_bytes > QUIET_BYTES:
        warnings.warn(
            f"{call.name} cannot work on packed weights, so it decodes "
            f"{call.decoded_bytes / 1e6:.0f} MB of floats. Call it on a few rows at a time, as in "
            "w[i : i + 1000], or on np.asarray(w) if you mean to decode them all.",
            stacklevel=len(_library_frames()),
        )


def _package_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def _library_frames() -> list[FrameType]:
    """From this function's own, up to the last before the script's."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return [*itertools.takewhile(lambda frame: _package_of(frame) in _LIBRARIES, frames)]


def _converting_call() -> _Call | None:
    package = _package_of(outermost := _library_frames()[-1])
    return _Call(f"{package}'s {outermost.f_code.co_qualname}") if package in _CONVERTERS else None


def boxes(w: TensorBase) -> Iterator[tuple[slice, ...]]:
    """Slices of the stored axes before the last. Each box is one band of consecutive rows."""
    *extents, columns = w.fact.shape
    if not extents:
        yield ()
        return
    rows = max(1, (_BAND_VALUES if w.device == "cpu" else _GPU_BAND_VALUES) // columns)
    cut = next(axis for axis in range(len(extents)) if prod(extents[axis + 1 :]) <= rows)
    step, inner = rows // prod(extents[cut + 1 :]), [slice(0, size) for size in extents[cut + 1 :]]
    for outer in np.ndindex(*extents[:cut]):
        for start in range(0, extents[cut], step):
            band = slice(start, min(start + step, extents[cut]))
            yield *(slice(at, at + 1) for at in outer), band, *inner


@in_default_mode
def decoded(w: TensorBase, box: tuple[slice, ...]) -> np.ndarray:
    """Its values in host memory, with the axes in their stored order."""
    extents, storage = [part.stop - part.start for part in box], w._handle.laid_out()
    first = sum(part.start * prod(w.fact.shape[axis + 1 : -1]) for axis, part in enumerate(box))
    rows = np.arange(first, first + prod(extents), dtype=np.int64)
    values = np.empty((len(rows), w.fact.k), np.float32)
    if w.device == "cpu":
        storage.pick(rows, values)
    else:
        with current_runtime().using(storage.device), Scratch(Workspace()) as scratch:
            stored = rows + rows // w.fact.shape[-2:][0] * getattr(storage, "gap", 0)
            out = View.dense(scratch.take(values.nbytes), values.shape, values.dtype)
            storage.pick(View.dense(scratch.upload(stored), rows.shape, rows.dtype), out)
            current_runtime().download(out.address, values)
    if order := w._handle.order:
        values = values.take(order.places, axis=-1)
    return values.reshape(*extents, w.fact.k)
