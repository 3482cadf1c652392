"""Decoders from a strand to one tensor-core fragment: four registers, each a pair of halves.

Registers 0 and 2 belong to the pair's first row, and 1 and 3 to its second. Each decoder here
is a faster form of a portable one, which stands in wherever there is none.
"""

from collections.abc import Callable
from math import frexp
from typing import Any, NamedTuple

import numpy as np

from tilequant_kernels.codec.block_scales import level_decoder
from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import vector_reader
from tilequant_kernels.cuda.intrinsics.device_ops import ops_for
from tilequant_kernels.cuda.intrinsics.instructions import (
    Half2,
    and_xor,
    bit_select,
    convert_e2m1,
    half2_of,
    permute_bytes,
)
from tilequant_kernels.cuda.intrinsics.ptx import device, on_each_half
from tilequant_kernels.cuda.storage.layout import TileLayout
from tilequant_kernels.cuda.storage.readers import Words, code_reader, word_of
from tilequant_kernels.layout.fields import ConvertedE2M1, Field, Placed, Quant
from tilequant_kernels.layout.numbers import BF16, E2M1, F16, FloatFormat

Fragment = tuple[int, int, int, int]
Decode = Callable[[Words, int], Fragment]
BOTH = 0x10001  # times 16 bits, puts them in both halves
NEGATIVE_ZEROS = 0x80008000  # adding them changes no value


class FragmentDecoder(NamedTuple):
    """`decode(strand, step)` gives the levels, from the scheme's centre, divided by `gain`.

    They are `lift` times smaller still, which is too small for a float32 sum to hold.
    """

    decode: Decode
    gain: float = 1.0
    lift: float = 1.0

    def lifted(self, half2: Half2) -> tuple[Decode, float]:
        """`decode` with the lift applied, and the gain."""
        decode, fma, lift = self.decode, half2.fma, half2.pair(self.lift)
        up = device(lambda register: fma(register, lift, NEGATIVE_ZEROS))

        @device
        def decode_and_lift(strand: Words, step: int) -> Fragment:
            a, b, c, d = decode(strand, step)
            return up(a), up(b), up(c), up(d)

        return decode if self.lift == 1 else decode_and_lift, self.gain


def fragment_decoder(
    capability: int, scheme: Scheme, field: Field, half2: Half2
) -> FragmentDecoder:
    layout = TileLayout.of(scheme)
    if scheme.has_integer_codes:
        by_layout = _integers_in_halves if layout.lane_bits == 16 else _integers_in_bytes
        return FragmentDecoder(by_layout(scheme, half2))
    if layout.lane_bits == 4:
        if half2.number == F16 and np.isin(scheme.levels, np.arange(-128, 128)).all():
            return FragmentDecoder(_shuffled_integers(scheme.levels, field.bits, half2))
        gain = _level_gain(scheme)
        return FragmentDecoder(_shuffled(scheme.levels / gain, field.bits, half2), gain)
    if field == Quant(E2M1):
        return FragmentDecoder(_transposed(_shuffled(scheme.levels, 4, half2)))
    if isinstance(field, Placed) and field.holds_e2m1 and half2.number == BF16:
        return FragmentDecoder(
            _by_register(_placed_e2m1_bfloat16), lift=2.0 ** (BF16.bias - E2M1.bias)
        )

    if isinstance(field, Placed):
        decode = _placed_e2m1 if field.holds_e2m1 else _placed_bytes(field.format)
        gain = field.shortfall  # nothing here can overflow, so the lift is always left to the end
    elif isinstance(field, ConvertedE2M1):
        decode, gain = _transposed(device(lambda strand, step: convert_e2m1(strand[step]))), 1
    elif field in ops_for(capability).converters:
        decode, gain = _converted_bytes(field), 1
    else:
        return _portable(capability, scheme, field, half2)
    return FragmentDecoder(decode if half2.number == F16 else _as_bfloat16(decode), gain)


def _level_gain(scheme: Scheme) -> float:
    """The power of two that brings a codebook into the middle of float16's range."""
    return 2.0 ** frexp(scheme.peak_level)[1] if scheme.codebook else 1.0


