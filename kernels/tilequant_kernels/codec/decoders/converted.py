"""The "converted" strategy: from sm_100, one instruction turns two E2M1 codes into two float16.

Its portable form, which the instruction must equal, is the "reinterpreted" one.
"""

from tilequant_kernels.layout.fields import ConvertedE2M1, Field
from tilequant_kernels.layout.target import Device

from . import reinterpreted
from .forms import (
    Codes,
    Forms,
    FragmentDecoder,
    from_float16,
    from_neighbouring_nibbles,
    single_converter,
)
from .ops import Decoder, InlinePtx, PtxOps


def ptx_scalars(gpu: Device, ptx: InlinePtx) -> dict[Field, Decoder]:
    if not gpu.converts_e2m1_pairs:
        return {}
    text = "{.reg .b8 low, high; mov.b16 {low, high}, $1; cvt.rn.f16x2.e2m1x2 $0, low;}"
    convert = ptx.asm(text, "r", "h", pure=True)
    return {ConvertedE2M1(): single_converter(convert, ptx.from_half, ptx.jit)}


def ptx_fragments(codes: Codes, ptx: PtxOps) -> FragmentDecoder:
    each_byte = "".join(f"cvt.rn.f16x2.e2m1x2 ${byte}, b{byte};" for byte in range(4))
    text = "{.reg .b8 b0, b1, b2, b3; mov.b32 {b0, b1, b2, b3}, $4;" + each_byte + "}"
    convert = ptx.inline.asm(text, "rrrr", "r", pure=True)
    decode = ptx.inline.jit(lambda strand, step: convert(strand[step]))
    return FragmentDecoder(from_float16(from_neighbouring_nibbles(decode, ptx), ptx))


FORMS = Forms(reinterpreted.portable, ptx_fragments=ptx_fragments)
