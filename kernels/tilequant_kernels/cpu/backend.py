"""The back end's entry point: from a plan, and the layout of its arrays, to a prepared launch."""

from typing import Any

import numpy as np

from tilequant_kernels.storage.column_permutation import ColumnOrder
from tilequant_kernels.storage.views import Operands

from .gemm.launch import HostLaunch, conv_launch, dense_launch, grouped_launch
from .gemm.plan import CpuPlan
from .storage.matrix import HostMatrix


def host_launch(
    matrix: HostMatrix, order: ColumnOrder | None, plan: CpuPlan, operands: Operands
) -> HostLaunch:
    """Make `launch(x, bias, out, table)` for contiguous float32 arrays."""
    problem = plan.problem
    matrix.fact.require_problem(plan.scheme, problem)
    if not operands.out.size:
        return lambda *arguments: None
    make = (
        conv_launch if problem.convolution else grouped_launch if problem.grouping else dense_launch
    )
    launch = make(matrix, plan, operands)
    return launch if order is None else _permuting(launch, order, problem.transposed)


def _permuting(launch: HostLaunch, order: ColumnOrder, transposed: bool) -> HostLaunch:
    def permute_x(x: np.ndarray, bias: Any, out: np.ndarray, table: Any) -> None:
        launch(x.take(order.columns, axis=-1), bias, out, table)

    def permute_out(x: np.ndarray, bias: Any, out: np.ndarray, table: Any) -> None:
        sums = np.empty_like(out)
        launch(x, None if bias is None else bias.take(order.columns, axis=-1), sums, table)
        sums.take(order.places, axis=-1, out=out, mode="clip")  # this mode needs no buffer

    return permute_out if transposed else permute_x
