"""Prepares the launch of a plan on the CPU. A GEMM is two phases: pack `x`, then multiply.

Everything but the arrays' addresses is packed once, here.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.cpu.intrinsics.isa import Dot
from tilequant_kernels.cpu.intrinsics.njit import Task
from tilequant_kernels.cpu.runtime import pool
from tilequant_kernels.cpu.runtime.loader import address_of, compiled, pack_params
from tilequant_kernels.cpu.runtime.scheduler import Kernel, Phase
from tilequant_kernels.cpu.storage.layout import CACHE_LINE
from tilequant_kernels.cpu.storage.matrix import HostMatrix
from tilequant_kernels.jit.params import Address, late_packer
from tilequant_kernels.layout.axes import M, N
from tilequant_kernels.layout.counting import round_up
from tilequant_kernels.planning.conv_windows import im2col_at, im2col_tables
from tilequant_kernels.planning.plan import tile_count, tile_size
from tilequant_kernels.planning.problem import Fusion
from tilequant_kernels.storage.views import View

from . import conv, loops
from .functions import apply_function
from .m_blocks import Schedule, schedule
from .pack_x import XBlock, pack_x_panels
from .params import NO_GEMM_PARAMS, GemmParams
from .plan import CpuPlan
from .planning import pieces_per_x_panel

# `launch(x, bias, out, table, norm, residual, gates)`. Only `x` and `out` are always arrays.
HostLaunch = Callable[..., None]

_CONV_LATE = "x", "bias", "out", "x_blocks"
_LATE = "norm", "gates", "residual", *_CONV_LATE
_PARAMS_BYTES = len(pack_params(NO_GEMM_PARAMS))
_SMALL_SCRATCH = 4 << 20  # bytes that are not worth saving
_CONV_TASKS_PER_THREAD = 4  # each has a stage of its own


class Gemm(NamedTuple):
    """A plan, compiled for one matrix: its two phases' entry points, and their params."""

    plan: CpuPlan
    pack_x: Address
    multiply: Address
    params: GemmParams
    x_block_bytes: int
    gap: int

    @staticmethod
    def of(matrix: HostMatrix, plan: CpuPlan, bias: View | None, fusion: Fusion) -> "Gemm":
        scheme, problem, isa = plan.scheme, plan.problem, matrix.isa
        nest: Callable[..., Task]
        if levels := plan.activations == "int8" and scheme.codes(plan.field).as_bytes:
            nest, dot, unit = loops.multiply_int8, Dot.of(isa, scheme), levels.unit * scheme.unit
        else:
            nest = loops.multiply_k_grouped if problem.is_k_grouped else loops.multiply_float
            nest, dot, unit = loops.multiply_transposed if problem.transposed else nest, None, 1.0
        x_block, mr = XBlock.of(scheme, dot), tile_size(plan, "registers", M)
        function, eps = fusion
        return Gemm(
            plan,
            compiled(pack_x_panels, NO_GEMM_PARAMS, x_block, mr, dot, unit, eps is not None),
            compiled(nest, NO_GEMM_PARAMS, scheme, plan.field, isa, mr, plan.mr.fused),
            _gemm_params(matrix, plan, bias)._replace(
                function=compiled(apply_function, (), function, isa.nr) if function else 0,
                eps_bits=int(np.float64(eps or 0).view(np.int64)),
            ),
            x_block.nbytes,
            matrix.gap,
        )

    def shares_tasks_with(self, other: "Gemm") -> bool:
        """Whether the two read `x` packed alike, and cut the result into the same tiles."""
        ours, theirs = (
            (one.pack_x, one.gap, one.plan.problem, one.plan.mr, one.plan.partitioning)
            for one in (self, other)
        )
        return ours == theirs


