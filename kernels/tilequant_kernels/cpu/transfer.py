"""Kernels that move rows between panels and plain arrays: codes in, codes out, values out."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba.types import float32, uint8, uint32

from ..layout.fields import Field
from ..layout.scheme import Scheme
from ..strands import STRAND, Cursor, group_reader, word_writer
from ..terms import Term, block_terms, value_decoder
from ..unroll import unroll
from .isa import Isa
from .jit import Address, Task, inline
from .panels import NO_PANELS, QUAD, UNSIGNED, Panels, cell_locator
from .simd import vector_ops
from .vec import Tile, Vec, convert, copy_bytes, load, prefetch, scratch, splat, store

ROWS_PER_TASK = 32  # a whole panel, so that threads never write to one cache line
_RUN = 16  # the shortest span of any scheme
_CHUNK_STEPS = 16  # how far along K a task goes before its next row: the lines stay in L1


class Transfer(NamedTuple):
    """Row `i` of the array at `plain` is row `indices[i]` of the matrix."""

    weights: Panels
    height: int
    indices: Address
    plain: Address


NO_TRANSFER = Transfer(NO_PANELS, 0, 0, 0)


def _strand_finder(isa: Isa) -> Callable[[Panels, int], Address]:
    """Make the finder of a row's first strand."""
    lanes = isa.panel_rows
    return inline(lambda w, row: w.codes + 4 * (row // lanes * w.steps * lanes + row % lanes))


def _over_chunks(isa: Isa, visit: Callable[..., None]) -> Task:
    """Call `visit(job, index, row, strand, first, limit)` for each chunk of a task's rows."""
    strand_of = _strand_finder(isa)

    @inline
    def task(job: Transfer, number: int) -> None:
        weights, start = job.weights, number * ROWS_PER_TASK
        for first in range(0, weights.steps, _CHUNK_STEPS):
            limit = min(first + _CHUNK_STEPS, weights.steps)
            for index in range(start, min(start + ROWS_PER_TASK, job.height)):
                row = load(np.int64, job.indices + 8 * index)
                visit(job, index, row, strand_of(weights, row), first, limit)

    return task


def write_codes(bits: int, isa: Isa) -> Task:
    """From uint8 [height, steps * 32]."""
    line_bytes = 4 * isa.panel_rows
    quad_at = inline(lambda codes, quad: load(uint32, codes + QUAD * quad))
    make_word = word_writer(bits, 8, quad_at, inline)

    @inline
    def visit(job: Transfer, index: int, row: int, strand: Address, first: int, limit: int) -> None:
        for step in range(first, limit):
            codes = job.plain + (index * job.weights.steps + step) * STRAND
            for position in unroll(bits):
                target = strand + step * line_bytes + position * job.weights.stream_bytes
                store(np.uint32(make_word(codes, position)), target)

    return _over_chunks(isa, visit)


def _chunk_unpacker(bits: int, isa: Isa) -> Callable[..., None]:
    line_bytes = 4 * isa.panel_rows
    word = inline(lambda strand, position: load(uint32, strand[0] + position * strand[1]))
    read_group = group_reader(bits, 8, word, inline)

    @inline
    def unpack(weights: Panels, strand: Address, first: int, limit: int, codes: Address) -> None:
        for step in range(first, limit):
            cursor = strand + step * line_bytes, weights.stream_bytes
            for quad in unroll(STRAND // QUAD):
                store(np.uint32(read_group(cursor, quad)), codes + QUAD * quad)
            codes += STRAND

    return unpack


def read_codes(bits: int, isa: Isa) -> Task:
    """To uint8 [height, steps * 32]."""
    unpack = _chunk_unpacker(bits, isa)

    @inline
    def visit(job: Transfer, index: int, row: int, strand: Address, first: int, limit: int) -> None:
        codes = job.plain + (index * job.weights.steps + first) * STRAND
        unpack(job.weights, strand, first, limit, codes)

    return _over_chunks(isa, visit)


def row_decoder(
    scheme: Scheme, field: Field, isa: Isa, put: Callable[..., None], most_steps: int
) -> Callable[..., None]:
    """Make `decode(weights, row, first, limit, target)` for some steps of one row.

    It calls `put(target, column, values)` for each run of 16 that begins inside the matrix.
    """
    lanes, unpack, ops = isa.panel_rows, _chunk_unpacker(field.bits, isa), vector_ops(isa)
    Codes, Chunk, has_outer = Vec(uint8, _RUN), Vec(uint8, most_steps * STRAND), bool(scheme.outer)
    strand_of = _strand_finder(isa)

    def fetch(slot: int) -> Term:
        cell, grid = cell_locator(scheme, slot, isa), scheme.grids[scheme.inner[slot]]
        size = grid.dtype.itemsize
        Repeated = Vec(UNSIGNED[size], _RUN)

        @inline
        def code(cursor: Cursor) -> Tile:
            weights, row, column = cursor
            address = cell(weights, row // lanes, column) + row % lanes * size
            return convert(splat(Repeated, address), uint32)

        return code

    value = value_decoder(scheme, field, block_terms(scheme, fetch, ops), ops)

    @inline
    def decode(weights: Panels, row: int, first: int, limit: int, target: Cursor) -> None:
        codes = scratch(Chunk)
        unpack(weights, strand_of(weights, row), first, limit, codes)
        outer = load(float32, weights.outer + 4 * row) if has_outer else np.float32(1)
        for column in range(first * STRAND, min(limit * STRAND, weights.columns), _RUN):
            run = convert(load(Codes, codes + column - first * STRAND), uint32)
            put(target, column, value(run, (weights, row, column), outer))

    return decode


def read_values(scheme: Scheme, isa: Isa) -> Task:
    """To float32 [height, columns], by the field's complete decoder."""
    Values = Vec(float32, _RUN)

    @inline
    def put(line: Cursor, column: int, values: Tile) -> None:
        target, columns = line[0] + 4 * column, line[1]
        prefetch(target + 4 * columns)  # the next row's piece is too short to foresee
        if column + _RUN <= columns:
            store(values, target)
        else:
            tail = scratch(Values)
            store(values, tail)
            copy_bytes(target, tail, 4 * (columns - column))

    decode = row_decoder(scheme, scheme.field, isa, put, _CHUNK_STEPS)

    @inline
    def visit(job: Transfer, index: int, row: int, strand: Address, first: int, limit: int) -> None:
        columns = job.weights.columns
        decode(job.weights, row, first, limit, (job.plain + 4 * index * columns, columns))

    return _over_chunks(isa, visit)
