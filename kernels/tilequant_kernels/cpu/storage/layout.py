"""The CPU's layout of a matrix, and the device functions that read it.

A panel interleaves NR weight rows, one to each 32-bit lane. Every lane therefore finishes its
own output, with no sum across lanes, and one layout serves every M and every strategy.

    codes  uint32 [bits, panels, steps, NR]   word `i` of each row's strand, for each step of 32
    grids  raw    [panels, width, NR]         one array for each inner grid
    outer  float32 [panels * NR]

Each word of a strand has a stream of its own, because a core reads memory faster from several
streams than from one. Rows and columns past the matrix hold zeros.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.types import float32, int16, int32, uint8, uint32

from tilequant_kernels.codec.block_scales import Term, Terms, block_terms, level_decoder
from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import STRAND, Cursor, group_reader
from tilequant_kernels.cpu.intrinsics.isa import ByteLevels, Isa
from tilequant_kernels.cpu.intrinsics.isa_ops import byte_table, column_table, vector_ops
from tilequant_kernels.cpu.intrinsics.njit import inline
from tilequant_kernels.cpu.intrinsics.primitives import Tile, Vec
from tilequant_kernels.cpu.intrinsics.vec import (
    convert,
    load,
    prefetch,
    signed_bytes,
    transpose_bytes,
    view,
)
from tilequant_kernels.jit.casts import i64
from tilequant_kernels.jit.params import WHOLE_ROW, Address, per_grid
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.fields import Field, Placed

QUAD = 4  # the columns that one lane holds at a time
CACHE_LINE = 64
UNSIGNED = {1: types.uint8, 2: types.uint16, 4: types.uint32}


class Panels(NamedTuple):
    """Where a matrix lies, as kernels see it."""

    rows: int
    columns: int
    steps: int
    codes: Address
    stream_bytes: int
    outer: Address
    grids: tuple[Address, ...]
    widths: tuple[int, ...]


NO_PANELS = Panels(0, 0, 0, 0, 0, 0, per_grid([]), per_grid([]))


@functools.cache
def cell_locator(scheme: Scheme, slot: int, isa: Isa) -> Callable[..., Address]:
    """Make `cell(weights, panel, column)`: where an inner grid has that column's NR codes."""
    grid = scheme.grids[scheme.inner[slot]]
    block, line_bytes = np.uint64(grid.block or WHOLE_ROW), isa.panel_rows * grid.dtype.itemsize

    @inline
    def cell(weights: Panels, panel: int, column: int) -> Address:
        index = panel * weights.widths[slot] + i64(np.uint64(column) // block)
        return weights.grids[slot] + index * line_bytes

    return cell


@functools.cache
def panel_terms(scheme: Scheme, isa: Isa) -> Terms:
    """The terms of a whole panel, for a cursor `(weights, panel, column)`."""

    def fetch(slot: int) -> Term:
        cell = cell_locator(scheme, slot, isa)
        Codes = Vec(UNSIGNED[scheme.grids[scheme.inner[slot]].dtype.itemsize], isa.panel_rows)
        return inline(lambda cursor: convert(load(Codes, cell(*cursor)), uint32))

    return block_terms(scheme, fetch, vector_ops(isa))


@functools.cache
def quad_reader(scheme: Scheme, isa: Isa) -> Callable[..., Tile]:
    """Make `read(weights, panel, step, quad)`: four columns' codes, a byte each, for each lane."""
    Words, line_bytes = Vec(uint32, isa.panel_rows), 4 * isa.panel_rows

    @inline
    def word(strand: Cursor, position: int) -> Tile:
        address, stream_bytes = strand
        return load(Words, address + position * stream_bytes)

    read_group = group_reader(scheme.field.bits, 8, word, inline)

    @inline
    def read_quad(weights: Panels, panel: int, step: int, quad: int) -> Tile:
        address = weights.codes + (panel * weights.steps + step) * line_bytes
        return view(read_group((address, weights.stream_bytes), quad), uint8)

    return read_quad


@functools.cache
def step_prefetcher(scheme: Scheme, isa: Isa, ahead: int) -> Callable[..., None]:
    """Make `look_ahead(weights, panel, step)`, which asks for the bytes `ahead` steps on.

    The hardware's own prefetcher stops at each page, and while arithmetic holds up the loads.
    """
    bits, line_bytes = scheme.field.bits, 4 * isa.panel_rows
    cells = [cell_locator(scheme, slot, isa) for slot in range(len(scheme.inner))]
    fetch_cells = inline(lambda weights, panel, column: None)
    for cell in cells:
        fetch_cells = _also_prefetching(cell, fetch_cells)

    @inline
    def look_ahead(weights: Panels, panel: int, step: int) -> None:
        step += ahead
        address = weights.codes + (panel * weights.steps + step) * line_bytes
        for word in unroll(bits):
            for line in unroll(line_bytes // CACHE_LINE):
                prefetch(address + word * weights.stream_bytes + line * CACHE_LINE)
        fetch_cells(weights, panel, step * STRAND)

    return look_ahead


class Share(NamedTuple):
    """The steps of a panel that one staged tile looks ahead from. The strips share the fetching."""

    weights: Panels
    panel: int
    first: int
    limit: int
    stride: int


def fetching_first(tile: Callable[..., Tile], look_ahead: Callable[..., None]) -> Callable:
    """The staged `tile`, taking a `Share` too, and asking for all of it at once."""

    @inline
    def fetch_and_multiply(
        stage: Address, steps: int, records: Address, step_bytes: int, share: Share
    ) -> Tile:
        for step in range(share.first, share.limit, share.stride):
            look_ahead(share.weights, share.panel, step)
        return tile(stage, steps, records, step_bytes)

    return fetch_and_multiply


def _also_prefetching(cell: Callable[..., Address], rest: Callable[..., None]) -> Callable:
    @inline
    def fetch_cells(weights: Panels, panel: int, column: int) -> None:
        prefetch(cell(weights, panel, column))
        rest(weights, panel, column)

    return fetch_cells


def byte_decoder(scheme: Scheme, levels: ByteLevels, bias: int, isa: Isa) -> Callable[..., Tile]:
    """Make `decode(codes)`, from byte codes to byte levels plus `bias`."""
    if not scheme.has_integer_codes:
        return byte_table(isa, levels.table + bias)
    sign_bit, excess = scheme.sign_bit, scheme.excess - bias
    return inline(lambda codes: (codes ^ sign_bit) - excess)


def column_decoder(scheme: Scheme, field: Field, isa: Isa) -> tuple[Callable[..., Any], float]:
    """Make `decode(quad)`, whose row `i` is column `i` as float32, and give its unit."""
    has_table = field.bits <= 4 and not isinstance(field, Placed)
    if has_table and isa.name != "generic":  # which has no shuffles
        return column_table(isa, scheme.levels), 1.0
    if levels := ByteLevels.of(scheme, field):
        to_bytes = byte_decoder(scheme, levels, 0, isa)
        return inline(lambda quad: convert(signed_bytes(to_bytes(quad)), float32)), levels.unit
    level = level_decoder(scheme, field, vector_ops(isa))
    lane = int16 if isinstance(field, Placed) else int32  # placement needs only a float16's bits
    return inline(lambda quad: level(convert(transpose_bytes(quad), lane))), 1.0
