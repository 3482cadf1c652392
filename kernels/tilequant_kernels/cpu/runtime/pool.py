"""A pool of threads that run tasks without the interpreter's lock.

Numba's own layers each fail somewhere: `omp` kills forked children, `workqueue` aborts under two
Python threads, and both wait for every worker, which is slow while a BLAS spins on the cores.
Here the caller takes tasks too, and waits only for tasks that a worker has really begun.

A task that needs working memory declares a third argument, since the caller's stack may be small:

    @inline
    def task(params, index, scratch): ...

    pool.run(compiled(make_task, example), pack_params(params), tasks, threads)

`scratch` is the address of `SCRATCH_BYTES` on the heap, aligned to 64 bytes. No other thread uses
them until the task returns. They hold whatever an earlier task left there.
"""

import ctypes
import functools
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from tilequant_kernels.jit import native_threads
from tilequant_kernels.jit.params import Address

from . import scheduler
from .loader import compiled, pack_params
from .scheduler import NO_KERNEL, Context, Kernel, Phase, Request
from .thread_count import MAX_THREADS

SCRATCH_BYTES = 640 << 10
_RETRY_SECONDS = 1.0  # after the system refuses a thread; asking costs more than a small product
_NO_PHASES = (Phase(NO_KERNEL, 0),) * 3  # as many as a call may have


def _python_function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def _function_addresses() -> list[Address]:
    if sys.platform == "win32":
        current_core = ctypes.windll.kernel32.GetCurrentProcessorNumber
    else:
        current_core = getattr(ctypes.CDLL(None), "sched_getcpu", 0)  # macOS lacks it
    python = ctypes.pythonapi
    functions = python.PyThread_acquire_lock_timed, python.PyThread_release_lock, current_core
    return [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]


def _held_lock() -> Address:
    lock = _python_function("PyThread_allocate_lock", ctypes.c_void_p)()
    _python_function("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(lock, 1)
    return lock


def _allocate(nbytes: int) -> Address:
    """Zeros, aligned to a cache line. Never freed, since workers outlive the interpreter."""
    calloc = _python_function("PyMem_RawCalloc", *[ctypes.c_size_t] * 3)
    if not (address := calloc(nbytes + 64, 1)):
        raise MemoryError(f"Cannot allocate {nbytes} bytes for a CPU thread.")
    return (address + 63) & -64


class _Pool:
    def __init__(self) -> None:
        state = _allocate(scheduler.SLOTS + MAX_THREADS * scheduler.SLOT_BYTES)
        self._shared = Context._make([state, *_function_addresses(), _held_lock(), 0])
        self._spawning, self._retry_at = native_threads.Lock(), 0.0
        self.threads = 1
        # Each call borrows one, so there are as many as there have ever been calls at once.
        self.idle_contexts: list[bytes] = []
        entry = compiled(scheduler.caller_loop, Request(self._shared, 0, _NO_PHASES))
        self.run = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)(entry)

    def spawn(self, threads: int) -> None:
        """Grow to `threads`, if the system allows. The others steal a missing worker's tasks."""
        if time.monotonic() < self._retry_at:
            return
        entry = compiled(scheduler.worker_loop, self._shared)
        serve = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64)(entry)
        with self._spawning:
            for number in range(self.threads, threads):
                slot = self._shared.state + scheduler.SLOTS + number * scheduler.SLOT_BYTES
                lock = ctypes.c_int64.from_address(slot + scheduler.LOCK)
                lock.value = lock.value or _held_lock()
                context = self.borrow_context()
                if not native_threads.start(serve, context, number):
                    self.idle_contexts.append(context)
                    self._retry_at = time.monotonic() + _RETRY_SECONDS
                    return
                self.threads += 1

    def borrow_context(self) -> bytes:
        """A packed `Context` whose scratch no other thread is using."""
        try:
            return self.idle_contexts.pop()
        except IndexError:
            return pack_params(self._shared._replace(scratch=_allocate(SCRATCH_BYTES)))


_pool = functools.cache(_Pool)
native_threads.in_forked_children(_pool.cache_clear)  # a child inherits no threads


def current() -> _Pool:
    """This process's pool."""
    return _pool()


def request_for(phases: Sequence[Phase], threads: int) -> tuple[int, tuple[Phase, ...]]:
    """What follows the context in a `Request`."""
    return min(threads, max(phase.tasks for phase in phases)), (*phases, *_NO_PHASES[len(phases) :])


def prepared(phases: Sequence[Phase], threads: int) -> Callable[[bytes], None]:
    """Make `run(params)`, which takes the phases in turn, each on up to `threads` threads."""
    threads, padded = request_for(phases, threads)
    request = pack_params((threads, padded))

    def run(params: bytes) -> None:
        pool = _pool()
        if threads > pool.threads:
            pool.spawn(threads)
        context = pool.borrow_context()
        try:
            pool.run(context + request, params)
        finally:
            pool.idle_contexts.append(context)

    return run


@functools.lru_cache(maxsize=256)  # packing a request takes longer than a small task
def _single(entry: Address, tasks: int, threads: int) -> Callable[[bytes], None]:
    return prepared([Phase(Kernel(entry), tasks)], threads)


def run(entry: Address, params: bytes, tasks: int, threads: int) -> None:
    """Call the task at `entry` for each index below `tasks`, on up to `threads` threads."""
    _single(entry, tasks, threads)(params)
