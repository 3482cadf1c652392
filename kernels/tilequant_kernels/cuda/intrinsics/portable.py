"""What the portable kernels are written in: the same names on a GPU and in Numba's simulator.

Kernels that import only this module run in CI, with no GPU.
"""

from typing import TYPE_CHECKING

import numpy as np

from tilequant_kernels.jit.casts import i64
from tilequant_kernels.jit.params import Address
from tilequant_kernels.layout.numbers import BF16

from .isa import SIMULATED

if SIMULATED or TYPE_CHECKING:
    from .simulated_ops import (
        BASIC_OPS,
        atomic_add,
        atomic_and,
        atomic_max,
        atomic_or,
        device,
        double_from_bits,
        exchange,
        exchange_float,
        exp2,
        fma,
        larger,
        load,
        load_floats,
        ops_for,
        pdl_waiter,
        prefetch_if,
        reciprocal,
        registers,
        sine_and_cosine,
        store,
        store_four,
        to_half,
    )
else:
    from .device_ops import (
        BASIC_OPS,
        atomic_add,
        atomic_and,
        atomic_max,
        atomic_or,
        device,
        double_from_bits,
        exchange,
        exchange_float,
        exp2,
        fma,
        larger,
        load,
        load_floats,
        ops_for,
        pdl_waiter,
        prefetch_if,
        reciprocal,
        registers,
        sine_and_cosine,
        store,
        store_four,
        to_half,
    )

__all__ = [
    "BASIC_OPS",
    "atomic_add",
    "atomic_and",
    "atomic_max",
    "atomic_or",
    "device",
    "double_from_bits",
    "exchange",
    "exchange_float",
    "exp2",
    "fma",
    "larger",
    "load",
    "load_floats",
    "ops_for",
    "pdl_waiter",
    "prefetch_if",
    "reciprocal",
    "registers",
    "sine_and_cosine",
    "store",
    "store_four",
]

# A float's type is a run-time argument, so that one compiled kernel serves them all.
FLOAT32, FLOAT16, BFLOAT16, FLOAT64 = range(4)
KINDS = {np.dtype(dtype): kind for kind, dtype in enumerate(("f4", "f2", BF16.dtype.name, "f8"))}
SIZES = tuple(dtype.itemsize for dtype in KINDS)

_from_half, _from_bits, _to_bits = BASIC_OPS.from_half, BASIC_OPS.from_bits, BASIC_OPS.to_bits


@device
def load_float(array: Address, index: int, kind: int) -> np.float32:
    if kind == FLOAT32:
        return load(np.float32, array + 4 * index)
    if kind == FLOAT64:
        return np.float32(load(np.float64, array + 8 * index))
    bits = load(np.uint16, array + 2 * index)
    return np.float32(_from_half(bits) if kind == FLOAT16 else _from_bits(bits << 16))


@device
def half_bits(value: np.float32, kind: int) -> int:
    """Of the nearest float16 or bfloat16."""
    if kind == FLOAT16:
        return i64(to_half(value))
    bits = _to_bits(value) & 0xFFFFFFFF
    return bits + 0x7FFF + (bits >> 16 & 1) >> 16 if value == value else 0x7FC0


@device
def store_float(value: np.float32, array: Address, index: int, kind: int) -> None:
    if kind == FLOAT32:
        store(np.float32(value), array + 4 * index)
    elif kind == FLOAT64:
        store(np.float64(value), array + 8 * index)
    else:
        store(np.uint16(half_bits(value, kind)), array + 2 * index)


@device
def load_unsigned(array: Address, index: int, size: int) -> int:
    if size == 1:
        return i64(load(np.uint8, array + index))
    if size == 2:
        return i64(load(np.uint16, array + 2 * index))
    return i64(load(np.uint32, array + 4 * index))


@device
def store_unsigned(value: int, array: Address, index: int, size: int) -> None:
    if size == 1:
        store(np.uint8(value), array + index)
    elif size == 2:
        store(np.uint16(value), array + 2 * index)
    else:
        store(np.uint32(value), array + 4 * index)
