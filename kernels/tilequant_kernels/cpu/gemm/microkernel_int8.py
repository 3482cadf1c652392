"""The micro-kernels for int8 `x`.

`x` has a scale for every 32 columns, and the weights one for each group. The columns that share
both are summed as integers. Those sums are multiplied by the scale that changes more often, and
added up as floats for as long as the other stays the same.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from numba.types import float32, int32, uint8

from tilequant_kernels.codec.decoders import byte_decoder
from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import STRAND, Cursor
from tilequant_kernels.cpu.intrinsics.isa import Dot, Isa
from tilequant_kernels.cpu.intrinsics.isa_ops import byte_dot, simd_ops
from tilequant_kernels.cpu.intrinsics.njit import inline, routine
from tilequant_kernels.cpu.intrinsics.primitives import Tile, Vec
from tilequant_kernels.cpu.intrinsics.vec import (
    NO_ADDEND,
    add_outer,
    convert,
    filled,
    fma,
    load,
    splat,
    store,
    zeros,
)
from tilequant_kernels.cpu.storage.layout import K_PACK, PackedWeights
from tilequant_kernels.cpu.storage.readers import (
    k_pack_reader,
    panel_scale_readers,
    step_prefetcher,
)
from tilequant_kernels.jit.params import Address
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.fields import Field

from .microkernel import prefetching
from .pack_x import SUPERBLOCK_STEPS, XBlock


class _Source(NamedTuple):
    """Where a micro-kernel finds one superblock of one weight panel, given a cursor at its start.

    levels(cursor, step, k_pack)  four columns' levels, a byte each, for each lane
    scales(cursor, step, part)    the scale and the shift of the group that begins there
    look_ahead(cursor, step)      prefetches later steps
    """

    levels: Callable[..., Tile]
    scales: Callable[..., tuple[Tile, Tile]]
    look_ahead: Callable[..., None]


class Int8Kernels:
    """Makes the `MicroKernels`. Fused and staged differ only in their `_Source`."""

    def __init__(self, scheme: Scheme, field: Field, isa: Isa, mr: int) -> None:
        self.scheme, self.isa, self.mr = scheme, isa, mr
        self.dot = Dot.of(isa, scheme)
        self.x_block = XBlock.of(scheme, self.dot)
        # A staged step has a line for each K pack, then a scale and a shift for each group in it.
        self.step_lines = STRAND // K_PACK + self.x_block.parts * (1 + scheme.is_affine)
        self.codes, self.staged_bias = scheme.codes(field), self.dot.bias
        self._packed = functools.cache(self._packed_source)

    def _packed_source(self, bias: int) -> _Source:
        """The cursor is `(weights, panel, first step)`."""
        read_k_pack, group_size = k_pack_reader(self.scheme, self.isa), self.dot.group_size
        decode = byte_decoder(self.codes, bias, simd_ops(self.isa))
        scale_of, _, _, shift_of = panel_scale_readers(self.scheme, self.isa)
        look_ahead = step_prefetcher(self.scheme, self.isa, self.isa.ahead)
        Line = Vec(float32, self.isa.nr)

        @inline
        def levels(superblock: Cursor, step: int, k_pack: int) -> Tile:
            weights, panel, first = superblock
            return decode(read_k_pack(weights, panel, first + step, k_pack))

        @inline
        def scales(superblock: Cursor, step: int, part: int) -> tuple[Tile, Tile]:
            weights, panel, first = superblock
            cursor = weights, panel, (first + step) * STRAND + part * group_size
            scale = filled(Line, scale_of(cursor))
            return scale, filled(Line, shift_of(cursor, scale))

        @inline
        def ahead(superblock: Cursor, step: int) -> None:
            weights, panel, first = superblock
            look_ahead(weights, panel, first + step)

        return _Source(levels, scales, ahead)

    def _staged(self) -> _Source:
        """The cursor is the stage's address."""
        line_bytes, parts = 4 * self.isa.nr, self.x_block.parts
        step_bytes, is_affine = self.step_lines * line_bytes, self.scheme.is_affine
        Bytes, Line = Vec(uint8, line_bytes), Vec(float32, self.isa.nr)

        @inline
        def levels(stage: Address, step: int, k_pack: int) -> Tile:
            return load(Bytes, stage + step * step_bytes + k_pack * line_bytes)

        @inline
        def scales(stage: Address, step: int, part: int) -> tuple[Tile, Tile]:
            scale = stage + step * step_bytes + (STRAND // K_PACK + part) * line_bytes
            return load(Line, scale), load(Line, scale + parts * line_bytes * is_affine)

        return _Source(levels, scales, inline(lambda stage, step: None))

    def _superblock_tile(self, source: _Source, mr: int) -> Callable[..., Tile]:
        """Both dot products give the same integers, so the choice of one changes no result."""
        usual = self._tile_by(self.dot, source, mr)
        if not self.dot.x_limit:
            return usual
        biased, bias = source.levels, self.dot.bias
        signed = source._replace(
            levels=inline(lambda at, step, pack: biased(at, step, pack) - bias)
        )
        widening = self._tile_by(Dot("signed", self.dot.group_size), signed, mr)
        is_heavy_at, stride = self.x_block.is_heavy, self.x_block.nbytes

        @inline
        def either(superblock: Cursor, steps: int, x_blocks: Address, step_bytes: int) -> Tile:
            is_heavy = 0
            for row in unroll(mr):
                is_heavy |= load(int32, x_blocks + row * stride + is_heavy_at)
            if is_heavy:
                return widening(superblock, steps, x_blocks, step_bytes)
            return usual(superblock, steps, x_blocks, step_bytes)

        return either

    def _part_summer(self, dot: Dot, source: _Source, mr: int) -> Callable[..., Tile]:
        """Make `sum_part(superblock, step, part, x_block)`: integer sums, converted to floats."""
        levels, (dot4, dot4_total) = source.levels, byte_dot(self.isa, dot.kind)
        correction, stride = self.x_block.correction, self.x_block.nbytes
        k_packs, Words = STRAND // K_PACK // self.x_block.parts, Vec(int32, self.isa.nr, mr)
        # Chosen here, since a conditional expression in the loop stops LLVM from unrolling it.
        corrections = inline(lambda address: splat(Words, address, stride))
        if not dot.bias:
            corrections = inline(lambda address: zeros(Words))

        @inline
        def sum_part(superblock: Cursor, step: int, part: int, x_block: Address) -> Tile:
            sums = corrections(x_block + correction + 4 * part)
            for within in unroll(k_packs):
                k_pack = part * k_packs + within
                x = splat(Words, x_block + K_PACK * k_pack, stride)
                sums = dot4(sums, levels(superblock, step, k_pack), x)
            return convert(dot4_total(sums), float32)

        return sum_part

    def _tile_by(self, dot: Dot, source: _Source, mr: int) -> Callable[..., Tile]:
        sum_part, (_, scales, look_ahead) = self._part_summer(dot, source, mr), source
        _, x_scale, _, x_total, _, stride = self.x_block
        parts, group_steps = self.x_block.parts, self.x_block.group_steps
        Floats, is_affine = Vec(float32, self.isa.nr, mr), self.scheme.is_affine

        @inline
        def by_groups(superblock: Cursor, steps: int, x_blocks: Address, step_bytes: int) -> Tile:
            total = zeros(Floats)
            for first in range(0, steps, group_steps):
                count = min(group_steps, steps - first) if group_steps > 1 else 1
                group = filled(Floats, NO_ADDEND)
                for step in range(first, first + count):
                    look_ahead(superblock, step)
                    x_block = x_blocks + step * step_bytes
                    sums = sum_part(superblock, step, 0, x_block)
                    group = add_outer(group, sums, x_block + x_scale, stride)
                scale, shift = scales(superblock, first, 0)
                total = fma(group, scale, total)
                if is_affine:
                    x_totals = x_blocks + first * step_bytes + x_total
                    total = add_outer(total, shift, x_totals, stride)
            return total

        @inline
        def by_steps(superblock: Cursor, steps: int, x_block: Address, step_bytes: int) -> Tile:
            total = zeros(Floats)
            for step in range(steps):
                look_ahead(superblock, step)
                block = filled(Floats, NO_ADDEND)
                for part in unroll(parts):
                    sums = sum_part(superblock, step, part, x_block)
                    scale, shift = scales(superblock, step, part)
                    block = fma(sums, scale, block)
                    if is_affine:
                        total = add_outer(total, shift, x_block + x_total + 4 * part, stride)
                total = add_outer(total, block, x_block + x_scale, stride)
                x_block += step_bytes
            return total

        return by_steps if parts > 1 else by_groups

    def fused(self, mr: int) -> Callable[..., Tile]:
        superblock_tile = self._superblock_tile(self._packed(self.dot.bias), mr)
        Floats = Vec(float32, self.isa.nr, mr)

        @inline
        def fused_tile(
            weights: PackedWeights,
            panel: int,
            start: int,
            stop: int,
            x_blocks: Address,
            step_bytes: int,
        ) -> Tile:
            total = zeros(Floats)
            for first in range(start, stop, SUPERBLOCK_STEPS):
                steps = min(SUPERBLOCK_STEPS, stop - first)
                total += superblock_tile((weights, panel, first), steps, x_blocks, step_bytes)
                x_blocks += SUPERBLOCK_STEPS * step_bytes
            return total

        return fused_tile

    def stager(self) -> Callable[..., None]:
        levels, scales, _ = self._packed(self.staged_bias)
        line_bytes, parts = 4 * self.isa.nr, self.x_block.parts
        step_bytes, group_steps = self.step_lines * line_bytes, self.x_block.group_steps
        is_affine = self.scheme.is_affine

        @routine
        def fill_stage(
            weights: PackedWeights, panel: int, first: int, steps: int, stage: Address
        ) -> None:
            for step in range(steps):
                for k_pack in unroll(STRAND // K_PACK):
                    store(
                        levels((weights, panel, first), step, k_pack), stage + k_pack * line_bytes
                    )
                if step % group_steps == 0:
                    for part in unroll(parts):
                        scale, shift = scales((weights, panel, first), step, part)
                        target = stage + (STRAND // K_PACK + part) * line_bytes
                        store(scale, target)
                        if is_affine:
                            store(shift, target + parts * line_bytes)
                stage += step_bytes

        return fill_stage

    def staged(self, look_ahead: Callable[..., None]) -> Callable[..., Tile]:
        """A stage is one superblock deep."""
        return prefetching(self._superblock_tile(self._staged(), self.mr), look_ahead)
