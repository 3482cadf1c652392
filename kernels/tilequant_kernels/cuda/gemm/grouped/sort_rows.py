"""Sorts a grouped GEMM's rows by their matrix, on the GPU, and cuts them into M blocks.

It is a counting sort in one thread block. The order of rows inside a matrix may vary from run to
run, but no result depends on it. A route or an end that is out of range fills its rows with NaN.
"""

from typing import NamedTuple

import numpy as np
from numba import cuda

from tilequant_kernels.cuda.gemm.params import (
    M_BLOCK_BYTES,
    GroupTables,
    IndexTable,
    MBlock,
    table_entry,
)
from tilequant_kernels.cuda.intrinsics.portable import device, pdl_waiter, store
from tilequant_kernels.cuda.runtime.kernel import Kernel
from tilequant_kernels.cuda.storage.layout import BLOCK_K
from tilequant_kernels.jit.casts import i32, i64, u32
from tilequant_kernels.layout.target import Device
from tilequant_kernels.planning.problem import INVALID, PADDING

BATCHES, ROUTES, ROW_ENDS, K_ENDS = range(4)
KINDS = {"batches": BATCHES, "routes": ROUTES, "row ends": ROW_ENDS, "k ends": K_ENDS}
RANK = 14  # the most batch axes, and the rows


class SortParams(NamedTuple):
    """Shapes and strides go innermost first. For routes, `w_strides` are the table's, in bytes.

    `gap` counts the spare rows after each matrix.
    """

    table: IndexTable
    tables: GroupTables
    kind: int
    m: int
    n: int
    k: int
    matrices: int
    gap: int
    is_transposed: int
    rank: int
    shape: tuple[int, ...]
    x_strides: tuple[int, ...]
    w_strides: tuple[int, ...]


@device
def _end(params: SortParams, group: int) -> int:
    return table_entry(params.table, group * params.table.stride) if group >= 0 else 0


@device
def _offsets(params: SortParams, row: int) -> tuple[int, int]:
    """A row's coordinates times `x_strides`, and times `w_strides`."""
    rest, source, matrix = u32(row), 0, 0
    for axis in range(params.rank):
        size = u32(params.shape[axis])
        index, rest = i64(rest % size), u32(rest // size)
        source += index * params.x_strides[axis]
        matrix += index * params.w_strides[axis]
    return source, matrix


@device
def _matrix_of(params: SortParams, row: int) -> int:
    if params.kind == ROW_ENDS:
        low, high = 0, params.matrices
        while low < high:
            middle = low + high >> 1
            low, high = (middle + 1, high) if _end(params, middle) <= row else (low, middle)
        return low if low < params.matrices else PADDING
    matrix = _offsets(params, row)[1]
    if params.kind == ROUTES:
        matrix = table_entry(params.table, matrix)
    return matrix if PADDING <= matrix < params.matrices else INVALID


@device
def _m_block_of(params: SortParams, matrix: int, position: int, rows: int) -> MBlock:
    if matrix < 0:
        return MBlock(position, rows, matrix, 0, 0, 0, 0, 0, 0)
    if params.kind == K_ENDS:
        # Neighbouring groups may share a K block, so each is gathered one block further along.
        low = _end(params, matrix - 1)
        high = _end(params, matrix)
        tma_row = position - matrix * params.shape[0]
        return MBlock(position, rows, matrix, 0, low, high, 0, tma_row, -BLOCK_K * matrix)
    if params.is_transposed:
        low = matrix * (params.k + params.gap)
        return MBlock(position, rows, matrix, 0, low, low + params.k, low, position, low & -BLOCK_K)
    n_start = matrix * (params.n + params.gap)
    return MBlock(position, rows, matrix, n_start, 0, params.k, 0, position, 0)


def sort_rows_kernel(gpu: Device, block_m: int, threads: int) -> Kernel:
    """Each round counts, lists and places the rows of `threads` matrices, one to a thread.

    `INVALID` and `PADDING` count as matrices, and come first.
    """
    pdl_wait, fields = pdl_waiter(gpu), len(MBlock._fields)

    def kernel(params: SortParams) -> None:
        thread, tables = cuda.threadIdx.x, params.tables
        counts = cuda.shared.array(threads, np.int32)
        pdl_wait()
        is_wrong, limit = False, params.m if params.kind == ROW_ENDS else params.k
        for group in range(thread, params.matrices if params.kind >= ROW_ENDS else 0, threads):
            is_wrong |= not _end(params, group - 1) <= _end(params, group) <= limit
        is_wrong, positions, m_blocks = cuda.syncthreads_or(i32(is_wrong)) != 0, 0, 0

        for base in range(INVALID, params.matrices, threads):
            counts[thread] = 0
            cuda.syncthreads()
            for row in range(thread, params.m, threads):
                matrix = (INVALID if is_wrong else _matrix_of(params, row)) - base
                if 0 <= matrix < threads:
                    cuda.atomic.add(counts, matrix, 1)
            cuda.syncthreads()

            mine, start, slot = int(counts[thread]), 0, 0
            for other in range(min(threads, params.matrices - base)):
                if other == thread:
                    start, slot = positions, m_blocks
                positions += int(counts[other])
                m_blocks += i64(u32(counts[other] + block_m - 1) // u32(block_m))
            for done in range(0, mine, block_m):
                m_block = _m_block_of(
                    params, base + thread, start + done, min(mine - done, block_m)
                )
                for field in range(fields):
                    store(
                        np.int64(m_block[field]), tables.m_blocks + slot * M_BLOCK_BYTES + 8 * field
                    )
                slot += 1
            cuda.syncthreads()

            counts[thread] = start
            cuda.syncthreads()
            for row in range(thread, params.m, threads):
                matrix = (INVALID if is_wrong else _matrix_of(params, row)) - base
                if 0 <= matrix < threads:
                    position = (
                        row if params.kind == K_ENDS else int(cuda.atomic.add(counts, matrix, 1))
                    )
                    store(np.int64(row), tables.order + 8 * position)
                    store(np.int64(_offsets(params, row)[0]), tables.sources + 8 * position)
            cuda.syncthreads()
        if thread == 0:
            store(np.int64(m_blocks), tables.total)

    example = SortParams._make(
        [IndexTable(), GroupTables(0, 0, 0, 0), *[0] * 8, *[(0,) * RANK] * 3]
    )
    return Kernel(kernel, example, threads, uses_pdl=gpu.capability >= 90)
