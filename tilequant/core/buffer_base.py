"""What a buffer holds. `attention` builds on this, and so does `Buffer`."""

import weakref
from collections.abc import Sequence
from math import prod
from typing import Any, NoReturn

from tilequant_kernels.jit import native_threads
from tilequant_kernels.jit.compiler_thread import imported
from tilequant_kernels.layout.counting import round_up
from tilequant_kernels.planning.attention import LARGEST_GPU_CAPACITY, LONGEST_BUFFER_ROW
from tilequant_kernels.storage.base import BAND_ROWS

from . import hardware
from .facts import fact_for
from .format import Format


class BufferBase:
    """A format, the shape of the stack around the rows, and the rows' storage."""

    def __init__(self, format: str | Format, shape: Sequence[int], *, device: Any = "cpu") -> None:
        fact = fact_for("Buffer", format, shape)
        _require_independent_rows(fact.format)
        if len(fact.shape) < 2 or not 0 < fact.k <= LONGEST_BUFFER_ROW:
            raise ValueError(
                f"Buffer: needs a shape (..., capacity, K), with K from 1 to {LONGEST_BUFFER_ROW}, "
                f"but got {fact.shape}."
            )
        present = hardware.present("Buffer", device)
        self._format, self._outer, self._columns = fact.format, fact.shape[:-2], fact.k
        self._device, sizes = present.name, (prod(self._outer), fact.shape[-2], fact.k)
        if self._device == "cpu":
            growing = imported("tilequant_kernels.cpu.storage.growing")
            self._stack = growing.GrowingStack(fact.format.scheme, *sizes)
        elif max(sizes[0], 1) * round_up(sizes[1], BAND_ROWS) <= LARGEST_GPU_CAPACITY:
            growing = imported("tilequant_kernels.cuda.storage.growing")
            self._stack = growing.DeviceStack(fact.format.scheme, *sizes, present)
        else:
            raise ValueError(f"Buffer: a GPU has room for up to 2**30 rows, but got {fact.shape}.")
        self._lock = native_threads.RLock()  # so that two threads never write the same rows
        _buffers.add(self)

    @property
    def device(self) -> str:
        """Where the rows are: "cpu", or a name such as "cuda:0"."""
        return self._device

    def _shape_with(self, rows: int) -> tuple[int, ...]:
        return *self._outer, rows, self._columns

    def __len__(self) -> int:
        if self._device == "cpu":
            return self._stack.length
        with self._lock:  # it may have to ask the GPU, and then notes the answer
            return self._stack.length

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise TypeError("A Buffer is not an array. Use its .tensor.")

    def __repr__(self) -> str:
        return (
            f"Buffer({self._format}, shape={self._shape_with(len(self))}, device={self.device!r})"
        )


_buffers: weakref.WeakSet[BufferBase] = weakref.WeakSet()


def _renew_locks() -> None:
    """A forked child lacks the threads that held them. An unfinished append added no rows."""
    for buffer in _buffers:
        buffer._lock = native_threads.RLock()


native_threads.in_forked_children(_renew_locks)


def advice_for(given: object, usual: str) -> str:
    """What to tell a caller who gave this in place of a quantized tensor."""
    return "Use its .tensor." if isinstance(given, BufferBase) else usual


def _require_independent_rows(format: Format) -> None:
    if format.tensor_scale or format._block_spans_rows:
        raise ValueError(
            f"Buffer: {format} has scales that span rows, so a new row could change the old ones. "
            "Use a format such as q8_0, int8, q4_0 or mxfp4."
        )
    if format.recipe is None:
        raise ValueError(f"Buffer: {format} has no encoder here. Use q2_k, q3_k or q4_0.")
