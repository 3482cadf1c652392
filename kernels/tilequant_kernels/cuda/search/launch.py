"""Prepares a search on a GPU. A query's best `k` vectors lie in its best `k` tiles, and so:

1. The tuned product keeps each tile's greatest merit, for a span of the vectors at a time.
2. `select.py` lists each query's best tiles.
3. `rescore.py` scores the vectors in those, and `select.py` picks the best again.

So the product's time does not depend on the order of the scores, as it would with a running bound.
"""

import functools
from collections.abc import Callable

import numpy as np

from tilequant_kernels.cuda.gemm.configs import Steps
from tilequant_kernels.cuda.gemm.copying import Rows
from tilequant_kernels.cuda.gemm.launch import (
    DeviceLaunch,
    KernelOperands,
    gemm_params,
    prepare_gemm,
    splitting_launch,
)
from tilequant_kernels.cuda.gemm.params import NOTHING_FUSED
from tilequant_kernels.cuda.gemm.plan import CudaPlan
from tilequant_kernels.cuda.gemm.planning import plan_product
from tilequant_kernels.cuda.intrinsics.portable import KINDS
from tilequant_kernels.cuda.runtime.current import runtime
from tilequant_kernels.cuda.runtime.kernel import LaunchShape
from tilequant_kernels.cuda.runtime.workspace import Scratch, Workspace
from tilequant_kernels.cuda.storage.column_permutation import DeviceOrder
from tilequant_kernels.cuda.storage.layout import TILE_N, rows_of
from tilequant_kernels.cuda.storage.matrix import DeviceMatrix
from tilequant_kernels.jit.params import Address
from tilequant_kernels.layout.counting import ceil_div
from tilequant_kernels.layout.numbers import F32, as_dtype
from tilequant_kernels.planning.plan import Plan
from tilequant_kernels.planning.search import DOT, METRICS, Planner, SearchProblem
from tilequant_kernels.storage.views import View

from . import norms
from .rescore import RescoreParams, rescore_tiles
from .select import ROUND, SearchParams, merge_lists, pick_best, scan_span

WORKSPACE_FLOATS = 4 << 20  # 16 MiB, which is under half the L2 of an A100 or an H100
KEY_BYTES = 64 << 20  # for the vectors that are scored again, unless eight queries need more
WAVE_QUERIES = 512, 16384  # the fewest that are worth a pass over the vectors, and the most
_BLOCKS_PER_PROCESSOR = 4
_LISTS_PER_PART = 8  # a part has at least this many times `k` tiles, or merging would cost more
_SPAN_LATE = "n", "weights.codes", "weights.scales", "weights.factors"
_SCAN_LATE = "maxima", "lists", "origin", "first", "limit"
_RESCORE_LATE = "x", "shortlists", "keys", "query_terms", "row_terms"


def _choosing_dtype(matrix: DeviceMatrix, given: np.dtype, may_round: bool, metric: int) -> str:
    """Of the product that chooses the tiles. The 16-bit kernels are several times the faster.

    But they round weights that have group scales. A dot product then errs as `matmul` does, while a
    distance would lose a vector among its near copies, since the norms are not rounded alike.
    """
    scheme, flags = matrix.scheme, matrix.range_flags
    keeps_weights = not scheme.group_scales and scheme.codes().fits_bfloat16
    if flags.non_finite or flags.extreme:  # then only float32 finds the NaN that rescoring will
        return "float32"
    if given == F32.dtype:
        return "bfloat16" if may_round and keeps_weights else "float32"
    return given.name if keeps_weights or metric == DOT else "float32"


def _search_plan(product: Plan, matrix: DeviceMatrix, given: np.dtype, metric: int) -> CudaPlan:
    assert isinstance(product, CudaPlan)
    dtype = _choosing_dtype(matrix, given, bool(product.x_type), metric)
    problem, steps = product.problem._replace(dtype=dtype), Steps(metric=METRICS[metric])
    flags = matrix.range_flags
    return plan_product(product.device, product.scheme, product.field, problem, flags, None, steps)


def _spans_launch(
    matrix: DeviceMatrix, plan: CudaPlan, scan: Callable[..., None], operands: KernelOperands
) -> DeviceLaunch:
    """Multiplies and scans every span. It stands for one product, so that `x` is split only once.

    So the terms, the maxima and the lists come in the places of the bias, the result and the table.

    Every span is as wide, and the last overlaps the one before it. So one plan serves them all, and
    equal vectors get equal merits wherever they lie.
    """
    gemm = prepare_gemm(plan, gemm_params(matrix, plan, operands), _SPAN_LATE)
    tiles, width, spans = ceil_div(matrix.rows, TILE_N), plan.problem.n // TILE_N, []
    for first in range(0, tiles, width):
        origin = min(first, tiles - width)
        rows = min(plan.problem.n, matrix.rows - origin * TILE_N)
        span = rows_of(matrix.packed, matrix.scheme, origin * TILE_N, rows)
        spans.append(((rows, span.codes, span.scales, span.factors), origin, first))

    def launch(
        x: Address, terms: Address, maxima: Address, lists: Address, space: Workspace
    ) -> None:
        for weights, origin, first in spans:
            gemm(space, x, terms and terms + 4 * TILE_N * origin, maxima, *weights)
            scan(space.stream, maxima, lists, origin, first, origin + width)

    return launch


