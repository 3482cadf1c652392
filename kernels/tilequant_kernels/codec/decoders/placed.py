"""The "placed" strategy: move a small float's sign, exponent and mantissa into a float16.

The exponent keeps the small float's bias, so the result is too small by a power of two, the lift.
That is exact, subnormals included. It reads E4M3's NaN as 480, so tensors with one use "byte".
"""

import numpy as np

from tilequant_kernels.layout.fields import Field, Placed
from tilequant_kernels.layout.numbers import BF16, E2M1, F16, FloatFormat

from .forms import (
    Codes,
    ColumnDecoder,
    DecodeFragment,
    Forms,
    Fragment,
    FragmentDecoder,
    by_register,
    from_float16,
)
from .ops import BOTH_HALVES, Decoder, Lanes, Ops, PtxOps, SimdOps, Words


def portable(field: Field, ops: Ops) -> Decoder:
    assert isinstance(field, Placed)
    number, from_half = field.format, ops.from_half
    sign, factor = 1 << (number.bits - 1), np.float32(field.shortfall // field.lift)
    # Adding the sign bit to itself this many times moves it past float16's wider exponent.
    carry = (1 << (F16.exponent_bits - number.exponent_bits)) - 1
    shift = F16.mantissa_bits - number.mantissa_bits

    @ops.jit
    def placed(code: Lanes) -> Lanes:
        return from_half((code + (code & sign) * carry) << shift) * factor

    return placed


def simd_floats(codes: Codes, simd: SimdOps) -> ColumnDecoder:
    """The portable form, in lanes only as wide as a float16."""
    place, columns = portable(codes.field, simd.ops), simd.columns_in(16)
    return ColumnDecoder(simd.ops.jit(lambda pack: place(columns(pack))))


def ptx_fragments(codes: Codes, ptx: PtxOps) -> FragmentDecoder:
    """These never lift, whatever the field says: a GPU lifts the finished sum, in float32."""
    field = codes.field
    assert isinstance(field, Placed)
    if field.holds_e2m1 and ptx.number == BF16:
        return FragmentDecoder(_e2m1_to_bfloat16(ptx), lift=2.0 ** (BF16.bias - E2M1.bias))
    decode = _e2m1_to_float16(ptx) if field.holds_e2m1 else _bytes_to_float16(field.format, ptx)
    return FragmentDecoder(from_float16(decode, ptx), field.shortfall)


def _e2m1_to_float16(ptx: PtxOps) -> DecodeFragment:
    """A code `seem` becomes a float16's high byte, `s000 eem0`: the even nibbles, then the odd."""
    and_xor, bit_select = ptx.and_xor, ptx.bit_select

    @ptx.inline.jit
    def decode(strand: Words, step: int) -> Fragment:
        word, keep = strand[step], 0x8E008E00
        even = bit_select(word << 4, word << 1, 0x80808080)
        odd = bit_select(word, word >> 3, 0x80808080)
        first, second = and_xor(even << 8, keep, 0), and_xor(odd << 8, keep, 0)
        return first, second, and_xor(even, keep, 0), and_xor(odd, keep, 0)

    return decode


def _e2m1_to_bfloat16(ptx: PtxOps) -> DecodeFragment:
    and_xor = ptx.and_xor

    @ptx.inline.jit
    def register(strand: Words, index: int) -> int:
        at = index % 2 * 4
        two = strand[index // 4] >> index % 4 // 2 * 8 & 0x000F000F << at
        # One multiplication shifts two copies: one has the sign in place, the other the magnitude.
        return and_xor(two * (1 << 12 - at | 1 << 6 - at), 0x81C081C0, 0)

    return by_register(register, ptx.inline.jit)


def _bytes_to_float16(number: FloatFormat, ptx: PtxOps) -> DecodeFragment:
    """Put each code at the top of a half, then shift all but its sign down into place."""
    bits, down = number.bits, F16.exponent_bits - number.exponent_bits
    magnitude = ((1 << bits - 1) - 1 << F16.mantissa_bits - number.mantissa_bits) * BOTH_HALVES
    read_vector, and_xor, permute_bytes = ptx.vector_reader(8), ptx.and_xor, ptx.permute_bytes

    @ptx.inline.jit
    def register(strand: Words, index: int) -> int:
        four = read_vector(strand, index // 2) << 8 - bits
        high = permute_bytes(four, 0, 0x3424 if index % 2 else 0x1404)
        return and_xor(high, 0x80008000, high >> down & magnitude) if down else high

    return by_register(register, ptx.inline.jit)


FORMS = Forms(portable, simd_floats, ptx_fragments=ptx_fragments)
