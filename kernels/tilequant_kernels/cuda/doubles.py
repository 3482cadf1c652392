"""Products in double precision on a GPU, of exactly the values that `dequantize` gives.

A band of rows is decoded into scratch that fits L2. One kernel, blind to the format, then sums
along its rows or down its columns. Nothing is atomic, so results repeat.
"""

from typing import NamedTuple

import numpy as np
from numba import cuda

from tilequant_kernels.jit.casts import i64
from tilequant_kernels.jit.params import Address
from tilequant_kernels.layout.counting import ceil_div
from tilequant_kernels.layout.numbers import F32
from tilequant_kernels.layout.target import Device
from tilequant_kernels.planning.doubles import Batches
from tilequant_kernels.storage.views import View

from .intrinsics.portable import load, store
from .runtime.current import runtime
from .runtime.kernel import Kernel
from .runtime.strided_copy import copy
from .runtime.workspace import Scratch
from .storage.column_permutation import DeviceOrder
from .storage.matrix import DeviceMatrix

OUTPUTS, PARTS = 8, 32  # a thread block has a thread for each part of each of its outputs' sums
THREADS = OUTPUTS * PARTS
BAND_VALUES = 1 << 22
_FLOAT64, _INT64 = np.dtype(np.float64), np.dtype(np.int64)


class SumParams(NamedTuple):
    """`out[m, o] += x[m, :depth] @ band[o, :]`, or if `transposed`, `@ band[:, o]`.

    The band is dense float32. `x` and `out` are float64, and their pitches count elements.
    """

    band: Address
    outputs: int
    depth: int
    transposed: int
    x: Address
    x_pitch: int
    out: Address
    out_pitch: int


def add_products(gpu: Device) -> Kernel:
    """A thread block for each row of `x` and each 8 outputs."""

    def kernel(params: SumParams) -> None:
        parts = cuda.shared.array(THREADS, np.float64)
        thread = i64(cuda.threadIdx.x)
        m, group = divmod(i64(cuda.blockIdx.x), (params.outputs + OUTPUTS - 1) // OUTPUTS)
        # Either way, neighbouring threads read neighbouring weights.
        if params.transposed:
            part, mine = divmod(thread, OUTPUTS)
            output_step, depth_step = i64(1), params.outputs
        else:
            mine, part = divmod(thread, PARTS)
            output_step, depth_step = params.depth, i64(1)
        output, total = group * OUTPUTS + mine, np.float64(0)
        if output < params.outputs:
            for at in range(part, params.depth, PARTS):
                weight = load(
                    np.float32, params.band + 4 * (output * output_step + at * depth_step)
                )
                x = load(np.float64, params.x + 8 * (m * params.x_pitch + at))
                total += np.float64(weight) * x
        parts[mine * PARTS + part] = total
        cuda.syncthreads()
        if part == 0 and output < params.outputs:
            for other in range(1, PARTS):
                total += parts[mine * PARTS + other]
            address = params.out + 8 * (m * params.out_pitch + output)
            store(np.float64(load(np.float64, address) + total), address)

    return Kernel(kernel, SumParams(*[0] * 8), THREADS)


def _in_doubles(gpu: Device, view: View, scratch: Scratch, picks: Address = 0) -> View:
    dense = View.dense(scratch.take(8 * view.size), view.shape, _FLOAT64)
    copy(gpu, view, dense, scratch.stream, picks=picks, in_doubles=True)
    return dense


def _sums(matrix: DeviceMatrix, batches: Batches, x: Address, scratch: Scratch) -> Address:
    """From dense float64 rows to dense float64 of (batches, m, outputs)."""
    table, m, height, transposed = batches
    columns, stream = matrix.columns, scratch.stream
    outputs, depth = (columns, height) if transposed else (height, columns)
    runtime.clear(sums := scratch.take(nbytes := 8 * len(table) * m * outputs), nbytes, stream)
    if not depth:
        return sums
    add = runtime.launcher(matrix.gpu, add_products)
    most = min(height, max(1, BAND_VALUES // columns))
    band = scratch.take(4 * most * columns)
    for number in np.unique(table[:, 1]).tolist():
        rows = scratch.upload(number * (height + matrix.gap) + np.arange(height, dtype=_INT64))
        for top in range(0, height, most):
            count = min(most, height - top)
            picked = View.dense(rows + 8 * top, (count,), _INT64)
            matrix.pick(picked, View.dense(band, (count, columns), F32.dtype), stream)
            for batch in np.flatnonzero(table[:, 1] == number).tolist():
                x_at, out_at = x + 8 * int(table[batch, 0]) * depth, sums + 8 * batch * m * outputs
                if transposed:
                    params = SumParams(
                        band, columns, count, 1, x_at + 8 * top, depth, out_at, outputs
                    )
                else:
                    params = SumParams(
                        band, count, columns, 0, x_at, depth, out_at + 8 * top, outputs
                    )
                add(params, m * ceil_div(params.outputs, OUTPUTS), stream)
    return sums


def multiply_into(
    matrix: DeviceMatrix,
    order: DeviceOrder | None,
    batches: Batches,
    x: View,
    out: View,
    bias: View | None,
    scratch: Scratch,
) -> None:
    """Rows of floats to float64 rows, with any strides. `bias` broadcasts to `out`, unrepeated."""
    gpu, transposed = matrix.gpu, batches.transposed
    dense = _in_doubles(gpu, x, scratch, order.columns_at if order and not transposed else 0)
    sums = View.dense(_sums(matrix, batches, dense.address, scratch), out.shape, _FLOAT64)
    addend = None
    if bias:
        kept = _in_doubles(gpu, bias, scratch)  # since `out` may overlap it
        steps = [step * (size > 1) for size, step in zip(kept.shape, kept.strides, strict=True)]
        addend = kept._replace(shape=out.shape, strides=tuple(steps))
    picks = order.places_at if order and transposed else 0
    copy(gpu, sums, out, scratch.stream, addend, picks, in_doubles=True)
