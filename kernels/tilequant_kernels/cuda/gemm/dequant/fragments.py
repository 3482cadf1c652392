"""Picks the decoder from a strand to the MMA's A fragment: four registers, each two halves.

The PTX forms live with their strategies, in `codec/decoders/`. This module lends them the
instructions, and falls back on the portable form where a strategy has none.
"""

import numpy as np

from tilequant_kernels.codec.decoders import level_decoder, ptx_fragment_decoder
from tilequant_kernels.codec.decoders.forms import (
    Codes,
    DecodeFragment,
    Fragment,
    FragmentDecoder,
    by_register,
)
from tilequant_kernels.codec.decoders.ops import PtxOps, Words
from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import Strand, vector_reader
from tilequant_kernels.cuda.gemm.configs import Variant
from tilequant_kernels.cuda.intrinsics.device_ops import INLINE_PTX, linked, ops_for
from tilequant_kernels.cuda.intrinsics.instructions import (
    Half2,
    and_xor,
    bit_select,
    half2_of,
    permute_bytes,
)
from tilequant_kernels.cuda.intrinsics.ptx import device
from tilequant_kernels.cuda.storage.layout import TileLayout
from tilequant_kernels.cuda.storage.readers import code_reader, word_of
from tilequant_kernels.layout.numbers import E4M3, F16
from tilequant_kernels.layout.target import Device

from .shared_codebook import term_decoder

NEGATIVE_ZEROS = 0x80008000  # as an FMA's addend, they change no value, not even a zero's sign


def fragment_decoder(gpu: Device, scheme: Scheme, variant: Variant) -> FragmentDecoder:
    field, half2 = variant.field, half2_of(variant.dtype)
    layout, codes = TileLayout.of(scheme), scheme.codes(field)
    if variant.shared_codebook:
        terms = term_decoder(scheme, variant.dtype)
        first_term = device(lambda strand, step: terms(strand, step)[0])
        return FragmentDecoder(first_term, codes.codebook_scale)
    widen, pack = half2_of("float16").unpack, half2.pack
    ptx = PtxOps(
        gpu_has_fp8=E4M3 not in gpu.emulated,
        number=half2.number,
        lane_bits=layout.strand.lane_bits,
        inline=INLINE_PTX,
        vector_reader=lambda bits: vector_reader(Strand(field.bits, bits), word_of, device),
        and_xor=and_xor,
        bit_select=bit_select,
        permute_bytes=permute_bytes,
        fma=half2.fma,
        from_float16=device(lambda pair: pack(widen(pair))),
        linked=linked,
    )
    return ptx_fragment_decoder(codes, ptx) or _portable(gpu, layout, codes, half2)


def _portable(gpu: Device, layout: TileLayout, codes: Codes, half2: Half2) -> FragmentDecoder:
    """One code at a time, through float32."""
    code, level, pack = code_reader(layout), level_decoder(codes, ops_for(gpu)), half2.pack
    # E5M0 and E5M1 have numbers where float16 has infinity. Halved, they all fit.
    is_halved = not codes.is_codebook and codes.peak_level > F16.largest
    post_scale = 2.0 if is_halved else codes.codebook_scale
    shrink = np.float32(1 / post_scale)

    @device
    def register(strand: Words, index: int) -> int:
        low, high = level(code(strand, 2 * index)), level(code(strand, 2 * index + 1))
        return pack(low * shrink, high * shrink)

    return FragmentDecoder(by_register(register, device), post_scale)


def lifted_decoder(gpu: Device, scheme: Scheme, variant: Variant) -> tuple[DecodeFragment, float]:
    """A `decode` that applies the lift itself, to every weight, and its post-scale."""
    decode, post_scale, lift = fragment_decoder(gpu, scheme, variant)
    half2 = half2_of(variant.dtype)
    fma, lifts = half2.fma, half2.pair(lift)
    up = device(lambda register: fma(register, lifts, NEGATIVE_ZEROS))

    @device
    def decode_and_lift(strand: Words, step: int) -> Fragment:
        a, b, c, d = decode(strand, step)
        return up(a), up(b), up(c), up(d)

    return decode if lift == 1 else decode_and_lift, post_scale
