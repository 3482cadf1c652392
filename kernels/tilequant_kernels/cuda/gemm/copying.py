"""Copies a product's arrays through scratch memory, where the kernels cannot use them in place.

That is so if an array's rows are not dense, evenly spaced and aligned; if it has another dtype; if
`out` overlaps an input; or if the weights' columns are permuted. All but the overlap depend only
on the layouts, and are decided once.
"""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tilequant_kernels.cuda.runtime.current import runtime
from tilequant_kernels.cuda.runtime.strided_copy import copy
from tilequant_kernels.cuda.runtime.workspace import Scratch, Workspace
from tilequant_kernels.cuda.storage.column_permutation import DeviceOrder
from tilequant_kernels.jit.params import Address
from tilequant_kernels.layout.counting import round_up
from tilequant_kernels.layout.target import Device
from tilequant_kernels.storage.views import Operands, View, dense_strides

from .launch import DeviceLaunch, KernelOperands
from .params import FusedParams
from .plan import CudaPlan


class Rows(NamedTuple):
    """An array of rows, as the caller has it and as its copy in scratch would be.

    `pitch` is the elements from one of the caller's rows to the next, or None if it needs the copy.
    A kernel that reads whole pieces of `alignment` bytes may read a copy's padding.
    """

    given: View
    pitch: int | None
    copy: View
    copy_pitch: int
    copy_bytes: int
    is_padding_read: bool

    @staticmethod
    def of(view: View, width: int, dtype: np.dtype, alignment: int, must_copy: bool) -> "Rows":
        size, copy_pitch = dtype.itemsize, round_up(width, 8)
        leading = view.shape[:-1] if view.shape[-1:] == (width,) else view.shape
        strides = dense_strides((*leading, copy_pitch), size)[: len(view.shape)]
        row_bytes = view.row_pitch(width) if view.dtype == dtype and not must_copy else None
        if row_bytes is None or (view.address | row_bytes | width * size) % alignment:
            pitch = None if width else 0
        else:
            pitch = row_bytes // size
        copy = View(0, view.shape, strides, dtype)
        return Rows(
            view,
            pitch,
            copy,
            copy_pitch,
            prod(leading) * copy_pitch * size,
            bool(width * size % alignment),
        )

    @property
    def used_pitch(self) -> int:
        return self.copy_pitch if self.pitch is None else self.pitch

    def usable(self, gpu: Device, address: Address, scratch: Scratch, picks: Address) -> Address:
        """The address of an input, or of its copy if it needs one."""
        if self.pitch is not None:
            return address
        target = self.copy.at(scratch.take(self.copy_bytes))
        if self.is_padding_read:
            runtime.clear(target.address, self.copy_bytes, scratch.stream)
        copy(gpu, self.given.at(address), target, scratch.stream, picks=picks)
        return target.address


