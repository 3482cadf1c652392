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
from tilequant_kernels.cpu.storage.layout import QUAD
from tilequant_kernels.jit.params import Address
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.fields import Field
from tilequant_kernels.planning.conv_windows import NO_WINDOW, Window, window_walker

from .loops import finisher
from .m_blocks import Segment
from .microkernel_f32 import FloatTiles
from .params import NO_PRODUCT, Product
from .planning import STAGE_COLUMNS, TASK_ROWS

CELL_BYTES = 4 * STRAND
_CELL_AND_PIXEL = CELL_BYTES + 64  # keeps every stage aligned to a cache line
_AHEAD = 6  # pixels
STAGE_TAPS = 9  # a 3 by 3 window in one stage


class Convolving(NamedTuple):
    """Task `i` takes every `tasks`-th tile from `i`, with the `i`-th of the stages at `records`."""

    product: Product
    window: Window
    tiles: int
    tasks: int


class _Room(NamedTuple):
    """A task's scratch, on its stack."""

    stage: Address  # the decoded weights of some taps
    partials: Address  # the sums so far
    rows: Address  # for each pixel, the address of its first cell
    order: Address  # for each pixel, its row of the result


NO_CONVOLVING = Convolving(NO_PRODUCT, NO_WINDOW, 0, 0)
_corner, _input_pixel, _output_pixel, _first_cell, _tap_cell = window_walker(inline, load)
_Cell = Vec(float32, STRAND)


def stage_bytes(window: Window) -> int:
    """The cells, and after them the input pixel that each holds."""
    return window.cells * _CELL_AND_PIXEL


@inline
def _fill_cells(job: Convolving, cells: Address, channel: int) -> None:
    window, x = job.window, job.product.x
    for cell in range(window.cells):
        pixel = load(int64, cells + window.cells * CELL_BYTES + 8 * cell)
        target = cells + cell * CELL_BYTES
        source = x + 4 * (pixel * window.channels + channel)
        for at in unroll(3):  # the same channels of a later pixel on this line
            prefetch(source + 4 * _AHEAD * window.channels + 64 * at)
        if pixel >= 0 and channel + STRAND <= window.channels:
            store(load(_Cell, source), target)
        else:
            store(zeros(_Cell), target)
            if pixel >= 0:
                copy_bytes(target, source, 4 * (window.channels - channel))


@inline
def _prefetch_outputs(job: Product, order: Address, rows: int, column: int, lanes: int) -> None:
    """A patch's lines of output are too short and scattered for the hardware to foresee."""
    for row in range(rows):
        target = job.out + 4 * (load(int64, order + 8 * row) * job.n + column)
        for at in range(0, 4 * lanes + 1, 64):
            prefetch(target + at)


def convolve(scheme: Scheme, field: Field, isa: Isa) -> Task:
    lanes, height, line_bytes = isa.panel_rows, isa.float32.staged, 4 * isa.panel_rows
    fill_panel = FloatTiles(scheme, field, isa).stager()
    finish = finisher(bool(scheme.outer), isa)
    Sums, Line, tap_bytes = Vec(float32, lanes, height), Vec(float32, lanes), STRAND * line_bytes
    Stage = Vec(uint8, STAGE_TAPS * tap_bytes)
    Partials, Rows = Vec(uint8, 4 * TASK_ROWS * STAGE_COLUMNS), Vec(uint8, 8 * TASK_ROWS)

    @inline
    def tile(window: Window, stage: Address, rows: Address, taps: tuple, channels: int) -> Tile:
        total = zeros(Sums)
        for tap in range(taps[0], taps[1]):
            offset, line = _tap_cell(window, tap) * CELL_BYTES, stage
            for _ in range((min(channels, STRAND) + QUAD - 1) // QUAD):
                for column in unroll(QUAD):
                    weights = load(Line, line + column * line_bytes)
                    total = add_outer_listed(total, weights, rows, offset + 4 * column)
                # Otherwise LLVM steps every row's address, and runs out of registers.
                offset, line = opaque(offset + 4 * QUAD), line + QUAD * line_bytes
            stage += tap_bytes
        return total

    @inline
    def multiply_stage(
        job: Convolving, room: _Room, panel: Cursor, step: int, taps: Cursor
    ) -> None:
        """Add one step of some taps to every strip's sums for a panel: (first, which after it)."""
        product, window, (stage, partials, rows, order) = job.product, job.window, room
        strips, number = (window.pixels + height - 1) // height, panel[0] + panel[1]
        segment, channels = (
            Segment(0, window.pixels, 0, 0, 0, 0, 0, 0),
            window.channels - step * STRAND,
        )
        for strip in range(strips):
            if channels <= STRAND:
                _prefetch_outputs(
                    product, order + 8 * height * strip, height, number * lanes, lanes
                )
            sums = tile(window, stage, rows + 8 * height * strip, taps, channels)
            partial = partials + (panel[1] * strips + strip) * height * line_bytes
            if step or taps[0]:
                sums += load(Sums, partial, line_bytes)
            store(sums, partial, line_bytes)
            if channels <= STRAND and taps[1] == window.taps:
                finish(product, segment, order, partial, (strip * height, height), number)

    @routine
    def convolve_patch(
        job: Convolving, cells: Address, patch: int, first: int, panels: int
    ) -> None:
        weights, window, corner = job.product.weights, job.window, _corner(job.window, patch)
        room = _Room(scratch(Stage), scratch(Partials), scratch(Rows), scratch(Rows))
        for cell in range(window.cells):
            store(_input_pixel(window, corner, cell), cells + window.cells * CELL_BYTES + 8 * cell)
        for pixel in range((window.pixels + height - 1) // height * height):
            store(cells + _first_cell(window, pixel) * CELL_BYTES, room.rows + 8 * pixel)
            store(_output_pixel(window, corner, pixel), room.order + 8 * pixel)

        steps = weights.steps // window.taps
        for step in range(steps):
            _fill_cells(job, cells, step * STRAND)
            for start in range(0, window.taps, STAGE_TAPS):
                stop = min(start + STAGE_TAPS, window.taps)
                for panel in range(panels):
                    for tap in range(start, stop):
                        target = room.stage + (tap - start) * tap_bytes
                        fill_panel(weights, first + panel, tap * steps + step, 1, target)
                    multiply_stage(job, room, (first, panel), step, (start, stop))

    @inline
    def task(job: Convolving, number: int) -> None:
        product, panels = job.product, (job.product.n + lanes - 1) // lanes
        cells = product.records + number * job.window.cells * _CELL_AND_PIXEL
        for index in range(number, job.tiles, job.tasks):
            patch, across = divmod(index, product.segment_tasks)
            first = across * product.task_panels
            convolve_patch(job, cells, patch, first, min(product.task_panels, panels - first))

    return task
