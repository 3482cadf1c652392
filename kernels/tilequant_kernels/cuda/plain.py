"""The plain blocked matmul: float32 arithmetic on any card, and in the simulator.

A block decodes one slab of its weight rows into shared memory, beside the same columns of its
rows of `x`. Each thread then sums a few outputs.
"""

from typing import Any

import numpy as np
from numba import cuda

from ..layout.fields import Field
from ..layout.scheme import Scheme
from ..unroll import unroll
from .kernel import Kernel
from .portable import device, fma, load_float, ops_for, registers, store_float
from .readers import strand_decoder
from .slabs import SLAB, TILE, WARP
from .tiles import NO_PRODUCT, Plain, Product

ACROSS = 4  # the weight rows that one thread sums


def multiply_plain(
    capability: int, scheme: Scheme, field: Field, dtype: str, shape: Plain
) -> Kernel:
    tokens, rows, threads = shape.tokens, shape.rows, shape.threads
    lines = rows // ACROSS  # threads side by side along N
    down = tokens * lines // threads
    zeros = (np.float32(0),) * (down * ACROSS)
    # The odd pitch spreads a column over the banks.
    w_shape, x_shape = (rows, SLAB + 1), (tokens, SLAB + 1)

    @device
    def put(target: Any, row: int, column: int, value: np.float32) -> None:
        stage, top, width = target
        stage[top + row, column] = value if column < width else np.float32(0)

    decode = strand_decoder(scheme, field, ops_for(capability), put)

    def kernel(job: Product) -> None:
        weights, thread = job.weights, cuda.threadIdx.x
        w_stage = cuda.shared.array(w_shape, np.float32)
        x_stage = cuda.shared.array(x_shape, np.float32)
        token_block, row_block = divmod(cuda.blockIdx.x, (weights.rows + rows - 1) // rows)
        first_token, first_row = token_block * tokens, row_block * rows
        (warp, lane), (group, line) = divmod(thread, WARP), divmod(thread, lines)
        totals = registers(zeros)

        for slab in range(weights.slabs):
            width = weights.columns - slab * SLAB
            decode(weights, slab, first_row // TILE + warp, lane, (w_stage, warp * TILE, width))
            for cell in range(thread, tokens * SLAB, threads):
                token, column = divmod(cell, SLAB)
                x_stage[token, column] = 0
                if first_token + token < job.m and column < width:
                    index = (first_token + token) * job.x_pitch + slab * SLAB + column
                    x_stage[token, column] = load_float(job.x, index, job.kind)
            cuda.syncthreads()
            sums = registers(zeros)  # summing each slab apart keeps long rows accurate
            for column in range(SLAB):
                for at in unroll(down * ACROSS):
                    x = x_stage[group * down + at // ACROSS, column]
                    sums[at] = fma(x, w_stage[line + at % ACROSS * lines, column], sums[at])
            for at in unroll(down * ACROSS):
                totals[at] += sums[at]
            cuda.syncthreads()

        for at in unroll(down * ACROSS):
            token = first_token + group * down + at // ACROSS
            row, total = first_row + line + at % ACROSS * lines, totals[at]
            if token < job.m and row < weights.rows:
                if job.bias:
                    total += load_float(job.bias, row * job.bias_stride, job.bias_kind)
                store_float(total, job.out, token * job.out_pitch + row, job.kind)

    return Kernel(kernel, NO_PRODUCT, threads)
