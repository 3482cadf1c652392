"""Quantizes new rows straight into their lanes of a stack's panels."""

import ctypes
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba.types import float32, int32, int64, uint8, uint32

from tilequant_kernels.codec.decoders import decoder
from tilequant_kernels.codec.encode.recipes import Recipe
from tilequant_kernels.codec.encode.request import RUN
from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import STRAND, word_writer
from tilequant_kernels.cpu.intrinsics.isa import Isa
from tilequant_kernels.cpu.intrinsics.isa_ops import vector_ops
from tilequant_kernels.cpu.intrinsics.njit import Task, inline
from tilequant_kernels.cpu.intrinsics.primitives import Vec
from tilequant_kernels.cpu.intrinsics.vec import load, store, zeros
from tilequant_kernels.cpu.quantize.blocks import EncodeParams
from tilequant_kernels.cpu.quantize.encode import TASK_VALUES, encode_blocks
from tilequant_kernels.cpu.runtime import pool
from tilequant_kernels.cpu.runtime.loader import address_of, compiled, pack_params
from tilequant_kernels.cpu.storage.growing import GrowingStack
from tilequant_kernels.cpu.storage.layout import NO_WEIGHTS, PackedWeights, strand_of
from tilequant_kernels.cpu.storage.matrix import HostMatrix
from tilequant_kernels.cpu.storage.readers import line_locator
from tilequant_kernels.jit.params import MAX_SCALE_TENSORS, WHOLE_ROW, Address, late_packer
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.counting import ceil_div, round_up
from tilequant_kernels.layout.numbers import F32
from tilequant_kernels.planning.attention import (
    LARGEST_BITS,
    LONGEST_BUFFER_ROW,
    ONE_BITS,
    NewRows,
    Strides,
)
from tilequant_kernels.storage.base import TAME_SCALE

from .rows import Rotation, fetch_row, rotation_table, row_at

# The offsets of one row's arrays in a task's scratch. Its floats come first.
_CODES = 4 * LONGEST_BUFFER_ROW
_SCALES, _SCALES_BYTES = _CODES + LONGEST_BUFFER_ROW + 64, 4 * LONGEST_BUFFER_ROW // RUN
_REPORT = _SCALES + MAX_SCALE_TENSORS * _SCALES_BYTES

_Strand = Vec(uint8, STRAND)


class AppendParams(NamedTuple):
    """Row `i` of each of the source's matrices becomes row `first + i` of the stack's.

    targets     the table of `HostMatrix.targets`
    importance  for a search: ones, with zeros up to a whole run
    flags       two bytes, which any task may set: a row was refused; a scale is not tame
    """

    weights: PackedWeights
    targets: Address
    pitch: int
    importance: Address
    flags: Address
    rows: int
    task_rows: int
    heads: int
    positions: int
    strides: Strides
    rotation: Rotation
    first: int
    source: Address


_NO_PARAMS = AppendParams(
    NO_WEIGHTS, 0, 0, 0, 0, 0, 0, 0, 0, Strides(0, 0, 0), Rotation(0, 0), 0, 0
)
PARAMS_BYTES = len(pack_params(_NO_PARAMS))


