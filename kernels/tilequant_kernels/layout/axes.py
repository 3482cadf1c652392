"""Axis labels, spaces of labelled extents, and their partition into nested tiles."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Literal

from .counting import ceil_div

Axis = int

M, N, K = 0, 1, 2  # output rows, output columns, contraction
GROUP = 3
KB, KI, NB, NI, MB, MI = range(16, 22)  # a block of each axis, and the position inside it
SLOT, EXPERT = 22, 23

_BLOCKED = {M: (MB, MI), N: (NB, NI), K: (KB, KI)}
_NAMES = {
    M: "M", N: "N", K: "K", KB: "KB", KI: "KI", MB: "MB", MI: "MI", NB: "NB", NI: "NI",
    SLOT: "SLOT", EXPERT: "EXPERT",
}  # fmt: skip


def batch_axis(index: int) -> Axis:
    """The label of a batch dimension, outermost first.

    >>> batch_axis(0) == GROUP
    True
    """
    if not 0 <= index < KB - GROUP:
        raise ValueError(f"Batch axes are numbered 0 to {KB - GROUP - 1}, but got {index}.")
    return GROUP + index


def blocked(axis: Axis) -> tuple[Axis, Axis]:
    """The (block, inner) pair that M, N or K splits into.

    >>> blocked(K) == (KB, KI)
    True
    """
    if axis not in _BLOCKED:
        raise ValueError(f"Only M, N and K split into blocks, but got {shown(axis)}.")
    return _BLOCKED[axis]


def axis_name(axis: Axis) -> str:
    """The name of a label. Batch axes have none.

    >>> axis_name(KB)
    'KB'
    """
    if axis not in _NAMES:
        raise ValueError(f"Axis {axis} has no name. Named axes are {', '.join(_NAMES.values())}.")
    return _NAMES[axis]


def labels(space: Space) -> list[tuple[Axis, str]]:
    """The named axes of `space`, in their conventional order.

    >>> labels(Space((K, 64), (GROUP, 2), (M, 8)))
    [(0, 'M'), (2, 'K')]
    """
    return [(axis, name) for axis, name in _NAMES.items() if axis in space]


def shown(axis: Axis) -> str:
    return _NAMES.get(axis, f"a{axis}")


@dataclass(frozen=True)
class Dynamic:
    """An extent that is known only at launch. Its size never affects equality.

    >>> Dynamic(8) == Dynamic(9), Space((M, Dynamic(8))).size(M)
    (True, 8)
    """

    size: int | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        return "?"


Extent = int | Dynamic


class Space(Mapping[Axis, Extent]):
    """An ordered mapping from distinct axes to extents.

    >>> space = Space((M, 500), (K, 1)).merge(Space((K, Dynamic(64)), (N, 8)))
    >>> space, space.size(K), space.contracted(Space((M, 500), (N, 8))) == (K,)
    (Space(M=500, K=?, N=8), 64, True)
    """

    def __init__(self, *extents: tuple[Axis, Extent]) -> None:
        self._extents = dict(extents)
        if len(self._extents) != len(extents):
            raise ValueError(f"A space names each axis once, but got {extents}.")
        if any(not isinstance(extent, Dynamic) and extent < 0 for extent in self.values()):
            raise ValueError(f"Extents cannot be negative, but got {self}.")

    def __getitem__(self, axis: Axis) -> Extent:
        return self._extents[axis]

    def __iter__(self) -> Iterator[Axis]:
        return iter(self._extents)

    def __len__(self) -> int:
        return len(self._extents)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Space) and list(self.items()) == list(other.items())

    def __hash__(self) -> int:
        return hash(tuple(self.items()))

    def __repr__(self) -> str:
        return f"Space({', '.join(f'{shown(axis)}={size}' for axis, size in self.items())})"

    def size(self, axis: Axis) -> int:
        """The extent at launch."""
        extent = self[axis]
        size = extent.size if isinstance(extent, Dynamic) else extent
        if size is None:
            raise ValueError(f"Axis {shown(axis)} of {self} has no size yet. Give Dynamic one.")
        return size

    def merge(self, other: Space) -> Space:
        """Both spaces' axes. Extent 1 yields to any other, and static yields to dynamic."""
        merged = dict(self)
        for axis, theirs in other.items():
            ours = merged.setdefault(axis, theirs)
            if isinstance(ours, Dynamic) or theirs in (1, ours):
                continue
            if ours != 1 and not isinstance(theirs, Dynamic):
                raise ValueError(f"Axis {shown(axis)} has extents {ours} and {theirs}.")
            merged[axis] = theirs
        return Space(*merged.items())

    def contracted(self, output: Space) -> tuple[Axis, ...]:
        """The axes that a product over this space sums away to give `output`."""
        return tuple(axis for axis in self if axis not in output)


@dataclass(frozen=True)
class Cut:
    """One level of a partitioning. Axes absent from `tile` stay whole.

    >>> Cut("task", "spread", Space((M, 128))).tile
    Space(M=128)
    """

    name: str
    mode: Literal["loop", "spread"]
    tile: Space


@dataclass(frozen=True)
class Partitioning:
    """A space cut into nested tiles, outermost cut first. Partial tiles count.

    >>> tasks = Cut("task", "spread", Space((M, 128)))
    >>> steps = Cut("step", "loop", Space((K, 32)))
    >>> nest = Partitioning(Space((M, 500), (K, 4096)), (tasks, steps))
    >>> nest.workers, nest.tile(1), nest.count(1, K), nest.tile(2)
    (4, Space(M=128, K=4096), 128, Space(M=128, K=32))
    """

    space: Space
    cuts: tuple[Cut, ...]

    def tile(self, depth: int) -> Space:
        """The extents that remain after the first `depth` cuts."""
        extents = dict(self.space)
        for cut in self.cuts[:depth]:
            extents.update(cut.tile)
        return Space(*extents.items())

    def count(self, depth: int, axis: Axis) -> int:
        """The tiles along `axis` that cut number `depth` makes of one enclosing tile."""
        tile = self.cuts[depth].tile
        return ceil_div(self.tile(depth).size(axis), tile.size(axis)) if axis in tile else 1

    @property
    def workers(self) -> int:
        """The tiles of the outermost cut: tasks on a CPU, work tiles on a GPU."""
        return prod(self.count(0, axis) for axis in self.space)

    def __str__(self) -> str:
        rows = [["level", "mode", *map(shown, self.space)]]
        for depth, cut in reversed(list(enumerate(self.cuts))):
            rows.append([cut.name, cut.mode, *(self._cell(depth, axis) for axis in self.space)])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def _cell(self, depth: int, axis: Axis) -> str:
        unknown = axis in self.cuts[depth].tile and isinstance(self.tile(depth)[axis], Dynamic)
        return f"{'?' if unknown else self.count(depth, axis)} x {self.tile(depth + 1)[axis]}"
