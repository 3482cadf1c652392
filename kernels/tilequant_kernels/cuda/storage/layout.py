"""The GPU's layout of a matrix, which every kernel reads. This module holds no kernel.

The weights are the MMA's A operand and `x` is its B, so that 8 rows of `x` fill an instruction.
Names follow the GEMM's axes, not the MMA's: `TILE_N` weight rows are the MMA's m16.

A tile is `TILE_N` rows by `TILE_K` columns: four MMAs along K. Each lane of a warp has one strand
of it, with the lane's 32 codes in the order of its fragments, so a load needs no shuffle. Lane
`4g + t` holds rows `2g` and `2g + 1`, and these slots of its strand hold these columns:

    column       2t  2t+1  2t+8  2t+9 | 2t+16  2t+17  2t+24  2t+25 | .. to 2t+57
    row 2g        0    1     4     5  |    8      9     12     13  | ..
    row 2g + 1    2    3     6     7  |   10     11     14     15  | .. to slot 31

    codes           [k_tiles, n_tiles] of 32 strands
    scales          [k_blocks, n_tiles, ROW_PAIRS] of packed scales: for one K block of two tiles
                    and one pair of rows, the codes of every scale tensor, with no bits between
    factors         float32 [rows, 2]: the product of each row's channel scales, and its prescale
    channel scales  uint32 [rows, 2]: their codes, kept so that the rows can be read back

Strands and packed scales are cut into pieces of four, two or one words, each stored for all lanes
in turn, so that a warp's loads are wide and contiguous. Rows and columns past the matrix hold
zeros, or the codes nearest to them.
"""

import functools
from math import gcd
from typing import NamedTuple

import numpy as np

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import Strand
from tilequant_kernels.cuda.intrinsics.isa import pieces
from tilequant_kernels.jit.params import Address
from tilequant_kernels.layout.counting import ceil_div
from tilequant_kernels.layout.fields import Minifloat
from tilequant_kernels.layout.mma import Matrix
from tilequant_kernels.layout.target import Device
from tilequant_kernels.storage.facts import Buffer, PackedFact

WARP = 32
TILE_N, TILE_M, MMA_K = 16, 8, 16  # one mma.m16n8k16: rows of weights, rows of `x`, and columns
TILE_K, BLOCK_K = 64, 128
ROW_PAIRS = TILE_N // 2
QUAD = WARP // ROW_PAIRS  # the lanes that share a pair of rows
# Kernels load whole N blocks, the widest of which is a convolution's, and drop the extra sums.
SLACK_N_TILES = 32


class PackedWeights(NamedTuple):
    """Where a matrix lies, as kernels see it."""

    rows: int
    columns: int
    n_tiles: int
    k_tiles: int
    codes: Address
    scales: Address
    factors: Address
    channel_scales: Address


NO_WEIGHTS = PackedWeights(0, 0, 0, 0, 0, 0, 0, 0)


class FragmentOrder(NamedTuple):
    """Slot `s` of lane `l` holds the tile's (row, column) `lane_origins[l] + slot_offsets[s]`.

    `slots` is `slot_offsets` as tuples, which cost nothing in an unrolled loop.
    """

    lane_origins: np.ndarray
    slot_offsets: np.ndarray
    slots: tuple[tuple[int, int], ...]