def _gemm_params(matrix: HostMatrix, plan: CpuPlan, bias: View | None) -> GemmParams:
    has_bias_for_each = bias is not None and len(bias.shape) == 2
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
    """Runs some of a schedule's M blocks.

    With a `gate`, each task first writes the gate's values to its tile of `out`. Its second
    product then finds them there, still in cache.
    """

    def __init__(self, gemm: Gemm, gate: Gemm | None, work: Schedule, blocks: range) -> None:
        plan, (first, limit) = gemm.plan, work.x_block_starts[[blocks.start, blocks.stop]].tolist()
        # The micro-kernels read a whole MR rows, even past a short last panel.
        self._scratch_bytes = (limit - first + plan.mr.staged) * gemm.x_block_bytes
        self._skipped_bytes = first * gemm.x_block_bytes
        x_panels = len(blocks) * gemm.params.panels_per_m_block
        pieces = pieces_per_x_panel(x_panels, (limit - first) * STRAND, plan.threads)
        fields: dict[str, Any] = {
            "m_blocks": address_of(work.m_blocks[blocks.start :]),
            "order": 0 if work.order is None else address_of(work.order),
            "sources": 0 if work.sources is None else address_of(work.sources),
            "pieces_per_x_panel": pieces,
        }
        self._work = work  # which owns the tables
        self._pack_params = late_packer(gemm.params._replace(**fields), _LATE)
        self._pack_gate_params = gate and late_packer(gate.params._replace(**fields), _LATE)
        multiply = Phase(Kernel(gemm.multiply), len(blocks) * gemm.params.n_blocks)
        if gate:
            multiply = Phase(Kernel(gate.multiply, _PARAMS_BYTES), multiply.tasks, multiply.kernel)
        pack = Phase(Kernel(gemm.pack_x), x_panels * pieces)
        self._phases = pack, multiply
        self._run = pool.prepared(self._phases, plan.threads)

    def parts(self) -> tuple[tuple[Phase, ...], bytes, int]:
        """For a caller in machine code: the phases, params with no arrays, and `x_blocks`' size."""
        return self._phases, self._pack_params(*[0] * len(_LATE)), self._scratch_bytes

    def run(
        self,
        x: np.ndarray,
        bias: np.ndarray | None,
        out: np.ndarray,
        table: Any,
        norm: np.ndarray | None = None,
        residual: np.ndarray | None = None,
        gates: np.ndarray | None = None,
    ) -> None:
        """`x` and `norm` may overlap `out`, since `x` is packed before anything is written."""
        x_blocks, out_at = np.empty(self._scratch_bytes, np.uint8), address_of(out)
        bias_at = residual_at = 0
        if bias is not None:
            bias_at = address_of(bias)
            if out_at - bias.nbytes < bias_at < out_at + out.nbytes:
                bias_at = address_of(bias := bias.copy())
        if residual is not None:
            residual_at = address_of(residual)
            is_read_in_time = residual_at == out_at and not self._pack_gate_params
            if abs(residual_at - out_at) < out.nbytes and not is_read_in_time:
                residual_at = address_of(residual := residual.copy())
        norm_at = 0 if norm is None else address_of(norm)
        x_blocks_at = address_of(x_blocks) - self._skipped_bytes
        gates_at, gate_params = 0 if gates is None else address_of(gates), b""
        if self._pack_gate_params:
            gates_at, gate_params = (
                out_at,
                self._pack_gate_params(0, 0, 0, 0, 0, out_at, x_blocks_at),
            )
        params = self._pack_params(
            norm_at, gates_at, residual_at, address_of(x), bias_at, out_at, x_blocks_at
        )
        self._run(params + gate_params)


def gemm_launch(gemm: Gemm, gate: Gemm | None = None) -> HostLaunch:
    """A `gate` must share its tasks."""
    plan = gemm.plan
    if plan.problem.grouping:
        return functools.partial(_run_grouped, gemm, gate)
    return whole_product(gemm, gate).run


def whole_product(gemm: Gemm, gate: Gemm | None = None) -> _Phases:
    """Of one that is not grouped."""
    return _Phases(gemm, gate, schedule(gemm.plan, gemm.gap), range(gemm.plan.grid.m_blocks))


def _run_grouped(
    gemm: Gemm,
    gate: Gemm | None,
    x: np.ndarray,
    bias: np.ndarray | None,
    out: np.ndarray,
    table: Any,
    norm: np.ndarray | None = None,
    residual: np.ndarray | None = None,
    gates: np.ndarray | None = None,
) -> None:
    """The M blocks depend on the table, so each call makes its own schedule."""

    def apart(array: Any) -> Any:
        return array.copy() if array is not None and np.may_share_memory(array, out) else array

    x, bias, norm, residual = map(apart, (x, bias, norm, residual))
    work = schedule(gemm.plan, gemm.gap, table)
    out.reshape(-1, gemm.params.n)[work.padding_rows] = 0
    # A row of `x` is packed again for each matrix that it meets. To bound the scratch, the
    # blocks run in waves that each pack about one copy of `x`.
    wave = work.x_block_starts[:-1] * gemm.x_block_bytes // max(x.nbytes, _SMALL_SCRATCH)
    limits = [0, *(np.flatnonzero(np.diff(wave)) + 1).tolist(), len(wave)]
    for blocks in itertools.starmap(range, itertools.pairwise(limits)):
        _Phases(gemm, gate, work, blocks).run(x, bias, out, table, norm, residual, gates)


class _Convolution:
    def __init__(self, matrix: HostMatrix, plan: CpuPlan, bias: View | None) -> None:
        geometry, tiles = plan.problem.convolution, plan.grid.m_blocks * plan.grid.n_blocks
        assert geometry is not None
        self._tables = im2col_tables(geometry, plan.out_tile)
        im2col = im2col_at(geometry, plan.out_tile, address_of(self._tables))
        self._threads, self._tasks = plan.threads, min(tiles, _CONV_TASKS_PER_THREAD * plan.threads)
        self._stage_bytes = self._tasks * conv.stage_bytes(im2col)
        options = plan.scheme, plan.field, matrix.isa, tile_size(plan, "registers", M)
        self._entry = compiled(conv.convolve, conv.NO_CONV_PARAMS, *options)
        params = _gemm_params(matrix, plan, bias)
        late = tuple(f"gemm.{field}" for field in _CONV_LATE)
        self._pack_params = late_packer(conv.ConvParams(im2col, tiles, self._tasks, params), late)

    def run(self, x: np.ndarray, bias: np.ndarray | None, out: np.ndarray, table: Any) -> None:
        stages = np.empty(self._stage_bytes + CACHE_LINE, np.uint8)
        aligned = round_up(address_of(stages), CACHE_LINE)
        bias_at = 0 if bias is None else address_of(bias)
        params = self._pack_params(address_of(x), bias_at, address_of(out), aligned)
        pool.run(self._entry, params, self._tasks, self._threads)


def conv_launch(matrix: HostMatrix, plan: CpuPlan, bias: View | None) -> HostLaunch:
    return _Convolution(matrix, plan, bias).run
