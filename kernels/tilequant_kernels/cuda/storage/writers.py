"""Device functions that store strands and headers, and the kernel that then sums up each row."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from tilequant_kernels.codec.decoders import decoder
from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import word_writer
from tilequant_kernels.cuda.intrinsics.portable import (
    atomic_max,
    device,
    load,
    ops_for,
    registers,
    store,
    store_four,
)
from tilequant_kernels.cuda.runtime.kernel import Kernel
from tilequant_kernels.jit.params import Address
from tilequant_kernels.jit.unroll import unroll

from .layout import (
    CHUNK,
    NO_SLABS,
    PAIRS,
    TILE,
    WARP,
    Geometry,
    Slabs,
    normaliser_bits,
    word_places,
)
from .readers import Words, bound_finder

NON_FINITE, NAN_CODES = 1, 2


def _word_storer(count: int, lanes: int) -> Callable[..., None]:
    places, fours = word_places(count, lanes), count // 4

    @device
    def store_words(words: Words, address: Address, lane: int) -> None:
        for four in unroll(fours):
            at = 4 * four
            piece = words[at], words[at + 1], words[at + 2], words[at + 3]
            store_four(address + places[at][0] + 16 * lane, piece)
        for later in unroll(count % 4):
            offset, stride = places[4 * fours + later]
            store(np.uint32(words[4 * fours + later]), address + offset + lane * stride)

    return store_words


def strand_storer(geometry: Geometry) -> Callable[..., None]:
    """Make `store_strand(codes, first, weights, slab, tile, lane)`, for 32 codes by slot."""
    bits, lane_bits, code_bytes = geometry.bits, geometry.lane_bits, geometry.code_bytes
    store_words = _word_storer(bits, WARP)
    per_group = 32 // lane_bits
    blank = (np.uint32(0),) * bits

    @device
    def group(source: tuple, index: int) -> int:
        codes, first = source
        joined = 0
        for lane in unroll(per_group):
            joined |= int(codes[first + index * per_group + lane]) << lane * lane_bits
        return joined

    make_word = word_writer(bits, lane_bits, group, device)

    @device
    def store_strand(
        codes: Any, first: int, weights: Slabs, slab: int, tile: int, lane: int
    ) -> None:
        words = registers(blank)
        for index in unroll(bits):
            words[index] = make_word((codes, first), index)
        store_words(words, weights.codes + (slab * weights.tiles + tile) * code_bytes, lane)

    return store_strand


def header_storer(
    capability: int, scheme: Scheme, grid_code: Callable[..., int]
) -> Callable[..., None]:
    """Make `store_header(source, weights, chunk, tile, pair)`. It raises the two rows' bounds too.

    `grid_code(source, position, row in the pair, column in the chunk)` gives each grid's codes.
    """
    geometry, ops = Geometry.of(scheme), ops_for(capability)
    cells = [
        (position, index % 2, index // 2 * span, first_bit + index * bits)
        for position, first_bit, bits, span in geometry.entries
        for index in range(2 * CHUNK // span)
    ]
    count, places = len(cells), (*cells, (0, 0, 0, 0))  # Numba types no empty tuple
    outer_count, outer = len(scheme.outer), (*scheme.outer, 0)
    store_words, header_bytes = _word_storer(geometry.header_words, PAIRS), geometry.header_bytes
    bound_of, blank = bound_finder(scheme, ops), (np.uint32(0),) * (geometry.header_words + 1)

    @device
    def store_header(source: Any, weights: Slabs, chunk: int, tile: int, pair: int) -> None:
        header = registers(blank)
        for cell in unroll(count):
            position, row, column, bit = places[cell]
            code = int(grid_code(source, position, row, column)) << (bit & 31)
            header[bit >> 5] |= code & 0xFFFFFFFF
            header[(bit >> 5) + 1] |= code >> 32
        store_words(header, weights.headers + (chunk * weights.tiles + tile) * header_bytes, pair)
        for row in unroll(2):
            at = 8 * (TILE * tile + 2 * pair + row)
            atomic_max(weights.factors + at + 4, bound_of(header, row))
            for index in unroll(outer_count):
                if chunk == 0:
                    code = grid_code(source, outer[index], row, 0)
                    store(np.uint32(code), weights.outer + at + 4 * index)

    return store_header


class Survey(NamedTuple):
    """`findings` is two uint32: the worst of 0, `NON_FINITE` and `NAN_CODES`; and the bits of a
    bound on every value."""

    weights: Slabs
    findings: Address


def write_factors(capability: int, scheme: Scheme) -> Kernel:
    """A thread for each row. It replaces the row's bound with the normaliser for that bound."""
    ops, normaliser = ops_for(capability), device(normaliser_bits)
    to_bits, from_bits, count = ops.to_bits, ops.from_bits, len(scheme.outer)
    first, second = (decoder(scheme.grids[at].field, ops) for at in (*scheme.outer, 0, 0)[:2])

    def kernel(job: Survey) -> None:
        row = cuda.blockIdx.x * WARP + cuda.threadIdx.x
        if row >= job.weights.rows:
            return
        factors, product = job.weights.factors + 8 * row, np.float32(1)
        for index in range(count):
            code = load(np.uint32, job.weights.outer + 8 * row + 4 * index)
            product = product * (second(code) if index else first(code))
        bound = load(np.uint32, factors + 4)
        reach = abs(from_bits(bound) * product)
        if reach < np.inf:
            atomic_max(job.findings + 4, to_bits(reach))
        else:
            atomic_max(job.findings, NON_FINITE)
        store(np.float32(product), factors)
        store(np.uint32(normaliser(bound)), factors + 4)

    return Kernel(kernel, Survey(NO_SLABS, 0), WARP)
