"""Every private name and workaround for numba-cuda, which now gets critical fixes only."""

from collections.abc import Callable
from math import prod
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
from numba import cuda, typeof, types

from tilequant_kernels.jit.private_names import attribute, find

if not hasattr(np, "row_stack"):  # NumPy 2.5 removed it, and numba-cuda 0.30 still imports it
    vars(np)["row_stack"] = np.vstack

_LIBRARY = "numba-cuda"
_CURRENT_DEVICE = "numba.cuda.dispatcher.get_current_device"

find(_LIBRARY, _CURRENT_DEVICE)
_compile = find(_LIBRARY, "numba.cuda.compiler._compile_pyfunc_with_fixup")
_compiler_lock = find(_LIBRARY, "numba.cuda.core.compiler_lock.global_compiler_lock")
_DeviceArray = find(_LIBRARY, "numba.cuda.cudadrv.devicearray.DeviceNDArray")


def to_ptx(kernel: Callable, params: tuple, architecture: tuple, bounds: tuple[int, int]) -> str:
    """Compile `kernel(params)` for an architecture such as (9, 0, "a"), with or without a GPU."""
    # Compiling a device function asks the driver for a GPU, whatever the target.
    pretend = SimpleNamespace(compute_capability=architecture[:2])
    no_gpu = mock.patch(_CURRENT_DEVICE, lambda: pretend)
    with _compiler_lock, no_gpu:
        library, _ = _compile(
            kernel,
            (typeof(params),),
            device=False,
            cc=architecture,
            abi="numba",
            launch_bounds=bounds,
        )
        # No public option stops NVVM fusing a * b + c, which would round unlike the CPU.
        attribute(_LIBRARY, library, "_nvvm_options")["fma"] = False
        return attribute(_LIBRARY, library, "get_asm_str")(cc=architecture)


class _CapturedArray(_DeviceArray):  # type: ignore[valid-type, misc]
    """CuPy waits for the stream that an interface names, which would spoil that stream's graph."""

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        interface = super().__cuda_array_interface__
        return interface | {"stream": None, "captured_stream": interface["stream"]}


def new_device_array(
    ordinal: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: np.dtype,
    stream: int,
    memory: tuple[Any, int] | None,
    is_captured: bool,
) -> Any:
    """`cuda.device_array` refuses bfloat16, but the class behind it does not."""
    with cuda.gpus[ordinal]:
        order, data = cuda.external_stream(stream) if stream else 0, None
        if memory:
            (owner, address), nbytes = memory, prod(shape) * dtype.itemsize
            interface = {
                "shape": (nbytes,),
                "typestr": "|u1",
                "data": (address, False),
                "version": 2,
            }
            data = cuda.from_cuda_array_interface(interface, owner, sync=False).gpu_data
        kind = _CapturedArray if is_captured else _DeviceArray
        return kind(shape, strides, dtype, stream=order, gpu_data=data)


def accept_arguments(kind: type, unpack: Callable[[Any, Any], tuple[list, object]]) -> None:
    """Let every kernel take values whose Numba type is a `kind`, with no `extensions=` of its own.

    `unpack(type, value)` gives the int64 that stand for one, and what must outlive the launch.
    """
    kernel = find(_LIBRARY, "numba.cuda.dispatcher._Kernel")
    prepare = find(_LIBRARY, "numba.cuda.dispatcher._Kernel._prepare_args")

    def prepare_any(
        self: Any, given: Any, value: Any, stream: Any, afterwards: list, arguments: list
    ) -> None:
        if not isinstance(given, kind):
            return prepare(self, given, value, stream, afterwards, arguments)
        numbers, owner = unpack(given, value)
        afterwards.append(lambda: owner)
        for number in numbers:
            prepare(self, types.int64, number, stream, afterwards, arguments)

    kernel._prepare_args = prepare_any


def launching_device() -> str:
    """The name of the GPU on which Numba would launch a kernel now."""
    return f"cuda:{cuda.get_current_device().id}"
