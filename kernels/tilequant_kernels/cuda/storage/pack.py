"""Kernels that move rows between packed tiles and plain arrays: codes in, codes out, values out.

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
    pdl_waiter,
    registers,
    store,
    store_float,
    store_unsigned,
)
from tilequant_kernels.cuda.runtime.kernel import Kernel
from tilequant_kernels.jit.casts import i64, u32
from tilequant_kernels.jit.params import WHOLE_ROW, Address, per_scale_tensor
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.fields import Field, Quant
from tilequant_kernels.layout.numbers import E4M3, E5M2
from tilequant_kernels.layout.target import Device

from .dense_io import NO_DENSE, WARPS, Dense, origin_finder, values_storer
from .layout import (
    BLOCK_K,
    NO_WEIGHTS,
    QUAD,
    ROW_PAIRS,
    TILE_K,
    TILE_N,
    WARP,
    PackedWeights,
    TileLayout,
    fragment_order,
)
from .readers import (
    NO_VALUES,
    code_reader,
    scale_code_reader,
    strand_decoder,
    strand_loader,
    word_of,
)
from .writers import NAN_CODES, NON_FINITE, scales_storer, strand_storer

# For fields with special values: the bits that such a code has set, and the finding to report.
_SPECIALS: dict[Field, tuple[int, int]] = {
    Quant(E4M3): (0x7F, NAN_CODES),
    Quant(E5M2): (0x7C, NON_FINITE),
}


class DeviceBand(NamedTuple):
    """A `Band` of `height` rows in device memory. Rows of `codes` are `pitch` bytes apart."""

    height: int
    pitch: int
    codes: Address
    scale_tensors: tuple[Address, ...]
    widths: tuple[int, ...]


class PackParams(NamedTuple):
    """`rows` is the first row to write, or the address of the int64 rows to read.

    `range_scan` is the address of a `RangeScan`'s findings.
    """

    weights: PackedWeights
    band: DeviceBand
    rows: int
    range_scan: Address


NO_BAND = DeviceBand(0, 0, 0, per_scale_tensor([]), per_scale_tensor([]))
NO_PACK_PARAMS = PackParams(NO_WEIGHTS, NO_BAND, 0, 0)


def _scale_tables(scheme: Scheme) -> tuple[tuple[int, ...], tuple[int, ...], tuple, tuple]:
    """Each scale tensor's block and element size, the packed entries, and the channel scales."""
    blocks = tuple(scales.block or WHOLE_ROW for scales in scheme.scale_tensors)
    sizes = tuple(scales.dtype.itemsize for scales in scheme.scale_tensors)
    entries = tuple(map(tuple, TileLayout.of(scheme).entries))
    # Each has a spare item, since Numba cannot type an empty tuple.
    return blocks, sizes, (*entries, (0, 0, 0, BLOCK_K)), (*scheme.channel_scales, 0)


