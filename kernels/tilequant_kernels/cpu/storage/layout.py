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

from tilequant_kernels.codec.block_scales import Reader, ScaleReaders, level_decoder, scale_readers
from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import STRAND, Cursor, vector_reader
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
from tilequant_kernels.jit.params import WHOLE_ROW, Address, per_scale_tensor
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.fields import Field, Placed

K_PACK = 4  # the columns that one lane holds at a time
CACHE_LINE = 64
UNSIGNED = {1: types.uint8, 2: types.uint16, 4: types.uint32}


class PackedWeights(NamedTuple):
    """Where a matrix lies, as kernels see it."""

    rows: int
    columns: int
    steps: int
    codes: Address
    stream_bytes: int
    channel_scales: Address
    scale_tensors: tuple[Address, ...]
    widths: tuple[int, ...]


NO_WEIGHTS = PackedWeights(0, 0, 0, 0, 0, 0, per_scale_tensor([]), per_scale_tensor([]))


@functools.cache
def cell_locator(scheme: Scheme, slot: int, isa: Isa) -> Callable[..., Address]:
    """Make `cell(weights, panel, column)`: where an inner grid has that column's NR codes."""
    scales = scheme.scale_tensors[scheme.group_scales[slot]]
    block, line_bytes = np.uint64(scales.block or WHOLE_ROW), isa.nr * scales.dtype.itemsize

    @inline
    def cell(weights: PackedWeights, panel: int, column: int) -> Address:
        index = panel * weights.widths[slot] + i64(np.uint64(column) // block)
        return weights.scale_tensors[slot] + index * line_bytes

    return cell


@functools.cache
def panel_scale_readers(scheme: Scheme, isa: Isa) -> ScaleReaders:
    """The terms of a whole panel, for a cursor `(weights, panel, column)`."""

    def fetch(slot: int) -> Reader:
        cell = cell_locator(scheme, slot, isa)
        Codes = Vec(
            UNSIGNED[scheme.scale_tensors[scheme.group_scales[slot]].dtype.itemsize], isa.nr
        )
        return inline(lambda cursor: convert(load(Codes, cell(*cursor)), uint32))

    return scale_readers(scheme, fetch, vector_ops(isa))


@functools.cache
def k_pack_reader(scheme: Scheme, isa: Isa) -> Callable[..., Tile]:
    """Make `read(weights, panel, step, k_pack)`: four columns' codes, a byte each, for
    each lane."""
    Words, line_bytes = Vec(uint32, isa.nr), 4 * isa.nr

    @inline
    def word(strand: Cursor, position: int) -> Tile:
        address, stream_bytes = strand
        return load(Words, address + position * stream_bytes)

    read_vector = vector_reader(scheme.field.bits, 8, word, inline)

    @inline
    def read_k_pack(weights: PackedWeights, panel: int, step: int, k_pack: int) -> Tile:
        address = weights.codes + (panel * weights.steps + step) * line_bytes
        return view(read_vector((address, weights.stream_bytes), k_pack), uint8)

    return read_k_pack


@functools.cache
def step_prefetcher(scheme: Scheme, isa: Isa, ahead: int) -> Callable[..., None]:
    """Make `look_ahead(weights, panel, step)`, which asks for the bytes `ahead` steps on.

    The hardware's own prefetcher stops at each page, and while arithmetic holds up the loads.
    """
    bits, line_bytes = scheme.field.bits, 4 * isa.nr
    cells = [cell_locator(scheme, slot, isa) for slot in range(len(scheme.group_scales))]
    fetch_cells = inline(lambda weights, panel, column: None)
    for cell in cells:
        fetch_cells = _also_prefetching(cell, fetch_cells)

    @inline
    def look_ahead(weights: PackedWeights, panel: int, step: int) -> None:
        step += ahead
        address = weights.codes + (panel * weights.steps + step) * line_bytes
        for word in unroll(bits):
            for line in unroll(line_bytes // CACHE_LINE):
                prefetch(address + word * weights.stream_bytes + line * CACHE_LINE)
        fetch_cells(weights, panel, step * STRAND)

    return look_ahead


class PrefetchShare(NamedTuple):
    """The steps of a panel that one staged tile looks ahead from. The strips share the fetching."""

    weights: PackedWeights
    panel: int
    first: int
    limit: int
    stride: int


def prefetching(tile: Callable[..., Tile], look_ahead: Callable[..., None]) -> Callable:
    """The staged `tile`, taking a `PrefetchShare` too, and asking for all of it at once."""

    @inline
    def fetch_and_multiply(
        stage: Address, steps: int, x_blocks: Address, step_bytes: int, share: PrefetchShare
    ) -> Tile:
        for step in range(share.first, share.limit, share.stride):
            look_ahead(share.weights, share.panel, step)
        return tile(stage, steps, x_blocks, step_bytes)

    return fetch_and_multiply


def _also_prefetching(cell: Callable[..., Address], rest: Callable[..., None]) -> Callable:
    @inline
    def fetch_cells(weights: PackedWeights, panel: int, column: int) -> None:
        prefetch(cell(weights, panel, column))
        rest(weights, panel, column)

    return fetch_cells


def byte_decoder(scheme: Scheme, levels: ByteLevels, bias: int, isa: Isa) -> Callable[..., Tile]:
    """Make `decode(codes)`, from byte codes to byte levels plus `bias`."""
    if not scheme.has_integer_codes:
        return byte_table(isa, levels.table + bias)
    sign_bit, code_bias = scheme.sign_bit, scheme.code_bias - bias
    return inline(lambda codes: (codes ^ sign_bit) - code_bias)


def column_decoder(scheme: Scheme, field: Field, isa: Isa) -> tuple[Callable[..., Any], float]:
    """Make `decode(k_pack)`, whose row `i` is column `i` as float32, and give its unit."""
    has_table = field.bits <= 4 and not isinstance(field, Placed)
    if has_table and isa.name != "generic":  # which has no shuffles
        return column_table(isa, scheme.levels), 1.0
    if levels := ByteLevels.of(scheme, field):
        to_bytes = byte_decoder(scheme, levels, 0, isa)
        return inline(lambda k_pack: convert(signed_bytes(to_bytes(k_pack)), float32)), levels.unit
    level = level_decoder(scheme, field, vector_ops(isa))
    lane = int16 if isinstance(field, Placed) else int32  # placement needs only a float16's bits
    return inline(lambda k_pack: level(convert(transpose_bytes(k_pack), lane))), 1.0
