"""How kernels fetch a row of the caller's queries, keys or values, and turn it by its position."""

import functools
from typing import NamedTuple

import numpy as np
from numba.types import float32, uint64

from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.cpu.intrinsics.njit import inline, routine
from tilequant_kernels.cpu.intrinsics.primitives import Vec
from tilequant_kernels.cpu.intrinsics.vec import copy_bytes, fma, load, on_stack, store, view, zeros
from tilequant_kernels.jit.float_mode import in_default_mode
from tilequant_kernels.jit.params import Address
from tilequant_kernels.layout.counting import round_up
from tilequant_kernels.planning.attention import LARGEST_HEAD, Strides

Step = Vec(float32, STRAND)
STEP_BYTES = 4 * STRAND
_Head = Vec(float32, STRAND, LARGEST_HEAD // STRAND + 1)


class Rotation(NamedTuple):
    """`table` is that of `rotation_table`, or null if nothing turns."""

    is_interleaved: int
    table: Address


@functools.lru_cache(maxsize=4)  # a model's layers ask for one or two tables in turn
@in_default_mode
def rotation_table(frequencies: bytes, first: int, count: int, is_interleaved: bool) -> np.ndarray:
    """float32 [count, 2, whole steps]: for each column, a cosine, and the sine for its partner.

    The frequencies and angles are float64. A float32 angle would be off by 1e-3 at position 30,000.
    """
    angles = np.outer(np.arange(first, first + count), np.frombuffer(frequencies))
    half = angles.shape[1]
    table = np.zeros((count, 2, round_up(2 * half, STRAND)), np.float32)
    pairs = table[..., : 2 * half].reshape(count, 2, *((half, 2) if is_interleaved else (2, half)))
    pairs = pairs.swapaxes(2, 3) if is_interleaved else pairs
    pairs[:, 0] = np.cos(angles)[:, None]
    pairs[:, 1, 1] = sines = np.sin(angles)
    pairs[:, 1, 0] = -sines
    return table


@inline
def row_at(address: Address, strides: Strides, batch: int, head: int, position: int) -> Address:
    return address + batch * strides.batch + head * strides.head + position * strides.position


@routine
def fetch_row(source: Address, size: int, rotation: Rotation, position: int, row: Address) -> None:
    """Copy `size` floats to `row`, with zeros up to a whole step. Turn them if there is a table."""
    whole = (size + STRAND - 1) // STRAND * STEP_BYTES
    store(zeros(Step), row + whole - STEP_BYTES)
    copy_bytes(row, source, 4 * size)
    if not rotation.table:
        return
    partners, cosines = on_stack(_Head), rotation.table + 2 * whole * position
    if rotation.is_interleaved:
        for at in range(0, whole, STEP_BYTES):
            pairs = view(load(Step, row + at), uint64)
            store(pairs << 32 | pairs >> 32, partners + at)
    else:
        copy_bytes(partners, source + 2 * size, 2 * size)
        copy_bytes(partners + 2 * size, source, 2 * size)
        store(zeros(Step), partners + 4 * size)
    for at in range(0, whole, STEP_BYTES):
        crossed = load(Step, partners + at) * load(Step, cosines + whole + at)
        store(fma(load(Step, row + at), load(Step, cosines + at), crossed), row + at)
