"""Decoders from codes to numbers. Each strategy has one module here, which holds all its forms.

Every strategy has a portable form: plain bit operations that run unchanged on NumPy arrays, on
SIMD tiles under `@njit`, and on scalars under `@cuda.jit`. Where it was measured to be faster, a
strategy also has a SIMD or a PTX form, and tests/test_decoders.py checks those against the
portable one on every code. The functions below pick the form that runs.

No decoder passes through a float32 subnormal on the way to a normal value, so flush-to-zero
changes nothing.
"""

import numpy as np

from tilequant_kernels.layout.fields import Field
from tilequant_kernels.layout.target import Device

from . import bits, byte, codebook, converted, integers, placed, reinterpreted
from .forms import Codes, ColumnDecoder, Forms, FragmentDecoder, ScalarDecoders
from .ops import NUMPY, Decoder, InlinePtx, Ops, PtxOps, SimdOps

FORMS_BY_STRATEGY = {
    "unsigned": integers.FORMS,
    "sign-extended": integers.FORMS,
    "reinterpreted": reinterpreted.FORMS,
    "placed": placed.FORMS,
    "converted": converted.FORMS,
    "byte": byte.FORMS,
    "bits": bits.FORMS,
}


def _forms_of(codes: Codes) -> Forms:
    return codebook.FORMS if codes.is_codebook else FORMS_BY_STRATEGY[codes.field.strategy]


def decoder(field: Field, ops: Ops) -> Decoder:
    """A function from a code, alone in the low bits of its lane, to `value / field.lift`."""
    return ops.converters.get(field) or FORMS_BY_STRATEGY[field.strategy].portable(field, ops)


def decode_array(field: Field, codes: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return decoder(field, NUMPY)(codes.astype(np.uint32))


def level_decoder(codes: Codes, ops: Ops) -> Decoder:
    """Like `decoder`, but a codebook's index goes on to its entry."""
    return ops.table(codes.levels) if codes.is_codebook else decoder(codes.field, ops)


def column_decoder(codes: Codes, simd: SimdOps) -> ColumnDecoder:
    """For the CPU's float32 micro-kernels: the SIMD form, or else the portable one on vectors."""
    if (form := _forms_of(codes).simd_floats) and (found := form(codes, simd)):
        return found
    level, columns = level_decoder(codes, simd.ops), simd.columns_in(32)
    return ColumnDecoder(simd.ops.jit(lambda pack: level(columns(pack))))


def byte_decoder(codes: Codes, bias: int, simd: SimdOps) -> Decoder:
    """For the CPU's int8 micro-kernels: from byte codes to `codes.as_bytes.table` plus `bias`."""
    form = _forms_of(codes).simd_bytes
    assert form is not None
    return form(codes, bias, simd)


def ptx_fragment_decoder(codes: Codes, ptx: PtxOps) -> FragmentDecoder | None:
    """For the tensor cores. None if there is no PTX form, and the portable one must serve."""
    form = _forms_of(codes).ptx_fragments
    return form and form(codes, ptx)


def ptx_scalar_decoders(gpu: Device, ptx: InlinePtx) -> ScalarDecoders:
    """The PTX that replaces portable decoders on `gpu`, wherever a kernel reads a single code."""
    found = byte.ptx_scalars(gpu, ptx)
    return found._replace(single={**found.single, **converted.ptx_scalars(gpu, ptx)})
