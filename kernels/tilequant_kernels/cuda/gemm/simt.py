"""The plain blocked matmul: float32 arithmetic on any card, and in the simulator.

A block decodes 64 by 64 weights into shared memory, beside the matching columns of its rows of
`x`. Each thread then sums a few outputs.
"""

from typing import Any

import numpy as np
from numba import cuda

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.cuda.intrinsics.portable import device, fma, ops_for, registers, store_float
from tilequant_kernels.cuda.runtime.kernel import Kernel
from tilequant_kernels.cuda.storage.dense_io import corner_of
from tilequant_kernels.cuda.storage.layout import SLAB, SLOTS, TILE, WARP
from tilequant_kernels.cuda.storage.readers import NO_VALUES, strand_decoder
from tilequant_kernels.jit.unroll import unroll

from .addressing import addressing, bias_of
from .configs import Plain, Variant
from .params import Product

SIDE_BY_SIDE = 4  # the outputs along N that one thread sums


def multiply_plain(capability: int, scheme: Scheme, variant: Variant, shape: Plain) -> Kernel:
    tokens, threads, across = shape.tokens, shape.threads, variant.across
    example, segments, segment_at, _, target_of, element = addressing(variant.mode, tokens)
    lines = SLAB // SIDE_BY_SIDE  # threads along N
    down = tokens * lines // threads
    zeros = (np.float32(0),) * (down * SIDE_BY_SIDE)
    # The odd pitch spreads a column over the banks.
    w_shape, x_shape = (SLAB, SLAB + 1), (tokens, SLAB + 1)

    decode = strand_decoder(scheme, variant.field, ops_for(capability))

    @device
    def put(stage: Any, values: Any, corner: tuple[int, int], low: int, high: int) -> None:
        for slot in unroll(STRAND):
            row, column = corner[0] + SLOTS[slot][0], corner[1] + SLOTS[slot][1]
            output, summed = (column, row) if across else (row, column)
            stage[output, summed] = values[slot] if low <= summed < high else np.float32(0)

    def kernel(job: Product) -> None:
        thread, (number, block) = cuda.threadIdx.x, divmod(cuda.blockIdx.x, job.blocks_across)
        w_stage = cuda.shared.array(w_shape, np.float32)
        x_stage = cuda.shared.array(x_shape, np.float32)
        if number >= segments(job):
            return
        segment, totals = segment_at(job, number), registers(zeros)
        (warp, lane), (group, line) = divmod(thread, WARP), divmod(thread, lines)
        first = segment.first // TILE * TILE + block * SLAB

        for start in range(segment.low // SLAB * SLAB, segment.high, SLAB):
            left, top = (first, start) if across else (start, first)
            values, corner = registers(NO_VALUES), corner_of(lane, 0, warp)
            decode(job.weights, left // SLAB, top // TILE + warp, lane, values)
            put(w_stage, values, corner, segment.low - start, segment.high - start)
            for cell in range(thread, tokens * SLAB, threads):
                token, column = divmod(cell, SLAB)
                x_stage[token, column] = 0
                if token < segment.rows and segment.low <= start + column < segment.high:
                    x_stage[token, column] = element(job, segment, token, start + column)
            cuda.syncthreads()
            sums = registers(zeros)  # summing each stage apart keeps long rows accurate
            for column in range(SLAB):
                for at in unroll(down * SIDE_BY_SIDE):
                    x = x_stage[group * down + at // SIDE_BY_SIDE, column]
                    sums[at] = fma(x, w_stage[line + at % SIDE_BY_SIDE * lines, column], sums[at])
            for at in unroll(down * SIDE_BY_SIDE):
                totals[at] += sums[at]
            cuda.syncthreads()

        for at in unroll(down * SIDE_BY_SIDE):
            token, offset = group * down + at // SIDE_BY_SIDE, line + at % SIDE_BY_SIDE * lines
            x_stage[token, offset] = totals[at]
        cuda.syncthreads()
        for cell in range(thread, tokens * SLAB, threads):
            token, offset = divmod(cell, SLAB)
            row, column = target_of(job, segment, token), first + offset - segment.first
            if row >= 0 and 0 <= column < job.n:
                total = x_stage[token, offset] + bias_of(job, segment, column)
                store_float(total, job.out, row * job.out_pitch + column, job.kind)

    return Kernel(kernel, example, threads)
