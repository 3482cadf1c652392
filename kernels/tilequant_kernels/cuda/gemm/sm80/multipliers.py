"""How a warp of the `mma.sync` kernels adds 32 columns of a stage of `x` to its totals."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.cuda.gemm.accumulators import NO_SUMS, Floats, added, scaled_and_added
from tilequant_kernels.cuda.gemm.configs import FLOAT32_TERMS, TERM_BYTES, Variant, x_pitch
from tilequant_kernels.cuda.gemm.dequant.fragments import lifted_decoder
from tilequant_kernels.cuda.gemm.dequant.shared_codebook import term_decoder
from tilequant_kernels.cuda.intrinsics.instructions import half2_of, load_matrices
from tilequant_kernels.cuda.intrinsics.portable import device, registers
from tilequant_kernels.cuda.storage.layout import MMA_K, TILE_K, TILE_M
from tilequant_kernels.jit.casts import u32
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.target import Device

from .group_scales import group_scale_reader
from .weight_loads import PARTS, matrix_row, part_multiplier

STEPS = STRAND // MMA_K  # in a part


class Multiplier(NamedTuple):
    """The true sums are the totals times `post_scale`, and over their prescales if `is_prescaled`.

    line_of(lane)                                   the offset in a stage at which a lane reads
    multiply(totals, queue, prescales, line, part)  for each part of the queue's first K block
    no_totals                                       it starts with each N tile's M tiles
    """

    line_of: Callable[[int], int]
    multiply: Callable[..., None]
    no_totals: tuple[Floats, ...]
    post_scale: float
    is_prescaled: bool


def multiplier(
    gpu: Device, scheme: Scheme, variant: Variant, n_tiles: int, m_tiles: int
) -> Multiplier:
    make = _of_terms if variant.dtype == "float32" else _of_halves
    return make(gpu, scheme, variant, n_tiles, m_tiles)


def _of_halves(
    gpu: Device, scheme: Scheme, variant: Variant, n_tiles: int, m_tiles: int
) -> Multiplier:
    """Scales each fragment, so the totals stay with the tensor cores."""
    multiply_part, weights = part_multiplier(gpu, scheme, variant, n_tiles, m_tiles)
    pitch, no_lines = x_pitch(variant.dtype), (u32(0),) * (m_tiles // 2)

    @device
    def line_of(lane: int) -> int:
        token, into_step = matrix_row(lane)
        return token * pitch + into_step

    @device
    def multiply(totals: Any, queue: Any, prescales: Any, line: int, part: int) -> None:
        lines = registers(no_lines)
        for at in unroll(m_tiles // 2):
            lines[at] = line + at * 2 * TILE_M * pitch
        multiply_part(totals, queue, prescales, lines, part, 2 * STRAND * part)

    no_totals = (NO_SUMS,) * (n_tiles * m_tiles)
    return Multiplier(line_of, multiply, no_totals, weights.post_scale, weights.is_prescaled)


def _of_terms(
    gpu: Device, scheme: Scheme, variant: Variant, n_tiles: int, m_tiles: int
) -> Multiplier:
    """For float32 `x`, as the three terms of `split_x.py`. Every product is exact.

    The tensor cores get bare levels, which bfloat16 holds, unless they are a codebook's that take
    three terms too. Tensor cores truncate as they add, so they sum only one group, from the least
    terms up. Float32 arithmetic scales that into the K block's sums, and adds those to the totals.
    """
    if variant.shared_codebook:
        decode, decoder_scale = term_decoder(scheme, variant.dtype), scheme.codes().codebook_scale
    else:
        levels, decoder_scale = lifted_decoder(gpu, scheme, variant)
        decode = device(lambda strand, step: (levels(strand, step),))
    level_terms = 1 if scheme.codes().fits_bfloat16 else FLOAT32_TERMS
    # The terms that meet, as (level's, x's). Later ones would fall below a float32's last bit.
    products = tuple((w, rank - w) for rank in (2, 1, 0) for w in range(min(rank + 1, level_terms)))
    scales_of = group_scale_reader(gpu, scheme, decoder_scale)
    half2, pitch, is_affine = half2_of(variant.dtype), x_pitch(variant.dtype), scheme.is_affine
    mma, ones = half2.mma, (u32(half2.pair(1)),) * 4
    groups, tiles, count = STRAND // scheme.group_size(STRAND), n_tiles * m_tiles, len(products)
    group_steps, no_x = STEPS // groups, ((u32(0),) * 2,) * (FLOAT32_TERMS * STEPS)
    no_fragments = (ones,) * (n_tiles * STEPS * level_terms)
    no_scales = (NO_SUMS,) * (n_tiles * groups)

    @device
    def decode_part(fragments: Any, scales: Any, entry: tuple, n_tile: int, part: int) -> None:
        first, second, words = entry
        strand = registers(first if part < PARTS // 2 else second)
        for step in unroll(STEPS):
            terms = registers(decode(strand, (part * STEPS + step) % (TILE_K // MMA_K)))
            for term in unroll(level_terms):
                fragments[(n_tile * STEPS + step) * level_terms + term] = terms[term]
        for group in unroll(groups):
            column = part * STRAND + group * group_steps * MMA_K
            scales[n_tile * groups + group] = scales_of(words, column)

    @device
    def group_sums(fragments: Any, x: Any, n_tile: int, group: int) -> Floats:
        sums = NO_SUMS
        for at in unroll(count * group_steps):
            w_term, x_term = products[at // group_steps]
            step = group * group_steps + at % group_steps
            fragment = fragments[(n_tile * STEPS + step) * level_terms + w_term]
            sums = mma(fragment, x[x_term * STEPS + step], sums)
        return sums

    @device
    def x_sums(x: Any, group: int) -> Floats:
        sums = NO_SUMS
        for at in unroll(FLOAT32_TERMS * group_steps):
            term = FLOAT32_TERMS - 1 - at // group_steps
            sums = mma(ones, x[term * STEPS + group * group_steps + at % group_steps], sums)
        return sums

    @device
    def multiply(totals: Any, queue: Any, _: Any, line: int, part: int) -> None:
        fragments, scales, x = registers(no_fragments), registers(no_scales), registers(no_x)
        for n_tile in unroll(n_tiles):
            decode_part(fragments, scales, queue[n_tile], n_tile, part)
        for m_tile in unroll(m_tiles):
            for term in unroll(FLOAT32_TERMS):
                offset = m_tile * TILE_M * pitch + term * TERM_BYTES + 2 * STRAND * part
                a, b, c, d = load_matrices(line + offset)
                x[term * STEPS], x[term * STEPS + 1] = (a, b), (c, d)
            for at in unroll(n_tiles * groups):
                n_tile, group = divmod(at, groups)
                upper, lower, upper_shift, lower_shift = scales[at]
                tile = n_tile * m_tiles + m_tile
                block = totals[tiles + tile]
                if part == 0 and group == 0:
                    block = NO_SUMS
                block = scaled_and_added(
                    group_sums(fragments, x, n_tile, group), upper, lower, block
                )
                if is_affine:
                    block = scaled_and_added(x_sums(x, group), upper_shift, lower_shift, block)
                totals[tiles + tile] = block
                if part == PARTS - 1 and group == groups - 1:
                    totals[tile] = added(totals[tile], block)

    line_of = device(lambda lane: (lane & 7) * pitch + (lane >> 3) * 16)
    no_totals = (NO_SUMS,) * (2 * tiles)  # and then the K block's sums
    return Multiplier(line_of, multiply, no_totals, decoder_scale * scheme.unit, is_prescaled=False)
