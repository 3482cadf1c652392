"""The one route of every product: find its prepared call, or check and prepare it; then run it.

Checking, planning and packing a launch take far longer than a small product. They depend only on
the arrays' layouts, so they are done once for each, and the result is kept with the weights.
"""

from typing import Any

import numpy as np

from tilequant.core import hardware
from tilequant.core.tensor_base import TensorBase
from tilequant.interop import gpu_arrays, host_arrays
from tilequant.interop.operand import Operand
from tilequant_kernels.cpu.runtime import thread_count
from tilequant_kernels.planning.plan import Plan
from tilequant_kernels.planning.problem import Fusion
from tilequant_kernels.storage.base import Storage
from tilequant_kernels.storage.conv_weights import matrix_in
from tilequant_kernels.storage.views import View

from . import dispatch, shapes
from .dispatch import Options
from .fusion import FusedSteps
from .prepared import CheckedArrays, DeviceCall, HostCall, OtherOperands, PreparedCall
from .shapes import GemmDescription

_KEPT_CALLS = 256  # for each tensor; a call is prepared again from compiled code in about 1 ms
FLOATS = "the float operand"


def float_operand(op: str, given: Any, w: TensorBase | None) -> Operand:
    """The operand that is read as floats. If it is quantized too, it is decoded."""
    if isinstance(given, TensorBase):
        require_together(op, given, w)
        given = given.dequantize()
    x = Operand(op, FLOATS, given)
    if not x.layout[0]:  # NumPy takes any object for a scalar, so say what it is before its shape
        x.float_view(op)
    return x


def require_together(op: str, one: TensorBase, other: TensorBase | None) -> None:
    if other is not None and one.device != other.device:
        raise ValueError(
            f"{op}: the operands are on {one.device} and {other.device}. Move one with .to()."
        )


def run(
    op: str,
    gemm: GemmDescription,
    x: Operand,
    w: TensorBase,
    options: Options,
    bias: Any = None,
    out: Any = None,
    table: Operand | None = None,
    steps: FusedSteps | None = None,
    dtype: np.dtype | None = None,
) -> Any:
    """`table` has a grouped product's routes or ends. In host memory they are checked int64."""
    bias = None if bias is None else Operand(op, "bias", bias)
    out = None if out is None else Operand(op, "out", out)
    key = (
        gemm,
        options,
        thread_count.count,
        x.layout,
        bias and bias.layout,
        out and out.layout,
        table and table.layout,
        steps and steps.key,
        dtype,
    )
    # Held here, the weights' memory outlasts the call even if another thread repacks them.
    storage = w._handle.storage
    if (call := storage.prepared_calls.get(key)) is None:
        others = OtherOperands(bias, out, table)
        arrays = checked(op, gemm, w, x, others, dtype)
        if steps:
            _check_steps(op, gemm, w, x, steps, has_bias=bool(bias))
        storage, call = _prepare(op, gemm, w, options, x, arrays, others, steps)
        keep(storage, key, call)
    return call.run(x, bias, out, table, steps)


def keep(storage: Storage, key: tuple, call: Any) -> None:
    if len(storage.prepared_calls) >= _KEPT_CALLS:
        storage.prepared_calls.clear()
    storage.prepared_calls[key] = call


def checked_view(op: str, x: Operand, w: TensorBase | None) -> View:
    """Of the float operand. It refuses an array that cannot meet `w`."""
    view = x.float_view(op)
    if x.library and w is not None:
        gpu_arrays.require_beside(op, FLOATS, view, w.device)
    return view


def result_dtype(op: str, given: np.dtype, wanted: np.dtype | None) -> np.dtype:
    """For a float operand that holds `given`."""
    natural = host_arrays.result_dtype(given)
    if wanted is not None and wanted.itemsize == 2 and wanted != natural:
        raise TypeError(
            f"{op}: dtype={wanted} needs a float operand of {wanted}, but that holds {given}. "
            "Convert the operand, or the result."
        )
    return natural if wanted is None else wanted


