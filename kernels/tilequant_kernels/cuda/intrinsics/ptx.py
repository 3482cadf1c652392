"""Inline PTX and register arrays, for `@cuda.jit`.

Global addresses are int64, shared ones are 32-bit offsets, and a pair of halves is one uint32.
"""

from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import cuda
from numba.cuda import types
from numba.cuda.extending import intrinsic

from tilequant_kernels.jit import llvmlite_compat, numba_compat

device = cuda.jit(device=True, forceinline=True)

_KINDS = {
    "h": types.uint16,
    "r": types.uint32,
    "l": types.int64,
    "f": types.float32,
    "d": types.float64,
}


def _leaves(builder: Any, kind: Any, value: Any) -> Iterator[tuple[Any, Any]]:
    if not isinstance(kind, types.BaseTuple):
        yield kind, value
        return
    for index, member in enumerate(kind):
        yield from _leaves(builder, member, builder.extract_value(value, index))


def ptx(
    text: str,
    outputs: str = "",
    inputs: str = "",
    *,
    pure: bool = False,
    tied: bool = False,
    as_tuple: bool = False,
) -> Callable[..., Any]:
    """Make PTX callable from a kernel. Its operands are $0, $1 and so on, outputs first.

    outputs, inputs  a constraint letter for each operand. Tuple arguments are flattened.
    pure             lets the compiler move, merge or drop the statement
    tied             makes the outputs read as well as written: pass their old values first
    as_tuple         returns even a single output in a tuple
    """
    returned, taken = [_KINDS[letter] for letter in outputs], outputs * tied + inputs
    rules = [*(f"={letter}" for letter in outputs), *map(str, range(len(outputs) * tied)), *inputs]
    constraints = ",".join(rules if pure else [*rules, "~{memory}"])
    is_tuple = as_tuple or len(returned) > 1
    result = types.BaseTuple.from_types(returned) if is_tuple else (*returned, types.void)[0]

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        leaves = zip(_leaves(builder, signature.args[0], values[0]), taken, strict=True)
        operands = [
            numba_compat.cast(context, builder, value, kind, _KINDS[to])
            for (kind, value), to in leaves
        ]
        members = [context.get_value_type(kind) for kind in returned]
        answer = ir.LiteralStructType(members) if members[1:] else (*members, ir.VoidType())[0]
        function = ir.FunctionType(answer, [operand.type for operand in operands])
        call = builder.asm(function, text, constraints, operands, side_effect=not pure)
        if not is_tuple:
            return call if members else None
        items = [builder.extract_value(call, at) for at in range(len(members)) if members[1:]]
        return numba_compat.make_tuple(context, builder, result, items or [call])

    @intrinsic
    def statement(typing_context: Any, *arguments: Any) -> Any:
        return result(numba_compat.star_arguments(arguments)), emit

    return statement


def on_each_half(instruction: str, outputs: str) -> Callable[..., Any]:
    """Apply an instruction to the low and the high 16 bits of a word."""
    text = f".reg .b16 a, b; mov.b32 {{a, b}}, $2; {instruction} $0, a; {instruction} $1, b;"
    return ptx("{" + text + "}", outputs, "r", pure=True)


def vector(first: int, count: int) -> str:
    """`count` operands in braces, as PTX spells a vector."""
    return "{" + ", ".join(f"${first + index}" for index in range(count)) + "}"


@intrinsic
def registers(typing_context: Any, items: Any) -> Any:
    """A mutable array holding a tuple's items. Indexed in unrolled loops, it costs nothing."""
    kind = types.CPointer(items.dtype)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        space = llvmlite_compat.stack_slot(builder, values[0].type)
        builder.store(values[0], space)
        return builder.bitcast(space, context.get_value_type(kind))

    return kind(items), emit


@intrinsic
def contents(typing_context: Any, array: Any, like: Any) -> Any:
    """The tuple that `registers(like)` now holds."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(builder.bitcast(values[0], values[1].type.as_pointer()))

    return like(array, like), emit
