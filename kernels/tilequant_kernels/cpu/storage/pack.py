"""Kernels that read rows of panels into plain arrays, as codes or as values."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba.types import float32, uint32

from tilequant_kernels.codec.block_scales import Reader, scale_readers, value_decoder
from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import STRAND, Cursor, vector_reader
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
    on_stack,
    prefetch,
    row_of,
    splat,
    store,
)
from tilequant_kernels.jit.params import Address
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.fields import Field

from .layout import K_PACK, NO_WEIGHTS, PackedWeights, strand_of
from .readers import UNSIGNED, lanes_reader, line_locator, scale_locator

ROWS_PER_TASK = 32  # a whole panel, so that threads never write to one cache line
_RUN = 16  # the smallest group size of any scheme
_STEPS_AT_ONCE = 16  # how far along K a task goes before its next row: the lines stay in L1


class PackParams(NamedTuple):
    """Row `i` of the array at `plain` is row `indices[i]` of the matrix."""

    weights: PackedWeights
    height: int
    indices: Address
    plain: Address


NO_PACK_PARAMS = PackParams(NO_WEIGHTS, 0, 0, 0)


def _row_finder(isa: Isa) -> Callable[[PackedWeights, int], Address]:
    """Make the finder of a row's first strand."""
    nr, line_at = isa.nr, line_locator(isa)
    return inline(lambda w, row: line_at(w, row // nr, 0) + 4 * (row % nr))


def _over_rows(isa: Isa, visit: Callable[..., None]) -> Task:
    """Call `visit(params, index, row, strand, first, limit)` for a task's rows, by steps."""
    row_at = _row_finder(isa)

    @inline
    def task(params: PackParams, number: int) -> None:
        weights, start = params.weights, number * ROWS_PER_TASK
        for first in range(0, weights.steps, _STEPS_AT_ONCE):
            limit = min(first + _STEPS_AT_ONCE, weights.steps)
            for index in range(start, min(start + ROWS_PER_TASK, params.height)):
                row = load(np.int64, params.indices + 8 * index)
                visit(params, index, row, row_at(weights, row), first, limit)

    return task


def _unpacker(bits: int) -> Callable[..., None]:
    word = inline(lambda strand, position: load(uint32, strand[0] + position * strand[1]))
    read_vector = vector_reader(strand_of(bits), word, inline)

    @inline
    def unpack(
        weights: PackedWeights, strand: Address, first: int, limit: int, codes: Address
    ) -> None:
        for step in range(first, limit):
            cursor = strand + step * 4 * weights.lanes, weights.stream_bytes
            for k_pack in unroll(STRAND // K_PACK):
                store(np.uint32(read_vector(cursor, k_pack)), codes + K_PACK * k_pack)
            codes += STRAND

    return unpack


def read_codes(bits: int, isa: Isa) -> Task:
    """To uint8 [height, steps * 32]."""
    unpack = _unpacker(bits)

    @inline
    def visit(
        params: PackParams, index: int, row: int, strand: Address, first: int, limit: int
    ) -> None:
        codes = params.plain + (index * params.weights.steps + first) * STRAND
        unpack(params.weights, strand, first, limit, codes)

    return _over_rows(isa, visit)


def _strand_reader(bits: int) -> Callable[..., Tile]:
    """Make `read(address, stream_bytes)`: a strand's codes in order, as two runs.

    Each lane takes a copy of the word that holds its code, and shifts it by its own amount.
    """
    Runs = Vec(uint32, _RUN, STRAND // _RUN)

    @primitive
    def read(address: Any, stream_bytes: Any) -> Definition:
        def emit(b: Any, run: int, address: Value, stream_bytes: Value) -> Value:
            k_pack, byte = np.divmod(np.arange(_RUN) + run * _RUN, K_PACK)
            words = codes = Runs.llvm(None)
            for width, low, first_word, _ in strand_of(bits).plane_constants:
                positions, shifts = np.divmod(k_pack * width, 8)
                for position in np.unique(positions).tolist():
                    source = pointer_to(b, I32, address, stream_bytes, first_word + position)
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
    nr, ops = isa.nr, vector_ops(isa)
    group_size = scheme.group_size(STRAND)
    has_channel_scales = bool(scheme.channel_scales)
    read_strand = _strand_reader(field.bits)
    row_at, lanes = _row_finder(isa), lanes_reader(isa)

    def fetch(slot: int) -> Reader:
        locate = scale_locator(scheme, slot, isa)
        size = scheme.scale_tensors[scheme.group_scales[slot]].dtype.itemsize
        Repeated = Vec(UNSIGNED[size], _RUN)

        @inline
        def code(cursor: Cursor) -> Tile:
            weights, row, column = cursor
            address = locate(weights, row // nr, column) + row % nr * size
            return convert(splat(Repeated, address), uint32)

        return code

    value = value_decoder(scheme, field, scale_readers(scheme, fetch, ops), ops)

    @inline
    def decode(weights: PackedWeights, row: int, first: int, limit: int, target: Cursor) -> None:
        strand = row_at(weights, row)
        channel_scales = (
            load(float32, weights.channel_scales + 4 * row) if has_channel_scales else np.float32(1)
        )
        for step in range(first, limit):
            codes = read_strand(strand + step * 4 * lanes(weights), weights.stream_bytes)
            column = step * STRAND
            left = value(row_of(codes, 0), (weights, row, column), channel_scales)
            right = value(
                row_of(codes, 1),
                (weights, row, column + _RUN // group_size * group_size),
                channel_scales,
            )
            put(target, column, left)
            put(target, column + _RUN, right)

    return decode


def read_values(scheme: Scheme, isa: Isa) -> Task:
    """To float32 [height, columns], by the field's complete decoder."""
    Values = Vec(float32, _RUN)
    words = strand_of(scheme.field.bits).words

    @inline
    def put(line: Cursor, column: int, values: Tile) -> None:
        target, columns = line[0] + 4 * column, line[1]
        prefetch(target + 4 * columns)  # the next row's piece is too short to foresee
        if column + _RUN <= columns:
            store(values, target)
        elif column < columns:
            tail = on_stack(Values)
            store(values, tail)
            copy_bytes(target, tail, 4 * (columns - column))

    decode = row_decoder(scheme, scheme.field, isa, put)

    @inline
    def visit(
        params: PackParams, index: int, row: int, strand: Address, first: int, limit: int
    ) -> None:
        columns = params.weights.columns
        ahead = strand + limit * 4 * params.weights.lanes + index % ROWS_PER_TASK * 64
        for stream in unroll(words):  # between them, a task's rows fetch its next steps
            prefetch(ahead + stream * params.weights.stream_bytes)
        decode(params.weights, row, first, limit, (params.plain + 4 * index * columns, columns))

    return _over_rows(isa, visit)
