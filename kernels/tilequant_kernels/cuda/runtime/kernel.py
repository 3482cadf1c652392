"""What a kernel's maker returns, and what every runtime offers the launchers."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np

from tilequant_kernels.jit.params import Address
from tilequant_kernels.layout.target import Device


class Kernel(NamedTuple):
    """`function(params)`, where `params` is a named tuple of integers shaped like `example`.

    resident       the blocks that should fit on a multiprocessor at once
    waits_itself   whether it waits for the previous kernel, and so may be launched beside it
    """

    function: Callable[[Any], None]
    example: tuple
    threads: int
    shared_bytes: int = 0
    occupancy: int = 1
    uses_pdl: bool = False


Maker = Callable[..., Kernel]  # takes the `Device` to compile for, then its own options


class Launch(Protocol):
    def __call__(self, params: tuple, blocks: int, stream: int = 0) -> None: ...


class Allocation(Protocol):
    """Device memory that lives as long as this object."""

    address: Address


class Runtime(Protocol):
    """The driver, or Numba's simulator. Calls without a stream use the default one."""

    def owner(self, address: Address) -> str | None:
        """The name of the GPU that holds `address`."""

    def using(self, device: str) -> AbstractContextManager:
        """Makes a GPU current. Every call below needs one to be."""

    def launcher(self, device: Device, make: Maker, *options: Any) -> Launch: ...
    def allocate(self, nbytes: int, unset: int = 0) -> Allocation:
        """Zeros, after the first `unset` bytes."""

    def borrow(self, nbytes: int, stream: int = 0) -> AbstractContextManager[Address]:
        """Scratch memory, taken and returned in the stream's order."""

    def clear(self, address: Address, nbytes: int, stream: int = 0) -> None: ...
    def upload(self, array: np.ndarray, address: Address, stream: int = 0) -> None: ...
    def download(self, address: Address, array: np.ndarray) -> None: ...
    def synchronize(self, stream: int = 0) -> None: ...
    def new_array(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype, stream: int = 0
    ) -> Any:
        """An array for the user, with `__cuda_array_interface__` and `copy_to_host`."""
