"""Scores the vectors of each query's best tiles again, in float32. The simulator runs it."""

from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.cuda.intrinsics.portable import (
    device,
    fma,
    load,
    load_float,
    pdl_waiter,
    registers,
    store,
)
from tilequant_kernels.cuda.runtime.kernel import Kernel
from tilequant_kernels.cuda.storage.dense_io import WARPS, origin_finder
from tilequant_kernels.cuda.storage.layout import (
    NO_WEIGHTS,
    QUAD,
    TILE_N,
    WARP,
    PackedWeights,
    fragment_order,
)
from tilequant_kernels.cuda.storage.readers import NO_VALUES, strand_decoder
from tilequant_kernels.jit.casts import i64
from tilequant_kernels.jit.params import Address
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.fields import Field
from tilequant_kernels.layout.target import Device
from tilequant_kernels.planning.search import DOT

from .select import key_of, merit_of, result_of

_NO_SUMS = (np.float32(0),) * 2
_SUMS_SHAPE = TILE_N, WARPS * QUAD


class RescoreParams(NamedTuple):
    """Pitches are the elements from one query's row to the next.

    shortlists              the keys of each query's best `tiles`
    keys                    gets the key of each vector in those, or zero past the last vector
    query_terms, row_terms  float32, or null for the dot product
    """

    weights: PackedWeights = NO_WEIGHTS
    metric: int = 0
    tiles: int = 0
    x_pitch: int = 0
    shortlists_pitch: int = 0
    keys_pitch: int = 0
    x: Address = 0
    shortlists: Address = 0
    keys: Address = 0
    query_terms: Address = 0
    row_terms: Address = 0


def rescore_tiles(gpu: Device, scheme: Scheme, field: Field, kind: int) -> Kernel:
    """A thread block takes one tile for one query of that `kind`, and its warps split K."""
    decode, pdl_wait = strand_decoder(gpu, scheme, field), pdl_waiter(gpu)
    origin_of, slots = origin_finder(gpu), fragment_order(gpu).slots

    @device
    def strand_sums(params: RescoreParams, query: int, k_tile: int, tile: int, lane: int) -> Any:
        values, sums = registers(NO_VALUES), registers(_NO_SUMS)
        decode(params.weights, k_tile, tile, lane, values)
        left = origin_of(lane, k_tile, tile)[1]
        for slot in unroll(STRAND):
            row, column = slots[slot][0], left + slots[slot][1]
            if column < params.weights.columns:
                x = load_float(params.x, query * params.x_pitch + column, kind)
                sums[row] = fma(x, values[slot], sums[row])
        return sums[0], sums[1]

    @device
    def key_for(params: RescoreParams, query: int, vector: int, merit: np.float32) -> int:
        if params.metric != DOT:
            query_term = load(np.float32, params.query_terms + 4 * query)
            row_term = load(np.float32, params.row_terms + 4 * vector)
            merit = merit_of(params.metric, merit, query_term, row_term)
        return key_of(merit, vector)

    def kernel(params: RescoreParams) -> None:
        thread, (query, place) = i64(cuda.threadIdx.x), divmod(i64(cuda.blockIdx.x), params.tiles)
        (warp, lane), sums = divmod(thread, WARP), cuda.shared.array(_SUMS_SHAPE, np.float32)
        pdl_wait()
        key = load(np.int64, params.shortlists + 8 * (query * params.shortlists_pitch + place))
        (_, tile), upper, lower = result_of(DOT, key), np.float64(0), np.float64(0)
        for k_tile in range(warp, params.weights.k_tiles, WARPS):
            first, second = strand_sums(params, query, k_tile, tile, lane)
            upper, lower = upper + first, lower + second  # float64, for the sake of long rows
        row, share = origin_of(lane, 0, 0)[0], warp * QUAD + lane % QUAD
        sums[row, share], sums[row + 1, share] = upper, lower
        cuda.syncthreads()
        if thread < TILE_N:
            vector, total = tile * TILE_N + thread, np.float32(0)
            for share in range(WARPS * QUAD):
                total += sums[thread, share]
            key = key_for(params, query, vector, total) if vector < params.weights.rows else 0
            at = query * params.keys_pitch + place * TILE_N + thread
            store(np.int64(key), params.keys + 8 * at)

    return Kernel(kernel, RescoreParams(), WARPS * WARP, uses_pdl=gpu.capability >= 90)
