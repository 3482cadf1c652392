"""The one kernel that writes panels, by running a program of `storage/repacking.py` on each.

A task first brings some source words of a panel into lines, one row to each lane. After that, a
move is a load, a rotation and a mask for the whole panel, and its result is a line of the matrix.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.types import int32, int64, uint8, uint16, uint32

from tilequant_kernels.cpu.intrinsics.njit import Task, inline
from tilequant_kernels.cpu.intrinsics.primitives import (
    I32,
    I64,
    Definition,
    Tile,
    Value,
    Vec,
    call,
    pointer_to,
    primitive,
    shuffle,
    tile_of,
    tile_primitive,
)
from tilequant_kernels.cpu.intrinsics.vec import (
    convert,
    copy_bytes,
    lane,
    largest,
    load,
    prefetch,
    splat,
    store,
    view,
    zeros,
)
from tilequant_kernels.cpu.runtime import pool
from tilequant_kernels.cpu.runtime.loader import address_of, compiled, pack_params
from tilequant_kernels.jit.params import Address
from tilequant_kernels.layout.counting import ceil_div
from tilequant_kernels.storage.repacking import (
    ADDRESS,
    END_OF_MOVES,
    FIRST_MOVE,
    FLIP,
    INDEX,
    INSTRUCTION_BYTES,
    ITEM_BYTES,
    MASK,
    MOVE_BYTES,
    OUTER_STRIDE,
    PER_PERIOD,
    ROTATION,
    SOURCE_WORD,
    STRIDE,
    TARGET,
    TARGET_BYTES,
    Pass,
    RawArray,
)

from .layout import CACHE_LINE

_CHUNK_WORDS = 128  # of each row, for one task: their lines and the stage fit in L1
_STAGE_PITCH = 4 * _CHUNK_WORDS + CACHE_LINE  # so that the staged rows use different cache sets
_COLUMN_RUN = 512  # bytes that a task takes of each column, if the source is column-major
_TARGET_AHEAD = 1024  # bytes, in each stream that is being written
_SMALLEST_SHARE = 1 << 16  # bytes of source that repay waking a thread


class RepackParams(NamedTuple):
    """A task takes `task_periods` of `task_panels`, and `chunks` tasks cover a row.

    stride     from one row of the source to the next, or if `item_bits`, from one column
    item_bits  of one row in a column, if the source is column-major, and otherwise 0
    nan_found  an int32, set if the low seven bits of any byte of a whole word are all ones
    """

    source: Address
    rows: int
    row_bytes: int
    stride: int
    item_bits: int
    row_slots: int
    code: Address
    look_ups: int
    instructions: int
    table_at: int
    words: int
    period_words: int
    first_period: int
    periods: int
    task_periods: int
    task_panels: int
    chunks: int
    prefetch_step: int
    targets: Address
    first_panel: int
    lanes: int
    nan_found: Address


NO_REPACK_PARAMS = RepackParams(*[0] * len(RepackParams._fields))


@primitive
def _lane_numbers(kind: Vec) -> Definition:
    return kind, lambda b, row, _: kind.llvm(list(range(kind.lanes)))


@primitive
def _rotated(x: Vec, amounts: Vec) -> Definition:
    name = f"llvm.fshl.v{x.lanes}i32"
    return x, lambda b, row, words, left: call(b, name, x.llvm, words, words, left)


@primitive
def _each_eight_times(x: Vec) -> Definition:
    result = Vec(x.dtype, 8 * x.lanes)
    return result, lambda b, row, words: shuffle(
        b, words, words, np.arange(x.lanes).repeat(8).tolist()
    )


@primitive
def _gathered(table: Any, indices: Vec) -> Definition:
    def emit(b: Any, row: int, table: Value, at: Value) -> Value:
        first = b.inttoptr(table, I32.as_pointer())
        pointers = b.gep(first, [at], source_etype=I32)
        pointers.type = ir.VectorType(first.type, indices.lanes)  # llvmlite expects one pointer
        every = ir.VectorType(ir.IntType(1), indices.lanes)(1)
        name = f"llvm.masked.gather.v{indices.lanes}i32.v{indices.lanes}p0"
        return call(b, name, indices.llvm, pointers, I32(4), every, indices.llvm(None))

    return indices, emit


@tile_primitive
def _load_transposed(kind: Vec, address: Any) -> Definition:
    """Four lines, from four words of each staged row. Every shuffle stays within 16 bytes."""
    count = kind.lanes

    def emit(b: Any, _: Value, address: Value) -> Value:
        def every_fourth_row(first: int) -> Value:
            four, pitch = ir.VectorType(I32, 4), I64(_STAGE_PITCH)
            rows = (pointer_to(b, four, address, pitch, row) for row in range(first, count, 4))
            parts = [b.load(row, typ=four) for row in rows]
            while len(parts) > 1:
                pairs = zip(parts[::2], parts[1::2], strict=True)
                parts = [shuffle(b, x, y, range(2 * x.type.count)) for x, y in pairs]
            return parts[0]

        def interleaved(x: Value, y: Value, half: int) -> Value:
            starts = range(2 * half, count, 4)
            return shuffle(b, x, y, (at + to for at in starts for to in (0, count, 1, count + 1)))

        lines = [every_fourth_row(first) for first in range(4)]
        for _round in range(2):
            lines = [
                interleaved(lines[at], lines[at + 2], half) for at in (0, 1) for half in (0, 1)
            ]
        return tile_of(b, lines)

    return Vec(uint32, count, 4), emit


@functools.cache
def _line_prefetcher(nr: int) -> Callable[[Address], None]:
    @inline
    def prefetch_line(address: Address) -> None:
        prefetch(address)
        prefetch(address + 4 * nr - CACHE_LINE)

    return prefetch_line


@inline
def _ahead(params: RepackParams, panel: int, chunk: int, nr: int, scratch: Address) -> Address:
    """Where a task starts to prefetch. Between them, a panel's tasks sweep the next one in order.

    Prefetches skip the pages of a file that are not mapped yet, so it touches its last byte.
    """
    if params.item_bits or params.stride != params.row_bytes:
        return scratch
    share = nr * params.row_bytes // params.chunks
    start = (panel + 1) * nr * params.row_bytes + chunk * share
    store(
        load(uint8, params.source + min(start + share, params.rows * params.row_bytes - 1)), scratch
    )
    return params.source + start


def _line_loader(nr: int) -> Callable[..., None]:
    """Make `load_lines(params, panel, first_word, count, lines, stage)`.

    It reads no byte past a row or a column, since the source may end at an unmapped page. So some
    bits of the lines are left over from earlier. Programs and the mask of rows drop those.
    """
    Line, Halves, Bytes, Nibbles = (
        Vec(uint32, nr),
        Vec(uint16, nr),
        Vec(uint8, nr),
        Vec(uint32, nr // 8),
    )
    line_bytes, prefetch_line = 4 * nr, _line_prefetcher(nr)

    @inline
    def load_lines(
        params: RepackParams,
        panel: int,
        first_word: int,
        count: int,
        lines: Address,
        stage: Address,
    ) -> None:
        height, stride, bits = min(nr, params.rows - panel * nr), params.stride, params.item_bits
        if bits == 0:
            for word in range(0, count, _CHUNK_WORDS):
                start = 4 * (first_word + word)
                nbytes = min(4 * min(_CHUNK_WORDS, count - word), params.row_bytes - start)
                for row in range(height):
                    source = params.source + (panel * nr + row) * stride + start
                    copy_bytes(stage + row * _STAGE_PITCH, source, nbytes)
                for at in range(0, nbytes, 16):
                    target = lines + word * line_bytes + at * nr
                    store(_load_transposed(Line, stage + at), target, line_bytes)
            return
        shifts = (zeros(Line) + params.row_slots >> (_lane_numbers(Line) & 7) * 4 & 7) * 4
        for word in range(count):
            source = params.source + (first_word + word) * stride + panel * nr * bits // 8
            prefetch_line(source + count * stride)  # the next task's
            if height < nr:
                copy_bytes(stage, source, height * bits // 8)
                source = stage
            if bits == 32:
                line = load(Line, source)
            elif bits == 16:
                line = convert(load(Halves, source), uint32)
            elif bits == 8:
                line = convert(load(Bytes, source), uint32)
            else:
                line = _each_eight_times(load(Nibbles, source)) >> shifts
            store(line, lines + word * line_bytes)

    return load_lines


def repack_panels(nr: int) -> Task:
    Line, Signed, line_bytes = Vec(uint32, nr), Vec(int32, nr), 4 * nr
    load_lines, prefetch_line = _line_loader(nr), _line_prefetcher(nr)

    @inline
    def word_of(code: Address, instruction: Address, lines: Address) -> Tile:
        word = splat(Line, instruction + FLIP)
        move, end = load(int32, instruction + FIRST_MOVE), load(int32, instruction + END_OF_MOVES)
        while move < end:
            source = load(Line, lines + load(int32, code + move + SOURCE_WORD) * line_bytes)
            moved = _rotated(source, splat(Line, code + move + ROTATION))
            word = word ^ moved & splat(Line, code + move + MASK)
            move += MOVE_BYTES
        return word

    @inline
    def task(params: RepackParams, number: int, scratch: Address) -> None:
        code, look_ups, seen = params.code, params.look_ups, zeros(Line)
        first_panel = number // params.chunks * params.task_panels
        skipped = number % params.chunks * params.task_periods
        first, count = (
            params.first_period + skipped,
            min(params.task_periods, params.periods - skipped),
        )
        first_lines = scratch + nr * _STAGE_PITCH + look_ups * line_bytes
        words = (count - 1) * params.period_words + params.words
        for panel in range(
            first_panel, min(first_panel + params.task_panels, (params.rows + nr - 1) // nr)
        ):
            load_lines(params, panel, first * params.period_words, words, first_lines, scratch)
            present = view(_lane_numbers(Signed) - min(nr, params.rows - panel * nr) >> 31, uint32)
            ahead = _ahead(params, panel, number % params.chunks, nr, scratch)
            for period in range(count):
                lines = first_lines + period * params.period_words * line_bytes
                for at in range(params.instructions):
                    instruction = code + at * INSTRUCTION_BYTES
                    word = word_of(code, instruction, lines) & present
                    prefetch_line(ahead)
                    ahead += params.prefetch_step
                    if at < look_ups:  # the entries take the place of lines that are done with
                        store(
                            _gathered(code + params.table_at, word), lines - (at + 1) * line_bytes
                        )
                        continue
                    target = params.targets + load(int32, instruction + TARGET) * TARGET_BYTES
                    index = (first + period) * load(int32, instruction + PER_PERIOD)
                    index += load(int32, instruction + INDEX)
                    address = load(int64, target + ADDRESS) + index * load(int64, target + STRIDE)
                    address += (params.first_panel + panel) * load(int64, target + OUTER_STRIDE)
                    prefetch_line(address + _TARGET_AHEAD)
                    size = load(int64, target + ITEM_BYTES)
                    whole_line = address if params.lanes == nr else scratch
                    if size == 4:
                        store(word, whole_line)
                        seen |= (word & 0x7F7F7F7F) + 0x01010101
                    elif size == 2:
                        store(convert(word, uint16), whole_line)
                    else:
                        store(convert(word, uint8), whole_line)
                    if params.lanes < nr:
                        copy_bytes(address, scratch, params.lanes * size)
        if lane(largest(view(seen >> 7 & 0x01010101, int32)), 0):
            store(np.int32(1), params.nan_found)

    return task


class Panels(NamedTuple):
    """Where rows go: the address of a matrix's targets, and the first of its panels to fill."""

    targets: Address
    first: int
    lanes: int
    nr: int


