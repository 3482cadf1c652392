"""Every workaround for numba-cuda, which now gets critical fixes only."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
from numba import cuda, typeof
from numba.cuda import compiler
from numba.cuda.core.compiler_lock import global_compiler_lock

if not hasattr(np, "row_stack"):  # NumPy 2.5 removed it, and numba-cuda 0.30 still imports it
    vars(np)["row_stack"] = np.vstack


def to_ptx(kernel: Callable, params: tuple, architecture: tuple, bounds: tuple[int, int]) -> str:
    """Compile `kernel(params)` for an architecture such as (9, 0, "a"), with or without a GPU."""
    # Compiling a device function asks the driver for a GPU, whatever the target.
    pretend = SimpleNamespace(compute_capability=architecture[:2])
    no_gpu = mock.patch("numba.cuda.dispatcher.get_current_device", lambda: pretend)
    with global_compiler_lock, no_gpu:
        library, _ = compiler._compile_pyfunc_with_fixup(
            kernel,
            (typeof(params),),
            device=False,
            cc=architecture,
            abi="numba",
            launch_bounds=bounds,
        )
        # No public option stops NVVM fusing a * b + c, which would round unlike the CPU.
        library._nvvm_options["fma"] = False
        return library.get_asm_str(cc=architecture)


def new_device_array(
    ordinal: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype, stream: int
) -> Any:
    """`cuda.device_array` refuses bfloat16, but the class behind it does not."""
    with cuda.gpus[ordinal]:
        owner = cuda.external_stream(stream) if stream else 0
        return cuda.devicearray.DeviceNDArray(shape, strides, dtype, stream=owner)