class _Wave:
    """Searches for as many queries as `x` has rows."""

    def __init__(
        self, matrix: DeviceMatrix, planner: Planner, problem: SearchProblem, x: View
    ) -> None:
        gpu, (height, columns), (_, k, metric) = matrix.gpu, x.shape, problem
        n_tiles, kind = ceil_div(matrix.rows, TILE_N), KINDS[x.dtype]
        span = ceil_div(n_tiles, ceil_div(n_tiles, max(1, WORKSPACE_FLOATS // height)))
        kept, useful_parts = min(k, n_tiles), span // max(ROUND, _LISTS_PER_PART * k)
        parts = max(1, min(_BLOCKS_PER_PROCESSOR * gpu.processors // height, useful_parts))
        of_tiles = SearchParams(metric, kept, height, kept * parts, parts)
        of_vectors = SearchParams(metric, k, height, k + TILE_N * kept, kind=kind)
        # Scratch: | each query's best vectors, then its candidates | its best tiles | maxima |
        self._shortlists_at = 8 * height * of_vectors.pitch
        self._maxima_at = self._shortlists_at + 8 * height * of_tiles.pitch
        self._nbytes = self._maxima_at + 4 * height * span
        self._gpu, self._k = gpu, k

        plan = _search_plan(planner(height, TILE_N * span), matrix, x.dtype, metric)
        scan = runtime.launcher(gpu, scan_span).prepare(
            of_tiles, _SCAN_LATE, LaunchShape(height * parts)
        )
        prepare = functools.partial(_spans_launch, matrix, plan, scan)
        if plan.variant.dtype == "float32":  # on tensor cores
            prepare = functools.partial(splitting_launch, prepare, plan)
        self._x = Rows.of(x, columns, as_dtype(plan.problem.dtype), alignment=16, must_copy=False)
        operands = KernelOperands(height, self._x.used_pitch, height, None, None, NOTHING_FUSED)
        self._scan_spans = prepare(operands)

        by_query, self._merge = LaunchShape(height), None
        if parts > 1:
            self._merge = runtime.launcher(gpu, merge_lists).prepare(of_tiles, ("lists",), by_query)
        self._pick = runtime.launcher(gpu, pick_best).prepare(
            of_vectors, ("lists", "scores", "indices"), by_query
        )
        pitches = x.strides[0] // x.dtype.itemsize, of_tiles.pitch, of_vectors.pitch
        self._rescore = runtime.launcher(gpu, rescore_tiles, plan.scheme, plan.field, kind).prepare(
            RescoreParams(matrix.packed, metric, kept, *pitches),
            _RESCORE_LATE,
            LaunchShape(height * kept),
        )

    def run(
        self, x: Address, terms: tuple[Address, Address], space: Workspace, *results: Address
    ) -> None:
        stream, (_, row_terms) = space.stream, terms
        with Scratch(space) as scratch:
            best = scratch.take(self._nbytes)
            candidates, shortlists = best + 8 * self._k, best + self._shortlists_at
            queries = self._x.usable(self._gpu, x, scratch, picks=0)
            self._scan_spans(queries, row_terms, best + self._maxima_at, shortlists, space)
            if self._merge:
                self._merge(stream, shortlists)
            self._rescore(stream, x, shortlists, candidates, *terms)
            self._pick(stream, best, *results)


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
        (fewest, most), (queries, k, metric), columns = WAVE_QUERIES, problem, matrix.columns
        self._problem, self._order = problem, order
        self._x = Rows.of(x, columns, dtype, alignment=1, must_copy=bool(order))
        pitch, address = self._x.used_pitch, 0 if self._x.pitch is None else x.address
        self._strides = pitch * dtype.itemsize, dtype.itemsize
        # Multiples of eight, so that every wave's queries are aligned as the first's are.
        by_maxima = max(fewest, WORKSPACE_FLOATS // ceil_div(matrix.rows, TILE_N) // 8 * 8)
        by_keys = max(8, KEY_BYTES // (8 * (k + min(TILE_N * k, matrix.rows))) // 8 * 8)
        self._height, self._waves = min(queries, most, by_maxima, by_keys), {}
        with runtime.using(matrix.device):
            for height in {self._height, queries % self._height} - {0}:
                rows = View(address, (height, columns), self._strides, dtype)
                self._waves[height] = _Wave(matrix, planner, problem, rows)
            if metric != DOT:
                self._find_terms = runtime.launcher(matrix.gpu, norms.find_terms).prepare(
                    norms.TermParams(metric, columns, pitch, KINDS[dtype]),
                    ("vectors", "terms"),
                    LaunchShape(queries),
                )

    def run(
        self, matrix: DeviceMatrix, x: Address, scores: Address, indices: Address, space: Workspace
    ) -> None:
        """`matrix` is not kept, since it keeps this."""
        (queries, k, metric), (row_bytes, score_bytes) = self._problem, self._strides
        query_terms = row_terms = 0
        with runtime.using(matrix.device), Scratch(space) as scratch:
            x = self._x.usable(matrix.gpu, x, scratch, self._order.columns_at if self._order else 0)
            if metric != DOT:
                row_terms = norms.row_terms(matrix, metric, space)
                self._find_terms(space.stream, x, query_terms := scratch.take(4 * queries))
            for first in range(0, queries, self._height):
                self._waves[min(self._height, queries - first)].run(
                    x + first * row_bytes,
                    (query_terms and query_terms + 4 * first, row_terms),
                    space,
                    scores + score_bytes * first * k,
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
