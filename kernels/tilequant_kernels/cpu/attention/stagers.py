"""The only parts of attention that know a format. They decode with the products' own readers.

Each is compiled apart, and called through its entry point. So keys and values in any two formats
take one small kernel each, and the loop nest is compiled once.
"""

from numba.types import float32, int64

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import STRAND, Cursor
from tilequant_kernels.cpu.gemm.microkernel_f32 import FloatKernels
from tilequant_kernels.cpu.intrinsics.isa import Isa
from tilequant_kernels.cpu.intrinsics.njit import Task, inline
from tilequant_kernels.cpu.intrinsics.primitives import Tile, Vec
from tilequant_kernels.cpu.intrinsics.vec import load, store
from tilequant_kernels.cpu.storage.layout import PackedWeights
from tilequant_kernels.cpu.storage.pack import row_decoder
from tilequant_kernels.cpu.storage.readers import step_prefetcher
from tilequant_kernels.jit.params import Address
from tilequant_kernels.layout.fields import Field

from .planning import CHUNK
from .rows import STEP_BYTES


def stage_keys(scheme: Scheme, field: Field, isa: Isa) -> Task:
    """One panel, to float32 [whole steps, NR]: a key in each lane."""
    fill_panel, nr = FloatKernels(scheme, field, isa, mr=1).stager(), isa.nr
    look_ahead, Line = step_prefetcher(scheme, isa, 0), Vec(float32, nr)
    has_channel_scales = bool(scheme.channel_scales)

    @inline
    def stage_panel(keys: PackedWeights, panel: int, stage: Address) -> None:
        for step in range(keys.steps):
            look_ahead(keys, panel + 2, step)
        fill_panel(keys, panel, 0, keys.steps, stage)
        if has_channel_scales:
            scales = load(Line, keys.channel_scales + 4 * nr * panel)
            for line in range(stage, stage + 4 * nr * keys.columns, 4 * nr):
                store(load(Line, line) * scales, line)

    return stage_panel


def stage_values(scheme: Scheme, field: Field, isa: Isa) -> Task:
    """One step of some rows, to float32 [rows, 32]. `extent` points at (first row, limit, step)."""
    look_ahead, nr = step_prefetcher(scheme, isa, 0), isa.nr

    @inline
    def put(line: Cursor, column: int, values: Tile) -> None:
        store(values, line + 4 * column)

    decode_row = row_decoder(scheme, field, isa, put)

    @inline
    def stage_step(values: PackedWeights, extent: Address, stage: Address) -> None:
        first, limit, step = load(int64, extent), load(int64, extent + 8), load(int64, extent + 16)
        for row in range(first, limit):
            if row % nr == 0:
                look_ahead(values, (row + CHUNK) // nr, step)
            line = stage + (row - first) * STEP_BYTES
            decode_row(values, row, step, step + 1, line - 4 * STRAND * step)

    return stage_step
