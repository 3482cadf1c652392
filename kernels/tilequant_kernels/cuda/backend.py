"""The back end's entry points: from a plan, and the layout of its arrays, to a prepared launch."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tilequant_kernels.planning.problem import Fusion
from tilequant_kernels.storage.views import Operands

from .gemm.copying import CopyingLaunch
from .gemm.fusing import PlannedWeights, fused_launch
from .gemm.grouped.launch import grouped_launch, warp_sorted_launch
from .gemm.launch import (
    DeviceLaunch,
    conv_launch,
    dense_launch,
    quantizing_launch,
    splitting_launch,
)
from .gemm.params import NOTHING_FUSED, FusedParams
from .gemm.plan import CudaPlan
from .runtime.current import runtime
from .runtime.workspace import Scratch, Workspace
from .storage.column_permutation import DeviceOrder
from .storage.matrix import DeviceMatrix

_LAUNCHES = {
    "dense": dense_launch,
    "grouped": grouped_launch,
    "warp sorted": warp_sorted_launch,
    "conv": conv_launch,
}


def device_launch(
    matrix: DeviceMatrix,
    order: DeviceOrder | None,
    plan: CudaPlan,
    operands: Operands,
    fusion: Fusion | None = None,
    gate: tuple | None = None,
) -> DeviceLaunch:
    """For arrays in the GPU's memory. With a `fusion`, it also takes `(norm, residual)`.

    `gate` has the gate's matrix, order and plan.
    """
    if not operands.out.size:
        return lambda *arguments: None
    if matrix.gap and plan.problem.matrices == 1:
        # A convolution reads its stack of filters as one matrix, so they must follow one another.
        matrix = matrix.without_gaps
    weights = PlannedWeights(matrix, order, plan)
    if fusion is None:
        return _gemm_launch(weights, operands, NOTHING_FUSED)
    context = runtime.using(plan.device.name)
    planned_gate = PlannedWeights(*gate) if gate else None
    fused = fused_launch(_gemm_launch, weights, planned_gate, operands, fusion)

    def in_context(*arguments: Any) -> None:
        if context.is_current():
            return fused(*arguments)
        with context:
            fused(*arguments)

    return in_context


def _gemm_launch(weights: PlannedWeights, operands: Operands, fused: FusedParams) -> DeviceLaunch:
    matrix, order, plan = weights
    matrix.fact.require_problem(plan.scheme, plan.problem)
    make = _LAUNCHES[plan.mode] if plan.activations == plan.problem.dtype else quantizing_launch
    prepare = functools.partial(make, matrix, plan)
    if plan.variant.dtype == "float32":  # on tensor cores
        prepare = functools.partial(splitting_launch, prepare, plan)
    return CopyingLaunch(plan, operands, order, fused, prepare).run


def host_launch(
    matrix: DeviceMatrix,
    order: DeviceOrder | None,
    plan: CudaPlan,
    operands: Operands,
    **fused: Any,
) -> Callable[..., None]:
    """Make `launch(x, bias, out, table, norm, residual)` for contiguous NumPy arrays.

    It copies them over. The last two come only with a fusion.
    """
    launch = device_launch(matrix, order, plan, operands._replace(may_alias=False), **fused)
    context, space = runtime.using(plan.device.name), Workspace()

    def through_device(x: np.ndarray, bias: Any, out: np.ndarray, table: Any, *steps: Any) -> None:
        with context, Scratch(space) as scratch:
            x_at, bias, *rest = (
                0 if one is None else scratch.upload(one) for one in (x, bias, *steps)
            )
            launch(x_at, bias, result := scratch.take(out.nbytes), table, space, *rest)
            runtime.download(result, out)

    return through_device if operands.out.size else lambda *arguments: None
