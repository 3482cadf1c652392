"""Prepared CPU kernels, laid out in memory so that compiled code can run them without Python.

All addresses reach that code at run time, through its tensor argument. So none is cached with it.
"""

import ctypes
import functools
from typing import Any, NamedTuple

import numpy as np

from tilequant_kernels.cpu.backend import PlannedWeights
from tilequant_kernels.cpu.gemm.launch import whole_product
from tilequant_kernels.cpu.gemm.params import NO_GEMM_PARAMS
from tilequant_kernels.cpu.gemm.plan import CpuPlan
from tilequant_kernels.cpu.runtime import pool
from tilequant_kernels.cpu.runtime.loader import address_of, compiled, pack_params
from tilequant_kernels.cpu.runtime.scheduler import NO_KERNEL, Phase
from tilequant_kernels.cpu.runtime.thread_count import MAX_THREADS
from tilequant_kernels.cpu.storage import pack
from tilequant_kernels.cpu.storage.matrix import HostMatrix
from tilequant_kernels.jit.params import Address, flatten
from tilequant_kernels.planning.problem import Fusion
from tilequant_kernels.storage.column_permutation import ColumnOrder

SLOTS = 251  # a prime, so that round numbers of rows do not collide


class Launches(NamedTuple):
    """The kernels of one matrix. Compiled code fills the null slots, with what Python gives it.

    products       `SLOTS` slots, each for the address of a `Product` whose key leaves that rest
    read_values    a slot for the entry point of the kernel that decodes rows
    run_phases     the entry point of the pool's `caller_loop`
    idle_contexts  `MAX_THREADS` slots, each for the address of a `Context` that no thread is using
    columns        int32: which column is stored in each place. Null unless they were reordered.
    """

    products: Address
    read_values: Address
    run_phases: Address
    idle_contexts: Address
    columns: Address


class Product(NamedTuple):
    """`request` follows the context in the pool's `Request`, and `params` are `GemmParams`."""

    key: int
    scratch_bytes: int
    request: tuple[int, ...]
    params: tuple[int, ...]


NO_LAUNCHES = Launches(0, 0, 0, 0, 0)
NO_PRODUCT = Product(
    0, 0, tuple(flatten(pool.request_for([Phase(NO_KERNEL, 0)], 0))), tuple(flatten(NO_GEMM_PARAMS))
)


def in_memory(packed: bytes) -> np.ndarray:
    return np.frombuffer(packed, np.int64).copy()


class _Contexts:
    """Those of a pool that compiled code has borrowed. It passes them among its own threads."""

    def __init__(self, lender: Any) -> None:
        self.pool, self.idle = lender, np.zeros(MAX_THREADS, np.int64)
        self._borrowed: list[np.ndarray] = []

    def another(self) -> Address:
        self._borrowed.append(context := in_memory(self.pool.borrow_context()))
        return address_of(context)


_contexts_of = functools.cache(_Contexts)


class HostKernels:
    """Owns a `Launches` and all that it points to, except the matrix. Nothing is ever removed."""

    def __init__(self, order: ColumnOrder | None) -> None:
        self.contexts, self.products = _contexts_of(pool.current()), dict[int, tuple]()
        self._slots = np.zeros(SLOTS + 1, np.int64)
        launches = Launches(
            products=address_of(self._slots),
            read_values=address_of(self._slots) + 8 * SLOTS,
            run_phases=ctypes.cast(self.contexts.pool.run, ctypes.c_void_p).value or 0,
            idle_contexts=address_of(self.contexts.idle),
            columns=address_of(order.columns) if order else 0,
        )
        self._launches = in_memory(pack_params(launches))
        self.address = address_of(self._launches)

    def add_product(self, key: int, matrix: HostMatrix, plan: CpuPlan) -> None:
        work = whole_product(PlannedWeights(matrix, None, plan).gemm(None, Fusion()))
        phases, params, scratch_bytes = work.parts()
        threads, phases = pool.request_for(phases, plan.threads)
        if threads > self.contexts.pool.threads:
            self.contexts.pool.spawn(threads)
        product = in_memory(pack_params((key, scratch_bytes, threads, phases)) + params)
        self.products.setdefault(key, (product, work))  # another thread may be running its own

    def product(self, key: int) -> Address:
        return address_of(self.products[key][0])


def row_decoder(matrix: HostMatrix) -> Address:
    return compiled(pack.read_values, pack.NO_PACK_PARAMS, matrix.scheme, matrix.isa)
