"""How the tensor-core kernel turns a thread block's queries into the MMA's B operands."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda

from tilequant_kernels.codec.encode.rounding import EXPONENT, MAGNITUDE
from tilequant_kernels.cuda.intrinsics import instructions as op
from tilequant_kernels.cuda.intrinsics.device_ops import load_shared, store_shared, to_half
from tilequant_kernels.cuda.intrinsics.portable import BASIC_OPS, device, reciprocal, registers
from tilequant_kernels.cuda.storage.layout import MMA_K, TILE_M, WARP, prescale_bits
from tilequant_kernels.jit.casts import i32, i64, u32
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.counting import ceil_div

from .planning import Config
from .rows import Pair, row_reader
from .softmax import Rows
from .spans import AttentionParams, Place, Task, query_of, row_offset, seen_by

HEADROOM = np.float32(2**14)  # keeps a query's small values clear of float16's subnormals
_ZERO, _from_bits, _to_bits = np.float32(0), BASIC_OPS.from_bits, BASIC_OPS.to_bits
_prescale_bits = device(prescale_bits)


def query_fetcher(config: Config, post_scale: float) -> Callable[..., None]:
    """Make `fetch(params, place, task, rows)`, which fills `queries`, `scales` and `seen`.

    A warp turns whole rows, and leaves each in shared memory:

        | `width` halves | its scale | the first key that it sees | how many | padding |
    """
    pair_at, turned, _ = row_reader(config.q_kind, config.rotary_kind)
    steps, m_tiles, width, each = (
        config.steps,
        config.m_tiles,
        config.width,
        config.rows // config.warps,
    )
    pitch, pairs, batch = 2 * width + 16, ceil_div(width, 2 * WARP), min(each, 4)
    no_pairs, no_values = (Pair(i32(0), i32(0), 0.0),) * pairs, ((_ZERO,) * 2,) * (batch * pairs)
    factor, own_rows = np.float32(post_scale) / HEADROOM, m_tiles * TILE_M * config.shares

    @device
    def put(
        params: AttentionParams, turns: Any, values: Any, first: int, target: int
    ) -> np.float32:
        peak = u32(0)
        for at in unroll(pairs):
            real, imaginary = values[first + at]
            peak = max(peak, u32(_to_bits(real) & MAGNITUDE), u32(_to_bits(imaginary) & MAGNITUDE))
        peak = op.warp_maximum(peak)
        prescale = _from_bits(_prescale_bits(i64(peak)))
        for at in unroll(2 * pairs):
            (real, imaginary), pair = values[first + at // 2], turns[at // 2]
            value, column = (imaginary, pair.second) if at % 2 else (real, pair.first)
            value = value * (prescale * HEADROOM) if column < i32(params.size) else _ZERO
            if column < width:
                store_shared(to_half(value), target + 2 * column)
        scale = reciprocal(prescale) * factor * _from_bits(params.scale_bits)
        return scale if peak < EXPONENT else np.float32(np.nan)

    @device
    def fetch(params: AttentionParams, place: Place, task: Task, rows: Rows) -> None:
        lane, warp, shared = (
            i32(cuda.threadIdx.x & 31),
            i32(cuda.threadIdx.x >> 5),
            op.shared_start(),
        )
        turns, values, q = registers(no_pairs), registers(no_values), params.q
        for at in unroll(pairs):
            turns[at] = pair_at(params.rotation, params.size, lane + WARP * at)
        first = i32(warp * each)
        while first < i32((warp + 1) * each):
            for within in unroll(batch):  # several rows, so that their loads overlap
                row = i32(place.first_row + first + within)
                source = place.q + row_offset(params, q, row)
                position = task.length - params.queries + query_of(params, row)
                for at in unroll(pairs):
                    values[within * pairs + at] = turned(
                        source, q.column, params.size, turns[at], position
                    )
            for within in unroll(batch):
                target = i32(shared + (first + within) * pitch)
                scale = put(params, turns, values, within * pairs, target)
                start, stop = seen_by(params, task.length, i32(place.first_row + first + within))
                if lane == 0:
                    tail = _to_bits(scale), start, max(i32(stop - start), i32(0)), 0
                    op.store_shared_words(target + 2 * width, tail)
            first = i32(first + batch)
        cuda.syncthreads()
        top = shared + warp * own_rows * pitch
        for at in unroll(m_tiles * steps):
            row = at // steps * TILE_M + (lane >> 2)
            source = i32(top + row * pitch + 4 * (lane & 3)) + 2 * MMA_K * (at % steps)
            rows.queries[at] = load_shared(np.uint32, source), load_shared(np.uint32, source + 16)
        for at in unroll(2 * m_tiles):
            row = at // 2 * TILE_M + 2 * (lane & 3) + at % 2
            bits, start, count, _ = op.load_shared_words(top + row * pitch + 2 * width)
            rows.scales[at], rows.seen[at] = _from_bits(bits), (start, count)

    return fetch
