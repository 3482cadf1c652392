"""Copies between device arrays of one shape, whatever their strides and float types."""

from typing import NamedTuple

import numpy as np
from numba import cuda

from tilequant_kernels.cuda.intrinsics.portable import (
    FLOAT64,
    KINDS,
    device,
    load,
    load_float,
    store,
    store_float,
)
from tilequant_kernels.jit.casts import i64
from tilequant_kernels.jit.params import Address
from tilequant_kernels.layout.counting import ceil_div
from tilequant_kernels.layout.target import Device
from tilequant_kernels.storage.views import View

from .current import runtime
from .kernel import Kernel

RANK = 4
THREADS = 64
PER_THREAD = 8


class Side(NamedTuple):
    address: Address
    kind: int
    strides: tuple[int, ...]  # in elements, innermost first


NOWHERE = Side(0, 0, (0,) * RANK)


class CopyParams(NamedTuple):
    size: int
    shape: tuple[int, ...]  # innermost first
    source: Side
    target: Side
    addend: Side  # its address may be null
    picks: Address  # null, or for each place on the innermost axis, the source's as an int32


@device
def _load_double(array: Address, index: int, kind: int) -> np.float64:
    if kind == FLOAT64:
        return load(np.float64, array + 8 * index)
    return np.float64(load_float(array, index, kind))


@device
def _store_double(value: np.float64, array: Address, index: int, kind: int) -> None:
    store(np.float64(value), array + 8 * index)


def copy_elements(gpu: Device, in_doubles: bool = False) -> Kernel:
    """Values pass through float32, or `in_doubles` through float64 to a target of that type."""
    read, write = (_load_double, _store_double) if in_doubles else (load_float, store_float)

    def kernel(params: CopyParams) -> None:
        first = cuda.blockIdx.x * THREADS * PER_THREAD + cuda.threadIdx.x
        for flat in range(first, min(first + THREADS * PER_THREAD, params.size), THREADS):
            rest, here, there, extra = flat, 0, 0, 0
            for axis in range(RANK):
                rest, index = divmod(rest, params.shape[axis])
                there += index * params.target.strides[axis]
                extra += index * params.addend.strides[axis]
                if axis == 0 and params.picks:
                    index = i64(load(np.int32, params.picks + 4 * index))
                here += index * params.source.strides[axis]
            value = read(params.source.address, here, params.source.kind)
            if params.addend.address:
                value += read(params.addend.address, extra, params.addend.kind)
            write(value, params.target.address, there, params.target.kind)

    return Kernel(kernel, CopyParams(0, (0,) * RANK, NOWHERE, NOWHERE, NOWHERE, 0), THREADS)


def copy(
    gpu: Device,
    source: View,
    target: View,
    stream: int,
    addend: View | None = None,
    picks: Address = 0,
    in_doubles: bool = False,
) -> None:
    if len(source.shape) > RANK:
        for index in range(source.shape[0]):
            term = addend and addend.item(index)
            copy(gpu, source.item(index), target.item(index), stream, term, picks, in_doubles)
        return
    missing = RANK - len(source.shape)

    def side(view: View) -> Side:
        strides = (stride // view.dtype.itemsize for stride in view.strides[::-1])
        return Side(view.address, KINDS[view.dtype], (*strides, *[0] * missing))

    params = CopyParams(
        source.size,
        (*source.shape[::-1], *[1] * missing),
        side(source),
        side(target),
        side(addend) if addend else NOWHERE,
        picks,
    )
    runtime.launcher(gpu, copy_elements, in_doubles)(
        params, ceil_div(params.size, THREADS * PER_THREAD), stream
    )
