"""Looks a codebook's levels up in shared memory: two instructions for a register of two weights.

A byte of codes picks one of 256 entries. If codes have up to four bits, the byte holds two and the
entry has both their levels. Each entry is repeated across all 32 banks, and a lane reads its own
copy, so no two lanes ever conflict:

    entry 0   [lane 0][lane 1] .. [lane 31]     128 bytes
    entry 1   [lane 0][lane 1] .. [lane 31]

For float32 `x` a level is three bfloat16 terms, and a copy is four words wide. Such loads are
served eight lanes at a time, so eight copies are enough. The table comes first in shared memory.
"""

from collections.abc import Callable

import numpy as np
from numba import cuda

from tilequant_kernels.codec.decoders.forms import Fragment
from tilequant_kernels.codec.decoders.ops import Words
from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import Strand, vector_reader
from tilequant_kernels.cuda.gemm.configs import CODEBOOK_BYTES, Variant, x_terms
from tilequant_kernels.cuda.intrinsics import instructions as op
from tilequant_kernels.cuda.intrinsics.ptx import device, ptx
from tilequant_kernels.cuda.storage.readers import word_of
from tilequant_kernels.jit.casts import i64, u32
from tilequant_kernels.jit.linked import link

ENTRIES, ENTRY_BYTES = 256, 128
PAIRED_BITS = 4

_load_word = ptx("ld.shared.b32 $0, [$1];", "r", "r", as_tuple=True)


def entries(scheme: Scheme, dtype: str) -> np.ndarray:
    """uint32 [256, 4]: sixteen bytes of each entry. The levels are divided by `codebook_scale`."""
    codes, half, terms = scheme.codes(), op.half2_of(dtype).number.dtype, []
    rest = codes.levels / np.float32(codes.codebook_scale)
    for _ in range(x_terms(dtype)):
        terms.append(rest.astype(half))
        rest = rest - terms[-1].astype(np.float32)
    words = np.resize(np.array(terms).view(np.uint16), (4, len(rest))).T.astype(np.uint32)
    byte, mask = np.arange(ENTRIES), len(rest) - 1
    return words[byte & mask] | words[byte >> PAIRED_BITS & mask] << 16


def table_copier(scheme: Scheme, variant: Variant) -> Callable[[int, int], None]:
    """Make `copy(thread, threads)`. Those threads must then wait for their copies, and meet."""
    if not variant.shared_codebook:
        return device(lambda thread, threads: None)
    source = ptx(f"mov.u64 $0, {link(entries(scheme, variant.dtype), 'global')};", "l", pure=True)

    @device
    def copy(thread: int, threads: int) -> None:
        at = u32(16 * thread)
        while at < CODEBOOK_BYTES:
            op.copy_async_if(
                op.shared_start() + at, source() + i64(at // ENTRY_BYTES * 16), True, True
            )
            at = u32(at + 16 * threads)
        op.commit_copies()

    return copy


def term_decoder(scheme: Scheme, dtype: str) -> Callable[[Words, int], tuple[Fragment, ...]]:
    """Make `decode(strand, step)`, which gives a fragment for each of the levels' terms."""
    bits, has_terms = scheme.field.bits, x_terms(dtype) > 1
    is_paired = bits <= PAIRED_BITS
    read_vector = vector_reader(Strand(bits, PAIRED_BITS if is_paired else 8), word_of, device)
    load, copy_bytes = (op.load_shared_words, 16) if has_terms else (_load_word, 4)

    @device
    def entry(four_bytes: int, byte: int) -> tuple:
        mine = op.shared_start() + cuda.threadIdx.x * copy_bytes % ENTRY_BYTES
        return load(op.dot_bytes(four_bytes, ENTRY_BYTES << 8 * byte, mine))

    @device
    def register(strand: Words, step: int, index: int) -> tuple:
        return entry(read_vector(strand, step), index)

    @device
    def wide_register(strand: Words, step: int, index: int) -> tuple:
        four_codes = read_vector(strand, 2 * step + index // 2)
        low, high = entry(four_codes, index % 2 * 2), entry(four_codes, index % 2 * 2 + 1)
        return (
            op.permute_bytes(low[0], high[0], 0x5410),
            op.permute_bytes(low[second], high[second], 0x5410),
            op.permute_bytes(low[third], high[third], 0x5410),
        )

    terms_of = register if is_paired else wide_register
    second, third = (1, 2) if has_terms else (0, 0)

    @device
    def decode(strand: Words, step: int) -> tuple[Fragment, ...]:
        a, b = terms_of(strand, step, 0), terms_of(strand, step, 1)
        c, d = terms_of(strand, step, 2), terms_of(strand, step, 3)
        return (
            (a[0], b[0], c[0], d[0]),
            (a[second], b[second], c[second], d[second]),
            (a[third], b[third], c[third], d[third]),
        )

    return decode
