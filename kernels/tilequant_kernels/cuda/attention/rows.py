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
from tilequant_kernels.jit.params import Address

_ROUNDER = 1.5 * 2**52  # adding it to a float64 rounds that to an integer
_ONE, _TAU = np.float32(1), np.float32(math.tau)


class Heads(NamedTuple):
    """An array of (batch, head, position, column), with its strides in bytes."""

    address: Address = 0
    batch: int = 0
    head: int = 0
    position: int = 0
    column: int = 0


class Rotation(NamedTuple):
    """`frequencies` is null if nothing turns. They are floats of a `kind`, `stride` bytes apart."""

    frequencies: Address = 0
    kind: int = 0
    stride: int = 0
    is_interleaved: int = 0


class Turn(NamedTuple):
    """How one column turns. `sign` is that of the sine by which its partner is multiplied."""

    column: int
    partner: int
    sign: np.float32
    revolutions: float  # for each position
    is_turned: int


@device
def row_at(array: Heads, batch: int, head: int, position: int) -> Address:
    return array.address + batch * array.batch + head * array.head + position * array.position


@device
def turn_of(rotation: Rotation, size: int, column: int) -> Turn:
    """A column past the row's `size` reads the last, so that loads need no branch."""
    column, half = min(column, size - 1), size >> 1
    if not rotation.frequencies:
        return Turn(column, column, _ONE, 0.0, 0)
    is_second = column & 1 == 1 if rotation.is_interleaved else column >= half
    distance = 1 if rotation.is_interleaved else half
    partner = column - distance if is_second else column + distance
    pair = column >> 1 if rotation.is_interleaved else min(column, partner)
    address, kind = rotation.frequencies + pair * rotation.stride, rotation.kind
    exact = (
        load(np.float64, address) if kind == FLOAT64 else np.float64(load_float(address, 0, kind))
    )
    return Turn(column, partner, _ONE if is_second else -_ONE, exact * (1 / math.tau), 1)


def value_reader(kind: int) -> Callable[[Address, int, Turn, int], np.float32]:
    """Make `value(row, its stride, turn, position)`.

    Angles lose their whole revolutions in float64. In float32, position 30,000 would err by 1e-3.
    """

    @device
    def value(row: Address, stride: int, turn: Turn, position: int) -> np.float32:
        own = load_float(row + turn.column * stride, 0, kind)
        partner = load_float(row + turn.partner * stride, 0, kind)
        revolutions = position * turn.revolutions
        fraction = np.float32(revolutions - (revolutions + _ROUNDER - _ROUNDER))
        sine, cosine = sine_and_cosine(fraction * _TAU)
        turned = fma(own, cosine, partner * (turn.sign * sine))
        return turned if turn.is_turned else own

    return value
