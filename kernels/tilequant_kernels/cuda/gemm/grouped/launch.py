"""Prepares the launches of grouped GEMMs. The host never reads the routes, so it never waits."""

from typing import Any

import numpy as np

from tilequant_kernels.cuda.gemm.launch import (
    DeviceLaunch,
    KernelOperands,
    gemm_params,
    prepare_gemm,
)
from tilequant_kernels.cuda.gemm.params import (
    M_BLOCK_BYTES,
    GemmParams,
    GroupTables,
    IndexTable,
    WarpRoutes,
)
from tilequant_kernels.cuda.gemm.plan import CudaPlan
from tilequant_kernels.cuda.runtime.current import runtime
from tilequant_kernels.cuda.runtime.kernel import LaunchShape
from tilequant_kernels.cuda.runtime.workspace import Scratch, Workspace
from tilequant_kernels.cuda.storage.layout import BLOCK_K
from tilequant_kernels.cuda.storage.matrix import DeviceMatrix
from tilequant_kernels.jit.compiler_thread import imported
from tilequant_kernels.jit.params import Address
from tilequant_kernels.layout.axes import M
from tilequant_kernels.layout.counting import round_up
from tilequant_kernels.planning.plan import tile_size
from tilequant_kernels.storage.views import View

from . import sort_rows

_NO_TABLES = GroupTables(0, 0, 0, 0)


def _index_table(view: View | None) -> IndexTable:
    if view is None:
        return IndexTable()
    return IndexTable(0, view.dtype.itemsize, view.dtype.kind == "i", view.strides[0])


def _on_device(table: Any, scratch: Scratch) -> Address:
    return scratch.upload(table) if isinstance(table, np.ndarray) else table or 0


def warp_sorted_launch(
    matrix: DeviceMatrix, plan: CudaPlan, operands: KernelOperands
) -> DeviceLaunch:
    """One kernel, whose warps sort the routes for themselves."""
    grouping, view = plan.problem.grouping, operands.table
    assert grouping is not None and view is not None
    routes = WarpRoutes(
        _index_table(view),
        slot_stride=view.strides[1],
        slots=view.shape[1],
        routes_per_x_row=1 if grouping.x_strides[1] else view.shape[1],
        experts=plan.problem.matrices,
        pitch=plan.problem.n + matrix.gap,
    )
    params = gemm_params(matrix, plan, operands, routes)
    gemm = prepare_gemm(plan, params, ("row_info.table.address",))

    def launch(
        x: Address, bias: Address, out: Address, table: Any, space: Workspace, *fused: Address
    ) -> None:
        with Scratch(space) as scratch:
            gemm(space, x, bias, out, *fused, _on_device(table, scratch))

    return launch


def grouped_launch(matrix: DeviceMatrix, plan: CudaPlan, operands: KernelOperands) -> DeviceLaunch:
    """A kernel that sorts the rows by their matrix, then the GEMM."""
    m, block_m = plan.problem.m, tile_size(plan, "block", M)
    if m >= 1 << 31:
        raise ValueError(f"A GPU lists under 2**31 rows at once, but got {m}. Split them.")
    sizes = 8, plan.grid.m_blocks * M_BLOCK_BYTES, 8 * m, 8 * m  # of each of the `GroupTables`
    *offsets, nbytes = (sum(sizes[:count]) for count in range(len(sizes) + 1))

    threads = 64 if m <= 128 and plan.problem.matrices <= 62 else 1024
    sort = runtime.launcher(plan.device, sort_rows.sort_rows_kernel, block_m, threads).prepare(
        _sort_params(plan, operands.table, matrix.gap), ("table.address", "tables"), LaunchShape(1)
    )
    params = gemm_params(matrix, plan, operands, _NO_TABLES)
    if plan.kernel == "wgmma":
        multiply = _gathering_gemm(plan, params)
    else:
        gemm = prepare_gemm(plan, params, ("row_info",))

        def multiply(space: Workspace, _: Scratch, tables: list, *arrays: Address) -> None:
            gemm(space, *arrays, *tables)

    def launch(
        x: Address, bias: Address, out: Address, table: Any, space: Workspace, *fused: Address
    ) -> None:
        with Scratch(space) as scratch:
            start = scratch.take(nbytes)
            tables = [start + offset for offset in offsets]
            sort(space.stream, _on_device(table, scratch), *tables)
            multiply(space, scratch, tables, x, bias, out, *fused)

    return launch


def _gathering_gemm(plan: CudaPlan, params: GemmParams) -> Any:
    """The TMA reads consecutive rows, so a kernel first copies `x` into the sorted order."""
    gather_x = imported("tilequant_kernels.cuda.gemm.grouped.gather_x")  # it has PTX
    groups = plan.problem.matrices if plan.problem.is_k_grouped else 1
    block_m = tile_size(plan, "block", M)
    # Each group of K starts one K block further along, so that no two share one.
    rows, pitch = params.m // groups, round_up(params.k, BLOCK_K) + BLOCK_K * groups
    gather = runtime.launcher(plan.device, gather_x.gather_x_kernel, block_m).prepare(
        gather_x.GatherParams(params, gathered=0, pitch=pitch),
        ("gemm.x", "gathered", "gemm.row_info"),
        LaunchShape(plan.grid.m_blocks * block_m // gather_x.WARPS),
    )
    gemm = prepare_gemm(plan, params, ("row_info",), (rows, pitch, pitch))

    def multiply(
        space: Workspace, scratch: Scratch, tables: list, x: Address, *rest: Address
    ) -> None:
        gathered = scratch.take(2 * rows * pitch)
        gather(space.stream, x, gathered, *tables)
        gemm(space, gathered, *rest, *tables)

    return multiply


def _sort_params(plan: CudaPlan, table: View | None, gap: int) -> sort_rows.SortParams:
    problem, grouping = plan.problem, plan.problem.grouping
    assert grouping is not None

    def innermost_first(values: tuple[int, ...]) -> tuple[int, ...]:
        return (*values[::-1], *[0] * (sort_rows.RANK - len(values)))

    is_routed = table is not None and grouping.kind == "routes"
    return sort_rows.SortParams(
        _index_table(table),
        _NO_TABLES,
        kind=sort_rows.KINDS[grouping.kind],
        m=problem.m,
        n=problem.n,
        k=problem.k,
        matrices=problem.matrices,
        gap=gap,
        is_transposed=int(problem.transposed),
        rank=len(grouping.shape),
        shape=innermost_first(grouping.shape),
        x_strides=innermost_first(grouping.x_strides),
        w_strides=innermost_first(table.strides if table and is_routed else grouping.w_strides),
    )
