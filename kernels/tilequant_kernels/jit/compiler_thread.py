"""Runs the slow work of a first call, importing and compiling, on a thread of its own.

The caller waits, so nothing is asynchronous. The reasons for the thread and its lock are these:

- Ctrl-C interrupts only the wait. Otherwise it could leave Numba half imported, for good.
- LLVM needs more stack than the caller's thread may have.
- A fork waits until the work is done, so a child inherits no half-imported module or held lock.
"""

import atexit
import functools
import importlib
import logging  # noqa: F401 (see the fork hook below)
import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from . import native_threads
from .float_mode import in_default_mode

_Result = TypeVar("_Result")

_working = native_threads.RLock()
_workers: set[int] = set()  # the thread that holds `_working`, if one does
# Each says whether this thread holds a lock that the work needs. If so it must do the work itself.
lock_checks: list[Callable[[], bool]] = []

if hasattr(os, "register_at_fork"):
    # The last hook to be registered runs first. `logging` has one that takes its own lock, which
    # Numba needs, so this one must come after it, or each would wait for the other.
    os.register_at_fork(
        before=_working.acquire, after_in_parent=_working.release, after_in_child=_working.release
    )


@atexit.register
def _finish() -> None:
    """After Ctrl-C the work goes on, and LLVM would crash if the process exited under it."""
    with _working:
        pass


def _is_under_gevent() -> bool:
    """NVIDIA's libraries start subprocesses as they load, which gevent allows only one thread."""
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and monkey.is_module_patched("subprocess")


@in_default_mode  # or the caller's flush-to-zero would change constants that are then cached
def _exclusively(function: Callable[..., _Result], arguments: tuple) -> _Result:
    with _working:
        try:
            _workers.add(native_threads.get_ident())
            return function(*arguments)
        finally:
            _workers.clear()


def call(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """`function(*arguments)`, one such call at a time. After Ctrl-C it still runs to its end."""
    is_nested = native_threads.get_ident() in _workers
    if is_nested or sys.is_finalizing() or any(holds() for holds in lock_checks):
        return in_default_mode(function)(*arguments)
    results: list[_Result] = []
    errors: list[BaseException] = []
    unfinished = native_threads.Lock()

    def work() -> None:
        try:
            results.append(_exclusively(function, arguments))
        except BaseException as error:
            errors.append(error)
        finally:
            unfinished.release()

    unfinished.acquire()
    if _is_under_gevent() or not native_threads.start(work):
        return _exclusively(function, arguments)
    unfinished.acquire()
    if errors:
        raise errors.pop()
    return results[0]


@functools.cache
def imported(name: str) -> Any:
    """A module, imported by `call`. Use this in place of an `import` inside a function."""
    return call(importlib.import_module, name)
