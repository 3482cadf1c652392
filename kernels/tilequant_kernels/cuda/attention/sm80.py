"""Attention on tensor cores, from sm_80. Each warp loads and decodes its own tiles of 16 keys.

With few rows, as in generating, each warp then uses its tile for all of them, straight from its
registers, and the warps' states are merged at the end. With many, each warp has rows of its own. It
leaves its tile's fragments in shared memory, and takes every warp's in turn.

Shared memory holds first the queries, then those fragments, and last the states.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.cuda.gemm.accumulators import NO_SUMS
from tilequant_kernels.cuda.intrinsics import instructions as op
from tilequant_kernels.cuda.intrinsics.portable import (
    device,
    pdl_waiter,
    reciprocal,
    registers,
)
from tilequant_kernels.cuda.runtime.kernel import Kernel
from tilequant_kernels.cuda.storage.growing import LENGTH, Stack
from tilequant_kernels.cuda.storage.layout import MMA_K, TILE_M, TILE_N
from tilequant_kernels.jit.casts import i32, i64, u32
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.fields import Field
from tilequant_kernels.layout.target import Device

from .planning import Config
from .queries import query_fetcher
from .softmax import HEADROOM, LEAST_UNIT, Rows, across_keys, softmax_steps
from .spans import (
    LOWEST,
    NO_PARAMS,
    AttentionParams,
    Place,
    Task,
    state_merger,
    state_writer,
    task_finder,
)
from .staging import tile_stager
from .tiles import NO_FACTORS, key_decoder, tile_loader, value_decoder

PREFETCHED_ROUNDS = 6  # at 128 columns in q8_0, that is half of an H100's L2
_ZERO = np.float32(0)
# Work before this cannot be put off until after `pdl_wait`, when it would delay the result.
_done_now = op.pinner("rrrll")


def _finisher(config: Config, post_scale: float) -> Callable[..., None]:
    """Make `finish(params, place, task, rows, unit)`, which merges and writes the states."""
    steps, m_tiles, block_rows, threads = config.steps, config.m_tiles, config.rows, config.threads
    width, pitch, parts = config.width, config.state_bytes, 1 if config.shares else config.warps
    merged, write = state_merger(op.load_shared_four, parts), state_writer(config, 4)
    factor = np.float32(post_scale) / HEADROOM

    @device
    def finish(
        params: AttentionParams, place: Place, task: Task, rows: Rows, unit: np.float32
    ) -> None:
        thread, shared = i32(cuda.threadIdx.x), op.shared_start()
        top = (thread >> 5) * m_tiles * TILE_M + 2 * (thread & 3)
        cuda.syncthreads()
        for at in unroll(2 * m_tiles):
            m_tile, total = at // 2, across_keys(rows.totals[at], True)
            state = i32(shared + (top + m_tile * TILE_M + at % 2) * pitch)
            share = _ZERO if total == 0 else reciprocal(total) * factor * unit
            for step in unroll(steps):
                a, b, c, d = rows.sums[m_tile * steps + step]
                target = state + 4 * (MMA_K * step + (thread >> 2 & 7))
                op.store_shared_float(target, (b if at % 2 else a) * share)
                op.store_shared_float(target + 32, (d if at % 2 else c) * share)
            if thread & 31 < 4:
                op.store_shared_four(state + 4 * width, (rows.references[at], total, _ZERO, _ZERO))
        cuda.syncthreads()
        count = i32(min(block_rows, params.sharing * params.queries - place.first_row))
        cell = u32(4 * thread)
        while cell < count * width:
            row, column = i32(cell // u32(width)), i32(cell % u32(width))
            result = merged(shared + row * pitch, block_rows * pitch, parts, width, column)
            write(params, place, task.spans, place.first_row + row, column, result)
            cell = u32(cell + 4 * threads)

    return finish


@device
def _n_tile_of(stack: Stack, place: Place, task: Task, key: int) -> int:
    """Past the last key it is that one's again, which is in the cache."""
    within = max(min(i32(key), i32(task.stop - 1)), i32(0))
    return (place.matrix * stack.pitch + within) // TILE_N


