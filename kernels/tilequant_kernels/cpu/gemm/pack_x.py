"""Packs the activations for the micro-kernels, rounding them to int8 if the plan says so.

Rows are packed in strips of MR, the last one shorter. A strip of `height` rows is
`[steps, height]` records, so a micro-kernel reads it in address order with constant offsets.
A record holds one row's 32 columns, then a trailer.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba.types import float32, int8, int32, int64

from tilequant_kernels.codec.encode.rounding import ROUNDER
from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.cpu.intrinsics.isa import GROUP, Dot
from tilequant_kernels.cpu.intrinsics.njit import Task, inline
from tilequant_kernels.cpu.intrinsics.primitives import Vec
from tilequant_kernels.cpu.intrinsics.vec import (
    convert,
    copy_bytes,
    fold,
    lane,
    largest,
    load,
    maximum,
    scratch,
    store,
    view,
    zeros,
)
from tilequant_kernels.jit.params import Address
from tilequant_kernels.jit.unroll import unroll

from .params import Product, segment_at, steps_of

GROUP_STEPS = GROUP // STRAND
_LEAST_PEAK = (127 - 120) << 23  # the bits of 2**-120, below which 127 / peak would overflow


class Record(NamedTuple):
    """The byte offsets in a record. A span's or a group's numbers are in its first record.

    span        the columns that share a correction and a total. Two spans of 16 have one each.
    scale       what one int8 unit of the group is worth, times the weights' unit
    correction  what cancels the bias of the weights in an int8 sum
    total       the span's sum, which multiplies the weights' shift
    """

    span: int
    scale: int
    correction: int
    total: int
    nbytes: int

    @property
    def has_total(self) -> bool:
        return self.total < self.nbytes

    @property
    def parts(self) -> int:
        """How many spans a step has a share in."""
        return max(1, STRAND // self.span)

    @property
    def span_steps(self) -> int:
        return max(1, self.span // STRAND)

    @staticmethod
    def of(scheme: Scheme, dot: Dot | None) -> "Record":
        span = dot.span if dot else scheme.span(STRAND)
        field = 4 * max(1, STRAND // span)
        total = STRAND + 4 + field if dot else 4 * STRAND
        return Record(span, STRAND, STRAND + 4, total, total + field * scheme.is_affine)


@inline
def _piece_of(start: int, stop: int, piece: int, pieces: int) -> tuple[int, int]:
    """A range of steps, which may be empty or pass `stop`: whole groups, so no scale changes."""
    groups = (stop - start + GROUP_STEPS - 1) // GROUP_STEPS
    first, limit = piece * groups // pieces, (piece + 1) * groups // pieces
    return start + first * GROUP_STEPS, start + limit * GROUP_STEPS


def pack_strips(record: Record, strip_rows: int, dot: Dot | None, unit: float) -> Task:
    """Each task packs some whole groups of one strip. With a `dot`, they are rounded to int8.

    Columns outside the segment's range become zeros.
    """
    record_bytes, Group = record.nbytes, Vec(float32, STRAND, GROUP_STEPS)
    write_group = _rounder(record, dot, unit) if dot else _copier(record)

    @inline
    def pack_piece(job: Product, task: int) -> None:
        strips_before, piece = divmod(task, job.strip_pieces)
        number, strip = divmod(strips_before, job.segment_strips)
        segment, first, edge = segment_at(job, number), strip * strip_rows, scratch(Group)
        (start, stop), height = steps_of(segment), min(strip_rows, segment.rows - first)
        begin, end = _piece_of(start, stop, piece, job.strip_pieces)
        first_record = segment.records + first * (stop - start) + (begin - start) * height
        for row in range(height):
            source = segment.position + first + row
            if job.sources:
                source = load(int64, job.sources + 8 * source)
            line = job.x + 4 * (source * job.k - segment.shift)
            target = job.records + (first_record + row) * record_bytes
            for step in range(begin, end, GROUP_STEPS):
                steps, column = min(GROUP_STEPS, stop - step), step * STRAND
                low, high = max(segment.low, column), min(segment.high, column + GROUP)
                values = line + 4 * column
                if high - low < steps * STRAND:
                    store(zeros(Group), edge, 4 * STRAND)
                    copy_bytes(edge + 4 * (low - column), line + 4 * low, 4 * (high - low))
                    values = edge
                write_group(values, steps, target, height * record_bytes)
                target += GROUP_STEPS * height * record_bytes

    return pack_piece


def _copier(record: Record) -> Callable[..., None]:
    span, parts, total, has_total = record.span, record.parts, record.total, record.has_total
    Span, One = Vec(float32, span), Vec(float32, 1)

    @inline
    def copy_group(source: Address, steps: int, target: Address, step_bytes: int) -> None:
        for step in range(steps):
            for part in unroll(parts):
                values = load(Span, source + 4 * (step * STRAND + part * span))
                store(values, target + 4 * span * part)
                if has_total:
                    store(fold(values, One), target + total + 4 * part)
            target += step_bytes

    return copy_group


def _rounder(record: Record, dot: Dot, unit: float) -> Callable[..., None]:
    parts, span_steps, scale_at = record.parts, record.span_steps, record.scale
    run, top, weight_unit = STRAND // parts, np.float32(127), np.float32(unit)
    Bits, Run, ByPosition = Vec(int32, STRAND), Vec(float32, run), Vec(int32, 4)
    Trailer = Vec(int8, record.nbytes - STRAND)
    write_sums = _sum_writer(record, dot, unit)

    @inline
    def round_group(source: Address, steps: int, target: Address, step_bytes: int) -> None:
        # Comparing bits makes a NaN the peak, so that it reaches the row's outputs.
        magnitudes = zeros(Bits) + _LEAST_PEAK
        for step in range(steps):
            magnitudes = maximum(magnitudes, load(Bits, source + 4 * STRAND * step) & 0x7FFFFFFF)
        peak = lane(view(largest(magnitudes), float32), 0)
        store(peak / top * weight_unit, target + scale_at)

        for first in range(0, steps, span_steps):
            for part in unroll(parts):
                sums = zeros(ByPosition)
                for step in range(first, min(first + span_steps, steps)):
                    values = load(Run, source + 4 * (step * STRAND + part * run))
                    levels = convert(view(values * (top / peak) + ROUNDER, int32), int8)
                    store(levels, target + step * step_bytes + part * run)
                    if part == 0 and step:  # a short strip's tile reads these: subnormals are slow
                        store(zeros(Trailer), target + step * step_bytes + STRAND)
                    sums += fold(convert(levels, int32), ByPosition)
                trailer = target + first * step_bytes + 4 * part
                write_sums(lane(sums, 0) + lane(sums, 1), lane(sums, 2) + lane(sums, 3), trailer)

    return round_group


def _sum_writer(record: Record, dot: Dot, unit: float) -> Callable[..., None]:
    correction_at, total_at, has_total = record.correction, record.total, record.has_total
    is_narrow, bias, weight_unit = dot.kind == "narrow", dot.bias, np.float32(unit)

    @inline
    def write_sums(front: int, back: int, trailer: Address) -> None:
        """Given the sums of each quad's first two levels, and of its last two."""
        if is_narrow:
            correction = (-bias * front & 0xFFFF) | (-bias * back << 16)
        else:
            correction = -bias * (front + back)
        store(np.int32(correction), trailer + correction_at)
        if has_total:
            store(np.float32(front + back) / weight_unit, trailer + total_at)

    return write_sums
