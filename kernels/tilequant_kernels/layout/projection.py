"""Projections: how an operand's logical coordinates become indices into its buffer."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from numbers import Integral
from typing import Any

from .axes import Axis, shown


def _require_count(what: str, value: object) -> None:
    if not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{what} must be an integer of 1 or more, but got {value!r}.")


@dataclass(frozen=True)
class DynamicScale:
    """A coefficient that arrives at launch, and is at most `max`.

    >>> print(AxisMap.of((M, DynamicScale(4))))
    (<=4)*M
    """

    max: int

    def __post_init__(self) -> None:
        _require_count("A dynamic scale's max", self.max)

    def __str__(self) -> str:
        return f"(<={self.max})"


@dataclass(frozen=True)
class DynamicOffset:
    """An offset that arrives at launch.

    >>> print(AxisMap.of(M).shifted(DynamicOffset()))
    M + ?
    """

    def __str__(self) -> str:
        return "?"


@dataclass(frozen=True)
class DynamicDivisor:
    """A divisor that arrives at launch, and is at least `min`.

    >>> print(AxisMap.of(M).divided(DynamicDivisor(2)))
    (M) // (>=2)
    """

    min: int

    def __post_init__(self) -> None:
        _require_count("A dynamic divisor's min", self.min)

    def __str__(self) -> str:
        return f"(>={self.min})"


Scale = int | DynamicScale
Term = tuple[Axis, Scale]


def scale_bound(scale: Scale) -> int:
    return scale.max if isinstance(scale, DynamicScale) else scale


@dataclass(frozen=True)
class AxisMap:
    """`index = (sum(scale * coordinate) + offset) // divisor`, for one dimension of a buffer.

    >>> window = AxisMap.of((M, 4), (N, 2)).shifted(-3)
    >>> print(window.divided(2), AxisMap(window.terms, divisor=2).reduced(), sep=", ")
    2*M + N - 2, 2*M + N
    >>> quarter, at = window.divided(4), {M: 2, N: 3}
    >>> quarter.is_rational, quarter.divisor_bound, quarter.numerator(at), quarter.index(at)
    (True, 4, 11, 2)
    >>> window.axes == (M, N), window.is_identity, AxisMap.of(M).is_identity
    (True, False, True)
    >>> blocks = AxisMap.of((KB, 32), KI)
    >>> blocks.is_disjoint, blocks.partition({KI: 32}).is_disjoint
    (False, True)
    """

    terms: tuple[Term, ...] = ()
    offset: int | DynamicOffset = 0
    divisor: int | DynamicDivisor = 1
    is_partition: bool = False

    def __post_init__(self) -> None:
        try:
            terms = tuple((operator.index(axis), scale) for axis, scale in self.terms)
        except (TypeError, ValueError):
            raise TypeError(f"Terms are (axis, scale) pairs, but got {self.terms!r}.") from None
        vars(self).update(terms=terms)
        if len(set(self.axes)) < len(self.axes):
            raise ValueError(f"A map names each axis once, but got {self}.")
        for _, scale in self.terms:
            _require_count("A scale", scale_bound(scale))
        _require_count("A divisor", self.divisor_bound)
        if not isinstance(self.offset, Integral | DynamicOffset):
            raise ValueError(f"An offset is an integer or dynamic, but got {self.offset!r}.")
        if self.is_identity:  # it partitions its dimension already, so declaring it adds nothing
            vars(self).update(is_partition=False)

    @staticmethod
    def of(*terms: Term | Axis) -> AxisMap:
        """A sum of (axis, scale) terms. An axis alone has scale 1; no terms broadcast."""
        return AxisMap(tuple(term if isinstance(term, tuple) else (term, 1) for term in terms))

    def shifted(self, offset: int | DynamicOffset) -> AxisMap:
        """This map with an offset, such as a convolution's negated padding."""
        if self.offset != 0 or self.divisor != 1:
            raise ValueError(f"A map is shifted at most once, before it is divided: {self}.")
        return replace(self, offset=offset, is_partition=False)

    def divided(self, divisor: int | DynamicDivisor) -> AxisMap:
        """This map with a divisor, cancelled if it can be."""
        if self.divisor != 1:
            raise ValueError(f"A map is divided at most once: {self}.")
        return replace(self, divisor=divisor, is_partition=False).reduced()

    def reduced(self) -> AxisMap:
        """With a static divisor cancelled, if it divides every scale. None cancels in part."""
        divisor, offset = self.divisor, self.offset
        if isinstance(divisor, DynamicDivisor) or isinstance(offset, DynamicOffset):
            return self
        if any(isinstance(scale, DynamicScale) or scale % divisor for _, scale in self.terms):
            return self
        terms = tuple((axis, scale_bound(scale) // divisor) for axis, scale in self.terms)
        return replace(self, terms=terms, offset=offset // divisor, divisor=1)

    def partition(self, extents: Mapping[Axis, Any]) -> AxisMap:
        """Declare that the terms are the digits of one number, as in `32*KB + KI`."""
        later = [extents.get(axis, 0) for axis in self.axes[1:]]
        if not all(isinstance(extent, Integral) for extent in later):
            raise ValueError(f"{self} needs static extents to be a partition: {dict(extents)}.")
        digits = tuple((axis, prod(later[at:])) for at, axis in enumerate(self.axes))
        if self.terms != digits or self.offset != 0 or self.divisor != 1 or not digits:
            raise ValueError(
                f"{self} is no partition of {dict(extents)}: each scale must be the product of "
                "the later extents, with no offset or divisor."
            )
        return replace(self, is_partition=True)

    @property
    def axes(self) -> tuple[Axis, ...]:
        """The axes of the terms, in order."""
        return tuple(axis for axis, _ in self.terms)

    @property
    def divisor_bound(self) -> int:
        """The least that the divisor can be."""
        return self.divisor.min if isinstance(self.divisor, DynamicDivisor) else self.divisor

    @property
    def is_rational(self) -> bool:
        """Whether a divisor remains."""
        return self.divisor != 1

    @property
    def is_identity(self) -> bool:
        """Whether the index is one axis's coordinate."""
        is_plain = self.offset == 0 and self.divisor == 1
        return is_plain and [scale for _, scale in self.terms] == [1]

    @property
    def is_disjoint(self) -> bool:
        """Whether no two coordinates are known to share an index."""
        return self.is_partition or self.is_identity

    def numerator(self, coordinates: Mapping[Axis, Any]) -> Any:
        """What is divided. Coordinates may be arrays, and absent ones are zero."""
        parts = self.offset, self.divisor, *(scale for _, scale in self.terms)
        if not all(isinstance(part, Integral) for part in parts):
            raise ValueError(f"{self} has dynamic parts. Give them values with Projection.bind.")
        products: list[Any] = [scale * coordinates.get(axis, 0) for axis, scale in self.terms]
        return sum([self.offset, *products])

    def index(self, coordinates: Mapping[Axis, Any], residue: int = 0) -> Any:
        """The buffer's index for these coordinates. A stage gives its `residue`."""
        return (self.numerator(coordinates) + residue) // self.divisor

    def __str__(self) -> str:
        parts = [
            shown(axis) if scale == 1 else f"{scale}*{shown(axis)}" for axis, scale in self.terms
        ]
        text = " + ".join(parts + [str(self.offset)] * (self.offset != 0 or not parts))
        text = text.replace("+ -", "- ")
        return f"({text}) // {self.divisor}" if self.is_rational else text


@dataclass(frozen=True)
class Projection:
    """An operand's logical axes, the last one vectorized, and a map for each buffer dimension.

    Dynamic values arrive in two arrays. The unsigned one has each dimension's scales and then its
    divisor. The signed one has the offsets.

    >>> blocks = AxisMap.of((KB, 32), KI).partition({KI: 32})
    >>> print(Projection((N, KB, KI), (AxisMap.of(N), blocks)).scales_per(KB))
    (N, KB) -> [N, KB]
    >>> print(Projection.direct((N, K)))
    (N, K) -> [N, K]
    >>> window = AxisMap.of((M, DynamicScale(4)), N).shifted(DynamicOffset())
    >>> late = Projection((M, N), (window.divided(DynamicDivisor(2)),))
    >>> late.scale_slot(0, M), late.scale_slot(0, N), late.divisor_slot(0), late.offset_slot(0)
    (0, None, 1, 0)
    >>> print(*late.bind(unsigned=[3, 2], signed=[-1]))
    (3*M + N - 1) // 2
    >>> late.validate(4)  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    ValueError: Vectors of 4 need the last map to be the identity of the last axis, ...
    """

    axes: tuple[Axis, ...]
    maps: tuple[AxisMap, ...]

    def __post_init__(self) -> None:
        maps = tuple(self.maps)
        if not all(isinstance(map, AxisMap) for map in maps):
            raise TypeError(f"Each map is an AxisMap, such as AxisMap.of(M), but got {maps}.")
        vars(self).update(axes=tuple(self.axes), maps=tuple(map.reduced() for map in maps))
        used = {axis for map in self.maps for axis in map.axes}
        if len(set(self.axes)) < len(self.axes) or not used <= set(self.axes):
            raise ValueError(f"{self} must list each axis that its maps use, and list it once.")

    @staticmethod
    def direct(axes: Iterable[Axis]) -> Projection:
        """An identity map for each. A repeated axis means tiled storage, coarsest digit first."""
        listed = tuple(axes)
        return Projection(tuple(dict.fromkeys(listed)), tuple(map(AxisMap.of, listed)))

    def scales_per(self, block: Axis) -> Projection:
        """The projection of scales that are constant over the terms finer than `block`."""
        holders = [map for map in self.maps if block in map.axes[:-1] and map.is_disjoint]
        if not holders:
            raise ValueError(f"{self} has no disjoint map with a term after {shown(block)}.")
        kept = holders[0].axes.index(block) + 1
        unit = scale_bound(holders[0].terms[kept - 1][1])
        terms = tuple((axis, scale_bound(scale) // unit) for axis, scale in holders[0].terms[:kept])
        return Projection(
            tuple(axis for axis in self.axes if axis not in holders[0].axes[kept:]),
            tuple(AxisMap(terms, is_partition=True) if m is holders[0] else m for m in self.maps),
        )

    def _unsigned(self) -> list[tuple[int, Axis | None]]:
        """The (dimension, axis) of each slot. A divisor's axis is None."""
        parts = (
            ((dimension, axis), part)
            for dimension, map in enumerate(self.maps)
            for axis, part in (*map.terms, (None, map.divisor))
        )
        return [key for key, part in parts if isinstance(part, DynamicScale | DynamicDivisor)]

    def _signed(self) -> list[int]:
        return [at for at, map in enumerate(self.maps) if isinstance(map.offset, DynamicOffset)]

    def scale_slot(self, dimension: int, axis: Axis) -> int | None:
        """A scale's place in the unsigned array, or None if it is static."""
        return _slot(self._unsigned(), (dimension, axis))

    def divisor_slot(self, dimension: int) -> int | None:
        """A divisor's place in the unsigned array, or None if it is static."""
        return _slot(self._unsigned(), (dimension, None))

    def offset_slot(self, dimension: int) -> int | None:
        """An offset's place in the signed array, or None if it is static."""
        return _slot(self._signed(), dimension)

    def bind(self, unsigned: Sequence[int] = (), signed: Sequence[int] = ()) -> tuple[AxisMap, ...]:
        """The maps with their slots filled, ready to evaluate. They are not reduced again."""
        counts = len(self._unsigned()), len(self._signed())
        if (len(unsigned), len(signed)) != counts:
            raise ValueError(f"{self} takes {counts[0]} unsigned and {counts[1]} signed values.")
        counted, offsets = iter(unsigned), iter(signed)

        def value(part: Any) -> int:
            if not isinstance(part, DynamicScale | DynamicDivisor):
                return next(offsets) if isinstance(part, DynamicOffset) else part
            given = next(counted)
            if not (
                1 <= given <= part.max if isinstance(part, DynamicScale) else given >= part.min
            ):
                raise ValueError(f"{given} is outside the bound {part} that {self} declares.")
            return given

        return tuple(
            AxisMap(tuple((a, value(s)) for a, s in m.terms), value(m.offset), value(m.divisor))
            for m in self.maps
        )

    def validate(self, vector_size: int = 1) -> None:
        """Refuse a projection that a kernel could not read in vectors of this size."""
        _require_count("A vector size", vector_size)
        if all(map.is_identity for map in self.maps):
            return
        if not self.axes:
            raise ValueError(f"{self} has no logical axes.")
        last = self.maps[-1]
        if vector_size > 1 and not (last.is_disjoint and last.axes[-1] == self.axes[-1]):
            raise ValueError(
                f"Vectors of {vector_size} need the last map to be the identity of the last axis, "
                f"or a partition that ends in it, but got {self}."
            )
        used = [axis for map in self.maps for axis in map.axes]
        if len(set(used)) < len(used):
            raise ValueError(f"An axis appears in two maps of {self}.")

    def __str__(self) -> str:
        return f"({', '.join(map(shown, self.axes))}) -> [{', '.join(map(str, self.maps))}]"


def _slot(keys: list, key: object) -> int | None:
    return keys.index(key) if key in keys else None
