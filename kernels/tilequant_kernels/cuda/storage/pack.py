"""Kernels that move rows between slabs and plain arrays: codes in, codes out, values out.

Each thread takes one strand.
"""

from typing import NamedTuple

import numpy as np
from numba import cuda

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import STRAND, Cursor
from tilequant_kernels.cuda.intrinsics.portable import (
    atomic_max,
    device,
    load,
    load_unsigned,
    ops_for,
    registers,
    store,
    store_float,
    store_unsigned,
)
from tilequant_kernels.cuda.runtime.kernel import Kernel
from tilequant_kernels.jit.casts import i64, u32
from tilequant_kernels.jit.params import WHOLE_ROW, Address, per_grid
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.fields import Field, Quant
from tilequant_kernels.layout.numbers import E4M3, E5M2

from .dense_io import NO_DENSE, WARPS, Dense, corner_of, values_storer
from .layout import (
    CHUNK,
    LANE_CELLS,
    NO_SLABS,
    QUAD,
    SLAB,
    SLOT_CELLS,
    SLOTS,
    TILE,
    WARP,
    Geometry,
    Slabs,
)
from .readers import NO_VALUES, code_reader, header_reader, strand_decoder, strand_loader, word_of
from .writers import NAN_CODES, NON_FINITE, header_storer, strand_storer

# The bits that a special code has set, and what it means.
_SPECIALS: dict[Field, tuple[int, int]] = {
    Quant(E4M3): (0x7F, NAN_CODES),
    Quant(E5M2): (0x7C, NON_FINITE),
}


class DeviceBand(NamedTuple):
    """A `Band` of `height` rows in device memory, each array contiguous."""

    height: int
    codes: Address
    grids: tuple[Address, ...]
    widths: tuple[int, ...]


class Transfer(NamedTuple):
    """`rows` is the first row to write, or the address of the int64 rows to read.

    `survey` is the address of a `Survey`'s findings.
    """

    weights: Slabs
    band: DeviceBand
    rows: int
    survey: Address


NO_TRANSFER = Transfer(NO_SLABS, DeviceBand(0, 0, per_grid([]), per_grid([])), 0, 0)


def _grid_tables(scheme: Scheme) -> tuple[tuple[int, ...], tuple[int, ...], tuple, tuple]:
    """Each grid's block and element size; then the header's entries and the outer positions."""
    blocks = tuple(grid.block or WHOLE_ROW for grid in scheme.grids)
    sizes = tuple(grid.dtype.itemsize for grid in scheme.grids)
    entries = tuple(map(tuple, Geometry.of(scheme).entries))
    return blocks, sizes, (*entries, (0, 0, 0, CHUNK)), (*scheme.outer, 0)  # Numba types no ()


