"""`@njit` for kernel code, and the step from there to an object file.

The functions that these decorators make can be called only from other kernel code.
"""

import inspect
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
import numba
from numba.extending import intrinsic

from tilequant_kernels.jit import numba_compat
from tilequant_kernels.jit.params import Address, flatten
from tilequant_kernels.jit.sharing import sharing

Task = Callable[..., None]  # `task(params, index)` or `task(params, index, scratch)`

_ENTRY_OPTIONS, _INNER_OPTIONS = numba_compat.kernel_options()
# No fast-math: results must keep NaN, and must not depend on how loops were vectorised.
inline = sharing(numba.njit(forceinline=True, error_model="numpy", **_INNER_OPTIONS))
routine = sharing(numba.njit(error_model="numpy", **_INNER_OPTIONS))


def struct_reader(example: tuple) -> tuple[Any, int]:
    """Make `read(address)` for tuples of int64 shaped like `example`, and give their size."""
    kind = numba.typeof(example)

    @intrinsic
    def read_struct(typing_context: Any, address: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            layout = context.get_value_type(kind)
            return builder.load(builder.inttoptr(values[0], layout.as_pointer()), typ=layout)

        return kind(numba.int64), lower

    return read_struct, 8 * len(flatten(example))


def _entry_point(task: Task, example: tuple) -> Any:
    read_params, _ = struct_reader(example)

    def plain(params: Address, index: int) -> None:
        task(read_params(params), index)

    def with_scratch(params: Address, index: int, scratch: Address) -> None:
        task(read_params(params), index, scratch)

    count = len(inspect.signature(task).parameters)
    compile_entry = numba.cfunc(
        numba.void(*[numba.int64] * count), error_model="numpy", **_ENTRY_OPTIONS
    )
    return compile_entry(with_scratch if count == 3 else plain)


def optimized(task: Task, example: tuple, name: str, machine: Any) -> Any:
    """An LLVM module that exports only `void name(params *, int64 index[, void *scratch])`."""
    entry = _entry_point(task, example)
    module = llvm.parse_assembly(entry.inspect_llvm())
    for symbol in (*module.functions, *module.global_variables):
        if symbol.name == entry.native_name:
            symbol.name = name
        elif not symbol.is_declaration:
            symbol.linkage = "internal"  # Numba's names repeat from one process to the next
    tuning = llvm.create_pipeline_tuning_options(speed_level=3)
    tuning.loop_vectorization, tuning.slp_vectorization = True, False
    builder = llvm.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(module, builder)
    return module
