"""Packs a listed product's rows of `x` for the copy engine, with zeros outside their range."""

from typing import NamedTuple

import numpy as np
from numba import cuda

from tilequant_kernels.cuda.gemm.addressing import addressing
from tilequant_kernels.cuda.gemm.params import Product
from tilequant_kernels.cuda.intrinsics.instructions import copy_sixteen_bytes
from tilequant_kernels.cuda.intrinsics.portable import follower, load, store
from tilequant_kernels.cuda.runtime.kernel import Kernel
from tilequant_kernels.cuda.storage.layout import CHUNK, WARP
from tilequant_kernels.jit.casts import u32
from tilequant_kernels.jit.params import Address

WARPS = 8  # each takes one row
PIECE = 8


class Gathering(NamedTuple):
    product: Product
    packed: Address
    pitch: int


def gather_rows(capability: int, tokens: int) -> Kernel:
    example, segments, segment_at, source_of, _, _ = addressing("listed", tokens)
    follow = follower(capability)

    def kernel(gathering: Gathering) -> None:
        job, lane = gathering.product, cuda.threadIdx.x % WARP
        number, token = divmod(u32(cuda.blockIdx.x * WARPS + cuda.threadIdx.x // WARP), u32(tokens))
        follow()
        if number >= segments(job):
            return
        segment = segment_at(job, number)
        if token >= segment.rows:
            return
        source = job.x + 2 * (source_of(job, segment, token) * job.x_pitch - segment.shift)
        target = gathering.packed + 2 * ((segment.x_row + token) * gathering.pitch - segment.origin)
        start, stop = segment.low & -CHUNK, segment.high + CHUNK - 1 & -CHUNK
        for column in range(start + PIECE * lane, stop, PIECE * WARP):
            if segment.low <= column <= segment.high - PIECE and segment.shift % PIECE == 0:
                copy_sixteen_bytes(target + 2 * column, source + 2 * column)
                continue
            for at in range(column, column + PIECE):
                is_inside = segment.low <= at < segment.high
                store(
                    np.uint16(load(np.uint16, source + 2 * at) if is_inside else 0), target + 2 * at
                )

    return Kernel(kernel, Gathering(example, 0, 0), WARP * WARPS, waits_itself=capability >= 90)
