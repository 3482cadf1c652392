"""Sorts a listed product's rows by their matrix, on the GPU, so that the host never waits.

It is one block's counting sort. The order of rows inside a matrix may vary from run to run, but
no result depends on it. A route or an end that is out of range fills its rows with NaN.
"""

from typing import NamedTuple

import numpy as np
from numba import cuda

from tilequant_kernels.cuda.gemm.params import SEGMENT_BYTES, Listed, Segment, Table, table_entry
from tilequant_kernels.cuda.intrinsics.portable import device, follower, store
from tilequant_kernels.cuda.runtime.kernel import Kernel
from tilequant_kernels.cuda.storage.layout import CHUNK
from tilequant_kernels.jit.casts import i32, i64, u32
from tilequant_kernels.planning.problem import INVALID, PADDING

BATCHES, ROUTES, ROW_ENDS, DEPTH_ENDS = range(4)
KINDS = {"batches": BATCHES, "routes": ROUTES, "row ends": ROW_ENDS, "depth ends": DEPTH_ENDS}
RANK = 14  # the most batch axes, and the rows


class Sorting(NamedTuple):
    """Shapes and strides go innermost first. For routes, `w_strides` are the table's, in bytes."""

    table: Table
    listed: Listed
    kind: int
    m: int
    n: int
    k: int
    matrices: int
    is_across: int
    rank: int
    shape: tuple[int, ...]
    x_strides: tuple[int, ...]
    w_strides: tuple[int, ...]


@device
def _end(job: Sorting, group: int) -> int:
    return table_entry(job.table, group * job.table.stride) if group >= 0 else 0


@device
def _offsets(job: Sorting, row: int) -> tuple[int, int]:
    """A row's coordinates times `x_strides`, and times `w_strides`."""
    rest, source, matrix = u32(row), 0, 0
    for axis in range(job.rank):
        size = u32(job.shape[axis])
        index, rest = i64(rest % size), u32(rest // size)
        source, matrix = source + index * job.x_strides[axis], matrix + index * job.w_strides[axis]
    return source, matrix


@device
def _matrix_of(job: Sorting, row: int) -> int:
    if job.kind == ROW_ENDS:
        low, high = 0, job.matrices
        while low < high:
            middle = low + high >> 1
            low, high = (middle + 1, high) if _end(job, middle) <= row else (low, middle)
        return low if low < job.matrices else PADDING
    matrix = _offsets(job, row)[1]
    if job.kind == ROUTES:
        matrix = table_entry(job.table, matrix)
    return matrix if PADDING <= matrix < job.matrices else INVALID


@device
def _segment_of(job: Sorting, matrix: int, position: int, rows: int) -> Segment:
    if matrix < 0:
        return Segment(position, rows, matrix, 0, 0, 0, 0, 0, 0)
    if job.kind == DEPTH_ENDS:
        # Neighbouring groups may share a chunk, so each is packed one chunk further along.
        low = _end(job, matrix - 1)
        high = _end(job, matrix)
        x_row = position - matrix * job.shape[0]
        return Segment(position, rows, matrix, 0, low, high, 0, x_row, -CHUNK * matrix)
    if job.is_across:
        low = matrix * job.k
        return Segment(position, rows, matrix, 0, low, low + job.k, low, position, low & -CHUNK)
    return Segment(position, rows, matrix, matrix * job.n, 0, job.k, 0, position, 0)


def list_rows(capability: int, tokens: int, threads: int) -> Kernel:
    """Each round sorts the rows of `threads` matrices, the two that mean "none" coming first."""
    follow, fields = follower(capability), len(Segment._fields)

    def kernel(job: Sorting) -> None:
        thread, listed = cuda.threadIdx.x, job.listed
        counts = cuda.shared.array(threads, np.int32)
        follow()
        is_wrong, limit = False, job.m if job.kind == ROW_ENDS else job.k
        for group in range(thread, job.matrices if job.kind >= ROW_ENDS else 0, threads):
            is_wrong |= not _end(job, group - 1) <= _end(job, group) <= limit
        is_wrong, positions, segments = cuda.syncthreads_or(i32(is_wrong)) != 0, 0, 0

        for base in range(INVALID, job.matrices, threads):
            counts[thread] = 0
            cuda.syncthreads()
            for row in range(thread, job.m, threads):
                matrix = (INVALID if is_wrong else _matrix_of(job, row)) - base
                if 0 <= matrix < threads:
                    cuda.atomic.add(counts, matrix, 1)
            cuda.syncthreads()

            mine, start, slot = int(counts[thread]), 0, 0
            for other in range(min(threads, job.matrices - base)):
                if other == thread:
                    start, slot = positions, segments
                positions += int(counts[other])
                segments += i64(u32(counts[other] + tokens - 1) // u32(tokens))
            for done in range(0, mine, tokens):
                segment = _segment_of(job, base + thread, start + done, min(mine - done, tokens))
                for field in range(fields):
                    store(
                        np.int64(segment[field]), listed.segments + slot * SEGMENT_BYTES + 8 * field
                    )
                slot += 1
            cuda.syncthreads()

            counts[thread] = start
            cuda.syncthreads()
            for row in range(thread, job.m, threads):
                matrix = (INVALID if is_wrong else _matrix_of(job, row)) - base
                if 0 <= matrix < threads:
                    position = (
                        row if job.kind == DEPTH_ENDS else int(cuda.atomic.add(counts, matrix, 1))
                    )
                    store(np.int64(row), listed.order + 8 * position)
                    store(np.int64(_offsets(job, row)[0]), listed.sources + 8 * position)
            cuda.syncthreads()
        if thread == 0:
            store(np.int64(segments), listed.total)

    example = Sorting._make([Table(), Listed(0, 0, 0, 0), *[0] * 7, *[(0,) * RANK] * 3])
    return Kernel(kernel, example, threads, waits_itself=capability >= 90)
