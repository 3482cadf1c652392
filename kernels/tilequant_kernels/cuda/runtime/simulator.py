"""The runtime that runs the portable kernels in Numba's CUDA simulator."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from math import prod
from typing import Any

import numpy as np
from numba import cuda

from tilequant_kernels.cuda.intrinsics.simulated_ops import Memory, bytes_at
from tilequant_kernels.jit.casts import i64
from tilequant_kernels.jit.params import Address, flatten, slots_of, unflatten
from tilequant_kernels.layout.target import Device

from .kernel import Kernel, Launch, LaunchShape, Maker, TmaSource


class SimulatedArray:
    """Stands for a Numba device array, whose simulated form has no address."""

    def __init__(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype, memory: Any
    ) -> None:
        self.shape, self.strides, self.dtype = shape, strides, dtype
        self._memory = memory[0] if memory else Memory(prod(shape) * dtype.itemsize, fill=0xFF)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = self._memory.address, False
        return {"shape": self.shape, "strides": self.strides, "data": data, "version": 3}

    def copy_to_host(self) -> np.ndarray:
        return np.ndarray(self.shape, self.dtype, self._memory.bytes.copy(), 0, self.strides)


class _Context(contextlib.nullcontext):
    def is_current(self) -> bool:
        return True


class _Launcher:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel

    def __call__(self, params: tuple, blocks: int, stream: int = 0) -> None:
        # As Numba types them. NumPy would add a plain int to an int32 in 32 bits.
        params = unflatten(params, map(i64, flatten(params)))
        with warnings.catch_warnings():  # a GPU overflows and divides by zero in silence
            warnings.simplefilter("ignore", RuntimeWarning)
            if blocks:
                cuda.jit(self._kernel.function)[blocks, self._kernel.threads](params)

    def prepare(
        self, params: tuple, late: tuple[str, ...], shape: LaunchShape, tma: TmaSource | None = None
    ) -> Callable[..., None]:
        def launch(stream: int, *values: int) -> None:
            numbers = flatten(params)
            for slot, value in zip(slots_of(params, late), values, strict=True):
                numbers[slot] = value
            self(unflatten(params, iter(numbers)), shape.blocks)

        return launch


class Simulator:
    def owner(self, address: Address) -> str | None:
        return "cuda:0"

    def using(self, device: str) -> _Context:
        return _Context()

    def launcher(self, device: Device, make: Maker, *options: Any) -> Launch:
        return _Launcher(make(device, *options))

    def allocate(self, nbytes: int, unset: int = 0) -> Memory:
        memory = Memory(nbytes)
        memory.bytes[:unset] = 0xFF
        return memory

    @contextlib.contextmanager
    def borrow(self, nbytes: int, stream: int = 0) -> Iterator[Address]:
        memory = Memory(nbytes, fill=0xFF)  # NaN, so that reading it unwritten shows
        yield memory.address

    def constant(self, array: np.ndarray) -> Memory:
        self.upload(array, (memory := Memory(array.nbytes)).address)
        return memory

    def clear(self, address: Address, nbytes: int, stream: int = 0) -> None:
        bytes_at(address, nbytes)[:] = 0

    def upload(self, array: np.ndarray, address: Address, stream: int = 0) -> None:
        bytes_at(address, array.nbytes)[:] = array.reshape(-1).view(np.uint8)

    def upload_rows(self, matrix: np.ndarray, address: Address, threads: int) -> None:
        self.upload(matrix, address)

    def download(self, address: Address, array: np.ndarray) -> None:
        array.reshape(-1).view(np.uint8)[:] = bytes_at(address, array.nbytes)

    peek = download

    def synchronize(self, stream: int = 0) -> None:
        """Simulated kernels end before their launch returns."""

    def synchronize_all(self) -> None:
        """Likewise."""

    def is_capturing(self, stream: int) -> bool:
        return False

    def wait_for(self, earlier: int, later: int) -> None:
        """So no stream has anything to wait for."""

    def new_array(
        self,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: np.dtype,
        stream: int = 0,
        memory: tuple[Any, Address] | None = None,
    ) -> SimulatedArray:
        return SimulatedArray(shape, strides, dtype, memory)