def _scale_placer(scheme: Scheme, position: int, isa: Isa) -> Callable[..., np.float32]:
    """Make `place(params, row, scratch)`, for the scale tensors from `position` on.

    It gives the product of the channel scales among them.
    """
    if position == len(scheme.scale_tensors):
        return inline(lambda params, row, scratch: np.float32(1))
    scales, nr, rest = (
        scheme.scale_tensors[position],
        isa.nr,
        _scale_placer(scheme, position + 1, isa),
    )
    Code, size, block = scales.dtype.type, scales.dtype.itemsize, scales.block or WHOLE_ROW
    decode, entry = decoder(scales.field, vector_ops(isa)), strand_of(scheme.field.bits).words
    is_channel_scale = position in scheme.channel_scales
    is_group_scale = position in scheme.group_scales

    @inline
    def place(params: AppendParams, row: int, scratch: Address) -> np.float32:
        listed, product = params.targets + 32 * (entry + position), rest(params, row, scratch)
        target = load(int64, listed) + row // nr * load(int64, listed + 8) + row % nr * size
        for index in range((params.weights.columns + block - 1) // block):
            code = load(Code, scratch + _SCALES + position * _SCALES_BYTES + index * size)
            store(code, target + index * nr * size)
            number = decode(np.int64(code))
            if is_channel_scale:
                product *= number
            if is_group_scale and abs(number) > TAME_SCALE:
                store(np.uint8(1), params.flags + 1)
        return product

    return place


def append_rows(scheme: Scheme, recipe: Recipe, sums_halves: bool, isa: Isa) -> Task:
    """It encodes with the kernel of `quantize`, so the two give the same bytes."""
    encode, strand = (
        encode_blocks(scheme, recipe, sums_halves, False, isa),
        strand_of(scheme.field.bits),
    )
    k_pack = inline(lambda codes, index: np.int64(load(uint32, codes + 4 * index)))
    make_word, place_scales = word_writer(strand, k_pack, inline), _scale_placer(scheme, 0, isa)
    nr, words, line_at = isa.nr, strand.words, line_locator(isa)
    has_channel_scales = bool(scheme.channel_scales)

    @inline
    def encode_row(params: AppendParams, scratch: Address) -> None:
        columns, scales = params.weights.columns, scratch + _SCALES
        scale_tensors = (
            scales, scales + _SCALES_BYTES, scales + 2 * _SCALES_BYTES, scales + 3 * _SCALES_BYTES
        )  # fmt: skip
        padded, codes, report = (
            (columns + RUN - 1) // RUN * RUN,
            scratch + _CODES,
            scratch + _REPORT,
        )
        band = EncodeParams(
            1, padded, padded, ONE_BITS, scratch, codes, 0, params.importance, 0, report,
            scale_tensors, 0,
        )  # fmt: skip
        encode(band, 0)
        store(zeros(_Strand), codes + columns)
        if load(int32, report) > LARGEST_BITS or load(int32, report + 4):
            store(np.uint8(1), params.flags)

    @inline
    def append(params: AppendParams, task: int, scratch: Address) -> None:
        weights, start = params.weights, task * params.task_rows
        for index in range(start, min(start + params.task_rows, params.rows)):
            matrix, position = divmod(index, params.positions)
            batch, head = divmod(matrix, params.heads)
            source = row_at(params.source, params.strides, batch, head, position)
            fetch_row(source, weights.columns, params.rotation, position, scratch)
            encode_row(params, scratch)

            row = matrix * params.pitch + params.first + position
            for step in range(weights.steps):
                codes, lane = scratch + _CODES + step * STRAND, line_at(weights, row // nr, step)
                for word in unroll(words):
                    target = lane + 4 * (row % nr) + word * weights.stream_bytes
                    store(np.uint32(make_word(codes, word)), target)
            product = place_scales(params, row, scratch)
            if has_channel_scales:
                store(float32(product), weights.channel_scales + 4 * row)

    return append


class Append:
    """Prepared for a stack's present memory, and one layout of new rows. One thread runs it."""

    def __init__(
        self, stack: GrowingStack, recipe: Recipe, new: NewRows, is_interleaved: bool = False
    ) -> None:
        matrix, rows = stack.whole, stack.matrices * new.positions
        scheme, columns = matrix.scheme, matrix.columns
        sums_halves = new.was_float16 and bool(scheme.with_role("spare"))
        self.entry = compiled(append_rows, _NO_PARAMS, scheme, recipe, sums_halves, matrix.isa)
        searched = round_up(columns, RUN) * bool(recipe.budgets)
        self._importance = (np.arange(searched) < columns).astype(np.float32)
        self._flags, task_rows = ctypes.c_uint16(), ceil_div(TASK_VALUES, columns)
        self.tasks, self._is_interleaved = ceil_div(rows, task_rows), is_interleaved
        params = AppendParams(
            matrix.packed,
            address_of(matrix.targets),
            stack.pitch,
            address_of(self._importance),
            ctypes.addressof(self._flags),
            rows,
            task_rows,
            new.heads,
            new.positions,
            new.strides,
            Rotation(is_interleaved, 0),
            first=0,
            source=0,
        )
        self._pack_params = late_packer(params, ("rotation.table", "first", "source"))

    def begin(self, table: Address, first: int, source: np.ndarray) -> bytes:
        """The tasks' params."""
        self._flags.value = 0
        return self._pack_params(table, first, address_of(source))

    def run(
        self, matrix: HostMatrix, first: int, source: np.ndarray, threads: int, table: Address = 0
    ) -> bool:
        pool.run(self.entry, self.begin(table, first, source), self.tasks, threads)
        return self.settle(matrix)

    def run_turned(
        self,
        matrix: HostMatrix,
        source: np.ndarray,
        frequencies: bytes,
        position: int,
        threads: int,
    ) -> bool:
        """Into an empty stack, for rows that belong at `position` in another."""
        if not frequencies:
            return self.run(matrix, 0, source, threads)
        table = rotation_table(frequencies, position, source.shape[-2], self._is_interleaved)
        return self.run(matrix, 0, source, threads, address_of(table))

    def settle(self, matrix: HostMatrix) -> bool:
        """After the tasks: whether the format held every row."""
        if not self._flags.value:
            return True
        is_refused, has_wild_scale = bytes(self._flags)
        if has_wild_scale and not is_refused:
            matrix.range_flags = matrix.range_flags._replace(largest_scale=F32.largest)
        return not is_refused
