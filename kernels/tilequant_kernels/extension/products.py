"""`x @ w.T` and `row` in `@njit`: they check their arrays, and run the kernels that Python runs.

They enter Python only to have a kernel prepared, the first time that it is needed.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic, overload, register_jitable

from tilequant_kernels.cpu.gemm.params import NO_GEMM_PARAMS
from tilequant_kernels.cpu.intrinsics.njit import struct_reader
from tilequant_kernels.cpu.intrinsics.vec import load
from tilequant_kernels.cpu.runtime.atomics import (
    call_pointer,
    exchange,
    load_acquire,
    store_release,
)
from tilequant_kernels.cpu.runtime.scheduler import Context
from tilequant_kernels.cpu.runtime.thread_count import MAX_THREADS
from tilequant_kernels.cpu.storage.pack import PackParams
from tilequant_kernels.jit import numba_compat
from tilequant_kernels.jit.casts import i64
from tilequant_kernels.jit.llvmlite_compat import stack_slot
from tilequant_kernels.jit.params import Address, slots_of

from .launches import NO_LAUNCHES, NO_PRODUCT, SLOTS, Launches
from .tensor_type import TensorType, loan_in
from .traced import I64

_X, _OUT, _X_BLOCKS = (8 * slot for slot in slots_of(NO_GEMM_PARAMS, ("x", "out", "x_blocks")))
_read_launches, _ = struct_reader(NO_LAUNCHES)
_read_product, _ = struct_reader(NO_PRODUCT)
_read_context, _ = struct_reader((0,) * len(Context._fields))


class ShapeError(ValueError):
    """Compiled code gives it a template and the numbers, since formatting compiles slowly."""

    def __str__(self) -> str:
        return self.args[0].format(*self.args[1:])


_MISMATCH = (
    "matmul: shapes {} and {} do not match. Make the first's columns equal the second's rows: "
    "weights are (N, K), so write x @ w.T."
)
WRONG_OUT = "jit.row: the tensor has shape {}, so out needs {} values, but has {}."


@intrinsic
def _parts(typing_context: Any, w: Any) -> Any:
    """A tensor's `Matrix`, and the address of its loan."""
    result = types.Tuple([numba.typeof(w.example), types.int64])

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        loan = builder.ptrtoint(loan_in(context, builder, values[0]), I64)
        parts = builder.extract_value(values[0], 0), loan
        return numba_compat.make_tuple(context, builder, result, parts)

    return result(w), emit


