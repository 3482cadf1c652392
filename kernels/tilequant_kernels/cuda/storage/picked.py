"""Rows of a matrix, chosen by ids on its GPU. Neither choosing nor decoding waits for the GPU."""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple, cast

import numpy as np
from numba import cuda

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.cuda.intrinsics.portable import load, pdl_waiter, store
from tilequant_kernels.cuda.runtime.current import runtime
from tilequant_kernels.cuda.runtime.kernel import Kernel
from tilequant_kernels.cuda.runtime.workspace import Workspace
from tilequant_kernels.jit.casts import i64
from tilequant_kernels.jit.params import Address
from tilequant_kernels.layout.counting import ceil_div
from tilequant_kernels.layout.target import Device
from tilequant_kernels.storage.base import Band, Storage
from tilequant_kernels.storage.conv_weights import StorageHandle
from tilequant_kernels.storage.views import View

from .matrix import DeviceMatrix

RANK, THREADS = 4, 64


class CopyParams(NamedTuple):
    """Shapes and strides go innermost first. `ids` are int32 or int64, of `size` bytes."""

    ids: Address
    size: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    total: int
    rows: int
    out: Address


def copy_ids(gpu: Device) -> Kernel:
    """To dense int64. Negative ones count from the end, as in NumPy."""
    pdl_wait = pdl_waiter(gpu)

    def kernel(params: CopyParams) -> None:
        flat = i64(cuda.blockIdx.x) * THREADS + cuda.threadIdx.x
        rest, source = flat, params.ids
        for axis in range(RANK):
            rest, index = divmod(rest, params.shape[axis])
            source += index * params.strides[axis]
        pdl_wait()
        if flat < params.total:
            row = load(np.int64, source) if params.size == 8 else i64(load(np.int32, source))
            store(
                np.int64(row + params.rows if -params.rows <= row < 0 else row),
                params.out + 8 * flat,
            )

    example = CopyParams(0, 0, (0,) * RANK, (0,) * RANK, 0, 0, 0)
    return Kernel(kernel, example, THREADS, uses_pdl=gpu.capability >= 90)


class PickedRows(Storage):
    """It keeps a copy of the ids, and gathers the rows only if something needs their codes."""

    def __init__(
        self, handle: StorageHandle, ids: View, space_now: Callable[[], Workspace]
    ) -> None:
        """`space_now` gives the current stream, and the pool, of the ids' library."""
        self._handle = handle  # and not its matrix, which a buffer's view can exchange for a copy
        table = self._table
        super().__init__(table.scheme, ids.size, table.columns)
        self.device, self.range_flags = table.device, table.range_flags
        self._space = space = space_now()
        self._space_now = space_now
        missing = RANK - len(ids.shape)
        shape, strides = (*ids.shape[::-1], *[1] * missing), (*ids.strides[::-1], *[0] * missing)
        with runtime.using(self.device):
            self._owner, address = space.keep(8 * self.rows)
            params = CopyParams(
                ids.address, ids.dtype.itemsize, shape, strides, self.rows, table.rows, address
            )
            runtime.launcher(table.gpu, copy_ids)(
                params, ceil_div(self.rows, THREADS), space.stream
            )
        self._ids = View.dense(address, (self.rows,), np.dtype(np.int64))

    @property
    def _table(self) -> DeviceMatrix:
        return cast(DeviceMatrix, self._handle.laid_out())

    def dequantize(self, shape: tuple[int, ...], axes: tuple[int, ...], dtype: np.dtype) -> Any:
        """An id that the table lacks gives NaN, since a check would stall the stream."""
        space, dense = self._space_now(), View.dense(0, shape, dtype)
        with runtime.using(self.device):
            if space.stream != self._space.stream:
                runtime.wait_for(self._space.stream, space.stream)
            memory = space.keep(prod(shape) * dtype.itemsize)
            self._table.pick(self._ids, dense.at(memory[1]), space.stream)
            if space.stream != self._space.stream:  # on which the ids' memory will be reused
                runtime.wait_for(space.stream, self._space.stream)
            return runtime.new_array(*dense.transpose(axes)[1:4], space.stream, memory)

    def _rows_of_table(self) -> np.ndarray:
        rows, count = np.empty(self.rows, np.int64), self._table.rows
        with runtime.using(self.device):
            runtime.synchronize(self._space.stream)
            runtime.download(self._ids.address, rows)
        if (strays := rows[(rows < 0) | (rows >= count)]).size:
            raise IndexError(f"index {strays[0]} is out of bounds for axis 0 with size {count}")
        return rows

    def settled(self) -> Storage:
        return self._table.gathered(self._rows_of_table())

    def read(self, rows: np.ndarray) -> Band:
        return self._table.read(self._rows_of_table()[rows])

    def like(self, scheme: Scheme, rows: int, columns: int) -> Storage:
        return self._table.like(scheme, rows, columns)

    def write(self, first_row: int, band: Band) -> None:
        raise NotImplementedError("These rows are their table's.")
