"""How kernels read a row of the caller's queries, keys or values, and turn it by its position."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tilequant_kernels.cuda.intrinsics.portable import (
    FLOAT64,
    device,
    fma,
    load,
    load_float,
    sine_and_cosine,
)
from tilequant_kernels.jit.casts import i32
from tilequant_kernels.jit.params import Address

_ROUNDER = 1.5 * 2**52  # adding it to a float64 rounds that to an integer
_TAU = np.float32(math.tau)


class Heads(NamedTuple):
    """An array of (batch, head, position, column), with its strides in bytes."""

    address: Address = 0
    batch: int = 0
    head: int = 0
    position: int = 0
    column: int = 0


class Rotation(NamedTuple):
    """Its frequencies are `stride` bytes apart. A kernel is compiled for their kind, or none."""

    frequencies: Address = 0
    stride: int = 0
    is_interleaved: int = 0


class Pair(NamedTuple):
    """Two columns that turn together, by `revolutions` for each position."""

    first: int
    second: int
    revolutions: float


class RowReader(NamedTuple):
    """Device functions. Past a row's `size` they read its end, so that loads need no branch.

    pair(rotation, size, index)                    without a rotation, of neighbours
    turned(row, its stride, size, pair, position)  the pair's two values
    value(row, its stride, size, rotation, position, column)
    """

    pair: Callable[..., Pair]
    turned: Callable[..., tuple[np.float32, np.float32]]
    value: Callable[..., np.float32]


@device
def row_at(array: Heads, batch: int, head: int, position: int) -> Address:
    return array.address + batch * array.batch + head * array.head + position * array.position


def row_reader(kind: int, rotary_kind: int | None) -> RowReader:
    turns, frequency_kind = rotary_kind is not None, rotary_kind or 0

    @device
    def pair(rotation: Rotation, size: int, index: int) -> Pair:
        half, at = i32(size >> 1), i32(index)
        if not turns:
            return Pair(i32(2 * at), i32(2 * at + 1), 0.0)
        address = rotation.frequencies + min(at, i32(half - 1)) * rotation.stride
        frequency = np.float64(load_float(address, 0, frequency_kind))
        if frequency_kind == FLOAT64:
            frequency = load(np.float64, address)
        are_apart = (at < half) & (rotation.is_interleaved == 0)
        first, distance = (at, half) if are_apart else (i32(2 * at), i32(1))
        return Pair(first, i32(first + distance), frequency * (1 / math.tau))

    @device
    def turned(row: Address, stride: int, size: int, pair: Pair, position: int) -> tuple:
        real = load_float(row + min(pair.first, i32(size - 1)) * stride, 0, kind)
        imaginary = load_float(row + min(pair.second, i32(size - 1)) * stride, 0, kind)
        if not turns:
            return real, imaginary
        # Whole revolutions go in float64. In float32, position 30,000 would err by 1e-3.
        revolutions = i32(position) * pair.revolutions
        fraction = np.float32(revolutions - (revolutions + _ROUNDER - _ROUNDER))
        sine, cosine = sine_and_cosine(fraction * _TAU)
        return fma(real, cosine, -imaginary * sine), fma(imaginary, cosine, real * sine)

    @device
    def value(
        row: Address, stride: int, size: int, rotation: Rotation, position: int, column: int
    ) -> np.float32:
        at, half = i32(min(i32(column), i32(size - 1))), i32(size >> 1)
        if not turns:
            return load_float(row + at * stride, 0, kind)
        index = at >> 1 if rotation.is_interleaved else at - half * (at >= half)
        own = pair(rotation, size, index)
        real, imaginary = turned(row, stride, size, own, position)
        return real if at == own.first else imaginary

    return RowReader(pair, turned, value)
