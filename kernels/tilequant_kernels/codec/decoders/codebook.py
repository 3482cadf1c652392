"""Codebooks: an "unsigned" code picks an entry of a table.

A table of up to 16 entries fits in registers, where byte shuffles look many codes up at once.
Longer ones use the portable form, `Ops.table`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tilequant_kernels.layout.numbers import F16

from .forms import Codes, ColumnDecoder, DecodeFragment, Forms, Fragment, FragmentDecoder
from .ops import Decoder, PtxOps, SimdOps, Words

SHUFFLED_BITS = 4


def simd_bytes(codes: Codes, bias: int, simd: SimdOps) -> Decoder:
    assert codes.as_bytes is not None
    return simd.byte_table(codes.as_bytes.table + bias)


def simd_floats(codes: Codes, simd: SimdOps) -> ColumnDecoder | None:
    return shuffled_floats(codes, simd) or widened_bytes(codes, simd_bytes, simd)


def shuffled_floats(codes: Codes, simd: SimdOps) -> ColumnDecoder | None:
    if simd.column_table is None or codes.field.bits > SHUFFLED_BITS:
        return None
    return ColumnDecoder(simd.column_table(codes))


def widened_bytes(codes: Codes, form: Callable, simd: SimdOps) -> ColumnDecoder | None:
    """Decode to int8 by a strategy's `simd_bytes`, then convert those to floats."""
    if codes.as_bytes is None:
        return None
    to_bytes, widen = form(codes, 0, simd), simd.signed_columns
    return ColumnDecoder(simd.ops.jit(lambda pack: widen(to_bytes(pack))), codes.as_bytes.unit)


def ptx_fragments(codes: Codes, ptx: PtxOps) -> FragmentDecoder | None:
    bits, scale = codes.field.bits, codes.codebook_scale
    if bits > SHUFFLED_BITS:
        return None
    if ptx.number == F16 and np.isin(codes.levels, np.arange(-128, 128)).all():
        return FragmentDecoder(_permuted_integers(codes.levels, bits, ptx))
    return FragmentDecoder(permuted_halves(codes, ptx), scale)


def permuted_halves(codes: Codes, ptx: PtxOps) -> DecodeFragment:
    """Look up the low and the high byte of each half apart, then interleave them."""
    table = (codes.levels / codes.codebook_scale).astype(ptx.number.dtype).view(np.uint8)
    bits, permute_bytes = codes.field.bits, ptx.permute_bytes
    low_bytes, high_bytes = (
        _byte_table(table[byte::2], bits, ptx, codes.is_codebook) for byte in (0, 1)
    )

    @ptx.inline.jit
    def four(indices: int, selectors: int) -> tuple[int, int]:
        low, high = low_bytes(indices, selectors), high_bytes(indices, selectors)
        return permute_bytes(low, high, 0x5140), permute_bytes(low, high, 0x7362)

    return _by_nibbles(four, ptx)


def _permuted_integers(levels: np.ndarray, bits: int, ptx: PtxOps) -> DecodeFragment:
    """Entries that are int8 need one look-up. They become halves as in `integers.py`."""
    look_up = _byte_table((levels + 128).astype(np.uint8), bits, ptx)
    power, one, addend = ptx.pair(1024), ptx.pair(1), ptx.pair(-1024 - 128)
    fma, permute_bytes = ptx.fma, ptx.permute_bytes

    @ptx.inline.jit
    def four(indices: int, selectors: int) -> tuple[int, int]:
        found = look_up(indices, selectors)
        first, second = permute_bytes(found, power, 0x5150), permute_bytes(found, power, 0x5352)
        return fma(first, one, addend), fma(second, one, addend)

    return _by_nibbles(four, ptx)


def _byte_table(
    table: np.ndarray, bits: int, ptx: PtxOps, is_linked: bool = False
) -> Callable[[int, int], int]:
    """Make `look_up(indices, selectors)`, for four codes.

    One permute indexes eight bytes. Sixteen take one for each half of the table, and a third that
    picks between the two answers by `selectors`.
    """
    words, permute_bytes = np.resize(table, 16).view(np.uint32), ptx.permute_bytes
    constants = tuple(words.tolist())
    word = ptx.linked(words) if is_linked else ptx.inline.jit(lambda at: constants[at])

    @ptx.inline.jit
    def look_up(indices: int, selectors: int) -> int:
        lower = permute_bytes(word(0), word(1), indices)
        if bits < 4:
            return lower
        return permute_bytes(lower, permute_bytes(word(2), word(3), indices), selectors)

    return look_up


def _by_nibbles(four: Callable[[int, int], tuple[int, int]], ptx: PtxOps) -> DecodeFragment:
    """`four(indices, selectors)` decodes four neighbouring nibbles to two registers.

    `indices` has each code's low three bits, and `selectors` is built from its fourth.
    """
    read_vector, and_xor = ptx.vector_reader(4), ptx.and_xor

    @ptx.inline.jit
    def decode(strand: Words, step: int) -> Fragment:
        eight: Any = np.uint32(read_vector(strand, step))
        indices, selectors = eight & 0x77777777, and_xor(eight >> 1, 0x44444444, 0x32103210)
        return four(indices, selectors) + four(indices >> 16, selectors >> 16)

    return decode


FORMS = Forms(lambda field, ops: ops.to_float, simd_floats, simd_bytes, ptx_fragments)
