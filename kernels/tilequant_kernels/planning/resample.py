"""Resampling as a rational projection. Every size is dynamic, so one kernel serves them all.

Along an axis of `size` inputs and `count` outputs, output `O` reads `(size*O) // count` for the
nearest pixel. For a linear blend it reads `(2*size*O + 2*count*R + size - count) // (2*count)`
for R = 0 and 1: the pixels on each side of its centre, weighted by the remainder.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tilequant_kernels.layout.compaction import Compaction
from tilequant_kernels.layout.projection import (
    AxisMap,
    DynamicDivisor,
    DynamicOffset,
    DynamicScale,
    Projection,
)

SPATIAL = 3
OUTPUT, SIDE = range(32, 32 + SPATIAL), range(40, 40 + SPATIAL)  # axis labels
Extents = tuple[int, ...]


def _projection(sizes: Extents, counts: Extents) -> Projection:
    """Its bounds are as tight as these sizes allow, which makes stages small."""
    maps = (
        AxisMap.of((output, DynamicScale(2 * size)), (side, DynamicScale(2 * count)))
        .shifted(DynamicOffset())
        .divided(DynamicDivisor(2 * count))
        for output, side, size, count in zip(OUTPUT, SIDE, sizes, counts, strict=True)
    )
    return Projection((*OUTPUT, *SIDE), tuple(maps))


class Resizing(NamedTuple):
    """From `sizes` to `counts`, each of three spatial extents."""

    sizes: Extents
    counts: Extents
    is_linear: bool

    @property
    def maps(self) -> tuple[AxisMap, ...]:
        pairs = list(zip(self.sizes, self.counts, strict=True))
        unsigned = [value for size, count in pairs for value in (2 * size, 2 * count, 2 * count)]
        signed = [(size - count) * self.is_linear for size, count in pairs]
        return _projection(self.sizes, self.counts).bind(unsigned, signed)

    def stage(self, axis: int, first: int, count: int) -> range:
        """The inputs along `axis` that `count` outputs from `first` read."""
        tile = dict.fromkeys(OUTPUT, count) | dict.fromkeys(SIDE, 1 + self.is_linear)
        extent = Compaction.of(_projection(self.sizes, self.counts), 1, tile).extents[axis]
        origin, _ = Compaction.origins(self.maps, {OUTPUT[axis]: first})[axis]
        return range(max(origin, 0), min(origin + extent, self.sizes[axis]))

    def params(self, images: int, channels: int, x: int, out: int, kind: int = 0) -> "Resampling":
        maps = self.maps
        return Resampling(
            self.sizes,
            self.counts,
            tuple(
                map.numerator({axis: 1}) - map.numerator({})
                for axis, map in zip(OUTPUT, maps, strict=True)
            ),
            tuple(map.numerator({}) for map in maps),
            tuple(map.divisor_bound for map in maps),
            int(self.is_linear),
            images * int(np.prod(self.counts)),
            channels,
            x,
            out,
            kind,
        )


class Resampling(NamedTuple):
    """`x` is [images, *sizes, channels] and `out` is [images, *counts, channels], both dense."""

    sizes: Extents
    counts: Extents
    scales: Extents
    offsets: Extents
    divisors: Extents
    is_linear: int
    pixels: int
    channels: int
    x: int
    out: int
    kind: int


NO_RESAMPLING = Resampling._make([(0,) * SPATIAL] * 5 + [0] * 6)


def corner_finder(jit: Callable) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Make `place(params, pixel)`, and `corner(place, index)`: an input pixel and its weight.

    An output has eight corners. Those of weight zero must be skipped, or they would spread NaN.
    """
    zero, one = np.float32(0), np.float32(1)

    @jit
    def along(
        params: Resampling, axis: int, output: int, stride: int
    ) -> tuple[int, int, np.float32]:
        """The first input's offset, the step to the second, and the second's weight."""
        numerator = max(params.scales[axis] * output + params.offsets[axis], 0)
        index, remainder = divmod(numerator, params.divisors[axis])
        blends = params.is_linear and index + 1 < params.sizes[axis]
        weight = np.float32(remainder) / np.float32(params.divisors[axis]) if blends else zero
        return index * stride, stride, weight

    @jit
    def place(params: Resampling, pixel: int) -> tuple:
        rest, column = divmod(pixel, params.counts[2])
        rest, row = divmod(rest, params.counts[1])
        image, plane = divmod(rest, params.counts[0])
        line, sheet = params.sizes[2], params.sizes[2] * params.sizes[1]
        axes = (
            along(params, 0, plane, sheet),
            along(params, 1, row, line),
            along(params, 2, column, 1),
        )
        return image * sheet * params.sizes[0], axes

    @jit
    def corner(place: tuple, index: int) -> tuple[int, np.float32]:
        pixel, weight = place[0], one
        for axis in range(SPATIAL):
            first, step, share = place[1][axis]
            is_second = index >> axis & 1
            pixel = pixel + first + step * is_second
            weight = weight * (share if is_second else one - share)
        return pixel, weight

    return place, corner
