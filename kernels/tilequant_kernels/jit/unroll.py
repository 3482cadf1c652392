"""`for i in unroll(n)`: what `#pragma unroll` is to C, for `@njit` and `@cuda.jit`.

Once a loop is unrolled its index is a constant, so shifts fold and arrays become registers.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

_I64 = ir.IntType(64)


def unroll(stop: int) -> range:
    """`range(stop)`, for a `stop` that is constant once functions are inlined."""
    return range(stop)


class _Unrolled(types.SimpleIteratorType):
    def __init__(self) -> None:
        super().__init__("unrolled", types.int64)


@register_model(_Unrolled)
class _UnrolledModel(models.StructModel):
    def __init__(self, manager: Any, kind: _Unrolled) -> None:
        members = [("index", types.EphemeralPointer(types.int64)), ("stop", types.int64)]
        super().__init__(manager, kind, members)


@type_callable(unroll)
def _type_unroll(context: Any) -> Any:
    return lambda stop: _Unrolled()(types.int64)


@lower_builtin(unroll, types.Integer)
def _start(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    state = context.make_helper(builder, signature.return_type)
    state.index = cgutils.alloca_once_value(builder, _I64(0))
    state.stop = values[0]
    return state._getvalue()


@lower_builtin("iternext", _Unrolled)
def _next_index(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    _mark_jumps_back(builder, header=builder.block)
    state = context.make_helper(builder, signature.args[0], values[0])
    index = builder.load(state.index)
    builder.store(builder.add(index, _I64(1)), state.index)
    result = context.make_helper(builder, signature.return_type)
    result.first, result.second = index, builder.icmp_signed("<", index, state.stop)
    return result._getvalue()


def _mark_jumps_back(builder: Any, header: Any) -> None:
    """LLVM reads the hint from the loop's back edges, which Numba has yet to emit.

    NVVM needs it on the header's test too, which it rotates into the back edge.
    """
    module, branch, cbranch = builder.module, builder.branch, builder.cbranch
    hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.full")])
    loop = ir.MDValue(module, [hint], name=str(len(module.metadata)))
    loop.operands = (loop, hint)  # a loop's identity refers to itself

    def marked_branch(target: Any) -> Any:
        jump = branch(target)
        if target is header:
            jump.set_metadata("llvm.loop", loop)
        return jump

    def marked_test(*arguments: Any) -> Any:
        jump = cbranch(*arguments)
        if jump.parent is header and module.triple.startswith("nvptx"):
            jump.set_metadata("llvm.loop", loop)
        return jump

    builder.branch, builder.cbranch = marked_branch, marked_test
