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

from tilequant_kernels.codec.encode.rounding import EXPONENT, MAGNITUDE
from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.cuda.gemm.accumulators import NO_SUMS
from tilequant_kernels.cuda.intrinsics import instructions as op
from tilequant_kernels.cuda.intrinsics.device_ops import load_shared, store_shared, to_half
from tilequant_kernels.cuda.intrinsics.portable import (
    BASIC_OPS,
    device,
    pdl_waiter,
    reciprocal,
    registers,
)
from tilequant_kernels.cuda.runtime.kernel import Kernel
from tilequant_kernels.cuda.storage.layout import MMA_K, TILE_M, TILE_N, WARP, prescale_bits
from tilequant_kernels.jit.casts import i32, i64, u32
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.counting import ceil_div
from tilequant_kernels.layout.fields import Field
from tilequant_kernels.layout.target import Device

from .planning import Config
from .rows import Turn, turn_of, value_reader
from .softmax import HEADROOM, LEAST_UNIT, Rows, across_keys, softmax_steps
from .spans import (
    LOWEST,
    NO_PARAMS,
    AttentionParams,
    Task,
    head_row,
    own_task,
    query_of,
    seen_by,
    state_merger,
    state_writer,
)
from .tiles import NO_FACTORS, tile_reader, transposing

QUERY_HEADROOM = np.float32(2**14)  # keeps a query's small values clear of float16's subnormals
FRAGMENT_BYTES = 16 * WARP
_ZERO, _from_bits, _to_bits = np.float32(0), BASIC_OPS.from_bits, BASIC_OPS.to_bits
_prescale_bits = device(prescale_bits)


def _query_fetcher(config: Config, post_scale: float) -> Callable[..., None]:
    """Make `fetch(params, task, shared, warp, the warp's first row, rows)`.

    A warp turns whole rows, and leaves each in shared memory as halves, followed by its scale.
    """
    read, steps, m_tiles = value_reader(config.q_kind), config.steps, config.m_tiles
    width, each = steps * MMA_K, config.rows // config.warps
    pitch, columns, batch = 2 * width + 16, ceil_div(width, WARP), min(each, 4)
    no_turns, no_values = (Turn(0, 0, _ZERO, 0.0, 0),) * columns, (_ZERO,) * (batch * columns)
    factor = np.float32(post_scale) / QUERY_HEADROOM

    @device
    def put(params: AttentionParams, values: Any, first: int, target: int, lane: int) -> None:
        peak = u32(0)
        for at in unroll(columns):
            peak = max(peak, u32(_to_bits(values[first + at]) & MAGNITUDE))
        peak = op.warp_maximum(peak)
        prescale = _from_bits(_prescale_bits(i64(peak)))
        for at in unroll(columns):
            column = lane + WARP * at
            value = (
                values[first + at] * prescale * QUERY_HEADROOM if column < params.size else _ZERO
            )
            if column < width:
                store_shared(to_half(value), target + 2 * column)
        scale = reciprocal(prescale) * factor * _from_bits(params.scale_bits)
        if lane == 0:
            store_shared(scale if peak < EXPONENT else np.float32(np.nan), target + 2 * width)

    @device
    def fetch(
        params: AttentionParams, task: Task, shared: int, warp: int, top: int, rows: Rows
    ) -> None:
        lane, turns, values = i64(cuda.threadIdx.x & 31), registers(no_turns), registers(no_values)
        for at in unroll(columns):
            turns[at] = turn_of(params.rotation, params.size, lane + WARP * at)
        for first in range(warp * each, (warp + 1) * each, batch):
            for within in unroll(batch):  # several rows, so that their loads overlap
                row = task.first_row + first + within
                source = head_row(params, params.q, task.matrix, row)
                position = task.length - params.queries + query_of(params, row)
                for at in unroll(columns):
                    values[within * columns + at] = read(
                        source, params.q.column, turns[at], position
                    )
            for within in unroll(batch):
                put(params, values, within * columns, shared + (first + within) * pitch, lane)
        cuda.syncthreads()
        for at in unroll(m_tiles * steps):
            row = top + at // steps * TILE_M + (lane >> 2)
            source = shared + row * pitch + 2 * MMA_K * (at % steps) + 4 * (lane & 3)
            rows.queries[at] = load_shared(np.uint32, source), load_shared(np.uint32, source + 16)
        for at in unroll(2 * m_tiles):
            row = top + at // 2 * TILE_M + 2 * (lane & 3) + at % 2
            rows.scales[at] = load_shared(np.float32, shared + row * pitch + 2 * width)
            start, stop = seen_by(params, task.length, task.first_row + row)
            start, stop = max(start, task.start), min(stop, task.stop)
            rows.seen[at] = u32(start), u32(max(stop - start, 0))

    return fetch


