"""The loop nests around the micro-kernels. A task is one segment times a block of panels.

Tasks own disjoint outputs and never split K, so the thread count cannot change a result.
"""

from collections.abc import Callable

from numba.types import float32, int64, uint8

from ..encode.job import RUN
from ..layout.fields import Field
from ..layout.scheme import Scheme
from ..strands import STRAND, Cursor
from ..unroll import unroll
from .activations import Product, Record, segment_at, steps_of
from .isa import ByteLevels, Dot, Isa
from .jit import Address, Task, inline, routine
from .microkernels import FloatTiles, TileKernel, int8_tiles
from .panels import Panels
from .segments import Segment
from .tiles import STAGE_COLUMNS, STAGE_DEPTH, TASK_ROWS
from .transfer import row_decoder
from .vec import Tile, Vec, copy_bytes, load, scratch, store, zeros


def finisher(has_outer: bool, isa: Isa, height: int) -> Callable[..., None]:
    """Make `finish(job, segment, order, sums, row, panel)`: scale, add bias, store what exists.

    `order` lists the result's rows, with -1 for none. If it is null they follow one another.
    """
    lanes = isa.panel_rows
    Line, Sums = Vec(float32, lanes), Vec(float32, lanes, height)

    @inline
    def finish(
        job: Product, segment: Segment, order: Address, sums: Tile, row: int, panel: int
    ) -> None:
        column, position = panel * lanes - segment.first, segment.position + row
        if has_outer:
            sums *= load(Line, job.weights.outer + 4 * panel * lanes)
        if job.bias:
            sums += load(Line, job.bias + 4 * (segment.matrix * job.bias_pitch + column))
        skipped, end = max(-column, 0), min(job.n - column, lanes)
        is_whole = end - skipped == lanes
        if is_whole and not order and row + height <= segment.rows:
            store(sums, job.out + 4 * (position * job.n + column), 4 * job.n)
            return
        lines = scratch(Sums)
        store(sums, lines, 4 * lanes)
        for index in range(min(height, segment.rows - row)):
            target_row = load(int64, order + 8 * (position + index)) if order else position + index
            target, line = job.out + 4 * (target_row * job.n + column), lines + 4 * lanes * index
            if target_row >= 0 and is_whole:
                store(load(Line, line), target)
            elif target_row >= 0:
                copy_bytes(target + 4 * skipped, line + 4 * skipped, 4 * (end - skipped))

    return finish


def _fused_strip(
    scheme: Scheme,
    isa: Isa,
    record_bytes: int,
    tile_of: Callable[[int], TileKernel],
    heights: tuple[int, ...],
) -> Callable[..., None]:
    """Make `cover(job, segment, first, height, done, panel)` for a strip's rows after `done`.

    It takes tiles of `heights[0]` rows while they fit, and hands the rest to the next height.
    """
    tile_rows = heights[0]
    tile, finish = tile_of(tile_rows), finisher(bool(scheme.outer), isa, tile_rows)
    if heights[1:]:
        cover_rest = _fused_strip(scheme, isa, record_bytes, tile_of, heights[1:])
    else:
        cover_rest = inline(lambda job, segment, first, height, done, panel: None)

    @inline
    def cover(
        job: Product, segment: Segment, first: int, height: int, done: int, panel: int
    ) -> None:
        start, stop = steps_of(segment)
        strip = job.records + (segment.records + first * (stop - start)) * record_bytes
        while done + tile_rows <= height:
            records = strip + done * record_bytes
            sums = tile(job.weights, panel, start, stop, records, height * record_bytes)
            finish(job, segment, job.order, sums, first + done, panel)
            done += tile_rows
        cover_rest(job, segment, first, height, done, panel)

    return cover


