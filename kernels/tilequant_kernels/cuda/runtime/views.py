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

    def row_pitch(self, width: int) -> int | None:
        """The bytes between rows of `width` elements, if rows are dense and evenly spaced."""
        axes = [
            (size, step) for size, step in zip(self.shape, self.strides, strict=True) if size > 1
        ]
        if width > 1 and axes.pop()[1] != self.dtype.itemsize:
            return None
        pitch = expected = axes[-1][1] if axes else -(-width * self.dtype.itemsize // 16) * 16
        for size, step in axes[::-1]:
            if step != expected:
                return None
            expected *= size
        return pitch if pitch >= width * self.dtype.itemsize else None

    def overlaps(self, other: "View") -> bool:
        """Whether the ranges of addresses meet."""
        (start, stop), (other_start, other_stop) = self._bounds(), other._bounds()
        return start < other_stop and other_start < stop

    def _bounds(self) -> tuple[int, int]:
        start, stop = self.address, self.address + self.dtype.itemsize
        for size, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                start += (size - 1) * stride
            else:
                stop += (size - 1) * stride
        return start, stop

    def over_rows(self, shape: tuple[int, ...]) -> "View":
        """Repeated to `shape` along new axes, which go before the last."""
        repeats = (0,) * (len(shape) - len(self.shape))
        return self._replace(shape=shape, strides=(*self.strides[:-1], *repeats, self.strides[-1]))

    def item(self, index: int) -> "View":
        address = self.address + index * self.strides[0]
        return self._replace(address=address, shape=self.shape[1:], strides=self.strides[1:])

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
