"""The kernels that pick each query's best rows. None knows a format, so each compiles once.

A worker has the product's own task write one tile of scores, and reads it while it is in cache.
For each query it keeps a heap of its best `k` keys, with the worst of them at the root.
"""

from typing import NamedTuple

import numpy as np
from numba.types import float32, float64, int32, int64

from tilequant_kernels.cpu.gemm.m_blocks import MBlock
from tilequant_kernels.cpu.gemm.params import NO_GEMM_PARAMS, GemmParams, m_block_at
from tilequant_kernels.cpu.gemm.planning import NC
from tilequant_kernels.cpu.intrinsics.njit import Task, inline, routine
from tilequant_kernels.cpu.intrinsics.primitives import Vec
from tilequant_kernels.cpu.intrinsics.vec import (
    above,
    convert,
    filled,
    fold,
    lane,
    largest,
    load,
    maximum,
    on_stack,
    store,
    view,
    zeros,
)
from tilequant_kernels.cpu.runtime.atomics import call_pointer, fetch_add
from tilequant_kernels.jit.params import Address, flatten, slots_of
from tilequant_kernels.planning.search import DOT, ranking

LANES = 16  # tiles and terms are read this many at a time, so each is followed by as many spares
_Run, _Doubles, _Merits = Vec(float32, LANES), Vec(float64, LANES), Vec(float32, NC)
_Float, _Word, _Double = Vec(float32, 1), Vec(int32, 1), Vec(float64, 1)
_LOWEST = np.float32(-np.inf)

_to_bits = inline(lambda value: lane(view(filled(_Float, value), int32), 0))
_from_bits = inline(lambda bits: lane(view(filled(_Word, bits), float32), 0))
term_of, merit_of, key_of, merit_in, result_of = ranking(inline, above, _to_bits, _from_bits)

# A worker's own copy of the product's params, and of an M block, which it aims at each tile.
_OwnParams, _OwnMBlock = Vec(int64, len(flatten(NO_GEMM_PARAMS))), Vec(int64, len(MBlock._fields))
_N, _M_BLOCKS, _OUT = (8 * slot for slot in slots_of(NO_GEMM_PARAMS, ("n", "m_blocks", "out")))
_POSITION, _N_START = (8 * slot for slot in slots_of(MBlock(0, 0), ("position", "n_start")))


class SearchParams(NamedTuple):
    """`gemm.out` has `tile_bytes` for each worker. The fields from `gemm.x` on are late.

    multiply               the entry point of the product's tasks
    tiles, claim           how many of those there are, and how many a worker takes at once
    tile_columns           of any but the last in a row
    claimed                an int64 count of the tiles taken, at first zero
    heaps                  int64 [workers, queries, k], at first zeros
    query_terms, row_terms float32, or null for the dot product
    scores, indices        float32 and int64 [queries, k]
    """

    multiply: Address = 0
    metric: int = 0
    k: int = 0
    queries: int = 0
    workers: int = 0
    tiles: int = 0
    claim: int = 0
    tile_columns: int = 0
    tile_bytes: int = 0
    gemm: GemmParams = NO_GEMM_PARAMS
    claimed: Address = 0
    heaps: Address = 0
    query_terms: Address = 0
    row_terms: Address = 0
    scores: Address = 0
    indices: Address = 0


@routine
def _replace_root(heap: Address, size: int, key: int) -> None:
    at = 0
    while 2 * at + 1 < size:
        child = 2 * at + 1
        if child + 1 < size:
            child += load(int64, heap + 8 * child + 8) < load(int64, heap + 8 * child)
        worse = load(int64, heap + 8 * child)
        if key < worse:
            break
        store(worse, heap + 8 * at)
        at = child
    store(key, heap + 8 * at)


@inline
def _offer(heap: Address, k: int, key: int) -> None:
    if key > load(int64, heap):
        _replace_root(heap, k, key)


