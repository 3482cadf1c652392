"""The register tiles for int8 activations.

A span of columns is summed as integers and takes the weights' scale. A group of spans is summed
as floats and takes the scale of `x`.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from numba.types import float32, int32, uint8

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import STRAND, Cursor
from tilequant_kernels.cpu.intrinsics.isa import ByteLevels, Dot, Isa
from tilequant_kernels.cpu.intrinsics.isa_ops import byte_dot
from tilequant_kernels.cpu.intrinsics.njit import inline, routine
from tilequant_kernels.cpu.intrinsics.primitives import Tile, Vec
from tilequant_kernels.cpu.intrinsics.vec import convert, filled, fma, load, splat, store, zeros
from tilequant_kernels.cpu.storage.layout import (
    QUAD,
    Panels,
    byte_decoder,
    fetching_first,
    panel_terms,
    quad_reader,
    step_prefetcher,
)
from tilequant_kernels.jit.params import Address
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.fields import Field

from .pack_x import GROUP_STEPS, Record


class _Source(NamedTuple):
    """Where a tile finds a group of one panel's weights, given a cursor at its start.

    levels(group, step, quad)  four columns' levels, a byte each, for each lane
    terms(group, step, part)   the scale and shift of the span that begins there
    look_ahead(group, step)    starts later steps on their way from memory
    """

    levels: Callable[..., Tile]
    terms: Callable[..., tuple[Tile, Tile]]
    look_ahead: Callable[..., None]


class Int8Tiles:
    """Makes the kernels that `loops.Tiles` describes."""

    def __init__(self, scheme: Scheme, field: Field, isa: Isa) -> None:
        levels = ByteLevels.of(scheme, field)
        assert levels is not None
        self.scheme, self.isa, self.heights = scheme, isa, isa.heights(scheme, rounded=True)
        self.dot = Dot.of(isa, scheme, levels)
        self.record = Record.of(scheme, self.dot)
        # In lines, a staged step has its quads, then a scale and a shift for each part.
        self.step_lines = STRAND // QUAD + self.record.parts * (1 + scheme.is_affine)
        self.levels, self.staged_bias = levels, self.dot.bias
        self._packed = functools.cache(self._packed_source)

    def _packed_source(self, bias: int) -> _Source:
        """The cursor is `(weights, panel, first step)`."""
        read_quad, span = quad_reader(self.scheme, self.isa), self.dot.span
        decode = byte_decoder(self.scheme, self.levels, bias, self.isa)
        scale_of, _, _, shift_of = panel_terms(self.scheme, self.isa)
        look_ahead = step_prefetcher(self.scheme, self.isa, self.isa.ahead)
        Line = Vec(float32, self.isa.panel_rows)

        @inline
        def levels(group: Cursor, step: int, quad: int) -> Tile:
            weights, panel, first = group
            return decode(read_quad(weights, panel, first + step, quad))

        @inline
        def terms(group: Cursor, step: int, part: int) -> tuple[Tile, Tile]:
            weights, panel, first = group
            cursor = weights, panel, (first + step) * STRAND + part * span
            scale = filled(Line, scale_of(cursor))
            return scale, filled(Line, shift_of(cursor, scale))

        @inline
        def ahead(group: Cursor, step: int) -> None:
            weights, panel, first = group
            look_ahead(weights, panel, first + step)

        return _Source(levels, terms, ahead)

    def _staged(self) -> _Source:
        """The cursor is the stage's address."""
        line_bytes, parts = 4 * self.isa.panel_rows, self.record.parts
        step_bytes, is_affine = self.step_lines * line_bytes, self.scheme.is_affine
        Bytes, Line = Vec(uint8, line_bytes), Vec(float32, self.isa.panel_rows)

        @inline
        def levels(stage: Address, step: int, quad: int) -> Tile:
            return load(Bytes, stage + step * step_bytes + quad * line_bytes)

        @inline
        def terms(stage: Address, step: int, part: int) -> tuple[Tile, Tile]:
            scale = stage + step * step_bytes + (STRAND // QUAD + part) * line_bytes
            return load(Line, scale), load(Line, scale + parts * line_bytes * is_affine)

        return _Source(levels, terms, inline(lambda stage, step: None))

    def _group_tile(self, source: _Source, height: int) -> Callable[..., Tile]:
        levels, terms, look_ahead = source
        dot4, dot4_total = byte_dot(self.isa, self.dot.kind)
        _, x_scale, correction, x_total, stride = self.record
        parts, span_steps = self.record.parts, self.record.span_steps
        quads, is_affine = STRAND // QUAD // parts, self.scheme.is_affine
        Floats, Words = (Vec(kind, self.isa.panel_rows, height) for kind in (float32, int32))

        @inline
        def group_tile(group: Cursor, steps: int, records: Address, step_bytes: int) -> Tile:
            total = zeros(Floats)
            for first in range(0, steps, span_steps):
                count = min(span_steps, steps - first) if span_steps > 1 else 1
                for part in unroll(parts):
                    trailer = records + first * step_bytes + 4 * part
                    sums = splat(Words, trailer + correction, stride)
                    for later in range(count):
                        step = first + later
                        look_ahead(group, step)
                        for within in unroll(quads):
                            quad = part * quads + within
                            x = splat(Words, records + step * step_bytes + QUAD * quad, stride)
                            sums = dot4(sums, levels(group, step, quad), x)
                    scale, shift = terms(group, first, part)
                    total = fma(convert(dot4_total(sums), float32), scale, total)
                    if is_affine:
                        total = fma(splat(Floats, trailer + x_total, stride), shift, total)
            return total * splat(Floats, records + x_scale, stride)

        return group_tile

    def fused(self, height: int) -> Callable[..., Tile]:
        group_tile = self._group_tile(self._packed(self.dot.bias), height)
        Floats = Vec(float32, self.isa.panel_rows, height)

        @inline
        def fused_tile(
            weights: Panels, panel: int, start: int, stop: int, records: Address, step_bytes: int
        ) -> Tile:
            total = zeros(Floats)
            for first in range(start, stop, GROUP_STEPS):
                steps = min(GROUP_STEPS, stop - first)
                total += group_tile((weights, panel, first), steps, records, step_bytes)
                records += GROUP_STEPS * step_bytes
            return total

        return fused_tile

    def stager(self) -> Callable[..., None]:
        levels, terms, _ = self._packed(self.staged_bias)
        line_bytes, parts = 4 * self.isa.panel_rows, self.record.parts
        step_bytes, span_steps = self.step_lines * line_bytes, self.record.span_steps
        is_affine = self.scheme.is_affine

        @routine
        def fill_stage(weights: Panels, panel: int, first: int, steps: int, stage: Address) -> None:
            for step in range(steps):
                for quad in unroll(STRAND // QUAD):
                    store(levels((weights, panel, first), step, quad), stage + quad * line_bytes)
                if step % span_steps == 0:
                    for part in unroll(parts):
                        scale, shift = terms((weights, panel, first), step, part)
                        target = stage + (STRAND // QUAD + part) * line_bytes
                        store(scale, target)
                        if is_affine:
                            store(shift, target + parts * line_bytes)
                stage += step_bytes

        return fill_stage

    def staged(self, look_ahead: Callable[..., None]) -> Callable[..., Tile]:
        """A stage is one group deep."""
        return fetching_first(self._group_tile(self._staged(), self.heights.staged), look_ahead)
