"""Arrays in a GPU's memory, as the launchers see them, whichever library owns them."""

from math import prod
from typing import NamedTuple

import numpy as np


class View(NamedTuple):
    """`strides` are in bytes. `device` is a name such as "cuda:0", or None if unknown."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype
    device: str | None = None
    writable: bool = True

    @staticmethod
    def dense(address: int, shape: tuple[int, ...], dtype: np.dtype) -> "View":
        return View(address, shape, dense_strides(shape, dtype.itemsize), dtype)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def is_dense(self) -> bool:
        """Whether the elements follow one another in row-major order."""
        step = self.dtype.itemsize
        for size, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if size != 1 and stride != step:
                return False
            step *= size
        return True

    def transpose(self, axes: tuple[int, ...]) -> "View":
        shape, strides = (tuple(row[axis] for axis in axes) for row in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    def swapaxes(self, first: int, second: int) -> "View":
        axes = list(range(len(self.shape)))
        axes[first], axes[second] = axes[second], axes[first]
        return self.transpose(tuple(axes))


def dense_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    strides = []
    for size in shape[::-1]:
        strides.append(itemsize)
        itemsize *= size
    return tuple(strides[::-1])
