"""Prepares a product with fused steps: which of them its kernel takes, and what runs before it.

A function and a residual are always the epilogue's. The other two may need a launch of their own:

    norm  unless `x` is one row of halves, `rms_norm.py` first writes it to scratch, normalised
    gate  unless `pairing.py` can take it, it is a product of its own, whose result the other loads
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tilequant_kernels.cuda.intrinsics.portable import KINDS
from tilequant_kernels.cuda.runtime.current import runtime
from tilequant_kernels.cuda.runtime.kernel import LaunchShape
from tilequant_kernels.cuda.runtime.strided_copy import copy
from tilequant_kernels.cuda.runtime.workspace import Scratch, Workspace
from tilequant_kernels.cuda.storage.column_permutation import DeviceOrder
from tilequant_kernels.cuda.storage.matrix import DeviceMatrix
from tilequant_kernels.jit.params import Address, double_bits
from tilequant_kernels.planning.problem import Fusion
from tilequant_kernels.storage.base import RangeFlags
from tilequant_kernels.storage.views import Operands, View

from . import planning, rms_norm
from .configs import Steps
from .launch import DeviceLaunch
from .params import FusedParams
from .plan import CudaPlan


class PlannedWeights(NamedTuple):
    matrix: DeviceMatrix
    order: DeviceOrder | None
    plan: CudaPlan

    def with_steps(self, steps: Steps, flags: RangeFlags | None = None) -> "PlannedWeights":
        plan = planning.with_steps(self.plan, flags or self.matrix.range_flags, steps)
        return self._replace(plan=plan)

    def is_like(self, other: "PlannedWeights") -> bool:
        """Whether one mainloop can read both."""
        ours, theirs = (
            (
                one.plan.scheme,
                one.plan.field,
                one.plan.problem,
                one.matrix.gap,
                one.matrix.packed[:4],
            )
            for one in (self, other)
        )
        left, right = (one.order.columns if one.order else () for one in (self, other))
        return ours == theirs and np.array_equal(left, right)


# Makes the launch of one GEMM. If it has steps, that also takes `(norm, gates, residual)`.
GemmMaker = Callable[[PlannedWeights, Operands, FusedParams], DeviceLaunch]


def fused_launch(
    make: GemmMaker,
    weights: PlannedWeights,
    gate: PlannedWeights | None,
    operands: Operands,
    fusion: Fusion,
) -> DeviceLaunch:
    """Make `launch(x, bias, out, table, workspace, norm, residual)`. An absent array is 0."""
    norm, residual, problem = operands.norm, operands.residual, weights.plan.problem
    steps = Steps(fusion.function, residual=residual and residual.dtype.name)
    if norm and not weights.order and _is_loaded_whole(norm, np.dtype(problem.dtype)):
        steps = steps._replace(norm=norm.dtype.name)
    fused, paired = FusedParams(eps_bits=double_bits(fusion.eps or 0)), None
    if gate and weights.is_like(gate):
        flags = RangeFlags._make(map(max, weights.matrix.range_flags, gate.matrix.range_flags))
        paired = weights.with_steps(steps._replace(gate="paired"), flags)

    if paired and gate and paired.plan.steps.is_paired:
        weights, fused, gate = paired, fused._replace(gate=gate.matrix.packed), None
    elif gate:
        weights = weights.with_steps(Steps(None, "loaded", steps.residual))
        gate = gate.with_steps(Steps(fusion.function))
    else:
        weights = weights.with_steps(steps)

    def prepare(operands: Operands) -> DeviceLaunch:
        if gate:
            return _gate_first(make, weights, gate, operands)
        gemm = make(weights, operands, fused)
        if not weights.plan.steps.are_any:
            return lambda *arguments: gemm(*arguments[:5])
        return lambda x, bias, out, table, space, norm, residual: gemm(
            x, bias, out, table, space, norm, 0, residual
        )

    if norm and problem.k and not weights.plan.steps.norm:
        return _norm_first(prepare, weights.plan, operands, fused.eps_bits)
    return prepare(operands)


def _is_loaded_whole(norm: View, dtype: np.dtype) -> bool:
    """Whether the small-M kernel can copy the norm's weight, 16 bytes at a time."""
    is_aligned = norm.address % 16 == 0 and norm.size % 8 == 0
    return is_aligned and (norm.is_dense(dtype) or norm.is_dense(np.dtype(np.float32)))


def _gate_first(
    make: GemmMaker, weights: PlannedWeights, gate: PlannedWeights, operands: Operands
) -> DeviceLaunch:
    gates = View.dense(0, operands.out.shape, operands.out.dtype)
    of_gate = make(gate, Operands(operands.x, gates, table=operands.table), FusedParams())
    of_weights = make(weights, operands._replace(gates=gates), FusedParams())
    no_arrays = (0, 0, 0) * gate.plan.steps.are_any

    def launch(
        x: Address,
        bias: Address,
        out: Address,
        table: Any,
        space: Workspace,
        _: Address,
        residual: Address,
    ) -> None:
        with Scratch(space) as scratch:
            address = scratch.take(gates.size * gates.dtype.itemsize)
            of_gate(x, 0, address, table, space, *no_arrays)
            of_weights(x, bias, out, table, space, 0, address, residual)

    return launch


def _norm_first(
    prepare: Callable[[Operands], DeviceLaunch], plan: CudaPlan, operands: Operands, eps_bits: int
) -> DeviceLaunch:
    given, weight, k = operands.x, operands.norm, plan.problem.k
    assert weight is not None
    dense = View.dense(0, given.shape, np.dtype(plan.problem.dtype))
    row_bytes = given.row_pitch(k)  # if rows are uneven, they are copied, then normalised in place
    source = given if row_bytes else dense
    kinds = (KINDS[view.dtype] for view in (source, weight, dense))
    x_pitch = row_bytes // given.dtype.itemsize if row_bytes else k
    stride = weight.strides[0] // weight.dtype.itemsize
    normalize = runtime.launcher(plan.device, rms_norm.normalize_rows, *kinds).prepare(
        rms_norm.NormParams(0, x_pitch, 0, stride, eps_bits, k, 0, k),
        ("x", "weight", "out"),
        LaunchShape(given.size // k),
    )
    multiply = prepare(operands._replace(x=dense, norm=None))

    def launch(
        x: Address,
        bias: Address,
        out: Address,
        table: Any,
        space: Workspace,
        norm: Address,
        residual: Address,
    ) -> None:
        with Scratch(space) as scratch:
            rows = scratch.take(dense.size * dense.dtype.itemsize)
            if not row_bytes:
                copy(plan.device, given.at(x), dense.at(rows), space.stream)
            normalize(space.stream, x if row_bytes else rows, norm, rows)
            multiply(rows, bias, out, table, space, 0, residual)

    return launch