def mma_kernel(
    gpu: Device, keys: Scheme, key_field: Field, values: Scheme, value_field: Field, config: Config
) -> Kernel:
    steps, m_tiles, warps, shares = config.steps, config.m_tiles, config.warps, config.shares
    prefetch_keys, fetch_keys, no_keys = tile_loader(keys, config)
    prefetch_values, fetch_values, no_values = tile_loader(values, config)
    decoders = key_decoder(gpu, keys, key_field), value_decoder(gpu, values, value_field)
    key_factors, value_factors = (one.factors for one in decoders)
    put, staged_factors, staged_decoders, tile_bytes = tile_stager(config, *decoders)
    score, weigh = softmax_steps(config, *(staged_decoders if shares else decoders))
    fetch_queries = query_fetcher(config, decoders[0].post_scale)
    finish = _finisher(config, decoders[1].post_scale)
    (place_at, task_of, task_at), round_keys = task_finder(config), config.round_keys
    no_scores, pdl_wait = (NO_SUMS,) * m_tiles, pdl_waiter(gpu)
    no_queries, no_sums = ((u32(0),) * 2,) * (m_tiles * steps), no_scores * steps
    no_seen = ((u32(0),) * 2,) * 2 * m_tiles
    zeros, lowest = (_ZERO,) * 2 * m_tiles, (LOWEST,) * 2 * m_tiles

    @device
    def prefetch(params: AttentionParams, place: Place) -> None:
        """While the previous kernel appends. A stale length does no harm here."""
        stack, lane = params.keys, cuda.threadIdx.x & 31
        length = i64(op.load_word_from_l2(stack.state + LENGTH)) if stack.state else stack.capacity
        task = task_at(params, place, length)
        key, left = task.first + TILE_N * i64(cuda.threadIdx.x >> 5), PREFETCHED_ROUNDS
        while key < task.stop and left:
            prefetch_keys(stack.weights, _n_tile_of(stack, place, task, key), lane)
            n_tile = _n_tile_of(params.values, place, task, key)
            prefetch_values(params.values.weights, n_tile, lane)
            key, left = key + round_keys * params.spans, left - 1

    @device
    def fetch(
        params: AttentionParams, place: Place, task: Task, tiles: tuple, first: int, side: int
    ) -> None:
        """This warp's tile of the round that starts at `first`: of the keys, or else the values."""
        key, lane = first + TILE_N * (cuda.threadIdx.x >> 5), cuda.threadIdx.x & 31
        if side:
            n_tile = _n_tile_of(params.values, place, task, key)
            fetch_values(tiles[1], params.values.weights, n_tile, lane)
        else:
            fetch_keys(
                tiles[0], params.keys.weights, _n_tile_of(params.keys, place, task, key), lane
            )

    @device
    def seen_factors(task: Task, tile: Any, key: int) -> op.Floats:
        """The other rows may never have been written."""
        (upper, lower), at = value_factors(tile), i32(key)
        has_upper, has_lower = task.start <= at < task.stop, task.start <= i32(at + 1) < task.stop
        return upper if has_upper else _ZERO, lower if has_lower else _ZERO

    @device
    def own_round(
        params: AttentionParams,
        place: Place,
        task: Task,
        rows: Rows,
        tiles: tuple,
        first: int,
        unit: np.float32,
    ) -> np.float32:
        key, scores = first + 2 * (cuda.threadIdx.x >> 2), registers(no_scores)
        later = first + round_keys * params.spans
        score(scores, rows, tiles[0], key, key_factors(tiles[0]))
        if later < task.stop:
            fetch(params, place, task, tiles, later, 0)
        unit = weigh(scores, rows, tiles[1], seen_factors(task, tiles[1], key), unit)
        if later < task.stop:
            fetch(params, place, task, tiles, later, 1)
        return unit

    @device
    def shared_round(
        params: AttentionParams,
        place: Place,
        task: Task,
        rows: Rows,
        tiles: tuple,
        first: int,
        unit: np.float32,
    ) -> np.float32:
        lane, warp, scores = cuda.threadIdx.x & 31, cuda.threadIdx.x >> 5, registers(no_scores)
        key, stage = first + 2 * (lane >> 2), op.shared_start()
        cuda.syncthreads()
        factors = key_factors(tiles[0]) + seen_factors(task, tiles[1], key + TILE_N * warp)
        put(stage + warp * tile_bytes, tiles[0], tiles[1], factors)
        for side in unroll(2):
            fetch(params, place, task, tiles, first + round_keys * params.spans, side)
        cuda.syncthreads()
        for other in range(i32(min(warps, (task.stop - first + TILE_N - 1) // TILE_N))):
            tile = u32(stage + other * tile_bytes)
            factors = staged_factors(tile)
            score(scores, rows, tile, key + TILE_N * other, factors[:2])
            unit = weigh(scores, rows, tile, factors[2:], unit)
        return unit

    take_round = shared_round if shares else own_round

    def kernel(params: AttentionParams) -> None:
        matrix, first_row, span, q, out = _done_now(place_at(params, cuda.blockIdx.x))
        place = Place(i32(matrix), i32(first_row), i32(span), q, out)
        if not shares:
            prefetch(params, place)
        pdl_wait()
        task = task_of(params, place)
        if place.span >= task.spans:
            return
        tiles = (
            (registers(no_keys), registers(NO_FACTORS)),
            (registers(no_values), registers(NO_FACTORS)),
        )
        for side in unroll(2):
            fetch(params, place, task, tiles, task.first, side)
        rows = Rows(
            registers(no_queries), registers(no_sums), registers(zeros), registers(no_seen),
            registers(lowest), registers(zeros),
        )  # fmt: skip
        fetch_queries(params, place, task, rows)
        unit, first = LEAST_UNIT, i64(task.first)
        while first + (0 if shares else TILE_N * (cuda.threadIdx.x >> 5)) < task.stop:
            unit = take_round(params, place, task, rows, tiles, first, unit)
            first += round_keys * params.spans
        finish(params, place, task, rows, unit)

    nbytes = warps * max(tile_bytes * shares, m_tiles * TILE_M * config.state_bytes)
    return Kernel(kernel, NO_PARAMS, config.threads, nbytes, uses_pdl=gpu.capability >= 90)
