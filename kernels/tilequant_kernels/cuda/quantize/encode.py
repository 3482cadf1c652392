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

from tilequant_kernels.codec.block_scales import Reader
from tilequant_kernels.codec.decoders.ops import Lanes, Ops
from tilequant_kernels.codec.encode.recipes import Recipe, has_tensor_scale
from tilequant_kernels.codec.encode.request import Encoding, Report
from tilequant_kernels.codec.encode.rounding import (
    EXPONENT,
    MAGNITUDE,
    bisecting_rounder,
    nearest,
    owner_rounder,
)
from tilequant_kernels.codec.encode.rules import BlockAccess, Rules
from tilequant_kernels.codec.encode.scale_access import Block, ScaleAccess
from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.cuda.intrinsics.isa import SIMULATED
from tilequant_kernels.cuda.intrinsics.portable import (
    BASIC_OPS,
    KINDS,
    atomic_max,
    device,
    exchange,
    fma,
    load,
    load_float,
    ops_for,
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

_SIGN, _WORD = 1 << 31, (1 << 32) - 1
# Only a peak above 2**100 can overflow. Not reporting the others spares the atomics.
_NOTABLE = (127 + 100) << 23
_FAR = np.float32(2.0**60)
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


def _to_key(bits: Lanes) -> Lanes:
    """A float's bits as an unsigned integer that sorts as the float does, with NaN at the ends."""
    return (bits ^ (bits >> 31 | _SIGN)) & _WORD


def _from_key(key: Lanes) -> Lanes:
    return (key ^ ((key >> 31) - 1 | _SIGN)) & _WORD


to_key, from_key = device(_to_key), device(_from_key)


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
def _keys_of(values: Any, group_size: int, part: int, row: int) -> tuple[int, int]:
    """The least and greatest of a group. Past the matrix it has zeros, which change no scale."""
    low, high = u32(_WORD), u32(0)
    for index in unroll(group_size // QUAD):
        key = u32(to_key(i64(_to_bits(values[_slot_of(group_size, part, row, index)]))))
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
            low, high = _keys_of(values, group_size, part, row)
            keys = _keys_at(params, length, top + row, k_block * BLOCK_K + part * group_size)
            if keys and (SIMULATED or lane % QUAD == 0):
                atomic_max(keys, low ^ _WORD)
                atomic_max(keys + 4, high)

    return Kernel(kernel, NO_ENCODE_PARAMS, WARP * WARPS, occupancy=4)


class _ScalesInRegisters(ScaleAccess):
    """Keeps scale codes in registers. A block's `number` is (those registers, its first index)."""

    def __init__(self, scheme: Scheme, ops: Ops) -> None:
        self.scheme, self.ops = scheme, ops

    def get(self, position: int) -> Reader:
        return device(lambda block: i64(block.number[0][block.number[1] + position]))

    def put(self, position: int) -> Callable[[Block, int], None]:
        mask = (1 << self.scheme.scale_tensors[position].field.bits) - 1

        @device
        def put(block: Any, code: int) -> None:
            block.number[0][block.number[1] + position] = code & mask

        return put


@device
def _divisor_of(step: np.float32) -> tuple[np.float32, ...]:
    """What `_divided` needs. Extreme steps are rescaled, so that the reciprocal stays normal.

    Division by zero is made to give +0.
    """
    zero, one = np.float32(0), np.float32(1)
    if step == 0:
        return zero, zero, one, one
    gain = _FAR if step < one / _FAR else one / _FAR if step > _FAR else one
    return gain, np.float32(-0.0), step * gain, one / (step * gain)


@device
def _divided(value: np.float32, divisor: tuple[np.float32, ...]) -> np.float32:
    """`value / step`, correctly rounded: a product by the reciprocal, then one Newton step."""
    gain, zero, step, reciprocal = divisor
    value = fma(value, gain, zero)
    quotient = value * reciprocal
    return fma(-fma(quotient, step, -value), reciprocal, quotient)


def _block_coder(
    access: ScaleAccess, recipe: Recipe, kind: int, sums_halves: bool
) -> Callable[..., bool]:
    """Make `held = code_block(block, low, high, values, codes, place)`, for one row's group.

    `held` says whether the format can hold the block.
    """
    scheme, ops, line, is_owners = access.scheme, access.ops, access.line(), recipe.ties != "even"
    from_bits = ops.from_bits
    nothing = np.float32(0)
    group_size = gcd(scheme.scale_tensors[0].block or 0, BLOCK_K)
    nearest_code = (
        bisecting_rounder(scheme.levels, ops) if scheme.codebook else nearest(scheme, ops).code
    )
    owner_code = owner_rounder(scheme, recipe.ties if is_owners else "up", ops)
    is_two_level, put_last = has_tensor_scale(scheme), access.put(len(scheme.scale_tensors) - 1)

    @device
    def value_at(block: Block, offset: int) -> np.float32:
        x, column = block.params.x, block.column + offset
        is_inside = block.row < x.rows and column < x.columns
        return load_float(x.address, block.row * x.columns + column, kind) if is_inside else nothing

    rule = Rules(scheme, recipe, BlockAccess(value_at, access.put), ops).make(sums_halves)

    @device
    def code_block(
        block: Block, low: int, high: int, values: Any, codes: Any, place: tuple
    ) -> bool:
        tensor_scale = from_bits(block.params.tensor_scale_bits)
        if is_two_level:
            put_last(block, block.params.tensor_scale_bits)
        held, factor, origin = rule(block, from_bits(low), from_bits(high), tensor_scale)
        step, zero, offset = line(block)
        divisor = _divisor_of(step)
        for index in unroll(group_size // QUAD):
            slot = _slot_of(group_size, place[0], place[1], index)
            if is_owners:
                codes[slot] = owner_code(values[slot], factor, origin)
            else:
                codes[slot] = nearest_code(_divided(values[slot] - offset, divisor), zero)
        return bool(held)

    return code_block


def encode_blocks(
    gpu: Device, scheme: Scheme, recipe: Recipe, kind: int, sums_halves: bool, is_measured: bool
) -> Kernel:
    length = scheme.scale_tensors[0].block or WHOLE_ROW
    load_values, group_size = values_loader(gpu, kind), gcd(length, BLOCK_K)
    code_block = _block_coder(_ScalesInRegisters(scheme, ops_for(gpu)), recipe, kind, sums_halves)

    @device
    def held_code(scale_codes: Any, at: int, row: int, column: int) -> int:
        return scale_codes[(column // group_size * 2 + row) * MAX_SCALE_TENSORS + at]

    origin_of = origin_finder(gpu)
    store_strand = strand_storer(TileLayout.of(scheme))
    store_scales = scales_storer(gpu, scheme, held_code)
    no_values, no_codes = 2 * NO_VALUES, (u32(0),) * 2 * STRAND
    no_scale_codes = (u32(0),) * (2 * BLOCK_K // group_size * MAX_SCALE_TENSORS)

    @device
    def range_of(
        params: EncodeParams, values: Any, block: Block, place: tuple[int, int]
    ) -> tuple[int, int]:
        low = high = _SIGN  # the key of zero
        keys = _keys_at(params, length, block.row, block.column)
        if not is_measured:
            low, high = _keys_of(values, group_size, place[0], place[1])
        elif keys:
            low, high = i64(load(np.uint32, keys)) ^ _WORD, i64(load(np.uint32, keys + 4))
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
            held = code_block(block, low * is_finite, high * is_finite, values, codes, (part, row))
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
    return _from_key(keys ^ np.array([_WORD, 0])).astype(np.uint32).view(np.float32)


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
            keys = _to_key(ranges.view(np.int32).astype(np.int64)) ^ np.array([_WORD, 0])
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
