"""Prepares the launch of a plan on the CPU. A GEMM is two phases: pack `x`, then multiply.

Everything but the arrays' addresses is packed once, here.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.cpu.intrinsics.isa import Dot, Isa
from tilequant_kernels.cpu.intrinsics.njit import Task
from tilequant_kernels.cpu.runtime import pool
from tilequant_kernels.cpu.runtime.loader import address_of, compiled
from tilequant_kernels.cpu.storage.layout import CACHE_LINE
from tilequant_kernels.cpu.storage.matrix import HostMatrix
from tilequant_kernels.jit.params import Address, late_packer
from tilequant_kernels.layout.axes import M, N
from tilequant_kernels.layout.counting import round_up
from tilequant_kernels.planning.conv_windows import im2col_at, im2col_tables
from tilequant_kernels.planning.plan import tile_count, tile_size
from tilequant_kernels.storage.views import Operands

from . import conv, loops
from .m_blocks import Schedule, schedule
from .pack_x import XBlock, pack_x_panels
from .params import NO_GEMM_PARAMS, GemmParams
from .plan import CpuPlan
from .planning import pieces_per_x_panel

# `launch(x, bias, out, table)`. The bias and the table of a grouped product may be None.
HostLaunch = Callable[[np.ndarray, Any, np.ndarray, Any], None]

_LATE = "x", "bias", "out", "x_blocks"
_SMALL_SCRATCH = 4 << 20  # bytes that are not worth saving
_CONV_TASKS_PER_THREAD = 4  # each has a stage of its own


class _Kernels(NamedTuple):
    """The entry points of a plan's two phases, and the size of a block of packed `x`."""

    pack_x: Address
    multiply: Address
    x_block_bytes: int

    @staticmethod
    def of(plan: CpuPlan, isa: Isa) -> "_Kernels":
        scheme, problem = plan.scheme, plan.problem
        nest: Callable[..., Task]
        if levels := plan.activations == "int8" and scheme.codes(plan.field).as_bytes:
            nest, dot, unit = loops.multiply_int8, Dot.of(isa, scheme), levels.unit * scheme.unit
        else:
            nest = loops.multiply_k_grouped if problem.is_k_grouped else loops.multiply_float
            nest, dot, unit = loops.multiply_transposed if problem.transposed else nest, None, 1.0
        x_block, mr = XBlock.of(scheme, dot), tile_size(plan, "registers", M)
        return _Kernels(
            compiled(pack_x_panels, NO_GEMM_PARAMS, x_block, mr, dot, unit),
            compiled(nest, NO_GEMM_PARAMS, scheme, plan.field, isa, mr, plan.mr.fused),
            x_block.nbytes,
        )


def _gemm_params(matrix: HostMatrix, plan: CpuPlan, operands: Operands) -> GemmParams:
    has_bias_for_each = operands.bias is not None and len(operands.bias.shape) == 2
    return GemmParams(
        matrix.packed,
        n=plan.problem.n,
        k=plan.problem.k,
        n_blocks=plan.grid.n_blocks,
        task_panels=tile_count(plan, "registers", N),
        bias_pitch=plan.problem.n * has_bias_for_each,
        panels_per_m_block=tile_count(plan, "registers", M),
    )


