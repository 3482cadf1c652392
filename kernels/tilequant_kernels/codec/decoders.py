"""The portable decoders: one per field and strategy, in plain bit operations.

The same source runs on NumPy arrays, on SIMD tiles under `@njit`, on scalars under
`@cuda.jit` and in its simulator. Each target lends the few operations that are not operators.
No decoder passes through a float32 subnormal on the way to a normal value, so flush-to-zero
changes nothing.
"""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from tilequant_kernels.layout.fields import ConvertedE2M1, Field, Float, Fp8, Index, Placed, Quant
from tilequant_kernels.layout.numbers import (
    BF16,
    E2M1,
    E4M3,
    F16,
    F32,
    HALVED_UE4M3,
    HALVED_UE8M0,
    UE8M0,
    FloatFormat,
    IntegerFormat,
)

Lanes = Any  # a scalar, an array or a SIMD tile
Decoder = Callable[[Lanes], Lanes]


class Ops(NamedTuple):
    """A target's vocabulary. Floats are float32, and integers hold bit patterns."""

    jit: Callable[[Any], Any]
    to_float: Callable[[Lanes], Lanes]
    from_bits: Callable[[Lanes], Lanes]
    from_half: Callable[[Lanes], Lanes]
    maximum: Callable[[Lanes, Lanes], Lanes]
    table: Callable[[np.ndarray], Decoder]  # makes a look-up in constant float32 values
    to_bits: Callable[[Lanes], Lanes]  # sign-extended
    truncate: Callable[[Lanes], Lanes]
    above: Callable[[Lanes, Lanes, Lanes, Lanes], Lanes]  # `c if a > b else d`, of floats
    converters: Mapping[Field, Decoder] = MappingProxyType({})  # the hardware's own decoders
    pair_converters: Mapping[Field, Decoder] = MappingProxyType({})  # from two bytes to two floats


NUMPY = Ops(
    jit=lambda function: function,
    to_float=lambda integer: np.asarray(integer).astype(np.float32),
    from_bits=lambda bits: np.asarray(bits).astype(np.uint32).view(np.float32),
    from_half=lambda bits: np.asarray(bits).astype(np.uint16).view(np.float16).astype(np.float32),
    maximum=np.maximum,
    table=lambda values: values.take,
    to_bits=lambda value: np.asarray(value, np.float32).view(np.int32).astype(np.int64),
    truncate=lambda value: np.asarray(value).astype(np.int64),
    above=lambda a, b, c, d: np.where(a > b, c, d),
)


def decode_array(field: Field, codes: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return decoder(field, NUMPY)(codes.astype(np.uint32))


def decoder(field: Field, ops: Ops) -> Decoder:
    """A function from a code, alone in the low bits of its lane, to `value / field.lift`."""
    if field in ops.converters:
        return ops.converters[field]
    match field:
        case Index():
            return ops.to_float
        case Quant(IntegerFormat(bits)):
            return _sign_extended(bits, ops)
        case Placed(format):
            return _placed(format, field.shortfall // field.lift, ops)
        case ConvertedE2M1():  # what the hardware's conversion must equal
            return _reinterpreted_e2m1(ops)
        case Quant(FloatFormat() as format) | Fp8(format) | Float(format):
            if format in _COMPLETE:
                return _COMPLETE[format](ops)
            return decoder(Placed(format), ops)  # FP6 has no specials, and E5M2's survive
    raise TypeError(f"No decoder reads {field}.")


def _sign_extended(bits: int, ops: Ops) -> Decoder:
    to_float, sign = ops.to_float, 1 << (bits - 1)
    code_bias = np.float32(sign)

    @ops.jit
    def sign_extended(code: Lanes) -> Lanes:
        return to_float(code ^ sign) - code_bias

    return sign_extended


def _placed(format: FloatFormat, lift: int, ops: Ops) -> Decoder:
    from_half, factor = ops.from_half, np.float32(lift)
    sign = 1 << (format.bits - 1)
    # Adding the sign to itself this many times carries it past float16's wider exponent.
    carry = (1 << (F16.exponent_bits - format.exponent_bits)) - 1
    shift = F16.mantissa_bits - format.mantissa_bits

    @ops.jit
    def placed(code: Lanes) -> Lanes:
        return from_half((code + (code & sign) * carry) << shift) * factor

    return placed


def _reinterpreted_e2m1(ops: Ops) -> Decoder:
    to_float, half = ops.to_float, np.float32(0.5)

    @ops.jit
    def reinterpreted(code: Lanes) -> Lanes:
        doubled = (0xC8643210 >> ((code & 7) << 2)) & 15  # a nibble for each magnitude
        return to_float(doubled) * (half - to_float(code >> 3))

    return reinterpreted


def _e4m3(ops: Ops) -> Decoder:
    from_half, lift = ops.from_half, np.float32(Placed(E4M3).shortfall)

    @ops.jit
    def e4m3(code: Lanes) -> Lanes:
        is_nan = ((code & 0x7F) + 1) & 0x80  # the carry lands on the top exponent bit
        return from_half(((code + (code & 0x80)) | is_nan) << 7) * lift

    return e4m3


def _ue8m0(ops: Ops) -> Decoder:
    from_bits, maximum, zero = ops.from_bits, ops.maximum, np.float32(0)

    @ops.jit
    def ue8m0(code: Lanes) -> Lanes:
        power = from_bits(maximum(code << 23, 1 << 22))  # code 0 is the subnormal 2**-127
        return power * zero + power  # code 255 was infinity, and becomes NaN

    return ue8m0


def _bfloat16(ops: Ops) -> Decoder:
    from_bits = ops.from_bits

    @ops.jit
    def bfloat16(code: Lanes) -> Lanes:
        return from_bits(code << 16)

    return bfloat16


def _halved_ue8m0(ops: Ops) -> Decoder:
    from_bits, maximum = ops.from_bits, ops.maximum

    @ops.jit
    def halved_ue8m0(code: Lanes) -> Lanes:
        subnormal = ((code & 1) + 1) << 21  # codes 0 and 1
        return from_bits(maximum((maximum(code, 1) - 1) << 23, subnormal))

    return halved_ue8m0


def _halved_ue4m3(ops: Ops) -> Decoder:
    from_half, lift = ops.from_half, np.float32(Placed(E4M3).shortfall / 2)

    @ops.jit
    def halved_ue4m3(code: Lanes) -> Lanes:
        keep = ((code ^ 0x7F) + 255) >> 8  # ggml reads 0x7F as zero, and ignores the sign
        return from_half(((code & 0x7F) * keep) << 7) * lift

    return halved_ue4m3


_COMPLETE: dict[FloatFormat, Callable[[Ops], Decoder]] = {
    E2M1: _reinterpreted_e2m1,
    E4M3: _e4m3,
    UE8M0: _ue8m0,
    HALVED_UE8M0: _halved_ue8m0,
    HALVED_UE4M3: _halved_ue4m3,
    F32: lambda ops: ops.from_bits,
    F16: lambda ops: ops.from_half,
    BF16: _bfloat16,
}
