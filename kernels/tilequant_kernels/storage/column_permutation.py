"""Weights whose scale groups are scattered over K, as GPTQ's are with `desc_act`.

Their columns are stored sorted into groups, so the kernels need no change. `x` is permuted alike
on its way in. For a transposed product, the result is permuted back on its way out.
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
