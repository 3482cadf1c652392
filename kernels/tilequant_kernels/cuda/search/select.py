"""The kernels that pick each query's best keys. None knows a format, and the simulator runs them.

A thread block owns a list of `k` keys in global memory, best first. It takes candidates a round at
a time, and gathers those that beat the list's last. When they fill a round, it sorts them in.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from tilequant_kernels.cuda.intrinsics.isa import SIMULATED
from tilequant_kernels.cuda.intrinsics.portable import (
    BASIC_OPS,
    device,
    load,
    pdl_waiter,
    registers,
    store,
    store_float,
)
from tilequant_kernels.cuda.runtime.kernel import Kernel
from tilequant_kernels.jit.casts import i32, i64
from tilequant_kernels.jit.params import Address
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.target import Device
from tilequant_kernels.planning.search import ranking

THREADS = 4 if SIMULATED else 256  # so few that the simulator's small tests take several rounds
_EACH = 4  # the loads that a thread has in flight
ROUND = _EACH * THREADS
_ROOM, _NO_KEYS = 2 * ROUND, (0,) * _EACH

term_of, merit_of, key_of, _, result_of = ranking(
    device, BASIC_OPS.above, BASIC_OPS.to_bits, BASIC_OPS.from_bits
)


class SearchParams(NamedTuple):
    """`lists` is int64 [queries, pitch]. Each part of a query has `k` of those keys, in turn.

    For `scan_span`:
      maxima           float32 [tiles, queries], for the tiles from `origin` on
      first, limit     the tiles to offer. Lists begin anew at tile 0.
      parts            the thread blocks that share a query
    For `pick_best`:
      scores, indices  [queries, k], of floats of a `kind` and of int64
    """

    metric: int = 0
    k: int = 0
    queries: int = 0
    pitch: int = 0
    parts: int = 0
    kind: int = 0
    lists: Address = 0
    maxima: Address = 0
    origin: int = 0
    first: int = 0
    limit: int = 0
    scores: Address = 0
    indices: Address = 0


def _counter(key_at: Callable[[Any, int], int]) -> Callable[[Any, int, int], int]:
    @device
    def count_better(keys: Any, size: int, key: int) -> int:
        """By bisection."""
        low, high = i64(0), i64(size)
        while low < high:
            middle = (low + high) >> 1
            if key_at(keys, middle) > key:
                low = middle + 1
            else:
                high = middle
        return low

    return count_better


_better_in_list = _counter(device(lambda keys, at: load(np.int64, keys + 8 * at)))
_better_in_shared = _counter(device(lambda keys, at: keys[at]))


@device
def _sort(keys: Any, count: int) -> None:
    """Best first. Every step of this bitonic network orders a pair so, and it needs no padding.

    The whole block calls it, as it does `_insert`.
    """
    run = i32(2)
    while run < 2 * count:
        step, partner = i32(run >> 1), i32(run - 1)  # the first step mirrors each run
        while step:
            pair = i32(cuda.threadIdx.x)
            while 2 * pair < count + step:
                low = i32(2 * pair - (pair & step - 1))
                high, pair = i32(low ^ partner), i32(pair + THREADS)
                if high < count and keys[high] > keys[low]:
                    keys[low], keys[high] = keys[high], keys[low]
            cuda.syncthreads()
            step = partner = i32(step >> 1)
        run = i32(2 * run)


@device
def _insert(best: Address, k: int, found: Any, count: int, places: Any) -> None:
    """Put `count` sorted keys into a list."""
    thread = i64(cuda.threadIdx.x)
    for at in range(thread, count, THREADS):
        places[at] = at + _better_in_list(best, k, found[at])
    cuda.syncthreads()
    # Old keys only move toward the end. Starting there, none is overwritten before it is read.
    for limit in range(k, i64(places[0]), -THREADS):
        at = limit - 1 - thread
        key = i64(load(np.int64, best + 8 * max(at, 0)))
        cuda.syncthreads()
        place = at + _better_in_shared(found, count, key)
        if 0 <= at < place < k:
            store(np.int64(key), best + 8 * place)
    for at in range(thread, count, THREADS):
        if places[at] < k:
            store(np.int64(found[at]), best + 8 * i64(places[at]))
    cuda.syncthreads()


def _offerer(candidate: Callable[[SearchParams, int, int], int]) -> Callable[..., None]:
    """Make `offer(params, query, best, first, limit)`, for that range of candidates."""

    @device
    def offer(params: SearchParams, query: int, best: Address, first: int, limit: int) -> None:
        found = cuda.shared.array(_ROOM, np.int64)
        places = cuda.shared.array(_ROOM, np.uint32)
        counter, thread = cuda.shared.array(1, np.int32), i64(cuda.threadIdx.x)
        while first < limit:
            if thread == 0:
                counter[0] = 0
            cuda.syncthreads()
            worst, count = load(np.int64, best + 8 * (params.k - 1)), i32(0)
            while first < limit and count < ROUND:
                keys = registers(_NO_KEYS)
                for turn in unroll(_EACH):
                    at = first + turn * THREADS + thread
                    keys[turn] = candidate(params, query, min(at, limit - 1)) * (at < limit)
                for turn in unroll(_EACH):
                    if keys[turn] > worst:
                        found[cuda.atomic.add(counter, 0, 1)] = keys[turn]
                cuda.syncthreads()
                first, count = first + ROUND, i32(counter[0])
                cuda.syncthreads()
            if count:
                _sort(found, count)
                _insert(best, params.k, found, min(count, params.k), places)

    return offer


@device
def _clear(best: Address, k: int) -> None:
    for at in range(i64(cuda.threadIdx.x), k, THREADS):
        store(np.int64(0), best + 8 * at)


def scan_span(gpu: Device) -> Kernel:
    """A thread block offers one part of one query's tiles to its list."""

    @device
    def candidate(params: SearchParams, query: int, tile: int) -> int:
        at = (tile - params.origin) * params.queries + query
        return key_of(load(np.float32, params.maxima + 4 * at), tile)

    offer, pdl_wait = _offerer(candidate), pdl_waiter(gpu)

    def kernel(params: SearchParams) -> None:
        (part, query), count = (
            divmod(i64(cuda.blockIdx.x), params.queries),
            params.limit - params.first,
        )
        first = params.first + part * count // params.parts
        limit = params.first + (part + 1) * count // params.parts
        best = params.lists + 8 * (query * params.pitch + part * params.k)
        pdl_wait()
        if params.first == 0:
            _clear(best, params.k)
        offer(params, query, best, first, limit)

    return Kernel(kernel, SearchParams(), THREADS, uses_pdl=gpu.capability >= 90)


