"""The staged int8 micro-kernel on Intel's AMX. Its sums equal the vector kernel's, bit for bit.

Of the eight tile registers, four hold sums, two hold 16 rows of `x`, and two hold one step of half
a weight panel. The processor does not rename tile registers, so successive steps rotate through
them. Otherwise each would wait for the one before.
"""

import struct
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.types import float32, int32, uint8

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import STRAND, Cursor
from tilequant_kernels.cpu.intrinsics.isa import Isa
from tilequant_kernels.cpu.intrinsics.njit import Task, inline
from tilequant_kernels.cpu.intrinsics.primitives import I8, Definition, Tile, Value, Vec, primitive
from tilequant_kernels.cpu.intrinsics.vec import (
    NO_ADDEND,
    add_outer,
    convert,
    filled,
    fma,
    load,
    on_stack,
    side_by_side,
    store,
    zeros,
)
from tilequant_kernels.cpu.storage.layout import K_PACK
from tilequant_kernels.jit.params import Address
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.fields import Field

from .microkernel import PrefetchShare
from .microkernel_int8 import Int8Kernels
from .pack_x import SUPERBLOCK_STEPS

SIDE, ROW_BYTES = 16, 64  # a tile register's rows or 32-bit lanes, and the bytes of one row
SUMS, OPERANDS = (0, 1, 2, 3), ((4, 6), (5, 7))  # the registers' numbers
STORE_LAG, SCALE_LAG = 1, 3  # in steps: a product takes 52 cycles, and its store some 200 more
FETCHES = SUPERBLOCK_STEPS // 2  # the most steps that each half of a panel prefetches from

