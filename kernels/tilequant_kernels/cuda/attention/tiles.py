"""How a warp loads a tile of 16 keys or values, and decodes it with the GEMMs' own decoders."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tilequant_kernels.codec.decoders.forms import Fragment
from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.cuda.gemm.accumulators import NO_SUMS
from tilequant_kernels.cuda.gemm.configs import Variant
from tilequant_kernels.cuda.gemm.dequant.fragments import lifted_decoder
from tilequant_kernels.cuda.gemm.dequant.to_half import scaled_weights
from tilequant_kernels.cuda.gemm.sm80.group_scales import group_scale_reader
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


class TileLoader(NamedTuple):
    """A `tile` is two arrays of registers, made from `no_blocks` and `NO_FACTORS`.

    prefetch(weights, n_tile, lane)     to L2
    fetch(tile, weights, n_tile, lane)  starts the loads
    """

    prefetch: Callable[..., None]
    fetch: Callable[..., None]
    no_blocks: tuple


class KeyDecoder(NamedTuple):
    """Keys stay bare levels, which are exact. Rounding them would cost more the larger the scores.

    levels(tile, step)   16 keys by 16 columns
    scales(tile, group)  the scales of the lane's two keys, and then their shifts
    factors(tile)        their channel scales

    A true score is `post_scale` times what those make.
    """

    levels: Callable[..., Fragment]
    scales: Callable[..., op.Floats]
    factors: Callable[..., op.Floats]
    group_steps: int
    is_affine: bool
    post_scale: float


class ValueDecoder(NamedTuple):
    """A true value is its fragment times its key's factor, times `post_scale`.

    fragment(tile, step)  16 columns by 16 keys: first the even ones, then the odd
    factors(tile)         of the lane's two keys
    """

    fragment: Callable[..., Fragment]
    factors: Callable[..., op.Floats]
    post_scale: float


NO_FACTORS = (NO_SUMS,)


def tile_loader(scheme: Scheme, config: Config) -> TileLoader:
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

    return TileLoader(prefetch, fetch, (no_block,) * k_blocks)


@device
def _strand_at(tile: Any, step: int) -> tuple:
    first, second, _ = tile[0][step // _BLOCK_STEPS]
    return second if step // _TILE_STEPS % 2 else first


def key_decoder(gpu: Device, scheme: Scheme, field: Field) -> KeyDecoder:
    decode, decoder_scale = lifted_decoder(gpu, scheme, Variant(field, "float16"))
    scales_of, group_size = (
        group_scale_reader(gpu, scheme, decoder_scale),
        scheme.group_size(BLOCK_K),
    )

    @device
    def scales(tile: Any, group: int) -> op.Floats:
        k_block, column = divmod(group * group_size, BLOCK_K)
        return scales_of(tile[0][k_block][2], column)

    levels = device(
        lambda tile, step: decode(registers(_strand_at(tile, step)), step % _TILE_STEPS)
    )
    factors = device(lambda tile: (tile[1][0][0], tile[1][0][2]))
    post_scale = decoder_scale * scheme.unit
    return KeyDecoder(levels, scales, factors, group_size // MMA_K, scheme.is_affine, post_scale)


def value_decoder(gpu: Device, scheme: Scheme, field: Field) -> ValueDecoder:
    fragment_of, post_scale, is_prescaled = scaled_weights(gpu, scheme, Variant(field, "float16"))

    @device
    def fragment(tile: Any, step: int) -> Fragment:
        strand, packed_scales = _strand_at(tile, step), tile[0][step // _BLOCK_STEPS][2]
        prescales = tile[1][0][1], tile[1][0][3]
        a, b, c, d = fragment_of(
            registers(strand), registers(packed_scales), step % _BLOCK_STEPS, prescales
        )
        return op.transposed(a), op.transposed(c), op.transposed(b), op.transposed(d)

    @device
    def factors(tile: Any) -> op.Floats:
        upper, upper_prescale, lower, lower_prescale = tile[1][0]
        if is_prescaled:
            return upper * reciprocal(upper_prescale), lower * reciprocal(lower_prescale)
        return upper, lower

    return ValueDecoder(fragment, factors, post_scale)
