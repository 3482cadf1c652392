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
    opaque,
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


_SHAPES = [(SIDE, ROW_BYTES)] * 4 + [(SIDE, STRAND)] * 2 + [(STRAND // K_PACK, ROW_BYTES)] * 2
_CONFIGURATION = struct.pack(
    "<B15x8H16x8B8x", 1, *(width for _, width in _SHAPES), *(rows for rows, _ in _SHAPES)
)


def _one_of(*texts: str) -> Callable[..., Any]:
    """Make `run(choice, *integers)`, which runs one of these statements.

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
_store = _one_of(*(f"tilestored %tmm{sums}, ($0,$1)" for sums in SUMS))
_multiply = _one_of(
    *(
        f"tileloadd ($0,$1), %tmm{x}; tileloadd ($2,$3), %tmm{w}; "
        f"tilezero %tmm{sums}; tdpbssd %tmm{w}, %tmm{x}, %tmm{sums}"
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
        """Pipelined: while AMX multiplies one step, the vector units scale an earlier one.

        The turns go through the left half of the panel, and on into the right without a pause.
        """
        _, x_scale, _, x_total, _, stride = self.x_block
        group_steps, is_affine = self.x_block.group_steps, self.scheme.is_affine
        line_bytes, sum_bytes = 4 * self.isa.nr, SIDE * ROW_BYTES
        staged_bytes, scale_at = self.step_lines * line_bytes, STRAND // K_PACK * line_bytes
        Floats, Words, Line = Vec(float32, SIDE, SIDE), Vec(int32, SIDE, SIDE), Vec(float32, SIDE)
        Ring, Panel = Vec(uint8, len(SUMS) * sum_bytes), Vec(float32, 2 * SIDE, SIDE)

        @inline
        def multiply(superblock: Cursor, half: int, turn: int, ring: Address) -> None:
            """A `turn` past this half's steps belongs to the next half."""
            stage, steps, x_blocks, step_bytes = superblock
            half, step = half + turn // SUPERBLOCK_STEPS, turn % SUPERBLOCK_STEPS
            x, w = x_blocks + step * step_bytes, stage + half * ROW_BYTES + step * staged_bytes
            if half < 2 and step < steps:
                _multiply(turn % 4, x, stride, w, line_bytes)
            if turn >= STORE_LAG:
                done = (turn - STORE_LAG) % 4
                _store(done, ring + done * sum_bytes, ROW_BYTES)

        @inline
        def add_group(superblock: Cursor, half: int, first: int, group: Tile, total: Tile) -> Tile:
            stage, _, x_blocks, step_bytes = superblock
            scale = stage + half * ROW_BYTES + first * staged_bytes + scale_at
            total = fma(group, load(Line, scale), total)
            if is_affine:
                x_totals = x_blocks + first * step_bytes + x_total
                total = add_outer(total, load(Line, scale + line_bytes), x_totals, stride)
            return total

        @inline
        def fetch(share: PrefetchShare, number: int) -> None:
            """All at once, the prefetches would stall the core, and cost 20% at 16 rows."""
            step = share.first + number * share.stride
            if step < share.limit:
                look_ahead(share.weights, share.panel, step)

        @inline
        def half_tile(superblock: Cursor, share: PrefetchShare, half: int, ring: Address) -> Tile:
            _, steps, x_blocks, step_bytes = superblock
            total, group = zeros(Floats), filled(Floats, NO_ADDEND)
            for step in unroll(SUPERBLOCK_STEPS):
                if step % 2 == 0:
                    fetch(share, (half * SUPERBLOCK_STEPS + step) // 2)
                multiply(superblock, half, step + SCALE_LAG, ring)
                if step < steps:
                    sums = load(Words, ring + step % 4 * sum_bytes, ROW_BYTES)
                    x_scales = x_blocks + step * step_bytes + x_scale
                    group = add_outer(group, convert(sums, float32), x_scales, stride)
                first = step + 1 - group_steps
                if first >= 0 and first % group_steps == 0:
                    if first < steps:
                        total = add_group(superblock, half, first, group, total)
                    group = filled(Floats, NO_ADDEND)
            return total

        @inline
        def matrix_tile(
            stage: Address, steps: int, x_blocks: Address, step_bytes: int, share: PrefetchShare
        ) -> Tile:
            superblock, ring = (stage, steps, x_blocks, step_bytes), on_stack(Ring)
            for turn in unroll(SCALE_LAG):
                multiply(superblock, 0, turn, ring)
            lines = on_stack(Panel)
            for half in range(opaque(2)):  # unrolled, the halves would spill each other's totals
                store(
                    half_tile(superblock, share, half, ring), lines + half * ROW_BYTES, line_bytes
                )
            return load(Panel, lines, line_bytes)

        return matrix_tile
