"""Prepared calls: a plan and its launch, and how the caller's arrays reach that and come back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilequant.core import hardware
from tilequant.interop import host_arrays
from tilequant.interop.gpu_arrays import Allocator, Library
from tilequant.interop.operand import Operand, after_streams_of
from tilequant_kernels.jit.float_mode import in_default_mode
from tilequant_kernels.planning.plan import Plan
from tilequant_kernels.storage.base import Storage
from tilequant_kernels.storage.column_permutation import ColumnOrder
from tilequant_kernels.storage.views import Operands, View

from .fusion import FusedSteps
from .shapes import GemmDescription

Weights = tuple[Storage, ColumnOrder | None]
_add = in_default_mode(np.add)


class OtherOperands(NamedTuple):
    """A call's arrays besides `x`."""

    bias: Operand | None
    out: Operand | None
    table: Operand | None


class CheckedArrays(NamedTuple):
    """The layouts of a call's arrays, as the caller has them, and the result's dtype."""

    dtype: np.dtype
    x: View
    bias: View | None
    out: View | None
    table: View | None
    norm: View | None = None
    residual: View | None = None

    def as_operands(self, gemm: GemmDescription) -> Operands:
        """As rows of the GEMM."""
        out = self.out or View.dense(0, gemm.result, self.dtype)
        bias, addend = self.bias, None
        if bias and not gemm.fuses_bias:
            addend = gemm.out_rows(bias.over_rows(out.shape))
            bias = None
        may_alias, residual = self.out is not None, self.residual and gemm.out_rows(self.residual)
        return Operands(
            gemm.x_rows(self.x), gemm.out_rows(out), bias, addend, self.table, may_alias,
            self.norm, residual=residual,
        )  # fmt: skip


def _as_float32(view: View | None) -> View | None:
    return view and View.dense(0, view.shape, host_arrays.FLOAT32)


@dataclass(frozen=True, slots=True)
class PreparedCall:
    """`launch` comes from the plan's back end, and takes only what changes from call to call."""

    plan: Plan
    gemm: GemmDescription
    launch: Callable[..., None]
    notify_write: Callable[[Any], None] | None  # for an `out` that autograd may have saved

    def run(
        self,
        x: Operand,
        bias: Operand | None,
        out: Operand | None,
        table: Operand | None,
        steps: FusedSteps | None,
    ) -> Any:
        raise NotImplementedError


