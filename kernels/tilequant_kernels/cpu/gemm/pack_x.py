"""Packs `x` for the micro-kernels, and quantizes it to int8 if the plan says so.

Rows are packed in panels of MR, the last one shorter. A panel of `height` rows is `[steps, height]`
blocks, so a micro-kernel reads it in address order, with constant offsets. Like ggml's `block_q8`,
a block holds one row's 32 columns, then a trailer:

    float32  | 32 values | total  |
    int8     | 32 bytes | scale | correction | total |

Each int8 block has its own scale, its peak over 127, whatever the weights' format. That is ggml's
`q8_0` rounding with a float32 scale, so an outlier coarsens only its 31 neighbours.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba.types import float32, int8, int32, int64

from tilequant_kernels.codec.encode.rounding import ROUNDER
from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.cpu.intrinsics.isa import SUPERBLOCK, Dot
from tilequant_kernels.cpu.intrinsics.njit import Task, inline
from tilequant_kernels.cpu.intrinsics.primitives import Tile, Vec
from tilequant_kernels.cpu.intrinsics.vec import (
    convert,
    copy_bytes,
    filled,
    fold,
    lane,
    largest,
    load,
    maximum,
    on_stack,
    store,
    view,
    zeros,
)
from tilequant_kernels.cpu.storage.layout import K_PACK
from tilequant_kernels.jit.params import Address
from tilequant_kernels.jit.unroll import unroll

from .params import GemmParams, m_block_at, steps_of
from .rms_norm import inverse_rms, normalize

SUPERBLOCK_STEPS = SUPERBLOCK // STRAND
_LEAST_PEAK = (127 - 120) << 23  # the bits of 2**-120, below which 127 / peak would overflow
_TOP, _ROUNDER_BITS = np.float32(127), int(ROUNDER.view(np.int32))
_ByPosition = Vec(int32, K_PACK)  # a sum for each position in a K pack
_BlockBits, _OneWord = Vec(int32, STRAND), Vec(int32, 1)


class XBlock(NamedTuple):
    """The byte offsets in a block.

    group_size  the columns under one scale of the weights. If that is 16, a block has two *parts*,
                each with a correction and a total. A longer group's total is in its first block.
    scale       what one int8 unit of the block is worth, times the weights' unit
    correction  what cancels the bias that was added to the weights to make them unsigned
    total       the group's sum, which multiplies the weights' shift. Only affine schemes have it.
    is_heavy    in a superblock's first block: whether any is past the dot product's `x_limit`
    """

    group_size: int
    scale: int
    correction: int
    total: int
    is_heavy: int
    nbytes: int

    @property
    def has_total(self) -> bool:
        return self.total < self.is_heavy

    @property
    def parts(self) -> int:
        """How many groups a block has a share in."""
        return max(1, STRAND // self.group_size)

    @property
    def group_steps(self) -> int:
        return max(1, self.group_size // STRAND)

    @staticmethod
    def of(scheme: Scheme, dot: Dot | None) -> "XBlock":
        group_size = dot.group_size if dot else scheme.group_size(STRAND)
        field = 4 * max(1, STRAND // group_size)
        total = STRAND + 4 + field if dot else 4 * STRAND
        is_heavy = total + field * scheme.is_affine
        nbytes = is_heavy + 4 * bool(dot and dot.x_limit)
        return XBlock(group_size, STRAND, STRAND + 4, total, is_heavy, nbytes)


@inline
def _piece_of(start: int, stop: int, piece: int, pieces: int) -> tuple[int, int]:
    """A range of steps, perhaps empty or past `stop`: whole superblocks, so no group is cut."""
    superblocks = (stop - start + SUPERBLOCK_STEPS - 1) // SUPERBLOCK_STEPS
    first, limit = piece * superblocks // pieces, (piece + 1) * superblocks // pieces
    return start + first * SUPERBLOCK_STEPS, start + limit * SUPERBLOCK_STEPS


def pack_x_panels(x_block: XBlock, mr: int, dot: Dot | None, unit: float, has_norm: bool) -> Task:
    """Each task packs some superblocks of one panel of `x`. With a `dot`, they become int8.

    Columns outside the M block's range of K become zeros.
    """
    x_block_bytes, Superblock = x_block.nbytes, Vec(float32, STRAND, SUPERBLOCK_STEPS)
    write_superblock = _quantizer(x_block, dot, unit) if dot else _copier(x_block)

    @inline
    def pack_piece(params: GemmParams, task: int) -> None:
        panels_before, piece = divmod(task, params.pieces_per_x_panel)
        number, x_panel = divmod(panels_before, params.panels_per_m_block)
        m_block, first, edge = m_block_at(params, number), x_panel * mr, on_stack(Superblock)
        (start, stop), height = steps_of(m_block), min(mr, m_block.rows - first)
        begin, end = _piece_of(start, stop, piece, params.pieces_per_x_panel)
        first_x_block = m_block.x_blocks + first * (stop - start) + (begin - start) * height
        for row in range(height):
            source = m_block.position + first + row
            if params.sources:
                source = load(int64, params.sources + 8 * source)
            line = params.x + 4 * (source * params.k - m_block.x_shift)
            target = params.x_blocks + (first_x_block + row) * x_block_bytes
            if has_norm:
                inverse = inverse_rms(line + 4 * m_block.x_shift, params.k, params.eps_bits)
            for step in range(begin, end, SUPERBLOCK_STEPS):
                steps, column = min(SUPERBLOCK_STEPS, stop - step), step * STRAND
                low, high = max(m_block.k_start, column), min(m_block.k_stop, column + SUPERBLOCK)
                values = line + 4 * column
                if high - low < steps * STRAND:
                    store(zeros(Superblock), edge, 4 * STRAND)
                    copy_bytes(edge + 4 * (low - column), line + 4 * low, 4 * (high - low))
                    values = edge
                if has_norm:
                    weights, at = params.norm + 4 * (low - m_block.x_shift), 4 * (low - column)
                    normalize(values + at, inverse, weights, high - low, edge + at)
                    values = edge
                write_superblock(values, steps, target, height * x_block_bytes)
                target += SUPERBLOCK_STEPS * height * x_block_bytes

    return pack_piece


def _copier(x_block: XBlock) -> Callable[..., None]:
    group_size = x_block.group_size
    parts = x_block.parts
    total = x_block.total
    has_total = x_block.has_total
    ScaleGroup, One = Vec(float32, group_size), Vec(float32, 1)

    @inline
    def copy_superblock(source: Address, steps: int, target: Address, step_bytes: int) -> None:
        for step in range(steps):
            for part in unroll(parts):
                values = load(ScaleGroup, source + 4 * (step * STRAND + part * group_size))
                store(values, target + 4 * group_size * part)
                if has_total:
                    store(fold(values, One), target + total + 4 * part)
            target += step_bytes

    return copy_superblock


@inline
def _heavier_half(levels: Tile) -> int:
    """The larger total magnitude that one of the "narrow" dot product's two int16 sums meets."""
    sums = fold(maximum(levels, 0 - levels), _ByPosition)
    return max(lane(sums, 0) + lane(sums, 1), lane(sums, 2) + lane(sums, 3))