_SHAPES = [(SIDE, ROW_BYTES)] * 4 + [(SIDE, STRAND)] * 2 + [(STRAND // K_PACK, ROW_BYTES)] * 2
_CONFIGURATION = struct.pack(
    "<B15x8H16x8B8x", 1, *(width for _, width in _SHAPES), *(rows for rows, _ in _SHAPES)
)


def _one_of(*texts: str) -> Callable[..., Any]:
    """Make `run(choice, *integers)`, which runs one of these statements, or none for -1.

    Tile registers are named in an instruction's text, so each choice needs a statement of its own.
    """

    @primitive
    def run(*kinds: Any) -> Definition:
        def emit(b: Any, row: int, choice: Value, *values: Value) -> Value:
            kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
            for number, text in enumerate(texts):
                with b.if_then(b.icmp_signed("==", choice, choice.type(number))):
                    b.asm(kind, text, "r," * len(values) + "~{memory}", values, side_effect=True)
            return I8(0)

        return types.int8, emit

    return run


_configure, _save_configuration = _one_of("ldtilecfg ($0)"), _one_of("sttilecfg ($0)")
_clear = _one_of(*(f"tilezero %tmm{sums}" for sums in SUMS))
_store = _one_of(*(f"tilestored %tmm{sums}, ($0,$1)" for sums in SUMS))
_add_product = _one_of(
    *(
        f"tileloadd ($0,$1), %tmm{x}; tileloadd ($2,$3), %tmm{w}; "
        f"tdpbssd %tmm{w}, %tmm{x}, %tmm{sums}"
        for sums, (x, w) in zip(SUMS, 2 * OPERANDS, strict=True)
    )
)


def with_tile_registers(task: Task) -> Task:
    """Configure AMX for a task, then restore it: ggml sets it once, and faults on a change."""
    Configuration, words = Vec(uint8, 64), struct.unpack("8q", _CONFIGURATION)

    @inline
    def configured(params: Any, index: int, scratch: Address) -> None:
        configuration, theirs = on_stack(Configuration), on_stack(Configuration)
        _save_configuration(0, theirs)
        for word in unroll(8):
            store(words[word], configuration + 8 * word)
        _configure(0, configuration)
        task(params, index, scratch)
        _configure(0, theirs)

    return configured


class AmxKernels(Int8Kernels):
    def __init__(self, scheme: Scheme, field: Field, isa: Isa, mr: int) -> None:
        super().__init__(scheme, field, isa, mr)
        self.staged_bias = 0  # AMX takes signed weights

    def staged(self, look_ahead: Callable[..., None]) -> Callable[..., Tile]:
        half_tile = self._half_tile(look_ahead)

        @inline
        def matrix_tile(
            stage: Address, steps: int, x_blocks: Address, step_bytes: int, share: PrefetchShare
        ) -> Tile:
            left = half_tile((stage, steps, x_blocks, step_bytes), share, 0)
            right = half_tile((stage + ROW_BYTES, steps, x_blocks, step_bytes), share, FETCHES)
            return side_by_side(left, right)

        return matrix_tile

    def _half_tile(self, look_ahead: Callable[..., None]) -> Callable[..., Tile]:
        """Pipelined: while AMX multiplies one step, the vector units scale an earlier one."""
        _, x_scale, _, x_total, _, stride = self.x_block
        group_steps, is_affine = self.x_block.group_steps, self.scheme.is_affine
        line_bytes, sum_bytes = 4 * self.isa.nr, SIDE * ROW_BYTES
        staged_bytes, scale_at = self.step_lines * line_bytes, STRAND // K_PACK * line_bytes
        Floats, Words, Line = Vec(float32, SIDE, SIDE), Vec(int32, SIDE, SIDE), Vec(float32, SIDE)
        AllSums, turns = Vec(uint8, SUPERBLOCK_STEPS * sum_bytes), SUPERBLOCK_STEPS + SCALE_LAG

        @inline
        def multiply(superblock: Cursor, turn: int, sums: Address) -> None:
            stage, steps, x_blocks, step_bytes = superblock
            if turn < SUPERBLOCK_STEPS:
                x, w = x_blocks + turn * step_bytes, stage + turn * staged_bytes
                _clear(turn % 4)
                _add_product(turn % 4 if turn < steps else -1, x, stride, w, line_bytes)
            step = turn - STORE_LAG
            if 0 <= step < SUPERBLOCK_STEPS:
                _store(step % 4, sums + step * sum_bytes, ROW_BYTES)

        @inline
        def add_group(superblock: Cursor, first: int, group: Tile, total: Tile) -> Tile:
            stage, _, x_blocks, step_bytes = superblock
            scale = stage + first * staged_bytes + scale_at
            total = fma(group, load(Line, scale), total)
            if is_affine:
                x_totals = x_blocks + first * step_bytes + x_total
                total = add_outer(total, load(Line, scale + line_bytes), x_totals, stride)
            return total

        @inline
        def fetch_in_turn(share: PrefetchShare, fetched: int, turn: int) -> None:
            """All at once, the prefetches would stall the core, and cost 20% at 16 rows."""
            for fetch in unroll(FETCHES):
                step = share.first + (fetched + fetch) * share.stride
                if turn == fetch * turns // FETCHES and step < share.limit:
                    look_ahead(share.weights, share.panel, step)

        @inline
        def half_tile(superblock: Cursor, share: PrefetchShare, fetched: int) -> Tile:
            _, steps, x_blocks, step_bytes = superblock
            total, group, sums = zeros(Floats), filled(Floats, NO_ADDEND), on_stack(AllSums)
            for turn in unroll(turns):
                fetch_in_turn(share, fetched, turn)
                multiply(superblock, turn, sums)
                step = turn - SCALE_LAG
                if 0 <= step < steps:
                    products = convert(load(Words, sums + step * sum_bytes, ROW_BYTES), float32)
                    group = add_outer(
                        group, products, x_blocks + step * step_bytes + x_scale, stride
                    )
                first = step + 1 - group_steps
                if first >= 0 and first % group_steps == 0:
                    if first < steps:
                        total = add_group(superblock, first, group, total)
                    group = filled(Floats, NO_ADDEND)
            return total

        return half_tile
