"""Where a task keeps its sums between passes along K, and how long ones stay accurate.

Each float32 addition rounds at the size of the sum so far, so the error grows with the count of
them: to 3e-4 over a million equal terms. Long sums are therefore carried into float64 totals
every so often, and begin again from zero.
"""

import functools
from collections.abc import Callable

from numba.types import float32, float64

from tilequant_kernels.cpu.intrinsics.njit import inline, routine
from tilequant_kernels.cpu.intrinsics.primitives import Tile, Vec
from tilequant_kernels.cpu.intrinsics.vec import convert, load, store, zeros
from tilequant_kernels.jit.params import Address

from .planning import MC, NC

# The offsets of these in a task's scratch. What follows `SUMS_BYTES` is free for a stage.
PARTIALS = 0  # float32 [MC * NC]
TOTALS = 4 * MC * NC  # float64 [MC * NC]
SUMS_BYTES = TOTALS + 8 * MC * NC

_CARRY_PASSES = 64  # adding this many errs by 2e-6 at most
_LANES = 16
_Floats, _Doubles = Vec(float32, _LANES), Vec(float64, _LANES)


@routine
def carry(sums: Address, totals: Address, count: int, is_first: bool, is_last: bool) -> None:
    """Move `count` sums into their totals. The last time, leave the totals in place of the sums."""
    for at in range(0, count, _LANES):
        total = convert(load(_Floats, sums + 4 * at), float64)
        if not is_first:
            total += load(_Doubles, totals + 8 * at)
        store(total, totals + 8 * at)
        store(convert(total, float32) if is_last else zeros(_Floats), sums + 4 * at)


@functools.cache
def accumulator(nr: int, mr: int) -> Callable[..., Address]:
    """Make `accumulate(sums, scratch, slot, done, passes)`, for a tile's sums after `done` passes.

    It gives the address of that tile's lines, which after the last pass hold the whole sums.
    """
    Sums, count = Vec(float32, nr, mr), nr * mr

    @inline
    def accumulate(sums: Tile, scratch: Address, slot: int, done: int, passes: int) -> Address:
        lines, is_last = scratch + PARTIALS + 4 * count * slot, done + 1 == passes
        if done:
            sums += load(Sums, lines, 4 * nr)
        store(sums, lines, 4 * nr)
        if passes > _CARRY_PASSES and (is_last or (done + 1) % _CARRY_PASSES == 0):
            totals = scratch + TOTALS + 8 * count * slot
            carry(lines, totals, count, done < _CARRY_PASSES, is_last)
        return lines

    return accumulate
