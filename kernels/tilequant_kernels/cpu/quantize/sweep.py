"""Rounds a band one column at a time, and moves later columns' targets by each one's change.

Matrices here are transposed, to float32 [columns, rows], so that a vector is 16 rows of a column.
"""

from typing import NamedTuple

import numpy as np
from numba.types import float32, uint8

from tilequant_kernels.codec.encode.request import RUN
from tilequant_kernels.codec.encode.rounding import nearest
from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.cpu.intrinsics.isa import Isa
from tilequant_kernels.cpu.intrinsics.isa_ops import vector_ops
from tilequant_kernels.cpu.intrinsics.njit import Task, inline
from tilequant_kernels.cpu.intrinsics.vec import above, convert, load, store, zeros
from tilequant_kernels.cpu.runtime import pool
from tilequant_kernels.cpu.runtime.loader import address_of, compiled, host_isa, pack_params
from tilequant_kernels.jit.params import Address

from .blocks import Run

PANEL = 64  # columns. BLAS carries changes between panels, and the kernel within one.


class Grid(NamedTuple):
    """What each weight can become: `level * step + shift`, for any of the scheme's levels."""

    steps: np.ndarray
    shifts: np.ndarray


class SweepParams(NamedTuple):
    """A panel's share of each array of `sweep`."""

    columns: int = 0
    rows: int = 0
    coupling: Address = 0
    targets: Address = 0
    origins: Address = 0
    steps: Address = 0
    shifts: Address = 0
    changes: Address = 0
    codes: Address = 0


def round_panel(scheme: Scheme, isa: Isa) -> Task:
    level, code = nearest(scheme, vector_ops(isa))
    implicit_zero = np.float32(scheme.implicit_zero)

    @inline
    def task(params: SweepParams, number: int) -> None:
        for column in range(params.columns):
            at = column * params.rows + number * RUN
            target = load(Run, params.targets + 4 * at)
            shares = params.coupling + 4 * column * params.columns
            for earlier in range(column):
                share = load(float32, shares + 4 * earlier)
                change = load(Run, params.changes + 4 * (earlier * params.rows + number * RUN))
                target = target - change * share
            step, shift = load(Run, params.steps + 4 * at), load(Run, params.shifts + 4 * at)
            t = above(step * step, zeros(Run), (target - shift) / step, zeros(Run))
            origin = load(Run, params.origins + 4 * at)
            store(level(t) * step + shift - origin, params.changes + 4 * at)
            store(convert(code(t, implicit_zero), uint8), params.codes + at)

    return task


def sweep(
    scheme: Scheme, grid: Grid, targets: np.ndarray, origins: np.ndarray, coupling: np.ndarray
) -> np.ndarray:
    """The codes. Column `k` is the nearest to `targets[k] - coupling[k, :k] @ changes[:k]`.

    A column's change is its rounded value less its origin. Rows come in whole runs.
    """
    columns, rows = targets.shape
    codes, changes = np.empty(targets.shape, np.uint8), np.empty_like(targets)
    entry = compiled(round_panel, SweepParams(), scheme, host_isa())
    for start in range(0, columns, PANEL):
        panel = slice(start, start + PANEL)
        moved = targets[panel] - coupling[panel, :start] @ changes[:start]
        arrays = origins[panel], grid.steps[panel], grid.shifts[panel], changes[panel], codes[panel]
        within = coupling[panel, panel].copy()
        addresses = map(address_of, (within, moved, *arrays))
        params = SweepParams(len(moved), rows, *addresses)
        pool.run(entry, pack_params(params), rows // RUN, 1)  # BLAS's threads are still spinning
    return codes