@inline
def _scale_and_inverse(source: Address) -> tuple[np.float32, np.float32]:
    # Comparing bits makes a NaN the peak, so that it reaches the row's outputs.
    bits = lane(largest(load(_BlockBits, source) & 0x7FFFFFFF), 0)
    peak = lane(view(filled(_OneWord, max(bits, _LEAST_PEAK)), float32), 0)
    # The least peak's scale is subnormal, which is slow, so a block of zeros takes zero.
    return peak / _TOP if bits else np.float32(0), _TOP / peak


def _quantizer(x_block: XBlock, dot: Dot, unit: float) -> Callable[..., None]:
    _, scale_at, correction_at, total_at, is_heavy_at, _ = x_block
    parts, group_steps, has_total = x_block.parts, x_block.group_steps, x_block.has_total
    run, weight_unit, x_limit = STRAND // parts, np.float32(unit), dot.x_limit
    Run, correction_of = Vec(float32, run), _corrector(dot)

    @inline
    def quantize_superblock(source: Address, steps: int, target: Address, step_bytes: int) -> None:
        heaviest = 0
        for step in range(steps):
            block, values = target + step * step_bytes, source + 4 * STRAND * step
            scale, inverse = _scale_and_inverse(values)
            store(scale * weight_unit, block + scale_at)
            if x_limit:  # past a short panel, the micro-kernels take later blocks for first ones
                store(np.int32(0), block + is_heavy_at)
            for part in unroll(parts):
                rounded = load(Run, values + 4 * part * run) * inverse + ROUNDER
                levels = view(rounded, int32) - _ROUNDER_BITS
                store(convert(levels, int8), block + part * run)
                sums = fold(levels, _ByPosition)
                front, back = lane(sums, 0) + lane(sums, 1), lane(sums, 2) + lane(sums, 3)
                store(np.int32(correction_of(front, back)), block + correction_at + 4 * part)
                if has_total:
                    total = np.float32(front + back) * scale
                    store(total, block + total_at + 4 * part)
                    if step % group_steps:
                        group_total = block - step % group_steps * step_bytes + total_at
                        store(load(float32, group_total) + total, group_total)
                if x_limit:
                    heaviest = max(heaviest, _heavier_half(levels))
        if x_limit:
            store(np.int32(heaviest > x_limit), target + is_heavy_at)

    return quantize_superblock


def _corrector(dot: Dot) -> Callable[[int, int], int]:
    """Make `correction(front, back)`, from the sums of each K pack's first two levels and last two.

    The "narrow" dot product keeps those as two int16 sums, so each has its own correction.
    """
    bias = dot.bias
    if dot.kind == "narrow":
        return inline(lambda front, back: (-bias * front & 0xFFFF) | (-bias * back << 16))
    return inline(lambda front, back: -bias * (front + back))
