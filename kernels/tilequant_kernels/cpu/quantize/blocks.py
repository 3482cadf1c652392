"""How the CPU's encoders address a band: its blocks, and their values."""

from typing import NamedTuple

import numpy as np
from numba.types import float32, int32

from tilequant_kernels.codec.encode.request import RUN
from tilequant_kernels.codec.encode.rounding import MAGNITUDE
from tilequant_kernels.codec.encode.scale_access import Block
from tilequant_kernels.cpu.intrinsics.njit import inline
from tilequant_kernels.cpu.intrinsics.primitives import Tile, Vec
from tilequant_kernels.cpu.intrinsics.vec import lane, largest, load, maximum, view
from tilequant_kernels.jit.params import Address, per_scale_tensor

Run = Vec(float32, RUN)


class EncodeParams(NamedTuple):
    """All arrays are contiguous, and `columns` is padded with zeros to whole runs.

    x           float32 [rows, columns]
    codes       uint8   [rows, columns]
    ranges      float32 [rows, blocks, 2], each block's (low, high); null to measure them
    importance  float32 [columns], zero in the padding
    errors      float32 [rows, blocks], each block's weighted squared error; may be null
    reports     int32   [tasks, 2]
    draws       float32 [rows, columns], from 0 to 1, for stochastic rounding
    """

    rows: int
    columns: int
    task_blocks: int
    tensor_scale_bits: int
    x: Address
    codes: Address
    ranges: Address
    importance: Address
    errors: Address
    reports: Address
    scale_tensors: tuple[Address, ...]
    draws: Address


NO_ENCODE_PARAMS = EncodeParams(0, 0, 0, 0, 0, 0, 0, 0, 0, 0, per_scale_tensor([]), 0)


@inline
def start_of(block: Block) -> int:
    return block.row * block.params.columns + block.column


@inline
def run_at(block: Block, offset: int) -> Tile:
    return load(Run, block.params.x + 4 * (start_of(block) + offset))


@inline
def value_at(block: Block, offset: int) -> np.float32:
    return load(float32, block.params.x + 4 * (start_of(block) + offset))


@inline
def _ordered(bits: Tile) -> Tile:
    """Between a float's bits and an integer that sorts as the float does, with NaN at the ends."""
    return bits ^ (bits >> 31 & MAGNITUDE)


@inline
def measure(block: Block) -> tuple[np.float32, np.float32]:
    """The least and the greatest value. One of them is NaN if any value is."""
    highs = _ordered(view(run_at(block, 0), int32))
    lows = highs ^ -1
    for offset in range(RUN, block.length, RUN):
        keys = _ordered(view(run_at(block, offset), int32))
        highs, lows = maximum(highs, keys), maximum(lows, keys ^ -1)
    low, high = _ordered(largest(lows) ^ -1), _ordered(largest(highs))
    return lane(view(low, float32), 0), lane(view(high, float32), 0)
