"""The RMS norm of a single row of `x`, inside the small-M kernel. It saves a launch of about 2 µs.

Each thread block keeps the whole row in shared memory, in place of its warps' stages:

    | K block 0 | K block 1 | .. | the norm's weight | each warp's sum of squares |

A K block lies as the first row of a stage would. The mainloop takes the seven after it for that
stage's other rows, whose sums are never stored. Each warp normalises its own K blocks.
"""

import math
from collections.abc import Callable

import numpy as np
from numba import cuda

from tilequant_kernels.cuda.gemm.configs import Variant, x_pitch
from tilequant_kernels.cuda.gemm.params import GemmParams
from tilequant_kernels.cuda.intrinsics import instructions as op
from tilequant_kernels.cuda.intrinsics.device_ops import load_shared, store_shared
from tilequant_kernels.cuda.intrinsics.portable import (
    device,
    double_from_bits,
    exchange_float,
    registers,
)
from tilequant_kernels.cuda.storage.layout import BLOCK_K
from tilequant_kernels.jit.casts import i32, i64
from tilequant_kernels.jit.unroll import unroll

PIECE = 8  # the values that a lane takes at once. Half a warp takes a K block.


def row_normalizer(variant: Variant) -> Callable[..., None]:
    """Make `normalize(params, shared, k_blocks, warp, warps)`. It waits for earlier copies too."""
    if not variant.steps.norm:
        return device(lambda params, shared, k_blocks, warp, warps: None)
    half2, pitch, wait = op.half2_of(variant.dtype), x_pitch(variant.dtype), op.copies_waiter(0)
    unpack, pack, weight_size = half2.unpack, half2.pack, np.dtype(variant.steps.norm).itemsize
    Sum = np.float32 if variant.dtype == "float16" else np.float64  # squares must not overflow
    exchange = exchange_float if Sum is np.float32 else op.exchange_double

    @device
    def halves_at(address: int) -> op.Floats:
        a, b, c, d = op.load_shared_words(address)
        return unpack(a) + unpack(b) + unpack(c) + unpack(d)

    @device
    def weights_at(address: int) -> op.Floats:
        if weight_size == 2:
            return halves_at(address)
        return op.load_shared_four(address) + op.load_shared_four(address + 16)

    @device
    def normalize(params: GemmParams, shared: int, k_blocks: int, warp: int, warps: int) -> None:
        lane, weights = i32(cuda.threadIdx.x & 31), shared + k_blocks * pitch
        sums = weights + k_blocks * BLOCK_K * weight_size
        first, into = i32(warp + warps * (lane >> 4)), PIECE * (lane & 15)
        k_block = first
        while k_block < k_blocks:
            column = i64(i32(k_block * BLOCK_K + into))
            exists, target = column < params.k, shared + k_block * pitch + 2 * into
            op.copy_async_if(target, params.x + 2 * column, exists, True)
            for part in unroll(weight_size // 2):
                at = weight_size * column + 16 * part
                op.copy_async_if(weights + at, params.fused.norm + at, exists, True)
            k_block = i32(k_block + 2 * warps)
        op.commit_copies()
        wait()

        squares, k_block = Sum(0), first
        while k_block < k_blocks:
            values = registers(halves_at(shared + k_block * pitch + 2 * into))
            for at in unroll(PIECE):
                squares += Sum(values[at]) * Sum(values[at])
            k_block = i32(k_block + 2 * warps)
        for turn in unroll(5):
            squares += exchange(squares, 1 << turn)
        if lane == 0:
            store_shared(squares, sums + 8 * warp)
        cuda.syncthreads()
        total = load_shared(Sum, sums + 8 * (lane & 15)) if lane & 15 < warps else Sum(0)
        for turn in unroll(4):
            total += exchange(total, 1 << turn)
        eps = Sum(double_from_bits(params.fused.eps_bits))
        inverse = Sum(1) / Sum(math.sqrt(total / Sum(params.k) + eps))

        k_block = first
        while k_block < k_blocks:
            target, column = shared + k_block * pitch + 2 * into, k_block * BLOCK_K + into
            x = registers(halves_at(target))
            factors = registers(weights_at(weights + weight_size * column))
            for at in unroll(PIECE):
                x[at] = np.float32(Sum(x[at]) * inverse) * factors[at]
            words = pack(x[0], x[1]), pack(x[2], x[3]), pack(x[4], x[5]), pack(x[6], x[7])
            op.store_shared_words(target, words)
            k_block = i32(k_block + 2 * warps)
        cuda.syncthreads()  # the mainloop loads other warps' K blocks too

    return normalize
