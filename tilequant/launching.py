"""Runs an arranged product: checks the remaining arrays, finds or makes the plan, and launches."""

from typing import Any, NamedTuple

import numpy as np

from tilequant_kernels import threads
from tilequant_kernels.problem import Problem

from . import arrays, dispatch, gpu_arrays, hardware, operands
from .dispatch import Options
from .gpu_arrays import Library
from .operands import Arrangement, Shape
from .tensor import QuantizedTensor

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
    def of(op: str, given: Any, w: QuantizedTensor | None) -> "Operand":
        """Refuses an array that cannot meet `w`."""
        if type(given) is np.ndarray:
            return Operand(given, arrays.as_floats(op, _FLOATS, given))
        if isinstance(given, QuantizedTensor):
            _require_together(op, given, w)
            given = given.dequantize()
        arrays.require_no_gradient(op, _FLOATS, given)
        if not arrays.is_on_gpu(given):
            return Operand(given, arrays.as_floats(op, _FLOATS, given))
        library = gpu_arrays.library_of(given)
        view = library.view(op, _FLOATS, given)
        if w is not None:
            gpu_arrays.require_beside(op, _FLOATS, view, w.device)
        return Operand(given, view, library)


def _require_together(op: str, one: QuantizedTensor, other: QuantizedTensor | None) -> None:
    if other is not None and one.device != other.device:
        raise ValueError(
            f"{op}: the operands are on {one.device} and {other.device}. Move one with .to()."
        )


def describe(op: str, given: Any, w: QuantizedTensor | None) -> tuple[Shape, np.dtype]:
    """The float operand's shape and the result's dtype. It runs no kernel."""
    if isinstance(given, QuantizedTensor):
        _require_together(op, given, w)
        return given.shape, arrays.FLOAT32
    array = Operand.of(op, given.detach() if arrays.is_torch(given) else given, w).array
    return array.shape, arrays.result_dtype(array.dtype)


def run(
    op: str,
    x: Operand,
    w: QuantizedTensor,
    arrangement: Arrangement,
    bias: Any,
    options: Options,
    out: Any,
    table: Any = None,
) -> Any:
    """`table` is the listing's routes or ends: checked int64 on the host, or a view on the GPU."""
    if bias is not None or out is not None:
        arrays.require_no_gradient(op, "bias", bias)
        arrays.require_no_gradient(op, "out", out)
    dtype = arrays.result_dtype(x.array.dtype)
    source = x.array.swapaxes(-1, -2) if arrangement.swaps_x else x.array
    tables = () if table is None else (table,)

    if x.library is not None:
        bias = None if bias is None else gpu_arrays.view_beside(op, "bias", bias, w.device)
        _require_bias(op, bias, arrangement)
        out, result = _gpu_out(op, x.given, x.library, w.device, out, arrangement.result, dtype)
        launch = _launcher(op, w, arrangement.problem, dtype, options)
        space = x.library.workspace(x.given)
        if arrangement.fuses_bias:
            launch(source, bias, _as_rows(result, arrangement), space, *tables)
        else:
            addend = (
                None if bias is None else _as_rows(bias.broadcast_to(result.shape), arrangement)
            )
            launch(source, None, _as_rows(result, arrangement), space, *tables, addend=addend)
        return out

    bias = None if bias is None else arrays.as_float32(arrays.as_floats(op, "bias", bias))
    _require_bias(op, bias, arrangement)
    result = (
        np.empty(arrangement.result, dtype)
        if out is None
        else _host_out(op, out, arrangement, dtype)
    )
    working = arrays.FLOAT32 if w.device == "cpu" else dtype
    launch = _launcher(op, w, arrangement.problem, working, options)
    rows = _as_rows(result, arrangement)
    source = (
        arrays.as_float32(source)
        if working is arrays.FLOAT32
        else np.ascontiguousarray(source, dtype)
    )
    fused, addend = (bias, None) if arrangement.fuses_bias else (None, bias)
    if rows.flags.c_contiguous and dtype == working and addend is None:
        launch.from_host(source, fused, rows, *tables)
    else:
        sums = np.empty(rows.shape, working)
        launch.from_host(source, fused, sums, *tables)
        with np.errstate(over="ignore", invalid="ignore"):
            sums = _as_rows(sums, arrangement)
            result[...] = sums if addend is None else sums + addend
    return arrays.in_kind(x.given, result) if out is None else out


def _launcher(
    op: str, w: QuantizedTensor, problem: Problem, dtype: np.dtype, options: Options
) -> Any:
    """The compiled product, planned once and kept with the weights."""
    matrix = w._holder.matrix(problem.convolution.taps if problem.convolution else 1)
    key = problem, dtype, options, threads.count
    if (ready := matrix.products.get(key)) is None:
        device, typed = hardware.present(op, matrix.device), problem._replace(dtype=dtype.name)
        plan = dispatch.plan(op, device, w.format, matrix, typed, options)
        if len(matrix.products) >= _KEPT_LAUNCHES:
            matrix.products.clear()
        ready = matrix.products[key] = matrix.bind(plan)
    return ready


def _as_rows(array: Any, arrangement: Arrangement) -> Any:
    return array.swapaxes(-1, -2) if arrangement.swaps_out else array


def _require_bias(op: str, bias: Any, arrangement: Arrangement) -> None:
    if bias is not None:
        operands.require_bias(op, bias.shape, arrangement)


def _host_out(op: str, out: Any, arrangement: Arrangement, dtype: np.dtype) -> np.ndarray:
    if not (isinstance(out, np.ndarray) or arrays.is_torch(out) or arrays.is_on_gpu(out)):
        raise TypeError(f"{op}: out must be an array, but got {type(out).__name__}.")
    array = arrays.as_numpy(op, "out", out)
    operands.require_out(op, array.shape, array.dtype, arrangement.result, dtype)
    operands.require_writable(op, array.shape, array.strides, array.flags.writeable)
    return array


def _gpu_out(
    op: str, like: Any, library: Library, device: str, out: Any, shape: Shape, dtype: np.dtype
) -> tuple[Any, Any]:
    if out is None:
        return library.empty(like, device, shape, dtype)
    view = gpu_arrays.view_beside(op, "out", out, device)
    operands.require_out(op, view.shape, view.dtype, shape, dtype)
    operands.require_writable(op, view.shape, view.strides, view.writable)
    return out, view
