"""Packs the activations for the micro-kernels, rounding them to int8 if the plan says so.

Rows are packed in strips of MR, the last one shorter. A strip of `height` rows is
`[steps, height]` records, so a micro-kernel reads it in address order with constant offsets.
A record holds one row's 32 columns, then a trailer for each span of them.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba.types import float32, int8, int32

from ..encode.rounding import ROUNDER
from ..layout.scheme import Scheme
from ..strands import STRAND
from ..unroll import unroll
from .isa import Dot
from .jit import Address, Task, inline
from .panels import NO_PANELS, Panels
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
    """`out = x @ weights.T + bias`, all float32 and contiguous. `bias` may be null."""

    weights: Panels
    m: int
    task_rows: int
    task_panels: int
    x: Address
    bias: Address
    records: Address
    out: Address


NO_PRODUCT = Product(NO_PANELS, 0, 0, 0, 0, 0, 0, 0)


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


def pack_strips(record: Record, strip_rows: int, dot: Dot | None, unit: float) -> Task:
    """Task `i` packs strip `i`. With a `dot`, each span is rounded to int8."""
    span, record_bytes = record.span, record.nbytes
    Span, Step = Vec(float32, span), Vec(float32, STRAND)
    write_span = _rounder(record, dot, unit) if dot else _copier(record)

    @inline
    def pack_strip(job: Product, strip: int) -> None:
        k, steps = job.weights.columns, job.weights.steps
        first = strip * strip_rows
        height, tail = min(strip_rows, job.m - first), scratch(Step)
        for row in range(height):
            for step in range(steps):
                source = job.x + 4 * ((first + row) * k + step * STRAND)
                if (step + 1) * STRAND > k:
                    store(zeros(Step), tail)
                    copy_bytes(tail, source, 4 * (k - step * STRAND))
                    source = tail
                target = job.records + (first * steps + step * height + row) * record_bytes
                for part in unroll(STRAND // span):
                    write_span(load(Span, source + 4 * span * part), target, part)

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
