"""Every use of Numba's private or undocumented names, with a public path where there is one."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba import types
from numba.extending import NativeValue, lower_builtin, models, register_model

from . import compiler_thread, native_threads
from .llvmlite_compat import stack_slot
from .lock_free import cached_property
from .private_names import MovedNameError, attribute, find

_LIBRARY = "numba"
_I64 = ir.IntType(64)


def _find(name: str) -> Any:
    return find(_LIBRARY, name)


# Compiling.


def ir_only_options() -> tuple[dict[str, Any], dict[str, Any]]:
    """Options for an entry point, and for the functions it calls, that stop Numba at LLVM IR.

    Numba would optimise and assemble every small function, then again inside each of its callers.
    With these a kernel is optimised once, as a whole, in a third of the time.
    """
    library = "numba.core.codegen.JITCodeLibrary"
    for method in "_optimize_functions", "_optimize_final_module", "_finalize_final_module":
        _find(f"{library}.{method}")
    for option in "_nrt", "no_cpython_wrapper", "no_cfunc_wrapper":
        _find(f"numba.core.cpu.CPUTargetOptions.{option}")
    _find("numba.core.compiler.Compiler.define_pipelines")
    Library, Compiler = _find(library), _find("numba.core.compiler.Compiler")
    # These passes serve arrays and inner functions, which kernels do not have.
    needless = (
        _find("numba.core.untyped_passes.InlineClosureLikes"),
        _find("numba.core.typed_passes.NopythonRewrites"),
    )

    class IrLibrary(Library):  # type: ignore[misc, valid-type]
        codegen = SimpleNamespace(set_env=lambda name, environment: None)

        def _optimize_functions(self, module: Any) -> None:
            pass

        def _optimize_final_module(self) -> None:
            pass

        def _finalize_final_module(self) -> None:
            self._finalized = True

    class IrCompiler(Compiler):  # type: ignore[misc, valid-type]
        def __init__(self, typing: Any, target: Any, library: Any, *rest: Any) -> None:
            codegen = attribute(_LIBRARY, target, "codegen")()
            super().__init__(typing, target, IrLibrary(codegen, "tilequant"), *rest)

        def define_pipelines(self) -> list[Any]:
            (pipeline,) = super().define_pipelines()
            steps = attribute(_LIBRARY, pipeline, "passes")
            pipeline.passes = [step for step in steps if step[0] not in needless]
            return [pipeline]

    entry = {"_nrt": False, "pipeline_class": IrCompiler}
    return entry, {**entry, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def kernel_options() -> tuple[dict[str, Any], dict[str, Any]]:
    """`ir_only_options`, or else Numba's defaults, which compile more slowly."""
    try:
        return ir_only_options()
    except MovedNameError:
        return {}, {}


def numbas_target() -> tuple[str, str, str]:
    codegen = _find("numba.core.registry.cpu_target.target_context.codegen")()
    return attribute(_LIBRARY, codegen, "magic_tuple")()


def host_target() -> tuple[str, str, str]:
    """The triple, processor and features, which NUMBA_CPU_NAME and NUMBA_CPU_FEATURES can set."""
    try:
        return numbas_target()
    except MovedNameError:
        processor, features = numba.config.CPU_NAME, numba.config.CPU_FEATURES
        if features is None:
            present = llvm.get_host_cpu_features()
            if not numba.config.ENABLE_AVX:
                present.update({name: False for name in present if name.startswith("avx")})
            features = present.flatten()
        return llvm.get_process_triple(), processor or llvm.get_host_cpu_name(), features


compiler_lock = _find("numba.core.compiler_lock.global_compiler_lock")
_holds_compiler_lock = attribute(_LIBRARY, compiler_lock, "is_locked")
attribute(_LIBRARY, compiler_lock, "_lock")


def _free_compiler_lock() -> None:
    """Another thread may have been compiling the program's own functions at the fork."""
    if not _holds_compiler_lock():
        compiler_lock._lock = native_threads.RLock()


native_threads.in_forked_children(_free_compiler_lock)
compiler_thread.lock_checks.append(_holds_compiler_lock)  # as when an `@overload` calls us


# Typing. The public `@overload` compiles a function for each signature, which these do not.

PrimitiveModel = _find("numba.extending.models.PrimitiveModel")
ANY_ARGUMENTS = _find("numba.types.VarArg")(_find("numba.types.Any"))  # for `lower_builtin`

