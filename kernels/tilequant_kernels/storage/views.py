"""Arrays as the launchers see them: an address and a layout, whichever library owns them."""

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

    def is_dense(self, dtype: np.dtype) -> bool:
        """Whether it is a contiguous array of `dtype`."""
        steps = zip(
            self.shape, self.strides, dense_strides(self.shape, dtype.itemsize), strict=True
        )
        return self.dtype == dtype and all(size < 2 or step == dense for size, step, dense in steps)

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

    def at(self, address: int) -> "View":
        """Another array that is laid out alike."""
        return View(address, self.shape, self.strides, self.dtype, self.device)

    def reach(self) -> tuple[int, int]:
        """The range of bytes that the elements lie in, counted from `address`."""
        spans = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        below, above = sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans)
        return below, above + self.dtype.itemsize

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


class Operands(NamedTuple):
    """How a product's arrays are laid out. Later calls bring other arrays, laid out alike.

    x, out      rows of the GEMM. Their last axes are K and N, unless the weights are a vector.
    bias        (N,) or (matrices, N), for the epilogue
    addend      a bias that runs along M, repeated to the shape of `out`. It excludes `bias`.
    table       a grouped product's routes or ends
    may_alias   whether `out` is the caller's, and so may overlap the inputs
    norm        the weight of an RMS norm of `x`
    gates, residual  shaped like `out`: what the epilogue multiplies by, and then adds
    """

    x: View
    out: View
    bias: View | None = None
    addend: View | None = None
    table: View | None = None
    may_alias: bool = False
    norm: View | None = None
    gates: View | None = None
    residual: View | None = None
