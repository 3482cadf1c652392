"""How a tensor enters a compiled function: its Numba type, and the loan of its packed memory."""

import functools
import logging
import sys
from collections.abc import Callable
from typing import Any

from tilequant import __version__
from tilequant.core import hardware
from tilequant.ops import call, dispatch, shapes
from tilequant.tensor import QuantizedTensor
from tilequant_kernels.cpu.runtime import pool, thread_count
from tilequant_kernels.cpu.runtime.loader import address_of, host_isa, pack_params
from tilequant_kernels.cuda.intrinsics.isa import SIMULATED
from tilequant_kernels.extension import launches
from tilequant_kernels.extension.decoder_type import DecoderType, FieldDecoder, decoder_type
from tilequant_kernels.extension.tensor_type import (
    LEND,
    Description,
    Matrix,
    TensorType,
    tensor_type,
)
from tilequant_kernels.jit import numba_compat
from tilequant_kernels.jit.compiler_thread import imported
from tilequant_kernels.jit.native_threads import get_ident
from tilequant_kernels.jit.params import Address, flatten

_KEPT_PRODUCTS = 256  # past this many counts of rows, the next call starts afresh
_MAY_BE_LOST = (
    "%s For a tensor in a typed container or a jitclass, Numba may raise nothing, and the results "
    "are then wrong. To get an exception, pass it as an argument, or in a tuple."
)


class _Binding:
    """What every loan of one storage shares. It is kept there, so it must not refer back to it."""

    def __init__(self, w: QuantizedTensor, storage: Any) -> None:
        order: Any = w._handle.order
        self._order = order  # whose tables compiled code reads
        if storage.device == "cpu":
            self.kernels = launches.HostKernels(order)
            self.products = self.kernels.products
            places = address_of(order.places) if order else 0
            self.matrix = Matrix(storage.packed, w.fact.shape, places, self.kernels.address)
        else:
            self.products = {}
            self.matrix = Matrix(storage.packed, w.fact.shape, order.places_at if order else 0)
        self._memory = launches.in_memory(pack_params(self.matrix))
        self.address = address_of(self._memory)


def _remembering_errors(method: Callable[..., Address]) -> Callable[..., Address]:
    @functools.wraps(method)
    def run(loan: "Loan", *numbers: int) -> Address:
        try:
            return method(loan, *numbers)
        except BaseException as error:
            loan.remember(error)
            raise

    return run


class Loan:
    """Holds a tensor's memory for compiled code, even if another thread repacks the tensor.

    That code reads a `Matrix` at `address`, and calls the methods.
    """

    __slots__ = "_caller", "_error", "_storage", "_tensor", "address", "binding"

    def __init__(self, w: QuantizedTensor) -> None:
        storage: Any = w._handle.laid_out()
        key = Loan, w._fact.shape, w._handle.order, thread_count.count, _pool_of(storage)
        binding = storage.prepared_calls.get(key)
        if binding is None or len(binding.products) > _KEPT_PRODUCTS:
            call.keep(storage, key, binding := _Binding(w, storage))
        self.binding, self.address = binding, binding.address
        self._tensor, self._storage = w, storage
        self._caller: int | None = get_ident()  # the thread that will call `end`
        self._error: BaseException | None = None

    def view(self, *axes: int) -> QuantizedTensor:
        w = self._tensor
        return w if axes == w._axes else QuantizedTensor(w._fact, w._handle, axes)

    @_remembering_errors
    def prepare_product(self, key: int) -> Address:
        """`key` is twice the rows of `x`, plus one if the sum runs over the stored rows."""
        if key not in self.binding.products:
            (rows, sums_rows), w = divmod(key, 2), self._tensor
            axes = (0, 1) if sums_rows else (1, 0)
            x = rows, w.fact.shape[axes[0]]
            problem = shapes.describe_matmul("matmul", x, w.fact.shape, axes, False).problem
            plan: Any = dispatch.plan(
                "matmul", hardware.host(), w.format, self._storage, problem, dispatch.Options()
            )
            self.binding.kernels.add_product(key, self._storage, plan)
        return self.binding.kernels.product(key)

    @_remembering_errors
    def prepare_rows(self) -> Address:
        return launches.row_decoder(self._storage)

    @_remembering_errors
    def another_context(self) -> Address:
        return self.binding.kernels.contexts.another()

    def note_refusal(self) -> int:
        self.remember(
            ValueError(
                "A shape or an index did not fit a QuantizedTensor. Inside prange, that skips some "
                "of the loop: call the function without parallel=True to see which."
            )
        )
        return 0

    def remember(self, error: BaseException) -> None:
        """Numba drops what is raised on the other threads of a `prange`, so `end` raises it.

        A tensor in a container outlives the call that lent it, and then only a log can tell.
        """
        if self._caller is None:
            logging.getLogger("tilequant").error(_MAY_BE_LOST, error)
        elif get_ident() != self._caller:
            self._error = error

    def end(self) -> None:
        self._caller = None
        if self._error:
            raise self._error


def _pool_of(storage: Any) -> object:
    """A forked child has a pool of its own."""
    return pool.current() if storage.device == "cpu" else None


def type_of(w: QuantizedTensor) -> TensorType:
    _let_cuda_kernels_take_them()
    nr = host_isa().nr if w.device == "cpu" else 0
    description = Description(w.format.scheme, nr, w._handle.order is not None, __version__)
    return tensor_type(w.format.name, description, w._axes)


def _type_of_decoder(decode: FieldDecoder) -> DecoderType:
    _let_cuda_kernels_take_them()
    return decoder_type(decode.field, __version__)


def _let_cuda_kernels_take_them() -> None:
    """Only in a program that uses numba-cuda, which is slow to import."""
    if "numba.cuda.dispatcher" in sys.modules and not SIMULATED:
        _extend_cuda()


@functools.cache
def _extend_cuda() -> None:
    compat = imported("tilequant_kernels.cuda.runtime.numba_cuda_compat")

    def unpack(kind: TensorType, w: QuantizedTensor) -> tuple[list[int], Loan]:
        kind.require_device(is_for_gpu=True)
        if w.device != (device := compat.launching_device()):
            raise ValueError(
                f"The kernel would run on {device}, but its tensor is on {w.device}. "
                f"Pass w.to({device!r}), or select the other GPU."
            )
        loan = Loan(w)
        return flatten(loan.binding.matrix), loan

    compat.accept_arguments(TensorType, unpack)
    compat.accept_arguments(DecoderType, lambda kind, decode: ([0], None))


def register() -> None:
    numba_compat.give_numba_type(QuantizedTensor, type_of, is_kept=True)
    numba_compat.give_numba_type(FieldDecoder, _type_of_decoder, is_kept=False)
    setattr(QuantizedTensor, LEND, lambda w: Loan(w))
