"""Constant arrays in CPU kernels: part of the code, or else linked when that is loaded."""

import functools
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numba import types

from tilequant_kernels.jit.linked import link

from .primitives import I8, Definition, Value, primitive


@functools.cache
def _lasting(contents: bytes) -> np.ndarray:
    return np.frombuffer(contents, np.uint8).copy()


class Table:
    """Code that is loaded next, after a linked table is made, reads that table's values."""

    def __init__(self, values: np.ndarray, is_linked: bool) -> None:
        self._contents, self._symbol = values.tobytes(), is_linked and link(values, "host")
        if self._symbol:
            llvm.add_symbol(self._symbol, _lasting(self._contents).ctypes.data)

    def load(self, b: Any, kind: Any, index: Value) -> Value:
        """Emit the load of one element, with the table taken as an array of `kind`."""
        name = self._symbol or b.module.get_unique_name("table")
        if (array := b.module.globals.get(name)) is None:
            array = ir.GlobalVariable(b.module, ir.ArrayType(I8, len(self._contents)), name)
            array.global_constant = True
            if not self._symbol:
                array.linkage = "internal"
                array.initializer = array.value_type(bytearray(self._contents))
        return b.load(b.gep(b.bitcast(array, kind.as_pointer()), [index]), align=1)


def linked(values: np.ndarray) -> Callable[[int], np.float32]:
    table = Table(values, is_linked=True)

    @primitive
    def entry(index: Any) -> Definition:
        return types.float32, lambda b, row, at: table.load(b, ir.FloatType(), at)

    return entry
