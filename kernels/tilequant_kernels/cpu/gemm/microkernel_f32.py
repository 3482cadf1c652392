"""The register tiles for float32 activations."""

from collections.abc import Callable

import numpy as np
from numba.types import float32

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.cpu.intrinsics.isa import Isa
from tilequant_kernels.cpu.intrinsics.njit import inline, routine
from tilequant_kernels.cpu.intrinsics.primitives import Tile, Vec
from tilequant_kernels.cpu.intrinsics.vec import add_outer, fma, load, row_of, splat, store, zeros
from tilequant_kernels.cpu.storage.layout import (
    QUAD,
    Panels,
    column_decoder,
    fetching_first,
    panel_terms,
    quad_reader,
    step_prefetcher,
)
from tilequant_kernels.jit.params import Address
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.fields import Field

from .pack_x import Record


class FloatTiles:
    """Makes the kernels that `loops.Tiles` describes."""

    step_lines = STRAND

    def __init__(self, scheme: Scheme, field: Field, isa: Isa) -> None:
        self.scheme, self.isa, self.heights = scheme, isa, isa.float32
        self.lanes = isa.panel_rows
        self.read_quad, self.terms = quad_reader(scheme, isa), panel_terms(scheme, isa)
        self.decode, unit = column_decoder(scheme, field, isa)
        self.unit, self.lift = np.float32(unit * scheme.unit), np.float32(field.lift)
        self.record = Record.of(scheme, dot=None)

    def fused(self, height: int) -> Callable[..., Tile]:
        read_quad = self.read_quad
        look_ahead = step_prefetcher(self.scheme, self.isa, self.isa.ahead)
        decode = self.decode
        scale_of, zero_of, _, shift_of = self.terms
        span, _, _, x_total, stride = self.record
        quads = span // QUAD
        unit = self.unit
        lift = self.lift
        centre = np.float32(self.scheme.centre)
        # A zero point comes off each level: as a shift, it would cancel in sparse rows.
        has_zero, has_offset = (bool(self.scheme.with_role(role)) for role in ("zero", "offset"))
        Floats = Vec(float32, self.lanes, height)
        two_chains = height == 1  # one row has too few sums to hide the latency of an FMA

        @inline
        def float_tile(
            weights: Panels, panel: int, start: int, stop: int, records: Address, step_bytes: int
        ) -> Tile:
            total = zeros(Floats)
            for step in range(start, stop):
                look_ahead(weights, panel, step)
                for part in unroll(STRAND // span):
                    sums = other = zeros(Floats)
                    cursor = weights, panel, step * STRAND + part * span
                    for within in unroll(quads):
                        quad = part * quads + within
                        columns = decode(read_quad(weights, panel, step, quad))
                        if has_zero:
                            columns += centre - zero_of(cursor)
                        for column in unroll(QUAD):
                            x = splat(Floats, records + 4 * (QUAD * quad + column), stride)
                            sums = fma(row_of(columns, column), x, sums)
                            if two_chains:
                                sums, other = other, sums
                    if two_chains:
                        sums += other
                    scale = scale_of(cursor)
                    total = fma(sums * unit, scale * lift, total)
                    if has_offset:
                        x_sums = splat(Floats, records + x_total + 4 * part, stride)
                        total = fma(x_sums, shift_of(cursor, scale), total)
                records += step_bytes
            return total

        return float_tile

    def stager(self) -> Callable[..., None]:
        """The stage is float32 [steps * 32, NR]."""
        read_quad, decode, (scale_of, _, _, shift_of) = self.read_quad, self.decode, self.terms
        span, line_bytes, is_affine = self.record.span, 4 * self.lanes, self.scheme.is_affine
        unit, lift = self.unit, self.lift

        @routine
        def fill_stage(weights: Panels, panel: int, first: int, steps: int, stage: Address) -> None:
            for step in range(first, first + steps):
                for quad in unroll(STRAND // QUAD):
                    cursor = weights, panel, step * STRAND + quad * QUAD // span * span
                    scale = scale_of(cursor)
                    values = decode(read_quad(weights, panel, step, quad)) * unit * (scale * lift)
                    if is_affine:
                        values += shift_of(cursor, scale)
                    store(values, stage, line_bytes)
                    stage += QUAD * line_bytes

        return fill_stage

    def staged(self, look_ahead: Callable[..., None]) -> Callable[..., Tile]:
        """It is the same for every format."""
        height = self.heights.staged
        Floats, Line = Vec(float32, self.lanes, height), Vec(float32, self.lanes)
        stride, line_bytes = self.record.nbytes, 4 * self.lanes

        @inline
        def staged_tile(stage: Address, steps: int, records: Address, step_bytes: int) -> Tile:
            total = zeros(Floats)
            for _ in range(steps):
                for column in unroll(STRAND):
                    line = load(Line, stage + column * line_bytes)
                    total = add_outer(total, line, records + 4 * column, stride)
                stage += STRAND * line_bytes
                records += step_bytes
            return total

        return fetching_first(staged_tile, look_ahead)
