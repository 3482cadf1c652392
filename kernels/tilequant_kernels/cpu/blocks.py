"""How the CPU's encoders address a band: its blocks of values, and their codes in the grids."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba.types import float32, int32

from ..decoders import decoder
from ..encode.job import MAX_GRIDS, RUN
from ..encode.recipes import outer_block
from ..encode.rounding import MAGNITUDE
from ..layout.scheme import Scheme
from ..terms import Term, block_terms
from .isa import Isa
from .jit import Address, inline
from .panels import UNSIGNED
from .simd import vector_ops
from .vec import Tile, Vec, lane, largest, load, maximum, store, view

Run = Vec(float32, RUN)
WHOLE_ROW = 1 << 62


class Job(NamedTuple):
    """All arrays are contiguous, and `columns` is padded with zeros to whole runs.

    x           float32 [rows, columns]
    codes       uint8   [rows, columns]
    ranges      float32 [rows, blocks, 2], each block's (low, high); null to measure them
    importance  float32 [columns], zero in the padding
    errors      float32 [rows, blocks], each block's weighted squared error; may be null
    reports     int32   [tasks, 2]
    """

    rows: int
    columns: int
    task_blocks: int
    tensor_scale_bits: int
    x: Address
    codes: Address
    ranges: Address
    importance: Address
    errors: Address
    reports: Address
    grids: tuple[Address, ...]


NO_JOB = Job(0, 0, 0, 0, 0, 0, 0, 0, 0, 0, (0,) * MAX_GRIDS)


class Block(NamedTuple):
    """`count` values from `column` of `row`. `index` counts the band's outer blocks."""

    job: Job
    row: int
    column: int
    count: int
    index: int


@inline
def start_of(block: Block) -> int:
    return block.row * block.job.columns + block.column


@inline
def run_at(block: Block, offset: int) -> Tile:
    return load(Run, block.job.x + 4 * (start_of(block) + offset))


@inline
def value_at(block: Block, offset: int) -> np.float32:
    return load(float32, block.job.x + 4 * (start_of(block) + offset))


@inline
def _ordered(bits: Tile) -> Tile:
    """Between a float's bits and an integer that sorts as the float does, with NaN at the ends."""
    return bits ^ (bits >> 31 & MAGNITUDE)


@inline
def measure(block: Block) -> tuple[np.float32, np.float32]:
    """The least and the greatest value. One of them is NaN if any value is."""
    highs = _ordered(view(run_at(block, 0), int32))
    lows = highs ^ -1
    for offset in range(RUN, block.count, RUN):
        keys = _ordered(view(run_at(block, offset), int32))
        highs, lows = maximum(highs, keys), maximum(lows, keys ^ -1)
    low, high = _ordered(largest(lows) ^ -1), _ordered(largest(highs))
    return lane(view(low, float32), 0), lane(view(high, float32), 0)


class Cells:
    """The makers of the functions that find a block's numbers in the band's grids."""

    def __init__(self, scheme: Scheme, isa: Isa) -> None:
        self.scheme, self.ops = scheme, vector_ops(isa)
        self.terms = block_terms(scheme, lambda slot: self.get(scheme.inner[slot]), self.ops)

    def _locator(self, position: int) -> Callable[[Block], Address]:
        grid, outer = self.scheme.grids[position], outer_block(self.scheme)
        size, length = grid.dtype.itemsize, grid.block or WHOLE_ROW
        per_block = (outer or WHOLE_ROW) // length

        @inline
        def locate(block: Block) -> Address:
            cell = block.index * per_block + block.column // length % per_block
            return block.job.grids[position] + size * cell

        return locate

    def get(self, position: int) -> Term:
        locate, Code = self._locator(position), UNSIGNED[self.scheme.grids[position].dtype.itemsize]
        return inline(lambda block: np.int64(load(Code, locate(block))))

    def put(self, position: int) -> Callable[[Block, int], None]:
        locate, Code = self._locator(position), self.scheme.grids[position].dtype.type
        return inline(lambda block, code: store(Code(code), locate(block)))

    def line(self) -> Callable[[Block], tuple[np.float32, np.float32, np.float32]]:
        """Make `line(block)`: the terms of `value = (level - zero) * step + offset`, step first."""
        scale, zero, offset, _ = self.terms
        from_bits, unit = self.ops.from_bits, np.float32(self.scheme.unit)
        # A scale that spans the row is outside the kernels' terms, but is the block's own here.
        row_scale = self._number(0) if 0 in self.scheme.outer else scale

        @inline
        def line(block: Block) -> tuple[np.float32, np.float32, np.float32]:
            step = row_scale(block) * from_bits(block.job.tensor_scale_bits) * unit
            # An absent offset is -0.0, and subtracting that would lose the sign of a zero.
            return step, zero(block), offset(block) + np.float32(0)

        return line

    def _number(self, position: int) -> Term:
        code, decode = self.get(position), decoder(self.scheme.grids[position].field, self.ops)
        return inline(lambda block: decode(code(block)))