@device
def _listed(params: SearchParams, query: int, at: int) -> int:
    return load(np.int64, params.lists + 8 * (query * params.pitch + at))


def merge_lists(gpu: Device) -> Kernel:
    """A thread block offers a query's other lists to its first."""
    offer, pdl_wait = _offerer(_listed), pdl_waiter(gpu)

    def kernel(params: SearchParams) -> None:
        query = i64(cuda.blockIdx.x)
        pdl_wait()
        offer(params, query, params.lists + 8 * query * params.pitch, params.k, params.pitch)

    return Kernel(kernel, SearchParams(), THREADS, uses_pdl=gpu.capability >= 90)


def pick_best(gpu: Device) -> Kernel:
    """A thread block lists the best of the keys that follow a query's list, and writes them out."""
    offer, pdl_wait = _offerer(_listed), pdl_waiter(gpu)

    def kernel(params: SearchParams) -> None:
        query, k = i64(cuda.blockIdx.x), params.k
        best = params.lists + 8 * query * params.pitch
        pdl_wait()
        _clear(best, k)
        offer(params, query, best, k, params.pitch)
        for at in range(i64(cuda.threadIdx.x), k, THREADS):
            score, column = result_of(params.metric, _listed(params, query, at))
            store_float(score, params.scores, query * k + at, params.kind)
            store(np.int64(column), params.indices + 8 * (query * k + at))

    return Kernel(kernel, SearchParams(), THREADS, uses_pdl=gpu.capability >= 90)
