"""`for i in unroll(n)`: what `#pragma unroll` is to C, for `@njit` and `@cuda.jit`.

Once a loop is unrolled its index is a constant, so shifts fold and arrays become registers.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, type_callable

from . import llvmlite_compat, numba_compat

_I64 = ir.IntType(64)


def unroll(stop: int) -> range:
    """`range(stop)`, for a `stop` that is constant once functions are inlined."""
    return range(stop)


def _advance(builder: Any, counter: Any, stop: Any) -> tuple[Any, Any]:
    llvmlite_compat.unroll_loop(builder, header=builder.block)
    index = builder.load(counter)
    builder.store(builder.add(index, _I64(1)), counter)
    return index, builder.icmp_signed("<", index, stop)


_UNROLLED, _make_iterator = numba_compat.counting_iterator("unrolled", _advance)


@type_callable(unroll)
def _type_unroll(context: Any) -> Any:
    return lambda stop: _UNROLLED(types.int64)


@lower_builtin(unroll, types.Integer)
def _start(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    counter = llvmlite_compat.stack_slot(builder, _I64)
    builder.store(_I64(0), counter)
    return _make_iterator(context, builder, counter, values[0])
