"""The micro-kernels for int8 `x`.

A group of columns is summed as integers, and multiplied by the weights' scale. The groups of a
superblock are then summed as floats, and multiplied by the scale of `x`.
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
from tilequant_kernels.cpu.intrinsics.vec import convert, filled, fma, load, splat, store, zeros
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

    def _tile_by(self, dot: Dot, source: _Source, mr: int) -> Callable[..., Tile]:
        levels, scales, look_ahead = source
        dot4, dot4_total = byte_dot(self.isa, dot.kind)
        _, x_scale, correction, x_total, _, stride = self.x_block
        parts, group_steps = self.x_block.parts, self.x_block.group_steps
        k_packs, is_affine = STRAND // K_PACK // parts, self.scheme.is_affine
        Floats, Words = (Vec(kind, self.isa.nr, mr) for kind in (float32, int32))
        # Chosen here, since a conditional expression in the loop stops LLVM from unrolling it.
        corrections = inline(lambda address: splat(Words, address, stride))
        if not dot.bias:
            corrections = inline(lambda address: zeros(Words))

        @inline
        def superblock_tile(
            superblock: Cursor, steps: int, x_blocks: Address, step_bytes: int
        ) -> Tile:
            total = zeros(Floats)
            for first in range(0, steps, group_steps):
                count = min(group_steps, steps - first) if group_steps > 1 else 1
                for part in unroll(parts):
                    trailer = x_blocks + first * step_bytes + 4 * part
                    sums = corrections(trailer + correction)
                    for later in range(count):
                        step = first + later
                        look_ahead(superblock, step)
                        for within in unroll(k_packs):
                            k_pack = part * k_packs + within
                            x = splat(Words, x_blocks + step * step_bytes + K_PACK * k_pack, stride)
                            sums = dot4(sums, levels(superblock, step, k_pack), x)
                    scale, shift = scales(superblock, first, part)
                    total = fma(convert(dot4_total(sums), float32), scale, total)
                    if is_affine:
                        total = fma(splat(Floats, trailer + x_total, stride), shift, total)
            return total * splat(Floats, x_blocks + x_scale, stride)

        return superblock_tile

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