@dataclass(frozen=True, slots=True)
class HostCall(PreparedCall):
    """For arrays in host memory, wherever the weights are.

    The launch takes contiguous arrays of `kernel_dtype`, and a float32 bias. The flags say which
    of the caller's arrays are not such, and so go through a copy.
    """

    dtype: np.dtype
    kernel_dtype: np.dtype
    copies_x: bool
    copies_bias: bool
    copies_out: bool
    copies_steps: bool  # the norm's weight and the residual
    in_kind: Callable[[np.ndarray], Any] | None  # makes the result the kind of array that `x` is

    @staticmethod
    def prepare(
        plan: Plan,
        gemm: GemmDescription,
        weights: Weights,
        arrays: CheckedArrays,
        x: Operand,
        others: OtherOperands,
        copies_steps: bool,
        **fused: Any,
    ) -> "HostCall":
        given, kernel_dtype = arrays.as_operands(gemm), np.dtype(plan.problem.dtype)
        dense = given._replace(
            x=View.dense(0, given.x.shape, kernel_dtype),
            out=View.dense(0, given.out.shape, kernel_dtype),
            bias=_as_float32(given.bias),
            addend=None,
            norm=_as_float32(given.norm),
            residual=_as_float32(given.residual),
        )
        return HostCall(
            plan,
            gemm,
            hardware.backend(plan).host_launch(*weights, plan, dense, **fused),
            host_arrays.write_notifier(others.out and others.out.given),
            arrays.dtype,
            kernel_dtype,
            copies_x=gemm.swaps_x or not given.x.is_dense(kernel_dtype),
            copies_bias=bool(arrays.bias and not arrays.bias.is_dense(host_arrays.FLOAT32)),
            copies_out=bool(given.addend) or not given.out.is_dense(kernel_dtype),
            copies_steps=copies_steps,
            in_kind=host_arrays.converter_to_kind(x.given, gemm.result, arrays.dtype),
        )

    def run(
        self,
        x: Operand,
        bias: Operand | None,
        out: Operand | None,
        table: Operand | None,
        steps: FusedSteps | None,
    ) -> Any:
        rows: np.ndarray = x.data
        addend: Any = bias and bias.data
        if self.copies_x:
            rows = host_arrays.as_contiguous(self.gemm.x_rows(rows), self.kernel_dtype)
        if self.copies_bias:
            addend = host_arrays.as_float32(addend)
        result = out.data if out else np.empty(self.gemm.result, self.dtype)
        rest: tuple = (table and table.data,)
        if steps:
            rest += steps.norm and steps.norm.data, steps.residual and steps.residual.data
            if self.copies_steps:
                rest = self._with_dense_steps(*rest)
        if self.copies_out:
            self._through_copy(rows, addend, result, rest)
        else:
            self.launch(rows, addend, self.gemm.out_rows(result), *rest)
        if out:
            if self.notify_write:
                self.notify_write(out.given)
            return out.given
        return self.in_kind(result) if self.in_kind else result

    def _with_dense_steps(self, table: Any, norm: Any, residual: Any) -> tuple:
        return (
            table,
            None if norm is None else host_arrays.as_float32(norm),
            None if residual is None else host_arrays.as_float32(self.gemm.out_rows(residual)),
        )

    def _through_copy(self, x: np.ndarray, bias: Any, result: np.ndarray, rest: tuple) -> None:
        gemm = self.gemm
        sums = np.empty(gemm.out_rows(result).shape, self.kernel_dtype)
        self.launch(x, bias if gemm.fuses_bias else None, sums, *rest)
        with np.errstate(over="ignore", invalid="ignore"):
            if bias is None or gemm.fuses_bias:
                result[...] = gemm.out_rows(sums)
            else:
                result[...] = _add(gemm.out_rows(sums), bias[:, None] if bias.ndim == 2 else bias)


@dataclass(frozen=True, slots=True)
class DeviceCall(PreparedCall):
    """For arrays on the weights' GPU. It runs on the stream of `x`, and waits only for DLPack's."""

    library: Library
    allocate: Allocator
    has_other_streams: bool  # whether the arrays besides `x` may be ordered on another stream

    @staticmethod
    def prepare(
        plan: Plan,
        gemm: GemmDescription,
        weights: Weights,
        arrays: CheckedArrays,
        x: Operand,
        others: OtherOperands,
        steps: FusedSteps | None,
        **fused: Any,
    ) -> "DeviceCall":
        library = x.library
        assert library is not None
        inputs = (*others, steps.norm, steps.residual) if steps else others
        libraries = {other.library for other in inputs if other and other.library}
        return DeviceCall(
            plan,
            gemm,
            hardware.backend(plan).device_launch(*weights, plan, arrays.as_operands(gemm), **fused),
            host_arrays.write_notifier(others.out and others.out.given),
            library,
            library.allocator(x.given, plan.device.name, gemm.result, arrays.dtype),
            has_other_streams=any(
                one is not library or not one.has_current_stream for one in libraries
            ),
        )

    def run(
        self,
        x: Operand,
        bias: Operand | None,
        out: Operand | None,
        table: Operand | None,
        steps: FusedSteps | None,
    ) -> Any:
        result, address = (out.given, out.data) if out else self.allocate(x.given)
        space = self.library.workspace(x.given)
        arguments: tuple = x.data, bias.data if bias else 0, address, table and table.data, space
        norm, residual = (steps.norm, steps.residual) if steps else (None, None)
        if steps:
            arguments += norm.data if norm else 0, residual.data if residual else 0
        if self.has_other_streams:
            with after_streams_of(
                (bias, out, table, norm, residual), space.stream, self.plan.device.name
            ):
                self.launch(*arguments)
        else:
            self.launch(*arguments)
        if self.notify_write:
            self.notify_write(result)
        if self.library.is_lent:
            self.library.release(x.given)
            return result if out else self.library.in_kind(x.given, result)
        return result
