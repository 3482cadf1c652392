"""Packs the activations for the micro-kernels, rounding them to int8 if the plan says so.

Rows are packed in strips of MR, the last one shorter. A strip of `height` rows is
`[steps, height]` records, so a micro-kernel reads it in address order with constant offsets.
A record holds one row's 32 columns, then a trailer for each span of them.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba.types import float32, int8, int32, int64

from ..encode.rounding import ROUNDER
from ..layout.scheme import Scheme
from ..strands import STRAND
from ..unroll import unroll
from .isa import Dot
from .jit import Address, Task, inline, record_reader
from .panels import NO_PANELS, Panels
from .segments import Segment
from .vec import (
    Tile,
    Vec,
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


class Product(NamedTuple):
    """Rows of `x` are `k` float32 long, and rows of `out` are `n`. Both are contiguous.

    `bias` may be null. So may `order` and `sources`, if rows keep their places.
    """

    weights: Panels
    n: int
    k: int
    segment_tasks: int
    task_panels: int
    x: Address = 0
    out: Address = 0
    bias: Address = 0
    bias_pitch: int = 0
    order: Address = 0
    sources: Address = 0
    segments: Address = 0
    records: Address = 0
    segment_strips: int = 0


NO_PRODUCT = Product(NO_PANELS, 0, 0, 0, 0)
_read_segment, _SEGMENT_BYTES = record_reader(Segment._make([0] * len(Segment._fields)))


@inline
def segment_at(job: Product, number: int) -> Segment:
    return _read_segment(job.segments + number * _SEGMENT_BYTES)


@inline
def steps_of(segment: Segment) -> tuple[int, int]:
    return segment.low // STRAND, (segment.high + STRAND - 1) // STRAND


class Record(NamedTuple):
    """The byte offsets in a record. Each trailer field has four bytes for each span.

    correction  what cancels the bias of the weights in an int8 sum
    scale       what one int8 unit of the span is worth, times the weights' unit
    total       the span's sum, which multiplies the weights' shift
    """

    span: int
    correction: int
    scale: int
    total: int
    nbytes: int

    @property
    def has_total(self) -> bool:
        return self.total < self.nbytes

    @staticmethod
    def of(scheme: Scheme, rounded: bool) -> "Record":
        span = scheme.span(STRAND)
        field = 4 * STRAND // span
        values = STRAND if rounded else 4 * STRAND
        total = values + 2 * field * rounded
        return Record(span, values, values + field, total, total + field * scheme.is_affine)


def pack_strips(record: Record, strip_rows: int, pads: bool, dot: Dot | None, unit: float) -> Task:
    """Each task packs one strip. With a `dot`, each span is rounded to int8.

    Columns outside the segment's range become zeros. If it `pads`, so do rows past the segment.
    """
    span, record_bytes = record.span, record.nbytes
    Span, Step = Vec(float32, span), Vec(float32, STRAND)
    write_span = _rounder(record, dot, unit) if dot else _copier(record)

    @inline
    def pack_strip(job: Product, task: int) -> None:
        number, strip = divmod(task, job.segment_strips)
        segment, first, edge = segment_at(job, number), strip * strip_rows, scratch(Step)
        (start, stop), rows = steps_of(segment), min(strip_rows, segment.rows - first)
        height = strip_rows if pads and rows > 0 else rows
        for row in range(height):
            source = segment.position + first + min(row, rows - 1)
            if job.sources:
                source = load(int64, job.sources + 8 * source)
            line = job.x + 4 * (source * job.k - segment.shift)
            target = job.records + (segment.records + first * (stop - start) + row) * record_bytes
            for column in range(start * STRAND, stop * STRAND, STRAND):
                values = line + 4 * column
                low, high = max(segment.low, column), min(segment.high, column + STRAND)
                if high - low < STRAND or row >= rows:
                    store(zeros(Step), edge)
                    copy_bytes(
                        edge + 4 * (low - column), line + 4 * low, 4 * (high - low) * (row < rows)
                    )
                    values = edge
                for part in unroll(STRAND // span):
                    write_span(load(Span, values + 4 * span * part), target, part)
                target += height * record_bytes

    return pack_strip


def _copier(record: Record) -> Callable[..., None]:
    span, total, has_total, One = record.span, record.total, record.has_total, Vec(float32, 1)

    @inline
    def copy_span(values: Tile, target: Address, part: int) -> None:
        store(values, target + 4 * span * part)
        if has_total:
            store(fold(values, One), target + total + 4 * part)

    return copy_span


def _rounder(record: Record, dot: Dot, unit: float) -> Callable[..., None]:
    span, correction_at, scale_at, total_at, _ = record
    has_total, is_narrow, bias = record.has_total, dot.kind == "narrow", dot.bias
    ByPosition, top, weight_unit = Vec(int32, 4), np.float32(127), np.float32(unit)

    @inline
    def round_span(values: Tile, target: Address, part: int) -> None:
        # Comparing bits makes a NaN the peak, so that it reaches the row's outputs.
        peak = view(maximum(largest(view(values, int32) & 0x7FFFFFFF), 1), float32)
        levels = convert(view(values / peak * top + ROUNDER, int32), int8)
        store(levels, target + span * part)

        scale, sums = lane(peak, 0) / top, fold(convert(levels, int32), ByPosition)
        first, second = lane(sums, 0) + lane(sums, 1), lane(sums, 2) + lane(sums, 3)
        if is_narrow:
            correction = (-bias * first & 0xFFFF) | (-bias * second << 16)
        else:
            correction = -bias * (first + second)
        store(np.int32(correction), target + correction_at + 4 * part)
        store(scale * weight_unit, target + scale_at + 4 * part)
        if has_total:
            store(scale * np.float32(first + second), target + total_at + 4 * part)

    return round_span
