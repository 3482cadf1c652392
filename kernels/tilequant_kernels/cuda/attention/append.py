"""Kernels that add rows to a stack, at the length that they find on the device. A warp takes a row.

`append_rows` encodes floats, by the rules of `quantize`, for keys and for values in one launch.
`append_codes` takes rows that are already encoded.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from tilequant_kernels.codec.encode.recipes import Recipe
from tilequant_kernels.codec.encode.request import RUN
from tilequant_kernels.codec.encode.rounding import MAGNITUDE
from tilequant_kernels.codec.encode.scale_access import Block
from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.cuda.intrinsics.isa import SIMULATED
from tilequant_kernels.cuda.intrinsics.portable import (
    BASIC_OPS,
    FLOAT16,
    atomic_add,
    atomic_max,
    device,
    exchange,
    load,
    load_unsigned,
    pdl_waiter,
    prefetch_if,
    registers,
    store,
)
from tilequant_kernels.cuda.quantize.block_coder import WORD, block_coder, from_key, to_key
from tilequant_kernels.cuda.runtime.kernel import Kernel
from tilequant_kernels.cuda.storage.growing import (
    ARRIVALS,
    BOUND,
    LENGTH,
    OVERFLOWED,
    REFUSED,
    Stack,
)
from tilequant_kernels.cuda.storage.layout import NO_WEIGHTS, WARP
from tilequant_kernels.cuda.storage.pack import NO_BAND, DeviceBand
from tilequant_kernels.cuda.storage.row_writers import row_writers
from tilequant_kernels.jit.casts import i64, u32
from tilequant_kernels.jit.params import MAX_SCALE_TENSORS, WHOLE_ROW, Address
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.target import Device
from tilequant_kernels.planning.attention import LARGEST_BITS, ONE_BITS

from .rows import Heads, Rotation, row_at, row_reader

LANES = 1 if SIMULATED else WARP  # that share a row. Simulated threads have no warps.
ROWS = 4  # of a thread block
KEPT = 4  # values in each lane's registers
_LANE_BITS = LANES.bit_length() - 1
_ZERO, _to_bits, _from_bits = np.float32(0), BASIC_OPS.to_bits, BASIC_OPS.from_bits


class NewRows(NamedTuple):
    """`positions` for each matrix of `stack`, which makes `rows`, for `blocks` thread blocks."""

    stack: Stack
    positions: int
    rows: int
    blocks: int


class Floats(NamedTuple):
    new: NewRows
    heads: int
    source: Heads
    rotation: Rotation


class AppendParams(NamedTuple):
    """The thread blocks of `first` come first. `second` may have none."""

    first: Floats
    second: Floats


class CodesParams(NamedTuple):
    new: NewRows
    band: DeviceBand


_NO_ROWS = NewRows(Stack(NO_WEIGHTS, 0, 0), 0, 0, 0)
NO_FLOATS = Floats(_NO_ROWS, 0, Heads(), Rotation())


class _Row(NamedTuple):
    """What a `Block` needs to read its own values."""

    address: Address
    stride: int
    size: int
    rotation: Rotation
    position: int
    tensor_scale_bits: int


@device
def _in_whole_runs(columns: int) -> int:
    """A short last block counts its zeros up to here, as on the CPU. They can change an offset."""
    return columns + RUN - 1 & -RUN


@device
def _reserved(new: NewRows) -> int:
    """The stack's old length, or -1 if it has no room. The last block to ask advances it."""
    state, shared = new.stack.state, cuda.shared.array(1, np.int64)
    if cuda.threadIdx.x == 0:
        shared[0] = load(np.uint32, state + LENGTH)
    cuda.syncthreads()
    length = i64(shared[0])
    fits = length + new.positions <= new.stack.capacity
    if (
        cuda.threadIdx.x == (ROWS + 1) * LANES - 1
        and atomic_add(state + ARRIVALS, 1) == new.blocks - 1
    ):
        store(np.uint32(0), state + ARRIVALS)
        store(
            np.uint32(length + new.positions if fits else 1),
            state + (LENGTH if fits else OVERFLOWED),
        )
    return length if fits else -1


