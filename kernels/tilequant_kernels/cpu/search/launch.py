"""Prepares a search on the CPU. It is three phases: pack the queries, scan, and merge."""

import numpy as np

from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.cpu.gemm.launch import Gemm
from tilequant_kernels.cpu.gemm.m_blocks import schedule
from tilequant_kernels.cpu.gemm.plan import CpuPlan
from tilequant_kernels.cpu.gemm.planning import (
    MC,
    SMALLEST_TASK,
    TASKS_PER_THREAD,
    pieces_per_x_panel,
)
from tilequant_kernels.cpu.runtime import pool, thread_count
from tilequant_kernels.cpu.runtime.loader import address_of, compiled, pack_params
from tilequant_kernels.cpu.runtime.scheduler import Kernel, Phase
from tilequant_kernels.cpu.storage.layout import CACHE_LINE
from tilequant_kernels.cpu.storage.matrix import HostMatrix
from tilequant_kernels.jit.params import Address, late_packer, slots_of
from tilequant_kernels.layout.axes import M, N
from tilequant_kernels.layout.counting import ceil_div, round_up
from tilequant_kernels.planning.plan import tile_size
from tilequant_kernels.planning.problem import Fusion
from tilequant_kernels.planning.search import DOT, Planner, SearchProblem
from tilequant_kernels.storage.base import bands
from tilequant_kernels.storage.column_permutation import ColumnOrder

from .select import LANES, SearchParams, TermParams, find_terms, merge_heaps, scan_tiles

_LATE = (
    "gemm.x", "gemm.bias", "gemm.out", "gemm.x_blocks",
    "claimed", "heaps", "query_terms", "row_terms", "scores", "indices",
)  # fmt: skip
_GEMM_OFFSET = 8 * slots_of(SearchParams(), ("gemm",))[0]
_LONGEST_CLAIM = 32  # tiles: enough of each stream of weights for the prefetcher to follow
_WAVE_NUMBERS = 1 << 20  # of the packed queries, and of one worker's heaps
_WAVE_WORK = 1 << 36  # multiplications between two chances for Ctrl-C
_BAND_VALUES = 1 << 18  # decoded at once for their norms, which then find them in cache


class _Wave:
    """Searches for as many queries as its plan has rows."""

    def __init__(self, matrix: HostMatrix, plan: CpuPlan, problem: SearchProblem) -> None:
        gemm, self._work = Gemm.of(matrix, plan, None, Fusion()), schedule(plan, 0)
        x_blocks, grid = int(self._work.x_block_starts[-1]), plan.grid
        x_panels, tiles = (
            grid.m_blocks * gemm.params.panels_per_m_block,
            grid.m_blocks * grid.n_blocks,
        )
        pieces = pieces_per_x_panel(x_panels, x_blocks * STRAND, plan.threads)
        workers, columns = min(plan.threads, tiles), tile_size(plan, "task", N)
        tile_bytes = round_up(4 * (tile_size(plan, "task", M) * columns + LANES), CACHE_LINE)
        params = SearchParams(
            gemm.multiply,
            problem.metric,
            problem.k,
            plan.problem.m,
            workers,
            tiles,
            min(ceil_div(tiles, TASKS_PER_THREAD * workers), _LONGEST_CLAIM),
            columns,
            tile_bytes,
            gemm.params._replace(
                m_blocks=address_of(self._work.m_blocks), pieces_per_x_panel=pieces
            ),
        )
        self._pack_params, self._keys = (
            late_packer(params, _LATE),
            workers * plan.problem.m * problem.k,
        )
        self._tiles_bytes = workers * tile_bytes
        # The micro-kernels read a whole MR rows, even past a short last panel.
        self._x_bytes = (x_blocks + plan.mr.staged) * gemm.x_block_bytes
        phases = [
            Phase(Kernel(gemm.pack_x, _GEMM_OFFSET), x_panels * pieces),
            Phase(Kernel(compiled(scan_tiles, SearchParams())), workers),
            Phase(Kernel(compiled(merge_heaps, SearchParams())), plan.problem.m),
        ]
        self._run = pool.prepared(phases, plan.threads)

    def run(self, x: np.ndarray, terms: tuple[Address, Address], *results: np.ndarray) -> None:
        scratch = np.empty(CACHE_LINE + self._tiles_bytes + self._x_bytes, np.uint8)
        claimed, heaps = np.zeros(1, np.int64), np.zeros(self._keys, np.int64)
        tiles = round_up(address_of(scratch), CACHE_LINE)
        product = address_of(x), 0, tiles, tiles + self._tiles_bytes
        selection = address_of(claimed), address_of(heaps), *terms, *map(address_of, results)
        self._run(self._pack_params(*product, *selection))


class HostSearch:
    """Takes the queries in waves, whose height does not depend on the threads."""

    def __init__(
        self,
        matrix: HostMatrix,
        order: ColumnOrder | None,
        planner: Planner,
        problem: SearchProblem,
    ) -> None:
        assert not matrix.gap  # only a stack has any
        columns = max(matrix.columns, 1)
        by_memory = max(1, _WAVE_NUMBERS // max(problem.k, columns))
        by_time = max(MC, _WAVE_WORK // (matrix.rows * columns))
        self._height, self._waves = min(problem.queries, by_memory, by_time), {}
        self._order, self._metric = order, problem.metric
        for height in {self._height, problem.queries % self._height} - {0}:
            plan = planner(height, matrix.rows)
            assert isinstance(plan, CpuPlan)
            matrix.fact.require_problem(plan.scheme, plan.problem)
            self._waves[height] = _Wave(matrix, plan, problem)

    def run(
        self, matrix: HostMatrix, x: np.ndarray, scores: np.ndarray, indices: np.ndarray
    ) -> None:
        """For dense matrices. `matrix` is not kept, since it keeps this."""
        if self._order:
            x = x.take(self._order.columns, axis=-1)
        for first in range(0, len(x), self._height):
            wave, terms = slice(first, first + self._height), (0, 0)
            queries = x[wave]
            if self._metric != DOT:
                _find_terms(self._metric, queries, own := np.empty(len(queries), np.float32))
                terms = address_of(own), _row_terms(matrix, self._metric)
            self._waves[len(queries)].run(queries, terms, scores[wave], indices[wave])


def _find_terms(metric: int, vectors: np.ndarray, terms: np.ndarray) -> None:
    params = TermParams(metric, vectors.shape[1], address_of(vectors), address_of(terms))
    threads = min(thread_count.count, 1 + vectors.size // SMALLEST_TASK)
    pool.run(compiled(find_terms, TermParams()), pack_params(params), len(vectors), threads)


def _row_terms(matrix: HostMatrix, metric: int) -> Address:
    """It decodes only the rows that no earlier search has met."""
    kept = matrix.row_terms
    if metric not in kept.memory:
        kept.memory.setdefault(metric, np.zeros(kept.capacity + LANES, np.float32))
    terms, known = kept.memory[metric], kept.known.get(metric, 0)
    if known < matrix.rows:
        for band in bands(matrix.rows - known, matrix.columns, most=_BAND_VALUES):
            rows = known + np.arange(band.start, band.stop)
            matrix.pick(rows, vectors := np.empty((len(rows), matrix.columns), np.float32))
            _find_terms(metric, vectors, terms[rows[0] :])
        kept.known[metric] = matrix.rows
    return address_of(terms)