def run(raw: RawArray, work: Pass, panels: Panels, threads: int) -> bool:
    """Gives whether any whole word that it wrote has a byte that is E4M3's NaN."""
    program, is_column_major, nr = work.program, raw.is_column_major, panels.nr
    task_periods = max(1, _CHUNK_WORDS // program.period_words)
    task_panels = 8 * _COLUMN_RUN // (nr * raw.item_bits) if is_column_major else 1
    chunks, nan_found = ceil_div(work.periods, task_periods), np.zeros(1, np.int32)
    swept_by_each_instruction = ceil_div(4 * nr * program.words, program.instructions)
    params = RepackParams(
        source=address_of(raw.words),
        rows=raw.height,
        row_bytes=raw.words.shape[1] * raw.words.itemsize,
        stride=raw.words.strides[is_column_major],
        item_bits=raw.item_bits * is_column_major,
        row_slots=raw.row_slots,
        code=address_of(program.code),
        look_ups=program.look_ups,
        instructions=program.instructions,
        table_at=program.table_at,
        words=program.words,
        period_words=program.period_words,
        first_period=work.first_period,
        periods=work.periods,
        task_periods=task_periods,
        task_panels=task_panels,
        chunks=chunks,
        prefetch_step=0 if is_column_major else swept_by_each_instruction,
        targets=panels.targets,
        first_panel=panels.first,
        lanes=panels.lanes,
        nan_found=address_of(nan_found),
    )
    threads = min(threads, ceil_div(raw.words.nbytes, _SMALLEST_SHARE))
    tasks = chunks * ceil_div(raw.height, nr * task_panels)
    pool.run(compiled(repack_panels, NO_REPACK_PARAMS, nr), pack_params(params), tasks, threads)
    return bool(nan_found[0])
