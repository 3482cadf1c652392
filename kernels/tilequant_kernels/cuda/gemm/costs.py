"""Models of how long each tiling takes, in microseconds. They need only rank the tilings.

benchmarks/fit_costs.py fits their constants to times on an H100, and reports how much longer the
choice takes than the best tiling. Convolutions are fitted to ResNet-50's 3 by 3 layers instead,
where it takes at most 10% longer.
"""

from math import sqrt

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.cuda.gemm.dequant.eligible_8bit import conversion_to_8bit
from tilequant_kernels.cuda.storage.layout import BLOCK_K, TILE_M
from tilequant_kernels.layout.counting import ceil_div
from tilequant_kernels.layout.target import Device
from tilequant_kernels.planning.problem import Problem

from .configs import (
    FLOAT32_TERMS,
    HOPPER_SHARED_BYTES,
    RESERVED_BYTES,
    ConvConfig,
    LargeMConfig,
    Shares,
    SmallMConfig,
    Tiling,
    WgmmaConfig,
    x_terms,
)

BYTES_PER_MICROSECOND = 2.7e6

# Times that belong to a mainloop are for one K block. A token is a row of `x`.

# How much longer a format takes to decode, as a share of a plain integer's time.
EACH_SCALE_READ = 0.0199
BYTE_CODES = 0.198
REGISTER_CODEBOOK = 1.42
SHARED_CODEBOOK = 0.203

# The small-M kernel, for one warp.
WARP_DECODE = 0.0221  # a weight tile
WARP_MMA = 0.0085  # a weight tile by an M tile, for each product of terms
WARP_STAGE = 0.00439  # an M tile of one term of `x`
WARP_TOKEN = 0.00107  # one term of a token
WARP_X_SUMS = 0.00345  # of an M tile, for a format with shifts
WARP_LATENCY = 0.389  # from memory, shared among the K blocks in flight
WARP_SLOWDOWN = 5.27  # of one warp, against an SM that has enough to issue from
WARP_START = 0.097
SMALL_M_IMBALANCE = 0.426  # the share of an SM's unused block slots that cost as if used
SMALL_M_WAVE = 1.52
TABLE_COPY = 1.01  # for each thread block

# The large-M mma.sync kernel.
LOAD_ROW = 0.0027  # to load and decode a row of weights
MMA_ROW_TOKEN = 6e-5  # to multiply a row of weights by a token
LARGE_M_LATENCY = 0.6  # of a block with no other to hide behind
LARGE_M_TOKEN_LATENCY = 0.009
LARGE_M_START = 1.7
TERMS_ROW_TOKEN = 7.26e-05  # with float32 `x`, for each product of terms
TERMS_TOKEN_LATENCY = 0.00811
SPLIT_X_START = 1.32

# The wgmma kernel, for one warpgroup.
TOKEN_MULTIPLY = 0.0012
TOKEN_COPY = 0.000711  # which the block's warpgroups share
DECODE = 0.0912
TRANSPOSE = 0.075  # to turn a fragment, for a sum across the blocks. No sweep covers it.
WGMMA_LATENCY = 0.0246  # which the other warpgroups of an SM hide
BYTE_TOKEN_MULTIPLY = 0.00109
DECODE_SCALED_BYTES = 0.045  # beyond plain ones
# SMs that go unused, for each block of a cluster after the first: 40 clusters of three do not fit.
CLUSTER_WASTE = 7
FULL_CARD_SLOWDOWN = 0.72  # when every SM is busy, and they share L2 and the power limit
TOKEN_STORE = 0.00545  # these are once for each work tile
SPLIT_K_REDUCTION = 1.06
SPLIT_K_TOKEN = 0.0043
STREAM_K_START = 5.11
STREAM_K_TOKEN = 0.00226  # for each block whose sums a work tile adds
TABLE_START = 1.27
WGMMA_START = 0.134
QUANTIZE_X_START = 2.52

# Convolutions: a weight tile, each token of it, and copying one value into the stage.
CONV_TILE, CONV_TILE_TOKEN, STAGE_VALUE = 0.0107, 0.00029, 1.9e-5
CONV_START, CONV_LATENCY_FACTOR = 2.3, 13.6


