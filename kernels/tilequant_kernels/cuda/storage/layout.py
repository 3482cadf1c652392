"""The GPU's layout of a matrix, which every tier reads. This module is geometry, with no kernel.

A tile is 16 rows and a slab is 64 columns. Where they cross, each of a warp's lanes has one
strand: its 32 codes of four tensor-core fragments, in the order that the MMA wants them.

    codes    [slabs, tiles] of 32 strands
    headers  [chunks, tiles] of 8 headers. A chunk is two slabs. A header holds, bit against bit,
             every grid's codes for that chunk and one pair of rows.
    factors  float32 [rows, 2]: each row's outer scale, and its normaliser
    outer    uint32 [rows, 2]: the codes of the outer scales

Words go in pieces of four, two or one, each piece for all lanes in turn, so that a warp's loads
are as wide as can be and touch consecutive bytes. Rows and columns past the matrix hold zeros,
or the codes nearest to them.
"""

from math import gcd
from typing import NamedTuple

import numpy as np

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.cuda.intrinsics.isa import pieces
from tilequant_kernels.jit.params import Address
from tilequant_kernels.layout.counting import ceil_div
from tilequant_kernels.layout.mma import NVIDIA, Matrix

WARP, TILE_N, MMA_K, TILE_K, BLOCK_K = NVIDIA.plane_size, 16, 16, 64, 128
ROW_PAIRS = TILE_N // 2
QUAD = WARP // ROW_PAIRS  # the lanes that share a pair of rows
SLACK_N_TILES = 17  # a block may read this far past the last tile; it stores nothing from there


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


def _cells() -> np.ndarray:
    """[lane, slot, 2]: the (row, column) in its tile and slab of each code of each strand."""
    fragment = NVIDIA.positions("a", Matrix((TILE_N, MMA_K), np.float16))
    # MMA rows g and g + 8 are weight rows 2g and 2g + 1, so that a lane's outputs are neighbours.
    fragment[..., 0] = fragment[..., 0] % ROW_PAIRS * 2 + fragment[..., 0] // ROW_PAIRS
    return np.concatenate([fragment + np.array([0, at]) for at in range(0, TILE_K, MMA_K)], axis=1)


# A cell is its lane's first cell plus its slot's offset.
LANE_CELLS, SLOT_CELLS = _cells()[:, 0].copy(), _cells()[0].copy()
SLOTS = tuple(map(tuple, SLOT_CELLS.tolist()))  # for unrolled loops, where it costs nothing


def prescale_bits(bound_bits: int) -> int:
    """The power of two that brings a float32 within one, as bits. It leaves room to multiply."""
    return min(max(253 - (bound_bits >> 23), 1), 127 + 90) << 23


def word_places(words: int, lanes: int) -> tuple[tuple[int, int], ...]:
    """For each word: its byte offset for lane 0, and its stride from lane to lane."""
    places = (
        (4 * (lanes * first + word), 4 * width)
        for first, width in pieces(words)
        for word in range(width)
    )
    return tuple(places) or ((0, 0),)


class ScaleEntry(NamedTuple):
    """A grid's part of a header: for each `group_size` columns, the codes of the pair's
    two rows."""

    position: int
    first_bit: int
    bits: int
    group_size: int


class TileLayout(NamedTuple):
    """`lane_bits` is how far apart the codes that are decoded together lie in a word."""

    bits: int
    lane_bits: int
    entries: tuple[ScaleEntry, ...]
    scale_words: int

    @staticmethod
    def of(scheme: Scheme) -> "TileLayout":
        bits, entries, used = scheme.field.bits, [], 0
        held = [
            pair for pair in enumerate(scheme.scale_tensors) if pair[0] not in scheme.channel_scales
        ]
        for position, scales in sorted(
            held, key=lambda pair: -pair[1].field.bits
        ):  # keeps alignment
            entries.append(
                ScaleEntry(position, used, scales.field.bits, gcd(BLOCK_K, scales.block or 0))
            )
            used += 2 * BLOCK_K // entries[-1].group_size * scales.field.bits
        # Byte shuffles take their indices as nibbles, and arithmetic works on pairs of halves.
        is_shuffled = scheme.codebook is not None and bits <= 4
        lane_bits = 4 if is_shuffled else 16 if bits in (1, 2, 4) else 8
        return TileLayout(bits, lane_bits, tuple(entries), ceil_div(used, 32))

    @property
    def code_bytes(self) -> int:
        """Of one tile in one slab."""
        return 4 * WARP * self.bits

    @property
    def scale_bytes(self) -> int:
        """Of one tile in one chunk."""
        return 4 * ROW_PAIRS * self.scale_words
