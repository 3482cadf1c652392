"""Copies between device arrays of one shape, whatever their strides and float types."""

from typing import NamedTuple

from numba import cuda

from ..layout.packing import ceil_div
from ..layout.target import Device
from .kernel import Address, Kernel
from .portable import KINDS, load_float, store_float
from .runtime import runtime
from .views import View

RANK = 4
THREADS = 64
PER_THREAD = 8


class Side(NamedTuple):
    address: Address
    kind: int
    strides: tuple[int, ...]  # in elements, innermost first


class Copy(NamedTuple):
    size: int
    shape: tuple[int, ...]  # innermost first
    source: Side
    target: Side


def copy_elements(capability: int) -> Kernel:
    def kernel(job: Copy) -> None:
        first = cuda.blockIdx.x * THREADS * PER_THREAD + cuda.threadIdx.x
        for flat in range(first, min(first + THREADS * PER_THREAD, job.size), THREADS):
            rest, here, there = flat, 0, 0
            for axis in range(RANK):
                rest, index = divmod(rest, job.shape[axis])
                here += index * job.source.strides[axis]
                there += index * job.target.strides[axis]
            value = load_float(job.source.address, here, job.source.kind)
            store_float(value, job.target.address, there, job.target.kind)

    nowhere = Side(0, 0, (0,) * RANK)
    return Kernel(kernel, Copy(0, (0,) * RANK, nowhere, nowhere), THREADS)


def copy(device: Device, source: View, target: View, stream: int) -> None:
    if len(source.shape) > RANK:
        for index in range(source.shape[0]):
            copy(device, source.item(index), target.item(index), stream)
        return
    missing = RANK - len(source.shape)

    def side(view: View) -> Side:
        strides = (stride // view.dtype.itemsize for stride in view.strides[::-1])
        return Side(view.address, KINDS[view.dtype], (*strides, *[0] * missing))

    job = Copy(source.size, (*source.shape[::-1], *[1] * missing), side(source), side(target))
    runtime.launcher(device, copy_elements)(job, ceil_div(job.size, THREADS * PER_THREAD), stream)
