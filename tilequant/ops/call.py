"""Runs an arranged product: checks the remaining arrays, finds or makes the plan, and launches."""

from typing import Any, NamedTuple

import numpy as np

from tilequant.core import hardware
from tilequant.core.tensor_base import TensorBase
from tilequant.interop import gpu_arrays, host_arrays
from tilequant.interop.gpu_arrays import Library
from tilequant_kernels.cpu.runtime import thread_count
from tilequant_kernels.cuda.runtime.views import View
from tilequant_kernels.planning.problem import Problem
from tilequant_kernels.storage.base import Storage

from . import dispatch, shapes
from .dispatch import Options
from .shapes import GemmDescription, Shape

_KEPT_LAUNCHES = 256  # for each tensor; a launch is rebuilt from compiled code in under 1 ms
_FLOATS = "the float operand"


class Operand(NamedTuple):
    """The float operand: as it was `given`, and as a NumPy array or a view of a GPU's memory."""

    given: Any
    array: Any
    library: Library | None = None

    @property
    def shape(self) -> Shape:
        return self.array.shape

    @staticmethod
    def of(op: str, given: Any, w: TensorBase | None) -> "Operand":
        """Refuses an array that cannot meet `w`."""
        if type(given) is np.ndarray:
            return Operand(given, host_arrays.as_floats(op, _FLOATS, given))
        if isinstance(given, TensorBase):
            _require_together(op, given, w)
            given = given.dequantize()
        host_arrays.require_no_gradient(op, _FLOATS, given)
        if not host_arrays.is_on_gpu(given):
            return Operand(given, host_arrays.as_floats(op, _FLOATS, given))
        library = gpu_arrays.library_of(given)
        view = library.view(op, _FLOATS, given)
        if w is not None:
            gpu_arrays.require_beside(op, _FLOATS, view, w.device)
        return Operand(given, view, library)


def _require_together(op: str, one: TensorBase, other: TensorBase | None) -> None:
    if other is not None and one.device != other.device:
        raise ValueError(
            f"{op}: the operands are on {one.device} and {other.device}. Move one with .to()."
        )


def describe(op: str, given: Any, w: TensorBase | None) -> tuple[Shape, np.dtype]:
    """The float operand's shape and the result's dtype. It runs no kernel."""
    if isinstance(given, TensorBase):
        _require_together(op, given, w)
        return given.shape, host_arrays.FLOAT32
    array = Operand.of(op, given.detach() if host_arrays.is_torch(given) else given, w).array
    return array.shape, host_arrays.result_dtype(array.dtype)


def run(
    op: str,
    x: Operand,
    w: TensorBase,
    gemm: GemmDescription,
    bias: Any,
    options: Options,
    out: Any,
    table: Any = None,
) -> Any:
    """`table` is the listing's routes or ends: checked int64 on the host, or a view on the GPU."""
    if bias is not None or out is not None:
        host_arrays.require_no_gradient(op, "bias", bias)
        host_arrays.require_no_gradient(op, "out", out)
    source = x.array.swapaxes(-1, -2) if gemm.swaps_x else x.array
    dtype = host_arrays.result_dtype(source.dtype)
    call = _Call(op, w, gemm, dtype, options, () if table is None else (table,))
    if x.library is not None:
        return _on_gpu(call, x.library, x.given, source, bias, out)
    result = _from_host(call, source, bias, out)
    return host_arrays.in_kind(x.given, result) if out is None else out


class _Call(NamedTuple):
    op: str
    w: TensorBase
    gemm: GemmDescription
    dtype: np.dtype
    options: Options
    tables: tuple


def _on_gpu(call: _Call, library: Library, like: Any, x: View, bias: Any, out: Any) -> Any:
    op, w, gemm, dtype, options, tables = call
    if bias is not None:
        bias = gpu_arrays.view_beside(op, "bias", bias, w.device)
        shapes.require_bias(op, bias.shape, gemm)
    if out is None:
        out, result = library.empty(like, w.device, gemm.result, dtype)
    else:
        result = gpu_arrays.view_beside(op, "out", out, w.device)
        shapes.require_out(op, result.shape, result.dtype, gemm.result, dtype)
        shapes.require_writable(op, result.shape, result.strides, result.writable)
    addend = None
    if bias is not None and not gemm.fuses_bias:
        bias, addend = None, _as_rows(bias.over_rows(result.shape), gemm)
    launch = launcher(op, w, gemm.problem, dtype, options)
    launch(x, bias, _as_rows(result, gemm), library.workspace(like), *tables, addend=addend)
    return out


def _from_host(call: _Call, x: np.ndarray, bias: Any, out: Any) -> np.ndarray:
    op, w, gemm, dtype, options, tables = call
    if bias is not None:
        bias = host_arrays.as_float32(host_arrays.as_floats(op, "bias", bias))
        shapes.require_bias(op, bias.shape, gemm)
    result = np.empty(gemm.result, dtype) if out is None else _host_out(call, out)
    working = host_arrays.FLOAT32 if w.device == "cpu" else dtype
    launch = launcher(op, w, gemm.problem, working, options)
    x = (
        host_arrays.as_float32(x)
        if working == host_arrays.FLOAT32
        else np.ascontiguousarray(x, dtype)
    )

    rows = _as_rows(result, gemm)
    fused, addend = (bias, None) if gemm.fuses_bias else (None, bias)
    if rows.flags.c_contiguous and dtype == working and addend is None:
        launch.from_host(x, fused, rows, *tables)
        return result
    sums = np.empty(rows.shape, working)
    launch.from_host(x, fused, sums, *tables)
    with np.errstate(over="ignore", invalid="ignore"):
        sums = _as_rows(sums, gemm)
        result[...] = sums if addend is None else sums + _with_row_axis(addend)
    return result


def launcher(op: str, w: TensorBase, problem: Problem, dtype: np.dtype, options: Options) -> Any:
    """The compiled product, planned once and kept with the weights."""
    matrix = w._handle.matrix(problem.convolution.taps if problem.convolution else 1)
    key = problem, dtype, options, thread_count.count
    if (ready := matrix.products.get(key)) is None:
        device, typed = hardware.present(op, matrix.device), problem._replace(dtype=dtype.name)
        if problem.is_k_grouped and not problem.transposed:
            w._require_runs(op)
        ready = hardware.bind(matrix, dispatch.plan(op, device, w.format, matrix, typed, options))
        if order := w._handle.order:
            ready = order.around(ready, problem.transposed)
        keep(matrix, key, ready)
    return ready


def keep(matrix: Storage, key: tuple, launch: Any) -> None:
    if len(matrix.products) >= _KEPT_LAUNCHES:
        matrix.products.clear()
    matrix.products[key] = launch


def _as_rows(array: Any, gemm: GemmDescription) -> Any:
    return array.swapaxes(-1, -2) if gemm.swaps_out else array


def _with_row_axis(bias: np.ndarray) -> np.ndarray:
    return bias[:, None] if bias.ndim == 2 else bias


def _host_out(call: _Call, out: Any) -> np.ndarray:
    if not (isinstance(out, np.ndarray) or host_arrays.is_torch(out) or host_arrays.is_on_gpu(out)):
        raise TypeError(f"{call.op}: out must be an array, but got {type(out).__name__}.")
    array = host_arrays.as_numpy(call.op, "out", out)
    shapes.require_out(call.op, array.shape, array.dtype, call.gemm.result, call.dtype)
    shapes.require_writable(call.op, array.shape, array.strides, array.flags.writeable)
    return array
