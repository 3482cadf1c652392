"""A `ColumnOrder` whose tables are on a GPU too, so that arrays there are reordered there."""

from typing import Any

import numpy as np

from tilequant_kernels.cuda.runtime.current import runtime
from tilequant_kernels.cuda.runtime.strided_copy import copy
from tilequant_kernels.cuda.runtime.views import View
from tilequant_kernels.cuda.runtime.workspace import Workspace
from tilequant_kernels.layout.target import Device
from tilequant_kernels.storage.column_permutation import ColumnOrder, ReorderedProduct


class DeviceOrder(ColumnOrder):
    def __init__(self, columns: np.ndarray, gpu: Device) -> None:
        super().__init__(columns)
        tables, self.gpu = np.array([self.columns, self.places]), gpu
        with runtime.using(gpu.name):
            self._tables = runtime.allocate(tables.nbytes)
            runtime.upload(tables, self._tables.address)
            runtime.synchronize()

    def sorted(self, source: View, space: Workspace) -> View:
        """A copy in scratch, with the last axis in the stored order."""
        target = _twin(source, space)
        copy(self.gpu, source, target, space.stream, None, self._tables.address)
        return target

    def restore(self, source: View, target: View, stream: int, addend: View | None = None) -> None:
        copy(self.gpu, source, target, stream, addend, self._tables.address + self.columns.nbytes)

    def restored(self, values: Any, axes: tuple[int, ...]) -> Any:
        source = View.dense(_address_of(values), values.shape, values.dtype)
        with runtime.using(self.gpu.name):
            out = runtime.new_array(*source.transpose(axes)[1:4])
            self.restore(source, source._replace(address=_address_of(out)), 0)
            runtime.synchronize()
        return out

    def around(self, product: Any, transposed: bool) -> ReorderedProduct:
        return _DeviceReorderedProduct(product, self, transposed)


class _DeviceReorderedProduct(ReorderedProduct):
    _order: DeviceOrder

    def __call__(
        self, x: View, bias: Any, out: View, space: Workspace, *table: Any, addend: Any = None
    ) -> None:
        order, scratch = self._order, space.sibling()
        with runtime.using(order.gpu.name), scratch:
            if not self._across:
                self._product(order.sorted(x, scratch), bias, out, space, *table, addend=addend)
                return
            sums = _twin(out, scratch)
            self._product(x, bias and order.sorted(bias, scratch), sums, space, *table)
            order.restore(sums, out, space.stream, addend)

    def in_place(self, x: View, out: View) -> None:
        return None  # it always needs scratch


def _twin(view: View, space: Workspace) -> View:
    return View.dense(space.take(view.size * view.dtype.itemsize), view.shape, view.dtype)


def _address_of(array: Any) -> int:
    return array.__cuda_array_interface__["data"][0]