def write_band(gpu: Device, scheme: Scheme) -> Kernel:
    """A warp for each tile of the band."""
    blocks, sizes, _, _ = _scale_tables(scheme)
    origin_of, slots = origin_finder(gpu), fragment_order(gpu).slots
    special, severity = _SPECIALS.get(scheme.field, (0, 0))

    @device
    def code_of(source: Cursor, position: int, row: int, column: int) -> int:
        band, top, left = source
        cell, width = (left + column) // blocks[position], band.widths[position]
        if top + row >= band.height or cell >= width:
            return 0
        return load_unsigned(
            band.scale_tensors[position], (top + row) * width + cell, sizes[position]
        )

    store_strand, no_codes = strand_storer(TileLayout.of(scheme)), (0,) * STRAND
    store_scales = scales_storer(gpu, scheme, code_of)

    def kernel(params: PackParams) -> None:
        weights, band, lane = params.weights, params.band, cuda.threadIdx.x
        band_n_tile, k_tile = divmod(cuda.blockIdx.x, max(weights.k_tiles, 1))
        n_tile = params.rows // TILE_N + band_n_tile
        top, left = origin_of(lane, k_tile, band_n_tile)
        codes = registers(no_codes)
        for slot in unroll(STRAND):
            row, column = top + slots[slot][0], left + slots[slot][1]
            if row < band.height and column < weights.columns:
                codes[slot] = load_unsigned(band.codes, row * band.pitch + column, 1)
            if special and codes[slot] & special == special:
                atomic_max(params.range_scan, severity)
        store_strand(codes, 0, weights, k_tile, n_tile, lane)
        if k_tile % 2 == 0 and lane % QUAD == 0:
            store_scales((band, top, left), weights, k_tile // 2, n_tile, lane // QUAD)

    return Kernel(kernel, NO_PACK_PARAMS, WARP)


def read_band(gpu: Device, scheme: Scheme) -> Kernel:
    """A quad for each K tile of each of the band's rows."""
    layout, (blocks, sizes, entries, channel_scales) = TileLayout.of(scheme), _scale_tables(scheme)
    (load_strand, no_strand, no_scales), code = strand_loader(gpu, layout), code_reader(layout)
    scale_code = scale_code_reader(word_of)
    lane_origins, slot_offsets, _ = fragment_order(gpu)
    entry_count, channel_count = len(layout.entries), len(scheme.channel_scales)

    @device
    def put_scale(band: DeviceBand, position: int, index: int, column: int, value: int) -> None:
        cell, width = column // blocks[position], band.widths[position]
        if column % blocks[position] == 0 and cell < width:
            store_unsigned(
                value, band.scale_tensors[position], index * width + cell, sizes[position]
            )

    def kernel(params: PackParams) -> None:
        weights = params.weights
        band = params.band
        thread = cuda.blockIdx.x * WARP + cuda.threadIdx.x
        index, k_tile = divmod(thread // QUAD, max(weights.k_tiles, 1))
        if index >= band.height:
            return
        row = load(np.int64, params.rows + 8 * index)
        lane = row % TILE_N // 2 * QUAD + thread % QUAD
        strand, packed_scales = registers(no_strand), registers(no_scales)
        load_strand(strand, packed_scales, weights, k_tile, row // TILE_N, lane)
        for slot in range(STRAND):
            column = k_tile * TILE_K + int(lane_origins[lane, 1] + slot_offsets[slot, 1])
            if slot_offsets[slot, 0] == row % 2 and column < weights.columns:
                store(np.uint8(code(strand, slot)), band.codes + index * band.pitch + column)
        if k_tile % 2 or thread % QUAD:
            return
        for entry in range(entry_count):
            position, first_bit, bits, group_size = entries[entry]
            for part in range(BLOCK_K // group_size):
                value = scale_code(packed_scales, first_bit + (2 * part + row % 2) * bits, bits)
                put_scale(band, position, index, k_tile * TILE_K + part * group_size, value)
        for which in range(channel_count):
            value = load_unsigned(weights.channel_scales, 2 * row + which, 4)
            put_scale(band, channel_scales[which], index, k_tile * TILE_K, value)

    return Kernel(kernel, NO_PACK_PARAMS, WARP)


class DequantizeParams(NamedTuple):
    weights: PackedWeights
    out: Dense


def read_values(gpu: Device, scheme: Scheme, kind: int) -> Kernel:
    """A warp for each tile. It uses the field's complete decoder."""
    decode = strand_decoder(gpu, scheme, scheme.field)
    store_values = values_storer(gpu, kind)

    def kernel(params: DequantizeParams) -> None:
        warp, lane = divmod(cuda.threadIdx.x, WARP)
        n_tile, k_tile = divmod(u32(cuda.blockIdx.x * WARPS + warp), u32(params.weights.k_tiles))
        if n_tile * TILE_N < params.out.rows:
            values = registers(NO_VALUES)
            decode(params.weights, i64(k_tile), i64(n_tile), lane, values)
            store_values(values, params.out, k_tile, n_tile, lane)

    return Kernel(kernel, DequantizeParams(NO_WEIGHTS, NO_DENSE), WARP * WARPS)


class PickParams(NamedTuple):
    """`height` int64 `rows`, to be decoded into dense rows of floats of a `kind`."""

    weights: PackedWeights
    height: int
    rows: Address
    out: Address
    kind: int


def pick_rows(gpu: Device, scheme: Scheme) -> Kernel:
    """A warp takes one K tile of eight rows, a quad for each. A row that is missing gives NaN."""
    decode = strand_decoder(gpu, scheme, scheme.field)
    (lane_origins, _, slots), pdl_wait = fragment_order(gpu), pdl_waiter(gpu)

    def kernel(params: PickParams) -> None:
        weights, thread = params.weights, i64(cuda.threadIdx.x)
        eighth, k_tile = divmod(i64(cuda.blockIdx.x), weights.k_tiles)
        index = eighth * ROW_PAIRS + thread // QUAD
        pdl_wait()
        # Spare lanes decode too, since a codebook's look-ups need the whole warp.
        wanted = load(np.int64, params.rows + 8 * min(index, params.height - 1))
        row = wanted if 0 <= wanted < weights.rows else 0
        lane, values = row % TILE_N // 2 * QUAD + thread % QUAD, registers(NO_VALUES)
        decode(weights, k_tile, row // TILE_N, lane, values)
        left = k_tile * TILE_K + int(lane_origins[lane, 1])
        for at in unroll(STRAND // 2):
            upper = at // 2 * 4 + at % 2  # a slot of the even row. The odd row's is two later.
            value, column = values[upper + 2] if row % 2 else values[upper], left + slots[upper][1]
            if index < params.height and column < weights.columns:
                value = value if 0 <= wanted < weights.rows else np.float32(np.nan)
                store_float(value, params.out, index * weights.columns + column, params.kind)

    return Kernel(kernel, PickParams(NO_WEIGHTS, 0, 0, 0, 0), WARP, uses_pdl=gpu.capability >= 90)
