"""`@njit` for kernel code, and the step from there to an object file.

Numba would optimise and assemble every small function, then again inside each of its callers.
These decorators stop at LLVM IR, so a kernel is optimised once, as a whole, in a third of the
time. The functions that they make can be called only from other kernel code.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import llvmlite.binding as llvm
import numba
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.extending import intrinsic

from tilequant_kernels.jit.params import Address, flatten

Task = Callable[[Any, int], None]


class _IrLibrary(JITCodeLibrary):
    codegen = SimpleNamespace(set_env=lambda name, environment: None)

    def _optimize_functions(self, module: Any) -> None:
        pass

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _IrCompiler(Compiler):
    def __init__(self, typing: Any, target: Any, library: Any, *rest: Any) -> None:
        super().__init__(typing, target, _IrLibrary(target.codegen(), "tilequant"), *rest)

    def define_pipelines(self) -> list[Any]:
        """Without the passes for arrays and inner functions, which kernels do not have."""
        (pipeline,) = super().define_pipelines()
        needless = "inline_closure_likes", "nopython_rewrites"
        pipeline.passes = [step for step in pipeline.passes if step[0].name() not in needless]
        return [pipeline]


# No fast-math: results must keep NaN, and must not depend on how loops were vectorised.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "pipeline_class": _IrCompiler}
_INNER: dict[str, Any] = {**_OPTIONS, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
inline = numba.njit(forceinline=True, **_INNER)
routine = numba.njit(**_INNER)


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


def optimized(task: Task, example: tuple, name: str, machine: Any) -> Any:
    """An LLVM module that exports only `void name(params *, int64 index)`."""
    read_params, _ = struct_reader(example)

    @numba.cfunc("void(int64, int64)", **_OPTIONS)
    def entry(params: Address, index: int) -> None:
        task(read_params(params), index)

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
