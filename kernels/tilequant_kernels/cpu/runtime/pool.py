"""Threads that run tasks without the interpreter's lock.

Numba's own layers each fail somewhere: `omp` kills forked children, `workqueue` aborts under two
Python threads, and both wait for every worker, which is slow while a BLAS spins on the cores.
Here the caller takes tasks too, and waits only for tasks that a worker has really begun.
"""

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from tilequant_kernels.cpu.intrinsics.njit import Task, inline
from tilequant_kernels.cpu.intrinsics.primitives import I32, I64, Definition, Value, call, primitive
from tilequant_kernels.jit.params import Address

from .loader import compiled, pack_params
from .thread_count import MAX_THREADS

# The board that threads share, in bytes. Each thread has a seat, and the caller's is the first.
UNFINISHED, BUSY = 0, 64  # counters have a cache line each
ENTRY, JOB, THREADS, LEADER_CORE = 128, 136, 144, 152
SEATS, SEAT_BYTES = 192, 64
UNCLAIMED, LIMIT = 0, 8  # in a seat: how many of its share of tasks are left, and where that ends
ASLEEP, LOCK = 16, 24

SPINS = 1 << 12  # 0.1 to 0.3 ms: bridges the Python between two products, then frees the core
NAP_MICROSECONDS = 50


class _Crew(NamedTuple):
    """`wait` and `wake` are CPython's portable lock functions, which need no interpreter."""

    board: Address
    wait: Address
    wake: Address
    which_core: Address  # the system's call for the number of this thread's core, if it has one
    held_lock: Address  # never released: waiting for it is a nap


def _slot(b: Any, address: Value) -> Value:
    return b.inttoptr(address, I64.as_pointer())


def _atomic(operation: str) -> Any:
    @primitive
    def update(address: Any, operand: Any) -> Definition:
        return types.int64, lambda b, row, at, value: b.atomic_rmw(
            operation, _slot(b, at), value, "seq_cst"
        )

    return update


_fetch_add, _exchange = _atomic("add"), _atomic("xchg")


@primitive
def _peek(address: Any) -> Definition:
    return types.int64, lambda b, row, at: b.load_atomic(_slot(b, at), "acquire", 8, typ=I64)


@primitive
def _post(address: Any, number: Any) -> Definition:
    def emit(b: Any, row: int, at: Value, value: Value) -> Value:
        b.store_atomic(value, _slot(b, at), "release", 8)
        return value

    return types.int64, emit


@primitive
def _call(function: Any, *arguments: Any) -> Definition:
    """The result means something only if the function returns a C int."""

    def emit(b: Any, row: int, address: Value, *values: Value) -> Value:
        kind = ir.FunctionType(I32, [I64] * len(values))
        return b.sext(b.call(b.inttoptr(address, kind.as_pointer()), values), I64)

    return types.int64, emit


@primitive
def _relax() -> Definition:
    """Tell the core that this is a spin loop."""

    def emit(b: Any, row: int) -> Value:
        if b.module.triple.startswith("x86"):
            call(b, "llvm.x86.sse2.pause", ir.VoidType())
        elif b.module.triple.startswith(("aarch64", "arm64")):
            call(b, "llvm.aarch64.isb", ir.VoidType(), I32(15))
        return I64(0)

    return types.int64, emit


@inline
def _take_tasks(board: Address, number: int) -> None:
    """A thread's own share first, which is consecutive in memory; then what others have left."""
    threads = _peek(board + THREADS)
    for turn in range(threads):
        seat, done = board + SEATS + (number + turn) % threads * SEAT_BYTES, 0
        # The job is read after a task is claimed, when it can no longer end or change.
        while _peek(seat + UNCLAIMED) > 0:
            unclaimed = _fetch_add(seat + UNCLAIMED, -1)
            if unclaimed > 0:
                _call(_peek(board + ENTRY), _peek(board + JOB), _peek(seat + LIMIT) - unclaimed)
                done += 1
        if done:
            _fetch_add(board + UNFINISHED, -done)


@inline
def _core(crew: _Crew) -> int:
    return _call(crew.which_core) if crew.which_core else -1


@inline
def _wake_sleepers(crew: _Crew) -> None:
    """A woken worker helps to wake the rest, since it may have taken its waker's core."""
    first = crew.board + SEATS
    for seat in range(first, first + _peek(crew.board + THREADS) * SEAT_BYTES, SEAT_BYTES):
        if _peek(seat + ASLEEP) and _peek(seat + UNCLAIMED) > 0 and _exchange(seat + ASLEEP, 0):
            _call(crew.wake, _peek(seat + LOCK))


@inline
def _gets_task_soon(crew: _Crew, seat: Address) -> bool:
    """It never yields: a spinning BLAS would keep the core, where a wake-up takes it at once."""
    holds_up_leader = 0 <= _core(crew) == _peek(crew.board + LEADER_CORE)
    for _ in range(1 if holds_up_leader else SPINS):
        if _peek(seat + UNCLAIMED) > 0:
            return True
        _relax()
    return False