def busiest_rows(problem: Problem) -> int:
    """The rows that each matrix has, or that random routes would seldom give one more than."""
    even = problem.rows_per_matrix
    return min(problem.m, even + int(2 * sqrt(even)) * problem.is_ragged)


def likely_m_blocks(problem: Problem, block_m: int) -> int:
    return min(problem.m, problem.matrices) * ceil_div(busiest_rows(problem), block_m)


def microseconds(device: Device, scheme: Scheme, problem: Problem, tiling: Tiling) -> float:
    config = tiling.config
    if isinstance(config, ConvConfig):
        return _conv(device, tiling, problem)
    n_blocks = max(1, ceil_div(problem.n, config.block_n))
    blocks = max(1, likely_m_blocks(problem, config.block_m)) * n_blocks
    model = {SmallMConfig: _small_m, LargeMConfig: _large_m, WgmmaConfig: _wgmma}[type(config)]
    summing, rest = model(device, scheme, problem, tiling, blocks)
    reading = problem.n * problem.k * scheme.field.bits / 8 / BYTES_PER_MICROSECOND
    return _overlapped(reading, summing) + rest + SPLIT_X_START * (problem.dtype == "float32")


def _overlapped(first: float, second: float) -> float:
    """A soft maximum, for work that partly overlaps."""
    return (first**4 + second**4) ** 0.25


def _decoding(scheme: Scheme, tiling: Tiling) -> float:
    """Against a plain integer's time."""
    scale_reads = len(scheme.group_scales) * BLOCK_K // scheme.group_size(BLOCK_K)
    look_up = SHARED_CODEBOOK if tiling.shared_codebook else REGISTER_CODEBOOK
    extra = look_up * (scheme.codebook is not None) + BYTE_CODES * (scheme.field.bits > 4)
    return 1 + EACH_SCALE_READ * scale_reads + extra


def _products(scheme: Scheme, problem: Problem) -> int:
    """The pairs of terms that the tensor cores multiply, for one weight and one value of `x`."""
    if problem.dtype != "float32":
        return 1
    return FLOAT32_TERMS * (1 if scheme.codes().fits_bfloat16 else 2)


# Each kernel's model gives the time of the mainloops, and of all else.


