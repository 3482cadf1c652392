"""Facts: what can be said of a quantized tensor without its data."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from .format import Format
from .presets import as_format


@dataclass(frozen=True, init=False, repr=False)
class BlockQuantFact:
    """A format and a shape. Blocks run along the last axis, and rows follow one another.

    >>> fact = BlockQuantFact("q4_0", (2, 64, 128))
    >>> fact, fact.num_groups, fact.m, fact.k, fact.nbytes, fact.group_bytes(1)
    (Q4_0([2, 64, 128]), 2, 128, 128, 9216, slice(4608, 9216, None))
    """

    format: Format
    shape: tuple[int, ...]

    def __init__(self, format: str | Format, shape: Sequence[int]) -> None:
        format = as_format("BlockQuantFact", format)
        vars(self).update(format=format, shape=checked_shape("BlockQuantFact", format, shape))

    @property
    def num_groups(self) -> int:
        """The number of matrices in the stack."""
        return prod(self.shape[:-2])

    @property
    def m(self) -> int:
        """The rows of all groups together."""
        return prod(self.shape[:-1])

    @property
    def k(self) -> int:
        """The length of a row."""
        return self.shape[-1]

    @property
    def nbytes(self) -> int:
        """The size of the codes and scales."""
        return self.format._nbytes(self.shape)

    def group_bytes(self, group: int) -> slice:
        """Where one matrix lies in an interleaved format's bytes."""
        if not self.format.layout or not 0 <= group < self.num_groups:
            raise ValueError(f"{self} has no interleaved group {group}.")
        size = self.nbytes // self.num_groups
        return slice(group * size, (group + 1) * size)

    def _require_nbytes(self, op: str, nbytes: int) -> None:
        if nbytes != self.nbytes:
            raise ValueError(
                f"{op}: {self.format} of shape {self.shape} takes {self.nbytes} bytes, but got "
                f"{nbytes}. Check the format, and give the shape in values, rows first."
            )

    def __repr__(self) -> str:
        name = self.format.name
        return f"{name if '(' in name else name.upper()}({list(self.shape)})"


def fact_for(op: str, format: str | Format, shape: Sequence[int]) -> BlockQuantFact:
    """A fact whose refusals name the public call `op`."""
    format = as_format(op, format)
    return BlockQuantFact(format, checked_shape(op, format, shape))


def checked_shape(op: str, format: Format, shape: Sequence[int] | int) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, [shape] if isinstance(shape, int) else shape))
    except TypeError:
        raise TypeError(f"{op}: a shape is a tuple of integers, but got {shape!r}.") from None
    if not sizes or min(sizes) < 0:
        raise ValueError(
            f"{op}: a quantized tensor needs at least one axis and no negative ones, but got "
            f"shape {sizes}. Weights are usually (N, K)."
        )
    if format.layout and (missing := -sizes[-1] % format.layout.values):
        raise ValueError(
            f"{op}: {format} needs rows that are a multiple of {format.layout.values} long, but "
            f"shape {sizes} has rows of {sizes[-1]}. Pad the last axis to {sizes[-1] + missing}, "
            "or choose a format that takes any length, such as int4, int8 or mxfp4."
        )
    return sizes