def _worker() -> Task:
    @inline
    def serve(crew: _Crew, number: int) -> None:
        seat = crew.board + SEATS + number * SEAT_BYTES
        while True:
            if _gets_task_soon(crew, seat):
                _take_tasks(crew.board, number)
            else:  # a job posted just now is missed, which costs only time
                _exchange(seat + ASLEEP, 1)
                _call(crew.wait, _peek(seat + LOCK), -1, 0)
                _wake_sleepers(crew)

    return serve


class Phase(NamedTuple):
    """`entry(params, index)` is called for each index below `tasks`."""

    entry: Address
    tasks: int


_NOTHING = Phase(0, 0)


class _Request(NamedTuple):
    crew: _Crew
    threads: int
    phases: tuple[Phase, Phase]


@inline
def _share_out(crew: _Crew, phase: Phase, params: Address, threads: int) -> None:
    board, (entry, tasks) = crew.board, phase
    _post(board + ENTRY, entry)
    _post(board + JOB, params)
    _post(board + THREADS, threads)
    _post(board + LEADER_CORE, _core(crew))
    _post(board + UNFINISHED, tasks)
    for number in range(threads):
        seat, limit = board + SEATS + number * SEAT_BYTES, (number + 1) * tasks // threads
        _post(seat + LIMIT, limit)
        _post(seat + UNCLAIMED, limit - number * tasks // threads)
    _wake_sleepers(crew)
    _take_tasks(board, 0)
    waited = 0
    while _peek(board + UNFINISHED):
        _relax()
        waited += 1
        if waited > SPINS:  # the last task's thread may need this very core
            _call(crew.wait, crew.held_lock, NAP_MICROSECONDS, 0)


def _leader() -> Task:
    @inline
    def lead(request: _Request, params: Address) -> None:
        busy = request.crew.board + BUSY
        for phase in request.phases:
            threads = min(request.threads, phase.tasks)
            if threads > 1 and not _exchange(busy, 1):  # or another Python thread has the crew
                _share_out(request.crew, phase, params, threads)
                _post(busy, 0)
            else:
                for index in range(phase.tasks):
                    _call(phase.entry, params, index)

    return lead


def _python_function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def _function_addresses() -> list[Address]:
    if sys.platform == "win32":
        which_core = ctypes.windll.kernel32.GetCurrentProcessorNumber
    else:
        which_core = getattr(ctypes.CDLL(None), "sched_getcpu", 0)  # macOS lacks it
    python = ctypes.pythonapi
    functions = python.PyThread_acquire_lock_timed, python.PyThread_release_lock, which_core
    return [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]


def _held_lock() -> Address:
    lock = _python_function("PyThread_allocate_lock", ctypes.c_void_p)()
    _python_function("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(lock, 1)
    return lock


class _Pool:
    def __init__(self) -> None:
        # Never freed, since workers read the board for as long as the process lives.
        calloc = _python_function("PyMem_RawCalloc", *[ctypes.c_size_t] * 3)
        board = (calloc(SEATS + MAX_THREADS * SEAT_BYTES + 64, 1) + 63) & -64
        self.crew = _Crew._make([board, *_function_addresses(), _held_lock()])
        self.crew_bytes = pack_params(self.crew)
        self.threads = 1
        self.hiring = threading.Lock()
        entry = compiled(_leader, _Request(self.crew, 0, (_NOTHING, _NOTHING)))
        self.lead = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)(entry)

    def hire(self, threads: int) -> None:
        entry = compiled(_worker, self.crew)
        serve = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64)(entry)
        with self.hiring:
            for number in range(self.threads, threads):
                seat = self.crew.board + SEATS + number * SEAT_BYTES
                ctypes.c_int64.from_address(seat + LOCK).value = _held_lock()
                arguments = self.crew_bytes, number
                threading.Thread(None, serve, f"tilequant-{number}", arguments, daemon=True).start()
                self.threads += 1


_pool = functools.cache(_Pool)
if hasattr(os, "register_at_fork"):  # a child inherits no threads
    os.register_at_fork(after_in_child=_pool.cache_clear)


def prepared(first: Phase, second: Phase, threads: int) -> Callable[[bytes], None]:
    """Make `run(params)`, which takes the two phases in turn, each on up to `threads` threads."""
    threads = min(threads, max(first.tasks, second.tasks))
    request = pack_params((threads, first, second))

    def run(params: bytes) -> None:
        pool = _pool()
        if threads > pool.threads:
            pool.hire(threads)
        pool.lead(pool.crew_bytes + request, params)

    return run


def run(entry: Address, params: bytes, tasks: int, threads: int) -> None:
    """Call `entry(params, index)` for each index below `tasks`, on up to `threads` threads."""
    prepared(Phase(entry, tasks), _NOTHING, threads)(params)
