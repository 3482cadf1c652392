"""Encodes rows on a GPU, by the same rules and to the same bytes as the CPU.

A warp takes one K block of one tile's rows, and each lane the values of its own two strands, so
codes and scales go from registers straight to the packed layout. That one pass is enough if a
scale's block divides `BLOCK_K`. Otherwise a first kernel gathers each block's range. All lanes
that share a block compute its scale, and get the same answer.
"""

from collections.abc import Callable
from math import gcd
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from tilequant_kernels.codec.encode.recipes import Recipe
from tilequant_kernels.codec.encode.request import RUN, Encoding, Report
from tilequant_kernels.codec.encode.rounding import (
    EXPONENT,
    MAGNITUDE,
)
from tilequant_kernels.codec.encode.scale_access import Block
from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.cuda.intrinsics.isa import SIMULATED
from tilequant_kernels.cuda.intrinsics.portable import (
    BASIC_OPS,
    KINDS,
    atomic_max,
    device,
    exchange,
    load,
    load_float,
    registers,
)
from tilequant_kernels.cuda.runtime.current import runtime
from tilequant_kernels.cuda.runtime.kernel import Kernel
from tilequant_kernels.cuda.storage.dense_io import (
    NO_DENSE,
    WARPS,
    Dense,
    origin_finder,
    values_loader,
)
from tilequant_kernels.cuda.storage.layout import (
    BLOCK_K,
    MMA_K,
    NO_WEIGHTS,
    QUAD,
    TILE_N,
    WARP,
    PackedWeights,
    TileLayout,
)
from tilequant_kernels.cuda.storage.matrix import DeviceMatrix
from tilequant_kernels.cuda.storage.readers import NO_VALUES
from tilequant_kernels.cuda.storage.writers import scales_storer, strand_storer
from tilequant_kernels.jit.casts import i64, u32
from tilequant_kernels.jit.params import MAX_SCALE_TENSORS, WHOLE_ROW, Address
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.counting import ceil_div
from tilequant_kernels.layout.target import Device
from tilequant_kernels.storage.views import View

from .block_coder import SIGN, WORD, bits_of_key, block_coder, from_key, sort_key, to_key

# Only a peak above 2**100 can overflow. Not reporting the others spares the atomics.
_NOTABLE = (127 + 100) << 23
_to_bits = BASIC_OPS.to_bits


class EncodeParams(NamedTuple):
    """`keys` is uint32 [rows, blocks, 2]: the sort keys of each block's negated low, and high."""

    x: Dense
    keys: Address
    weights: PackedWeights = NO_WEIGHTS
    first_n_tile: int = 0
    report: Address = 0
    tensor_scale_bits: int = 0


NO_ENCODE_PARAMS = EncodeParams(NO_DENSE, 0)


