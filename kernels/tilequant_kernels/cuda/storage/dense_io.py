"""Moves a strand's values between registers and a dense matrix of floats.

Slots 2i and 2i + 1 are neighbours in a row, so one access moves both, wherever the tile lies whole
and aligned inside the matrix.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.cuda.intrinsics.isa import SIMULATED
from tilequant_kernels.cuda.intrinsics.portable import (
    BASIC_OPS,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    device,
    exchange,
    half_bits,
    load,
    load_float,
    store,
    store_float,
)
from tilequant_kernels.jit.casts import i64, u32
from tilequant_kernels.jit.params import Address
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.target import Device

from .layout import MMA_K, TILE_K, TILE_N, fragment_order

WARPS = 4  # of a thread block. They lie along K, so that it touches long runs of each row
_from_half, _from_bits, _to_bits = BASIC_OPS.from_half, BASIC_OPS.from_bits, BASIC_OPS.to_bits


class Dense(NamedTuple):
    address: Address
    rows: int
    columns: int


NO_DENSE = Dense(0, 0, 0)


def origin_finder(gpu: Device) -> Callable[[int, int, int], tuple[int, int]]:
    """Make `origin_of(lane, k_tile, n_tile)`: the matrix's row and column in a strand's slot 0."""
    lane_origins = fragment_order(gpu).lane_origins

    @device
    def origin_of(lane: int, k_tile: int, n_tile: int) -> tuple[int, int]:
        row = i64(n_tile) * TILE_N + int(lane_origins[lane, 0])
        return row, i64(k_tile) * TILE_K + int(lane_origins[lane, 1])

    return origin_of


@device
def _is_whole(matrix: Dense, k_tile: int, n_tile: int) -> bool:
    is_inside = (i64(n_tile) + 1) * TILE_N <= matrix.rows and (
        i64(k_tile) + 1
    ) * TILE_K <= matrix.columns
    return is_inside and (matrix.address | 2 * matrix.columns) % 8 == 0


def values_loader(gpu: Device, kind: int) -> Callable[..., None]:
    """Make `load_values(values, matrix, k_block, n_tile, lane)`. Outside the matrix are zeros."""
    size = 4 if kind == FLOAT32 else 2
    origin_of = origin_finder(gpu)
    slots = fragment_order(gpu).slots
    k_block_slots = (*slots, *((row, TILE_K + column) for row, column in slots))

    @device
    def load_pair(address: Address) -> tuple[np.float32, np.float32]:
        if kind == FLOAT32:
            both = load(np.int64, address)
            return _from_bits(both & 0xFFFFFFFF), _from_bits(both >> 32 & 0xFFFFFFFF)
        word = load(np.uint32, address)
        if kind == FLOAT16:
            return _from_half(word & 0xFFFF), _from_half(word >> 16)
        return _from_bits(u32(word << 16 & 0xFFFF0000)), _from_bits(word & 0xFFFF0000)

    @device
    def load_values(values: Any, matrix: Dense, k_block: int, n_tile: int, lane: int) -> None:
        top, left = origin_of(lane, 2 * k_block, n_tile)
        origin = top * matrix.columns + left
        # One branch for both tiles. With one each, the second's loads wait for the first's, which
        # is 20% slower.
        if kind != FLOAT64 and _is_whole(matrix, 2 * k_block + 1, n_tile):
            for pair in unroll(STRAND):
                row, column = k_block_slots[2 * pair]
                address = matrix.address + size * (origin + row * matrix.columns + column)
                values[2 * pair], values[2 * pair + 1] = load_pair(address)
            return
        for slot in unroll(2 * STRAND):
            row, column = k_block_slots[slot]
            index = origin + row * matrix.columns + column
            is_inside = top + row < matrix.rows and left + column < matrix.columns
            values[slot] = load_float(matrix.address, index, kind) if is_inside else np.float32(0)

    return load_values


def values_storer(gpu: Device, kind: int) -> Callable[..., None]:
    """Make `store_values(values, matrix, k_tile, n_tile, lane)`."""
    size, is_paired = 4 if kind == FLOAT32 else 2, kind != FLOAT64 and not SIMULATED
    origin_of, slots = origin_finder(gpu), fragment_order(gpu).slots
    joined = device(lambda low, high: np.int64(i64(u32(low)) | i64(high) << 32))

    @device
    def store_step(values: Any, near: int, address: Address, lane: int) -> None:
        """Store one row's columns c, c + 1, c + 8 and c + 9, so that a quad fills 32-byte sectors.

        For halves, neighbouring lanes first trade a pair, so that each stores four in a row.
        """
        far = near + 4
        if kind == FLOAT32:
            store(joined(_to_bits(values[near]), _to_bits(values[near + 1])), address)
            store(joined(_to_bits(values[far]), _to_bits(values[far + 1])), address + 32)
            return
        first = u32(half_bits(values[near], kind) | half_bits(values[near + 1], kind) << 16)
        second = u32(half_bits(values[far], kind) | half_bits(values[far + 1], kind) << 16)
        is_odd = lane & 1
        theirs = exchange(first if is_odd else second, 1)
        store(joined(theirs, second) if is_odd else joined(first, theirs), address + 12 * is_odd)

    @device
    def store_values(values: Any, matrix: Dense, k_tile: int, n_tile: int, lane: int) -> None:
        top, left = origin_of(lane, k_tile, n_tile)
        origin = top * matrix.columns + left
        if is_paired and _is_whole(matrix, k_tile, n_tile):
            for at in unroll(2 * TILE_K // MMA_K):
                row, step = divmod(at, TILE_K // MMA_K)
                address = matrix.address + size * (origin + row * matrix.columns + MMA_K * step)
                store_step(values, 8 * step + 2 * row, address, lane)
            return
        for slot in unroll(STRAND):
            row, column = slots[slot]
            if top + row < matrix.rows and left + column < matrix.columns:
                store_float(
                    values[slot], matrix.address, origin + row * matrix.columns + column, kind
                )

    return store_values
