"""A call's stream, and scratch memory that lasts for the call in that stream's order."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from tilequant_kernels.jit.compiler_thread import imported
from tilequant_kernels.jit.params import Address


def current_runtime() -> Any:
    """For modules that are imported without the CUDA extra too."""
    return imported("tilequant_kernels.cuda.runtime.current").runtime


class Workspace:
    """Scratch comes from the caller's library if it has a pool, which also suits its graphs.

    `allocate(like, nbytes)` gives an owner of new memory beside the array `like`, and its address.
    """

    __slots__ = ("allocate", "like", "stream")

    def __init__(
        self,
        stream: int = 0,
        allocate: Callable[[Any, int], tuple[Any, Address]] | None = None,
        like: Any = None,
    ) -> None:
        self.stream, self.allocate, self.like = stream, allocate, like

    def keep(self, nbytes: int) -> tuple[Any, Address]:
        """An owner and an address, for memory that outlasts the call."""
        if self.allocate is not None:
            return self.allocate(self.like, nbytes)
        return (memory := current_runtime().allocate(nbytes, unset=nbytes)), memory.address


class Scratch:
    """What is taken inside `with Scratch(space) as scratch:` is given back at its end."""

    def __init__(self, space: Workspace) -> None:
        self._space, self.stream = space, space.stream
        self._owners: list[Any] = []

    def __enter__(self) -> "Scratch":
        return self

    def take(self, nbytes: int) -> Address:
        space = self._space
        if space.allocate is not None:
            owner, address = space.allocate(space.like, nbytes)
        else:
            owner = contextlib.ExitStack()
            address = owner.enter_context(current_runtime().borrow(nbytes, space.stream))
        self._owners.append(owner)
        return address

    def upload(self, array: np.ndarray) -> Address:
        current_runtime().upload(array, address := self.take(array.nbytes), self._space.stream)
        return address

    def __exit__(self, *exception: object) -> None:
        while self._owners:
            if isinstance(owner := self._owners.pop(), contextlib.ExitStack):
                owner.close()
