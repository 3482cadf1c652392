"""Device functions that read a whole panel at a time: its codes, its scales, and prefetches."""

import functools
from collections.abc import Callable

import numpy as np
from numba import types
from numba.types import uint8, uint32

from tilequant_kernels.codec.block_scales import Reader, ScaleReaders, scale_readers
from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import STRAND, Cursor, vector_reader
from tilequant_kernels.cpu.intrinsics.isa import Isa
from tilequant_kernels.cpu.intrinsics.isa_ops import vector_ops
from tilequant_kernels.cpu.intrinsics.njit import inline
from tilequant_kernels.cpu.intrinsics.primitives import Tile, Vec
from tilequant_kernels.cpu.intrinsics.vec import (
    convert,
    load,
    prefetch,
    view,
)
from tilequant_kernels.jit.casts import i64
from tilequant_kernels.jit.params import WHOLE_ROW, Address
from tilequant_kernels.jit.unroll import unroll

from .layout import CACHE_LINE, PackedWeights, strand_of

UNSIGNED = {1: types.uint8, 2: types.uint16, 4: types.uint32}


@functools.cache
def lanes_reader(isa: Isa) -> Callable[[PackedWeights], int]:
    """A constant wherever it can be: a stride in a register costs up to 22% at one row of `x`."""
    nr = isa.nr
    return inline(lambda weights: weights.lanes) if isa.is_narrow else inline(lambda weights: nr)


@functools.cache
def line_locator(isa: Isa) -> Callable[..., Address]:
    """Make `line_at(weights, panel, step)`: the address of a step's line in the first stream."""
    lanes = lanes_reader(isa)
    return inline(lambda w, panel, step: w.codes + (panel * w.steps + step) * (4 * lanes(w)))


@functools.cache
def scale_locator(scheme: Scheme, slot: int, isa: Isa) -> Callable[..., Address]:
    """Make `locate(weights, panel, column)`: the address of the NR scale codes for that column."""
    scales = scheme.scale_tensors[scheme.group_scales[slot]]
    block, size = np.uint64(scales.block or WHOLE_ROW), scales.dtype.itemsize
    lanes = lanes_reader(isa)

    @inline
    def locate(weights: PackedWeights, panel: int, column: int) -> Address:
        index = panel * weights.widths[slot] + i64(np.uint64(column) // block)
        return weights.scale_tensors[slot] + index * (lanes(weights) * size)

    return locate


@functools.cache
def panel_scale_readers(scheme: Scheme, isa: Isa) -> ScaleReaders:
    """The scales of a whole panel, one to a lane, for a cursor `(weights, panel, column)`."""

    def fetch(slot: int) -> Reader:
        locate = scale_locator(scheme, slot, isa)
        Codes = Vec(
            UNSIGNED[scheme.scale_tensors[scheme.group_scales[slot]].dtype.itemsize], isa.nr
        )
        return inline(lambda cursor: convert(load(Codes, locate(*cursor)), uint32))

    return scale_readers(scheme, fetch, vector_ops(isa))


@functools.cache
def k_pack_reader(scheme: Scheme, isa: Isa) -> Callable[..., Tile]:
    """Make `read(weights, panel, step, k_pack)`: in each lane, four columns' codes as bytes."""
    Words, line_at = Vec(uint32, isa.nr), line_locator(isa)

    @inline
    def word(strand: Cursor, position: int) -> Tile:
        address, stream_bytes = strand
        return load(Words, address + position * stream_bytes)

    read_vector = vector_reader(strand_of(scheme.field.bits), word, inline)

    @inline
    def read_k_pack(weights: PackedWeights, panel: int, step: int, k_pack: int) -> Tile:
        address = line_at(weights, panel, step)
        return view(read_vector((address, weights.stream_bytes), k_pack), uint8)

    return read_k_pack


@functools.cache
def step_prefetcher(scheme: Scheme, isa: Isa, ahead: int) -> Callable[..., None]:
    """Make `look_ahead(weights, panel, step)`, which asks for the bytes `ahead` steps on.

    The hardware's own prefetcher stops at each page, and while arithmetic holds up the loads.
    """
    words, line_bytes = strand_of(scheme.field.bits).words, 4 * isa.nr
    locators = [scale_locator(scheme, slot, isa) for slot in range(len(scheme.group_scales))]
    line_at = line_locator(isa)
    fetch_scales = inline(lambda weights, panel, column: None)
    for locate in locators:
        fetch_scales = _also_prefetching(locate, fetch_scales)

    @inline
    def look_ahead(weights: PackedWeights, panel: int, step: int) -> None:
        step += ahead
        address = line_at(weights, panel, step)
        for word in unroll(words):
            for line in unroll(line_bytes // CACHE_LINE):
                prefetch(address + word * weights.stream_bytes + line * CACHE_LINE)
        fetch_scales(weights, panel, step * STRAND)

    return look_ahead


def _also_prefetching(locate: Callable[..., Address], rest: Callable[..., None]) -> Callable:
    @inline
    def fetch_scales(weights: PackedWeights, panel: int, column: int) -> None:
        prefetch(locate(weights, panel, column))
        rest(weights, panel, column)

    return fetch_scales
