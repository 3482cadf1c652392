"""The loop nests around the micro-kernels. A task is one segment times a block of panels.

Tasks own disjoint outputs and never split K, so the thread count cannot change a result.
"""

import functools
from collections.abc import Callable
from typing import Protocol

from numba.types import float32, int64, uint8

from tilequant_kernels.codec.encode.request import RUN
from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.cpu.intrinsics.isa import Heights, Isa
from tilequant_kernels.cpu.intrinsics.njit import Task, inline, routine
from tilequant_kernels.cpu.intrinsics.primitives import Tile, Vec
from tilequant_kernels.cpu.intrinsics.vec import copy_bytes, load, scratch, store, zeros
from tilequant_kernels.cpu.storage.layout import Panels, Share, step_prefetcher
from tilequant_kernels.cpu.storage.pack import row_decoder
from tilequant_kernels.jit.params import Address
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.fields import Field

from .m_blocks import Segment
from .microkernel_amx import AmxTiles, with_tile_registers
from .microkernel_f32 import FloatTiles
from .microkernel_int8 import Int8Tiles
from .pack_x import Record
from .params import Product, segment_at, steps_of
from .planning import STAGE_COLUMNS, STAGE_DEPTH, TASK_ROWS

Extent = tuple[int, int]  # the first of some rows, panels or steps, and their count


class Tiles(Protocol):
    """The register tiles for one kind of activations: some rows of `x` times one panel, over K.

    A tile gives float32 sums. `records` points at its first row in a strip, and `step_bytes` is
    the strip's stride along K. A staged step is `step_lines` lines, each of NR 32-bit lanes.
    """

    scheme: Scheme
    isa: Isa
    heights: Heights
    record: Record
    step_lines: int

    def fused(self, height: int) -> Callable[..., Tile]:
        """`tile(weights, panel, start, stop, records, step_bytes)` decodes as it multiplies."""

    def stager(self) -> Callable[..., None]:
        """`fill(weights, panel, first, steps, stage)` decodes some steps of a panel."""

    def staged(self, look_ahead: Callable[..., None]) -> Callable[..., Tile]:
        """`tile(stage, steps, records, step_bytes, share)` multiplies a strip by a stage.

        Past a short strip it reads whatever records follow, into sums that are never stored.
        """


def _panel_bytes(tiles: Tiles) -> int:
    return STAGE_DEPTH // STRAND * tiles.step_lines * 4 * tiles.isa.panel_rows


@functools.cache
def finisher(has_outer: bool, isa: Isa) -> Callable[..., None]:
    """Make `finish(job, segment, order, lines, rows, panel)`: scale, add bias, store what exists.

    `lines` holds a line of sums for each of the segment's `rows`. `order` lists the result's rows,
    with -1 for none. If it is null they follow one another.
    """
    lanes, Line = isa.panel_rows, Vec(float32, isa.panel_rows)

    @inline
    def finish(
        job: Product, segment: Segment, order: Address, lines: Address, rows: Extent, panel: int
    ) -> None:
        first_row, height = rows
        column, position = panel * lanes - segment.first, segment.position + first_row
        skipped, end = max(-column, 0), min(job.n - column, lanes)
        for index in range(min(height, segment.rows - first_row)):
            line = lines + 4 * lanes * index
            sums = load(Line, line)
            if has_outer:
                sums *= load(Line, job.weights.outer + 4 * panel * lanes)
            if job.bias:
                sums += load(Line, job.bias + 4 * (segment.matrix * job.bias_pitch + column))
            row = load(int64, order + 8 * (position + index)) if order else position + index
            target = job.out + 4 * (row * job.n + column)
            if row >= 0 and end - skipped == lanes:
                store(sums, target)
            elif row >= 0:
                store(sums, line)
                copy_bytes(target + 4 * skipped, line + 4 * skipped, 4 * (end - skipped))

    return finish


