"""Runs the portable kernels in Numba's CUDA simulator, where device memory is host memory.

Every access is checked against the live allocations, which a real GPU would not do.
"""

import contextlib
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from math import prod
from typing import Any

import numpy as np
from numba import cuda

from ..decoders import NUMPY, Ops
from ..layout.target import Device
from .kernel import Address, Launch, Maker

_live: weakref.WeakSet["_Memory"] = weakref.WeakSet()
_atomic = threading.Lock()


class _Memory:
    def __init__(self, nbytes: int, fill: int = 0) -> None:
        self.bytes = np.full(nbytes, fill, np.uint8)
        self.address = self.bytes.ctypes.data
        _live.add(self)


def _bytes_at(address: Address, nbytes: int) -> np.ndarray:
    for memory in _live:
        if 0 <= (offset := address - memory.address) <= len(memory.bytes) - nbytes:
            return memory.bytes[offset : offset + nbytes]
    raise IndexError(f"{nbytes} bytes at {address:#x} lie outside device memory.")


def device(function: Callable) -> Callable:
    return function


def load(kind: type[np.number], address: Address) -> Any:
    value = _bytes_at(address, np.dtype(kind).itemsize).view(kind)[0]
    return int(value) if isinstance(value, np.integer) else value  # as Numba widens integers


def store(value: np.number, address: Address) -> None:
    _bytes_at(address, value.nbytes).view(value.dtype)[0] = value


def store_four(address: Address, words: tuple) -> None:
    _bytes_at(address, 16).view(np.uint32)[:] = words


def exchange(value: int, mask: int) -> int:
    """Simulated threads have no warps, so each gets its own value back."""
    return value


def atomic_max(address: Address, value: int) -> None:
    with _atomic:
        store(np.uint32(max(load(np.uint32, address), int(value) & 0xFFFFFFFF)), address)


def fma(a: np.float32, b: np.float32, c: np.float32) -> np.float32:
    return np.float32(float(a) * float(b) + float(c))


def to_half(value: np.float32) -> np.uint16:
    return np.float16(value).view(np.uint16)


def follower(capability: int) -> Callable[[], None]:
    return lambda: None


def registers(items: tuple) -> list:
    return list(items)


def ops_for(capability: int) -> Ops:
    return NUMPY


class SimulatedArray:
    """Stands for a Numba device array, whose simulated form has no address."""

    def __init__(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype) -> None:
        self.shape, self.strides, self.dtype = shape, strides, dtype
        self._memory = _Memory(prod(shape) * dtype.itemsize, fill=0xFF)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = self._memory.address, False
        return {"shape": self.shape, "strides": self.strides, "data": data, "version": 3}

    def copy_to_host(self) -> np.ndarray:
        return np.ndarray(self.shape, self.dtype, self._memory.bytes.copy(), 0, self.strides)


class Simulator:
    def owner(self, address: Address) -> str | None:
        return "cuda:0"

    def using(self, device: str) -> contextlib.AbstractContextManager:
        return contextlib.nullcontext()

    def launcher(self, device: Device, make: Maker, *options: Any) -> Launch:
        kernel = make(device.capability, *options)

        def launch(job: tuple, blocks: int, stream: int = 0) -> None:
            with warnings.catch_warnings():  # a GPU overflows and divides by zero in silence
                warnings.simplefilter("ignore", RuntimeWarning)
                if blocks:
                    cuda.jit(kernel.function)[blocks, kernel.threads](job)

        return launch

    def allocate(self, nbytes: int, unset: int = 0) -> _Memory:
        memory = _Memory(nbytes)
        memory.bytes[:unset] = 0xFF
        return memory

    @contextlib.contextmanager
    def borrow(self, nbytes: int, stream: int = 0) -> Iterator[Address]:
        memory = _Memory(nbytes, fill=0xFF)  # NaN, so that reading it unwritten shows
        yield memory.address

    def clear(self, address: Address, nbytes: int, stream: int = 0) -> None:
        _bytes_at(address, nbytes)[:] = 0

    def upload(self, array: np.ndarray, address: Address, stream: int = 0) -> None:
        _bytes_at(address, array.nbytes)[:] = array.reshape(-1).view(np.uint8)

    def download(self, address: Address, array: np.ndarray) -> None:
        array.reshape(-1).view(np.uint8)[:] = _bytes_at(address, array.nbytes)

    def synchronize(self, stream: int = 0) -> None:
        """Simulated kernels end before their launch returns."""

    def new_array(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype, stream: int = 0
    ) -> SimulatedArray:
        return SimulatedArray(shape, strides, dtype)
