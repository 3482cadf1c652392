"""What a kernel's maker returns, and what every runtime offers the launchers."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np

from tilequant_kernels.jit.params import Address
from tilequant_kernels.layout.target import Device


class Kernel(NamedTuple):
    """`function(params)`, where `params` is a named tuple of integers shaped like `example`.

    occupancy  the thread blocks that should fit on a multiprocessor (SM) at once
    uses_pdl   whether it waits for the previous kernel itself, and so may start before that ends
    """

    function: Callable[[Any], None]
    example: tuple
    threads: int
    shared_bytes: int = 0
    occupancy: int = 1
    uses_pdl: bool = False


Maker = Callable[..., Kernel]  # takes the `Device` to compile for, then its own options


class LaunchShape(NamedTuple):
    """`blocks` in all, in clusters along the grid's y. Zeros leave the `Kernel`'s own figures."""

    blocks: int
    cluster: int = 1
    threads: int = 0
    shared_bytes: int = 0


class TmaSource(NamedTuple):
    """A matrix of 16-bit elements, of which the TMA copies `box_rows` rows at a time."""

    rows: int
    columns: int
    pitch: int
    box_rows: int


class Launch(Protocol):
    def __call__(self, params: tuple, blocks: int, stream: int = 0) -> None: ...

    def prepare(
        self, params: tuple, late: tuple[str, ...], shape: LaunchShape, tma: TmaSource | None = None
    ) -> Callable[..., None]:
        """Make `launch(stream, *numbers)`, which changes only the fields that `late` names.

        With `tma`, the first field is the address of such a matrix, and becomes its tensor map.
        """


class GpuContext(Protocol):
    """Entering it makes a GPU current."""

    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...
    def is_current(self) -> bool: ...


class Allocation(Protocol):
    """Device memory that lives as long as this object."""

    address: Address


class Runtime(Protocol):
    """The driver, or Numba's simulator. Calls without a stream use the default one."""

    def owner(self, address: Address) -> str | None:
        """The name of the GPU that holds `address`."""

    def using(self, device: str) -> GpuContext:
        """Every call below needs a GPU to be current."""

    def launcher(self, device: Device, make: Maker, *options: Any) -> Launch: ...
    def allocate(self, nbytes: int, unset: int = 0) -> Allocation:
        """Zeros, after the first `unset` bytes."""

    def borrow(self, nbytes: int, stream: int = 0) -> AbstractContextManager[Address]:
        """Scratch memory, taken and returned in the stream's order."""

    def constant(self, array: np.ndarray) -> Allocation:
        """A copy that is complete at once, even while a graph is being captured."""

    def clear(self, address: Address, nbytes: int, stream: int = 0) -> None: ...
    def upload(self, array: np.ndarray, address: Address, stream: int = 0) -> None: ...
    def upload_rows(self, matrix: np.ndarray, address: Address, threads: int) -> None:
        """Lay the rows of a large matrix of bytes end to end, with the help of some threads."""

    def download(self, address: Address, array: np.ndarray) -> None: ...
    def peek(self, address: Address, array: np.ndarray) -> None:
        """Download at once, ahead of any work that is queued."""

    def synchronize(self, stream: int = 0) -> None: ...
    def synchronize_all(self) -> None: ...
    def is_capturing(self, stream: int) -> bool: ...
    def wait_for(self, earlier: int, later: int) -> None:
        """Make the stream `later` wait for the work so far on `earlier`, but not the host."""

    def new_array(
        self,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: np.dtype,
        stream: int = 0,
        memory: tuple[Any, Address] | None = None,
    ) -> Any:
        """An array for the user, with `__cuda_array_interface__` and `copy_to_host`.

        `memory` is the owner and the address of memory for it, if it is not to have its own.
        """
