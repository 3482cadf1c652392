"""Prepares a search on a GPU.

The tuned product takes a span of the vectors at a time, and writes to a workspace that stays in
L2. A kernel after it keeps the best. The product is float32 whatever the queries are, since scores
that were rounded to 16 bits would tie.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tilequant_kernels.cuda.gemm.copying import CopyingLaunch
from tilequant_kernels.cuda.gemm.launch import (
    DeviceLaunch,
    KernelOperands,
    gemm_params,
    prepare_gemm,
    splitting_launch,
)
from tilequant_kernels.cuda.gemm.params import NOTHING_FUSED
from tilequant_kernels.cuda.gemm.plan import CudaPlan
from tilequant_kernels.cuda.intrinsics.portable import FLOAT32, KINDS
from tilequant_kernels.cuda.runtime.current import runtime
from tilequant_kernels.cuda.runtime.kernel import LaunchShape
from tilequant_kernels.cuda.runtime.strided_copy import copy
from tilequant_kernels.cuda.runtime.workspace import Scratch, Workspace
from tilequant_kernels.cuda.storage import pack
from tilequant_kernels.cuda.storage.column_permutation import DeviceOrder
from tilequant_kernels.cuda.storage.dense_io import WARPS, Dense
from tilequant_kernels.cuda.storage.layout import TILE_N, rows_of
from tilequant_kernels.cuda.storage.matrix import DeviceMatrix
from tilequant_kernels.jit.params import Address
from tilequant_kernels.layout.counting import ceil_div, round_up
from tilequant_kernels.layout.numbers import F32
from tilequant_kernels.planning.search import DOT, METRICS, Planner, SearchProblem
from tilequant_kernels.storage.views import Operands, View

from .select import ROUND, SearchParams, TermParams, find_terms, merge_lists, scan_span

WORKSPACE_FLOATS = 4 << 20  # 16 MiB, which is under half the L2 of an A100 or an H100
WAVE_QUERIES = 512, 16384  # the fewest that are worth a pass over the vectors, and the most
_BLOCKS_PER_PROCESSOR = 4
_LISTS_PER_PART = 8  # a part has at least this many times `k` scores, or merging would cost more
_SPAN_LATE = "weights.codes", "weights.scales", "weights.factors"
_SCAN_LATE = "dots", "origin", "first", "limit", "lists", "query_terms", "row_terms"


class _Selection(NamedTuple):
    """What one call brings to the kernel that scans."""

    lists: Address
    query_terms: Address
    row_terms: Address


class _Wave:
    """Searches for as many queries as `x` has rows.

    Every span is as wide, and the last overlaps the one before it. So one plan serves them all, and
    equal vectors get equal scores wherever they lie.
    """

    def __init__(
        self,
        matrix: DeviceMatrix,
        order: DeviceOrder | None,
        planner: Planner,
        problem: SearchProblem,
        x: View,
        kind: int,
    ) -> None:
        gpu, height, n_tiles = matrix.gpu, x.shape[0], ceil_div(matrix.rows, TILE_N)
        spans = ceil_div(n_tiles, max(1, WORKSPACE_FLOATS // (height * TILE_N)))
        span = TILE_N * ceil_div(n_tiles, spans)
        useful_parts = span // max(ROUND, _LISTS_PER_PART * problem.k)
        parts = max(1, min(_BLOCKS_PER_PROCESSOR * gpu.processors // height, useful_parts))
        params = SearchParams(problem.metric, problem.k, parts, span, kind)
        self._dots_bytes, self._lists_bytes = 4 * height * span, 8 * height * parts * problem.k
        self._merge = runtime.launcher(gpu, merge_lists).prepare(
            params, ("lists", "scores", "indices"), LaunchShape(height)
        )
        scan = runtime.launcher(gpu, scan_span).prepare(
            params, _SCAN_LATE, LaunchShape(height * parts)
        )
        plan = planner(height, span)
        assert isinstance(plan, CudaPlan)
        prepare = functools.partial(_spans_launch, matrix, plan, scan)
        if plan.variant.dtype == "float32":  # on tensor cores
            prepare = functools.partial(splitting_launch, prepare, plan)
        operands = Operands(x, View.dense(0, (height, span), F32.dtype))
        self._scan_spans = CopyingLaunch(plan, operands, order, NOTHING_FUSED, prepare).run

    def run(
        self, x: Address, terms: tuple[Address, Address], space: Workspace, *results: Address
    ) -> None:
        with Scratch(space) as scratch:
            dots, lists = scratch.take(self._dots_bytes), scratch.take(self._lists_bytes)
            runtime.clear(lists, self._lists_bytes, space.stream)
            self._scan_spans(x, 0, dots, _Selection(lists, *terms), space)
            self._merge(space.stream, lists, *results)


def _spans_launch(
    matrix: DeviceMatrix, plan: CudaPlan, scan: Callable[..., None], operands: KernelOperands
) -> DeviceLaunch:
    """A product's launch that takes a `_Selection` for its table, so `x` is made ready once."""
    gemm = prepare_gemm(plan, gemm_params(matrix, plan, operands), _SPAN_LATE)
    width, spans = plan.problem.n, []
    for first in range(0, matrix.rows, width):
        origin = min(first, round_up(matrix.rows, TILE_N) - width)
        weights = rows_of(matrix.packed, matrix.scheme, origin, width)
        columns = origin, first, min(first + width, matrix.rows)
        spans.append(((weights.codes, weights.scales, weights.factors), columns))

    def launch(
        x: Address, bias: Address, dots: Address, selection: _Selection, space: Workspace
    ) -> None:
        for weights, columns in spans:
            gemm(space, x, bias, dots, *weights)
            scan(space.stream, dots, *columns, *selection)

    return launch


