"""What the `mma.sync` kernels share: weights that go from memory straight to registers."""

from collections.abc import Callable
from typing import Any

from ..casts import i32, i64, u32
from ..layout.fields import Field
from ..layout.scheme import Scheme
from ..strands import STRAND
from ..unroll import unroll
from .instructions import STREAMED, Halves, load_matrices, words_loader
from .portable import device, registers
from .scaling import Weights, weights_along
from .slabs import CHUNK, PAIRS, WARP, Geometry, Slabs

PARTS = CHUNK // STRAND  # one ldmatrix reads 32 columns, which never straddle a filter's taps


def weight_fetcher(
    geometry: Geometry, tiles: int, space: str = STREAMED
) -> tuple[Callable[..., None], tuple]:
    """Make `fetch(queue, slot, weights, chunk, tile, lane)`, and a blank entry for the queue.

    An entry is a tile's two strands and its header.
    """
    load_strand = words_loader(space, geometry.bits, WARP)
    load_header = words_loader(space, geometry.header_words, PAIRS)
    code_bytes, header_bytes = geometry.code_bytes, geometry.header_bytes

    @device
    def fetch(queue: Any, slot: int, weights: Slabs, chunk: int, first: int, lane: int) -> None:
        left, passed = i32(weights.slabs - 2 * chunk), u32(chunk * weights.tiles)
        codes = weights.codes + i64(u32(2 * passed + first)) * code_bytes
        headers = weights.headers + i64(u32(passed + first)) * header_bytes
        # A last chunk of one slab reads it twice, against zeros from `x`.
        second = codes + i64(u32(weights.tiles if left > 1 else 0)) * code_bytes
        for tile in unroll(tiles):
            queue[slot * tiles + tile] = (
                load_strand(codes + tile * code_bytes, lane, left > 0),
                load_strand(second + tile * code_bytes, lane, left > 0),
                load_header(headers + tile * header_bytes, lane >> 2, left > 0),
            )

    strand, header = ((u32(0),) * max(n, 1) for n in (geometry.bits, geometry.header_words))
    return fetch, (strand, strand, header)


def part_multiplier(
    capability: int, scheme: Scheme, field: Field, halves: Halves, tiles: int, octets: int
) -> tuple[Callable[..., None], Weights]:
    """Make `multiply`, for one part of the queue's first chunk.

    `lines` has, for each octet, the address in shared memory that this lane gives ldmatrix.
    """
    weights = weights_along(capability, scheme, field, halves)
    fragment_of, mma = weights.fragment, halves.mma
    no_fragments = ((u32(0),) * 4,) * (2 * tiles)

    @device
    def multiply(
        totals: Any, queue: Any, normalisers: Any, lines: Any, part: int, offset: int
    ) -> None:
        fragments = registers(no_fragments)
        for at in unroll(2 * tiles):
            first, second, header = queue[at // 2]
            strand, step = registers(first if part < PARTS // 2 else second), 2 * part + at % 2
            fragments[at] = fragment_of(strand, registers(header), step, normalisers[at // 2])
        for octet in unroll(octets):
            a, b, c, d = load_matrices(lines[octet] + offset)
            for tile in unroll(tiles):
                sums = mma(fragments[2 * tile], a, b, totals[tile * octets + octet])
                totals[tile * octets + octet] = mma(fragments[2 * tile + 1], c, d, sums)

    return multiply, weights
