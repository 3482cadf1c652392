"""A `ColumnOrder` whose tables are on a GPU too, so that arrays there are permuted there."""

from typing import Any

import numpy as np

from tilequant_kernels.cuda.runtime.current import runtime
from tilequant_kernels.cuda.runtime.strided_copy import copy
from tilequant_kernels.layout.target import Device
from tilequant_kernels.storage.column_permutation import ColumnOrder
from tilequant_kernels.storage.views import View


class DeviceOrder(ColumnOrder):
    """`columns_at` and `places_at` are the addresses of the two int32 tables."""

    def __init__(self, columns: np.ndarray, gpu: Device) -> None:
        super().__init__(columns)
        tables, self.gpu = np.array([self.columns, self.places]), gpu
        with runtime.using(gpu.name):
            self._tables = runtime.allocate(tables.nbytes)
            runtime.upload(tables, self._tables.address)
            runtime.synchronize()
        self.columns_at = self._tables.address
        self.places_at = self.columns_at + self.columns.nbytes

    def restored(self, values: Any, axes: tuple[int, ...]) -> Any:
        source = View.dense(_address_of(values), values.shape, values.dtype)
        with runtime.using(self.gpu.name):
            out = runtime.new_array(*source.transpose(axes)[1:4])
            copy(self.gpu, source, source.at(_address_of(out)), 0, picks=self.places_at)
            runtime.synchronize()
        return out


def _address_of(array: Any) -> int:
    return array.__cuda_array_interface__["data"][0]
