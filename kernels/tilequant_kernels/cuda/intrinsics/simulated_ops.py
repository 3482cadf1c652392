"""The portable kernels' vocabulary in Numba's CUDA simulator, where device memory is host memory.

Every access is checked against the live allocations, which a real GPU would not do.
"""

import operator
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from tilequant_kernels.codec.decoders.ops import NUMPY, Ops
from tilequant_kernels.jit.params import Address
from tilequant_kernels.layout.target import Device

_live: weakref.WeakSet["Memory"] = weakref.WeakSet()


_atomic = threading.Lock()


class Memory:
    def __init__(self, nbytes: int, fill: int = 0) -> None:
        self.bytes = np.full(nbytes, fill, np.uint8)
        self.address = self.bytes.ctypes.data
        _live.add(self)


def bytes_at(address: Address, nbytes: int) -> np.ndarray:
    for memory in _live:
        if 0 <= (offset := address - memory.address) <= len(memory.bytes) - nbytes:
            return memory.bytes[offset : offset + nbytes]
    raise IndexError(f"{nbytes} bytes at {address:#x} lie outside device memory.")


def device(function: Callable) -> Callable:
    return function


def load(kind: type[np.number], address: Address) -> Any:
    value = bytes_at(address, np.dtype(kind).itemsize).view(kind)[0]
    return int(value) if isinstance(value, np.integer) else value  # as Numba widens integers


def store(value: np.number, address: Address) -> None:
    bytes_at(address, value.nbytes).view(value.dtype)[0] = value


def load_floats(address: Address) -> tuple:
    return tuple(bytes_at(address, 16).view(np.float32))


def prefetch_if(address: Address, is_wanted: bool) -> None:
    """Simulated memory has no cache."""


def store_four(address: Address, words: tuple) -> None:
    bytes_at(address, 16).view(np.uint32)[:] = words


def exchange(value: Any, mask: int) -> Any:
    """Simulated threads have no warps, so each gets its own value back."""
    return value


exchange_float = exchange


def _atomically(combine: Callable[[int, int], int]) -> Callable[[Address, int], int]:
    def update(address: Address, value: int) -> int:
        with _atomic:
            old = load(np.uint32, address)
            store(np.uint32(combine(old, int(value) & 0xFFFFFFFF)), address)
        return old

    return update


atomic_add, atomic_max = _atomically(operator.add), _atomically(max)
atomic_and, atomic_or = _atomically(operator.and_), _atomically(operator.or_)
exp2, reciprocal, larger = np.exp2, np.reciprocal, np.fmax.reduce


def sine_and_cosine(angle: np.float32) -> tuple[np.float32, np.float32]:
    return np.sin(angle), np.cos(angle)


def double_from_bits(bits: int) -> np.float64:
    return np.int64(bits).view(np.float64)


def fma(a: np.float32, b: np.float32, c: np.float32) -> np.float32:
    return np.float32(float(a) * float(b) + float(c))


def to_half(value: np.float32) -> np.uint16:
    return np.float16(value).view(np.uint16)


def pdl_waiter(gpu: Device) -> Callable[[], None]:
    return lambda: None


def registers(items: tuple) -> list:
    return list(items)


BASIC_OPS = NUMPY


def ops_for(gpu: Device) -> Ops:
    return NUMPY
