"""Quantizes `x` for the 8-bit tensor cores, with one scale for each row."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import cuda

from tilequant_kernels.codec.encode.rounding import ROUNDER
from tilequant_kernels.cuda.gemm.configs import XType
from tilequant_kernels.cuda.intrinsics import instructions as op
from tilequant_kernels.cuda.intrinsics.device_ops import load_shared
from tilequant_kernels.cuda.intrinsics.portable import (
    BASIC_OPS,
    device,
    fma,
    pdl_waiter,
    registers,
    store,
)
from tilequant_kernels.cuda.runtime.kernel import Kernel
from tilequant_kernels.cuda.storage.layout import MMA_K, WARP
from tilequant_kernels.jit.casts import i32, i64, u32
from tilequant_kernels.jit.params import Address
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.target import Device

THREADS = 256
# A row is read once for its peak and again for its codes. Each thread keeps this many runs of 16
# in registers between the two, so only columns past 16384 come from memory twice.
HELD = 4
_LEAST_PEAK = np.float32(2.0**-110)  # so that its inverse times 448 is finite


class QuantizeParams(NamedTuple):
    """`x` is aligned as the tensor-core kernels need. Rows of `quantized` are whole K blocks."""

    x: Address
    x_pitch: int
    k: int
    quantized: Address
    pitch: int
    scales: Address


def _four_quantizer(dtype: str, x_type: XType) -> Callable[[int, int, np.float32], int]:
    """Make `quantize_four(near, far, factor)`, for the pairs at columns c and c + 8 of a run of 16.

    The four bytes come in the order that `dequant/to_8bit.py` gives the weights.
    """
    widen, to_bits = op.half2_of(dtype).unpack, BASIC_OPS.to_bits

    @device
    def to_int8(near: int, far: int, factor: np.float32) -> int:
        (a, b), (c, d) = widen(near), widen(far)
        low = op.permute_bytes(
            to_bits(fma(a, factor, ROUNDER)), to_bits(fma(c, factor, ROUNDER)), 0x40
        )
        high = op.permute_bytes(
            to_bits(fma(b, factor, ROUNDER)), to_bits(fma(d, factor, ROUNDER)), 0x40
        )
        return op.permute_bytes(low, high, 0x5410)

    @device
    def to_fp8(near: int, far: int, factor: np.float32) -> int:
        (a, b), (c, d) = widen(near), widen(far)
        return op.floats_to_e4m3(a * factor, b * factor, c * factor, d * factor)

    return to_int8 if x_type == "int8" else to_fp8


def quantize_rows(gpu: Device, dtype: str, x_type: XType) -> Kernel:
    """A thread block takes a row, and a thread 16 columns at a time."""
    quantize_four, pdl_wait = _four_quantizer(dtype, x_type), pdl_waiter(gpu)
    widen, top = op.half2_of(dtype).unpack, np.float32(127 if x_type == "int8" else 448)
    no_steps = ((u32(0),) * 8,) * HELD

    @device
    def read(params: QuantizeParams, row: Address, column: int) -> tuple:
        first = op.load_words_or_zeros(row + 2 * i64(column), column < params.k)
        return first + op.load_words_or_zeros(row + 2 * i64(column) + 16, column + 8 < params.k)

    @device
    def raised(peaks: int, words: tuple) -> int:
        """Comparing bits makes a NaN the peak, so that it reaches the row's outputs."""
        for at in unroll(8):
            peaks = op.larger_halves(peaks, words[at] & 0x7FFF7FFF)
        return peaks

    @device
    def write(
        params: QuantizeParams, row: Address, column: int, w: tuple, factor: np.float32
    ) -> None:
        left = quantize_four(w[0], w[4], factor), quantize_four(w[1], w[5], factor)
        right = quantize_four(w[2], w[6], factor), quantize_four(w[3], w[7], factor)
        op.store_words_if(row + i64(column), left, right, column < params.pitch)

    def kernel(params: QuantizeParams) -> None:
        thread, row = i32(cuda.threadIdx.x), i64(cuda.blockIdx.x)
        source, target = params.x + 2 * row * params.x_pitch, params.quantized + row * params.pitch
        shared = op.shared_start()
        held, peaks, beyond = registers(no_steps), u32(0), MMA_K * (HELD * THREADS + thread)
        pdl_wait()
        for at in unroll(HELD):
            held[at] = read(params, source, MMA_K * (at * THREADS + thread))
        for at in unroll(HELD):
            peaks = raised(peaks, held[at])
        for column in range(beyond, params.pitch, MMA_K * THREADS):
            peaks = raised(peaks, read(params, source, column))

        warp_peak = op.warp_maximum(max(peaks & 0xFFFF, peaks >> 16))
        if thread % WARP == 0:
            op.store_shared_word(shared + 4 * (thread // WARP), warp_peak)
        cuda.syncthreads()
        block_peak = op.warp_maximum(
            load_shared(np.uint32, shared + 4 * (thread % (THREADS // WARP)))
        )
        peak = widen(block_peak)[0]
        peak = _LEAST_PEAK if peak < _LEAST_PEAK else peak
        factor = top / peak

        if thread == 0:
            store(np.float32(peak / top), params.scales + 4 * row)
        for at in unroll(HELD):
            if MMA_K * at * THREADS < params.pitch:
                write(params, target, MMA_K * (at * THREADS + thread), held[at], factor)
        for column in range(beyond, params.pitch, MMA_K * THREADS):
            write(params, target, column, read(params, source, column), factor)

    return Kernel(kernel, QuantizeParams(0, 0, 0, 0, 0, 0), THREADS, 4 * THREADS // WARP, 4, True)
