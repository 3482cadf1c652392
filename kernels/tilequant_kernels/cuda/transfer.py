"""Kernels that move rows between slabs and plain arrays: codes in, codes out, values out.

Each thread takes one strand, and each block one warp's worth.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from ..decoders import Ops, decoder
from ..jobs import WHOLE_ROW, per_grid
from ..layout.fields import Field, Quant
from ..layout.numbers import E4M3, E5M2
from ..layout.scheme import Scheme
from ..strands import STRAND, Cursor, word_writer
from ..terms import Term, block_terms
from .kernel import Address, Kernel
from .portable import (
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
from .readers import code_reader, header_reader, strand_decoder, strand_loader, word_of
from .slabs import (
    CHUNK,
    LANE_CELLS,
    NO_SLABS,
    PAIRS,
    SLAB,
    SLOT_CELLS,
    TILE,
    WARP,
    Geometry,
    Slabs,
    normaliser_bits,
    word_places,
)

QUAD = WARP // PAIRS  # the lanes that share a pair of rows


NON_FINITE, NAN_CODES = 1, 2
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

    `survey` is two uint32: the worst of 0, `NON_FINITE` and `NAN_CODES`; and the
    bits of a bound on every value.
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


def _grid_reader(scheme: Scheme) -> Callable[..., int]:
    blocks, sizes, _, _ = _grid_tables(scheme)

    @device
    def grid_code(band: DeviceBand, position: int, row: int, column: int) -> int:
        cell, width = column // blocks[position], band.widths[position]
        if row >= band.height or cell >= width:
            return 0
        return load_unsigned(band.grids[position], row * width + cell, sizes[position])

    return grid_code


def _header_writer(scheme: Scheme) -> Callable[..., None]:
    geometry = Geometry.of(scheme)
    grid_code = _grid_reader(scheme)
    entries = _grid_tables(scheme)[2]
    count, words, header_bytes = len(geometry.entries), geometry.header_words, geometry.header_bytes
    places, blank = word_places(words, PAIRS), (0,) * (words + 1)

    @device
    def write_header(job: Transfer, chunk: int, tile: int, top: int) -> None:
        header = registers(blank)
        for entry in range(count):
            position, bit, bits, span = entries[entry]
            for index in range(2 * CHUNK // span):
                column = chunk * CHUNK + index // 2 * span
                code = grid_code(job.band, position, top + index % 2, column) << (bit & 31)
                header[bit >> 5] |= code & 0xFFFFFFFF
                header[(bit >> 5) + 1] |= code >> 32
                bit += bits
        address = job.weights.headers + (chunk * job.weights.tiles + tile) * header_bytes
        for index in range(words):
            offset, stride = places[index]
            store(np.uint32(header[index]), address + offset + top % TILE // 2 * stride)

    return write_header


def _factor_writer(scheme: Scheme, ops: Ops) -> Callable[..., None]:
    """A row's normaliser is the power of two that brings its inner values within one."""
    grid_code, to_bits, from_bits = _grid_reader(scheme), ops.to_bits, ops.from_bits
    normaliser = device(normaliser_bits)
    span, peak, one = scheme.span(CHUNK), np.float32(scheme.peak_level), np.float32(1)
    outer, count = _grid_tables(scheme)[3], len(scheme.outer)
    first, second = (decoder(scheme.grids[at].field, ops) for at in (*outer, 0)[:2])

    def fetch(slot: int) -> Term:
        position = scheme.inner[slot]
        return device(lambda cursor: grid_code(cursor[0], position, cursor[1], cursor[2]))

    scale_of, _, _, shift_of = block_terms(scheme, fetch, ops)

    @device
    def write_factors(job: Transfer, row: int) -> None:
        total = np.float32(0)  # stays so unless a scale is not finite
        bound, product, at = np.float32(0), one, 8 * (job.rows + row)
        for column in range(0, job.weights.columns, span):
            scale = scale_of((job.band, row, column))
            reach = abs(scale) * peak + abs(shift_of((job.band, row, column), scale))
            bound, total = reach if reach > bound else bound, total + reach * np.float32(0)
        for index in range(count):
            code = grid_code(job.band, outer[index], row, 0)
            product = product * (second(code) if index else first(code))
            store(np.uint32(code), job.weights.outer + at + 4 * index)
        if not abs(bound * product + total) < np.inf:
            atomic_max(job.survey, NON_FINITE)
        elif bound * abs(product) > 0:
            atomic_max(job.survey + 4, to_bits(bound * abs(product)))
        store(np.float32(product), job.weights.factors + at)
        store(np.float32(from_bits(normaliser(to_bits(bound)))), job.weights.factors + at + 4)

    return write_factors


def write_band(capability: int, scheme: Scheme) -> Kernel:
    """One block for each slab of each of the band's tiles."""
    geometry, (special, severity) = Geometry.of(scheme), _SPECIALS.get(scheme.field, (0, 0))
    bits, lane_bits, code_bytes = geometry.bits, geometry.lane_bits, geometry.code_bytes
    write_header = _header_writer(scheme)
    write_factors = _factor_writer(scheme, ops_for(capability))
    places, per_group = word_places(bits, WARP), 32 // lane_bits

    @device
    def group(source: Cursor, index: int) -> int:
        job, top, left = source
        codes = 0
        for lane in range(per_group):
            slot = index * per_group + lane
            row, column = top + int(SLOT_CELLS[slot, 0]), left + int(SLOT_CELLS[slot, 1])
            if row < job.band.height and column < job.weights.columns:
                code = load_unsigned(job.band.codes, row * job.weights.columns + column, 1)
                codes |= code << lane * lane_bits
                if special and code & special == special:
                    atomic_max(job.survey, severity)
        return codes

    make_word = word_writer(bits, lane_bits, group, device)

    def kernel(job: Transfer) -> None:
        weights, lane = job.weights, cuda.threadIdx.x
        band_tile, slab = divmod(cuda.blockIdx.x, max(weights.slabs, 1))
        tile, top = job.rows // TILE + band_tile, band_tile * TILE + int(LANE_CELLS[lane, 0])
        if slab < weights.slabs:
            source = job, top, slab * SLAB + int(LANE_CELLS[lane, 1])
            address = weights.codes + (slab * weights.tiles + tile) * code_bytes
            for index in range(bits):
                offset, stride = places[index]
                store(np.uint32(make_word(source, index)), address + offset + lane * stride)
            if slab % 2 == 0 and lane % QUAD == 0:
                write_header(job, slab // 2, tile, top)
        if slab == 0 and lane < TILE:
            write_factors(job, band_tile * TILE + lane)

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
    out: Address
    kind: int


def read_values(capability: int, scheme: Scheme) -> Kernel:
    """One block for each slab of each tile. It uses the field's complete decoder."""

    @device
    def put(target: Any, row: int, column: int, value: np.float32) -> None:
        job, top, left = target
        if top + row < job.weights.rows and left + column < job.weights.columns:
            index = (top + row) * job.weights.columns + left + column
            store_float(value, job.out, index, job.kind)

    decode = strand_decoder(scheme, scheme.field, ops_for(capability), put)

    def kernel(job: Decoding) -> None:
        tile, slab = divmod(cuda.blockIdx.x, job.weights.slabs)
        decode(job.weights, slab, tile, cuda.threadIdx.x, (job, tile * TILE, slab * SLAB))

    return Kernel(kernel, Decoding(NO_SLABS, 0, 0), WARP)