_AbstractTemplate = _find("numba.core.typing.templates.AbstractTemplate")
_infer_global = _find("numba.core.typing.templates.infer_global")
_Function, _StarArgTuple = _find("numba.types.Function"), _find("numba.types.StarArgTuple")
_IteratorType = _find("numba.types.SimpleIteratorType")
_StackPointer = _find("numba.types.EphemeralPointer")


def type_calls(function: Any, result_of: Callable[[Sequence[Any]], Any]) -> None:
    """Type calls of `function` by `result_of(argument types)`, which gives None to decline."""

    class Template(_AbstractTemplate):  # type: ignore[misc, valid-type]
        key = function

        def generic(self, arguments: Any, keywords: Any) -> Any:
            result = result_of(arguments)
            return None if result is None else result(*arguments)

    _infer_global(function, _Function(Template))


def star_arguments(arguments: Sequence[Any]) -> Any:
    """The type that stands for `*arguments` in the signature of an `@intrinsic`."""
    return _StarArgTuple.from_types(arguments)


# Lowering. numba-cuda's contexts have the same methods as Numba's.


def cast(context: Any, builder: Any, value: Any, source: Any, target: Any) -> Any:
    return attribute(_LIBRARY, context, "cast")(builder, value, source, target)


def make_tuple(context: Any, builder: Any, kind: Any, items: Sequence[Any]) -> Any:
    return attribute(_LIBRARY, context, "make_tuple")(builder, kind, items)


def _struct(context: Any, builder: Any, kind: Any, **fields: Any) -> Any:
    struct = attribute(_LIBRARY, context, "make_helper")(builder, kind)
    for name, value in fields.items():
        setattr(struct, name, value)
    return attribute(_LIBRARY, struct, "_getvalue")()


