"""The pool's machine code: how a caller posts tasks, and how workers wait for them and steal them.

The threads meet in one block of shared state, which has a slot for each. The caller's is slot 0.
"""

from typing import NamedTuple

from tilequant_kernels.cpu.intrinsics.njit import Task, inline
from tilequant_kernels.jit.params import Address

from .atomics import (
    call_pointer,
    exchange,
    fetch_add,
    float_mode,
    load_acquire,
    set_float_mode,
    spin_hint,
    store_release,
)

# Byte offsets in the shared state. The two counters, and each slot, have a cache line of their own.
UNFINISHED, BUSY = 0, 64  # the tasks still to finish; whether a caller is using the workers
ENTRY, PARAMS, NEXT_ENTRY, NEXT_PARAMS, THREADS, CALLER_CORE = range(128, 176, 8)
SLOTS, SLOT_BYTES = 192, 64
# Byte offsets in a slot.
UNCLAIMED, LIMIT = 0, 8  # how many tasks of this thread's share are left, and where the share ends
ASLEEP, LOCK = 16, 24  # a sleeping worker waits for its lock, and releasing that wakes it

SPINS = 1 << 12  # 0.1 to 0.3 ms: long enough for the Python between two products
NAP_MICROSECONDS = 50


class Context(NamedTuple):
    """What one thread needs. Only `scratch` differs from one to the next."""

    state: Address
    acquire: Address  # CPython's portable lock functions, which need no interpreter
    release: Address
    current_core: Address  # the system's call for the number of this thread's core, or 0
    held_lock: Address  # never released, so a timed wait for it is a short sleep
    scratch: Address


class Kernel(NamedTuple):
    """A compiled task, and how many bytes into a call's params its own begin."""

    entry: Address
    offset: int = 0


NO_KERNEL = Kernel(0)


class Phase(NamedTuple):
    """For each index below `tasks`, one thread calls `kernel`, and `then` if there is one."""

    kernel: Kernel
    tasks: int
    then: Kernel = NO_KERNEL


class Request(NamedTuple):
    context: Context
    threads: int
    phases: tuple[Phase, ...]


@inline
def _run_posted(context: Context, index: int) -> None:
    state, scratch = context.state, context.scratch
    call_pointer(load_acquire(state + ENTRY), load_acquire(state + PARAMS), index, scratch)
    then = load_acquire(state + NEXT_ENTRY)
    if then:
        call_pointer(then, load_acquire(state + NEXT_PARAMS), index, scratch)


@inline
def _take_tasks(context: Context, number: int) -> None:
    """Run this thread's share, which is consecutive in memory, then steal from the others'."""
    state = context.state
    threads = load_acquire(state + THREADS)
    for turn in range(threads):
        slot, done = state + SLOTS + (number + turn) % threads * SLOT_BYTES, 0
        while load_acquire(slot + UNCLAIMED) > 0:
            unclaimed = fetch_add(slot + UNCLAIMED, -1)
            if unclaimed > 0:
                # Read these only now: until the claimed task is done, the phase cannot end.
                _run_posted(context, load_acquire(slot + LIMIT) - unclaimed)
                done += 1
        if done:
            fetch_add(state + UNFINISHED, -done)


@inline
def _core(context: Context) -> int:
    return call_pointer(context.current_core) if context.current_core else -1


@inline
def _wake_sleepers(context: Context) -> None:
    """Woken workers call this too, since one may have taken the core of the thread that woke it."""
    first, threads = context.state + SLOTS, load_acquire(context.state + THREADS)
    for slot in range(first, first + threads * SLOT_BYTES, SLOT_BYTES):
        is_needed = load_acquire(slot + ASLEEP) and load_acquire(slot + UNCLAIMED) > 0
        if is_needed and exchange(slot + ASLEEP, 0):
            call_pointer(context.release, load_acquire(slot + LOCK))


@inline
def _spin_for_task(context: Context, slot: Address) -> bool:
    """Whether a task arrives soon. A worker on the caller's core would delay it, so looks once.

    It never yields the core. A spinning BLAS thread would then keep it for a whole time slice,
    whereas a worker that is woken from sleep gets it back at once.
    """
    shares_callers_core = 0 <= _core(context) == load_acquire(context.state + CALLER_CORE)
    for _ in range(1 if shares_callers_core else SPINS):
        if load_acquire(slot + UNCLAIMED) > 0:
            return True
        spin_hint()
    return False


def worker_loop() -> Task:
    """Make `serve(context, number)`, which a worker runs for as long as the process lives."""

    @inline
    def serve(context: Context, number: int) -> None:
        set_float_mode(0)  # a new thread inherits its creator's
        slot = context.state + SLOTS + number * SLOT_BYTES
        while True:
            if _spin_for_task(context, slot):
                _take_tasks(context, number)
            else:  # tasks posted at this very moment are missed, and other threads steal them
                exchange(slot + ASLEEP, 1)
                call_pointer(context.acquire, load_acquire(slot + LOCK), -1, 0)
                _wake_sleepers(context)

    return serve


@inline
def _run_in_parallel(context: Context, phase: Phase, params: Address, threads: int) -> None:
    state, (kernel, tasks, then) = context.state, phase
    store_release(state + ENTRY, kernel.entry)
    store_release(state + PARAMS, params + kernel.offset)
    store_release(state + NEXT_ENTRY, then.entry)
    store_release(state + NEXT_PARAMS, params + then.offset)
    store_release(state + THREADS, threads)
    store_release(state + CALLER_CORE, _core(context))
    store_release(state + UNFINISHED, tasks)
    for number in range(threads):
        slot, limit = state + SLOTS + number * SLOT_BYTES, (number + 1) * tasks // threads
        store_release(slot + LIMIT, limit)
        store_release(slot + UNCLAIMED, limit - number * tasks // threads)
    _wake_sleepers(context)
    _take_tasks(context, 0)
    waited = 0
    while load_acquire(state + UNFINISHED):
        spin_hint()
        waited += 1
        if waited > SPINS:  # sleep, since the worker with the last task may need this core
            call_pointer(context.acquire, context.held_lock, NAP_MICROSECONDS, 0)


def caller_loop() -> Task:
    """Make `run(request, params)`, which returns when every task of every phase is done."""

    @inline
    def run(request: Request, params: Address) -> None:
        context, callers_mode = request.context, float_mode()
        if callers_mode:  # flush-to-zero would make a result depend on which thread ran a task
            set_float_mode(0)
        for phase in request.phases:
            threads = min(request.threads, phase.tasks)
            if threads > 1 and not exchange(context.state + BUSY, 1):
                _run_in_parallel(context, phase, params, threads)
                store_release(context.state + BUSY, 0)
            else:  # one thread is enough, or another caller has the workers
                for index in range(phase.tasks):
                    for entry, offset in (phase.kernel, phase.then):
                        if entry:
                            call_pointer(entry, params + offset, index, context.scratch)
        if callers_mode:
            set_float_mode(callers_mode)

    return run
