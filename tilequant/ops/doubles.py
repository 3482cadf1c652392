"""`matmul(..., dtype=np.float64)`. It is for solvers, so it has no plan and no fused steps."""

from typing import Any

import numpy as np

from tilequant.core.tensor_base import TensorBase
from tilequant.interop import host_arrays
from tilequant.interop.operand import Operand, after_streams_of
from tilequant_kernels.cuda.runtime.workspace import Scratch, Workspace, current_runtime
from tilequant_kernels.jit.compiler_thread import imported
from tilequant_kernels.jit.float_mode import in_default_mode
from tilequant_kernels.planning.doubles import Batches
from tilequant_kernels.storage.views import View

from . import call
from .prepared import CheckedArrays, OtherOperands
from .shapes import GemmDescription

FLOAT64 = np.dtype(np.float64)
_CPU_KERNELS, _GPU_KERNELS = "tilequant_kernels.cpu.doubles", "tilequant_kernels.cuda.doubles"


@in_default_mode
def run(op: str, gemm: GemmDescription, x: Operand, w: TensorBase, bias: Any, out: Any) -> Any:
    bias = None if bias is None else Operand(op, "bias", bias)
    out = None if out is None else Operand(op, "out", out)
    arrays = call.checked(op, gemm, w, x, OtherOperands(bias, out, None), FLOAT64)
    if x.library:
        result = _on_device(op, gemm, x, w, bias, out, arrays)
    else:
        result = _on_host(gemm, x, w, bias, out)
    if out and (notify_write := host_arrays.write_notifier(out.given)):
        notify_write(out.given)
    return result


def _on_host(
    gemm: GemmDescription, x: Operand, w: TensorBase, bias: Operand | None, out: Operand | None
) -> Any:
    result = out.data if out else np.empty(gemm.result, FLOAT64)
    if result.size:
        target, rows = gemm.out_rows(result), gemm.x_rows(x.data)
        with np.errstate(over="ignore", invalid="ignore"):
            if not gemm.problem.k:
                sums = np.zeros(target.shape)
            elif w.device == "cpu":
                sums = imported(_CPU_KERNELS).multiply(*_weights(gemm, w), rows)
            else:
                sums = _through_device(gemm, w, rows, target.shape)
            sums = gemm.out_rows(sums.reshape(target.shape))
            result[...] = sums + bias.data.astype(FLOAT64) if bias else sums
    return out.given if out else host_arrays.in_kind(x.given, result)


def _weights(gemm: GemmDescription, w: TensorBase) -> tuple:
    return w._handle.laid_out(), w._handle.order, Batches.of(gemm.problem)


def _through_device(
    gemm: GemmDescription, w: TensorBase, rows: np.ndarray, shape: tuple[int, ...]
) -> np.ndarray:
    runtime, weights, sums = current_runtime(), _weights(gemm, w), np.empty(shape)
    with runtime.using(w.device), Scratch(Workspace()) as scratch:
        x = View.dense(scratch.upload(np.ascontiguousarray(rows, FLOAT64)), rows.shape, FLOAT64)
        out = View.dense(scratch.take(sums.nbytes), shape, FLOAT64)
        imported(_GPU_KERNELS).multiply_into(*weights, x, out, None, scratch)
        runtime.download(out.address, sums)
    return sums


def _on_device(
    op: str,
    gemm: GemmDescription,
    x: Operand,
    w: TensorBase,
    bias: Operand | None,
    out: Operand | None,
    arrays: CheckedArrays,
) -> Any:
    runtime, library, device = current_runtime(), x.library, str(w.device)
    assert library is not None
    space = library.workspace(x.given)
    with runtime.using(device):
        if runtime.is_capturing(space.stream):
            raise ValueError(f"{op}: a float64 product cannot be captured in a graph.")
    if out:
        result, address = out.given, out.data
    else:
        result, address = library.allocator(x.given, device, gemm.result, FLOAT64)(x.given)
    target = arrays.out or View.dense(address, gemm.result, FLOAT64)
    if target.size:
        addend = arrays.bias and gemm.out_rows(_with_axes(arrays.bias, len(gemm.result)))
        views = gemm.x_rows(arrays.x), gemm.out_rows(target), addend
        with after_streams_of((bias, out), space.stream, device), Scratch(space) as scratch:
            imported(_GPU_KERNELS).multiply_into(*_weights(gemm, w), *views, scratch)
    library.release(x.given)
    return result if out else library.in_kind(x.given, result)


def _with_axes(vector: View, ndim: int) -> View:
    """With axes of length 1 before it, or as a scalar."""
    shape, strides = (*[1] * ndim, *vector.shape), (*[0] * ndim, *vector.strides)
    return vector._replace(shape=shape[1:], strides=strides[1:])
