"""Lets kernels share the small functions that their makers would each compile again."""

from collections.abc import Callable, Hashable
from types import CellType, FunctionType
from typing import Any

import numpy as np


def _identity(value: Any) -> Any:
    """Equality would not do: 1 equals 1.0, and 0.0 equals -0.0."""
    if isinstance(value, tuple):
        return type(value), *map(_identity, value)
    if isinstance(value, int | float | str | np.number):
        return type(value), repr(value)
    return id(value)


def sharing(jit: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Like `jit`, but closures of the same code over the same values give one compiled function.

    A closure keeps the values that its variables have when it is decorated.
    """
    known: dict[Hashable, Any] = {}

    def decorate(function: Any) -> Any:
        values = tuple(cell.cell_contents for cell in function.__closure__ or ())
        key = id(function.__code__), _identity(values), _identity(function.__defaults__)
        if key not in known:  # the copy keeps the values alive, so that no `id` is reused
            cells, names = tuple(map(CellType, values)), function.__globals__
            known[key] = jit(
                FunctionType(function.__code__, names, None, function.__defaults__, cells)
            )
        return known[key]

    return decorate