def _loans_method(name: str) -> Any:
    """Make `call(loan, *integers)`."""

    @intrinsic
    def call(typing_context: Any, *arguments: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            loan, *numbers = (builder.extract_value(values[0], at) for at in range(len(arguments)))
            receiver = builder.inttoptr(loan, I64.as_pointer())
            return numba_compat.call_python(context, builder, receiver, name, numbers)

        return types.int64(numba_compat.star_arguments(arguments)), emit

    return call


_prepare_product, _prepare_rows, _another_context, _note_refusal = map(
    _loans_method, ("prepare_product", "prepare_rows", "another_context", "note_refusal")
)


@intrinsic
def _on_stack(typing_context: Any, item: Any) -> Any:
    """The address of a copy, which lasts until the calling function returns."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[0], space := stack_slot(builder, values[0].type))
        return builder.ptrtoint(space, I64)

    return types.int64(item), emit


@intrinsic
def _keep_alive(typing_context: Any, array: Any) -> Any:
    """Numba frees an array after its last use, and a use of its address is not one."""
    return types.int64(array), lambda context, builder, signature, values: I64(0)


@register_jitable
def _take_context(launches: Launches, loan: Address) -> Address:
    for slot in range(launches.idle_contexts, launches.idle_contexts + 8 * MAX_THREADS, 8):
        context = exchange(slot, 0) if load_acquire(slot) else 0
        if context:
            return context
    return _another_context(loan)


@register_jitable
def _return_context(launches: Launches, context: Address) -> None:
    for slot in range(launches.idle_contexts, launches.idle_contexts + 8 * MAX_THREADS, 8):
        if not load_acquire(slot):
            context = exchange(slot, context)
            if not context:  # or else another thread has just put its own there, which needs room
                return


@register_jitable
def _launch(launches: Launches, loan: Address, key: int, x: Address, out: Address) -> None:
    slot = launches.products + 8 * (key % SLOTS)
    address = load_acquire(slot)
    if not address or _read_product(address).key != key:
        address = _prepare_product(loan, key)
        store_release(slot, address)
    product = _read_product(address)
    x_blocks, params = np.empty(product.scratch_bytes, np.uint8), _on_stack(product.params)
    store_release(params + _X, x)
    store_release(params + _OUT, out)
    store_release(params + _X_BLOCKS, x_blocks.ctypes.data)
    context = _take_context(launches, loan)
    call_pointer(launches.run_phases, _on_stack((_read_context(context), product.request)), params)
    _return_context(launches, context)
    _keep_alive(x_blocks)


def _dense(x: Any) -> Any:
    """`x` in C order and float32, as the kernels read it."""


@overload(_dense, strict=False)
def _dense_for(x: Any) -> Any:
    def copied(x: Any) -> Any:
        dense = np.empty(x.shape, np.float32)
        for at, number in enumerate(x.flat):
            dense.flat[at] = number
        return dense

    return (lambda x: x) if _is_dense(x) else copied


def _is_dense(array: Any) -> bool:
    return array.dtype == types.float32 and array.layout == "C" and array.aligned


@register_jitable
def _permuted(rows: Any, table: Address) -> Any:
    """`rows.take(table, axis=-1)`."""
    taken, width = np.empty(rows.shape, np.float32), rows.shape[-1]
    for start in range(0, rows.size, max(width, 1)):
        for at in range(width):
            taken.flat[start + at] = rows.flat[start + load(np.int32, table + 4 * at)]
    return taken


def _on_the_right(kind: TensorType) -> Callable[..., Any]:
    sums_rows = not kind.is_transposed  # as `grad @ w` does
    permutes_x = kind.description.is_reordered and not sums_rows
    permutes_out = kind.description.is_reordered and sums_rows

    def product(a: Any, b: Any) -> Any:
        (matrix, loan), (k, n) = _parts(b), b.shape
        if a.shape[-1] != k:
            _note_refusal(loan)
            raise ShapeError(_MISMATCH, a.shape, b.shape)
        out = np.empty(a.shape[:-1] + (n,), np.float32)  # noqa: RUF005 (Numba has no `*`)
        if out.size:
            launches, x = _read_launches(matrix.launches), _dense(a)
            rows = _permuted(x, launches.columns) if permutes_x else x
            key = 2 * (out.size // n) + sums_rows
            _launch(launches, loan, key, rows.ctypes.data, out.ctypes.data)
            _keep_alive(rows)
        return _permuted(out, matrix.places) if permutes_out else out

    return product


def _on_the_left(x: Any) -> Callable[..., Any]:
    is_vector = x.ndim == 1

    def product(a: Any, b: Any) -> Any:
        if a.shape[1] != len(b):
            _note_refusal(_parts(a)[1])
            raise ShapeError(_MISMATCH, a.shape, b.shape)
        return b @ a.T if is_vector else (b.T @ a.T).T.copy()

    if x.ndim > 2:
        raise numba.TypingError(f"matmul: in w @ x, x needs one axis or two, but got {x}.")
    return product


@overload(operator.matmul)
@overload(np.dot)
def _matmul(a: Any, b: Any) -> Any:
    x, w = (b, a) if isinstance(a, TensorType) else (a, b)
    if not isinstance(w, TensorType):
        return None
    w.require_device(is_for_gpu=False)
    w.require_matrix("matmul")
    is_array = isinstance(x, types.Array) and x.ndim
    if not (is_array and isinstance(x.dtype, types.Float | types.Integer | types.Boolean)):
        raise numba.TypingError(f"matmul: needs an array of real numbers, but got {x}.")
    return _on_the_left(x) if isinstance(a, TensorType) else _on_the_right(w)


def define_row(row: Callable[..., Any], value: Callable[..., Any]) -> None:
    """Compile calls of `row(w, i, out)`. Where the rows' kernel cannot serve, `value` does."""

    @overload(row)
    def row_for(w: Any, i: Any, out: Any) -> Any:
        if not (isinstance(w, TensorType) and isinstance(i, types.Integer)):
            raise numba.TypingError(
                f"jit.row: needs a QuantizedTensor and an integer, but got {w} and {i}."
            )
        w.require_device(is_for_gpu=False)
        w.require_matrix("jit.row")
        is_vector = isinstance(out, types.Array) and out.ndim == 1
        if not (is_vector and out.mutable and isinstance(out.dtype, types.Float)):
            raise numba.TypingError(f"jit.row: out must be a writable float vector, but is {out}.")
        has_kernel = _is_dense(out) and not (w.is_transposed or w.description.is_reordered)

        def decode_row(w: Any, i: Any, out: Any) -> Any:
            (matrix, loan), (rows, columns), index = _parts(w), w.shape, i64(i)
            if len(out) != columns:
                _note_refusal(loan)
                raise ShapeError(WRONG_OUT, w.shape, columns, len(out))
            if not -rows <= index < rows:
                _note_refusal(loan)
                raise IndexError("jit.row: the index is out of bounds for the tensor's shape.")
            if has_kernel:
                slot = _read_launches(matrix.launches).read_values
                if not load_acquire(slot):
                    store_release(slot, _prepare_rows(loan))
                wanted, target = _on_stack(index + rows * (index < 0)), i64(out.ctypes.data)
                params = PackParams(matrix.weights, 1, wanted, target)
                call_pointer(load_acquire(slot), _on_stack(params), 0)
            else:
                for column in range(columns):
                    out[column] = value(w, index, column)
            return out

        return decode_row