def counting_iterator(
    name: str, advance: Callable[[Any, Any, Any], tuple[Any, Any]]
) -> tuple[Any, Callable[[Any, Any, Any, Any], Any]]:
    """Define an iterator of int64. Give its type, and `make(context, builder, counter, stop)`.

    `counter` points to the next index. `advance(builder, counter, stop)` emits one step of a
    `for` loop, and gives the index and whether it is valid.
    """

    class Iterator(_IteratorType):  # type: ignore[misc, valid-type]
        pass

    @register_model(Iterator)
    class Model(models.StructModel):
        def __init__(self, manager: Any, kind: Any) -> None:
            members = [("counter", _StackPointer(types.int64)), ("stop", types.int64)]
            super().__init__(manager, kind, members)

    @lower_builtin("iternext", Iterator)
    def step(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        state = attribute(_LIBRARY, context, "make_helper")(builder, kind, values[0])
        index, is_valid = advance(builder, state.counter, state.stop)
        return _struct(context, builder, signature.return_type, first=index, second=is_valid)

    def make(context: Any, builder: Any, counter: Any, stop: Any) -> Any:
        return _struct(context, builder, kind, counter=counter, stop=stop)

    kind = Iterator(name, types.int64)
    return kind, make


# Types that users' own functions take. These names are looked up only by `tilequant.jit`.


def define_attribute(owner: type, name: str, result_of: Callable, emit: Callable) -> None:
    """For every target, unlike `overload_attribute`. `emit(context, builder, type, value)`."""
    templates = "numba.core.typing.templates"
    members = {"key": owner, f"resolve_{name}": lambda self, kind: result_of(kind)}
    template = type(f"{name}_attribute", (_find(f"{templates}.AttributeTemplate"),), members)
    _find(f"{templates}.infer_getattr")(template)
    _find("numba.core.imputils.lower_getattr")(owner, name)(emit)


def define_constant(owner: type, emit: Callable) -> None:
    """`emit(context, builder, type, value)` gives a global, or a variable of a closure."""
    _find("numba.core.imputils.lower_constant")(owner)(emit)


def callable_type() -> type:
    """A base for types whose `call_result(arguments)` gives the type of a call, or None.

    `lower_builtin(the subclass, the subclass, *arguments)` then defines that call.
    """
    signature = _find("numba.core.typing.templates.signature")

    class Called(_find("numba.types.Callable")):  # type: ignore[misc]
        def get_call_type(self, context: Any, arguments: Any, keywords: Any) -> Any:
            result = None if keywords else self.call_result(arguments)
            return result and signature(result, *arguments, recvr=self)

        def get_call_signatures(self) -> tuple[tuple, bool]:
            return (), True

        def get_impl_key(self, signature: Any) -> type:
            return type(self)

    return Called


def give_numba_type(owner: type, type_of: Callable[[Any], Any], is_kept: bool) -> None:
    """Both dispatchers read this attribute in C, which is many times faster than `typeof_impl`."""

    def _numba_type_(instance: Any) -> Any:
        return type_of(instance)

    setattr(owner, _numba_type_.__name__, (cached_property if is_kept else property)(_numba_type_))


def forbid_caching(builder: Any) -> None:
    """Numba warns, and caches no function whose module has a global with such a name."""
    name = "numba.dynamic.globals.tilequant"
    if name not in builder.module.globals:
        marker = ir.GlobalVariable(builder.module, _I64, name)
        marker.linkage, marker.initializer = "weak", _I64(0)


def new_reference(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    return _find("numba.core.imputils.impl_ret_borrowed")(context, builder, kind, value)


def emit_raise(context: Any, builder: Any, error: Exception) -> None:
    conventions = attribute(_LIBRARY, context, "call_conv")
    conventions.return_user_exc(builder, type(error), error.args)


def owner_type() -> Any:
    """The type of a counted reference to a Python object, which needs no interpreter lock."""
    return _find("numba.types.MemInfoPointer")(types.voidptr)


def owned_object(context: Any, builder: Any, owner: Any) -> Any:
    return attribute(_LIBRARY, context, "nrt.meminfo_data")(builder, owner)


def call_python(
    context: Any, builder: Any, receiver: Any, method: str, numbers: Sequence[Any] = ()
) -> Any:
    """Emit `receiver.method(*numbers)`, which gives an int64, under the interpreter's lock."""
    python = attribute(_LIBRARY, context, "get_python_api")(builder)
    state, result = python.gil_ensure(), stack_slot(builder, _I64)
    arguments = [python.long_from_longlong(number) for number in numbers]
    answer = python.call_method(builder.bitcast(receiver, python.pyobj), method, arguments)
    has_failed = _is_null(builder, answer)
    with builder.if_then(builder.not_(has_failed)):
        builder.store(python.long_as_longlong(answer), result)
    for one in (answer, *arguments):
        python.decref(one)
    python.gil_release(state)
    with builder.if_then(has_failed, likely=False):
        attribute(_LIBRARY, context, "call_conv").return_exc(builder)
    return builder.load(result)


def _is_null(builder: Any, pointer: Any) -> Any:
    return builder.icmp_unsigned("==", pointer, pointer.type(None))


def unbox_loan(c: Any, kind: Any, given: Any, lend: str) -> Any:
    """Unbox to a pair: the struct at `loan.address`, and a reference to `loan = given.lend()`.

    After the call, `loan.end()` may raise an exception.
    """
    builder, python, pair = c.builder, c.pyapi, c.context.get_value_type(kind)
    loan, result = python.call_method(given, lend), stack_slot(builder, pair)
    has_failed = _is_null(builder, loan)
    with builder.if_then(builder.not_(has_failed)):
        address = python.object_getattr_string(loan, "address")
        struct = builder.inttoptr(python.long_as_longlong(address), pair.elements[0].as_pointer())
        owner = python.nrt_meminfo_new_from_pyobject(loan, loan)
        filled = builder.insert_value(pair(None), builder.load(struct), 0)
        builder.store(builder.insert_value(filled, owner, 1), result)
        python.decref(address)
        python.decref(loan)

    def end() -> None:
        with builder.if_then(_is_null(builder, python.err_occurred())):
            python.decref(python.call_method(loan, "end"))
        # Numba would go on to box the result, which can clear the exception. This is not the
        # function that Python called if the tensor came out of an `objmode` block.
        if builder.function.ftype.return_type == python.pyobj:
            with builder.if_then(builder.not_(_is_null(builder, python.err_occurred()))):
                builder.ret(python.pyobj(None))

    return NativeValue(builder.load(result), is_error=has_failed, cleanup=end)


def box_loan(c: Any, kind: Any, value: Any, method: str, numbers: Sequence[int]) -> Any:
    """Box such a pair as `loan.method(*numbers)`."""
    loan = owned_object(c.context, c.builder, c.builder.extract_value(value, 1))
    arguments = [c.pyapi.long_from_longlong(_I64(number)) for number in numbers]
    boxed = c.pyapi.call_method(loan, method, arguments)
    for one in arguments:
        c.pyapi.decref(one)
    c.context.nrt.decref(c.builder, kind, value)
    return boxed
