"""Runs portable decoders on numbers that emit LLVM, which `@njit` and `@cuda.jit` both compile.

The result lies inside the user's function. It calls nothing and holds no address, so Numba can
cache it.
"""

import hashlib
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from llvmlite import ir

from tilequant_kernels.codec.decoders.ops import Decoder, Ops
from tilequant_kernels.layout.numbers import F16, F32

I32, I64, FLOAT = ir.IntType(32), ir.IntType(64), ir.FloatType()
_GPU_GLOBAL = 1  # NVVM's address space


def is_for_gpu(builder: Any) -> bool:
    return builder.module.triple.startswith("nvptx")


def _operator(on_integers: str, on_floats: str = "") -> tuple[Callable, Callable]:
    """A method that emits one of these instructions, and its reflection."""

    def apply(left: "Traced", right: Any) -> "Traced":
        emit = getattr(left.builder, on_floats if left.is_float else on_integers)
        return Traced(left.builder, emit(left.value, left.like(right).value))

    return apply, lambda right, left: apply(right.like(left), right)


def _comparison(relation: str) -> Callable:
    def compare(left: "Traced", right: Any) -> "Traced":
        builder = left.builder
        emit = builder.fcmp_ordered if left.is_float else builder.icmp_signed
        return Traced(
            builder, builder.zext(emit(relation, left.value, left.like(right).value), I64)
        )

    return compare


class Traced:
    """An int64 or a float32. A comparison gives 0 or 1, and `//` and `%` take no negatives."""

    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to this

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value, self.is_float = builder, value, value.type == FLOAT

    def like(self, number: Any) -> "Traced":
        if isinstance(number, Traced):
            return number
        return Traced(self.builder, FLOAT(float(number)) if self.is_float else I64(int(number)))

    __add__, __radd__ = _operator("add", "fadd")
    __sub__, __rsub__ = _operator("sub", "fsub")
    __and__, __rand__ = _operator("and_")
    __or__, __ror__ = _operator("or_")
    __xor__, __rxor__ = _operator("xor")
    __lshift__, __rlshift__ = _operator("shl")
    __rshift__, __rrshift__ = _operator("ashr")
    __floordiv__, __rfloordiv__ = _operator("udiv")
    __mod__, __rmod__ = _operator("urem")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    _times, _ = _operator("mul", "fmul")

    def __mul__(self, other: Any) -> "Traced":
        if not isinstance(other, Traced) and other == 1:
            return self
        if not (self.is_float and is_for_gpu(self.builder)):
            return self._times(other)
        # NVVM would fuse a plain product with the next sum, and round unlike `dequantize`.
        kind, operands = ir.FunctionType(FLOAT, [FLOAT] * 2), [self.value, self.like(other).value]
        product = self.builder.asm(kind, "mul.rn.f32 $0, $1, $2;", "=f,f,f", operands, False)
        return Traced(self.builder, product)

    __rmul__ = __mul__

    def __bool__(self) -> NoReturn:
        raise TypeError("Portable code cannot branch on a number.")

    @property
    def is_set(self) -> Any:
        """As an LLVM condition."""
        return self.builder.icmp_signed("!=", self.value, I64(0))


def where(condition: Traced, chosen: Any, other: Any) -> Traced:
    def value_of(number: Any) -> Any:
        if isinstance(number, Traced):
            return number.value
        return FLOAT(float(number)) if isinstance(number, float | np.floating) else I64(int(number))

    builder = condition.builder
    return Traced(builder, builder.select(condition.is_set, value_of(chosen), value_of(other)))


def load(dtype: np.dtype, address: Traced) -> Traced:
    """A float32, or an unsigned integer."""
    builder = address.builder
    element = FLOAT if dtype == np.float32 else ir.IntType(8 * dtype.itemsize)
    pointer = builder.inttoptr(address.value, element.as_pointer(_space_of(builder)))
    value = builder.load(pointer, typ=element)
    return Traced(builder, value if element is FLOAT else builder.zext(value, I64))


def _space_of(builder: Any) -> int:
    return _GPU_GLOBAL if is_for_gpu(builder) else 0


def _table(values: np.ndarray) -> Decoder:
    entries = np.asarray(values, np.float32)
    name = f"tilequant_table_{hashlib.sha256(entries.tobytes()).hexdigest()[:32]}"

    def look_up(index: Traced) -> Traced:
        builder, kind = index.builder, ir.ArrayType(FLOAT, len(entries))
        if (array := builder.module.globals.get(name)) is None:
            array = ir.GlobalVariable(builder.module, kind, name, _space_of(builder))
            array.linkage, array.global_constant = "internal", True
            array.initializer = kind(entries.tolist())
        return Traced(builder, builder.load(builder.gep(array, [I64(0), index.value])))

    return look_up


def _to_float(integer: Traced) -> Traced:
    builder = integer.builder
    return Traced(builder, builder.sitofp(builder.trunc(integer.value, I32), FLOAT))


def _from_bits(bits: Traced) -> Traced:
    return Traced(bits.builder, bits.builder.bitcast(bits.builder.trunc(bits.value, I32), FLOAT))


def _to_bits(number: Traced) -> Traced:
    builder = number.builder
    return Traced(builder, builder.sext(builder.bitcast(number.value, I32), I64))


def _from_half(bits: Traced) -> Traced:
    """By integer steps, since not every processor has an instruction for it."""
    magnitude, rebias = bits & 0x7FFF, F32.bias - F16.bias << F32.mantissa_bits
    is_subnormal, is_special = magnitude < 0x400, magnitude >= 0x7C00
    normal = (magnitude << F32.mantissa_bits - F16.mantissa_bits) + (is_special + 1) * rebias
    subnormal = _to_bits(_to_float(magnitude) * 2.0**-24)
    return _from_bits(where(is_subnormal, subnormal, normal) | (bits & 0x8000) << 16)


TRACED = Ops(
    jit=lambda function: function,
    to_float=_to_float,
    from_bits=_from_bits,
    from_half=_from_half,
    maximum=lambda a, b: where(a > b, a, b),
    table=_table,
    linked=_table,
    to_bits=_to_bits,
    truncate=lambda number: Traced(number.builder, number.builder.fptosi(number.value, I64)),
    above=lambda a, b, c, d: where(a > b, c, d),
)
