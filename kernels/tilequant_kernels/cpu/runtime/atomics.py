"""What the pool's machine code needs: atomic words, calls through pointers, and the float mode."""

from typing import Any

from llvmlite import ir
from numba import types

from tilequant_kernels.cpu.intrinsics.primitives import I32, I64, Definition, Value, call, primitive
from tilequant_kernels.jit import llvmlite_compat

_MXCSR_DEFAULT, _MXCSR_FLAGS = 0x1F80, 0x3F  # all exceptions masked; the sticky exception flags


def _word(b: Any, address: Value) -> Value:
    return b.inttoptr(address, I64.as_pointer())


def _is_x86(b: Any) -> bool:
    return b.module.triple.startswith("x86")


def _is_arm(b: Any) -> bool:
    return b.module.triple.startswith(("aarch64", "arm64"))


def _read_modify_write(operation: str) -> Any:
    @primitive
    def update(address: Any, operand: Any) -> Definition:
        return types.int64, lambda b, row, at, value: b.atomic_rmw(
            operation, _word(b, at), value, "seq_cst"
        )

    return update


fetch_add, exchange = _read_modify_write("add"), _read_modify_write("xchg")


@primitive
def load_acquire(address: Any) -> Definition:
    return types.int64, lambda b, row, at: b.load_atomic(_word(b, at), "acquire", 8, typ=I64)


@primitive
def store_release(address: Any, number: Any) -> Definition:
    def emit(b: Any, row: int, at: Value, value: Value) -> Value:
        b.store_atomic(value, _word(b, at), "release", 8)
        return value

    return types.int64, emit


@primitive
def call_pointer(function: Any, *arguments: Any) -> Definition:
    """Call a C function of integers. The result means something only if it returns an int."""

    def emit(b: Any, row: int, address: Value, *values: Value) -> Value:
        kind = ir.FunctionType(I32, [I64] * len(values))
        return b.sext(b.call(b.inttoptr(address, kind.as_pointer()), values), I64)

    return types.int64, emit


@primitive
def spin_hint() -> Definition:
    """Tell the core that this is a spin loop."""

    def emit(b: Any, row: int) -> Value:
        if _is_x86(b):
            call(b, "llvm.x86.sse2.pause", ir.VoidType())
        elif _is_arm(b):
            call(b, "llvm.aarch64.isb", ir.VoidType(), I32(15))
        return I64(0)

    return types.int64, emit


@primitive
def float_mode() -> Definition:
    """How this thread's rounding and flushing differ from IEEE 754's defaults: 0 if they do not."""

    def emit(b: Any, row: int) -> Value:
        if _is_x86(b):
            mxcsr = llvmlite_compat.stack_slot(b, I32)
            call(b, "llvm.x86.sse.stmxcsr", ir.VoidType(), mxcsr)
            controls = b.and_(b.load(mxcsr), I32(~_MXCSR_FLAGS))
            return b.zext(b.xor(controls, I32(_MXCSR_DEFAULT)), I64)
        return call(b, "llvm.aarch64.get.fpcr", I64) if _is_arm(b) else I64(0)

    return types.int64, emit


@primitive
def set_float_mode(mode: Any) -> Definition:
    """Give this thread a mode that `float_mode` gave, or 0 for the defaults."""

    def emit(b: Any, row: int, value: Value) -> Value:
        if _is_x86(b):
            mxcsr = llvmlite_compat.stack_slot(b, I32)
            b.store(b.xor(b.trunc(value, I32), I32(_MXCSR_DEFAULT)), mxcsr)
            call(b, "llvm.x86.sse.ldmxcsr", ir.VoidType(), mxcsr)
        elif _is_arm(b):
            call(b, "llvm.aarch64.set.fpcr", ir.VoidType(), value)
        return value

    return types.int64, emit
