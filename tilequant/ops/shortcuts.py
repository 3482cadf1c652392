"""A call of `x @ w.T` that is like an earlier one skips the checks, which would outlast it.

Everything that the checks read is in the call's signature.
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tilequant.core.tensor_base import TensorBase
from tilequant.interop import host_arrays
from tilequant_kernels.cpu.runtime import thread_count
from tilequant_kernels.cuda.runtime.views import View

from . import call
from .call import Operand
from .dispatch import Options
from .shapes import GemmDescription

Shortcut = Callable[[Any], Any]


def signature(x: Any, w: TensorBase, options: Options) -> tuple | None:
    if type(x) is np.ndarray:
        return x.shape, x.strides, x.dtype, w._axes, options, thread_count.count
    if host_arrays.is_plain_tensor(x):
        place = (
            (x.get_device(), x.data_ptr() & 15) if x.is_cuda else (x.is_cpu, -thread_count.count)
        )
        return x.shape, x.stride(), x.dtype, place, w._axes, options
    return None


def shortcut(x: Operand, w: TensorBase, gemm: GemmDescription, options: Options) -> Shortcut | None:
    """For a call that has just succeeded, if the kernel can use its arrays where they lie."""
    problem, shape, dtype = gemm.problem, gemm.result, x.array.dtype
    if problem.grouping or not (shape and all(shape)):
        return None
    if x.library is None:
        if w.device != "cpu" or dtype != host_arrays.FLOAT32 or not x.array.flags.c_contiguous:
            return None
        host = call.launcher("matmul", w, problem, dtype, options)

        def on_host(array: np.ndarray) -> np.ndarray:
            out = np.empty(shape, dtype)
            host.from_host(array, None, out)
            return out

        if host_arrays.is_torch(x.given):
            from_numpy = sys.modules["torch"].from_numpy
            return lambda tensor: from_numpy(on_host(tensor.numpy()))
        return on_host

    product = call.launcher("matmul", w, problem, host_arrays.result_dtype(dtype), options)
    if (launch := product.in_place(x.array, View.dense(0, shape, dtype))) is None:
        return None
    torch, ordinal = sys.modules["torch"], x.given.get_device()
    stream_of = torch._C._cuda_getCurrentRawStream

    def on_gpu(tensor: Any) -> Any:
        out = tensor.new_empty(*shape)
        launch(tensor.data_ptr(), out.data_ptr(), stream_of(ordinal))
        return out

    return on_gpu
