"""The "plain" kernel: a float32 GEMM without tensor cores, for any card and the simulator.

For each K tile, a thread block decodes 64 by 64 weights into shared memory, beside the matching
columns of its rows of `x`. Each thread then sums `thread_m` by `THREAD_N` outputs.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.cuda.intrinsics.portable import (
    KINDS,
    device,
    fma,
    larger,
    load_float,
    registers,
    store,
    store_float,
)
from tilequant_kernels.cuda.runtime.kernel import Kernel
from tilequant_kernels.cuda.storage.dense_io import origin_finder
from tilequant_kernels.cuda.storage.layout import TILE_K, TILE_N, WARP, fragment_order
from tilequant_kernels.cuda.storage.readers import NO_VALUES, strand_decoder
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.numbers import as_dtype
from tilequant_kernels.layout.target import Device

from .addressing import addressing
from .configs import CARRY_K, SimtConfig, Steps, Variant
from .epilogue import finish, load_addend, step_applier
from .params import GemmParams, MBlock
from .tile_maxima import NO_MERIT, maximum_at, merit_maker

THREAD_N = 4  # the outputs along N that one thread sums
_ONE = np.float32(1)  # the decoded weights already have their channel scales


def _values_writer(steps: Steps, config: SimtConfig, target_of: Callable) -> Callable[..., None]:
    """Make `write(params, m_block, first column, totals)`, for totals in shared memory."""
    apply_steps, has_gates, has_residual = (
        step_applier(steps),
        bool(steps.gate),
        bool(steps.residual),
    )
    residual_kind = KINDS[as_dtype(steps.residual or "float32")]
    cells, threads = config.block_m * TILE_K, config.threads

    @device
    def write_one(params: GemmParams, value: np.float32, row: int, column: int) -> None:
        fused, gate, residual = params.fused, _ONE, _ONE
        if has_gates:
            gate = load_float(fused.gates, row * fused.gates_pitch + column, params.kind)
        if has_residual:
            residual = load_float(
                fused.residual, row * fused.residual_pitch + column, residual_kind
            )
        value = apply_steps(value, gate, residual)
        store_float(value, params.out, row * params.out_pitch + column, params.kind)

    @device
    def write(params: GemmParams, m_block: MBlock, first: int, totals: Any) -> None:
        for cell in range(cuda.threadIdx.x, cells, threads):
            token, offset = divmod(cell, TILE_K)
            row, column = target_of(params, m_block, token), first + offset
            if row >= 0 and 0 <= column < params.n:
                total = finish(totals[token, offset], _ONE, load_addend(params, m_block, column))
                write_one(params, total, row, column)

    return write


def _maxima_writer(steps: Steps, config: SimtConfig, target_of: Callable) -> Callable[..., None]:
    """Likewise for a search. A thread takes one token's tile."""
    as_merit, block_m, is_cosine = (
        merit_maker(steps.metric),
        config.block_m,
        steps.metric == "cosine",
    )
    assert block_m * TILE_K // TILE_N <= config.threads

    @device
    def write(params: GemmParams, m_block: MBlock, first: int, totals: Any) -> None:
        tile, token = divmod(cuda.threadIdx.x, block_m)
        row, start, best = target_of(params, m_block, token), tile * TILE_N, NO_MERIT
        if row >= 0 and start < min(TILE_K, params.n - first):
            for offset in range(start, start + TILE_N):
                scale, addend = as_merit(params, first + offset, _ONE)
                merit = finish(totals[token, offset], scale, addend)
                if is_cosine:  # as in `merit_of`, a sum that overflowed gives NaN
                    merit += merit * np.float32(0)
                best = larger((best, merit))
            store(best, maximum_at(params, row, first + start))

    return write


def simt_kernel(gpu: Device, scheme: Scheme, variant: Variant, config: SimtConfig) -> Kernel:
    block_m, threads, transposed = config.block_m, config.threads, variant.transposed
    example, m_blocks, m_block_at, _, target_of, element = addressing(variant.mode, block_m)
    threads_n = TILE_K // THREAD_N
    thread_m = block_m * threads_n // threads
    zeros = (np.float32(0),) * (thread_m * THREAD_N)
    carries, double_zeros = config.carries, (np.float64(0),) * len(zeros)
    # An odd pitch spreads a column over the banks of shared memory.
    w_shape, x_shape = (TILE_K, TILE_K + 1), (block_m, TILE_K + 1)

    decode = strand_decoder(gpu, scheme, variant.field)
    origin_of, slots = origin_finder(gpu), fragment_order(gpu).slots

    @device
    def put(stage: Any, values: Any, origin: tuple[int, int], low: int, high: int) -> None:
        for slot in unroll(STRAND):
            row, column = origin[0] + slots[slot][0], origin[1] + slots[slot][1]
            output, summed = (column, row) if transposed else (row, column)
            stage[output, summed] = values[slot] if low <= summed < high else np.float32(0)

    writer = _maxima_writer if variant.steps.metric else _values_writer
    write = writer(variant.steps, config, target_of)

    def kernel(params: GemmParams) -> None:
        thread, (number, block) = cuda.threadIdx.x, divmod(cuda.blockIdx.x, params.n_blocks)
        w_stage = cuda.shared.array(w_shape, np.float32)
        x_stage = cuda.shared.array(x_shape, np.float32)
        if number >= m_blocks(params):
            return
        m_block, totals = m_block_at(params, number), registers(zeros)
        carried = registers(double_zeros)
        (warp, lane), (along_m, along_n) = divmod(thread, WARP), divmod(thread, threads_n)
        first = m_block.n_start // TILE_N * TILE_N + block * TILE_K

        for start in range(m_block.k_start // TILE_K * TILE_K, m_block.k_stop, TILE_K):
            left, top = (first, start) if transposed else (start, first)
            values, origin = registers(NO_VALUES), origin_of(lane, 0, warp)
            decode(params.weights, left // TILE_K, top // TILE_N + warp, lane, values)
            put(w_stage, values, origin, m_block.k_start - start, m_block.k_stop - start)
            for cell in range(thread, block_m * TILE_K, threads):
                token, column = divmod(cell, TILE_K)
                x_stage[token, column] = 0
                if token < m_block.rows and m_block.k_start <= start + column < m_block.k_stop:
                    x_stage[token, column] = element(params, m_block, token, start + column)
            cuda.syncthreads()
            sums = registers(zeros)  # summing each stage apart keeps long rows accurate
            for column in range(TILE_K):
                for at in unroll(thread_m * THREAD_N):
                    x = x_stage[along_m * thread_m + at // THREAD_N, column]
                    sums[at] = fma(
                        x, w_stage[along_n + at % THREAD_N * threads_n, column], sums[at]
                    )
            for at in unroll(thread_m * THREAD_N):
                totals[at] += sums[at]
            if carries and (start + TILE_K) % CARRY_K == 0:
                for at in unroll(thread_m * THREAD_N):
                    carried[at] += totals[at]
                    totals[at] = 0
            cuda.syncthreads()

        for at in unroll(thread_m * THREAD_N):
            token, offset = along_m * thread_m + at // THREAD_N, along_n + at % THREAD_N * threads_n
            x_stage[token, offset] = carried[at] + totals[at] if carries else totals[at]
        cuda.syncthreads()
        write(params, m_block, first - m_block.n_start, x_stage)

    return Kernel(kernel, example, threads)
