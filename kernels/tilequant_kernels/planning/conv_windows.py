"""A convolution as an implicit GEMM: output pixels are its rows, and filter taps cut its K.

The output is cut into tiles. A kernel copies each tile's input into a compacted stage, once. A
*cell* is one pixel of that stage. Three small im2col tables, the same for every tile, then say
where each pixel and tap reads.
"""

import functools
import itertools
from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.layout.compaction import Compaction
from tilequant_kernels.layout.counting import ceil_div, round_up
from tilequant_kernels.layout.projection import AxisMap, Projection

RANK = 4  # the batch, then three spatial axes. Absent ones have extent 1.
OUTPUT, TAP, CHANNEL = range(32, 32 + RANK), range(40, 40 + RANK), 48  # axis labels
Extents = tuple[int, ...]


class Convolution(NamedTuple):
    """Each field but `channels` has `RANK` entries. The batch is an axis with a window of one."""

    input: Extents
    window: Extents
    stride: Extents
    padding: Extents
    dilation: Extents
    channels: int

    @property
    def output(self) -> Extents:
        return tuple(
            (size + 2 * padding - dilation * (window - 1) - 1) // stride + 1
            for size, window, stride, padding, dilation in zip(*self[:5], strict=True)
        )

    @property
    def taps(self) -> int:
        return prod(self.window)

    @property
    def padded_channels(self) -> int:
        """The columns that each tap takes in the filter matrix."""
        return round_up(self.channels, STRAND)

    @property
    def projection(self) -> Projection:
        maps = (
            AxisMap.of((output, stride), (tap, dilation)).shifted(-padding)
            for output, tap, stride, padding, dilation in zip(OUTPUT, TAP, *self[2:5], strict=True)
        )
        return Projection((*OUTPUT, *TAP, CHANNEL), (*maps, AxisMap.of(CHANNEL)))

    def compaction(self, out_tile: Extents) -> Compaction:
        tile = dict(zip((*OUTPUT, *TAP, CHANNEL), (*out_tile, *self.window, STRAND), strict=True))
        return Compaction.of(self.projection, STRAND, tile)

    def cells(self, out_tile: Extents) -> int:
        """The pixels of an output tile's stage."""
        return self.compaction(out_tile).cells(STRAND)

    def out_tiles(self, out_tile: Extents) -> int:
        return prod(map(ceil_div, self.output, out_tile))


@functools.lru_cache(maxsize=1024)
def best_out_tile(
    conv: Convolution, capacity: int, multiple: int, most_cells: int
) -> Extents | None:
    """The output tile of at most `capacity` pixels that wastes least, if any one's stage fits.

    Kernels compute whole multiples of `multiple` pixels.
    """

    def even_cuts(size: int) -> set[int]:
        return {ceil_div(size, ceil_div(size, most)) for most in range(1, capacity + 1)}

    options = [sorted(even_cuts(max(size, 1))) for size in conv.output]
    # A stage's extent along one axis does not depend on the others.
    extents = {cut: conv.compaction((cut,) * RANK).extents for cut in set().union(*options)}
    out_tiles: list[Extents] = [()]
    for cuts in options:
        out_tiles = [
            (*head, cut) for head in out_tiles for cut in cuts if prod(head) * cut <= capacity
        ]

    def cells(out_tile: Extents) -> int:
        return prod(extents[cut][axis] for axis, cut in enumerate(out_tile))

    def cost(out_tile: Extents) -> tuple[int, int]:
        # Decoding the weights costs each tile about as much as 16 more pixels.
        work = (round_up(prod(out_tile), multiple) + 16) * conv.taps + cells(out_tile)
        return conv.out_tiles(out_tile) * work, -out_tile[-1]

    return min(
        (out_tile for out_tile in out_tiles if cells(out_tile) <= most_cells),
        key=cost,
        default=None,
    )


class Im2col(NamedTuple):
    """A convolution as kernels see it. `counts` is the output tiles along each axis.

    The tables are int32:

    cell_table   [cells, RANK]: each cell's input coordinates, less those of its output tile
    pixel_table  [pixels, RANK + 1]: each output pixel's place in its tile, then its first cell
    tap_table    [taps]: how many cells further each tap reads
    """

    input: Extents
    output: Extents
    out_tile: Extents
    counts: Extents
    stride: Extents
    channels: int
    taps: int
    pixels: int
    cells: int
    cell_table: int
    pixel_table: int
    tap_table: int


