"""How a warp of the few-rows kernel adds a chunk to its totals: where the scales go."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.cuda.gemm.accumulators import NO_SUMS, OCTET, Floats
from tilequant_kernels.cuda.gemm.configs import X_PITCH, FewRows
from tilequant_kernels.cuda.gemm.dequant.fragments import fragment_decoder
from tilequant_kernels.cuda.intrinsics.instructions import Halves, load_matrices
from tilequant_kernels.cuda.intrinsics.portable import device, fma, ops_for, registers
from tilequant_kernels.cuda.storage.layout import CHUNK, SLAB, STEP
from tilequant_kernels.cuda.storage.readers import header_terms
from tilequant_kernels.jit.casts import u32
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.fields import Field

from .weight_loads import PARTS, matrix_row, part_multiplier

STEPS = CHUNK // STEP


class ChunkMultiplier(NamedTuple):
    """`multiply(totals, queue, slot, stage of x, lane, each tile's normalisers)`.

    The totals are `unit` times too small, and carry their normalisers if `is_normalised`.
    """

    multiply: Callable[..., None]
    unit: float
    is_normalised: bool


def chunk_multiplier(
    capability: int, scheme: Scheme, field: Field, halves: Halves, shape: FewRows
) -> ChunkMultiplier:
    make = _scaling_fragments if shape.scales_fragments else _scaling_sums
    return make(capability, scheme, field, halves, shape)


def _scaling_fragments(
    capability: int, scheme: Scheme, field: Field, halves: Halves, shape: FewRows
) -> ChunkMultiplier:
    assert (shape.tokens, shape.depth) == (2 * OCTET, 1)
    multiply_part, weights = part_multiplier(capability, scheme, field, halves, shape.tiles, 2)

    @device
    def multiply(totals: Any, queue: Any, _: int, stage: int, lane: int, normalisers: Any) -> None:
        token, into_step = matrix_row(lane)
        lines = (stage + token * X_PITCH + into_step,)
        for part in unroll(PARTS):
            multiply_part(totals, queue, normalisers, lines, part, 2 * STRAND * part)

    return ChunkMultiplier(multiply, weights.unit, weights.is_normalised)


def _scaling_sums(
    capability: int, scheme: Scheme, field: Field, halves: Halves, shape: FewRows
) -> ChunkMultiplier:
    decode, gain = fragment_decoder(capability, scheme, field, halves).lifted(halves)
    scale_of, _, _, shift_of = header_terms(scheme, ops_for(capability))
    tiles, octets, mma = shape.tiles, shape.tokens // OCTET, halves.mma
    span, is_affine, per_gain = scheme.span(CHUNK), scheme.is_affine, np.float32(1 / gain)
    ones, no_octets = (u32(halves.pair(1)),) * 4, (NO_SUMS,) * octets
    no_x = ((u32(0),) * 2,) * (octets * STEPS)

    @device
    def scaled(sums: Floats, first: np.float32, second: np.float32, totals: Floats) -> Floats:
        upper = fma(sums[0], first, totals[0]), fma(sums[1], first, totals[1])
        return (*upper, fma(sums[2], second, totals[2]), fma(sums[3], second, totals[3]))

    @device
    def multiply(totals: Any, queue: Any, slot: int, stage: int, lane: int, _: Any) -> None:
        x, line = registers(no_x), stage + (lane & 7) * X_PITCH + (lane >> 3) * 16
        for at in unroll(octets * STEPS // 2):
            octet, pair = divmod(at, STEPS // 2)
            a, b, c, d = load_matrices(line + octet * OCTET * X_PITCH + 4 * STEP * pair)
            x[2 * at], x[2 * at + 1] = (a, b), (c, d)
        for at in unroll(CHUNK // span * tiles):
            part, tile = divmod(at, tiles)
            first, second, words = queue[slot * tiles + tile]
            sums, x_sums, header = registers(no_octets), registers(no_octets), registers(words)
            for within in unroll(span // STEP):
                step = part * span // STEP + within
                strand = registers(first if step < SLAB // STEP else second)
                fragment = decode(strand, step % (SLAB // STEP))
                for octet in unroll(octets):
                    sums[octet] = mma(fragment, x[octet * STEPS + step], sums[octet])
                    if is_affine:  # the same for every tile, so the compiler does it once
                        x_sums[octet] = mma(ones, x[octet * STEPS + step], x_sums[octet])
            upper, lower = (header, part * span, 0), (header, part * span, 1)
            scales = scale_of(upper), scale_of(lower)
            for octet in unroll(octets):
                total = scaled(sums[octet], *scales, totals[tile * octets + octet])
                if is_affine:
                    shifts = shift_of(upper, scales[0]), shift_of(lower, scales[1])
                    total = scaled(x_sums[octet], shifts[0] * per_gain, shifts[1] * per_gain, total)
                totals[tile * octets + octet] = total

    return ChunkMultiplier(multiply, gain * scheme.unit, is_normalised=False)