def _small_m(
    device: Device, scheme: Scheme, problem: Problem, tiling: Tiling, blocks: int
) -> tuple[float, float]:
    config, warps, terms = tiling.config, tiling.split_k, x_terms(problem.dtype)
    assert isinstance(config, SmallMConfig)
    by_memory = HOPPER_SHARED_BYTES // (tiling.shared_bytes + RESERVED_BYTES)
    resident, most = min(config.most_warps // warps, by_memory), ceil_div(blocks, device.processors)
    waves, rounds = ceil_div(most, resident), ceil_div(problem.k, BLOCK_K * warps)
    blocks_per_sm = most + SMALL_M_IMBALANCE * (waves * resident - most)
    m_tiles, tokens = config.block_m // TILE_M, min(config.block_m, busiest_rows(problem))
    tile = WARP_DECODE * _decoding(scheme, tiling) + WARP_MMA * m_tiles * _products(scheme, problem)
    each = config.n_tiles * tile + terms * (WARP_STAGE * m_tiles + WARP_TOKEN * tokens)
    each += WARP_X_SUMS * m_tiles * terms * scheme.is_affine
    block = problem.k / BLOCK_K * each + WARP_START * warps + TABLE_COPY * tiling.shared_codebook
    latency = WARP_LATENCY / config.stages + WARP_SLOWDOWN * each
    waiting = waves * (SMALL_M_WAVE + rounds * latency)
    return _overlapped(blocks_per_sm * block, waiting), 0


def _large_m(
    device: Device, scheme: Scheme, problem: Problem, tiling: Tiling, blocks: int
) -> tuple[float, float]:
    config, blocks_per_sm = tiling.config, ceil_div(blocks, device.processors)
    assert isinstance(config, LargeMConfig)
    row_token, token_latency = MMA_ROW_TOKEN, LARGE_M_TOKEN_LATENCY
    if (products := _products(scheme, problem)) > 1:
        row_token, token_latency = products * TERMS_ROW_TOKEN, products * TERMS_TOKEN_LATENCY
    issuing = blocks_per_sm * config.block_n * (row_token * config.block_m + LOAD_ROW)
    latency = LARGE_M_LATENCY + token_latency * config.block_m
    each = _overlapped(issuing, latency * ceil_div(blocks_per_sm, config.occupancy))
    return ceil_div(problem.k, BLOCK_K) * each, LARGE_M_START


def _wgmma(
    device: Device, scheme: Scheme, problem: Problem, tiling: Tiling, tiles: int
) -> tuple[float, float]:
    config, split_k = tiling.config, tiling.split_k
    assert isinstance(config, WgmmaConfig)
    # A cluster must lie within one group of SMs (a GPC), so larger ones leave more slots empty.
    usable = max(1, device.processors - (split_k > 2) * CLUSTER_WASTE * (split_k - 1))
    waves = ceil_div(tiles * split_k, usable * config.occupancy)
    # With dependent launch, early blocks fill some SMs and leave others idle.
    blocks_per_sm: float = waves * config.occupancy
    k_blocks, tokens = ceil_div(problem.k, BLOCK_K * split_k), config.block_m * config.warpgroups
    reduction = (SPLIT_K_REDUCTION + SPLIT_K_TOKEN * tokens) * (split_k > 1)
    rest = WGMMA_START + TABLE_START * tiling.shared_codebook
    rest += waves * (TOKEN_STORE * tokens + reduction)
    load = tiles * split_k / (blocks_per_sm * device.processors)
    if config.stream_k:
        sharers, shared = Shares.of(usable, tiles, k_blocks)
        blocks_per_sm = ceil_div(shared * k_blocks, sharers) / k_blocks + (tiles - shared) // usable
        rest += STREAM_K_START + STREAM_K_TOKEN * tokens * ceil_div(sharers, shared)
        load = sharers / usable
    if config.x_type:
        rest += QUANTIZE_X_START + 3 * problem.m * problem.k / BYTES_PER_MICROSECOND
    block = _wgmma_k_block(scheme, problem, tiling, config) * (1 + FULL_CARD_SLOWDOWN * load)
    return k_blocks * blocks_per_sm * (block + WGMMA_LATENCY / config.occupancy), rest


def _wgmma_k_block(scheme: Scheme, problem: Problem, tiling: Tiling, config: WgmmaConfig) -> float:
    """For all of a thread block's warpgroups."""
    if config.x_type:
        decoding = DECODE_SCALED_BYTES * (conversion_to_8bit(scheme, config.x_type) == "values")
        return config.warpgroups * (BYTE_TOKEN_MULTIPLY * config.block_m + decoding)
    decoding = DECODE * _decoding(scheme, tiling) + TRANSPOSE * problem.transposed
    multiplying = TOKEN_MULTIPLY * config.block_m
    return config.warpgroups * _overlapped(multiplying, decoding) + TOKEN_COPY * config.block_m


def _conv(device: Device, tiling: Tiling, problem: Problem) -> float:
    (config, warps_k, out_tile, warps_n, nbytes, _), conv = tiling, problem.convolution
    assert isinstance(config, ConvConfig) and conv is not None
    blocks = ceil_div(
        conv.out_tiles(out_tile) * ceil_div(problem.n, config.block_n * warps_n),
        device.processors,
    )
    by_registers = config.most_warps * config.occupancy // (warps_n * warps_k)
    waves = ceil_div(blocks, min(HOPPER_SHARED_BYTES // (nbytes + 1024), by_registers))
    k_blocks = ceil_div(problem.k, BLOCK_K)
    each = config.n_tiles * (CONV_TILE + CONV_TILE_TOKEN * config.block_m)
    issuing = warps_n * k_blocks * each + STAGE_VALUE * conv.cells(out_tile) * conv.padded_channels
    return blocks * issuing + waves * (
        CONV_START + CONV_LATENCY_FACTOR * each * ceil_div(k_blocks, warps_k)
    )
