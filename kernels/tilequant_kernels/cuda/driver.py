"""The CUDA driver: devices, contexts and memory. It shares primary contexts with torch and CuPy."""

import contextlib
import functools
import os
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from ..layout.target import Device, cuda_device
from .kernel import Address, Launch, Maker


def checked(result: tuple) -> Any:
    """The last value that a driver call returned, or the exception for its status."""
    if not result[0]:
        return result[-1]
    if result[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError("The GPU is out of memory. Free some, or keep this tensor on the CPU.")
    raise RuntimeError(f"The CUDA driver reported {result[0].name}")


def describe_devices() -> tuple[Device, ...]:
    checked(cu.cuInit(0))
    return tuple(map(_describe, range(checked(cu.cuDeviceGetCount()))))


def _describe(ordinal: int) -> Device:
    handle = checked(cu.cuDeviceGet(ordinal))
    names = "COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT"
    attributes = (getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}") for name in names)
    major, minor, processors = (checked(cu.cuDeviceGetAttribute(a, handle)) for a in attributes)
    model = checked(cu.cuDeviceGetName(256, handle)).partition(b"\0")[0].decode()
    return cuda_device(10 * major + minor, processors, ordinal, model)


def current_ordinal() -> int:
    """Asking without a context would be an error, which compute-sanitizer reports."""
    return int(checked(cu.cuCtxGetDevice())) if int(checked(cu.cuCtxGetCurrent())) else 0


class Context:
    """A GPU's primary context. Entering it is cheap, and leaves the caller's as it was."""

    def __init__(self, device: str) -> None:
        handle = checked(cu.cuDeviceGet(int(device.removeprefix("cuda:"))))
        self._handle = checked(cu.cuDevicePrimaryCtxRetain(handle))
        self.number = int(self._handle)

    def __enter__(self) -> None:
        checked(cu.cuCtxPushCurrent(self._handle))

    def __exit__(self, *exception: object) -> None:
        cu.cuCtxPopCurrent()


context_of = functools.cache(Context)


@contextlib.contextmanager
def beside_captures() -> Iterator[None]:
    """Lets this thread free memory or load code without spoiling a graph being captured."""
    relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    previous = checked(cu.cuThreadExchangeStreamCaptureMode(relaxed))
    try:
        yield
    finally:
        cu.cuThreadExchangeStreamCaptureMode(previous)


class _Memory:
    def __init__(self, nbytes: int, unset: int) -> None:
        self.address = int(checked(cu.cuMemAlloc(max(nbytes, 1))))
        context = context_of(f"cuda:{current_ordinal()}")
        weakref.finalize(self, _free, context, self.address, os.getpid()).atexit = False
        checked(cu.cuMemsetD8(self.address + unset, 0, nbytes - unset))


def _free(context: Context, address: Address, process: int) -> None:
    if process == os.getpid():  # a forked child has no use of the driver
        with contextlib.suppress(RuntimeError), context, beside_captures():
            cu.cuMemFree(address)  # it first waits for the kernels that may be reading


class Driver:
    def owner(self, address: Address) -> str | None:
        attribute = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        status, ordinal = cu.cuPointerGetAttribute(attribute, address)
        return None if status else f"cuda:{ordinal}"

    def using(self, device: str) -> Context:
        return context_of(device)

    def launcher(self, device: Device, make: Maker, *options: Any) -> Launch:
        from .launch import Launcher

        return Launcher.of(device, make, options)

    def allocate(self, nbytes: int, unset: int = 0) -> _Memory:
        return _Memory(nbytes, unset)

    @contextlib.contextmanager
    def borrow(self, nbytes: int, stream: int = 0) -> Iterator[Address]:
        address = checked(cu.cuMemAllocAsync(max(nbytes, 1), stream))
        try:
            yield int(address)
        finally:
            cu.cuMemFreeAsync(address, stream)

    def clear(self, address: Address, nbytes: int, stream: int = 0) -> None:
        checked(cu.cuMemsetD8Async(address, 0, nbytes, stream))

    def upload(self, array: np.ndarray, address: Address, stream: int = 0) -> None:
        # The driver takes its own copy of pageable memory before it returns.
        checked(cu.cuMemcpyHtoDAsync(address, array.ctypes.data, array.nbytes, stream))

    def download(self, address: Address, array: np.ndarray) -> None:
        checked(cu.cuMemcpyDtoH(array.ctypes.data, address, array.nbytes))

    def synchronize(self, stream: int = 0) -> None:
        checked(cu.cuStreamSynchronize(stream))

    def new_array(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype, stream: int = 0
    ) -> Any:
        from .compat import new_device_array

        return new_device_array(current_ordinal(), shape, strides, dtype, stream)
