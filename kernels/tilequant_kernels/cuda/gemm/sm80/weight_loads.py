"""What the `mma.sync` kernels share: weights that go from global memory straight to registers."""

from collections.abc import Callable
from typing import Any

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.cuda.gemm.configs import Variant
from tilequant_kernels.cuda.gemm.dequant.to_half import ScaledWeights, scaled_weights
from tilequant_kernels.cuda.gemm.pairing import UNPAIRED, Pairing
from tilequant_kernels.cuda.intrinsics.instructions import (
    STREAMED,
    half2_of,
    load_matrices,
    words_loader,
)
from tilequant_kernels.cuda.intrinsics.portable import device, registers
from tilequant_kernels.cuda.storage.layout import (
    BLOCK_K,
    MMA_K,
    ROW_PAIRS,
    WARP,
    PackedWeights,
    TileLayout,
)
from tilequant_kernels.jit.casts import i32, i64, u32
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.target import Device

PARTS = BLOCK_K // STRAND  # a part is 32 columns, which never straddle two taps of a filter


def weight_fetcher(
    layout: TileLayout,
    n_tiles: int,
    space: str = STREAMED,
    k_tiles: tuple[int, ...] = (0, 1),
    lanes: Pairing = UNPAIRED,
) -> tuple[Callable[..., None], tuple]:
    """Make `fetch(queue, slot, weights, k_block, n_tile, lane)`, and a blank entry for the queue.

    The queue is an array of registers with `n_tiles` entries in each slot. An entry holds one K
    block: a strand for each of its two tiles, and its packed scales. Only the tiles that `k_tiles`
    lists are loaded, and the scales come with the first.
    """
    load_strand = words_loader(space, layout.strand.words, WARP)
    load_scales = words_loader(space, layout.scale_words, ROW_PAIRS)
    has_first, has_second = 0 in k_tiles, 1 in k_tiles
    code_bytes, scale_bytes = layout.code_bytes, layout.scale_bytes
    strand_of = lanes.strand

    @device
    def fetch(
        queue: Any, slot: int, weights: PackedWeights, k_block: int, first: int, lane: int
    ) -> None:
        tiles_left = i32(weights.k_tiles - 2 * k_block)
        tiles_before = u32(k_block * weights.n_tiles)
        codes = weights.codes + i64(u32(2 * tiles_before + first)) * code_bytes
        scales = weights.scales + i64(u32(tiles_before + first)) * scale_bytes
        # A last K block of one tile reads it twice. The duplicate is multiplied by zeros.
        second = codes + i64(u32(weights.n_tiles if tiles_left > 1 else 0)) * code_bytes
        for n_tile in unroll(n_tiles):
            near, far, packed_scales = queue[slot * n_tiles + n_tile]
            further, as_lane = strand_of(n_tile, lane)
            if has_first:
                near = load_strand(codes + further * code_bytes, as_lane, tiles_left > 0)
            if has_second:
                far = load_strand(second + further * code_bytes, as_lane, tiles_left > 0)
            if has_first:
                packed_scales = load_scales(
                    scales + further * scale_bytes, as_lane >> 2, tiles_left > 0
                )
            queue[slot * n_tiles + n_tile] = near, far, packed_scales

    strand, packed_scales = (
        (u32(0),) * max(n, 1) for n in (layout.strand.words, layout.scale_words)
    )
    return fetch, (strand, strand, packed_scales)


@device
def matrix_row(lane: int) -> tuple[int, int]:
    """For ldmatrix.x4 over 16 tokens by 16 columns: this lane's token, and its byte offset."""
    return lane & 7 | lane >> 1 & 8, 2 * (lane & 8)


def part_multiplier(
    gpu: Device, scheme: Scheme, variant: Variant, n_tiles: int, m_tiles: int
) -> tuple[Callable[..., None], ScaledWeights]:
    """Make `multiply`, which adds one part of the queue's first K block to the totals.

    `lines` has, for each 16 tokens, the address in shared memory of this lane's `matrix_row`.
    """
    weights = scaled_weights(gpu, scheme, variant)
    fragment_of, mma = weights.fragment, half2_of(variant.dtype).mma
    no_fragments = ((u32(0),) * 4,) * n_tiles

    @device
    def multiply(
        totals: Any, queue: Any, prescales: Any, lines: Any, part: int, offset: int
    ) -> None:
        for within in unroll(STRAND // MMA_K):
            fragments, step = registers(no_fragments), part * STRAND // MMA_K + within
            for n_tile in unroll(n_tiles):
                first, second, packed_scales = queue[n_tile]
                strand = registers(first if part < PARTS // 2 else second)
                fragments[n_tile] = fragment_of(
                    strand, registers(packed_scales), step, prescales[n_tile]
                )
            for line in unroll(m_tiles // 2):
                a, b, c, d = load_matrices(lines[line] + offset + 2 * MMA_K * within)
                for n_tile in unroll(n_tiles):
                    at = n_tile * m_tiles + 2 * line
                    totals[at] = mma(fragments[n_tile], a, b, totals[at])
                    totals[at + 1] = mma(fragments[n_tile], c, d, totals[at + 1])

    return multiply, weights