NO_IM2COL = Im2col._make([(0,) * RANK] * 5 + [0] * 7)


def im2col_tables(conv: Convolution, out_tile: Extents) -> np.ndarray:
    """The three tables, end to end."""
    compaction = conv.compaction(out_tile)
    extents, maps = compaction.extents[:RANK], compaction.projection.maps[:RANK]

    def grid(shape: Extents) -> np.ndarray:
        return np.indices(shape).reshape(RANK, -1)

    def cell_of(axes: range, coordinates: np.ndarray) -> np.ndarray:
        at = dict(zip(axes, coordinates, strict=True))
        return np.ravel_multi_index(tuple(map.index(at) for map in maps), extents)

    origins = [origin for origin, _ in Compaction.origins(conv.projection.maps[:RANK], {})]
    cells = grid(extents).T * compaction.steps[:RANK] + origins
    pixels = np.column_stack([grid(out_tile).T, cell_of(OUTPUT, grid(out_tile))])
    return np.concatenate([cells.flat, pixels.flat, cell_of(TAP, grid(conv.window))]).astype(
        np.int32
    )


def im2col_at(conv: Convolution, out_tile: Extents, tables: int) -> Im2col:
    """Given the address of `im2col_tables`."""
    cells = conv.cells(out_tile)
    pixels = prod(out_tile)
    counts = tuple(map(ceil_div, conv.output, out_tile))
    sizes = 4 * RANK * cells, 4 * (RANK + 1) * pixels
    first, second, third = itertools.accumulate(sizes, initial=tables)
    return Im2col(
        conv.input, conv.output, out_tile, counts, conv.stride,
        conv.channels, conv.taps, pixels, cells, first, second, third,
    )  # fmt: skip


class Walker(NamedTuple):
    """Device functions of an `Im2col`. Pixels are flat indices, or -1 where there is none.

    corner(im2col, tile number)          the output tile's first coordinates
    input_pixel(im2col, corner, cell)    what a cell of the stage holds
    output_pixel(im2col, corner, pixel)  where a pixel of the tile goes
    first_cell(im2col, pixel)            where its first tap reads; past the tile, cell 0
    tap_cell(im2col, tap)                how many cells further that tap reads
    """

    corner: Callable[..., Any]
    input_pixel: Callable[..., int]
    output_pixel: Callable[..., int]
    first_cell: Callable[..., int]
    tap_cell: Callable[..., int]


def im2col_walker(jit: Callable, load: Callable) -> Walker:
    from tilequant_kernels.jit.casts import i32, i64, u32
    from tilequant_kernels.jit.unroll import unroll

    @jit
    def corner(im2col: Im2col, number: int) -> Extents:
        rest, column = divmod(u32(number), u32(im2col.counts[3]))
        rest, row = divmod(u32(rest), u32(im2col.counts[2]))
        image, plane = divmod(u32(rest), u32(im2col.counts[1]))
        a, b, c, d = im2col.out_tile
        return i32(i64(image) * a), i32(i64(plane) * b), i32(i64(row) * c), i32(i64(column) * d)

    @jit
    def input_pixel(im2col: Im2col, corner: Extents, cell: int) -> int:
        pixel, is_inside = 0, True
        for axis in unroll(RANK):
            offset = load(np.int32, im2col.cell_table + 4 * (RANK * cell + axis))
            at = i32(corner[axis] * im2col.stride[axis] + offset)
            pixel = pixel * im2col.input[axis] + i64(at)
            is_inside &= (at >= 0) & (at < i32(im2col.input[axis]))
        return pixel if is_inside else -1

    @jit
    def output_pixel(im2col: Im2col, corner: Extents, index: int) -> int:
        if index >= im2col.pixels:
            return -1
        pixel, is_inside = 0, True
        for axis in unroll(RANK):
            at = i32(
                corner[axis] + load(np.int32, im2col.pixel_table + 4 * ((RANK + 1) * index + axis))
            )
            pixel = pixel * im2col.output[axis] + i64(at)
            is_inside &= at < i32(im2col.output[axis])
        return pixel if is_inside else -1

    @jit
    def first_cell(im2col: Im2col, index: int) -> int:
        row = index if index < im2col.pixels else 0
        return load(np.int32, im2col.pixel_table + 4 * ((RANK + 1) * row + RANK))

    tap_cell = jit(lambda im2col, tap: load(np.int32, im2col.tap_table + 4 * tap))
    return Walker(corner, input_pixel, output_pixel, first_cell, tap_cell)
