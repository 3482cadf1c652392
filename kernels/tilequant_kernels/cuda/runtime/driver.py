"""The CUDA driver: devices and contexts. It shares primary contexts with torch and CuPy."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from cuda.bindings import driver as cu

from tilequant_kernels.layout.target import Device, cuda_device


def checked(result: tuple) -> Any:
    """The last value that a driver call returned, or the exception for its status."""
    if not result[0]:
        return result[-1]
    if result[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError("The GPU is out of memory. Free some, or keep this tensor on the CPU.")
    if result[0] == cu.CUresult.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED:
        raise RuntimeError(
            "This call must wait for the GPU, which it cannot while a graph is being captured. "
            "Make it before the capture, or after."
        )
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
        self._number = int(self._handle)

    def is_current(self) -> bool:
        return int(cu.cuCtxGetCurrent()[1]) == self._number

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


def upload_at_once(contents: bytes, address: Any) -> None:
    """On a stream of its own, since the caller's may be capturing a graph."""
    stream = checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
    try:
        checked(cu.cuMemcpyHtoDAsync(address, contents, len(contents), stream))
        checked(cu.cuStreamSynchronize(stream))
    finally:
        cu.cuStreamDestroy(stream)
