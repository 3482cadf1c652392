"""Rounds rows one column at a time, and moves the other columns' targets by each one's error.

A task holds its rows side by side, so that a *line* has one column of them all. Its columns are in
the order of the `Couplings`.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba.types import float32, int64, uint8

from tilequant_kernels.codec.encode.couplings import PANEL
from tilequant_kernels.codec.encode.request import RUN
from tilequant_kernels.codec.encode.rounding import nearest
from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.cpu.intrinsics.isa import Isa
from tilequant_kernels.cpu.intrinsics.isa_ops import vector_ops
from tilequant_kernels.cpu.intrinsics.njit import Task, inline, routine
from tilequant_kernels.cpu.intrinsics.primitives import Tile, Vec
from tilequant_kernels.cpu.intrinsics.vec import (
    above,
    add_outer,
    convert,
    fma,
    load,
    on_stack,
    prefetch,
    store,
    zeros,
)
from tilequant_kernels.jit.params import Address

from .blocks import Run

DESCENTS = 2  # each gains about half as much as the one before, from 5%
_TILE = 4  # columns whose sums stay in registers
_CHUNK = 64  # lines that stay in the first cache while a panel's tiles pass over them
_ZERO, _TWO, _NEGLIGIBLE = np.float32(0), np.float32(2), np.float32(2.0**-60)


class SweepParams(NamedTuple):
    """The arrays of a band, those of its `Couplings`, and then room for each task's lines.

    norms          what each row of `values` is multiplied by. The grid already has been.
    places         each of the band's columns' place in the order
    blocks         each place's block
    steps, shifts  a line for each of a task's `width` blocks
    """

    rows: int = 0
    columns: int = 0
    width: int = 0
    values: Address = 0
    norms: Address = 0
    codes: Address = 0
    levels: Address = 0
    places: Address = 0
    blocks: Address = 0
    steps: Address = 0
    shifts: Address = 0
    energies: Address = 0
    feedback: Address = 0
    descent: Address = 0
    weights: Address = 0
    errors: Address = 0
    chosen: Address = 0


def lanes_of(isa: Isa) -> int:
    return 4 * RUN if isa.register_bits == 512 else RUN


def _coupler(lanes: int) -> Callable[..., None]:
    """Make `couple`, which adds `panel[first:last].T @ errors[first:last]` to the `sums`."""
    Line, Sums, line_bytes = Vec(float32, lanes), Vec(float32, lanes, _TILE), 4 * lanes

    @routine
    def couple(sums: Address, panel: Address, errors: Address, first: int, last: int) -> None:
        for start in range(first, last, _CHUNK):
            ahead = (start + _CHUNK) * (PANEL // _TILE)  # each tile fetches a part of the next
            for column in range(0, PANEL, _TILE):
                tile = load(Sums, sums + column * line_bytes, line_bytes)
                for other in range(start, min(start + _CHUNK, last)):
                    prefetch(errors + ahead * (line_bytes * _TILE // PANEL))
                    prefetch(panel + ahead * 4 * _TILE)
                    ahead += 1
                    line = load(Line, errors + other * line_bytes)
                    tile = add_outer(tile, line, panel + 4 * (other * PANEL + column), 4)
                store(tile, sums + column * line_bytes, line_bytes)

    return couple


def _loss_meter(lanes: int, couple: Callable[..., None]) -> Callable[..., None]:
    """Make `measure`, which stores a line of losses. Symmetry saves half of the work."""
    Line, Panel, line_bytes = Vec(float32, lanes), Vec(float32, lanes, PANEL), 4 * lanes

    @routine
    def measure(params: SweepParams, errors: Address, losses: Address) -> None:
        columns, sums, total = params.columns, on_stack(Panel), zeros(Line)
        for start in range(0, columns, PANEL):
            stop, panel = min(start + PANEL, columns), params.descent + 4 * start * columns
            for column in range(PANEL):
                store(zeros(Line), sums + column * line_bytes)
            couple(sums, panel, errors, stop, columns)
            for column in range(PANEL):
                store(load(Line, sums + column * line_bytes) * _TWO, sums + column * line_bytes)
            couple(sums, panel, errors, start, stop)
            part = zeros(Line)
            for column in range(start, stop):
                error = load(Line, errors + column * line_bytes)
                own = error * load(float32, params.energies + 4 * column)
                damped = load(float32, params.energies + 4 * (columns + column))
                part += error * (own + load(Line, sums + (column - start) * line_bytes) * damped)
            total += part
        store(total, losses)

    return measure


def _sweeper(scheme: Scheme, isa: Isa, couple: Callable[..., None]) -> Callable[..., None]:
    """Make `sweep`. Feedback sees only the columns that it has rounded, and a descent sees all."""
    lanes, (level, code) = lanes_of(isa), nearest(scheme, vector_ops(isa))
    Line, Panel, line_bytes = Vec(float32, lanes), Vec(float32, lanes, PANEL), 4 * lanes
    implicit_zero = np.float32(scheme.implicit_zero)

    @inline
    def rounded(params: SweepParams, at: int, block: int, pull: Tile) -> Tile:
        """Chooses the codes for a run, and gives their errors."""
        w, nothing = load(Run, params.weights + 4 * at), zeros(Run)
        step, shift = load(Run, params.steps + 4 * block), load(Run, params.shifts + 4 * block)
        # A block of zeros may have the least scale there is, and should stay zeros.
        step = above(w * w, _ZERO, step, above(step * step, _NEGLIGIBLE, step, nothing))
        t = above(step * step, _ZERO, (w - pull - shift) / step, nothing)
        store(convert(code(t, implicit_zero), uint8), params.chosen + at)
        return level(t) * step + shift - w

    @routine
    def sweep(params: SweepParams, number: int, is_descent: bool) -> None:
        columns, sums = params.columns, on_stack(Panel)
        errors = params.errors + number * columns * line_bytes
        for start in range((columns - 1) // PANEL * PANEL, -1, -PANEL):
            stop = min(start + PANEL, columns)
            panel = (params.descent if is_descent else params.feedback) + 4 * start * columns
            for column in range(PANEL):
                store(zeros(Line), sums + column * line_bytes)
            couple(sums, panel, errors, 0 if is_descent else stop, columns)
            for column in range(stop - 1, start - 1, -1):
                own, pulls = errors + column * line_bytes, sums + (column - start) * line_bytes
                before = load(Line, own) if is_descent else zeros(Line)
                at = (number * columns + column) * lanes
                block = (number * params.width + load(int64, params.blocks + 8 * column)) * lanes
                for run in range(0, lanes, RUN):
                    pull = load(Run, pulls + 4 * run)
                    store(rounded(params, at + run, block + run, pull), own + 4 * run)
                change = load(Line, own) - before
                for other in range(column - start):
                    share = load(float32, panel + 4 * (column * PANEL + other))
                    pending = sums + other * line_bytes
                    store(fma(change, share, load(Line, pending)), pending)

    return sweep


def _gatherer(lanes: int) -> Callable[..., None]:
    """Make `gather`, which fills a task's lines with its weights, and its codes' errors."""
    Line = Vec(float32, lanes)

    @routine
    def gather(params: SweepParams, number: int, rows: int) -> None:
        columns = params.columns
        for start in range(0, columns, RUN):
            for lane in range(rows):
                row = number * lanes + lane
                norm = load(float32, params.norms + 4 * row)
                for column in range(start, min(start + RUN, columns)):
                    source, place = row * columns + column, load(int64, params.places + 8 * column)
                    at = 4 * ((number * columns + place) * lanes + lane)
                    store(load(float32, params.values + 4 * source) * norm, params.weights + at)
                    level = load(float32, params.levels + 4 * load(uint8, params.codes + source))
                    store(level, params.errors + at)
        for column in range(columns):
            at = 4 * (number * columns + column) * lanes
            block = 4 * (number * params.width + load(int64, params.blocks + 8 * column)) * lanes
            step, shift = load(Line, params.steps + block), load(Line, params.shifts + block)
            value = load(Line, params.errors + at) * step + shift
            store(value - load(Line, params.weights + at), params.errors + at)

    return gather


def sweep_rows(scheme: Scheme, isa: Isa) -> Task:
    lanes = lanes_of(isa)
    couple, gather, Line = _coupler(lanes), _gatherer(lanes), Vec(float32, lanes)
    measure, sweep = _loss_meter(lanes, couple), _sweeper(scheme, isa, couple)

    @inline
    def task(params: SweepParams, number: int) -> None:
        columns, rows = params.columns, min(lanes, params.rows - number * lanes)
        first, before, after = number * lanes * columns, on_stack(Line), on_stack(Line)
        gather(params, number, rows)
        measure(params, params.errors + 4 * first, before)
        for turn in range(1 + DESCENTS):
            sweep(params, number, turn > 0)
        measure(params, params.errors + 4 * first, after)
        for lane in range(rows):
            if load(float32, after + 4 * lane) < load(float32, before + 4 * lane):
                for column in range(columns):
                    at = first + load(int64, params.places + 8 * column) * lanes + lane
                    target = params.codes + first + lane * columns + column
                    store(load(uint8, params.chosen + at), target)

    return task