def checked(
    op: str,
    gemm: GemmDescription,
    w: TensorBase,
    x: Operand,
    others: OtherOperands,
    dtype: np.dtype | None,
) -> CheckedArrays:
    bias, out, table = others
    x_view = checked_view(op, x, w)
    dtype, bias_view, out_view = result_dtype(op, x_view.dtype, dtype), None, None
    if bias:
        _require_with(op, bias, x, w)
        bias_view = bias.float_view(op)
        shapes.require_bias(op, bias_view.shape, gemm)
        if not bias_view.shape:
            bias_view = bias_view._replace(shape=(1,), strides=(bias_view.dtype.itemsize,))
    if out:
        if not (x.library or out.library or host_arrays.is_array(out.given)):
            kind = type(out.given).__name__
            raise TypeError(f"{op}: out must be an array that can be written to, but got {kind}.")
        _require_with(op, out, x, w)
        shapes.require_out(op, out_view := out.view(op), gemm.result, dtype)
    if gemm.problem.is_k_grouped and not gemm.problem.transposed:
        w._require_runs(op)
    table_view = table.view(op, integers=True) if table else None
    if table and table.library and table_view:
        gpu_arrays.require_beside(op, table.what, table_view, w.device)
    return CheckedArrays(dtype, x_view, bias_view, out_view, table_view)


def _check_steps(
    op: str, gemm: GemmDescription, w: TensorBase, x: Operand, steps: FusedSteps, has_bias: bool
) -> None:
    if steps.gate:
        require_together(op, w, steps.gate[0])
    for array in filter(None, (steps.norm, steps.residual)):
        _require_with(op, array, x, w)
    steps.require_fit(op, gemm, has_bias)


def _require_with(op: str, other: Operand, x: Operand, w: TensorBase) -> None:
    """Refuse an array that is not in the same memory as `x`."""
    if other.library and x.library:
        gpu_arrays.require_beside(op, other.what, other.view(op), w.device)
    elif other.library:
        raise host_arrays.not_in_host_memory(op, other.what)
    elif x.library:
        raise ValueError(
            f"{op}: the float operand is on {w.device}, but {other.what} is a "
            f"{type(other.given).__name__} in host memory. Copy it to the GPU."
        )


def _prepare(
    op: str,
    gemm: GemmDescription,
    w: TensorBase,
    options: Options,
    x: Operand,
    arrays: CheckedArrays,
    others: OtherOperands,
    steps: FusedSteps | None,
) -> tuple[Storage, PreparedCall]:
    """Read the device, choose a plan, and have its back end prepare the launch."""
    conv = gemm.problem.convolution
    storage = w._handle.laid_out(conv.taps if conv else 1)
    matrix, device = matrix_in(storage), hardware.present(op, storage.device)

    def planned(w: TensorBase, matrix: Any, gemm: GemmDescription) -> Plan:
        problem = gemm.problem._replace(dtype=arrays.dtype.name)
        return dispatch.plan(op, device, w.format, matrix, problem, options)

    plan, weights = planned(w, matrix, gemm), (matrix, w._handle.order)
    fused: dict[str, Any] = {"fusion": Fusion(steps.function, steps.eps)} if steps else {}
    if steps and steps.gate:
        (gate, gate_gemm), held = steps.gate, steps.gate_storage
        fused["gate"] = held, gate._handle.order, planned(gate, held, gate_gemm)
    if steps:
        norm, residual = (one.view(op) if one else None for one in (steps.norm, steps.residual))
        arrays = arrays._replace(norm=norm, residual=residual)
    if x.library:
        return storage, DeviceCall.prepare(plan, gemm, weights, arrays, x, others, steps, **fused)
    copies_steps = steps is not None and (gemm.swaps_out or not steps.are_dense(op))
    return storage, HostCall.prepare(plan, gemm, weights, arrays, x, others, copies_steps, **fused)
