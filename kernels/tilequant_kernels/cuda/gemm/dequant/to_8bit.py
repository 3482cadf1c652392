"""Fragments for the 8-bit tensor cores: a register is four bytes of one row.

A lane has columns c, c + 1, c + 8 and c + 9 of each step. They become the bytes in whichever
order is cheapest, which `rounding.py` then gives to `x`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.cuda.gemm.configs import Rounding
from tilequant_kernels.cuda.intrinsics.instructions import (
    and_xor,
    halves_of,
    inverse,
    permute_bytes,
    to_e4m3,
)
from tilequant_kernels.cuda.intrinsics.portable import device, ops_for
from tilequant_kernels.cuda.storage.layout import SLAB, STEP, normaliser_bits
from tilequant_kernels.cuda.storage.readers import Words, bound_finder, header_terms
from tilequant_kernels.layout.fields import Field, Quant
from tilequant_kernels.layout.numbers import E5M2

from .eligible_8bit import narrowing_of
from .fragments import NEGATIVE_ZEROS, fragment_decoder
from .to_half import weights_along

STEPS = SLAB // STEP


class ByteWeights(NamedTuple):
    """A weight is its byte, times its row's scale for the chunk, times `unit`.

    prepare(header)                          the two rows' scales, and the `terms` of their bytes
    rows(strand, header, step, terms)        the two rows' registers for one step of the chunk
    """

    prepare: Callable[..., Any]
    rows: Callable[..., tuple[int, int]]
    unit: float
    name: str  # as PTX spells the type


def byte_weights(capability: int, scheme: Scheme, field: Field, rounding: Rounding) -> ByteWeights:
    narrowing, name = narrowing_of(scheme, rounding), "s8" if rounding == "int8" else "e4m3"
    if narrowing == "values":
        return _values_as_fp8(capability, scheme, field)
    scale_of = header_terms(scheme, ops_for(capability)).scale
    prepare = device(lambda header: ((scale_of((header, 0, 0)), scale_of((header, 0, 1))), 0))
    if narrowing == "codes":
        name = "e5m2" if scheme.field == Quant(E5M2) else name
        unit = scheme.unit / (1 << 8 - field.bits)
        return ByteWeights(prepare, _moved_codes(scheme, rounding), unit, name)

    halves = halves_of("float16")
    decode, gain = fragment_decoder(capability, scheme, field, halves).lifted(halves)
    fma, gains, has_gain = halves.fma, halves.pair(gain), gain != 1

    @device
    def rows(strand: Words, header: Words, step: int, terms: int) -> tuple[int, int]:
        a, b, c, d = decode(strand, step % STEPS)
        if has_gain:
            a, b = fma(a, gains, NEGATIVE_ZEROS), fma(b, gains, NEGATIVE_ZEROS)
            c, d = fma(c, gains, NEGATIVE_ZEROS), fma(d, gains, NEGATIVE_ZEROS)
        return to_e4m3(a, c), to_e4m3(b, d)

    return ByteWeights(prepare, rows, scheme.unit, name)


def _moved_codes(scheme: Scheme, rounding: Rounding) -> Callable[..., tuple[int, int]]:
    """A narrow code goes to the top of its byte, where its sign bit is the byte's."""
    bits, is_int8 = scheme.field.bits, rounding == "int8"
    flip = 0x80808080 * (is_int8 and not scheme.sign_bit)
    first, second = (0x5140, 0x7362) if is_int8 else (0x5410, 0x7632)
    mask = 0xF0F0F0F0

    @device
    def from_bytes(strand: Words, header: Words, step: int, terms: int) -> tuple[int, int]:
        near, far = strand[step % STEPS * 2] ^ flip, strand[step % STEPS * 2 + 1] ^ flip
        return permute_bytes(near, far, first), permute_bytes(near, far, second)

    @device
    def from_nibbles(strand: Words, header: Words, step: int, terms: int) -> tuple[int, int]:
        word = strand[step % STEPS]
        return and_xor(word << 4, mask, flip), and_xor(word, mask, flip)

    return from_bytes if bits == 8 else from_nibbles


def _values_as_fp8(capability: int, scheme: Scheme, field: Field) -> ByteWeights:
    """The float16 fragments, normalised for each chunk by a power of two, which rounds nothing."""
    ops, normaliser_of = ops_for(capability), device(normaliser_bits)
    fragment_of, unit, _ = weights_along(capability, scheme, field, halves_of("float16"))
    bound_of, from_bits = bound_finder(scheme, ops), ops.from_bits
    within_range = np.float32(min(1, 256 * unit / scheme.unit))

    @device
    def prepare(header: Words) -> tuple:
        upper = from_bits(normaliser_of(bound_of(header, 0))) * within_range
        lower = from_bits(normaliser_of(bound_of(header, 1))) * within_range
        return (inverse(upper), inverse(lower)), (upper, lower)

    @device
    def rows(strand: Words, header: Words, step: int, normalisers: tuple) -> tuple[int, int]:
        a, b, c, d = fragment_of(strand, header, step, normalisers)
        return to_e4m3(a, c), to_e4m3(b, d)

    return ByteWeights(prepare, rows, unit, "e4m3")