def _by_register(register: Callable[[Words, int], int]) -> Decode:
    @device
    def decode(strand: Words, step: int) -> Fragment:
        at = 4 * step
        first, second = register(strand, at), register(strand, at + 1)
        return first, second, register(strand, at + 2), register(strand, at + 3)

    return decode


def _portable(capability: int, scheme: Scheme, field: Field, half2: Half2) -> FragmentDecoder:
    code, pack, gain = code_reader(TileLayout.of(scheme)), half2.pack, _level_gain(scheme)
    level, shrink = level_decoder(scheme, field, ops_for(capability)), np.float32(1 / gain)

    @device
    def register(strand: Words, index: int) -> int:
        low, high = level(code(strand, 2 * index)), level(code(strand, 2 * index + 1))
        return pack(low * shrink, high * shrink)

    return FragmentDecoder(_by_register(register), gain)


def _integers_in_halves(scheme: Scheme, half2: Half2) -> Decode:
    """A code in the mantissa of a power of two is that power plus the code: subtract the power.

    A smaller power suits a code that lies higher, so several are read between two shifts.
    """
    bits, mantissa, fma = scheme.field.bits, half2.number.mantissa_bits, half2.fma
    im2col, one, sign_bit = mantissa // bits * bits, half2.pair(1), scheme.sign_bit
    powers = tuple(half2.pair(2.0 ** (mantissa - at)) for at in range(im2col))
    excesses = tuple(
        half2.pair(-(2.0 ** (mantissa - at)) - scheme.code_bias) for at in range(im2col)
    )

    @device
    def register(strand: Words, index: int) -> int:
        word, bit = divmod(index * bits, 16)
        at = bit % im2col
        mask, flip = ((1 << bits) - 1 << at) * BOTH, (sign_bit << at) * BOTH
        return fma(and_xor(strand[word] >> bit - at, mask, powers[at] | flip), one, excesses[at])

    return _by_register(register)


