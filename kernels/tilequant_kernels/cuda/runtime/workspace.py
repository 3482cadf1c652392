"""A call's stream, and scratch memory that lasts for the call in that stream's order."""

import contextlib
from collections.abc import Callable
from typing import Any

from tilequant_kernels.jit.params import Address


class Workspace:
    """Scratch comes from the caller's library if it has a pool, which also suits its graphs.

    `allocate(nbytes)` returns an owner and its address. Take scratch inside a `with` block.
    """

    def __init__(
        self, stream: int = 0, allocate: Callable[[int], tuple[Any, Address]] | None = None
    ) -> None:
        self.stream, self._allocate = stream, allocate

    def sibling(self) -> "Workspace":
        """For scratch that must outlast this one's."""
        return Workspace(self.stream, self._allocate)

    def __enter__(self) -> None:
        self._owners: list[Any] = []

    def take(self, nbytes: int) -> Address:
        if self._allocate is not None:
            owner, address = self._allocate(nbytes)
        else:
            from .current import runtime

            owner = contextlib.ExitStack()
            address = owner.enter_context(runtime.borrow(nbytes, self.stream))
        self._owners.append(owner)
        return address

    def __exit__(self, *exception: object) -> None:
        while self._owners:
            if isinstance(owner := self._owners.pop(), contextlib.ExitStack):
                owner.close()
