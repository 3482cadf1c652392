"""Kernels that move rows between panels and plain arrays: codes in, codes out, values out."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba.types import float32, uint32

from tilequant_kernels.codec.block_scales import Term, block_terms, value_decoder
from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import STRAND, Cursor, group_reader, planes, word_writer
from tilequant_kernels.cpu.intrinsics.isa import Isa
from tilequant_kernels.cpu.intrinsics.isa_ops import vector_ops
from tilequant_kernels.cpu.intrinsics.njit import Task, inline
from tilequant_kernels.cpu.intrinsics.primitives import (
    I32,
    Definition,
    Tile,
    Value,
    Vec,
    fill,
    pointer_to,
    primitive,
    shuffle,
)
from tilequant_kernels.cpu.intrinsics.vec import (
    convert,
    copy_bytes,
    load,
    prefetch,
    row_of,
    scratch,
    splat,
    store,
)
from tilequant_kernels.jit.params import Address
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.fields import Field

from .layout import NO_PANELS, QUAD, UNSIGNED, Panels, cell_locator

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


def _strand_reader(bits: int) -> Callable[..., Tile]:
    """Make `read(address, stream_bytes)`: a strand's codes in order, as two runs.

    Each lane takes a copy of the word that holds its code, and shifts it by its own amount.
    """
    Runs = Vec(uint32, _RUN, STRAND // _RUN)

    @primitive
    def read(address: Any, stream_bytes: Any) -> Definition:
        def emit(b: Any, run: int, address: Value, stream_bytes: Value) -> Value:
            quad, byte = np.divmod(np.arange(_RUN) + run * _RUN, QUAD)
            words = codes = Runs.llvm(None)
            for width, low, _ in planes(bits, 8):
                positions, shifts = np.divmod(quad * width, 8)
                for position in np.unique(positions).tolist():
                    source = pointer_to(b, I32, address, stream_bytes, low + position)
                    word = fill(b, Runs.llvm, b.load(source, typ=I32))
                    words = shuffle(
                        b, words, word, (np.arange(_RUN) + _RUN * (positions == position)).tolist()
                    )
                moved = b.lshr(words, Runs.llvm((8 * byte + shifts).tolist()))
                codes = b.or_(
                    codes, b.shl(b.and_(moved, Runs.llvm((1 << width) - 1)), Runs.llvm(low))
                )
            return codes

        return Runs, emit

    return read


def row_decoder(
    scheme: Scheme, field: Field, isa: Isa, put: Callable[..., None]
) -> Callable[..., None]:
    """Make `decode(weights, row, first, limit, target)` for some steps of one row.

    It calls `put(target, column, values)` for each run of 16 in those steps.
    """
    lanes, line_bytes, ops = isa.panel_rows, 4 * isa.panel_rows, vector_ops(isa)
    span = scheme.span(STRAND)
    has_outer = bool(scheme.outer)
    read_strand = _strand_reader(field.bits)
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
        strand = strand_of(weights, row)
        outer = load(float32, weights.outer + 4 * row) if has_outer else np.float32(1)
        for step in range(first, limit):
            codes = read_strand(strand + step * line_bytes, weights.stream_bytes)
            column = step * STRAND
            left = value(row_of(codes, 0), (weights, row, column), outer)
            right = value(row_of(codes, 1), (weights, row, column + _RUN // span * span), outer)
            put(target, column, left)
            put(target, column + _RUN, right)

    return decode


def read_values(scheme: Scheme, isa: Isa) -> Task:
    """To float32 [height, columns], by the field's complete decoder."""
    Values, bits, line_bytes = Vec(float32, _RUN), scheme.field.bits, 4 * isa.panel_rows

    @inline
    def put(line: Cursor, column: int, values: Tile) -> None:
        target, columns = line[0] + 4 * column, line[1]
        prefetch(target + 4 * columns)  # the next row's piece is too short to foresee
        if column + _RUN <= columns:
            store(values, target)
        elif column < columns:
            tail = scratch(Values)
            store(values, tail)
            copy_bytes(target, tail, 4 * (columns - column))

    decode = row_decoder(scheme, scheme.field, isa, put)

    @inline
    def visit(job: Transfer, index: int, row: int, strand: Address, first: int, limit: int) -> None:
        columns = job.weights.columns
        ahead = strand + limit * line_bytes + index % ROWS_PER_TASK * 64
        for stream in unroll(bits):  # between them, a task's rows fetch its next chunk
            prefetch(ahead + stream * job.weights.stream_bytes)
        decode(job.weights, row, first, limit, (job.plain + 4 * index * columns, columns))

    return _over_chunks(isa, visit)