def _integers_in_bytes(scheme: Scheme, half2: Half2) -> Decode:
    bits, mantissa, fma = scheme.field.bits, half2.number.mantissa_bits, half2.fma
    read_vector, flip = vector_reader(bits, 8, word_of, device), scheme.sign_bit * 0x01010101
    power, one, minus_one = half2.pair(2.0**mantissa), half2.pair(1), half2.pair(-1)
    code_bias = half2.pair(-(2.0**mantissa) - scheme.code_bias)

    @device
    def register(strand: Words, index: int) -> int:
        codes = read_vector(strand, index // 2) ^ flip
        return fma(permute_bytes(codes, power, 0x5352 if index % 2 else 0x5150), one, code_bias)

    @device
    def wide_register(strand: Words, index: int) -> int:
        # The top bit does not fit bfloat16's mantissa, so it doubles the power subtracted.
        signed = read_vector(strand, index // 2) ^ flip ^ 0x80808080
        codes = permute_bytes(signed, 0, 0x4342 if index % 2 else 0x4140)
        return fma(and_xor(codes, 0x00800080, power), minus_one, and_xor(codes, 0x007F007F, power))

    return _by_register(register if bits <= mantissa else wide_register)


def _byte_table(table: np.ndarray, bits: int) -> Callable[[int, int], int]:
    """Make `look_up(indices, uppers)`: four bytes, by a shuffle for each eight entries."""
    entries = tuple(np.resize(table, 16).view(np.uint32).tolist())

    @device
    def look_up(indices: int, uppers: int) -> int:
        lower = permute_bytes(entries[0], entries[1], indices)
        if bits < 4:
            return lower
        return permute_bytes(lower, permute_bytes(entries[2], entries[3], indices), uppers)

    return look_up


def _by_nibbles(four: Callable[[int, int], tuple[int, int]], bits: int) -> Decode:
    """`four(indices, uppers)` makes two registers of four nibbles, in order."""
    read_vector = vector_reader(bits, 4, word_of, device)

    @device
    def decode(strand: Words, step: int) -> Fragment:
        codes: Any = np.uint32(read_vector(strand, step))
        indices, uppers = codes & 0x77777777, and_xor(codes >> 1, 0x44444444, 0x32103210)
        return four(indices, uppers) + four(indices >> 16, uppers >> 16)

    return decode


def _shuffled(levels: np.ndarray, bits: int, half2: Half2) -> Decode:
    table = levels.astype(half2.number.dtype).view(np.uint8)
    low_bytes, high_bytes = (_byte_table(table[byte::2], bits) for byte in (0, 1))

    @device
    def four(indices: int, uppers: int) -> tuple[int, int]:
        low, high = low_bytes(indices, uppers), high_bytes(indices, uppers)
        return permute_bytes(low, high, 0x5140), permute_bytes(low, high, 0x7362)

    return _by_nibbles(four, bits)


def _shuffled_integers(levels: np.ndarray, bits: int, half2: Half2) -> Decode:
    """One byte holds the level, which then goes in the mantissa of a power of two."""
    look_up, fma = _byte_table((levels + 128).astype(np.uint8), bits), half2.fma
    power, one, code_bias = half2.pair(1024), half2.pair(1), half2.pair(-1024 - 128)

    @device
    def four(indices: int, uppers: int) -> tuple[int, int]:
        found = look_up(indices, uppers)
        first, second = permute_bytes(found, power, 0x5150), permute_bytes(found, power, 0x5352)
        return fma(first, one, code_bias), fma(second, one, code_bias)

    return _by_nibbles(four, bits)


def _transposed(in_order: Decode) -> Decode:
    """From pairs of neighbouring nibbles to pairs of nibbles 16 bits apart."""

    @device
    def decode(strand: Words, step: int) -> Fragment:
        a, b, c, d = in_order(strand, step)
        first, second = permute_bytes(a, c, 0x5410), permute_bytes(a, c, 0x7632)
        return first, second, permute_bytes(b, d, 0x5410), permute_bytes(b, d, 0x7632)

    return decode


@device
def _placed_e2m1(strand: Words, step: int) -> Fragment:
    """Spreads the even nibbles, then the odd, to the high bytes of float16: s000 eem0."""
    word, keep = strand[step], 0x8E008E00
    even = bit_select(word << 4, word << 1, 0x80808080)
    odd = bit_select(word, word >> 3, 0x80808080)
    first, second = and_xor(even << 8, keep, 0), and_xor(odd << 8, keep, 0)
    return first, second, and_xor(even, keep, 0), and_xor(odd, keep, 0)


@device
def _placed_e2m1_bfloat16(strand: Words, index: int) -> int:
    at = index % 2 * 4
    codes = strand[index // 4] >> index % 4 // 2 * 8 & 0x000F000F << at
    # Multiplying makes two copies: one puts the sign in place, the other the magnitude.
    return and_xor(codes * (1 << 12 - at | 1 << 6 - at), 0x81C081C0, 0)


def _placed_bytes(number: FloatFormat) -> Decode:
    bits, read_vector = number.bits, vector_reader(number.bits, 8, word_of, device)
    down = F16.exponent_bits - number.exponent_bits
    magnitude = ((1 << bits - 1) - 1 << F16.mantissa_bits - number.mantissa_bits) * BOTH

    @device
    def register(strand: Words, index: int) -> int:
        codes = read_vector(strand, index // 2) << 8 - bits
        high = permute_bytes(codes, 0, 0x3424 if index % 2 else 0x1404)
        return and_xor(high, NEGATIVE_ZEROS, high >> down & magnitude) if down else high

    return _by_register(register)


def _converted_bytes(field: Field) -> Decode:
    convert = on_each_half(f"cvt.rn.f16x2.{field.value_format.name.lower()}x2", "rr")
    return device(lambda strand, step: convert(strand[2 * step]) + convert(strand[2 * step + 1]))


def _as_bfloat16(float16: Decode) -> Decode:
    """Exact: no small float has more mantissa than bfloat16."""
    widen, pack = half2_of("float16").unpack, half2_of("bfloat16").pack

    @device
    def decode(strand: Words, step: int) -> Fragment:
        a, b, c, d = float16(strand, step)
        return pack(widen(a)), pack(widen(b)), pack(widen(c)), pack(widen(d))

    return decode
