"""A scheme's formula as device functions, for any back end that can fetch a grid's code."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tilequant_kernels.layout.fields import Field

from .decoders import Decoder, Lanes, Ops, decoder
from .scheme import Role, Scheme
from .strands import Cursor

Term = Callable[[Cursor], Lanes]


class Terms(NamedTuple):
    """Functions of a cursor that points at one span of columns. Outer scales are left out.

    scale, zero, offset  as `Scheme` defines them, with the offset's sign applied
    shift(cursor, scale) what remains of a value once `(level - centre) * scale` is taken
    """

    scale: Term
    zero: Term
    offset: Term
    shift: Callable[[Cursor, Lanes], Lanes]


def level_decoder(scheme: Scheme, field: Field, ops: Ops) -> Decoder:
    """Code to level, divided by `field.lift`."""
    return decoder(field, ops) if scheme.codebook is None else ops.table(scheme.levels)


def block_terms(scheme: Scheme, fetch: Callable[[int], Term], ops: Ops) -> Terms:
    """`fetch(slot)` makes the reader of the raw code in grid `scheme.inner[slot]`."""

    def number(slot: int) -> Term:
        grid = scheme.grids[scheme.inner[slot]]
        code, decode = fetch(slot), decoder(grid.field, ops)
        zero_point = np.float32(grid.zero_point)
        return ops.jit(lambda cursor: decode(code(cursor)) - zero_point)

    def times(left: Term, right: Term) -> Term:
        return ops.jit(lambda cursor: left(cursor) * right(cursor))

    def constant(value: float) -> Term:
        rounded = np.float32(value)
        return ops.jit(lambda cursor: rounded)

    def product(role: Role, absent: float, sign: int = 1) -> Term:
        slots = [slot for slot, at in enumerate(scheme.inner) if scheme.grids[at].role == role]
        result, *rest = [number(slot) for slot in slots] or [constant(absent)]
        for factor in rest + [constant(sign)] * (sign != 1):
            result = times(result, factor)
        return result

    scale = product("scale", 1)
    zero = product("zero", scheme.zero_point)
    offset = product("offset", -0.0, scheme.offset_sign)  # adding -0.0 changes no value
    centre = np.float32(scheme.centre)

    @ops.jit
    def shift(cursor: Cursor, scale: Lanes) -> Lanes:
        return (centre - zero(cursor)) * scale + offset(cursor)

    return Terms(scale, zero, offset, shift)


def value_decoder(scheme: Scheme, field: Field, terms: Terms, ops: Ops) -> Callable:
    """Make `value(code, cursor, outer_scale)`, which rounds in the order the owners do."""
    level, (scale, zero, offset, _) = level_decoder(scheme, field, ops), terms
    unit = np.float32(scheme.unit * field.lift)

    @ops.jit
    def value(code: Lanes, cursor: Cursor, outer_scale: Lanes) -> Lanes:
        return (level(code) - zero(cursor)) * unit * (scale(cursor) * outer_scale) + offset(cursor)

    return value
