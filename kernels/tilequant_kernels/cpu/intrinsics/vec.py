"""The operations on register tiles, `Vec(dtype, lanes, rows)`, inside `@njit`.

Memory is addressed in bytes, by plain integers. Nothing here checks bounds, or depends on the
instruction set.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from tilequant_kernels.jit import llvmlite_compat

from .primitives import (
    I8,
    I32,
    I64,
    Definition,
    Value,
    Vec,
    broadcast,
    by_column,
    call,
    element_of,
    fill,
    pointer_to,
    primitive,
    recast,
    register,
    shuffle,
    tile_of,
    tile_primitive,
)

NO_ADDEND = np.float32(-0.0)  # it changes no value, not even a zero's sign
_NO_STRIDE = I64(0)


# Memory. Row `i` of a tile lies `i * stride` bytes after `address`.


@primitive
def zeros(kind: Vec) -> Definition:
    return kind, lambda b, row, _: kind.llvm(None)


@primitive
def filled(kind: Vec, value: Any) -> Definition:
    """A scalar in every lane. A tile passes through."""
    return kind, lambda b, row, _, given: fill(b, kind.llvm, given)


@primitive
def load(kind: Any, address: Any, stride: Any = None) -> Definition:
    """A tile, or a scalar if `kind` is a number type."""
    pointee = kind.llvm if isinstance(kind, Vec) else element_of(kind)

    def emit(b: Any, row: int, _: Value, address: Value, stride: Value = _NO_STRIDE) -> Value:
        return b.load(pointer_to(b, pointee, address, stride, row), align=1, typ=pointee)

    return kind, emit


@primitive
def splat(kind: Vec, address: Any, stride: Any = None) -> Definition:
    """Fill each row with one element from memory."""
    element = kind.llvm.element

    def emit(b: Any, row: int, _: Value, address: Value, stride: Value = _NO_STRIDE) -> Value:
        pointer = pointer_to(b, element, address, stride, row)
        return fill(b, kind.llvm, b.load(pointer, align=1, typ=element))

    return kind, emit


@primitive
def store(value: Any, address: Any, stride: Any = None) -> Definition:
    def emit(b: Any, row: int, x: Value, address: Value, stride: Value = _NO_STRIDE) -> Value:
        b.store(x, pointer_to(b, x.type, address, stride, row), align=1)
        return I8(0)

    return types.int8, emit


@primitive
def copy_bytes(target: Any, source: Any, count: Any) -> Definition:
    def emit(b: Any, row: int, target: Value, source: Value, count: Value) -> Value:
        pointers = (b.inttoptr(address, I8.as_pointer()) for address in (target, source))
        call(b, "llvm.memcpy.p0.p0.i64", ir.VoidType(), *pointers, count, ir.IntType(1)(0))
        return I8(0)

    return types.int8, emit


@primitive
def prefetch(address: Any) -> Definition:
    """Start a line on its way to the cache. Any address is safe."""

    def emit(b: Any, row: int, address: Value) -> Value:
        pointer = b.inttoptr(address, I8.as_pointer())
        call(b, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))
        return I8(0)

    return types.int8, emit


@primitive
def opaque(number: Any) -> Definition:
    """The same integer, of which LLVM can assume nothing."""

    def emit(b: Any, row: int, value: Value) -> Value:
        same = b.asm(ir.FunctionType(I64, [I64]), "", "=r,0", [value], side_effect=False)
        llvmlite_compat.mark_as_pure(same)  # or it would keep loads from leaving the loop
        return same

    return types.int64, emit


@primitive
def on_stack(kind: Vec) -> Definition:
    """The address of stack space for a tile, aligned to a cache line. It ends with the caller."""

    def emit(b: Any, row: int, _: Value) -> Value:
        space = llvmlite_compat.stack_slot(b, kind.llvm.element, kind.lanes * kind.rows, align=64)
        return b.ptrtoint(space, I64)

    return types.int64, emit


# Arithmetic. One operand may be a scalar.


def _binary(keys: tuple[Any, ...], unsigned: str, signed: str, floating: str = "") -> None:
    def define(x: Any, y: Any) -> Definition:
        result = broadcast(x, y)
        name = floating if result.is_float else signed if result.dtype.signed else unsigned

        def emit(b: Any, row: int, *values: Value) -> Value:
            return getattr(b, name)(*(fill(b, result.llvm, value) for value in values))

        return result, emit

    for key in keys:
        register(key, define, by_row=True)


_binary((operator.add, operator.iadd), "add", "add", "fadd")
_binary((operator.sub, operator.isub), "sub", "sub", "fsub")
_binary((operator.mul, operator.imul), "mul", "mul", "fmul")
_binary((operator.truediv,), "", "", "fdiv")
_binary((operator.and_,), "and_", "and_")
_binary((operator.or_, operator.ior), "or_", "or_")
_binary((operator.xor,), "xor", "xor")
_binary((operator.lshift,), "shl", "shl")
_binary((operator.rshift,), "lshr", "ashr")


@primitive
def fma(*operands: Any) -> Definition:
    result = broadcast(*operands)

    def emit(b: Any, row: int, *values: Value) -> Value:
        vectors = (fill(b, result.llvm, value) for value in values)
        return call(b, f"llvm.fmuladd.v{result.lanes}f32", result.llvm, *vectors)

    return result, emit


def _outer_product(locate: Callable[..., Value]) -> Callable[..., Any]:
    """Each row loads its element just before using it. Loading all first would spill the sums."""

    @primitive
    def add_outer(sums: Vec, line: Vec, first: Any, second: Any) -> Definition:
        def emit(b: Any, row: int, total: Value, weights: Value, *place: Value) -> Value:
            element = b.load(locate(b, sums.llvm.element, *place, row), typ=sums.llvm.element)
            name = f"llvm.fmuladd.v{sums.lanes}f32"
            return call(b, name, sums.llvm, weights, fill(b, sums.llvm, element), total)

        return sums, emit

    return add_outer


def _listed_pointer(b: Any, pointee: Any, addresses: Value, offset: Value, row: int) -> Value:
    address = b.load(pointer_to(b, I64, addresses, I64(8), row), typ=I64)
    return pointer_to(b, pointee, address, offset, 1)


# `add_outer(sums, line, address, stride)` adds the line times one float32 to each row of the sums.
# A whole tile may stand for the line, and then each of its rows is scaled by that row's float.
# `add_outer_listed(sums, line, addresses, offset)` finds each row's float through a list.
add_outer, add_outer_listed = _outer_product(pointer_to), _outer_product(_listed_pointer)


def _larger(b: Any, x: Value, y: Value) -> Value:
    is_integer = isinstance(getattr(x.type, "element", x.type), ir.IntType)
    return b.select((b.icmp_signed if is_integer else b.fcmp_ordered)(">", x, y), x, y)


@primitive
def maximum(x: Any, y: Any) -> Definition:
    """Of signed integers, or tiles of floats. If either is NaN, it is `y`."""
    if not isinstance(x, Vec):
        return types.int64, lambda b, row, *values: _larger(b, *(b.sext(v, I64) for v in values))
    return x, lambda b, row, left, right: _larger(b, left, fill(b, x.llvm, right))


@primitive
def above(*operands: Any) -> Definition:
    """`above(a, b, c, d)` is `c if a > b else d`, of floats."""
    is_tile = any(isinstance(kind, Vec) for kind in operands)
    result = broadcast(*operands) if is_tile else types.float32

    def emit(b: Any, row: int, *values: Value) -> Value:
        left, right, yes, no = (fill(b, result.llvm, v) if is_tile else v for v in values)
        return b.select(b.fcmp_ordered(">", left, right), yes, no)

    return result, emit


@primitive
def view(x: Vec, dtype: Any) -> Definition:
    """Reinterpret the bits."""
    result = Vec(dtype, x.lanes * x.dtype.bitwidth // dtype.bitwidth, x.rows)
    return result, lambda b, row, value, _: b.bitcast(value, result.llvm)


@primitive
def convert(x: Vec, dtype: Any) -> Definition:
    """Convert each lane to a float, or from an integer to one of another width."""
    result = Vec(dtype, x.lanes, x.rows)
    if x.is_float:
        name = "fpext" if dtype.bitwidth > x.dtype.bitwidth else "fptrunc"
    elif result.is_float:
        name = "sitofp" if x.dtype.signed else "uitofp"
    elif dtype.bitwidth < x.dtype.bitwidth:
        name = "trunc"
    else:
        name = "sext" if x.dtype.signed else "zext"
    return result, lambda b, row, value, _: getattr(b, name)(value, result.llvm)


# Across lanes and rows.


def _fold(b: Any, value: Value, lanes: int, combine: Callable[..., Value]) -> Value:
    while (half := value.type.count // 2) >= lanes:
        low, high = (shuffle(b, value, value, range(at, at + half)) for at in (0, half))
        value = combine(low, high)
    return value


@primitive
def largest(x: Vec) -> Definition:
    """The maximum of each row of signed integers or floats, in every lane. NaN may be missed."""

    def emit(b: Any, row: int, value: Value) -> Value:
        single = _fold(b, value, 1, lambda low, high: _larger(b, low, high))
        return shuffle(b, single, single, [0] * x.lanes)

    return x, emit


@primitive
def fold(x: Vec, kind: Vec) -> Definition:
    """Add the upper half of the lanes to the lower until only `kind.lanes` remain."""
    add = "fadd" if x.is_float else "add"
    return kind, lambda b, row, value, _: _fold(b, value, kind.lanes, getattr(b, add))


@primitive
def lane(x: Vec, index: Any) -> Definition:
    return x.dtype, lambda b, row, value, index: b.extract_element(value, index)


@tile_primitive
def row_of(x: Vec, index: Any) -> Definition:
    """One row of a tile. It is free once `index` is a constant."""

    def emit(b: Any, tile: Value, index: Value) -> Value:
        chosen = b.extract_value(tile, 0)
        for row in range(1, x.rows):
            is_wanted = b.icmp_signed("==", index, I64(row))
            chosen = b.select(is_wanted, b.extract_value(tile, row), chosen)
        return tile_of(b, [chosen])

    return Vec(x.dtype, x.lanes), emit


@primitive
def signed_bytes(x: Vec) -> Definition:
    """Row `i` is byte `i` of each 32-bit lane, sign-extended."""
    result = Vec(types.int32, x.lanes // 4, 4)

    def emit(b: Any, row: int, value: Value) -> Value:
        words = recast(b, value, I32)
        return b.ashr(b.shl(words, words.type(24 - 8 * row)), words.type(24))

    return result, emit


@primitive
def transpose_bytes(x: Vec) -> Definition:
    """Row `i` is byte `i` of each 32-bit lane, still as bytes."""
    result = Vec(x.dtype, x.lanes // 4, 4)

    def emit(b: Any, row: int, value: Value) -> Value:
        # One shuffle within every 16 bytes serves all four rows, which then move whole words.
        words = recast(b, shuffle(b, value, value, by_column(x.lanes)), I32)
        return recast(b, shuffle(b, words, words, range(row, result.lanes, 4)), I8)

    return result, emit