class _Phases:
    """Runs some of a schedule's M blocks."""

    def __init__(
        self, kernels: _Kernels, plan: CpuPlan, params: GemmParams, work: Schedule, blocks: range
    ) -> None:
        first, limit = work.x_block_starts[[blocks.start, blocks.stop]].tolist()
        # The micro-kernels read a whole MR rows, even past a short last panel.
        self._scratch_bytes = (limit - first + plan.mr.staged) * kernels.x_block_bytes
        self._skipped_bytes = first * kernels.x_block_bytes
        x_panels = len(blocks) * params.panels_per_m_block
        pieces = pieces_per_x_panel(x_panels, (limit - first) * STRAND, plan.threads)
        params = params._replace(
            m_blocks=address_of(work.m_blocks[blocks.start :]),
            order=0 if work.order is None else address_of(work.order),
            sources=0 if work.sources is None else address_of(work.sources),
            pieces_per_x_panel=pieces,
        )
        self._work, self._pack_params = work, late_packer(params, _LATE)  # `work` owns the tables
        self._run = pool.prepared(
            pool.Phase(kernels.pack_x, x_panels * pieces),
            pool.Phase(kernels.multiply, len(blocks) * params.n_blocks),
            plan.threads,
        )

    def run(self, x: np.ndarray, bias: np.ndarray | None, out: np.ndarray, table: Any) -> None:
        """`x` may overlap `out`, since all of it is packed before anything is written."""
        x_blocks, out_at, bias_at = np.empty(self._scratch_bytes, np.uint8), address_of(out), 0
        if bias is not None:
            bias_at = address_of(bias)
            if out_at - bias.nbytes < bias_at < out_at + out.nbytes:
                bias_at = address_of(bias := bias.copy())
        x_blocks_at = address_of(x_blocks) - self._skipped_bytes
        self._run(self._pack_params(address_of(x), bias_at, out_at, x_blocks_at))


def dense_launch(matrix: HostMatrix, plan: CpuPlan, operands: Operands) -> HostLaunch:
    params, work = _gemm_params(matrix, plan, operands), schedule(plan)
    return _Phases(_Kernels.of(plan, matrix.isa), plan, params, work, range(plan.grid.m_blocks)).run


def grouped_launch(matrix: HostMatrix, plan: CpuPlan, operands: Operands) -> HostLaunch:
    """The M blocks depend on the table, so each call makes its own schedule."""
    kernels, params = _Kernels.of(plan, matrix.isa), _gemm_params(matrix, plan, operands)

    def launch(x: np.ndarray, bias: np.ndarray | None, out: np.ndarray, table: Any) -> None:
        work = schedule(plan, table)
        if np.may_share_memory(x, out):
            x = x.copy()
        if bias is not None and np.may_share_memory(bias, out):
            bias = bias.copy()
        out.reshape(-1, params.n)[work.padding_rows] = 0
        # A row of `x` is packed again for each matrix that it meets. To bound the scratch, the
        # blocks run in waves that each pack about one copy of `x`.
        wave = work.x_block_starts[:-1] * kernels.x_block_bytes // max(x.nbytes, _SMALL_SCRATCH)
        limits = [0, *(np.flatnonzero(np.diff(wave)) + 1).tolist(), len(wave)]
        for first, limit in itertools.pairwise(limits):
            _Phases(kernels, plan, params, work, range(first, limit)).run(x, bias, out, table)

    return launch


class _Convolution:
    def __init__(self, matrix: HostMatrix, plan: CpuPlan, operands: Operands) -> None:
        geometry, tiles = plan.problem.convolution, plan.grid.m_blocks * plan.grid.n_blocks
        assert geometry is not None
        self._tables = im2col_tables(geometry, plan.out_tile)
        im2col = im2col_at(geometry, plan.out_tile, address_of(self._tables))
        self._threads, self._tasks = plan.threads, min(tiles, _CONV_TASKS_PER_THREAD * plan.threads)
        self._stage_bytes = self._tasks * conv.stage_bytes(im2col)
        options = plan.scheme, plan.field, matrix.isa, tile_size(plan, "registers", M)
        self._entry = compiled(conv.convolve, conv.NO_CONV_PARAMS, *options)
        params = conv.ConvParams(im2col, tiles, self._tasks, _gemm_params(matrix, plan, operands))
        self._pack_params = late_packer(params, tuple(f"gemm.{field}" for field in _LATE))

    def run(self, x: np.ndarray, bias: np.ndarray | None, out: np.ndarray, table: Any) -> None:
        stages = np.empty(self._stage_bytes + CACHE_LINE, np.uint8)
        aligned = round_up(address_of(stages), CACHE_LINE)
        bias_at = 0 if bias is None else address_of(bias)
        params = self._pack_params(address_of(x), bias_at, address_of(out), aligned)
        pool.run(self._entry, params, self._tasks, self._threads)


def conv_launch(matrix: HostMatrix, plan: CpuPlan, operands: Operands) -> HostLaunch:
    return _Convolution(matrix, plan, operands).run
