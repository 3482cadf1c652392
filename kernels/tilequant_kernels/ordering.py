"""Weights whose blocks are scattered over K, as GPTQ's are with `desc_act`.

Their columns are stored sorted into blocks, so the kernels need no change: `x` is put in the same
order on its way in, or for a sum across the blocks, the result is put back on its way out.
"""

from typing import Any

import numpy as np

from .cuda.views import View
from .cuda.workspace import Workspace
from .layout.target import Device


class ColumnOrder:
    """Stored column `j` is the tensor's column `columns[j]`, and `places` is the inverse."""

    def __init__(self, columns: np.ndarray, device: Device) -> None:
        tables = np.array([columns, np.argsort(columns)], np.int32)
        (self.columns, self.places), self._device = tables, device
        if device.backend != "cpu":
            from .cuda.runtime import runtime

            with runtime.using(device.name):
                self._tables = runtime.allocate(tables.nbytes)
                runtime.upload(tables, self._tables.address)
                runtime.synchronize()

    def sorted(self, source: View, space: Workspace) -> View:
        """A copy in scratch, with the last axis in the stored order."""
        address = space.take(source.size * source.dtype.itemsize)
        target = View.dense(address, source.shape, source.dtype)
        self._copy(source, target, space.stream, None, self._tables.address)
        return target

    def restore(self, source: View, target: View, stream: int, addend: View | None = None) -> None:
        self._copy(source, target, stream, addend, self._tables.address + self.columns.nbytes)

    def _copy(self, *arguments: Any) -> None:
        from .cuda.copying import copy

        with self.context():
            copy(self._device, *arguments)

    def context(self) -> Any:
        from .cuda.runtime import runtime

        return runtime.using(self._device.name)

    def restored(self, values: Any, axes: tuple[int, ...]) -> Any:
        """Dense values in the stored order, as a new array that is also transposed to `axes`."""
        if self._device.backend == "cpu":
            return values.take(self.places, axis=-1).transpose(axes)
        from .cuda.runtime import runtime

        source = View.dense(values.__cuda_array_interface__["data"][0], values.shape, values.dtype)
        with self.context():
            out = runtime.new_array(*source.transpose(axes)[1:4])
            self.restore(
                source, source._replace(address=out.__cuda_array_interface__["data"][0]), 0
            )
            runtime.synchronize()
        return out


class ReorderedProduct:
    """Wraps a product that is bound to the stored columns, and is called as it is."""

    def __init__(self, product: Any, order: ColumnOrder, across: bool) -> None:
        self._product, self._order, self._across = product, order, across

    def from_host(self, x: np.ndarray, bias: Any, out: np.ndarray, *table: Any) -> None:
        columns, places = self._order.columns, self._order.places
        if not self._across:
            self._product.from_host(x.take(columns, axis=-1), bias, out, *table)
            return
        sums, bias = np.empty_like(out), None if bias is None else bias.take(columns, axis=-1)
        self._product.from_host(x, bias, sums, *table)
        sums.take(places, axis=-1, out=out, mode="clip")  # which needs no buffer

    def __call__(
        self, x: View, bias: Any, out: View, space: Workspace, *table: Any, addend: Any = None
    ) -> None:
        order, scratch = self._order, space.sibling()
        with order.context(), scratch:
            if not self._across:
                self._product(order.sorted(x, scratch), bias, out, space, *table, addend=addend)
                return
            sums = View.dense(scratch.take(out.size * out.dtype.itemsize), out.shape, out.dtype)
            self._product(x, bias and order.sorted(bias, scratch), sums, space, *table)
            order.restore(sums, out, space.stream, addend)

    def in_place(self, x: View, out: View) -> None:
        return None  # it always needs scratch
