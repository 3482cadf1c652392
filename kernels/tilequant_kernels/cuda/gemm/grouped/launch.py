"""The launches of products whose rows choose their matrices: batches, routes and groups."""

from typing import Any

import numpy as np

from tilequant_kernels.cuda.gemm.launch import DeviceProduct, uploaded
from tilequant_kernels.cuda.gemm.params import SEGMENT_BYTES, FewRoutes, Listed, Product, Table
from tilequant_kernels.cuda.runtime.current import runtime
from tilequant_kernels.cuda.runtime.views import View
from tilequant_kernels.cuda.runtime.workspace import Workspace
from tilequant_kernels.cuda.storage.layout import CHUNK, Slabs
from tilequant_kernels.layout.counting import round_up
from tilequant_kernels.planning.plan import Plan
from tilequant_kernels.planning.problem import Problem

from . import sort_rows


class FewRoutesProduct(DeviceProduct):
    def _most_segments(self, problem: Problem) -> int:
        return problem.m

    def _run(self, job: Product, space: Workspace, table: Any) -> None:
        view = uploaded(table, space) if isinstance(table, np.ndarray) else table
        rows, slots = self._problem.listing, view.shape[1]
        assert rows is not None
        sharing = 1 if rows.x_strides[1] else slots
        routes = FewRoutes(_table(view), view.strides[1], slots, sharing, self._problem.matrices)
        self._launch(job._replace(rows=routes), self._blocks, space.stream)


def _table(view: View) -> Table:
    return Table(view.address, view.dtype.itemsize, view.dtype.kind == "i", view.strides[0])


class ListedProduct(DeviceProduct):
    """Sorts the rows, gathers them if the copy engine is to read them, and multiplies."""

    def __init__(self, slabs: Slabs, normaliser: int, plan: Plan) -> None:
        super().__init__(slabs, normaliser, plan)
        problem, tokens = plan.problem, plan.tuning.shape.tokens
        if problem.m >= 1 << 31:
            raise ValueError(
                f"A GPU lists under 2**31 rows at once, but got {problem.m}. Split them."
            )
        threads = 64 if problem.m <= 128 and problem.matrices <= 62 else 1024
        with self._context:
            self._sort = runtime.launcher(plan.device, sort_rows.list_rows, tokens, threads)
            if self._is_mapped:
                from .gather_x import gather_rows

                self._gather = runtime.launcher(plan.device, gather_rows, tokens)

    def _most_segments(self, problem: Problem) -> int:
        """Each matrix that has rows, and each of the two kinds of none, may end a segment early."""
        used = min(problem.m, problem.matrices + 2)
        return used + (problem.m - used) // self._tiling.shape.tokens

    def _run(self, job: Product, space: Workspace, table: Any) -> None:
        sizes = [8, self._segments * SEGMENT_BYTES, 8 * job.m, 8 * job.m]
        start = space.take(sum(sizes))
        listed = Listed._make(start + sum(sizes[:at]) for at in range(len(sizes)))
        table = uploaded(table, space) if isinstance(table, np.ndarray) else table
        self._sort(self._sorting(listed, table), 1, space.stream)
        job = job._replace(rows=listed)
        if not self._is_mapped:
            self._launch(job, self._blocks, space.stream)
            return
        from .gather_x import WARPS, Gathering

        groups = self._problem.matrices if self._problem.cuts_depth else 1
        rows, pitch = job.m // groups, round_up(job.k, CHUNK) + CHUNK * groups
        packed = space.take(2 * rows * pitch)
        blocks = self._segments * self._tiling.shape.tokens // WARPS
        self._gather(Gathering(job, packed, pitch), blocks, space.stream)
        self._run_mapped(job, packed, (rows, pitch), pitch, space.stream)

    def _sorting(self, listed: Listed, view: View | None) -> sort_rows.Sorting:
        m, n, k, _, across, matrices, rows, _ = self._problem
        assert rows is not None
        table, w_strides = Table(), rows.w_strides
        if view is not None:
            table = _table(view)
            w_strides = view.strides if rows.kind == "routes" else w_strides
        unused = (0,) * (sort_rows.RANK - len(rows.shape))
        axes = [(*values[::-1], *unused) for values in (rows.shape, rows.x_strides, w_strides)]
        sizes = sort_rows.KINDS[rows.kind], m, n, k, matrices, int(across), len(rows.shape)
        return sort_rows.Sorting._make([table, listed, *sizes, *axes])
