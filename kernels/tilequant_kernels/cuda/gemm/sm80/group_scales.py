"""A group's scales and shifts in float32, for the kernels that apply them to its sums.

The four lanes of a quad hold the same two rows, so each would decode the same scales. Those of a
K-quant cost as much as its codes. There each lane decodes one group in four, and shuffles pass the
results round, which makes one row of `x` 12% faster.
"""

from collections.abc import Callable

import numpy as np
from numba import cuda

from tilequant_kernels.codec.decoders.ops import Words
from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.cuda.gemm.accumulators import Floats
from tilequant_kernels.cuda.intrinsics.portable import device, ops_for, registers
from tilequant_kernels.cuda.intrinsics.ptx import ptx
from tilequant_kernels.cuda.storage.layout import BLOCK_K, QUAD, TileLayout
from tilequant_kernels.cuda.storage.readers import packed_scale_readers, word_of
from tilequant_kernels.jit.casts import u32
from tilequant_kernels.layout.fields import Float, Fp8
from tilequant_kernels.layout.target import Device

_from_quad = ptx("shfl.sync.idx.b32 $0, $1, $2, 0x1c1f, -1;", "f", "fr")  # (value, lane of four)


def shares_scales(scheme: Scheme) -> bool:
    """Whether halves scale the K block and small integers its groups, four of them in two words."""
    size, entries = scheme.group_size(BLOCK_K), TileLayout.of(scheme).entries
    fine = [entry for entry in entries if entry.group_size < BLOCK_K]
    return (
        QUAD * size <= BLOCK_K
        and len(fine) < len(entries)
        and all(entry in fine or entry.bits >= 16 for entry in entries)
        and all(
            entry.group_size == size
            and not isinstance(scheme.scale_tensors[entry.position].field, Float | Fp8)
            and all(
                (entry.first_bit + 2 * group * entry.bits) % 32 + 2 * QUAD * entry.bits <= 64
                for group in range(0, BLOCK_K // size, QUAD)
            )
            for entry in fine
        )
    )


def _own_code_reader(words: int) -> Callable[[Words, int, int], int]:
    """Asked for a small code of some group, lane `i` of a quad gives that of `i` groups later."""

    @device
    def code(packed_scales: Words, bit: int, bits: int) -> int:
        high = word_of(packed_scales, min((bit >> 5) + 1, words - 1))
        later = 2 * bits * (cuda.threadIdx.x & QUAD - 1) * (bits < 16)
        both = word_of(packed_scales, bit >> 5) | high << 32
        return u32(both >> (bit & 31) + later) & (1 << bits) - 1

    return code


def group_scale_reader(
    gpu: Device, scheme: Scheme, decoder_scale: float
) -> Callable[[Words, int], Floats]:
    """Make `read(packed_scales, column)`: two rows' scales, then their shifts / `decoder_scale`."""
    is_shared, size, is_affine = shares_scales(scheme), scheme.group_size(BLOCK_K), scheme.is_affine
    own_codes = [_own_code_reader(TileLayout.of(scheme).scale_words)] * is_shared
    scale_of, _, _, shift_of = packed_scale_readers(scheme, ops_for(gpu), *own_codes)
    shrink = np.float32(1 / decoder_scale)

    @device
    def read(words: Words, column: int) -> Floats:
        upper, lower = (registers(words), column, 0), (registers(words), column, 1)
        first, second = scale_of(upper), scale_of(lower)
        return first, second, shift_of(upper, first) * shrink, shift_of(lower, second) * shrink

    @device
    def read_shared(words: Words, column: int) -> Floats:
        lane = column // size % QUAD
        a, b, c, d = read(words, column - lane * size)  # the compiler does this once for all four
        if is_affine:
            c, d = _from_quad(c, lane), _from_quad(d, lane)
        return _from_quad(a, lane), _from_quad(b, lane), c, d

    return read_shared if is_shared else read