def _state_pitch(config: Config) -> int:
    """A lane's stores then fall in different banks."""
    return 4 * (config.steps * MMA_K + 4)


def _finisher(config: Config, post_scale: float) -> Callable[..., None]:
    """Make `finish(params, task, shared, warp, rows, unit)`, which merges and writes the states."""
    steps, m_tiles, warps, block_rows = config.steps, config.m_tiles, config.warps, config.rows
    width, pitch, parts = steps * MMA_K, _state_pitch(config), 1 if config.shares else warps
    merged, write = state_merger(load_shared, parts), state_writer(config.out_kind)
    factor, columns = np.float32(post_scale) / HEADROOM, ceil_div(width, WARP)

    @device
    def finish(
        params: AttentionParams, task: Task, shared: int, warp: int, rows: Rows, unit: np.float32
    ) -> None:
        lane = i64(cuda.threadIdx.x & 31)
        cuda.syncthreads()
        for at in unroll(2 * m_tiles):
            m_tile, total = at // 2, across_keys(rows.totals[at], True)
            state = shared + ((warp * m_tiles + m_tile) * TILE_M + 2 * (lane & 3) + at % 2) * pitch
            share = _ZERO if total == 0 else reciprocal(total) * factor
            for step in unroll(steps):
                a, b, c, d = rows.sums[m_tile * steps + step]
                target = state + 4 * (MMA_K * step + (lane >> 2))
                store_shared((b if at % 2 else a) * share * unit, target)
                store_shared((d if at % 2 else c) * share * unit, target + 32)
            if lane < 4:
                store_shared(rows.references[at], state + 4 * width)
                store_shared(total, state + 4 * width + 4)
        cuda.syncthreads()
        count = min(block_rows, params.sharing * params.queries - task.first_row)
        for row in range(warp, count, warps):
            for at in unroll(columns):
                column = min(lane + WARP * at, params.size - 1)
                result = merged(shared + row * pitch, block_rows * pitch, parts, width, column)
                if column == lane + WARP * at:
                    write(params, task, task.first_row + row, column, result)

    return finish