@device
def _place_of(params: EncodeParams) -> tuple[int, int, int]:
    """The thread's N tile, K block and lane."""
    warp, lane = divmod(cuda.threadIdx.x, WARP)
    k_blocks = u32((params.x.columns + BLOCK_K - 1) // BLOCK_K)
    n_tile, k_block = divmod(u32(cuda.blockIdx.x * WARPS + warp), k_blocks)
    return i64(n_tile), i64(k_block), lane


@device
def _slot_of(group_size: int, part: int, row: int, index: int) -> int:
    """Where a lane holds its `index`-th value of one row, in a K block's `part`-th group."""
    step, within = divmod(part * group_size // QUAD + index, MMA_K // QUAD)
    return 8 * step + within // 2 * 4 + 2 * row + within % 2


@device
def _keys_of(values: Any, group_size: int, part: int, row: int, length: int) -> tuple[int, int]:
    """The least and greatest of the runs that hold a group's first `length` values.

    A short run is padded with zeros, as on the CPU. More of them could change an offset.
    """
    low, high = u32(WORD), u32(0)
    for index in unroll(group_size // QUAD):
        key = u32(to_key(i64(_to_bits(values[_slot_of(group_size, part, row, index)]))))
        if index < RUN // QUAD or index * QUAD // RUN * RUN < length:
            low, high = min(low, key), max(high, key)
    for turn in unroll(2):
        low, high = min(low, exchange(low, 1 << turn)), max(high, exchange(high, 1 << turn))
    return i64(low), i64(high)


@device
def _keys_at(params: EncodeParams, length: int, row: int, column: int) -> Address:
    """Null outside the matrix."""
    blocks = (params.x.columns - 1) // length + 1
    is_inside = row < params.x.rows and column < params.x.columns
    return params.keys + 8 * (row * blocks + column // length) if is_inside else 0


def measure_blocks(gpu: Device, length: int, kind: int) -> Kernel:
    load_values = values_loader(gpu, kind)
    group_size = gcd(length, BLOCK_K)
    no_values = 2 * NO_VALUES
    origin_of = origin_finder(gpu)

    def kernel(params: EncodeParams) -> None:
        (n_tile, k_block, lane), values = _place_of(params), registers(no_values)
        load_values(values, params.x, k_block, n_tile, lane)
        for at in unroll(2 * BLOCK_K // group_size):
            (part, row), top = divmod(at, 2), origin_of(lane, 0, n_tile)[0]
            column = k_block * BLOCK_K + part * group_size
            low, high = _keys_of(values, group_size, part, row, params.x.columns - column)
            keys = _keys_at(params, length, top + row, column)
            if keys and (SIMULATED or lane % QUAD == 0):
                atomic_max(keys, low ^ WORD)
                atomic_max(keys + 4, high)

    return Kernel(kernel, NO_ENCODE_PARAMS, WARP * WARPS, occupancy=4)


def _group_coder(
    gpu: Device, scheme: Scheme, recipe: Recipe, kind: int, sums_halves: bool
) -> Callable[..., bool]:
    """Make `held = code_group(block, low, high, values, codes, place)`, for one row's group."""
    nothing, group_size = np.float32(0), gcd(scheme.scale_tensors[0].block or 0, BLOCK_K)

    @device
    def value_at(block: Block, offset: int) -> np.float32:
        x, column = block.params.x, block.column + offset
        is_inside = block.row < x.rows and column < x.columns
        return load_float(x.address, block.row * x.columns + column, kind) if is_inside else nothing

    choose, code = block_coder(gpu, scheme, recipe, value_at, sums_halves)

    @device
    def code_group(
        block: Block, low: int, high: int, values: Any, codes: Any, place: tuple
    ) -> bool:
        held, terms = choose(block, low, high)
        for index in unroll(group_size // QUAD):
            slot = _slot_of(group_size, place[0], place[1], index)
            codes[slot] = code(values[slot], terms)
        return held

    return code_group


def encode_blocks(
    gpu: Device, scheme: Scheme, recipe: Recipe, kind: int, sums_halves: bool, is_measured: bool
) -> Kernel:
    length = scheme.scale_tensors[0].block or WHOLE_ROW
    load_values, group_size = values_loader(gpu, kind), gcd(length, BLOCK_K)
    code_group = _group_coder(gpu, scheme, recipe, kind, sums_halves)

    @device
    def held_code(scale_codes: Any, at: int, row: int, column: int) -> int:
        return scale_codes[(column // group_size * 2 + row) * MAX_SCALE_TENSORS + at]

    origin_of, has_offsets = origin_finder(gpu), bool(scheme.with_role("offset"))
    store_strand = strand_storer(TileLayout.of(scheme))
    store_scales = scales_storer(gpu, scheme, held_code)
    no_values, no_codes = 2 * NO_VALUES, (u32(0),) * 2 * STRAND
    no_scale_codes = (u32(0),) * (2 * BLOCK_K // group_size * MAX_SCALE_TENSORS)

    @device
    def range_of(
        params: EncodeParams, values: Any, block: Block, place: tuple[int, int]
    ) -> tuple[int, int]:
        low = high = SIGN  # the key of zero
        keys = _keys_at(params, length, block.row, block.column)
        if not is_measured:
            left = params.x.columns - block.column if has_offsets else group_size
            low, high = _keys_of(values, group_size, place[0], place[1], left)
        elif keys:
            low, high = i64(load(np.uint32, keys)) ^ WORD, i64(load(np.uint32, keys + 4))
        return from_key(low), from_key(high)

    def kernel(params: EncodeParams) -> None:
        n_tile, k_block, lane = _place_of(params)
        if n_tile * TILE_N >= params.x.rows:
            return
        values, codes, scale_codes = (
            registers(no_values),
            registers(no_codes),
            registers(no_scale_codes),
        )
        load_values(values, params.x, k_block, n_tile, lane)
        greatest, refused, top = u32(0), u32(0), origin_of(lane, 0, n_tile)[0]
        for at in unroll(2 * BLOCK_K // group_size):
            part, row = divmod(at, 2)
            block = Block(
                params,
                top + row,
                k_block * BLOCK_K + part * group_size,
                group_size,
                (scale_codes, at * MAX_SCALE_TENSORS),
            )
            low, high = range_of(params, values, block, (part, row))
            peak = max(u32(low & MAGNITUDE), u32(high & MAGNITUDE))
            is_finite = peak < EXPONENT  # if not, the call will be refused
            held = code_group(block, low * is_finite, high * is_finite, values, codes, (part, row))
            greatest, refused = max(greatest, peak), max(refused, u32(0 if held else peak))
        if greatest > _NOTABLE or refused:
            atomic_max(params.report, greatest)
            atomic_max(params.report + 4, refused)

        weights, n_tile = params.weights, params.first_n_tile + n_tile
        store_strand(codes, 0, weights, 2 * k_block, n_tile, lane)
        if 2 * k_block + 1 < weights.k_tiles:
            store_strand(codes, STRAND, weights, 2 * k_block + 1, n_tile, lane)
        if lane % QUAD == 0:
            store_scales(scale_codes, weights, k_block, n_tile, lane // QUAD)

    # On an H100, an occupancy of 5 gains up to 7% despite spills. A codebook loses as much.
    occupancy = 5 if gpu.capability == 90 and not scheme.codebook else 4
    return Kernel(kernel, NO_ENCODE_PARAMS, WARP * WARPS, occupancy=occupancy)


def _blocks(x: View) -> int:
    return ceil_div(ceil_div(x.shape[0], TILE_N) * ceil_div(x.shape[1], BLOCK_K), WARPS)


def _measure(gpu: Device, x: View, length: int | None, keys: Address, nbytes: int) -> None:
    runtime.clear(keys, nbytes)
    measure = runtime.launcher(gpu, measure_blocks, length or WHOLE_ROW, KINDS[x.dtype])
    measure(EncodeParams(Dense(x.address, *x.shape), keys), _blocks(x))


def block_ranges(gpu: Device, x: View, length: int | None) -> np.ndarray:
    """float32 [rows, blocks, 2]: the least and the greatest of each `length` columns of `x`."""
    rows, columns = x.shape
    keys = np.zeros((rows, ceil_div(columns, length) if length else 1, 2), np.uint32)
    if not columns:
        return keys.view(np.float32)
    with runtime.using(gpu.name), runtime.borrow(keys.nbytes) as address:
        _measure(gpu, x, length, address, keys.nbytes)
        runtime.download(address, keys)
    return bits_of_key(keys ^ np.array([WORD, 0])).astype(np.uint32).view(np.float32)


def encode_band(
    x: View, encoding: Encoding, ranges: np.ndarray | None, target: DeviceMatrix, first_row: int
) -> Report:
    """Encode dense rows into `target`, taking the blocks' `ranges` as given if there are any."""
    (rows, columns), gpu, first = x.shape, target.gpu, encoding.scheme.scale_tensors[0]
    is_measured = ranges is not None or bool(BLOCK_K % (first.block or WHOLE_ROW)) or SIMULATED
    report, key_bytes = np.zeros(2, np.int32), 8 * rows * first.width(columns) * is_measured
    with runtime.using(gpu.name), runtime.borrow(8 + key_bytes) as scratch:
        runtime.clear(scratch, 8)
        if ranges is not None:
            keys = sort_key(ranges.view(np.int32).astype(np.int64)) ^ np.array([WORD, 0])
            runtime.upload(keys.astype(np.uint32), scratch + 8)
        elif is_measured:
            _measure(gpu, x, first.block, scratch + 8, key_bytes)
        scale_bits = int(encoding.tensor_scale.view(np.int32))
        params = EncodeParams(
            Dense(x.address, rows, columns),
            scratch + 8,
            target.packed,
            first_row // TILE_N,
            scratch,
            scale_bits,
        )
        options = (
            encoding.scheme,
            encoding.recipe,
            KINDS[x.dtype],
            encoding.sums_halves,
            is_measured,
        )
        runtime.launcher(gpu, encode_blocks, *options)(params, _blocks(x))
        runtime.download(scratch, report)
    return Report.of(report)
