"""The convolution's loop nest: the staged product, with `x` read from a compacted stage.

For 32 channels at a time, a task copies its patch's input pixels into a stage that stays in
cache, and decodes those channels of each tap. The micro-kernel finds each row of `x` through
an address, so a strip may wrap round the patch's lines.
"""

from typing import NamedTuple

from numba.types import float32, int64, uint8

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
    scratch,
    store,
    zeros,
)
from tilequant_kernels.cpu.storage.layout import K_PACK
from tilequant_kernels.jit.params import Address
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.fields import Field
from tilequant_kernels.planning.conv_windows import NO_IM2COL, Im2col, im2col_walker

from .loops import finisher
from .m_blocks import MBlock
from .microkernel_f32 import FloatKernels
from .params import NO_GEMM_PARAMS, GemmParams
from .planning import MC, NC

CELL_BYTES = 4 * STRAND
_CELL_AND_PIXEL = CELL_BYTES + 64  # keeps every stage aligned to a cache line
_AHEAD = 6  # pixels
STAGE_TAPS = 9  # a 3 by 3 window in one stage


class ConvParams(NamedTuple):
    """Task `i` takes every `tasks`-th tile from `i`, with the `i`-th of the stages at
    `x_blocks`."""

    product: GemmParams
    im2col: Im2col
    tiles: int
    tasks: int


class _Room(NamedTuple):
    """A task's scratch, on its stack."""

    stage: Address  # the decoded weights of some taps
    partials: Address  # the sums so far
    rows: Address  # for each pixel, the address of its first cell
    order: Address  # for each pixel, its row of the result


NO_CONV_PARAMS = ConvParams(NO_GEMM_PARAMS, NO_IM2COL, 0, 0)
_corner, _input_pixel, _output_pixel, _first_cell, _tap_cell = im2col_walker(inline, load)
_Cell = Vec(float32, STRAND)


def stage_bytes(im2col: Im2col) -> int:
    """The cells, and after them the input pixel that each holds."""
    return im2col.cells * _CELL_AND_PIXEL


@inline
def _fill_cells(params: ConvParams, cells: Address, channel: int) -> None:
    im2col, x = params.im2col, params.product.x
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
    """A patch's lines of output are too short and scattered for the hardware to foresee."""
    for row in range(rows):
        target = params.out + 4 * (load(int64, order + 8 * row) * params.n + column)
        for at in range(0, 4 * nr + 1, 64):
            prefetch(target + at)


def convolve(scheme: Scheme, field: Field, isa: Isa) -> Task:
    nr, height, line_bytes = isa.nr, isa.float32.staged, 4 * isa.nr
    fill_panel = FloatKernels(scheme, field, isa).stager()
    finish = finisher(bool(scheme.channel_scales), isa)
    Sums, Line, tap_bytes = Vec(float32, nr, height), Vec(float32, nr), STRAND * line_bytes
    Stage = Vec(uint8, STAGE_TAPS * tap_bytes)
    Partials, Rows = Vec(uint8, 4 * MC * NC), Vec(uint8, 8 * MC)

    @inline
    def tile(im2col: Im2col, stage: Address, rows: Address, taps: tuple, channels: int) -> Tile:
        total = zeros(Sums)
        for tap in range(taps[0], taps[1]):
            offset, line = _tap_cell(im2col, tap) * CELL_BYTES, stage
            for _ in range((min(channels, STRAND) + K_PACK - 1) // K_PACK):
                for column in unroll(K_PACK):
                    weights = load(Line, line + column * line_bytes)
                    total = add_outer_listed(total, weights, rows, offset + 4 * column)
                # Otherwise LLVM steps every row's address, and runs out of registers.
                offset, line = opaque(offset + 4 * K_PACK), line + K_PACK * line_bytes
            stage += tap_bytes
        return total

    @inline
    def multiply_stage(
        params: ConvParams, room: _Room, panel: Cursor, step: int, taps: Cursor
    ) -> None:
        """Add one step of some taps to every strip's sums for a panel: (first, which after it)."""
        product, im2col, (stage, partials, rows, order) = params.product, params.im2col, room
        x_panels, number = (im2col.pixels + height - 1) // height, panel[0] + panel[1]
        m_block, channels = (
            MBlock(0, im2col.pixels, 0, 0, 0, 0, 0, 0),
            im2col.channels - step * STRAND,
        )
        for x_panel in range(x_panels):
            if channels <= STRAND:
                _prefetch_outputs(product, order + 8 * height * x_panel, height, number * nr, nr)
            sums = tile(im2col, stage, rows + 8 * height * x_panel, taps, channels)
            partial = partials + (panel[1] * x_panels + x_panel) * height * line_bytes
            if step or taps[0]:
                sums += load(Sums, partial, line_bytes)
            store(sums, partial, line_bytes)
            if channels <= STRAND and taps[1] == im2col.taps:
                finish(product, m_block, order, partial, (x_panel * height, height), number)

    @routine
    def convolve_tile(
        params: ConvParams, cells: Address, out_tile: int, first: int, panels: int
    ) -> None:
        weights, im2col, corner = (
            params.product.weights,
            params.im2col,
            _corner(params.im2col, out_tile),
        )
        room = _Room(scratch(Stage), scratch(Partials), scratch(Rows), scratch(Rows))
        for cell in range(im2col.cells):
            store(_input_pixel(im2col, corner, cell), cells + im2col.cells * CELL_BYTES + 8 * cell)
        for pixel in range((im2col.pixels + height - 1) // height * height):
            store(cells + _first_cell(im2col, pixel) * CELL_BYTES, room.rows + 8 * pixel)
            store(_output_pixel(im2col, corner, pixel), room.order + 8 * pixel)

        steps = weights.steps // im2col.taps
        for step in range(steps):
            _fill_cells(params, cells, step * STRAND)
            for start in range(0, im2col.taps, STAGE_TAPS):
                stop = min(start + STAGE_TAPS, im2col.taps)
                for panel in range(panels):
                    for tap in range(start, stop):
                        target = room.stage + (tap - start) * tap_bytes
                        fill_panel(weights, first + panel, tap * steps + step, 1, target)
                    multiply_stage(params, room, (first, panel), step, (start, stop))

    @inline
    def task(params: ConvParams, number: int) -> None:
        product, panels = params.product, (params.product.n + nr - 1) // nr
        cells = product.x_blocks + number * params.im2col.cells * _CELL_AND_PIXEL
        for index in range(number, params.tiles, params.tasks):
            out_tile, n_block = divmod(index, product.n_blocks)
            first = n_block * product.task_panels
            convolve_tile(params, cells, out_tile, first, min(product.task_panels, panels - first))

    return task