class CopyingLaunch:
    """Its `run` is a `DeviceLaunch` for any arrays that are laid out as `operands` are."""

    def __init__(
        self,
        plan: CudaPlan,
        operands: Operands,
        order: DeviceOrder | None,
        fused: FusedParams,
        prepare: Callable[[KernelOperands], DeviceLaunch],
    ) -> None:
        problem, dtype = plan.problem, np.dtype(plan.problem.dtype)
        self._gpu, self._operands = plan.device, operands
        self._context, self._order = runtime.using(plan.device.name), order
        # The tables of `copy`, which permute the last axis of `x`, or else of the bias and `out`.
        self._x_picks = order.columns_at if order and not problem.transposed else 0
        self._bias_picks = order.columns_at if order and problem.transposed else 0
        self._out_picks = order.places_at if order and problem.transposed else 0

        # Tensor-core kernels load `x` 16 bytes at a time, and store dense outputs in pairs.
        is_plain = plan.kernel == "plain"
        x_alignment = 1 if is_plain else 16
        out_alignment = 2 * dtype.itemsize if plan.mode == "dense" and not is_plain else 1
        self._x_width = problem.convolution.channels if problem.convolution else problem.k
        self._x = Rows.of(operands.x, self._x_width, dtype, x_alignment, bool(self._x_picks))
        copies_out = bool(self._out_picks or operands.addend)
        self._out = Rows.of(operands.out, problem.n, dtype, out_alignment, copies_out)
        self._bias = operands.bias
        if operands.bias and self._bias_picks:
            self._bias = View.dense(0, operands.bias.shape, operands.bias.dtype)

        self._inputs = [
            view and Rows.of(view, problem.n, view.dtype, 1, bool(self._bias_picks))
            for view in (operands.gates, operands.residual)
        ]
        gates_pitch, residual_pitch = (rows.used_pitch if rows else 0 for rows in self._inputs)
        fused = fused._replace(gates_pitch=gates_pitch, residual_pitch=residual_pitch)

        def launch_for(out_pitch: int) -> DeviceLaunch:
            x_rows = operands.x.size // max(1, self._x_width)
            return prepare(
                KernelOperands(
                    x_rows, self._x.used_pitch, out_pitch, self._bias, operands.table, fused
                )
            )

        self._into_out = None if self._out.pitch is None else launch_for(self._out.pitch)
        if operands.may_alias or not self._into_out:
            self._into_copy = launch_for(self._out.copy_pitch)
        is_copied = any(rows and rows.pitch is None for rows in (self._x, *self._inputs))
        self._in_place = None if is_copied else self._into_out
        # Each value of a residual is read by the thread that then writes that of the result.
        self._residual_may_be_out = bool(
            operands.residual and operands.residual[1:4] == operands.out[1:4]
        )
        views = operands.x, operands.bias or operands.addend, operands.norm, operands.residual
        self._out_reach = operands.out.reach()
        self._reaches = [view and view.reach() for view in views]

    def run(
        self, x: Address, bias: Address, out: Address, table: Any, space: Workspace, *fused: Address
    ) -> None:
        if not self._context.is_current():
            with self._context:
                return self.run(x, bias, out, table, space, *fused)
        is_aliased = self._operands.may_alias and self._overlaps(out, x, bias, *fused[::2])
        if self._in_place and not is_aliased:
            return self._in_place(x, bias, out, table, space, *fused)

        given, stream = self._operands, space.stream
        with Scratch(space) as scratch:
            x = self._x.usable(self._gpu, x, scratch, self._x_picks)
            if fused:
                gates, residual = (
                    rows.usable(self._gpu, address, scratch, self._bias_picks) if rows else address
                    for rows, address in zip(self._inputs, fused[1:], strict=True)
                )
                fused = fused[0], gates, residual
            if self._into_out and not is_aliased:
                return self._into_out(x, bias, out, table, space, *fused)
            addend = given.addend and given.addend.at(bias)
            if addend and is_aliased:  # the last copy reads it while writing `out`
                address = scratch.take(addend.size * addend.dtype.itemsize)
                kept = View.dense(address, addend.shape, addend.dtype)
                copy(self._gpu, addend, kept, stream)
                addend = kept
            if given.bias and self._bias and self._bias_picks:
                permuted = self._bias.at(scratch.take(self._bias.size * self._bias.dtype.itemsize))
                copy(self._gpu, given.bias.at(bias), permuted, stream, picks=self._bias_picks)
                bias = permuted.address
            result = self._out.copy.at(scratch.take(self._out.copy_bytes))
            self._into_copy(x, 0 if addend else bias, result.address, table, space, *fused)
            copy(self._gpu, result, given.out.at(out), stream, addend, self._out_picks)

    def _overlaps(self, out: Address, *inputs: Address) -> bool:
        """`inputs` are `x` and the bias, and perhaps the norm's weight and the residual."""
        start, stop = out + self._out_reach[0], out + self._out_reach[1]
        if self._residual_may_be_out and inputs[-1] == out:
            inputs = inputs[:-1]
        for address, reach in zip(inputs, self._reaches, strict=False):
            if reach and address + reach[0] < stop and start < address + reach[1]:
                return True
        return False