@device
def _row_of(new: NewRows, block: int) -> int:
    """This warp's, or -1. One more warp only counts the arrivals, so that no row waits for that."""
    warp = i64(cuda.threadIdx.x // LANES)
    return block * ROWS + warp if warp < ROWS and block * ROWS + warp < new.rows else -1


@device
def _greatest(bits: int, rounds: int) -> int:
    """Among each `2**rounds` neighbouring lanes."""
    greatest = u32(bits)
    for turn in unroll(_LANE_BITS):
        if turn < rounds:
            greatest = max(greatest, u32(exchange(greatest, 1 << turn)))
    return i64(greatest)


def _row_finisher(put_factors: Callable[..., np.float32]) -> Callable[..., None]:
    @device
    def finish(
        stack: Stack, row: int, position: int, source: Any, bound: np.float32, is_held: bool
    ) -> None:
        bound = _from_bits(_greatest(_to_bits(bound), _LANE_BITS))
        is_held = _greatest(0 if is_held else 1, _LANE_BITS) == 0
        if cuda.threadIdx.x % LANES == 0:
            reach = put_factors(stack.weights, row, source, bound, is_held)
            atomic_max(stack.state + BOUND, _to_bits(reach))
            if not is_held:
                atomic_max(stack.state + REFUSED, stack.capacity - position)

    return finish


def _row_encoder(
    gpu: Device, scheme: Scheme, recipe: Recipe, kind: int, rotary_kind: int | None
) -> Callable[..., None]:
    """Make `encode(floats, index of the new row, the stack's old length)`.

    A team of lanes takes each block, two columns at a time. Values are needed for their range, and
    again for their codes, so a lane keeps its first few. All lanes loop alike, since a codebook's
    look-ups are shuffles. A block that the format cannot hold is stored as zeros, so that no code
    is ever infinite or NaN.
    """
    read, longest = row_reader(kind, rotary_kind).value, scheme.scale_tensors[0].block or WHOLE_ROW
    rounds = min(_LANE_BITS, (longest // KEPT).bit_length() - 1)
    team, no_scale_codes, no_values = 1 << rounds, (u32(0),) * MAX_SCALE_TENSORS, (_ZERO,) * KEPT
    has_more = longest > KEPT * team

    @device
    def value_at(block: Block, offset: int) -> np.float32:
        row, column = block.params, block.column + offset
        value = read(row.address, row.stride, row.size, row.rotation, row.position, column)
        return value if column < row.size else _ZERO

    sums_halves = kind == FLOAT16 and bool(scheme.with_role("spare"))
    choose, code_of = block_coder(gpu, scheme, recipe, value_at, sums_halves)
    scale_code = device(lambda scale_codes, position, column: i64(scale_codes[position]))
    put_codes, put_scales, put_factors, group_size = row_writers(gpu, scheme, scale_code)
    finish = _row_finisher(put_factors)

    @device
    def widened(keys: tuple[int, int], value: np.float32, offset: int, length: int) -> tuple:
        key = u32(to_key(i64(_to_bits(value))))
        return (min(keys[0], key), max(keys[1], key)) if offset < length else keys

    @device
    def range_of(block: Block, member: int, kept: Any) -> tuple[int, int]:
        keys = u32(WORD), u32(0)
        length = max(min(longest, _in_whole_runs(block.params.size) - block.column), 1)
        for at in unroll(KEPT):
            offset = at // 2 * 2 * team + 2 * member + at % 2
            kept[at] = value_at(block, offset)
            keys = widened(keys, kept[at], offset, length)
        if has_more:
            for offset in range(KEPT * team + member, length, team):
                keys = widened(keys, value_at(block, offset), offset, length)
        low, high = _greatest(keys[0] ^ WORD, rounds) ^ WORD, _greatest(keys[1], rounds)
        return from_key(low), from_key(high)

    @device
    def put_pair(
        weights: Any, block: Block, offset: int, pair: tuple, terms: tuple, held: bool
    ) -> None:
        first, second = i64(code_of(pair[0], terms)) * held, i64(code_of(pair[1], terms)) * held
        if offset < block.length and block.column + offset < block.params.size:
            put_codes(weights, block.row, block.column + offset, first, second)

    @device
    def encode(floats: Floats, index: int, length: int) -> None:
        stack, source, lane = floats.new.stack, floats.source, i64(cuda.threadIdx.x & LANES - 1)
        matrix, new_position = divmod(u32(index), u32(floats.new.positions))
        batch, head = divmod(u32(matrix), u32(floats.heads))
        address = row_at(source, i64(batch), i64(head), i64(new_position))
        weights, size, position = stack.weights, stack.weights.columns, length + i64(new_position)
        given = _Row(address, source.column, size, floats.rotation, position, ONE_BITS)
        row, span, member = (
            i64(matrix) * stack.pitch + position,
            min(longest, _in_whole_runs(size)),
            lane % team,
        )
        scale_codes, bound, is_held, start = registers(no_scale_codes), _ZERO, True, 0
        while start < size:
            block = Block(given, row, start + lane // team * span, span, (scale_codes, 0))
            kept = registers(no_values)
            low, high = range_of(block, member, kept)
            is_sound = max(low & MAGNITUDE, high & MAGNITUDE) <= LARGEST_BITS
            held, terms = choose(block, low * is_sound, high * is_sound)
            held, stop = held and is_sound, min(block.column + span, size)
            for at in unroll(MAX_SCALE_TENSORS):
                scale_codes[at] = scale_codes[at] if held else 0
            for at in unroll(KEPT // 2):
                pair = kept[2 * at], kept[2 * at + 1]
                put_pair(weights, block, 2 * (at * team + member), pair, terms, held)
            if has_more:
                for turn in range(KEPT * team, span, 2 * team):
                    offset = turn + 2 * member
                    pair = value_at(block, offset), value_at(block, offset + 1)
                    put_pair(weights, block, offset, pair, terms, held)
            for column in range(block.column + member * group_size, stop, team * group_size):
                bound = max(bound, put_scales(weights, row, column, scale_codes))
            is_held, start = is_held and held, start + LANES // team * span
        finish(stack, row, position, scale_codes, bound, is_held)

    return encode


def append_rows(gpu: Device, *encodings: Any) -> Kernel:
    """`encodings` are a scheme, a recipe and two kinds, and perhaps four more for `second`."""
    encode_first, are_alike = _row_encoder(gpu, *encodings[:4]), len(encodings) == 4
    encode_second = encode_first if are_alike else _row_encoder(gpu, *encodings[4:])
    pdl_wait = pdl_waiter(gpu)

    def kernel(params: AppendParams) -> None:
        block = i64(cuda.blockIdx.x)
        is_first = block < params.first.new.blocks
        floats = params.first if is_first else params.second
        index = _row_of(floats.new, block if is_first else block - params.first.new.blocks)
        # A model's weights have pushed these out of the cache since their last use.
        rotation, thread = floats.rotation, i64(cuda.threadIdx.x)
        prefetch_if(floats.new.stack.state, thread == 0)
        has_frequency = rotation.frequencies != 0 and 2 * thread < floats.new.stack.weights.columns
        prefetch_if(rotation.frequencies + thread * rotation.stride, has_frequency)
        pdl_wait()
        length = _reserved(floats.new)
        if length < 0 or index < 0:
            return
        if are_alike or is_first:
            encode_first(floats, index, length)
        else:
            encode_second(floats, index, length)

    example = AppendParams(NO_FLOATS, NO_FLOATS)
    return Kernel(kernel, example, (ROWS + 1) * LANES, uses_pdl=gpu.capability >= 90)


def append_codes(gpu: Device, scheme: Scheme) -> Kernel:
    blocks = tuple(scales.block or WHOLE_ROW for scales in scheme.scale_tensors)
    sizes = tuple(scales.dtype.itemsize for scales in scheme.scale_tensors)

    @device
    def scale_code(source: tuple[DeviceBand, int], position: int, column: int) -> int:
        band, index = source
        cell = index * band.widths[position] + column // blocks[position]
        return load_unsigned(band.scale_tensors[position], cell, sizes[position])

    put_codes, put_scales, put_factors, group_size = row_writers(gpu, scheme, scale_code)
    finish = _row_finisher(put_factors)

    def kernel(params: CodesParams) -> None:
        new, band, lane = params.new, params.band, i64(cuda.threadIdx.x % LANES)
        index, length = _row_of(new, i64(cuda.blockIdx.x)), _reserved(new)
        if length < 0 or index < 0:
            return
        weights, position, bound = new.stack.weights, length + index % new.positions, _ZERO
        row, codes = (
            index // new.positions * new.stack.pitch + position,
            band.codes + index * band.pitch,
        )
        for column in range(2 * lane, weights.columns, 2 * LANES):
            second = load_unsigned(codes, column + 1, 1) if column + 1 < weights.columns else 0
            put_codes(weights, row, column, load_unsigned(codes, column, 1), second)
        for column in range(lane * group_size, weights.columns, LANES * group_size):
            bound = max(bound, put_scales(weights, row, column, (band, index)))
        finish(new.stack, row, position, (band, index), bound, True)

    return Kernel(kernel, CodesParams(_NO_ROWS, NO_BAND), (ROWS + 1) * LANES)
