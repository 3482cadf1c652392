"""Fragments for the 8-bit tensor cores (W8A8): a register is four bytes of one weight row.

A lane has columns c, c + 1, c + 8 and c + 9 of each 16. They become the bytes in whichever order
costs least. A dot product does not mind, since `sm90/quantize_x.py` stores `x` in the same order.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tilequant_kernels.codec.decoders.ops import Words
from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.cuda.gemm.configs import Variant, XType
from tilequant_kernels.cuda.intrinsics.instructions import (
    and_xor,
    half2_of,
    permute_bytes,
    to_e4m3,
)
from tilequant_kernels.cuda.intrinsics.portable import device, ops_for, reciprocal
from tilequant_kernels.cuda.storage.layout import MMA_K, TILE_K, prescale_bits
from tilequant_kernels.cuda.storage.readers import bound_finder, packed_scale_readers
from tilequant_kernels.layout.fields import Field, Quant
from tilequant_kernels.layout.numbers import E5M2
from tilequant_kernels.layout.target import Device

from .eligible_8bit import conversion_to_8bit
from .fragments import NEGATIVE_ZEROS, lifted_decoder
from .to_half import scaled_weights

STEPS = TILE_K // MMA_K


class ByteWeights(NamedTuple):
    """A weight is its byte, times its row's scale for the K block, times `post_scale`.

    prepare(packed_scales)                        the two rows' scales, and their `prescales`
    rows(strand, packed_scales, step, prescales)  the two rows' registers for one step of the block
    """

    prepare: Callable[..., Any]
    rows: Callable[..., tuple[int, int]]
    post_scale: float
    name: str  # as PTX spells the type


def byte_weights(gpu: Device, scheme: Scheme, field: Field, x_type: XType) -> ByteWeights:
    conversion, name = conversion_to_8bit(scheme, x_type), "s8" if x_type == "int8" else "e4m3"
    if conversion == "values":
        return _values_as_fp8(gpu, scheme, field)
    scale_of = packed_scale_readers(scheme, ops_for(gpu)).scale
    prepare = device(lambda words: ((scale_of((words, 0, 0)), scale_of((words, 0, 1))), 0))
    if conversion == "codes":
        name = "e5m2" if scheme.field == Quant(E5M2) else name
        post_scale = scheme.unit / (1 << 8 - field.bits)
        return ByteWeights(prepare, _moved_codes(scheme, x_type), post_scale, name)

    half2 = half2_of("float16")
    decode, decoder_scale = lifted_decoder(gpu, scheme, Variant(field, "float16"))
    fma, rescale, is_rescaled = half2.fma, half2.pair(decoder_scale), decoder_scale != 1

    @device
    def rows(strand: Words, packed_scales: Words, step: int, prescales: int) -> tuple[int, int]:
        a, b, c, d = decode(strand, step % STEPS)
        if is_rescaled:
            a, b = fma(a, rescale, NEGATIVE_ZEROS), fma(b, rescale, NEGATIVE_ZEROS)
            c, d = fma(c, rescale, NEGATIVE_ZEROS), fma(d, rescale, NEGATIVE_ZEROS)
        return to_e4m3(a, c), to_e4m3(b, d)

    return ByteWeights(prepare, rows, scheme.unit, name)


def _moved_codes(scheme: Scheme, x_type: XType) -> Callable[..., tuple[int, int]]:
    """A 4-bit code goes to the top of its byte, where its sign bit becomes the byte's."""
    bits, is_int8 = scheme.field.bits, x_type == "int8"
    flip = 0x80808080 * (is_int8 and not scheme.codes().sign_bit)
    first, second = (0x5140, 0x7362) if is_int8 else (0x5410, 0x7632)
    mask = 0xF0F0F0F0

    @device
    def from_bytes(
        strand: Words, packed_scales: Words, step: int, prescales: int
    ) -> tuple[int, int]:
        near, far = strand[step % STEPS * 2] ^ flip, strand[step % STEPS * 2 + 1] ^ flip
        return permute_bytes(near, far, first), permute_bytes(near, far, second)

    @device
    def from_nibbles(
        strand: Words, packed_scales: Words, step: int, prescales: int
    ) -> tuple[int, int]:
        word = strand[step % STEPS]
        return and_xor(word << 4, mask, flip), and_xor(word, mask, flip)

    return from_bytes if bits == 8 else from_nibbles


def _values_as_fp8(gpu: Device, scheme: Scheme, field: Field) -> ByteWeights:
    """Converts the scaled float16 fragments, after a power of two has brought them into range.

    The group scales are powers of two as well, so the conversion rounds nothing.
    """
    ops, prescale_of = ops_for(gpu), device(prescale_bits)
    fragment_of, post_scale, _ = scaled_weights(gpu, scheme, Variant(field, "float16"))
    bound_of, from_bits = bound_finder(scheme, ops), ops.from_bits
    within_range = np.float32(min(1, 256 * post_scale / scheme.unit))

    @device
    def prepare(packed_scales: Words) -> tuple:
        upper = from_bits(prescale_of(bound_of(packed_scales, 0))) * within_range
        lower = from_bits(prescale_of(bound_of(packed_scales, 1))) * within_range
        return (reciprocal(upper), reciprocal(lower)), (upper, lower)

    @device
    def rows(strand: Words, packed_scales: Words, step: int, prescales: tuple) -> tuple[int, int]:
        a, b, c, d = fragment_of(strand, packed_scales, step, prescales)
        return to_e4m3(a, c), to_e4m3(b, d)

    return ByteWeights(prepare, rows, post_scale, "e4m3")
