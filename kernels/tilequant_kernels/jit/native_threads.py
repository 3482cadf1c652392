"""The system's own threads and locks, whatever gevent, eventlet or `threading.stack_size` did."""

import importlib.machinery
import importlib.util
import os
from collections.abc import Callable
from typing import Any

STACK_BYTES = 8 << 20  # Linux's default, on which LLVM is tested. Only touched pages cost memory.


def _unpatched_thread_module() -> Any:
    """gevent and eventlet replace the functions of `_thread`, but not those of a second copy."""
    spec: Any = importlib.machinery.BuiltinImporter.find_spec("_thread")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


_thread = _unpatched_thread_module()
Lock, RLock, get_ident = _thread.allocate_lock, _thread.RLock, _thread.get_ident


def in_forked_children(action: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


class ForkSafeLock:
    """A lock that a forked child finds free, for work that may be abandoned at any point.

    Use it as `with lock.current:`, which Ctrl-C cannot leave held. It is never collected.
    """

    def __init__(self) -> None:
        self._renew()
        in_forked_children(self._renew)

    def _renew(self) -> None:
        self.current = RLock()


_resizing = ForkSafeLock()


def start(function: Callable[..., object], *arguments: Any) -> bool:
    """Run `function` on a new daemon thread with a full-size stack. False if none can start."""
    with _resizing.current:
        # Python has one stack size for all new threads, so change it and then put it back.
        chosen = _thread.stack_size(STACK_BYTES)
        try:
            _thread.start_new_thread(function, arguments)
        except RuntimeError:
            return False
        finally:
            _thread.stack_size(chosen)
    return True