def _fused_strip(tiles: Tiles) -> Callable[..., None]:
    """Make `multiply(job, segment, first, panel)` for the strip that begins at row `first`."""
    lanes = tiles.isa.panel_rows
    strip_rows = tiles.heights.staged
    record_bytes = tiles.record.nbytes
    finish, Sums = finisher(bool(tiles.scheme.outer), tiles.isa), Vec(float32, lanes, strip_rows)
    cover = _tallest_tile(tiles, tiles.heights.fused)

    @inline
    def multiply(job: Product, segment: Segment, first: int, panel: int) -> None:
        (start, stop), height = steps_of(segment), min(strip_rows, segment.rows - first)
        strip = job.records + (segment.records + first * (stop - start)) * record_bytes
        lines, done = scratch(Sums), 0
        while done < height:
            records = strip + done * record_bytes
            operands = job.weights, panel, start, stop, records, height * record_bytes
            done += cover(operands, height - done, lines + 4 * lanes * done)
        finish(job, segment, job.order, lines, (first, height), panel)

    return multiply


def _tallest_tile(tiles: Tiles, heights: tuple[int, ...]) -> Callable[..., int]:
    """Make `cover(operands, rows, lines)`: run the tallest tile that fits, and give its height.

    One spare row costs less than a second pass. Like the staged tile's, its sums are never used.
    """
    if not heights:
        return inline(lambda operands, rows, lines: rows)
    height, line_bytes = heights[0], 4 * tiles.isa.panel_rows
    fewest = height - 1 if height > 2 else height
    tile, shorter = tiles.fused(height), _tallest_tile(tiles, heights[1:])

    @inline
    def cover(operands: tuple, rows: int, lines: Address) -> int:
        if rows < fewest:
            return shorter(operands, rows, lines)
        store(tile(*operands), lines, line_bytes)
        return height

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
    if isa.has_matrix_unit_for(scheme):
        return with_tile_registers(_staged_or_fused(AmxTiles(scheme, field, isa)))
    return _staged_or_fused(Int8Tiles(scheme, field, isa))


def multiply_float(scheme: Scheme, field: Field, isa: Isa) -> Task:
    return _staged_or_fused(FloatTiles(scheme, field, isa))


