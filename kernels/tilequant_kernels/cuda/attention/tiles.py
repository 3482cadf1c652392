"""How a warp loads a tile of 16 keys or values, and decodes it with the GEMMs' own decoders."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tilequant_kernels.codec.decoders.forms import Fragment
from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.cuda.gemm.accumulators import NO_SUMS
from tilequant_kernels.cuda.gemm.configs import Variant
from tilequant_kernels.cuda.gemm.dequant.to_half import scaled_weights
from tilequant_kernels.cuda.gemm.sm80.weight_loads import weight_fetcher
from tilequant_kernels.cuda.intrinsics import instructions as op
from tilequant_kernels.cuda.intrinsics.portable import device, prefetch_if, reciprocal, registers
from tilequant_kernels.cuda.storage.layout import (
    BLOCK_K,
    MMA_K,
    TILE_K,
    TILE_N,
    PackedWeights,
    TileLayout,
)
from tilequant_kernels.jit.casts import i32
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.counting import ceil_div
from tilequant_kernels.layout.fields import Field
from tilequant_kernels.layout.target import Device

from .planning import Config

_BLOCK_STEPS, _TILE_STEPS = BLOCK_K // MMA_K, TILE_K // MMA_K


class TileReader(NamedTuple):
    """A `tile` is two arrays of registers, made from `no_blocks` and `NO_FACTORS`.

    prefetch(weights, n_tile, lane)     to L2
    fetch(tile, weights, n_tile, lane)  starts the loads
    fragment(tile, step)                16 rows by 16 columns
    factors(tile)                       of the lane's two rows

    A true value is its fragment times its row's factor, times `post_scale`.
    """

    prefetch: Callable[..., None]
    fetch: Callable[..., None]
    fragment: Callable[..., Fragment]
    factors: Callable[..., op.Floats]
    no_blocks: tuple
    post_scale: float


NO_FACTORS = (NO_SUMS,)


def tile_reader(gpu: Device, scheme: Scheme, field: Field, config: Config) -> TileReader:
    fragment_of, post_scale, is_prescaled = scaled_weights(gpu, scheme, Variant(field, "float16"))
    k_blocks, halves = ceil_div(config.steps, _BLOCK_STEPS), (0, 1)[: config.k_tiles]
    # Not `.nc` loads, which are only for memory that no recent kernel has written.
    fetch_block, no_block = weight_fetcher(TileLayout.of(scheme), 1, "global", halves)

    layout, k_tiles = TileLayout.of(scheme), config.k_tiles
    code_bytes, scale_bytes = layout.code_bytes, layout.scale_bytes

    @device
    def prefetch(weights: PackedWeights, n_tile: int, lane: int) -> None:
        """Eight lanes take each K tile, with a line of 128 bytes each."""
        k_tile, at = i32(lane >> 3), i32(128 * (lane & 7))
        codes = weights.codes + (k_tile * weights.n_tiles + n_tile) * code_bytes
        scales = weights.scales + ((k_tile >> 1) * weights.n_tiles + n_tile) * scale_bytes
        prefetch_if(codes + at, (k_tile < k_tiles) & (at < code_bytes))
        prefetch_if(scales + at, (k_tile < k_tiles) & (k_tile & 1 == 0) & (at < scale_bytes))
        prefetch_if(weights.factors + 8 * TILE_N * n_tile, lane == 0)

    @device
    def fetch(tile: Any, weights: PackedWeights, n_tile: int, lane: int) -> None:
        for k_block in unroll(k_blocks):
            fetch_block(tile[0], k_block, weights, k_block, n_tile, lane)
        tile[1][0] = op.load_four_from_l2(weights.factors + 8 * (TILE_N * n_tile + 2 * (lane >> 2)))

    @device
    def fragment(tile: Any, step: int) -> Fragment:
        (first, second, packed_scales), factors = tile[0][step // _BLOCK_STEPS], tile[1][0]
        strand = registers(second if step // _TILE_STEPS % 2 else first)
        prescales = factors[1], factors[3]
        return fragment_of(strand, registers(packed_scales), step % _BLOCK_STEPS, prescales)

    @device
    def factors(tile: Any) -> op.Floats:
        upper, upper_prescale, lower, lower_prescale = tile[1][0]
        if is_prescaled:
            return upper * reciprocal(upper_prescale), lower * reciprocal(lower_prescale)
        return upper, lower

    return TileReader(prefetch, fetch, fragment, factors, (no_block,) * k_blocks, post_scale)


def transposing(fragment: Callable[..., Fragment]) -> Callable[..., Fragment]:
    """For values, which are summed over their rows. The even rows come first, then the odd."""

    @device
    def transposed(tile: Any, step: int) -> Fragment:
        a, b, c, d = fragment(tile, step)
        return op.transposed(a), op.transposed(c), op.transposed(b), op.transposed(d)

    return transposed
