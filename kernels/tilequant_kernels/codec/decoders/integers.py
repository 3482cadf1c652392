"""The "unsigned" and "sign-extended" strategies: the code is the level, give or take a constant."""

import numpy as np

from tilequant_kernels.layout.fields import Field, Index

from . import codebook
from .forms import Codes, ColumnDecoder, DecodeFragment, Forms, FragmentDecoder, by_register
from .ops import BOTH_HALVES, Decoder, Lanes, Ops, PtxOps, SimdOps, Words


def portable(field: Field, ops: Ops) -> Decoder:
    if isinstance(field, Index):
        return ops.to_float
    to_float, sign = ops.to_float, 1 << (field.bits - 1)
    excess = np.float32(sign)

    @ops.jit
    def sign_extended(code: Lanes) -> Lanes:
        return to_float(code ^ sign) - excess

    return sign_extended


def simd_bytes(codes: Codes, bias: int, simd: SimdOps) -> Decoder:
    sign_bit, subtracted = codes.sign_bit, codes.bias - bias
    return simd.ops.jit(lambda pack: (pack ^ sign_bit) - subtracted)


def simd_floats(codes: Codes, simd: SimdOps) -> ColumnDecoder | None:
    """Up to four bits, looking the floats up is faster than converting integers."""
    return codebook.shuffled_floats(codes, simd) or codebook.widened_bytes(codes, simd_bytes, simd)


def ptx_fragments(codes: Codes, ptx: PtxOps) -> FragmentDecoder:
    """With no conversion instruction: OR a code into the mantissa of a power of two.

    If the mantissa's last bit is worth one, the half is that power plus the code, and one FMA
    takes the power and the code's bias off again, for two weights at once.
    """
    return FragmentDecoder((_from_halves if ptx.lane_bits == 16 else _from_bytes)(codes, ptx))


def _from_halves(codes: Codes, ptx: PtxOps) -> DecodeFragment:
    """For codes 16 bits apart. A code that lies higher in the mantissa takes a smaller power.

    So one shift serves all the codes that fit in a mantissa.
    """
    bits, mantissa, fma, and_xor = codes.field.bits, ptx.number.mantissa_bits, ptx.fma, ptx.and_xor
    bits_per_shift, one, sign_bit = mantissa // bits * bits, ptx.pair(1), codes.sign_bit
    powers = tuple(ptx.pair(2.0 ** (mantissa - at)) for at in range(bits_per_shift))
    addends = tuple(
        ptx.pair(-(2.0 ** (mantissa - at)) - codes.bias) for at in range(bits_per_shift)
    )

    @ptx.inline.jit
    def register(strand: Words, index: int) -> int:
        word, bit = divmod(index * bits, 16)
        at = bit % bits_per_shift
        mask, flip = ((1 << bits) - 1 << at) * BOTH_HALVES, (sign_bit << at) * BOTH_HALVES
        return fma(and_xor(strand[word] >> bit - at, mask, powers[at] | flip), one, addends[at])

    return by_register(register, ptx.inline.jit)


def _from_bytes(codes: Codes, ptx: PtxOps) -> DecodeFragment:
    """For codes a byte apart. One byte permute puts two of them under the power's exponent."""
    mantissa, read_vector, jit = ptx.number.mantissa_bits, ptx.vector_reader(8), ptx.inline.jit
    fma, and_xor, permute_bytes = ptx.fma, ptx.and_xor, ptx.permute_bytes
    power, one, minus_one = ptx.pair(2.0**mantissa), ptx.pair(1), ptx.pair(-1)
    flip, addend = codes.sign_bit * 0x01010101, ptx.pair(-(2.0**mantissa) - codes.bias)

    @jit
    def register(strand: Words, index: int) -> int:
        four = read_vector(strand, index // 2) ^ flip
        return fma(permute_bytes(four, power, 0x5352 if index % 2 else 0x5150), one, addend)

    @jit
    def wide_register(strand: Words, index: int) -> int:
        # bfloat16's mantissa holds seven bits. The sign bit goes into the exponent of the power
        # that is subtracted, which makes that 256 for a negative code and 128 for any other.
        signed = read_vector(strand, index // 2) ^ flip ^ 0x80808080
        two = permute_bytes(signed, 0, 0x4342 if index % 2 else 0x4140)
        return fma(and_xor(two, 0x00800080, power), minus_one, and_xor(two, 0x007F007F, power))

    return by_register(register if codes.field.bits <= mantissa else wide_register, jit)


FORMS = Forms(portable, simd_floats, simd_bytes, ptx_fragments)
