"""The launches of products whose rows choose their matrices: batches, routes and groups."""

from typing import Any

import numpy as np

from tilequant_kernels.cuda.gemm.launch import DeviceProduct, uploaded
from tilequant_kernels.cuda.gemm.params import (
    M_BLOCK_BYTES,
    GemmParams,
    GroupTables,
    IndexTable,
    WarpRoutes,
)
from tilequant_kernels.cuda.runtime.current import runtime
from tilequant_kernels.cuda.runtime.views import View
from tilequant_kernels.cuda.runtime.workspace import Workspace
from tilequant_kernels.cuda.storage.layout import BLOCK_K, PackedWeights
from tilequant_kernels.layout.counting import round_up
from tilequant_kernels.planning.plan import Plan
from tilequant_kernels.planning.problem import Problem

from . import sort_rows


class FewRoutesProduct(DeviceProduct):
    def _most_m_blocks(self, problem: Problem) -> int:
        return problem.m

    def _run(self, params: GemmParams, space: Workspace, table: Any) -> None:
        view = uploaded(table, space) if isinstance(table, np.ndarray) else table
        rows, slots = self._problem.grouping, view.shape[1]
        assert rows is not None
        sharing = 1 if rows.x_strides[1] else slots
        routes = WarpRoutes(_table(view), view.strides[1], slots, sharing, self._problem.matrices)
        self._launch(params._replace(rows=routes), self._blocks, space.stream)


def _table(view: View) -> IndexTable:
    return IndexTable(view.address, view.dtype.itemsize, view.dtype.kind == "i", view.strides[0])


class ListedProduct(DeviceProduct):
    """Sorts the rows, gathers them if the copy engine is to read them, and multiplies."""

    def __init__(self, k_tiles: PackedWeights, prescale: int, plan: Plan) -> None:
        super().__init__(k_tiles, prescale, plan)
        problem, block_m = plan.problem, plan.tuning.config.block_m
        if problem.m >= 1 << 31:
            raise ValueError(
                f"A GPU lists under 2**31 rows at once, but got {problem.m}. Split them."
            )
        threads = 64 if problem.m <= 128 and problem.matrices <= 62 else 1024
        with self._context:
            self._sort = runtime.launcher(plan.device, sort_rows.sort_rows_kernel, block_m, threads)
            if self._is_mapped:
                from .gather_x import gather_x_kernel

                self._gather = runtime.launcher(plan.device, gather_x_kernel, block_m)

    def _most_m_blocks(self, problem: Problem) -> int:
        """Each matrix that has rows, and each of the two kinds of none, may end a segment early."""
        used = min(problem.m, problem.matrices + 2)
        return used + (problem.m - used) // self._tiling.config.block_m

    def _run(self, params: GemmParams, space: Workspace, table: Any) -> None:
        sizes = [8, self._m_blocks * M_BLOCK_BYTES, 8 * params.m, 8 * params.m]
        start = space.take(sum(sizes))
        tables = GroupTables._make(start + sum(sizes[:at]) for at in range(len(sizes)))
        table = uploaded(table, space) if isinstance(table, np.ndarray) else table
        self._sort(self._sort_params(tables, table), 1, space.stream)
        params = params._replace(rows=tables)
        if not self._is_mapped:
            self._launch(params, self._blocks, space.stream)
            return
        from .gather_x import WARPS, GatherParams

        groups = self._problem.matrices if self._problem.is_k_grouped else 1
        rows, pitch = params.m // groups, round_up(params.k, BLOCK_K) + BLOCK_K * groups
        packed = space.take(2 * rows * pitch)
        blocks = self._m_blocks * self._tiling.config.block_m // WARPS
        self._gather(GatherParams(params, packed, pitch), blocks, space.stream)
        self._run_mapped(params, packed, (rows, pitch), pitch, space.stream)

    def _sort_params(self, tables: GroupTables, view: View | None) -> sort_rows.SortParams:
        m, n, k, _, transposed, matrices, rows, _ = self._problem
        assert rows is not None
        table, w_strides = IndexTable(), rows.w_strides
        if view is not None:
            table = _table(view)
            w_strides = view.strides if rows.kind == "routes" else w_strides
        unused = (0,) * (sort_rows.RANK - len(rows.shape))
        axes = [(*values[::-1], *unused) for values in (rows.shape, rows.x_strides, w_strides)]
        sizes = sort_rows.KINDS[rows.kind], m, n, k, matrices, int(transposed), len(rows.shape)
        return sort_rows.SortParams._make([table, tables, *sizes, *axes])