class DeviceSearch:
    """For queries that are laid out as `x` is, and scores of `dtype`."""

    def __init__(
        self,
        matrix: DeviceMatrix,
        order: DeviceOrder | None,
        planner: Planner,
        problem: SearchProblem,
        x: View,
        dtype: np.dtype,
    ) -> None:
        assert not matrix.gap  # only a stack has any
        fewest, most = WAVE_QUERIES
        self._x, self._is_dense = x, x.is_dense(F32.dtype)
        self._problem, self._score_bytes = problem, dtype.itemsize
        # A multiple of `fewest`, so that every wave's queries are aligned as the first's are.
        fitting = WORKSPACE_FLOATS // matrix.rows // fewest * fewest
        self._height, self._waves = min(problem.queries, most, max(fewest, fitting)), {}
        with runtime.using(matrix.device):
            for height in {self._height, problem.queries % self._height} - {0}:
                rows = View.dense(x.address * self._is_dense, (height, matrix.columns), F32.dtype)
                self._waves[height] = _Wave(matrix, order, planner, problem, rows, KINDS[dtype])

    def run(
        self, matrix: DeviceMatrix, x: Address, scores: Address, indices: Address, space: Workspace
    ) -> None:
        """`matrix` is not kept, since it keeps this."""
        queries, k, metric = self._problem
        query_terms = row_terms = 0
        with runtime.using(matrix.device), Scratch(space) as scratch:
            if not self._is_dense:
                dense = View.dense(scratch.take(4 * self._x.size), self._x.shape, F32.dtype)
                copy(matrix.gpu, self._x.at(x), dense, space.stream)
                x = dense.address
            if metric != DOT:
                row_terms, query_terms = (
                    _row_terms(matrix, metric, space),
                    scratch.take(4 * queries),
                )
                params = TermParams(metric, matrix.columns, x, query_terms)
                runtime.launcher(matrix.gpu, find_terms)(params, queries, space.stream)
            for first in range(0, queries, self._height):
                self._waves[min(self._height, queries - first)].run(
                    x + 4 * first * matrix.columns,
                    (query_terms and query_terms + 4 * first, row_terms),
                    space,
                    scores + self._score_bytes * first * k,
                    indices + 8 * first * k,
                )


class HostSearch:
    """For dense matrices in host memory, which it copies over."""

    def __init__(
        self,
        matrix: DeviceMatrix,
        order: DeviceOrder | None,
        planner: Planner,
        problem: SearchProblem,
    ) -> None:
        x = View.dense(0, (problem.queries, matrix.columns), F32.dtype)
        self._search = DeviceSearch(matrix, order, planner, problem, x, F32.dtype)

    def run(
        self, matrix: DeviceMatrix, x: np.ndarray, scores: np.ndarray, indices: np.ndarray
    ) -> None:
        with runtime.using(matrix.device), Scratch(space := Workspace()) as scratch:
            scores_at, indices_at = scratch.take(scores.nbytes), scratch.take(indices.nbytes)
            self._search.run(matrix, scratch.upload(x), scores_at, indices_at, space)
            runtime.download(scores_at, scores)
            runtime.download(indices_at, indices)


def _row_terms(matrix: DeviceMatrix, metric: int, space: Workspace) -> Address:
    """It decodes only the rows that no search has met, and waits, since any stream may follow."""
    kept, gpu = matrix.row_terms, matrix.gpu
    if (known := kept.known.get(metric, 0)) >= matrix.rows:
        return kept.memory[metric].address
    if runtime.is_capturing(space.stream):
        raise ValueError(
            f"topk: {METRICS[metric]} needs the vectors' norms, which a graph cannot keep. Make "
            "this call once before capturing it."
        )
    if metric not in kept.memory:
        kept.memory.setdefault(metric, runtime.allocate(4 * kept.capacity, unset=4 * kept.capacity))
    terms, start = kept.memory[metric].address, known // TILE_N * TILE_N
    height = min(
        matrix.rows - start, round_up(1 + WORKSPACE_FLOATS // (matrix.columns + 1), TILE_N)
    )
    decode = runtime.launcher(gpu, pack.read_values, matrix.scheme, FLOAT32)
    with Scratch(space) as scratch:
        vectors = scratch.take(4 * height * matrix.columns)
        for first in range(start, matrix.rows, height):
            band = rows_of(matrix.packed, matrix.scheme, first, min(height, matrix.rows - first))
            decode(
                pack.DequantizeParams(band, Dense(vectors, band.rows, band.columns)),
                ceil_div(ceil_div(band.rows, TILE_N) * band.k_tiles, WARPS),
                space.stream,
            )
            params = TermParams(metric, band.columns, vectors, terms + 4 * first)
            runtime.launcher(gpu, find_terms)(params, band.rows, space.stream)
    runtime.synchronize(space.stream)
    kept.known[metric] = matrix.rows
    return terms