@inline
def _scan_row(
    params: SearchParams, dots: Address, first: int, width: int, query: int, heap: Address
) -> None:
    """Offer a query's heap the `width` columns from `first` on."""
    merits, best = on_stack(_Merits), filled(_Run, _LOWEST)
    for at in range(0, width, LANES):
        run = load(_Run, dots + 4 * at)
        if params.metric != DOT:
            query_term = load(float32, params.query_terms + 4 * query)
            row_terms = load(_Run, params.row_terms + 4 * (first + at))
            run = merit_of(params.metric, run, query_term, row_terms)
        store(run, merits + 4 * at)
        best = maximum(run, best)
    # A worker meets columns in order, so a tie loses. Until the heap is full of numbers its root
    # is NaN, which these comparisons let everything past.
    worst = merit_in(load(int64, heap))
    if lane(largest(best), 0) <= worst:
        return
    for at in range(width):
        merit = load(float32, merits + 4 * at)
        if not merit <= worst:
            _offer(heap, params.k, key_of(merit, first + at))


def scan_tiles() -> Task:
    """A task is a worker. It claims tiles until none is left, so that its heaps see many."""

    @inline
    def scan(params: SearchParams, worker: int, scratch: Address) -> None:
        gemm, own_params, own_m_block = params.gemm, on_stack(_OwnParams), on_stack(_OwnMBlock)
        dots = gemm.out + worker * params.tile_bytes
        heaps = params.heaps + 8 * worker * params.queries * params.k
        store(gemm, own_params)
        store(own_m_block, own_params + _M_BLOCKS)
        store(dots, own_params + _OUT)
        start = fetch_add(params.claimed, params.claim)
        while start < params.tiles:
            for tile in range(start, min(start + params.claim, params.tiles)):
                number, n_block = divmod(tile, gemm.n_blocks)
                m_block, first = m_block_at(gemm, number), n_block * params.tile_columns
                width = min(params.tile_columns, gemm.n - first)
                # To the product, the tile is the whole result of one matrix of a stack.
                store(m_block, own_m_block)
                store(np.int64(0), own_m_block + _POSITION)
                store(first, own_m_block + _N_START)
                store(width, own_params + _N)
                call_pointer(params.multiply, own_params, 0, scratch)
                for row in range(m_block.rows):
                    query = m_block.position + row
                    heap = heaps + 8 * query * params.k
                    _scan_row(params, dots + 4 * row * width, first, width, query, heap)
            start = fetch_add(params.claimed, params.claim)

    return scan


def merge_heaps() -> Task:
    """A task offers all of a query's keys to the first worker's heap, then empties that."""

    @inline
    def merge(params: SearchParams, query: int) -> None:
        k, heap = params.k, params.heaps + 8 * query * params.k
        for worker in range(1, params.workers):
            for at in range(k):
                _offer(heap, k, load(int64, heap + 8 * (worker * params.queries * k + at)))
        for place in range(k - 1, -1, -1):
            score, column = result_of(params.metric, load(int64, heap))
            store(score, params.scores + 4 * (query * k + place))
            store(column, params.indices + 8 * (query * k + place))
            _replace_root(heap, place, load(int64, heap + 8 * place))

    return merge


class TermParams(NamedTuple):
    """`vectors` are dense rows of float32."""

    metric: int = 0
    columns: int = 0
    vectors: Address = 0
    terms: Address = 0


def find_terms() -> Task:
    """A task takes a row. It sums in float64, where no square overflows or underflows."""

    @inline
    def find(params: TermParams, row: int) -> None:
        vector, sums = params.vectors + 4 * row * params.columns, zeros(_Doubles)
        whole = params.columns // LANES * LANES
        for column in range(0, whole, LANES):
            run = convert(load(_Run, vector + 4 * column), float64)
            sums += run * run
        squares = lane(fold(sums, _Double), 0)
        for column in range(whole, params.columns):
            value = np.float64(load(float32, vector + 4 * column))
            squares += value * value
        store(term_of(params.metric, squares), params.terms + 4 * row)

    return find