def write_band(capability: int, scheme: Scheme) -> Kernel:
    """One block for each slab of each of the band's tiles."""
    blocks, sizes, _, _ = _grid_tables(scheme)
    special, severity = _SPECIALS.get(scheme.field, (0, 0))

    @device
    def grid_code(source: Cursor, position: int, row: int, column: int) -> int:
        band, top, left = source
        cell, width = (left + column) // blocks[position], band.widths[position]
        if top + row >= band.height or cell >= width:
            return 0
        return load_unsigned(band.grids[position], (top + row) * width + cell, sizes[position])

    store_strand, no_codes = strand_storer(Geometry.of(scheme)), (0,) * STRAND
    store_header = header_storer(capability, scheme, grid_code)

    def kernel(job: Transfer) -> None:
        weights, band, lane = job.weights, job.band, cuda.threadIdx.x
        band_tile, slab = divmod(cuda.blockIdx.x, max(weights.slabs, 1))
        tile, (top, left) = job.rows // TILE + band_tile, corner_of(lane, slab, band_tile)
        codes = registers(no_codes)
        for slot in unroll(STRAND):
            row, column = top + SLOTS[slot][0], left + SLOTS[slot][1]
            if row < band.height and column < weights.columns:
                codes[slot] = load_unsigned(band.codes, row * weights.columns + column, 1)
            if special and codes[slot] & special == special:
                atomic_max(job.survey, severity)
        store_strand(codes, 0, weights, slab, tile, lane)
        if slab % 2 == 0 and lane % QUAD == 0:
            store_header((band, top, left), weights, slab // 2, tile, lane // QUAD)

    return Kernel(kernel, NO_TRANSFER, WARP)


def read_band(capability: int, scheme: Scheme) -> Kernel:
    """Four threads for each slab of each of the band's rows."""
    geometry, (blocks, sizes, entries, outer) = Geometry.of(scheme), _grid_tables(scheme)
    (load_strand, no_strand, no_header), code = strand_loader(geometry), code_reader(geometry)
    header_code = header_reader(word_of)
    entry_count, outer_count = len(geometry.entries), len(scheme.outer)

    @device
    def put_grid(band: DeviceBand, position: int, index: int, column: int, value: int) -> None:
        cell, width = column // blocks[position], band.widths[position]
        if column % blocks[position] == 0 and cell < width:
            store_unsigned(value, band.grids[position], index * width + cell, sizes[position])

    def kernel(job: Transfer) -> None:
        weights, band, thread = job.weights, job.band, cuda.blockIdx.x * WARP + cuda.threadIdx.x
        index, slab = divmod(thread // QUAD, max(weights.slabs, 1))
        if index >= band.height:
            return
        row = load(np.int64, job.rows + 8 * index)
        lane = row % TILE // 2 * QUAD + thread % QUAD
        strand, header = registers(no_strand), registers(no_header)
        load_strand(strand, header, weights, slab, row // TILE, lane)
        for slot in range(STRAND):
            column = slab * SLAB + int(LANE_CELLS[lane, 1] + SLOT_CELLS[slot, 1])
            if SLOT_CELLS[slot, 0] == row % 2 and column < weights.columns:
                store(np.uint8(code(strand, slot)), band.codes + index * weights.columns + column)
        if slab % 2 or thread % QUAD:
            return
        for entry in range(entry_count):
            position, first_bit, bits, span = entries[entry]
            for part in range(CHUNK // span):
                value = header_code(header, first_bit + (2 * part + row % 2) * bits, bits)
                put_grid(band, position, index, slab * SLAB + part * span, value)
        for which in range(outer_count):
            value = load_unsigned(weights.outer, 2 * row + which, 4)
            put_grid(band, outer[which], index, slab * SLAB, value)

    return Kernel(kernel, NO_TRANSFER, WARP)


class Decoding(NamedTuple):
    weights: Slabs
    out: Dense


def read_values(capability: int, scheme: Scheme, kind: int) -> Kernel:
    """One warp for each slab of each tile. It uses the field's complete decoder."""
    decode = strand_decoder(scheme, scheme.field, ops_for(capability))
    store_values = values_storer(kind)

    def kernel(job: Decoding) -> None:
        warp, lane = divmod(cuda.threadIdx.x, WARP)
        tile, slab = divmod(u32(cuda.blockIdx.x * WARPS + warp), u32(job.weights.slabs))
        if tile < job.weights.tiles:
            values = registers(NO_VALUES)
            decode(job.weights, i64(slab), i64(tile), lane, values)
            store_values(values, job.out, slab, tile, lane)

    return Kernel(kernel, Decoding(NO_SLABS, NO_DENSE), WARP * WARPS)


class Picking(NamedTuple):
    """`height` int64 `rows`, to be decoded into dense rows of floats of a `kind`."""

    weights: Slabs
    height: int
    rows: Address
    out: Address
    kind: int


def pick_rows(capability: int, scheme: Scheme) -> Kernel:
    """Four threads for each slab of each row. A row that the matrix lacks gives NaN."""
    decode = strand_decoder(scheme, scheme.field, ops_for(capability))

    def kernel(job: Picking) -> None:
        weights, thread = job.weights, cuda.blockIdx.x * WARP + cuda.threadIdx.x
        index, slab = divmod(thread // QUAD, weights.slabs)
        if index >= job.height:
            return
        wanted = load(np.int64, job.rows + 8 * index)
        row = wanted if 0 <= wanted < weights.rows else 0
        lane, values = row % TILE // 2 * QUAD + thread % QUAD, registers(NO_VALUES)
        decode(weights, slab, row // TILE, lane, values)
        for slot in range(STRAND):
            column = slab * SLAB + int(LANE_CELLS[lane, 1] + SLOT_CELLS[slot, 1])
            if SLOT_CELLS[slot, 0] == row % 2 and column < weights.columns:
                value = values[slot] if 0 <= wanted < weights.rows else np.float32(np.nan)
                store_float(value, job.out, index * weights.columns + column, job.kind)

    return Kernel(kernel, Picking(NO_SLABS, 0, 0, 0, 0), WARP)
