"""The back end's entry points: from a plan, and the layout of its arrays, to a prepared launch."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tilequant_kernels.storage.views import Operands

from .gemm.copying import CopyingLaunch
from .gemm.grouped.launch import grouped_launch, warp_sorted_launch
from .gemm.launch import (
    DeviceLaunch,
    conv_launch,
    dense_launch,
    quantizing_launch,
    splitting_launch,
)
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
    matrix: DeviceMatrix, order: DeviceOrder | None, plan: CudaPlan, operands: Operands
) -> DeviceLaunch:
    """For arrays in the GPU's memory."""
    matrix.fact.require_problem(plan.scheme, plan.problem)
    if not operands.out.size:
        return lambda *arguments: None
    make = _LAUNCHES[plan.mode] if plan.activations == plan.problem.dtype else quantizing_launch
    prepare = functools.partial(make, matrix, plan)
    if plan.variant.dtype == "float32":  # on tensor cores
        prepare = functools.partial(splitting_launch, prepare, plan)
    return CopyingLaunch(plan, operands, order, prepare).run


def host_launch(
    matrix: DeviceMatrix, order: DeviceOrder | None, plan: CudaPlan, operands: Operands
) -> Callable[..., None]:
    """Make `launch(x, bias, out, table)` for contiguous NumPy arrays, which it copies over."""
    launch = device_launch(matrix, order, plan, operands._replace(may_alias=False))
    context, space = runtime.using(plan.device.name), Workspace()

    def through_device(x: np.ndarray, bias: Any, out: np.ndarray, table: Any) -> None:
        with context, Scratch(space) as scratch:
            result, bias = scratch.take(out.nbytes), 0 if bias is None else scratch.upload(bias)
            launch(scratch.upload(x), bias, result, table, space)
            runtime.download(result, out)

    return through_device if operands.out.size else lambda *arguments: None
