"""A scheme's formula as device functions, for any back end that can fetch a grid's code."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tilequant_kernels.layout.fields import Field

from .decoders import Decoder, Lanes, Ops, decoder
from .scheme import Role, Scheme
from .strands import Cursor

Reader = Callable[[Cursor], Lanes]


class ScaleReaders(NamedTuple):
    """Functions of a cursor that points at one span of columns. Outer scales are left out.

    scale, zero, offset  as `Scheme` defines them, with the offset's sign applied
    shift(cursor, scale) what remains of a value once `(level - implicit_zero) * scale` is taken
    """

    scale: Reader
    zero: Reader
    offset: Reader
    shift: Callable[[Cursor, Lanes], Lanes]


def level_decoder(scheme: Scheme, field: Field, ops: Ops) -> Decoder:
    """Code to level, divided by `field.lift`."""
    return decoder(field, ops) if scheme.codebook is None else ops.table(scheme.levels)


def scale_readers(scheme: Scheme, fetch: Callable[[int], Reader], ops: Ops) -> ScaleReaders:
    """`fetch(slot)` makes the reader of the raw code in grid `scheme.group_scales[slot]`."""

    def number(slot: int) -> Reader:
        scales = scheme.scale_tensors[scheme.group_scales[slot]]
        code, decode = fetch(slot), decoder(scales.field, ops)
        zero_point = np.float32(scales.zero_point)
        return ops.jit(lambda cursor: decode(code(cursor)) - zero_point)

    def times(left: Reader, right: Reader) -> Reader:
        return ops.jit(lambda cursor: left(cursor) * right(cursor))

    def constant(value: float) -> Reader:
        rounded = np.float32(value)
        return ops.jit(lambda cursor: rounded)

    def product(role: Role, absent: float, sign: int = 1) -> Reader:
        slots = [
            slot
            for slot, at in enumerate(scheme.group_scales)
            if scheme.scale_tensors[at].role == role
        ]
        result, *rest = [number(slot) for slot in slots] or [constant(absent)]
        for factor in rest + [constant(sign)] * (sign != 1):
            result = times(result, factor)
        return result

    scale = product("scale", 1)
    zero = product("zero", scheme.zero_point)
    offset = product("offset", -0.0, scheme.offset_sign)  # adding -0.0 changes no value
    implicit_zero = np.float32(scheme.implicit_zero)

    @ops.jit
    def shift(cursor: Cursor, scale: Lanes) -> Lanes:
        return (implicit_zero - zero(cursor)) * scale + offset(cursor)

    return ScaleReaders(scale, zero, offset, shift)


def value_decoder(scheme: Scheme, field: Field, terms: ScaleReaders, ops: Ops) -> Callable:
    """Make `value(code, cursor, channel_scale)`, which rounds in the order the owners do."""
    level, (scale, zero, offset, _) = level_decoder(scheme, field, ops), terms
    unit = np.float32(scheme.unit * field.lift)

    @ops.jit
    def value(code: Lanes, cursor: Cursor, channel_scale: Lanes) -> Lanes:
        return (level(code) - zero(cursor)) * unit * (scale(cursor) * channel_scale) + offset(
            cursor
        )

    return value
