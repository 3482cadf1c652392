"""What the `mma.sync` kernels share: weights that go from memory straight to registers."""

from collections.abc import Callable
from typing import Any

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.cuda.gemm.dequant.to_half import Weights, weights_along
from tilequant_kernels.cuda.intrinsics.instructions import (
    STREAMED,
    Halves,
    load_matrices,
    words_loader,
)
from tilequant_kernels.cuda.intrinsics.portable import device, registers
from tilequant_kernels.cuda.storage.layout import CHUNK, PAIRS, STEP, WARP, Geometry, Slabs
from tilequant_kernels.jit.casts import i32, i64, u32
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.fields import Field

PARTS = CHUNK // STRAND  # 32 columns never straddle a filter's taps


def weight_fetcher(
    geometry: Geometry, tiles: int, space: str = STREAMED, slabs: tuple[int, ...] = (0, 1)
) -> tuple[Callable[..., None], tuple]:
    """Make `fetch(queue, slot, weights, chunk, tile, lane)`, and a blank entry for the queue.

    An entry is a tile's two strands and its header, which comes with the first. Only the strands
    of `slabs` are replaced.
    """
    load_strand = words_loader(space, geometry.bits, WARP)
    load_header = words_loader(space, geometry.header_words, PAIRS)
    has_first, has_second = 0 in slabs, 1 in slabs
    code_bytes, header_bytes = geometry.code_bytes, geometry.header_bytes

    @device
    def fetch(queue: Any, slot: int, weights: Slabs, chunk: int, first: int, lane: int) -> None:
        left, passed = i32(weights.slabs - 2 * chunk), u32(chunk * weights.tiles)
        codes = weights.codes + i64(u32(2 * passed + first)) * code_bytes
        headers = weights.headers + i64(u32(passed + first)) * header_bytes
        # A last chunk of one slab reads it twice, against zeros from `x`.
        second = codes + i64(u32(weights.tiles if left > 1 else 0)) * code_bytes
        for tile in unroll(tiles):
            near, far, header = queue[slot * tiles + tile]
            if has_first:
                near = load_strand(codes + tile * code_bytes, lane, left > 0)
            if has_second:
                far = load_strand(second + tile * code_bytes, lane, left > 0)
            if has_first:
                header = load_header(headers + tile * header_bytes, lane >> 2, left > 0)
            queue[slot * tiles + tile] = near, far, header

    strand, header = ((u32(0),) * max(n, 1) for n in (geometry.bits, geometry.header_words))
    return fetch, (strand, strand, header)


@device
def matrix_row(lane: int) -> tuple[int, int]:
    """Which of 16 tokens a lane points ldmatrix at, and the bytes into a step."""
    return lane & 7 | lane >> 1 & 8, 2 * (lane & 8)


def part_multiplier(
    capability: int, scheme: Scheme, field: Field, halves: Halves, tiles: int, octets: int
) -> tuple[Callable[..., None], Weights]:
    """Make `multiply`, for one part of the queue's first chunk.

    `lines` has, for each 16 tokens, the address in shared memory of this lane's `matrix_row`.
    """
    weights = weights_along(capability, scheme, field, halves)
    fragment_of, mma = weights.fragment, halves.mma
    no_fragments = ((u32(0),) * 4,) * tiles

    @device
    def multiply(
        totals: Any, queue: Any, normalisers: Any, lines: Any, part: int, offset: int
    ) -> None:
        for within in unroll(STRAND // STEP):
            fragments, step = registers(no_fragments), part * STRAND // STEP + within
            for tile in unroll(tiles):
                first, second, header = queue[tile]
                strand = registers(first if part < PARTS // 2 else second)
                fragments[tile] = fragment_of(strand, registers(header), step, normalisers[tile])
            for line in unroll(octets // 2):
                a, b, c, d = load_matrices(lines[line] + offset + 2 * STEP * within)
                for tile in unroll(tiles):
                    at = tile * octets + 2 * line
                    totals[at] = mma(fragments[tile], a, b, totals[at])
                    totals[at + 1] = mma(fragments[tile], c, d, totals[at + 1])

    return multiply, weights
