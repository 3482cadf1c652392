"""The launch of a product on the CPU: list its segments, pack `x`, multiply."""

import itertools
import struct
from collections.abc import Callable

import numpy as np

from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.cpu.intrinsics.isa import Dot
from tilequant_kernels.cpu.runtime import pool
from tilequant_kernels.cpu.runtime.loader import address_of, compiled, host_isa, pack_params
from tilequant_kernels.cpu.storage.layout import PackedWeights
from tilequant_kernels.layout.counting import ceil_div
from tilequant_kernels.planning.conv_windows import im2col_at, im2col_tables
from tilequant_kernels.planning.plan import Plan

from . import loops, pack_x
from .conv import NO_CONV_PARAMS, convolve, stage_bytes
from .m_blocks import Schedule, schedule
from .pack_x import XBlock
from .params import NO_GEMM_PARAMS, GemmParams
from .planning import pieces_per_x_panel

_SMALL_SCRATCH = 4 << 20  # bytes that are not worth saving
_NO_TABLE = np.zeros(0, np.int64)


class _Bound:
    """What every plan needs to fill in its job."""

    memory: object = None  # the weights' arrays, which must outlast a call on another thread
    _TAIL = struct.Struct("q" * len(GemmParams._field_defaults))  # the fields from `x` on

    def __init__(self, panels: PackedWeights, plan: Plan) -> None:
        self._problem, self._nr = plan.problem, host_isa().nr
        self._threads, self._task_rows, columns, self._out_tile = plan.tuning
        n, is_stacked = plan.problem.n, plan.problem.grouping is not None
        straddles = is_stacked and n % self._nr != 0  # a matrix may begin inside a panel
        self._n_blocks = ceil_div(n + straddles * (self._nr - 1), columns)
        head = GemmParams(panels, n, plan.problem.k, self._n_blocks, columns // self._nr)
        self._head = pack_params(head)[: -self._TAIL.size]

    def _padded(self, bias: np.ndarray | None) -> tuple[np.ndarray | None, int, int]:
        """A copy that whole panels can be read from, its address, and its pitch."""
        if bias is None:
            return None, 0, 0
        room = np.zeros(bias.size + 2 * self._nr, np.float32)
        room[self._nr :][: bias.size] = bias.reshape(-1)
        return room, address_of(room) + 4 * self._nr, self._problem.n * (bias.ndim - 1)


class HostProduct(_Bound):
    """A plan, compiled and bound to a matrix. Calling it costs little more than the kernels."""

    def __init__(self, panels: PackedWeights, plan: Plan) -> None:
        super().__init__(panels, plan)
        scheme, field, isa, problem = plan.scheme, plan.field, host_isa(), plan.problem
        levels = scheme.codes(field).as_bytes if plan.activations == "int8" else None
        if levels:
            make = loops.multiply_int8
            dot, unit = Dot.of(isa, scheme), levels.unit * scheme.unit
        else:
            along = loops.multiply_k_grouped if problem.is_k_grouped else loops.multiply_float
            make = loops.multiply_transposed if problem.transposed else along
            dot, unit = None, 1.0
        x_block, mr = XBlock.of(scheme, dot), isa.mr_choices(scheme, bool(levels)).staged
        self._pack = compiled(pack_x.pack_x_panels, NO_GEMM_PARAMS, x_block, mr, dot, unit)
        self._multiply = compiled(make, NO_GEMM_PARAMS, scheme, field, isa)
        self._x_block_bytes, self._overrun = x_block.nbytes, mr  # of a short last strip
        self._x_panels = ceil_div(self._task_rows, mr)
        if plan.problem.grouping is None:
            self._run_all = self._runner(self._schedule(_NO_TABLE).m_blocks)

    def _schedule(self, table: np.ndarray) -> Schedule:
        return schedule(self._problem, table, self._task_rows)

    def from_host(
        self, x: np.ndarray, bias: np.ndarray | None, out: np.ndarray, table: np.ndarray = _NO_TABLE
    ) -> None:
        """`x` and `out` are contiguous float32 of the planned shapes. They may overlap."""
        if not out.size:
            return
        _bias, bias_address, bias_pitch = self._padded(bias)
        if self._problem.grouping is None:
            self._run_all(x, out, bias_address, bias_pitch, 0, 0)
            return
        m_blocks, order, sources, blanks = self._schedule(table)
        x = x.copy() if np.may_share_memory(x, out) else x
        out.reshape(-1, self._problem.n)[blanks] = 0
        for first, limit in itertools.pairwise([0, *self._waves(m_blocks[:, -1], x.nbytes)]):
            run = self._runner(m_blocks[first : limit + 1])
            run(x, out, bias_address, bias_pitch, address_of(order), address_of(sources))

    def _runner(self, m_blocks: np.ndarray) -> Callable[..., None]:
        """Make `run(x, out, *more fields)`, for all of the segments but the last."""
        first_x_block, x_block_limit = (int(m_blocks[at, -1]) for at in (0, -1))
        count, x_block_count = len(m_blocks) - 1, x_block_limit - first_x_block
        start = first_x_block * self._x_block_bytes
        nbytes = (x_block_count + self._overrun) * self._x_block_bytes
        pieces = pieces_per_x_panel(count * self._x_panels, x_block_count * STRAND, self._threads)
        packing = pool.Phase(self._pack, count * self._x_panels * pieces)
        multiplying = pool.Phase(self._multiply, count * self._n_blocks)
        run_phases = pool.prepared(packing, multiplying, self._threads)
        head, pack_tail, x_panels = self._head, self._TAIL.pack, self._x_panels

        def run(x: np.ndarray, out: np.ndarray, *fields: int) -> None:
            x_blocks = np.empty(nbytes, np.uint8)
            places = address_of(m_blocks), address_of(x_blocks) - start, x_panels, pieces
            run_phases(head + pack_tail(address_of(x), address_of(out), *fields, *places))

        return run

    def _waves(self, starts: np.ndarray, x_bytes: int) -> list[int]:
        """A row of `x` is packed for each use, so segments go in waves of about one copy of it."""
        wave = starts[:-1] * self._x_block_bytes // max(x_bytes, _SMALL_SCRATCH)
        return [*(np.flatnonzero(np.diff(wave)) + 1).tolist(), len(wave)]


class HostConvolution(_Bound):
    def __init__(self, panels: PackedWeights, plan: Plan) -> None:
        super().__init__(panels, plan)
        conv = plan.problem.convolution
        assert conv is not None
        self._tables = im2col_tables(conv, self._out_tile)
        im2col = im2col_at(conv, self._out_tile, address_of(self._tables))
        tiles = conv.out_tiles(self._out_tile) * self._n_blocks
        self._tasks = min(tiles, 4 * self._threads)
        self._stage_bytes = self._tasks * stage_bytes(im2col)
        self._rest = pack_params((im2col, tiles, self._tasks))
        options = plan.scheme, plan.field, host_isa()
        self._convolve = compiled(convolve, NO_CONV_PARAMS, *options)

    def from_host(self, x: np.ndarray, bias: np.ndarray | None, out: np.ndarray) -> None:
        stages, (_bias, *biasing) = np.empty(self._stage_bytes + 64, np.uint8), self._padded(bias)
        aligned = address_of(stages) + 63 & -64
        order = sources = m_blocks = x_panels = pieces = 0  # a window finds the rows
        places = order, sources, m_blocks, aligned, x_panels, pieces
        tail = self._TAIL.pack(address_of(x), address_of(out), *biasing, *places)
        pool.run(self._convolve, self._head + tail + self._rest, self._tasks, self._threads)