@functools.cache
def fragment_order(gpu: Device) -> FragmentOrder:
    """The order that the device's MMA wants its A operand in."""
    fragment = gpu.properties.mma.positions("a", Matrix((TILE_N, MMA_K), np.float16))
    # The MMA gives a lane rows g and g + 8. Storing weight rows 2g and 2g + 1 there makes the
    # lane's two outputs neighbours, which one 32-bit store writes.
    fragment[..., 0] = fragment[..., 0] % ROW_PAIRS * 2 + fragment[..., 0] // ROW_PAIRS
    cells = np.concatenate([fragment + np.array([0, at]) for at in range(0, TILE_K, MMA_K)], axis=1)
    if len(cells) != WARP or (cells[..., 0] // 2 != np.arange(WARP)[:, None] // QUAD).any():
        raise ValueError(
            f"Packed scales need four lanes to share two rows, unlike {gpu.properties}."
        )
    return FragmentOrder(cells[:, 0].copy(), cells[0].copy(), tuple(map(tuple, cells[0].tolist())))


def prescale_bits(bound_bits: int) -> int:
    """A row's prescale, from a bound on its weights. Both are float32, as bits.

    It is the power of two that brings the weights within one, so that they fit in float16. It is
    at most 2**90, so that multiplying it by a decoder's constants cannot overflow.
    """
    return min(max(253 - (bound_bits >> 23), 1), 127 + 90) << 23


def word_places(words: int, lanes: int) -> tuple[tuple[int, int], ...]:
    """For each of a lane's words: its byte offset for lane 0, and its stride from lane to lane."""
    places = (
        (4 * (lanes * first + word), 4 * width)
        for first, width in pieces(words)
        for word in range(width)
    )
    return tuple(places) or ((0, 0),)


class ScaleEntry(NamedTuple):
    """One scale tensor's part of the packed scales: for each group, the codes of the two rows."""

    position: int  # in the scheme
    first_bit: int
    bits: int
    group_size: int


class TileLayout(NamedTuple):
    """How one scheme fills a tile."""

    strand: Strand
    entries: tuple[ScaleEntry, ...]
    scale_words: int

    @staticmethod
    def of(scheme: Scheme) -> "TileLayout":
        bits, entries, used = scheme.field.bits, [], 0
        held = [
            pair for pair in enumerate(scheme.scale_tensors) if pair[0] not in scheme.channel_scales
        ]
        for position, scales in sorted(held, key=lambda pair: -pair[1].field.bits):  # for alignment
            entries.append(
                ScaleEntry(position, used, scales.field.bits, gcd(BLOCK_K, scales.block or 0))
            )
            used += 2 * BLOCK_K // entries[-1].group_size * scales.field.bits
        # Codes lie as their PTX decoder wants them: `prmt` takes a codebook's indices as nibbles,
        # and half2 arithmetic takes codes 16 bits apart. Several bit planes need a byte to meet in.
        has_table = scheme.codebook is not None or isinstance(scheme.field, Minifloat)
        is_looked_up = has_table and bits <= 4
        lane_bits = 4 if is_looked_up else 16 if bits in (1, 2, 4) else 8
        return TileLayout(Strand(bits, lane_bits), tuple(entries), ceil_div(used, 32))

    @property
    def code_bytes(self) -> int:
        """Of one tile."""
        return 4 * WARP * self.strand.words

    @property
    def scale_bytes(self) -> int:
        """Of one tile's rows, in one K block."""
        return 4 * ROW_PAIRS * self.scale_words


def rows_of(weights: PackedWeights, scheme: Scheme, first: int, count: int) -> PackedWeights:
    """Some of a matrix's rows, where they lie. `first` begins a tile."""
    layout = TileLayout.of(scheme)
    return weights._replace(
        rows=count,
        codes=weights.codes + first // TILE_N * layout.code_bytes,
        scales=weights.scales + first // TILE_N * layout.scale_bytes,
        factors=weights.factors + 8 * first,
    )


def tile_fact(scheme: Scheme, rows: int, columns: int) -> PackedFact:
    layout, n_tiles = TileLayout.of(scheme), ceil_div(rows, TILE_N)
    k_tiles, k_blocks = (max(1, ceil_div(columns, depth)) for depth in (TILE_K, BLOCK_K))
    buffers = {
        "codes": Buffer((k_tiles * n_tiles + SLACK_N_TILES, layout.code_bytes), np.uint8),
        "scales": Buffer((k_blocks * n_tiles + SLACK_N_TILES, layout.scale_bytes), np.uint8),
        "factors": Buffer(((n_tiles + SLACK_N_TILES) * TILE_N, 2), np.float32),
        "channel scales": Buffer((n_tiles * TILE_N * bool(scheme.channel_scales), 2), np.uint32),
    }
    return PackedFact(scheme, rows, columns, buffers)
