"""The register tiles: some rows of activations times one panel, over K.

A fused tile is `tile(weights, panel, start, stop, records, step_bytes)`, over a range of steps.
`records` points at its first row in a strip, and `step_bytes` is the strip's stride along K. Sums
are float32, and every output adds its terms in the same order whichever thread computes it.
"""

from collections.abc import Callable

import numpy as np
from numba.types import float32, int32

from ..layout.fields import Field
from ..layout.scheme import Scheme
from ..strands import STRAND
from ..unroll import unroll
from .activations import Record
from .isa import ByteLevels, Dot, Isa
from .jit import Address, inline, routine
from .panels import QUAD, Panels, byte_decoder, column_decoder, panel_terms, quad_reader
from .simd import byte_dot
from .vec import Tile, Vec, add_outer, convert, fma, load, row_of, splat, store, zeros

TileKernel = Callable[..., Tile]


def int8_tiles(
    scheme: Scheme, levels: ByteLevels, dot: Dot, isa: Isa
) -> Callable[[int], TileKernel]:
    """Make the maker of fused tiles of a given height, for int8 activations."""
    read_quad, decode = quad_reader(scheme, isa), byte_decoder(scheme, levels, dot.bias, isa)
    scale_of, _, _, shift_of = panel_terms(scheme, isa)
    dot4, dot4_total = byte_dot(isa, dot.kind)
    span, correction, x_scale, x_total, stride = Record.of(scheme, rounded=True)
    quads, is_affine = span // QUAD, scheme.is_affine

    def of_height(height: int) -> TileKernel:
        Floats, Words = Vec(float32, isa.panel_rows, height), Vec(int32, isa.panel_rows, height)

        @inline
        def int8_tile(
            weights: Panels, panel: int, start: int, stop: int, records: Address, step_bytes: int
        ) -> Tile:
            total = zeros(Floats)
            for step in range(start, stop):
                for part in unroll(STRAND // span):
                    trailer = records + 4 * part
                    sums = splat(Words, trailer + correction, stride)
                    for within in unroll(quads):
                        quad = part * quads + within
                        w = decode(read_quad(weights, panel, step, quad))
                        sums = dot4(sums, w, splat(Words, records + QUAD * quad, stride))
                    cursor = weights, panel, step * STRAND + part * span
                    scale = scale_of(cursor)
                    products = convert(dot4_total(sums), float32)
                    total = fma(products * splat(Floats, trailer + x_scale, stride), scale, total)
                    if is_affine:
                        x_sums = splat(Floats, trailer + x_total, stride)
                        total = fma(x_sums, shift_of(cursor, scale), total)
                records += step_bytes
            return total

        return int8_tile

    return of_height


class FloatTiles:
    """The makers of the kernels for float32 activations."""

    def __init__(self, scheme: Scheme, field: Field, isa: Isa) -> None:
        self.scheme, self.lanes = scheme, isa.panel_rows
        self.read_quad, self.terms = quad_reader(scheme, isa), panel_terms(scheme, isa)
        self.decode, unit = column_decoder(scheme, field, isa)
        self.unit, self.lift = np.float32(unit * scheme.unit), np.float32(field.lift)
        self.record = Record.of(scheme, rounded=False)

    def fused(self, height: int) -> TileKernel:
        """Decoding inside the dot product: best for few rows, where a weight is used once."""
        read_quad = self.read_quad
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
        """Make `fill_stage`, which decodes steps of a panel to float32 [steps * 32, NR]."""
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

    def staged(self, height: int) -> TileKernel:
        """A whole strip times a stage. It is the same for every format."""
        Floats, Line = Vec(float32, self.lanes, height), Vec(float32, self.lanes)
        stride, line_bytes = self.record.nbytes, 4 * self.lanes

        @inline
        def staged_tile(stage: Address, records: Address, steps: int) -> Tile:
            total = zeros(Floats)
            for _ in range(steps):
                for column in unroll(STRAND):
                    line = load(Line, stage + column * line_bytes)
                    total = add_outer(total, line, records + 4 * column, stride)
                stage += STRAND * line_bytes
                records += height * stride
            return total

        return staged_tile
