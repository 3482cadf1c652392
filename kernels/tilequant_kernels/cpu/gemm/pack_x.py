"""Packs `x` for the micro-kernels, and quantizes it to int8 if the plan says so.

Rows are packed in panels of MR, the last one shorter. A panel of `height` rows is `[steps, height]`
blocks, so a micro-kernel reads it in address order, with constant offsets. Like ggml's `block_q8`,
a block holds one row's 32 columns, then a trailer:

    float32  | 32 values | total  |
    int8     | 32 bytes | scale | correction | total |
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

SUPERBLOCK_STEPS = SUPERBLOCK // STRAND
_LEAST_PEAK = (127 - 120) << 23  # the bits of 2**-120, below which 127 / peak would overflow
_ByPosition = Vec(int32, K_PACK)  # a sum for each position in a K pack


class XBlock(NamedTuple):
    """The byte offsets in a block. A group's or a superblock's numbers are in its first block.

    group_size  the columns that share a correction and a total. Two groups of 16 have one each.
    scale       what one int8 unit of the superblock is worth, times the weights' unit
    correction  what cancels the bias that was added to the weights to make them unsigned
    total       the group's sum, which multiplies the weights' shift. Only affine schemes have it.
    is_heavy    whether the superblock is past the dot product's `x_limit`, if it has one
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
    """A range of steps, perhaps empty or past `stop`: whole superblocks, so no scale changes."""
    superblocks = (stop - start + SUPERBLOCK_STEPS - 1) // SUPERBLOCK_STEPS
    first, limit = piece * superblocks // pieces, (piece + 1) * superblocks // pieces
    return start + first * SUPERBLOCK_STEPS, start + limit * SUPERBLOCK_STEPS


def pack_x_panels(x_block: XBlock, mr: int, dot: Dot | None, unit: float) -> Task:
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
            for step in range(begin, end, SUPERBLOCK_STEPS):
                steps, column = min(SUPERBLOCK_STEPS, stop - step), step * STRAND
                low, high = max(m_block.k_start, column), min(m_block.k_stop, column + SUPERBLOCK)
                values = line + 4 * column
                if high - low < steps * STRAND:
                    store(zeros(Superblock), edge, 4 * STRAND)
                    copy_bytes(edge + 4 * (low - column), line + 4 * low, 4 * (high - low))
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


def _quantizer(x_block: XBlock, dot: Dot, unit: float) -> Callable[..., None]:
    parts, group_steps, scale_at = x_block.parts, x_block.group_steps, x_block.scale
    run, top, weight_unit = STRAND // parts, np.float32(127), np.float32(unit)
    Bits, Run = Vec(int32, STRAND), Vec(float32, run)
    Trailer = Vec(int8, x_block.nbytes - STRAND)
    write_sums = _sum_writer(x_block, dot, unit)
    x_limit, is_heavy_at = dot.x_limit, x_block.is_heavy

    @inline
    def quantize_superblock(source: Address, steps: int, target: Address, step_bytes: int) -> None:
        # Comparing bits makes a NaN the peak, so that it reaches the row's outputs.
        magnitudes = zeros(Bits) + _LEAST_PEAK
        for step in range(steps):
            magnitudes = maximum(magnitudes, load(Bits, source + 4 * STRAND * step) & 0x7FFFFFFF)
        peak = lane(view(largest(magnitudes), float32), 0)
        store(peak / top * weight_unit, target + scale_at)

        heaviest = 0
        for first in range(0, steps, group_steps):
            for part in unroll(parts):
                sums = zeros(_ByPosition)
                for step in range(first, min(first + group_steps, steps)):
                    values = load(Run, source + 4 * (step * STRAND + part * run))
                    levels = convert(view(values * (top / peak) + ROUNDER, int32), int8)
                    store(levels, target + step * step_bytes + part * run)
                    # The micro-kernels read past a short panel, where a stray subnormal is slow.
                    if part == 0 and step:
                        store(zeros(Trailer), target + step * step_bytes + STRAND)
                    sums += fold(convert(levels, int32), _ByPosition)
                    if x_limit:
                        heaviest = max(heaviest, _heavier_half(convert(levels, int32)))
                trailer = target + first * step_bytes + 4 * part
                write_sums(lane(sums, 0) + lane(sums, 1), lane(sums, 2) + lane(sums, 3), trailer)
        if x_limit:
            store(np.int32(heaviest > x_limit), target + is_heavy_at)

    return quantize_superblock


def _sum_writer(x_block: XBlock, dot: Dot, unit: float) -> Callable[..., None]:
    correction_at, total_at, has_total = x_block.correction, x_block.total, x_block.has_total
    is_narrow, bias, weight_unit = dot.kind == "narrow", dot.bias, np.float32(unit)

    @inline
    def write_sums(front: int, back: int, trailer: Address) -> None:
        """Given the sums of each K pack's first two levels, and of its last two.

        The "narrow" dot product keeps those as two int16 sums, so each has its own correction.
        """
        if is_narrow:
            correction = (-bias * front & 0xFFFF) | (-bias * back << 16)
        else:
            correction = -bias * (front + back)
        store(np.int32(correction), trailer + correction_at)
        if has_total:
            store(np.float32(front + back) / weight_unit, trailer + total_at)

    return write_sums