def _staged_or_fused(tiles: Tiles) -> Task:
    """Many rows share a decoded stage. A few, or those left over, decode as they multiply."""
    strip_rows, _, fewest_staged, fewest_left = tiles.heights
    multiply_fused, locate = _fused_strip(tiles), _locator(tiles.isa)
    fill_panel, panel_bytes = tiles.stager(), _panel_bytes(tiles)

    @inline
    def fill(weights: Panels, _: Segment, panels: Extent, steps: Extent, stage: Address) -> None:
        (first_panel, width), (first_step, depth) = panels, steps
        for panel in range(width):
            fill_panel(weights, first_panel + panel, first_step, depth, stage + panel * panel_bytes)

    look_ahead = step_prefetcher(tiles.scheme, tiles.isa, 2 * STAGE_DEPTH // STRAND)
    multiply_staged = _staged_block(tiles, fill, look_ahead, bool(tiles.scheme.outer))

    @inline
    def multiply(job: Product, task: int) -> None:
        segment, first_panel, panel_limit = locate(job, task)
        strips = (segment.rows + strip_rows - fewest_left) // strip_rows
        if segment.rows < fewest_staged:
            strips = 0
        if strips:
            multiply_staged(job, segment, strips, first_panel, panel_limit - first_panel)
        for panel in range(first_panel, panel_limit):
            for row in range(strips * strip_rows, segment.rows, strip_rows):
                multiply_fused(job, segment, row, panel)

    return multiply


def multiply_across(scheme: Scheme, field: Field, isa: Isa) -> Task:
    """The same stage and micro-kernel, filled by rows: a weight row is one line of each panel."""
    lanes = isa.panel_rows
    line_bytes, panel_bytes, Run = 4 * lanes, 4 * STAGE_DEPTH * lanes, Vec(float32, RUN)

    @inline
    def put(line: tuple[Address, int], column: int, values: Tile) -> None:
        address, left = line
        panel, lane = divmod(column - left, lanes)
        store(values, address + panel * panel_bytes + 4 * lane)

    decode_row = row_decoder(scheme, field, isa, put)

    @routine
    def fill(
        weights: Panels, segment: Segment, panels: Extent, steps: Extent, stage: Address
    ) -> None:
        (first_panel, width), (first_step, depth) = panels, steps
        left, right = first_panel * lanes, (first_panel + width) * lanes
        for row in range(first_step * STRAND, (first_step + depth) * STRAND):
            if segment.low <= row < segment.high:
                decode_row(
                    weights, row, left // STRAND, (right + STRAND - 1) // STRAND, (stage, left)
                )
            else:
                for run in unroll(STAGE_COLUMNS // RUN):
                    put((stage, 0), run * RUN, zeros(Run))
            stage += line_bytes

    return _always_staged(FloatTiles(scheme, field, isa), fill, has_outer=False)


def multiply_part(scheme: Scheme, field: Field, isa: Isa) -> Task:
    """For part of K. Weights outside it are cleared, since zero times a NaN there is not zero."""
    tiles, line_bytes = FloatTiles(scheme, field, isa), 4 * isa.panel_rows
    fill_panel, Line = tiles.stager(), Vec(float32, isa.panel_rows)

    @routine
    def fill(
        weights: Panels, segment: Segment, panels: Extent, steps: Extent, stage: Address
    ) -> None:
        (first_panel, width), (first_step, depth) = panels, steps
        for panel in range(first_panel, first_panel + width):
            fill_panel(weights, panel, first_step, depth, stage)
            for line in range(depth * STRAND):
                if not segment.low <= first_step * STRAND + line < segment.high:
                    store(zeros(Line), stage + line * line_bytes)
            stage += STAGE_DEPTH * line_bytes

    return _always_staged(tiles, fill, bool(scheme.outer))


def _always_staged(tiles: Tiles, fill: Callable[..., None], has_outer: bool) -> Task:
    multiply_staged = _staged_block(tiles, fill, inline(lambda w, panel, step: None), has_outer)
    strip_rows, locate = tiles.heights.staged, _locator(tiles.isa)

    @inline
    def multiply(job: Product, task: int) -> None:
        segment, first_panel, panel_limit = locate(job, task)
        strips = (segment.rows + strip_rows - 1) // strip_rows
        multiply_staged(job, segment, strips, first_panel, panel_limit - first_panel)

    return multiply


def _staged_block(
    tiles: Tiles, fill: Callable[..., None], look_ahead: Callable[..., None], has_outer: bool
) -> Callable[..., None]:
    """`fill(weights, segment, panels, steps, stage)` decodes an extent of panels and of steps."""
    isa, strip_rows, record_bytes = tiles.isa, tiles.heights.staged, tiles.record.nbytes
    line_bytes, panel_bytes, depth = 4 * isa.panel_rows, _panel_bytes(tiles), STAGE_DEPTH // STRAND
    staged_tile, finish = tiles.staged(look_ahead), finisher(has_outer, isa)
    Sums = Vec(float32, isa.panel_rows, strip_rows)
    Stage = Vec(uint8, STAGE_COLUMNS // isa.panel_rows * panel_bytes)
    Partials = Vec(uint8, 4 * TASK_ROWS * STAGE_COLUMNS)

    @routine
    def multiply_staged(
        job: Product, segment: Segment, strips: int, first: int, panels: int
    ) -> None:
        stage, partials, (start, stop) = scratch(Stage), scratch(Partials), steps_of(segment)
        for step in range(start, max(stop, start + 1), depth):
            steps = min(depth, stop - step)
            fill(job.weights, segment, (first, panels), (step, steps), stage)
            for strip in range(strips):
                row = strip * strip_rows
                height = min(strip_rows, segment.rows - row)
                passed = segment.records + row * (stop - start) + (step - start) * height
                records, step_bytes = job.records + passed * record_bytes, height * record_bytes
                for panel in range(panels):
                    share = Share(job.weights, first + panel, step + strip, step + depth, strips)
                    decoded = stage + panel * panel_bytes
                    sums = staged_tile(decoded, steps, records, step_bytes, share)
                    partial = partials + (strip * panels + panel) * strip_rows * line_bytes
                    if step > start:
                        sums += load(Sums, partial, line_bytes)
                    store(sums, partial, line_bytes)
                    if step + steps == stop:
                        finish(job, segment, job.order, partial, (row, height), first + panel)

    return multiply_staged
