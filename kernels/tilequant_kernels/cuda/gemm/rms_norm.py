"""The RMS norm of `x` as a kernel of its own, which runs before the GEMM. One row needs none: see
`sm80/normalize_row.py`.

It sums in float64, where the square of no float32 overflows or underflows.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import cuda

from tilequant_kernels.cuda.intrinsics.portable import (
    SIZES,
    device,
    double_from_bits,
    load_float,
    pdl_waiter,
    registers,
    store_float,
)
from tilequant_kernels.cuda.runtime.kernel import Kernel
from tilequant_kernels.jit.casts import i64
from tilequant_kernels.jit.params import Address
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.target import Device

SIDE = 16  # the threads' sums are added as a square: first its rows, then those
THREADS = SIDE * SIDE
_SUMS = THREADS + SIDE
BATCH = 16  # the loads that each thread has in flight


class NormParams(NamedTuple):
    """Pitches and strides are in elements. `eps_bits` are a float64's."""

    x: Address
    x_pitch: int
    weight: Address
    weight_stride: int
    eps_bits: int
    k: int
    out: Address
    out_pitch: int


def normalize_rows(gpu: Device, x_kind: int, weight_kind: int, out_kind: int) -> Kernel:
    """A thread block takes a row."""
    pdl_wait, blank = pdl_waiter(gpu), (np.float32(0),) * BATCH
    size = SIZES[x_kind]

    @device
    def fetch(values: list, array: Address, first: int, k: int, stride: int, kind: int) -> None:
        """Past the end it repeats the last. With a branch, each load would wait for the last."""
        for at in unroll(BATCH):
            values[at] = load_float(array, min(first + at * THREADS, k - 1) * stride, kind)

    def kernel(params: NormParams) -> None:
        thread, row, k = i64(cuda.threadIdx.x), i64(cuda.blockIdx.x), params.k
        sums = cuda.shared.array(_SUMS, np.float64)
        source, squares = params.x + size * row * params.x_pitch, np.float64(0)
        values, weights = registers(blank), registers(blank)
        pdl_wait()
        for first in range(thread, k, BATCH * THREADS):
            fetch(values, source, first, k, 1, x_kind)
            for at in unroll(BATCH):
                value = np.float64(values[at])
                squares += value * value if first + at * THREADS < k else 0.0
        sums[thread] = squares
        cuda.syncthreads()
        if thread < SIDE:
            for other in unroll(SIDE - 1):
                squares += sums[thread + SIDE * (other + 1)]
            sums[THREADS + thread] = squares
        cuda.syncthreads()
        total = np.float64(0)
        for other in unroll(SIDE):
            total += sums[THREADS + other]
        inverse = 1 / np.float64(math.sqrt(total / k + double_from_bits(params.eps_bits)))

        for first in range(thread, k, BATCH * THREADS):
            fetch(values, source, first, k, 1, x_kind)
            fetch(weights, params.weight, first, k, params.weight_stride, weight_kind)
            for at in unroll(BATCH):
                column = first + at * THREADS
                value = np.float32(np.float64(values[at]) * inverse) * weights[at]
                if column < k:
                    store_float(value, params.out, row * params.out_pitch + column, out_kind)

    example = NormParams(0, 0, 0, 0, 0, 0, 0, 0)
    return Kernel(kernel, example, THREADS, occupancy=3, uses_pdl=gpu.capability >= 90)
