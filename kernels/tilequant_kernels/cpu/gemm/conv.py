"""The convolution's loop nest: an implicit GEMM, whose rows of `x` are read from a compacted stage.

For 32 channels at a time, a task copies the input of its output tile into cells that stay in cache,
and decodes those channels of each filter tap. The micro-kernel finds each row of `x` through a
table of addresses, so the MR pixels of a panel need not lie on one line of the image.
"""

from typing import NamedTuple

from numba.types import float32, int64

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import STRAND, Cursor
from tilequant_kernels.cpu.intrinsics.isa import Isa
from tilequant_kernels.cpu.intrinsics.njit import Task, inline, routine
from tilequant_kernels.cpu.intrinsics.primitives import Tile, Vec
from tilequant_kernels.cpu.intrinsics.vec import (
    add_outer_listed,
    copy_bytes,
    load,
    opaque,
    prefetch,
    store,
    zeros,
)
from tilequant_kernels.cpu.storage.layout import K_PACK
from tilequant_kernels.jit.params import Address
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.axes import K
from tilequant_kernels.layout.fields import Field
from tilequant_kernels.planning.conv_windows import NO_IM2COL, Im2col, im2col_walker

from .epilogue import epilogue
from .m_blocks import MBlock
from .microkernel_f32 import FloatKernels
from .params import NO_GEMM_PARAMS, GemmParams
from .partial_sums import SUMS_BYTES, accumulator
from .planning import MC

CELL_BYTES = 4 * STRAND
_CELL_AND_PIXEL = CELL_BYTES + 64  # memory for an int64, rounded up so that stages stay aligned
_AHEAD = 6  # how many pixels ahead the input is prefetched
STAGE_TAPS = 9  # so that a 3 by 3 filter is decoded in one go

# The offsets of these in a task's scratch.
_ROWS = SUMS_BYTES  # for each pixel, the address of its first cell
_ORDER = _ROWS + 8 * MC  # for each pixel, its row of the result
_STAGE = _ORDER + 8 * MC  # the decoded weights of some taps


class ConvParams(NamedTuple):
    """Task `i` takes every `tasks`-th tile from `i`, with the `i`-th stage at `gemm.x_blocks`."""

    im2col: Im2col
    tiles: int
    tasks: int
    gemm: GemmParams


NO_CONV_PARAMS = ConvParams(NO_IM2COL, 0, 0, NO_GEMM_PARAMS)
_corner, _input_pixel, _output_pixel, _first_cell, _tap_cell = im2col_walker(inline, load)
_Cell = Vec(float32, STRAND)


def stage_bytes(im2col: Im2col) -> int:
    """The cells, and after them the input pixel that each holds."""
    return im2col.cells * _CELL_AND_PIXEL


@inline
def _fill_cells(params: ConvParams, cells: Address, channel: int) -> None:
    im2col, x = params.im2col, params.gemm.x
    for cell in range(im2col.cells):
        pixel = load(int64, cells + im2col.cells * CELL_BYTES + 8 * cell)
        target = cells + cell * CELL_BYTES
        source = x + 4 * (pixel * im2col.channels + channel)
        for at in unroll(3):  # the same channels of a later pixel on this line
            prefetch(source + 4 * _AHEAD * im2col.channels + 64 * at)
        if pixel >= 0 and channel + STRAND <= im2col.channels:
            store(load(_Cell, source), target)
        else:
            store(zeros(_Cell), target)
            if pixel >= 0:
                copy_bytes(target, source, 4 * (im2col.channels - channel))


@inline
def _prefetch_outputs(params: GemmParams, order: Address, rows: int, column: int, nr: int) -> None:
    """An output tile's lines are too short and scattered for the hardware to prefetch."""
    for row in range(rows):
        target = params.out + 4 * (load(int64, order + 8 * row) * params.n + column)
        for at in range(0, 4 * nr + 1, 64):
            prefetch(target + at)


