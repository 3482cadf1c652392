"""The back end's entry points: from a plan, and the layout of its arrays, to a prepared launch."""

from typing import Any, NamedTuple

import numpy as np

from tilequant_kernels.planning.problem import Fusion
from tilequant_kernels.storage.column_permutation import ColumnOrder
from tilequant_kernels.storage.views import Operands, View

from .gemm.launch import Gemm, HostLaunch, conv_launch, gemm_launch
from .gemm.plan import CpuPlan
from .storage.growing import without_gaps
from .storage.matrix import HostMatrix

_NOTHING_FUSED = Fusion()


class PlannedWeights(NamedTuple):
    matrix: HostMatrix
    order: ColumnOrder | None
    plan: CpuPlan

    def gemm(self, bias: View | None, fusion: Fusion) -> Gemm:
        self.matrix.fact.require_problem(self.plan.scheme, self.plan.problem)
        return Gemm.of(self.matrix, self.plan, bias, fusion)


def host_launch(
    matrix: HostMatrix,
    order: ColumnOrder | None,
    plan: CpuPlan,
    operands: Operands,
    fusion: Fusion = _NOTHING_FUSED,
    gate: tuple | None = None,
) -> HostLaunch:
    """Make `launch(x, bias, out, table, norm, residual)` for contiguous float32 arrays.

    `gate` has the gate's matrix, order and plan.
    """
    if not operands.out.size:
        return lambda *arguments: None
    if matrix.gap and plan.problem.matrices == 1:
        # A convolution reads its stack of filters as one matrix, so they must follow one another.
        launch = host_launch(copy := without_gaps(matrix), order, plan, operands, fusion, gate)
        return lambda *arguments, kept_alive=copy: launch(*arguments)
    if plan.problem.convolution:
        matrix.fact.require_problem(plan.scheme, plan.problem)
        return conv_launch(matrix, plan, operands.bias)
    weights = PlannedWeights(matrix, order, plan)
    if gate:
        return _gated(weights, PlannedWeights(*gate), operands.bias, fusion)
    return _in_order(gemm_launch(weights.gemm(operands.bias, fusion)), weights)


def _gated(
    weights: PlannedWeights, gate: PlannedWeights, bias: View | None, fusion: Fusion
) -> HostLaunch:
    gemm, gate_gemm = weights.gemm(bias, fusion._replace(function=None)), gate.gemm(None, fusion)
    ours, theirs = (one.order.columns if one.order else () for one in (weights, gate))
    if gemm.shares_tasks_with(gate_gemm) and np.array_equal(ours, theirs):
        return _in_order(gemm_launch(gemm, gate_gemm), weights)
    launch = _in_order(gemm_launch(gemm), weights)
    gate_launch = _in_order(gemm_launch(gate_gemm), gate)

    def in_turn(x: Any, bias: Any, out: Any, table: Any, norm: Any, residual: Any) -> None:
        """For formats that need `x` packed differently."""
        gates = np.empty_like(out)
        gate_launch(x, None, gates, table, norm)
        launch(x, bias, out, table, norm, residual, gates)

    return in_turn


def _in_order(launch: HostLaunch, weights: PlannedWeights) -> HostLaunch:
    """If the weights' columns are permuted, permute every array that runs along them."""
    if (order := weights.order) is None:
        return launch

    def stored(array: Any) -> Any:
        return None if array is None else array.take(order.columns, axis=-1)

    def permute_x(x: Any, bias: Any, out: Any, table: Any, norm: Any = None, *rest: Any) -> None:
        launch(stored(x), bias, out, table, stored(norm), *rest)

    def permute_out(x: Any, bias: Any, out: Any, table: Any, norm: Any = None, *rest: Any) -> None:
        sums = np.empty_like(out)
        launch(x, stored(bias), sums, table, norm, *map(stored, rest))
        sums.take(order.places, axis=-1, out=out, mode="clip")  # this mode needs no buffer

    return permute_out if weights.plan.problem.transposed else permute_x
