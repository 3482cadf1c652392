"""Runs Python and NumPy under IEEE 754's defaults, whatever mode the calling thread has set.

`torch.set_flush_denormal`, or loading a library built with -ffast-math, sets flush-to-zero.
"""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_FENV_BYTES = 64  # at least the size of C's `fenv_t` on x86-64 and Arm


def _is_default(subnormal: float = 5e-324, tiny: float = 1e-20) -> bool:
    """Ask the arithmetic itself, which is many times faster than a call into C."""
    return subnormal + subnormal != 0 and 1 + tiny == 1 - tiny


def in_default_mode(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Decorate a function. The caller gets its mode back. On Windows this does nothing."""

    @functools.wraps(function)
    def run(*arguments: _Arguments.args, **named: _Arguments.kwargs) -> _Result:
        if _is_default() or sys.platform not in ("linux", "darwin"):
            return function(*arguments, **named)
        system, callers = ctypes.CDLL(None), ctypes.create_string_buffer(_FENV_BYTES)
        system.fegetenv(callers)
        try:
            system.fesetenv(_default_environment(system))
            return function(*arguments, **named)
        finally:
            system.fesetenv(callers)

    return run


def _default_environment(system: ctypes.CDLL) -> object:
    """C's `FE_DFL_ENV`."""
    if sys.platform == "darwin":
        return ctypes.byref(ctypes.c_char.in_dll(system, "_FE_DFL_ENV"))
    return ctypes.c_void_p(-1)
