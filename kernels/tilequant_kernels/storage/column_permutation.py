"""Weights whose blocks are scattered over K, as GPTQ's are with `desc_act`.

Their columns are stored sorted into blocks, so the kernels need no change: `x` is put in the same
order on its way in, or for a sum across the blocks, the result is put back on its way out.
"""

from typing import Any

import numpy as np


class ColumnOrder:
    """Stored column `j` is the tensor's column `columns[j]`, and `places` is the inverse."""

    def __init__(self, columns: np.ndarray) -> None:
        self.columns, self.places = np.array([columns, np.argsort(columns)], np.int32)

    def restored(self, values: Any, axes: tuple[int, ...]) -> Any:
        """Dense values in the stored order, as a new array that is also transposed to `axes`."""
        return values.take(self.places, axis=-1).transpose(axes)

    def around(self, product: Any, transposed: bool) -> "ReorderedProduct":
        return ReorderedProduct(product, self, transposed)


class ReorderedProduct:
    """Wraps a product that is bound to the stored columns, and is called as it is."""

    def __init__(self, product: Any, order: ColumnOrder, transposed: bool) -> None:
        self._product, self._order, self._across = product, order, transposed

    def from_host(self, x: np.ndarray, bias: Any, out: np.ndarray, *table: Any) -> None:
        columns, places = self._order.columns, self._order.places
        if not self._across:
            self._product.from_host(x.take(columns, axis=-1), bias, out, *table)
            return
        sums, bias = np.empty_like(out), None if bias is None else bias.take(columns, axis=-1)
        self._product.from_host(x, bias, sums, *table)
        sums.take(places, axis=-1, out=out, mode="clip")  # which needs no buffer