def convolve(scheme: Scheme, field: Field, isa: Isa, mr: int) -> Task:
    nr, line_bytes = isa.nr, 4 * isa.nr
    fill_panel = FloatKernels(scheme, field, isa, mr).stager()
    finish = epilogue(scheme, K, nr)
    Sums, Line, tap_bytes = Vec(float32, nr, mr), Vec(float32, nr), STRAND * line_bytes
    accumulate = accumulator(nr, mr)

    @inline
    def tile(im2col: Im2col, stage: Address, rows: Address, taps: tuple, channels: int) -> Tile:
        total = zeros(Sums)
        for tap in range(taps[0], taps[1]):
            offset, line = _tap_cell(im2col, tap) * CELL_BYTES, stage
            for _ in range((min(channels, STRAND) + K_PACK - 1) // K_PACK):
                for column in unroll(K_PACK):
                    weights = load(Line, line + column * line_bytes)
                    total = add_outer_listed(total, weights, rows, offset + 4 * column)
                # Without `opaque`, LLVM keeps a pointer for every row, and runs out of registers.
                offset, line = opaque(offset + 4 * K_PACK), line + K_PACK * line_bytes
            stage += tap_bytes
        return total

    @inline
    def multiply_stage(
        params: ConvParams, scratch: Address, panel: Cursor, step: int, taps: Cursor
    ) -> None:
        """Add 32 channels of some taps to one weight panel's sums, for every panel of pixels.

        `panel` is (the task's first, how far after it), and `taps` is (first, limit).
        """
        gemm, im2col, rows, order = params.gemm, params.im2col, scratch + _ROWS, scratch + _ORDER
        x_panels, number = (im2col.pixels + mr - 1) // mr, panel[0] + panel[1]
        m_block = MBlock(0, im2col.pixels, 0, 0, 0, 0, 0, 0, 0)
        channels = im2col.channels - step * STRAND
        stages = (im2col.taps + STAGE_TAPS - 1) // STAGE_TAPS
        done = step * stages + taps[0] // STAGE_TAPS
        passes = (im2col.channels + STRAND - 1) // STRAND * stages
        for x_panel in range(x_panels):
            if channels <= STRAND:
                _prefetch_outputs(gemm, order + 8 * mr * x_panel, mr, number * nr, nr)
            sums = tile(im2col, scratch + _STAGE, rows + 8 * mr * x_panel, taps, channels)
            lines = accumulate(sums, scratch, panel[1] * x_panels + x_panel, done, passes)
            if done + 1 == passes:
                finish(gemm, m_block, order, lines, (x_panel * mr, mr), number)

    @routine
    def convolve_tile(
        params: ConvParams, cells: Address, out_tile: int, first: int, panels: int, scratch: Address
    ) -> None:
        weights, im2col = params.gemm.weights, params.im2col
        corner = _corner(im2col, out_tile)
        for cell in range(im2col.cells):
            store(_input_pixel(im2col, corner, cell), cells + im2col.cells * CELL_BYTES + 8 * cell)
        for pixel in range((im2col.pixels + mr - 1) // mr * mr):
            store(cells + _first_cell(im2col, pixel) * CELL_BYTES, scratch + _ROWS + 8 * pixel)
            store(_output_pixel(im2col, corner, pixel), scratch + _ORDER + 8 * pixel)

        steps = weights.steps // im2col.taps
        for step in range(steps):
            _fill_cells(params, cells, step * STRAND)
            for start in range(0, im2col.taps, STAGE_TAPS):
                stop = min(start + STAGE_TAPS, im2col.taps)
                for panel in range(panels):
                    for tap in range(start, stop):
                        target = scratch + _STAGE + (tap - start) * tap_bytes
                        fill_panel(weights, first + panel, tap * steps + step, 1, target)
                    multiply_stage(params, scratch, (first, panel), step, (start, stop))

    @inline
    def task(params: ConvParams, number: int, scratch: Address) -> None:
        gemm, panels = params.gemm, (params.gemm.n + nr - 1) // nr
        cells = gemm.x_blocks + number * params.im2col.cells * _CELL_AND_PIXEL
        for index in range(number, params.tiles, params.tasks):
            out_tile, n_block = divmod(index, gemm.n_blocks)
            first = n_block * gemm.task_panels
            width = min(gemm.task_panels, panels - first)
            convolve_tile(params, cells, out_tile, first, width, scratch)

    return task
