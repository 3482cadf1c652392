"""The micro-kernels for float32 `x`."""

from collections.abc import Callable

import numpy as np
from numba.types import float32

from tilequant_kernels.codec.decoders import column_decoder
from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.cpu.intrinsics.isa import Isa
from tilequant_kernels.cpu.intrinsics.isa_ops import simd_ops
from tilequant_kernels.cpu.intrinsics.njit import inline, routine
from tilequant_kernels.cpu.intrinsics.primitives import Tile, Vec
from tilequant_kernels.cpu.intrinsics.vec import add_outer, fma, load, row_of, splat, store, zeros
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
from .pack_x import XBlock


class FloatKernels:
    """Makes the `MicroKernels`. The fused ones sum a group's bare levels, then scale the sums."""

    step_lines = STRAND

    def __init__(self, scheme: Scheme, field: Field, isa: Isa, mr: int) -> None:
        self.scheme, self.isa, self.mr = scheme, isa, mr
        self.nr = isa.nr
        self.read_k_pack, self.scales = k_pack_reader(scheme, isa), panel_scale_readers(scheme, isa)
        self.decode, unit = column_decoder(scheme.codes(field), simd_ops(isa))
        self.unit, self.lift = np.float32(unit * scheme.unit), np.float32(field.lift)
        self.x_block = XBlock.of(scheme, dot=None)

    def fused(self, mr: int) -> Callable[..., Tile]:
        read_k_pack = self.read_k_pack
        look_ahead = step_prefetcher(self.scheme, self.isa, self.isa.ahead)
        decode = self.decode
        scale_of, zero_of, _, shift_of = self.scales
        group_size, _, _, x_total, _, stride = self.x_block
        k_packs = group_size // K_PACK
        unit = self.unit
        lift = self.lift
        implicit_zero = np.float32(self.scheme.implicit_zero)
        # Subtract a zero point from each level. Folded into the shift, it would leave two large
        # terms to cancel, and lose the precision of a row that is mostly zeros.
        has_zero, has_offset = (bool(self.scheme.with_role(role)) for role in ("zero", "offset"))
        Floats = Vec(float32, self.nr, mr)
        two_chains = mr == 1  # one row has too few sums to hide the latency of an FMA

        @inline
        def float_tile(
            weights: PackedWeights,
            panel: int,
            start: int,
            stop: int,
            x_blocks: Address,
            step_bytes: int,
        ) -> Tile:
            total = zeros(Floats)
            for step in range(start, stop):
                look_ahead(weights, panel, step)
                for part in unroll(STRAND // group_size):
                    sums = other = zeros(Floats)
                    cursor = weights, panel, step * STRAND + part * group_size
                    for within in unroll(k_packs):
                        k_pack = part * k_packs + within
                        columns = decode(read_k_pack(weights, panel, step, k_pack))
                        if has_zero:
                            columns += implicit_zero - zero_of(cursor)
                        for column in unroll(K_PACK):
                            x = splat(Floats, x_blocks + 4 * (K_PACK * k_pack + column), stride)
                            sums = fma(row_of(columns, column), x, sums)
                            if two_chains:
                                sums, other = other, sums
                    if two_chains:
                        sums += other
                    scale = scale_of(cursor)
                    total = fma(sums * unit, scale * lift, total)
                    if has_offset:
                        x_sums = splat(Floats, x_blocks + x_total + 4 * part, stride)
                        total = fma(x_sums, shift_of(cursor, scale), total)
                x_blocks += step_bytes
            return total

        return float_tile

    def stager(self) -> Callable[..., None]:
        """The stage is float32 [steps * 32, NR]."""
        read_k_pack, decode, (scale_of, _, _, shift_of) = self.read_k_pack, self.decode, self.scales
        group_size = self.x_block.group_size
        line_bytes = 4 * self.nr
        is_affine = self.scheme.is_affine
        unit, lift = self.unit, self.lift

        @routine
        def fill_stage(
            weights: PackedWeights, panel: int, first: int, steps: int, stage: Address
        ) -> None:
            for step in range(first, first + steps):
                for k_pack in unroll(STRAND // K_PACK):
                    group = k_pack * K_PACK // group_size
                    cursor = weights, panel, step * STRAND + group * group_size
                    scale = scale_of(cursor)
                    levels = decode(read_k_pack(weights, panel, step, k_pack))
                    values = levels * unit * (scale * lift)
                    if is_affine:
                        values += shift_of(cursor, scale)
                    store(values, stage, line_bytes)
                    stage += K_PACK * line_bytes

        return fill_stage

    def staged(self, look_ahead: Callable[..., None]) -> Callable[..., Tile]:
        """It reads only floats, so it is the same for every format."""
        mr = self.mr
        Floats, Line = Vec(float32, self.nr, mr), Vec(float32, self.nr)
        stride, line_bytes = self.x_block.nbytes, 4 * self.nr

        @inline
        def staged_tile(stage: Address, steps: int, x_blocks: Address, step_bytes: int) -> Tile:
            total = zeros(Floats)
            for _ in range(steps):
                for column in unroll(STRAND):
                    line = load(Line, stage + column * line_bytes)
                    total = add_outer(total, line, x_blocks + 4 * column, stride)
                stage += STRAND * line_bytes
                x_blocks += step_bytes
            return total

        return prefetching(staged_tile, look_ahead)