def _locator(isa: Isa) -> Callable[..., tuple[Segment, int, int]]:
    lanes = isa.panel_rows

    @inline
    def locate(job: Product, task: int) -> tuple[Segment, int, int]:
        """A task's segment, first panel and panel limit."""
        number, across = divmod(task, job.segment_tasks)
        segment = segment_at(job, number)
        panel, limit = segment.first // lanes + across * job.task_panels, segment.first + job.n
        return segment, panel, min(panel + job.task_panels, (limit + lanes - 1) // lanes)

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
        segment, first_panel, panel_limit = locate(job, task)
        for row in range(0, segment.rows, strip_rows):
            for panel in range(first_panel, panel_limit):
                cover(job, segment, row, min(strip_rows, segment.rows - row), 0, panel)

    return multiply


def multiply_float(scheme: Scheme, field: Field, isa: Isa) -> Task:
    """Whole strips share a decoded stage. The rows left over decode as they multiply."""
    tiles, strip_rows, locate = FloatTiles(scheme, field, isa), isa.float_rows, _locator(isa)
    cover = _fused_strip(scheme, isa, tiles.record.nbytes, tiles.fused, isa.fused_rows)
    fill_panel, panel_bytes = tiles.stager(), 4 * STAGE_DEPTH * isa.panel_rows

    @inline
    def fill(weights: Panels, _: Segment, panels: Cursor, steps: Cursor, stage: Address) -> None:
        for panel in range(panels[1]):
            fill_panel(weights, panels[0] + panel, steps[0], steps[1], stage + panel * panel_bytes)

    multiply_staged = _staged_block(tiles, isa, fill, bool(scheme.outer))

    @inline
    def multiply(job: Product, task: int) -> None:
        segment, first_panel, panel_limit = locate(job, task)
        strips, left_over = divmod(segment.rows, strip_rows)
        if strips:
            multiply_staged(job, segment, strips, first_panel, panel_limit - first_panel)
        for panel in range(first_panel, panel_limit):
            cover(job, segment, segment.rows - left_over, left_over, 0, panel)

    return multiply


def multiply_across(scheme: Scheme, field: Field, isa: Isa) -> Task:
    """The same stage and micro-kernel, filled by rows: a weight row is one line of each panel."""
    lanes = isa.panel_rows
    line_bytes, panel_bytes, Run = 4 * lanes, 4 * STAGE_DEPTH * lanes, Vec(float32, RUN)

    @inline
    def put(line: Cursor, column: int, values: Tile) -> None:
        panel, lane = divmod(column - line[1], lanes)
        store(values, line[0] + panel * panel_bytes + 4 * lane)

    decode_row = row_decoder(scheme, field, isa, put)

    @routine
    def fill(
        weights: Panels, segment: Segment, panels: Cursor, steps: Cursor, stage: Address
    ) -> None:
        left, right = panels[0] * lanes, (panels[0] + panels[1]) * lanes
        for row in range(steps[0] * STRAND, (steps[0] + steps[1]) * STRAND):
            if segment.low <= row < segment.high:
                decode_row(
                    weights, row, left // STRAND, (right + STRAND - 1) // STRAND, (stage, left)
                )
            else:
                for run in unroll(STAGE_COLUMNS // RUN):
                    put((stage, 0), run * RUN, zeros(Run))
            stage += line_bytes

    return _always_staged(FloatTiles(scheme, field, isa), isa, fill, has_outer=False)


def multiply_part(scheme: Scheme, field: Field, isa: Isa) -> Task:
    """For part of K. Weights outside it are cleared, since zero times a NaN there is not zero."""
    tiles, line_bytes = FloatTiles(scheme, field, isa), 4 * isa.panel_rows
    fill_panel, Line = tiles.stager(), Vec(float32, isa.panel_rows)

    @routine
    def fill(
        weights: Panels, segment: Segment, panels: Cursor, steps: Cursor, stage: Address
    ) -> None:
        for panel in range(panels[0], panels[0] + panels[1]):
            fill_panel(weights, panel, steps[0], steps[1], stage)
            for line in range(steps[1] * STRAND):
                if not segment.low <= steps[0] * STRAND + line < segment.high:
                    store(zeros(Line), stage + line * line_bytes)
            stage += STAGE_DEPTH * line_bytes

    return _always_staged(tiles, isa, fill, bool(scheme.outer))


def _always_staged(tiles: FloatTiles, isa: Isa, fill: Callable[..., None], has_outer: bool) -> Task:
    """A short last strip must have been padded."""
    multiply_staged = _staged_block(tiles, isa, fill, has_outer)
    strip_rows, locate = isa.float_rows, _locator(isa)

    @inline
    def multiply(job: Product, task: int) -> None:
        segment, first_panel, panel_limit = locate(job, task)
        strips = (segment.rows + strip_rows - 1) // strip_rows
        multiply_staged(job, segment, strips, first_panel, panel_limit - first_panel)

    return multiply


def _staged_block(
    tiles: FloatTiles, isa: Isa, fill: Callable[..., None], has_outer: bool
) -> Callable[..., None]:
    """`fill(weights, segment, (first panel, panels), (first step, steps), stage)` decodes."""
    strip_rows, line_bytes, record_bytes = isa.float_rows, 4 * isa.panel_rows, tiles.record.nbytes
    staged_tile, finish = tiles.staged(strip_rows), finisher(has_outer, isa, strip_rows)
    Sums = Vec(float32, isa.panel_rows, strip_rows)
    Stage = Vec(uint8, 4 * STAGE_DEPTH * STAGE_COLUMNS)
    Partials = Vec(uint8, 4 * TASK_ROWS * STAGE_COLUMNS)
    depth, panel_bytes = STAGE_DEPTH // STRAND, STAGE_DEPTH * line_bytes

    @routine
    def multiply_staged(
        job: Product, segment: Segment, strips: int, first: int, panels: int
    ) -> None:
        stage, partials, (start, stop) = scratch(Stage), scratch(Partials), steps_of(segment)
        for step in range(start, max(stop, start + 1), depth):
            steps = min(depth, stop - step)
            fill(job.weights, segment, (first, panels), (step, steps), stage)
            for strip in range(strips):
                passed = segment.records + (strip * (stop - start) + step - start) * strip_rows
                for panel in range(panels):
                    records = job.records + passed * record_bytes
                    sums = staged_tile(stage + panel * panel_bytes, records, steps)
                    partial = partials + (strip * panels + panel) * strip_rows * line_bytes
                    if step > start:
                        sums += load(Sums, partial, line_bytes)
                    if step + steps < stop:
                        store(sums, partial, line_bytes)
                    else:
                        finish(job, segment, job.order, sums, strip * strip_rows, first + panel)

    return multiply_staged
