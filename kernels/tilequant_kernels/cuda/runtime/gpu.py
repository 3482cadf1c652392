"""The runtime of a real GPU: memory, copies and launches, through the driver."""

import contextlib
import functools
import os
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from tilequant_kernels.jit.params import Address
from tilequant_kernels.layout.target import Device

from . import pinned
from .driver import Context, beside_captures, checked, context_of, current_ordinal, upload_at_once
from .kernel import Launch, Maker
from .launch import Launcher
from .numba_cuda_compat import new_device_array


class _Memory:
    def __init__(self, nbytes: int, unset: int) -> None:
        self.address = int(checked(cu.cuMemAlloc(max(nbytes, 1))))
        context = context_of(f"cuda:{current_ordinal()}")
        weakref.finalize(self, _free, context, self.address, os.getpid()).atexit = False
        if unset < nbytes:
            checked(cu.cuMemsetD8(self.address + unset, 0, nbytes - unset))


def _free(context: Context, address: Address, process: int) -> None:
    if process == os.getpid():  # a forked child has no use of the driver
        with contextlib.suppress(RuntimeError), context, beside_captures():
            cu.cuMemFree(address)  # it first waits for the kernels that may be reading


@functools.cache
def _side_stream(ordinal: int) -> Any:
    return checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))


class Driver:
    def owner(self, address: Address) -> str | None:
        attribute = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        status, ordinal = cu.cuPointerGetAttribute(attribute, address)
        return None if status else f"cuda:{ordinal}"

    def using(self, device: str) -> Context:
        return context_of(device)

    def launcher(self, device: Device, make: Maker, *options: Any) -> Launch:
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

    def constant(self, array: np.ndarray) -> _Memory:
        with beside_captures():
            memory = _Memory(array.nbytes, unset=array.nbytes)
            upload_at_once(array.tobytes(), memory.address)
        return memory

    def clear(self, address: Address, nbytes: int, stream: int = 0) -> None:
        checked(cu.cuMemsetD8Async(address, 0, nbytes, stream))

    def upload(self, array: np.ndarray, address: Address, stream: int = 0) -> None:
        # The driver takes its own copy of pageable memory before it returns.
        checked(cu.cuMemcpyHtoDAsync(address, array.ctypes.data, array.nbytes, stream))

    def upload_rows(self, matrix: np.ndarray, address: Address, threads: int) -> None:
        pinned.upload_rows(matrix, address, threads)

    def download(self, address: Address, array: np.ndarray) -> None:
        checked(cu.cuMemcpyDtoH(array.ctypes.data, address, array.nbytes))

    def peek(self, address: Address, array: np.ndarray) -> None:
        stream = _side_stream(current_ordinal())
        checked(cu.cuMemcpyDtoHAsync(array.ctypes.data, address, array.nbytes, stream))
        checked(cu.cuStreamSynchronize(stream))

    def synchronize(self, stream: int = 0) -> None:
        checked(cu.cuStreamSynchronize(stream))

    def synchronize_all(self) -> None:
        checked(cu.cuCtxSynchronize())

    def is_capturing(self, stream: int) -> bool:
        return bool(stream and checked(cu.cuStreamIsCapturing(stream)))

    def wait_for(self, earlier: int, later: int) -> None:
        # A graph cannot depend on work outside it. Its caller must have ordered that already.
        if len({checked(cu.cuStreamIsCapturing(stream)) for stream in (earlier, later)}) > 1:
            return
        event = checked(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        try:
            checked(cu.cuEventRecord(event, earlier))
            checked(cu.cuStreamWaitEvent(later, event, 0))
        finally:
            cu.cuEventDestroy(event)

    def new_array(
        self,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: np.dtype,
        stream: int = 0,
        memory: tuple[Any, Address] | None = None,
    ) -> Any:
        return new_device_array(
            current_ordinal(), shape, strides, dtype, stream, memory, self.is_capturing(stream)
        )
