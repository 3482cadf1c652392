"""The plain attention kernel: float32 without tensor cores, for any card and the simulator.

For each 64 keys, a thread block decodes 64 columns at a time into shared memory: first of the keys,
then of the values. Each thread has `SHARE` rows, with one key's scores and then one column's sums.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.cuda.intrinsics.portable import BASIC_OPS, device, exp2, fma, registers
from tilequant_kernels.cuda.runtime.kernel import Kernel
from tilequant_kernels.cuda.storage.dense_io import origin_finder
from tilequant_kernels.cuda.storage.growing import Stack
from tilequant_kernels.cuda.storage.layout import TILE_K, TILE_N, WARP, fragment_order
from tilequant_kernels.cuda.storage.readers import NO_VALUES, strand_decoder
from tilequant_kernels.jit.casts import i64
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.fields import Field
from tilequant_kernels.layout.target import Device

from .planning import PLAIN_ROWS, Config
from .rows import row_reader
from .spans import (
    LOWEST,
    NO_PARAMS,
    AttentionParams,
    Place,
    Task,
    query_of,
    row_offset,
    seen_by,
    state_writer,
    task_finder,
)

KEYS, THREADS = TILE_K, 2 * TILE_K
SHARE = PLAIN_ROWS * KEYS // THREADS
_ZERO, _HIDDEN = np.float32(0), np.float32(-np.inf)


def _stager(gpu: Device, scheme: Scheme, field: Field) -> Callable[..., None]:
    """Make `fill(stage, stack, place, task, first key, k_tile)`. Later keys become zeros."""
    decode, origin_of = strand_decoder(gpu, scheme, field), origin_finder(gpu)
    slots = fragment_order(gpu).slots

    @device
    def fill(stage: Any, stack: Stack, place: Place, task: Task, first: int, k_tile: int) -> None:
        warp, lane = divmod(i64(cuda.threadIdx.x), WARP)
        top, values = place.matrix * stack.pitch + first, registers(NO_VALUES)
        cuda.syncthreads()
        for n_tile in range(top // TILE_N + warp, (top + KEYS - 1) // TILE_N + 1, THREADS // WARP):
            decode(stack.weights, k_tile, n_tile, lane, values)
            row, left = origin_of(lane, 0, n_tile)
            for slot in unroll(STRAND):
                key, column = row + slots[slot][0] - top, left + slots[slot][1]
                exists = (
                    first + key < task.stop and k_tile * TILE_K + column < stack.weights.columns
                )
                if 0 <= key < KEYS:
                    stage[key, column] = values[slot] if exists else _ZERO
        cuda.syncthreads()

    return fill


def simt_kernel(
    gpu: Device, keys: Scheme, key_field: Field, values: Scheme, value_field: Field, config: Config
) -> Kernel:
    fill_keys, fill_values = _stager(gpu, keys, key_field), _stager(gpu, values, value_field)
    read, write, k_tiles = (
        row_reader(config.q_kind, config.rotary_kind).value,
        state_writer(config, 1),
        config.k_tiles,
    )
    place_at, task_of, _ = task_finder(config)
    # An odd pitch spreads a column over the banks of shared memory.
    q_shape, stage_shape = (PLAIN_ROWS, k_tiles * TILE_K), (KEYS, TILE_K + 1)
    zeros, lowest, from_bits = (_ZERO,) * SHARE, (LOWEST,) * SHARE, BASIC_OPS.from_bits
    # Each 64 keys' sums are added to these. In float32, a long text would lose digits.
    no_totals, no_sums = (np.float64(0),) * SHARE, (np.float64(0),) * (SHARE * k_tiles)

    @device
    def fetch_queries(params: AttentionParams, place: Place, task: Task, queries: Any) -> None:
        for cell in range(i64(cuda.threadIdx.x), PLAIN_ROWS * k_tiles * TILE_K, THREADS):
            within, column = divmod(cell, k_tiles * TILE_K)
            row, q = place.first_row + within, params.q
            source = place.q + row_offset(params, q, row)
            position = task.length - params.queries + query_of(params, row)
            value = read(source, q.column, params.size, params.rotation, position, column)
            queries[within, column] = value if column < params.size else _ZERO

    def kernel(params: AttentionParams) -> None:
        queries = cuda.shared.array(q_shape, np.float32)
        stage = cuda.shared.array(stage_shape, np.float32)
        weights = cuda.shared.array((PLAIN_ROWS, KEYS), np.float32)
        place = place_at(params, cuda.blockIdx.x)
        team, mine = divmod(i64(cuda.threadIdx.x), KEYS)
        task = task_of(params, place)
        if place.span >= task.spans:
            return
        fetch_queries(params, place, task, queries)
        references, totals, sums = registers(lowest), registers(no_totals), registers(no_sums)
        top, scale = team * SHARE, from_bits(params.scale_bits)

        for first in range(i64(task.first), i64(task.stop), KEYS * params.spans):
            scores, fading = registers(zeros), registers(zeros)
            for k_tile in range(k_tiles):
                fill_keys(stage, params.keys, place, task, first, k_tile)
                for column in range(TILE_K):
                    for at in unroll(SHARE):
                        q = queries[top + at, k_tile * TILE_K + column]
                        scores[at] = fma(q, stage[mine, column], scores[at])
            for at in unroll(SHARE):
                start, stop = seen_by(params, task.length, place.first_row + top + at)
                is_seen = start <= first + mine < stop
                weights[top + at, mine] = scores[at] = scores[at] * scale if is_seen else _HIDDEN
            cuda.syncthreads()
            for at in unroll(SHARE):
                highest = references[at]
                for key in range(KEYS):
                    highest = max(highest, weights[top + at, key])
                fading[at], references[at] = exp2(references[at] - highest), highest
            cuda.syncthreads()
            for at in unroll(SHARE):
                weights[top + at, mine] = exp2(scores[at] - references[at])

            for k_tile in unroll(k_tiles):
                fill_values(stage, params.values, place, task, first, k_tile)
                for at in unroll(SHARE):
                    part, total = _ZERO, _ZERO
                    for key in range(KEYS):
                        weight = weights[top + at, key]  # where it is zero, a NaN stays hidden
                        part = fma(weight, _ZERO if weight == 0 else stage[key, mine], part)
                        total += weight
                    index = k_tile * SHARE + at
                    sums[index] = sums[index] * fading[at] + np.float64(part)
                    if k_tile == 0:
                        totals[at] = totals[at] * fading[at] + np.float64(total)

        for index in unroll(k_tiles * SHARE):
            at, column = index % SHARE, index // SHARE * TILE_K + mine
            row, total = place.first_row + top + at, totals[at]
            mean = np.float32(sums[index] / total) if total else _ZERO
            if row < params.sharing * params.queries:
                write(
                    params,
                    place,
                    task.spans,
                    row,
                    column,
                    ((mean,), references[at], np.float32(total)),
                )

    return Kernel(kernel, NO_PARAMS, THREADS)
