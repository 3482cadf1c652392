"""Compaction: the smallest regular stage that holds every cell that a tile reads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import gcd, prod
from numbers import Integral
from typing import Any

from .axes import Axis, shown
from .counting import ceil_div
from .projection import AxisMap, DynamicScale, Projection, scale_bound


@dataclass(frozen=True)
class Compaction:
    """Cell `c` of the stage holds source index `origin + step * c`, in each dimension.

    `projection` addresses the stage with coordinates that count from the tile's first.

    >>> O, R, C = 0, 1, 2
    >>> strided = Projection((O, R, C), (AxisMap.of((O, 2), (R, 2)), AxisMap.of(C)))
    >>> stage = Compaction.of(strided, 4, {O: 8, R: 3, C: 16})
    >>> stage.steps, stage.is_dense, stage.extents, stage.line_extents(4), stage.cells(4)
    ((2, 1), False, (10, 16), (10, 4), 40)
    >>> Compaction.origins(strided.maps, {O: 8, R: 0, C: 32})
    [(16, 0), (32, 0)]
    """

    steps: tuple[int, ...]
    extents: tuple[int, ...]
    projection: Projection

    @staticmethod
    def of(projection: Projection, vector_size: int, tile: Mapping[Axis, Any]) -> Compaction:
        """For a tile with these extents, read in vectors of `vector_size`."""
        for axis in projection.axes:
            if not isinstance(tile.get(axis), Integral) or tile[axis] < 1:
                raise ValueError(f"The tile needs a static extent of 1 or more for {shown(axis)}.")
        sizes = {axis: int(tile[axis]) for axis in projection.axes}
        compacted = [_compact(map, sizes) for map in projection.maps]
        stage = Projection(projection.axes, tuple(map for _, _, map in compacted))
        stage.validate(vector_size)
        steps, extents = tuple(row[0] for row in compacted), tuple(row[1] for row in compacted)
        return Compaction(steps, extents, stage)

    @property
    def is_dense(self) -> bool:
        """Whether the stage skips nothing. Irregular gaps stay in it, as padding."""
        return all(step == 1 for step in self.steps)

    def line_extents(self, vector_size: int) -> tuple[int, ...]:
        """The extents, with the last counted in lines."""
        if vector_size < 1 or self.steps[-1:] != (1,):
            raise ValueError(f"Lines of {vector_size} need a last step of 1, not {self.steps}.")
        return (*self.extents[:-1], ceil_div(self.extents[-1], vector_size))

    def cells(self, vector_size: int) -> int:
        """The stage's size, in lines."""
        return prod(self.line_extents(vector_size))

    @staticmethod
    def origins(source: Sequence[AxisMap], first: Mapping[Axis, int]) -> list[tuple[int, int]]:
        """Each dimension's (origin, residue), for bound maps and a tile's first coordinates.

        Reads of a rational stage add the residue before they divide.
        """
        return [divmod(map.numerator(first), map.divisor_bound) for map in source]


def _compact(source: AxisMap, tile: Mapping[Axis, int]) -> tuple[int, int, AxisMap]:
    """One dimension's step, extent and map."""
    # Without the offset, a divisor that a dynamic one held back may cancel.
    map = replace(source, offset=0, is_partition=False).reduced()
    moving = [scale for axis, scale in map.terms if tile[axis] > 1]
    if map.is_rational:  # the ceiling covers any starting residue
        return 1, 1 + ceil_div(_reach(map, tile), map.divisor_bound), map
    is_known = not any(isinstance(scale, DynamicScale) for scale in moving)
    step = gcd(*(scale_bound(scale) for scale in moving)) if moving and is_known else 1
    terms = tuple(
        (axis, scale if isinstance(scale, DynamicScale) else scale // step if tile[axis] > 1 else 1)
        for axis, scale in map.terms
    )
    return step, 1 + _reach(AxisMap(terms), tile), AxisMap(terms)


def _reach(map: AxisMap, tile: Mapping[Axis, int]) -> int:
    return sum((tile[axis] - 1) * scale_bound(scale) for axis, scale in map.terms)
