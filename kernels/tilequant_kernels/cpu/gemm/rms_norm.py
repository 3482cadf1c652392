"""The RMS norm of a row of `x`, applied as the row is packed.

It works in float64, where the square of no float32 overflows or underflows.
"""

import numpy as np
from numba.types import float32, float64, int64

from tilequant_kernels.cpu.intrinsics.njit import inline
from tilequant_kernels.cpu.intrinsics.primitives import Vec
from tilequant_kernels.cpu.intrinsics.vec import (
    convert,
    filled,
    fold,
    lane,
    load,
    store,
    view,
    zeros,
)
from tilequant_kernels.jit.params import Address

_LANES = 32  # enough sums to hide the latency of an addition
_Floats, _Doubles = Vec(float32, _LANES), Vec(float64, _LANES)
_OneDouble, _OneWord = Vec(float64, 1), Vec(int64, 1)


@inline
def inverse_rms(row: Address, count: int, eps_bits: int) -> float:
    sums, whole = zeros(_Doubles), count - count % _LANES
    for at in range(0, whole, _LANES):
        values = convert(load(_Floats, row + 4 * at), float64)
        sums += values * values
    total = lane(fold(sums, _OneDouble), 0)
    for at in range(whole, count):
        value = np.float64(load(float32, row + 4 * at))
        total += value * value
    eps = lane(view(filled(_OneWord, eps_bits), float64), 0)
    return 1 / np.sqrt(total / count + eps)


@inline
def normalize(row: Address, inverse: float, weights: Address, count: int, target: Address) -> None:
    whole = count - count % _LANES
    for at in range(0, 4 * whole, 4 * _LANES):
        values = convert(convert(load(_Floats, row + at), float64) * inverse, float32)
        store(values * load(_Floats, weights + at), target + at)
    for at in range(4 * whole, 4 * count, 4):
        value = np.float32(load(float32, row + at) * inverse)
        store(value * load(float32, weights + at), target + at)
