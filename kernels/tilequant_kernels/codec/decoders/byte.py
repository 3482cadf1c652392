"""The "byte" strategy: the complete decoders of 5- to 8-bit floats, special values included."""

from collections.abc import Callable

import numpy as np

from tilequant_kernels.layout.fields import Field, Fp8, Minifloat, Placed, Quant
from tilequant_kernels.layout.numbers import (
    E4M3,
    E5M2,
    HALVED_UE4M3,
    HALVED_UE8M0,
    UE8M0,
    FloatFormat,
    NumberFormat,
)
from tilequant_kernels.layout.target import Device

from . import placed
from .forms import Codes, Forms, FragmentDecoder, ScalarDecoders, from_float16, single_converter
from .ops import Decoder, InlinePtx, Lanes, Ops, PtxOps


def portable(field: Field, ops: Ops) -> Decoder:
    if isinstance(field, Minifloat):
        return widened(field.format, ops)
    assert isinstance(field, Quant | Fp8) and isinstance(field.format, FloatFormat)
    if field.format in _WITH_SPECIAL_CODES:
        return _WITH_SPECIAL_CODES[field.format](ops)
    return placed.portable(Placed(field.format), ops)  # only E5M2 has any, and they are float16's


def widened(number: FloatFormat, ops: Ops) -> Decoder:
    """For any float whose codes are all finite: move its bits into a float32, and rebias it."""
    from_bits, to_float, above = ops.from_bits, ops.to_float, ops.above
    sign_at, shift, rebias = number.bits - 1, 23 - number.mantissa_bits, 127 - number.bias << 23
    magnitude, least_normal = (1 << sign_at) - 1, np.float32(2.0 ** (1 - number.bias))
    one, two = np.float32(1), np.float32(2)

    @ops.jit
    def minifloat(code: Lanes) -> Lanes:
        size = from_bits(((code & magnitude) << shift) + rebias)
        # A subnormal was read with a leading one that it lacks, and an exponent too low by one.
        size = above(least_normal, size, size * two - least_normal, size)
        return size * (one - to_float(code >> sign_at) * two)

    return minifloat


def _e4m3(ops: Ops) -> Decoder:
    from_half, lift = ops.from_half, np.float32(Placed(E4M3).shortfall)

    @ops.jit
    def e4m3(code: Lanes) -> Lanes:
        is_nan = ((code & 0x7F) + 1) & 0x80  # only 0x7F carries, into float16's top exponent bit
        return from_half(((code + (code & 0x80)) | is_nan) << 7) * lift

    return e4m3


def _ue8m0(ops: Ops) -> Decoder:
    from_bits, maximum, zero = ops.from_bits, ops.maximum, np.float32(0)

    @ops.jit
    def ue8m0(code: Lanes) -> Lanes:
        power = from_bits(maximum(code << 23, 1 << 22))  # code 0 is the subnormal 2**-127
        return power * zero + power  # code 255 was infinity, and becomes NaN

    return ue8m0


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


_WITH_SPECIAL_CODES: dict[FloatFormat, Callable[[Ops], Decoder]] = {
    E4M3: _e4m3,
    UE8M0: _ue8m0,
    HALVED_UE8M0: _halved_ue8m0,
    HALVED_UE4M3: _halved_ue4m3,
}


def _cvt(number: NumberFormat) -> str:
    """From sm_89, this instruction turns two FP8 codes into two float16."""
    return f"cvt.rn.f16x2.{number.name.lower()}x2"


# The steps of the portable decoder, which NVVM would spell in three more instructions.
_FROM_UE8M0 = (
    "{.reg .b32 t; shl.b32 t, $1, 23; max.u32 t, t, 0x400000; fma.rn.f32 $0, t, 0f00000000, t;}"
)


def ptx_scalars(gpu: Device, ptx: InlinePtx) -> ScalarDecoders:
    from_ue8m0 = ptx.asm(_FROM_UE8M0, "f", "r", pure=True)
    single: dict[Field, Decoder] = {Fp8(UE8M0): ptx.jit(lambda code: from_ue8m0(code))}
    pair: dict[Field, Decoder] = {}
    for number in (E4M3, E5M2):
        if number not in gpu.emulated:
            one, pair[Fp8(number)] = _ptx_converters(number, ptx)
            single[Quant(number)] = single[Fp8(number)] = one
    return ScalarDecoders(single, pair)


def _ptx_converters(number: FloatFormat, ptx: InlinePtx) -> tuple[Decoder, Decoder]:
    convert = ptx.asm(f"{_cvt(number)} $0, $1;", "r", "h", pure=True)
    widen = ptx.on_each_half("cvt.f32.f16", "ff")
    one = single_converter(convert, ptx.from_half, ptx.jit)
    return one, ptx.jit(lambda codes: widen(convert(codes)))


def ptx_fragments(codes: Codes, ptx: PtxOps) -> FragmentDecoder | None:
    if not (ptx.gpu_has_fp8 and codes.field.value_format in (E4M3, E5M2)):
        return None
    convert = ptx.inline.on_each_half(_cvt(codes.field.value_format), "rr")
    decode = ptx.inline.jit(
        lambda strand, step: convert(strand[2 * step]) + convert(strand[2 * step + 1])
    )
    return FragmentDecoder(from_float16(decode, ptx))


FORMS = Forms(portable, ptx_fragments=ptx_fragments)
