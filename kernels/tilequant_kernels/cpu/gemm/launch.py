"""The launch of a product on the CPU: list its segments, pack `x`, multiply."""

import itertools
import struct
from collections.abc import Callable

import numpy as np

from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.cpu.intrinsics.isa import ByteLevels, Dot
from tilequant_kernels.cpu.runtime import pool
from tilequant_kernels.cpu.runtime.loader import address_of, compiled, host_isa, pack_job
from tilequant_kernels.cpu.storage.layout import Panels
from tilequant_kernels.layout.counting import ceil_div
from tilequant_kernels.planning.conv_windows import window_at, window_tables
from tilequant_kernels.planning.plan import Plan

from . import loops, pack_x
from .conv import NO_CONVOLVING, convolve, stage_bytes
from .m_blocks import Schedule, schedule
from .pack_x import Record
from .params import NO_PRODUCT, Product
from .planning import pieces_per_strip

_SMALL_SCRATCH = 4 << 20  # bytes that are not worth saving
_NO_TABLE = np.zeros(0, np.int64)


class _Bound:
    """What every plan needs to fill in its job."""

    memory: object = None  # the weights' arrays, which must outlast a call on another thread
    _TAIL = struct.Struct("q" * len(Product._field_defaults))  # the fields from `x` on

    def __init__(self, panels: Panels, plan: Plan) -> None:
        self._problem, self._lanes = plan.problem, host_isa().panel_rows
        self._threads, self._task_rows, columns, self._patch = plan.tuning
        n, is_stacked = plan.problem.n, plan.problem.listing is not None
        straddles = is_stacked and n % self._lanes != 0  # a matrix may begin inside a panel
        self._segment_tasks = ceil_div(n + straddles * (self._lanes - 1), columns)
        head = Product(panels, n, plan.problem.k, self._segment_tasks, columns // self._lanes)
        self._head = pack_job(head)[: -self._TAIL.size]

    def _padded(self, bias: np.ndarray | None) -> tuple[np.ndarray | None, int, int]:
        """A copy that whole panels can be read from, its address, and its pitch."""
        if bias is None:
            return None, 0, 0
        room = np.zeros(bias.size + 2 * self._lanes, np.float32)
        room[self._lanes :][: bias.size] = bias.reshape(-1)
        return room, address_of(room) + 4 * self._lanes, self._problem.n * (bias.ndim - 1)


class HostProduct(_Bound):
    """A plan, compiled and bound to a matrix. Calling it costs little more than the kernels."""

    def __init__(self, panels: Panels, plan: Plan) -> None:
        super().__init__(panels, plan)
        scheme, field, isa, problem = plan.scheme, plan.field, host_isa(), plan.problem
        levels = ByteLevels.of(scheme, field) if plan.activations == "int8" else None
        if levels:
            make = loops.multiply_int8
            dot, unit = Dot.of(isa, scheme, levels), levels.unit * scheme.unit
        else:
            along = loops.multiply_part if problem.cuts_depth else loops.multiply_float
            make = loops.multiply_across if problem.across else along
            dot, unit = None, 1.0
        record, strip_rows = Record.of(scheme, dot), isa.heights(scheme, bool(levels)).staged
        self._pack = compiled(pack_x.pack_strips, NO_PRODUCT, record, strip_rows, dot, unit)
        self._multiply = compiled(make, NO_PRODUCT, scheme, field, isa)
        self._record_bytes, self._overrun = record.nbytes, strip_rows  # of a short last strip
        self._strips = ceil_div(self._task_rows, strip_rows)
        if plan.problem.listing is None:
            self._run_all = self._runner(self._schedule(_NO_TABLE).segments)

    def _schedule(self, table: np.ndarray) -> Schedule:
        return schedule(self._problem, table, self._task_rows)

    def from_host(
        self, x: np.ndarray, bias: np.ndarray | None, out: np.ndarray, table: np.ndarray = _NO_TABLE
    ) -> None:
        """`x` and `out` are contiguous float32 of the planned shapes. They may overlap."""
        if not out.size:
            return
        _bias, bias_address, bias_pitch = self._padded(bias)
        if self._problem.listing is None:
            self._run_all(x, out, bias_address, bias_pitch, 0, 0)
            return
        segments, order, sources, blanks = self._schedule(table)
        x = x.copy() if np.may_share_memory(x, out) else x
        out.reshape(-1, self._problem.n)[blanks] = 0
        for first, limit in itertools.pairwise([0, *self._waves(segments[:, -1], x.nbytes)]):
            run = self._runner(segments[first : limit + 1])
            run(x, out, bias_address, bias_pitch, address_of(order), address_of(sources))

    def _runner(self, segments: np.ndarray) -> Callable[..., None]:
        """Make `run(x, out, *more fields)`, for all of the segments but the last."""
        first_record, record_limit = (int(segments[at, -1]) for at in (0, -1))
        count, record_count = len(segments) - 1, record_limit - first_record
        start = first_record * self._record_bytes
        nbytes = (record_count + self._overrun) * self._record_bytes
        pieces = pieces_per_strip(count * self._strips, record_count * STRAND, self._threads)
        packing = pool.Phase(self._pack, count * self._strips * pieces)
        multiplying = pool.Phase(self._multiply, count * self._segment_tasks)
        run_phases = pool.prepared(packing, multiplying, self._threads)
        head, pack_tail, strips = self._head, self._TAIL.pack, self._strips

        def run(x: np.ndarray, out: np.ndarray, *fields: int) -> None:
            records = np.empty(nbytes, np.uint8)
            places = address_of(segments), address_of(records) - start, strips, pieces
            run_phases(head + pack_tail(address_of(x), address_of(out), *fields, *places))

        return run

    def _waves(self, starts: np.ndarray, x_bytes: int) -> list[int]:
        """A row of `x` is packed for each use, so segments go in waves of about one copy of it."""
        wave = starts[:-1] * self._record_bytes // max(x_bytes, _SMALL_SCRATCH)
        return [*(np.flatnonzero(np.diff(wave)) + 1).tolist(), len(wave)]


class HostConvolution(_Bound):
    def __init__(self, panels: Panels, plan: Plan) -> None:
        super().__init__(panels, plan)
        conv = plan.problem.convolution
        assert conv is not None
        self._tables = window_tables(conv, self._patch)
        window = window_at(conv, self._patch, address_of(self._tables))
        tiles = conv.patches(self._patch) * self._segment_tasks
        self._tasks = min(tiles, 4 * self._threads)
        self._stage_bytes = self._tasks * stage_bytes(window)
        self._rest = pack_job((window, tiles, self._tasks))
        options = plan.scheme, plan.field, host_isa()
        self._convolve = compiled(convolve, NO_CONVOLVING, *options)

    def from_host(self, x: np.ndarray, bias: np.ndarray | None, out: np.ndarray) -> None:
        stages, (_bias, *biasing) = np.empty(self._stage_bytes + 64, np.uint8), self._padded(bias)
        aligned = address_of(stages) + 63 & -64
        order = sources = segments = strips = pieces = 0  # a window finds the rows
        places = order, sources, segments, aligned, strips, pieces
        tail = self._TAIL.pack(address_of(x), address_of(out), *biasing, *places)
        pool.run(self._convolve, self._head + tail + self._rest, self._tasks, self._threads)
