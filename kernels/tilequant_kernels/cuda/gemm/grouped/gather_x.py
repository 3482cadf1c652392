"""Copies a grouped GEMM's rows of `x` into their sorted order, where the TMA can read them.

The wgmma kernel sums whole K blocks, so columns outside a row's range of K become zeros.
"""

from typing import NamedTuple

import numpy as np
from numba import cuda

from tilequant_kernels.cuda.gemm.addressing import addressing
from tilequant_kernels.cuda.gemm.params import GemmParams
from tilequant_kernels.cuda.intrinsics.instructions import copy_sixteen_bytes
from tilequant_kernels.cuda.intrinsics.portable import load, pdl_waiter, store
from tilequant_kernels.cuda.runtime.kernel import Kernel
from tilequant_kernels.cuda.storage.layout import BLOCK_K, WARP
from tilequant_kernels.jit.casts import u32
from tilequant_kernels.jit.params import Address
from tilequant_kernels.layout.target import Device

WARPS = 8  # each takes one row
PIECE = 8  # the halves in one 16-byte copy


class GatherParams(NamedTuple):
    gemm: GemmParams
    gathered: Address
    pitch: int


def gather_x_kernel(gpu: Device, block_m: int) -> Kernel:
    example, m_blocks, m_block_at, source_of, _, _ = addressing("grouped", block_m)
    pdl_wait = pdl_waiter(gpu)

    def kernel(gather: GatherParams) -> None:
        params, lane = gather.gemm, cuda.threadIdx.x % WARP
        warp = cuda.blockIdx.x * WARPS + cuda.threadIdx.x // WARP
        number, token = divmod(u32(warp), u32(block_m))
        pdl_wait()
        if number >= m_blocks(params):
            return
        m_block = m_block_at(params, number)
        if token >= m_block.rows:
            return
        source_row, target_row = source_of(params, m_block, token), m_block.tma_row + token
        source = params.x + 2 * (source_row * params.x_pitch - m_block.x_shift)
        target = gather.gathered + 2 * (target_row * gather.pitch - m_block.tma_shift)
        start, stop = m_block.k_start & -BLOCK_K, m_block.k_stop + BLOCK_K - 1 & -BLOCK_K
        for column in range(start + PIECE * lane, stop, PIECE * WARP):
            if m_block.k_start <= column <= m_block.k_stop - PIECE and m_block.x_shift % PIECE == 0:
                copy_sixteen_bytes(target + 2 * column, source + 2 * column)
                continue
            for at in range(column, column + PIECE):
                is_inside = m_block.k_start <= at < m_block.k_stop
                bits = load(np.uint16, source + 2 * at) if is_inside else 0
                store(np.uint16(bits), target + 2 * at)

    return Kernel(kernel, GatherParams(example, 0, 0), WARP * WARPS, uses_pdl=gpu.capability >= 90)
