"""A scheme's formula as device functions, for any back end that can fetch a scale's code."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tilequant_kernels.layout.fields import Field

from .decoders import decoder, level_decoder
from .decoders.ops import Lanes, Ops
from .scheme import Role, Scheme
from .strands import Cursor

Reader = Callable[[Cursor], Lanes]


class ScaleReaders(NamedTuple):
    """Functions of a cursor that points at one group of columns. Channel scales are left out.

    scale, zero, offset   as `Scheme` defines them, with the offset's sign applied
    shift(cursor, scale)  the zero point and the offset as one addend, so that
                          `value = (level - implicit_zero) * scale + shift`
    """

    scale: Reader
    zero: Reader
    offset: Reader
    shift: Callable[[Cursor, Lanes], Lanes]


def scale_readers(scheme: Scheme, fetch: Callable[[int], Reader], ops: Ops) -> ScaleReaders:
    """`fetch(slot)` makes the reader of the raw code in tensor `scheme.group_scales[slot]`."""
    loaded = [scheme.scale_tensors[position] for position in scheme.group_scales]

    def number(slot: int) -> Reader:
        code, decode = fetch(slot), decoder(loaded[slot].field, ops)
        zero_point = np.float32(loaded[slot].zero_point)
        return ops.jit(lambda cursor: decode(code(cursor)) - zero_point)

    def times(left: Reader, right: Reader) -> Reader:
        return ops.jit(lambda cursor: left(cursor) * right(cursor))

    def constant(value: float) -> Reader:
        rounded = np.float32(value)
        return ops.jit(lambda cursor: rounded)

    def product(role: Role, absent: float, sign: int = 1) -> Reader:
        slots = [slot for slot, scales in enumerate(loaded) if scales.role == role]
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


def value_decoder(scheme: Scheme, field: Field, readers: ScaleReaders, ops: Ops) -> Callable:
    """Make `value(code, cursor, channel_scale)`. It rounds in the order of the formats' owners."""
    level, (scale, zero, offset, _) = level_decoder(scheme.codes(field), ops), readers
    unit = np.float32(scheme.unit * field.lift)

    @ops.jit
    def value(code: Lanes, cursor: Cursor, channel_scale: Lanes) -> Lanes:
        centred = (level(code) - zero(cursor)) * unit
        return centred * (scale(cursor) * channel_scale) + offset(cursor)

    return value
