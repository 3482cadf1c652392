"""Splits float32 `x` into three bfloat16 terms, whose sum it is, for the tensor cores.

Each term takes the next eight bits of the significand, so nothing is rounded, and bfloat16 has
float32's range, so nothing is scaled. A row's terms alternate by K block:

    | columns 0-127: high | middle | low | columns 128-255: high | middle | low | ..
"""

from typing import NamedTuple

from numba import cuda

from tilequant_kernels.cuda.gemm.configs import FLOAT32_TERMS, TERM_BYTES
from tilequant_kernels.cuda.intrinsics import instructions as op
from tilequant_kernels.cuda.intrinsics.portable import BASIC_OPS, device, pdl_waiter, registers
from tilequant_kernels.cuda.runtime.kernel import Kernel
from tilequant_kernels.cuda.storage.layout import BLOCK_K
from tilequant_kernels.jit.casts import i64, u32
from tilequant_kernels.jit.params import Address
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.target import Device

THREADS, VALUES = 128, 8  # in a thread block, and for each thread
_INFINITY, _QUIET_NAN = 0x7F800000, 0x7FC00000
_from_bits, _to_bits = BASIC_OPS.from_bits, BASIC_OPS.to_bits


class SplitParams(NamedTuple):
    """`x` is aligned as the tensor-core kernels need. `blocks` thread blocks share a row."""

    x: Address
    x_pitch: int
    k: int
    terms: Address
    k_blocks: int
    blocks: int


@device
def _rest(bits: int) -> int:
    """What a float32 has beyond its top half. An infinity or a NaN has nothing more."""
    rest = _from_bits(bits) - _from_bits(bits & 0xFFFF0000)
    return u32(_to_bits(rest) if rest == rest else 0)


def split_rows(gpu: Device) -> Kernel:
    pdl_wait = pdl_waiter(gpu)
    pair = device(lambda bits, at: op.permute_bytes(bits[at], bits[at + 1], 0x7632))

    def kernel(params: SplitParams) -> None:
        row, block = divmod(u32(cuda.blockIdx.x), u32(params.blocks))
        column = VALUES * (i64(block) * THREADS + cuda.threadIdx.x)
        k_block, within = divmod(column, BLOCK_K)
        source = params.x + 4 * (i64(row) * params.x_pitch + column)
        target = params.terms + (i64(row) * params.k_blocks + k_block) * FLOAT32_TERMS * TERM_BYTES
        pdl_wait()
        first = op.load_words_or_zeros(source, column < params.k)
        bits = registers(first + op.load_words_or_zeros(source + 16, column + 4 < params.k))
        for at in unroll(VALUES):
            if bits[at] & 0x7FFFFFFF > _INFINITY:  # its top half alone might be an infinity
                bits[at] = _QUIET_NAN
        for term in unroll(FLOAT32_TERMS):
            halves = pair(bits, 0), pair(bits, 2), pair(bits, 4), pair(bits, 6)
            op.store_words_if(target + term * TERM_BYTES + 2 * within, halves, column < params.k)
            for at in unroll(VALUES):
                bits[at] = _rest(bits[at])

    return Kernel(kernel, SplitParams(0, 0, 0, 0, 0, 0), THREADS, uses_pdl=gpu.capability >= 90)
