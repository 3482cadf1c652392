"""Arrays that join a kernel when it is loaded, so that their values are no part of its code.

A maker calls `link`, and has its kernel read the symbol that it gets. Compiled code is cached with
those symbols empty. A loader runs the maker again, under `collecting`, and fills them in.
"""

import contextlib
import re
from collections.abc import Iterator
from contextvars import ContextVar

import numpy as np

SYMBOL = re.compile(r"linked_(?P<space>[a-z]+)_\d+_of_(?P<nbytes>\d+)_bytes")
_arrays: ContextVar[dict[str, bytes]] = ContextVar("arrays")


def link(values: np.ndarray, space: str) -> str:
    """The symbol at which a kernel finds `values`. `space` is the kind of memory to hold them."""
    arrays = _arrays.get({})
    symbol = f"linked_{space}_{len(arrays)}_of_{values.nbytes}_bytes"
    arrays[symbol] = values.tobytes()
    return symbol


@contextlib.contextmanager
def collecting() -> Iterator[dict[str, bytes]]:
    """The contents of each symbol that is linked meanwhile."""
    token = _arrays.set({})
    try:
        yield _arrays.get()
    finally:
        _arrays.reset(token)