def mma_kernel(
    gpu: Device, keys: Scheme, key_field: Field, values: Scheme, value_field: Field, config: Config
) -> Kernel:
    steps, m_tiles, warps, shares = config.steps, config.m_tiles, config.warps, config.shares
    fetch_keys, key_fragment, key_factors, no_keys, key_scale = tile_reader(
        gpu, keys, key_field, config
    )
    fetch_values, by_rows, value_factors, no_values, value_scale = tile_reader(
        gpu, values, value_field, config
    )
    value_fragment, tile_bytes = transposing(by_rows), (2 * steps + 1) * FRAGMENT_BYTES
    staged_key = device(lambda tile, step: op.load_shared_words(tile + step * FRAGMENT_BYTES))
    staged_value = device(lambda tile, step: staged_key(tile, steps + step))
    sources = (staged_key, staged_value) if shares else (key_fragment, value_fragment)
    score, weigh = softmax_steps(config, *sources)
    fetch_queries, finish = _query_fetcher(config, key_scale), _finisher(config, value_scale)
    no_scores, no_pairs = (NO_SUMS,) * m_tiles, ((u32(0),) * 2,)
    no_queries, no_sums = no_pairs * (m_tiles * steps), no_scores * steps
    no_seen, zeros, lowest = no_pairs * 2 * m_tiles, (_ZERO,) * 2 * m_tiles, (LOWEST,) * 2 * m_tiles
    pdl_wait = pdl_waiter(gpu)

    @device
    def factors_in_span(task: Task, tile: Any, key: int) -> op.Floats:
        """Rows outside it may never have been written."""
        upper, lower = value_factors(tile)
        is_inside = task.start <= key < task.stop, task.start <= key + 1 < task.stop
        return upper if is_inside[0] else _ZERO, lower if is_inside[1] else _ZERO

    @device
    def n_tile_of(stack: Any, task: Task, key: int) -> int:
        """Past the span it is the last again, which is in the cache."""
        return (task.matrix * stack.pitch + max(min(key, task.stop - 1), 0)) // TILE_N

    @device
    def own_round(
        params: AttentionParams, task: Task, rows: Rows, tiles: tuple, first: int, unit: np.float32
    ) -> np.float32:
        lane, warp, scores = cuda.threadIdx.x & 31, i64(cuda.threadIdx.x >> 5), registers(no_scores)
        key, later = first + TILE_N * warp + 2 * (lane >> 2), first + TILE_N * (warp + warps)
        score(scores, rows, tiles[0], key, key_factors(tiles[0]))
        fetch_keys(tiles[0], params.keys.weights, n_tile_of(params.keys, task, later), lane)
        unit = weigh(scores, rows, tiles[1], factors_in_span(task, tiles[1], key), unit)
        fetch_values(tiles[1], params.values.weights, n_tile_of(params.values, task, later), lane)
        return unit

    @device
    def shared_round(
        params: AttentionParams, task: Task, rows: Rows, tiles: tuple, first: int, unit: np.float32
    ) -> np.float32:
        lane, warp, scores = cuda.threadIdx.x & 31, i64(cuda.threadIdx.x >> 5), registers(no_scores)
        key, later = first + 2 * (lane >> 2), first + TILE_N * (warp + warps)
        stage = u32(op.shared_start() + 16 * lane)
        mine = stage + warp * tile_bytes
        cuda.syncthreads()
        for step in unroll(steps):
            op.store_shared_words(mine + step * FRAGMENT_BYTES, key_fragment(tiles[0], step))
            target = mine + (steps + step) * FRAGMENT_BYTES
            op.store_shared_words(target, value_fragment(tiles[1], step))
        factors = key_factors(tiles[0]) + factors_in_span(task, tiles[1], key + TILE_N * warp)
        op.store_shared_four(mine + 2 * steps * FRAGMENT_BYTES, factors)
        fetch_keys(tiles[0], params.keys.weights, n_tile_of(params.keys, task, later), lane)
        fetch_values(tiles[1], params.values.weights, n_tile_of(params.values, task, later), lane)
        cuda.syncthreads()
        for other in range(i32(min(warps, (task.stop - first + TILE_N - 1) // TILE_N))):
            tile = u32(stage + other * tile_bytes)
            factors = op.load_shared_four(tile + 2 * steps * FRAGMENT_BYTES)
            score(scores, rows, tile, key + TILE_N * other, factors[:2])
            unit = weigh(scores, rows, tile, factors[2:], unit)
        return unit

    take_round = shared_round if shares else own_round

    def kernel(params: AttentionParams) -> None:
        lane, warp, shared = (
            cuda.threadIdx.x & 31,
            i64(cuda.threadIdx.x >> 5),
            i64(op.shared_start()),
        )
        pdl_wait()
        task = own_task(params)
        if task.span >= task.spans:
            return
        # A tensor's heads may start inside a tile. The planner has seen that values start alike.
        first = task.start - (task.matrix * params.keys.pitch + task.start) % TILE_N
        tiles = (
            (registers(no_keys), registers(NO_FACTORS)),
            (registers(no_values), registers(NO_FACTORS)),
        )
        mine = first + TILE_N * warp
        fetch_keys(tiles[0], params.keys.weights, n_tile_of(params.keys, task, mine), lane)
        fetch_values(tiles[1], params.values.weights, n_tile_of(params.values, task, mine), lane)
        rows = Rows(
            registers(no_queries), registers(no_sums), registers(zeros), registers(no_seen),
            registers(lowest), registers(zeros),
        )  # fmt: skip
        fetch_queries(params, task, shared, warp, warp * m_tiles * TILE_M * shares, rows)
        unit = LEAST_UNIT
        while first + (0 if shares else TILE_N * warp) < task.stop:
            unit = take_round(params, task, rows, tiles, first, unit)
            first += TILE_N * warps
        finish(params, task, shared, warp, rows, unit)

    nbytes = warps * max(tile_bytes * shares, m_tiles * TILE_M * _state_pitch(config))
    return Kernel(kernel, NO_PARAMS, config.threads, nbytes, uses_pdl=gpu.capability >= 90)
