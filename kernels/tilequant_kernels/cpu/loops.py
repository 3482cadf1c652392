"""The loop nests around the micro-kernels. A task is a block of rows times a block of panels.

Tasks own disjoint outputs and never split K, so the thread count cannot change a result.
"""

from collections.abc import Callable

from numba.types import float32, uint8

from ..layout.fields import Field
from ..layout.scheme import Scheme
from ..strands import STRAND
from ..unroll import unroll
from .activations import Product, Record
from .isa import ByteLevels, Dot, Isa
from .jit import Task, inline, routine
from .microkernels import FloatTiles, TileKernel, int8_tiles
from .tiles import STAGE_COLUMNS, STAGE_DEPTH, TASK_ROWS
from .vec import Tile, Vec, copy_bytes, load, row_of, scratch, store


def _finisher(scheme: Scheme, isa: Isa, height: int) -> Callable[..., None]:
    """Make `finish(job, sums, row, panel)`: apply outer scales and bias, and store what exists."""
    lanes, has_outer = isa.panel_rows, bool(scheme.outer)
    Line = Vec(float32, lanes)

    @inline
    def finish(job: Product, sums: Tile, row: int, panel: int) -> None:
        n, column = job.weights.rows, panel * lanes
        if has_outer:
            sums *= load(Line, job.weights.outer + 4 * column)
        if job.bias:
            sums += load(Line, job.bias + 4 * column)
        target = job.out + 4 * (row * n + column)
        if column + lanes <= n:
            store(sums, target, 4 * n)
            return
        line = scratch(Line)
        for index in unroll(height):
            store(row_of(sums, index), line)
            copy_bytes(target + 4 * n * index, line, 4 * (n - column))

    return finish


def _fused_strip(
    scheme: Scheme,
    isa: Isa,
    record_bytes: int,
    tile_of: Callable[[int], TileKernel],
    heights: tuple[int, ...],
) -> Callable[..., None]:
    """Make `cover(job, first, height, done, panel)` for the rows of a strip after `done`.

    It takes tiles of `heights[0]` rows while they fit, and hands the rest to the next height.
    """
    tile_rows = heights[0]
    tile, finish = tile_of(tile_rows), _finisher(scheme, isa, tile_rows)
    if heights[1:]:
        cover_rest = _fused_strip(scheme, isa, record_bytes, tile_of, heights[1:])
    else:
        cover_rest = inline(lambda job, first, height, done, panel: None)

    @inline
    def cover(job: Product, first: int, height: int, done: int, panel: int) -> None:
        strip = job.records + first * job.weights.steps * record_bytes
        while done + tile_rows <= height:
            sums = tile(job.weights, panel, strip + done * record_bytes, height * record_bytes)
            finish(job, sums, first + done, panel)
            done += tile_rows
        cover_rest(job, first, height, done, panel)

    return cover


def _locator(isa: Isa) -> Callable[..., tuple[int, int, int, int]]:
    lanes = isa.panel_rows

    @inline
    def locate(job: Product, task: int) -> tuple[int, int, int, int]:
        """A task's first row, row limit, first panel and panel limit."""
        panels = (job.weights.rows + lanes - 1) // lanes
        down, across = divmod(task, (panels + job.task_panels - 1) // job.task_panels)
        row, panel = down * job.task_rows, across * job.task_panels
        return row, min(row + job.task_rows, job.m), panel, min(panel + job.task_panels, panels)

    return locate


def multiply_int8(scheme: Scheme, field: Field, isa: Isa) -> Task:
    """Decoding is always fused: a quad costs less to decode than to store and load again."""
    levels = ByteLevels.of(scheme, field)
    assert levels is not None
    tile_of = int8_tiles(scheme, levels, Dot.of(isa, scheme, levels), isa)
    strip_rows, locate = isa.int8_rows, _locator(isa)
    heights = (strip_rows, *(rows for rows in isa.fused_rows if rows < strip_rows))
    cover = _fused_strip(scheme, isa, Record.of(scheme, rounded=True).nbytes, tile_of, heights)

    @inline
    def multiply(job: Product, task: int) -> None:
        first_row, row_limit, first_panel, panel_limit = locate(job, task)
        for row in range(first_row, row_limit, strip_rows):
            for panel in range(first_panel, panel_limit):
                cover(job, row, min(strip_rows, row_limit - row), 0, panel)

    return multiply


def multiply_float(scheme: Scheme, field: Field, isa: Isa) -> Task:
    """Whole strips share a decoded stage. The rows left over decode as they multiply."""
    tiles, strip_rows, locate = FloatTiles(scheme, field, isa), isa.float_rows, _locator(isa)
    cover = _fused_strip(scheme, isa, tiles.record.nbytes, tiles.fused, isa.fused_rows)
    multiply_staged = _staged_block(scheme, isa, tiles)

    @inline
    def multiply(job: Product, task: int) -> None:
        first_row, row_limit, first_panel, panel_limit = locate(job, task)
        strips, left_over = divmod(row_limit - first_row, strip_rows)
        if strips:
            multiply_staged(job, first_row, strips, first_panel, panel_limit - first_panel)
        for panel in range(first_panel, panel_limit):
            cover(job, row_limit - left_over, left_over, 0, panel)

    return multiply


def _staged_block(scheme: Scheme, isa: Isa, tiles: FloatTiles) -> Callable[..., None]:
    strip_rows, line_bytes, record_bytes = isa.float_rows, 4 * isa.panel_rows, tiles.record.nbytes
    fill_stage, staged_tile = tiles.stager(), tiles.staged(strip_rows)
    finish, Sums = _finisher(scheme, isa, strip_rows), Vec(float32, isa.panel_rows, strip_rows)
    Stage = Vec(uint8, 4 * STAGE_DEPTH * STAGE_COLUMNS)
    Partials = Vec(uint8, 4 * TASK_ROWS * STAGE_COLUMNS)
    depth, panel_bytes = STAGE_DEPTH // STRAND, STAGE_DEPTH * line_bytes

    @routine
    def multiply_staged(job: Product, row: int, strips: int, first: int, panels: int) -> None:
        stage, partials, all_steps = scratch(Stage), scratch(Partials), job.weights.steps
        for step in range(0, max(all_steps, 1), depth):
            steps = min(depth, all_steps - step)
            for panel in range(panels):
                fill_stage(job.weights, first + panel, step, steps, stage + panel * panel_bytes)
            for strip in range(strips):
                top = row + strip * strip_rows
                records = job.records + (top * all_steps + step * strip_rows) * record_bytes
                for panel in range(panels):
                    sums = staged_tile(stage + panel * panel_bytes, records, steps)
                    partial = partials + (strip * panels + panel) * strip_rows * line_bytes
                    if step:
                        sums += load(Sums, partial, line_bytes)
                    if step + steps < all_steps:
                        store(sums, partial, line_bytes)
                    else:
                        finish(job, sums, top, first + panel)

    return multiply_staged
