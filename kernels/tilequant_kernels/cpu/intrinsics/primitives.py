"""Teaches Numba the `Vec` type, and turns a function that emits LLVM into an operation on it.

A tile is `rows` LLVM vectors. One-row tiles and scalars broadcast as in NumPy, so an expression
on tiles unrolls by construction. Lanes may exceed the hardware's width: LLVM splits them.
"""

from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, register_model

from tilequant_kernels.jit import numba_compat

Tile = Any  # a value of some Vec type
Value = Any  # an LLVM value
Definition = tuple[Any, Callable[..., Value]]
I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))


class Vec(types.Type):
    def __init__(self, dtype: Any, lanes: int, rows: int = 1) -> None:
        self.dtype, self.lanes, self.rows = dtype, lanes, rows
        self.is_float = isinstance(dtype, types.Float)
        super().__init__(f"Vec({dtype}, {lanes}, {rows})")

    @property
    def llvm(self) -> Any:
        return ir.VectorType(element_of(self.dtype), self.lanes)


@register_model(Vec)
class _VecModel(numba_compat.PrimitiveModel):
    def __init__(self, manager: Any, vec: Vec) -> None:
        super().__init__(manager, vec, ir.ArrayType(vec.llvm, vec.rows))


def element_of(dtype: Any) -> Any:
    floats = {types.float32: ir.FloatType(), types.float64: ir.DoubleType()}
    return floats.get(dtype) or ir.IntType(dtype.bitwidth)


def register(key: Any, define: Callable[..., Definition], by_row: bool) -> None:
    """Define calls of `key`, which is `define` itself, or an operator to apply to tiles."""

    def plan(arguments: Iterable[Any]) -> Definition:
        return define(*(getattr(kind, "instance_type", kind) for kind in arguments))

    def result_of(arguments: Iterable[Any]) -> Any:
        applies = key is define or any(isinstance(kind, Vec) for kind in arguments)
        return plan(arguments)[0] if applies else None

    def lower(context: Any, b: Any, signature: Any, values: Any) -> Value:
        result, emit = plan(signature.args)
        if not by_row:
            return emit(b, *values)

        def operands(row: int) -> Iterable[Value]:
            for kind, value in zip(signature.args, values, strict=True):
                yield b.extract_value(value, row % kind.rows) if isinstance(kind, Vec) else value

        rows = [emit(b, row, *operands(row)) for row in range(_rows(result, *signature.args))]
        return tile_of(b, rows) if isinstance(result, Vec) else rows[0]

    numba_compat.type_calls(key, result_of)
    operands = [(Vec, Vec), (Vec, types.Number), (types.Number, Vec)]
    for pattern in [(numba_compat.ANY_ARGUMENTS,)] if key is define else operands:
        lower_builtin(key, *pattern)(lower)


def primitive(define: Callable[..., Definition]) -> Callable[..., Any]:
    """Make `define(*types) -> (result type, emit)` callable from jitted code.

    `emit(builder, row, *values)` builds one row of the result from that row of each tile.
    """
    register(define, define, by_row=True)
    return define


def tile_primitive(define: Callable[..., Definition]) -> Callable[..., Any]:
    """Like `primitive`, but `emit(builder, *values)` takes and builds whole tiles."""
    register(define, define, by_row=False)
    return define


def _rows(*kinds: Any) -> int:
    return max((kind.rows for kind in kinds if isinstance(kind, Vec)), default=1)


def broadcast(*kinds: Any) -> Vec:
    first = next(kind for kind in kinds if isinstance(kind, Vec))
    return Vec(first.dtype, first.lanes, _rows(*kinds))


# Helpers for emitters.


def call(b: Any, name: str, result: Any, *values: Value) -> Value:
    kind = ir.FunctionType(result, [value.type for value in values])
    try:
        function = b.module.get_global(name)
    except KeyError:
        function = ir.Function(b.module, kind, name)
    return b.call(function, values)


def tile_of(b: Any, rows: list[Value]) -> Value:
    tile = ir.ArrayType(rows[0].type, len(rows))(ir.Undefined)
    for number, row in enumerate(rows):
        tile = b.insert_value(tile, row, number)
    return tile


def shuffle(b: Any, x: Value, y: Value, lanes: Iterable[int]) -> Value:
    chosen = list(lanes)
    return b.shuffle_vector(x, y, ir.VectorType(I32, len(chosen))(chosen))


def by_column(lanes: int) -> Iterable[int]:
    """The shuffle that transposes every 16 bytes as a 4 by 4 matrix."""
    return (at & -16 | at % 4 * 4 | at // 4 % 4 for at in range(lanes))


def bit_width(kind: Any) -> int:
    if isinstance(kind, ir.VectorType):
        return kind.count * bit_width(kind.element)
    return {ir.HalfType(): 16, ir.FloatType(): 32}.get(kind) or kind.width


def recast(b: Any, value: Value, element: Any) -> Value:
    return b.bitcast(value, ir.VectorType(element, bit_width(value.type) // bit_width(element)))


def fill(b: Any, vector: Any, value: Value) -> Value:
    """A scalar in every lane. Vectors pass through."""
    if isinstance(value.type, ir.VectorType):
        return value
    narrow = b.fptrunc
    if isinstance(vector.element, ir.IntType):
        narrow = b.trunc if value.type.width > vector.element.width else b.zext
    single = b.insert_element(vector(ir.Undefined), narrow(value, vector.element), I32(0))
    return shuffle(b, single, single, [0] * vector.count)


def pointer_to(b: Any, pointee: Any, address: Value, stride: Value, row: int) -> Value:
    return b.inttoptr(b.add(address, b.mul(stride, I64(row))), pointee.as_pointer())
