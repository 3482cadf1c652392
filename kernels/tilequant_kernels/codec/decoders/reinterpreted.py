"""The "reinterpreted" strategy: a float of up to 4 bits is read as a codebook of its values."""

import numpy as np

from tilequant_kernels.layout.fields import Field, Minifloat

from . import byte, codebook
from .forms import Codes, Forms, FragmentDecoder, from_neighbouring_nibbles
from .ops import Decoder, Lanes, Ops, PtxOps


def portable(field: Field, ops: Ops) -> Decoder:
    if isinstance(field, Minifloat):
        return byte.widened(field.format, ops)
    to_float, half = ops.to_float, np.float32(0.5)

    @ops.jit
    def reinterpreted(code: Lanes) -> Lanes:
        doubled = (0xC8643210 >> ((code & 7) << 2)) & 15  # a nibble for each magnitude
        return to_float(doubled) * (half - to_float(code >> 3))

    return reinterpreted


def ptx_fragments(codes: Codes, ptx: PtxOps) -> FragmentDecoder:
    looked_up = codebook.permuted_halves(codes, ptx)
    if not codes.field.holds_e2m1:
        return FragmentDecoder(looked_up)
    # E2M1 is stored for placement, its default, so the halves come out in another order.
    return FragmentDecoder(from_neighbouring_nibbles(looked_up, ptx))


FORMS = Forms(portable, codebook.simd_floats, codebook.simd_bytes, ptx_fragments)
