"""Models of how long each tiling takes, in microseconds. They need only rank the tilings.

Their constants are fitted to times on an H100: to benchmarks/sweep_tiles.py, where the choice takes
1% longer than the best wgmma tiling on average and 23% at worst; and to ResNet-50's 3 by 3 layers,
where it takes at most 10% longer.
"""

from math import sqrt

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.cuda.gemm.dequant.eligible_8bit import conversion_to_8bit
from tilequant_kernels.cuda.storage.layout import BLOCK_K
from tilequant_kernels.layout.counting import ceil_div
from tilequant_kernels.layout.target import Device
from tilequant_kernels.planning.problem import Problem

from .configs import (
    HOPPER_SHARED_BYTES,
    ConvConfig,
    LargeMConfig,
    SmallMConfig,
    Tiling,
    WgmmaConfig,
)

BYTES_PER_MICROSECOND = 2.7e6

# Times that belong to a mainloop are for one K block. A token is a row of `x`.

# The mma.sync kernels.
LOAD_ROW = 0.0027  # to load and decode a row of weights
LOAD_SCALE_SHARE = 0.03  # the share by which that grows for each scale that the row reads
MMA_ROW_TOKEN = 6e-5  # to multiply a row of weights by a token
LARGE_M_LATENCY, LARGE_M_TOKEN_LATENCY = 0.6, 0.009  # of a block with no other to hide behind
MMA_SYNC_START = 1.7

# The wgmma kernel, for one warpgroup.
TOKEN_MULTIPLY = {None: 0.0023, "int8": 0.0013, "fp8": 0.0012}  # by what `x` is quantized to
TWO_STAGES_FACTOR = 1.15  # when the largest tile leaves no room for a third stage
DECODE, DECODE_SCALE, DECODE_CODEBOOK, TOKEN_ISSUE = 0.15, 0.004, 0.1, 0.0011
DECODE_BYTES, DECODE_SCALED_BYTES = 0.07, 0.19
CLUSTER_WASTE = 10  # block slots that go unused, for each block of a cluster after the first
IMBALANCE = 0.44  # with dependent launch, early blocks fill some SMs and leave others idle
FOURTH_WARPGROUP_SAVING = 0.08  # of a warpgroup's time: four on an SM hide each other's waits
TOKEN_STORE, SPLIT_K_REDUCTION = 0.005, 1.4  # once for each work tile
WGMMA_START, QUANTIZE_X_START = 0.87, 2.2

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
    blocks = likely_m_blocks(problem, config.block_m) * ceil_div(problem.n, config.block_n)
    reading = problem.n * problem.k * scheme.field.bits / 8 / BYTES_PER_MICROSECOND
    if isinstance(config, WgmmaConfig):
        summing, rest = _wgmma(device, scheme, problem, config, blocks, tiling.split_k)
        return (reading**4 + summing**4) ** 0.25 + rest  # a soft maximum: they partly overlap
    blocks_per_sm, k_blocks = ceil_div(blocks, device.processors), ceil_div(problem.k, BLOCK_K)
    if isinstance(config, SmallMConfig):
        with_scales = 1 + LOAD_SCALE_SHARE * _scale_reads(scheme)
        each = blocks_per_sm * config.block_n * LOAD_ROW * with_scales
    else:
        assert isinstance(config, LargeMConfig)
        issuing = blocks_per_sm * config.block_n * (MMA_ROW_TOKEN * config.block_m + LOAD_ROW)
        latency = LARGE_M_LATENCY + LARGE_M_TOKEN_LATENCY * config.block_m
        each = max(issuing, latency * ceil_div(blocks_per_sm, config.occupancy))
    return max(reading, k_blocks * each) + MMA_SYNC_START


def _scale_reads(scheme: Scheme) -> int:
    """For one row of one K block. It is what most sets formats' decoding times apart."""
    return len(scheme.group_scales) * BLOCK_K // scheme.group_size(BLOCK_K)


def _wgmma(
    device: Device, scheme: Scheme, problem: Problem, config: WgmmaConfig, blocks: int, split_k: int
) -> tuple[float, float]:
    """The time of the mainloops, and of all else."""
    # A cluster must lie within one group of SMs (a GPC), so larger ones leave more slots empty.
    slots = device.processors * config.occupancy - (split_k > 2) * CLUSTER_WASTE * (split_k - 1)
    waves, block_m = ceil_div(blocks * split_k, max(1, slots)), config.block_m
    blocks_per_sm = ceil_div(blocks * split_k * config.occupancy, max(1, slots))
    warpgroups = config.warpgroups * (
        blocks_per_sm + IMBALANCE * (waves * config.occupancy - blocks_per_sm)
    )
    warpgroups -= FOURTH_WARPGROUP_SAVING * waves * (config.warpgroups * config.occupancy >= 4)
    rest = WGMMA_START + waves * (
        TOKEN_STORE * block_m * config.warpgroups + SPLIT_K_REDUCTION * (split_k > 1)
    )
    multiplying = block_m * TOKEN_MULTIPLY[config.x_type]
    if config.x_type:
        is_scaled = conversion_to_8bit(scheme, config.x_type) == "values"
        each = multiplying + (DECODE_SCALED_BYTES if is_scaled else DECODE_BYTES)
        rest += QUANTIZE_X_START + 3 * problem.m * problem.k / BYTES_PER_MICROSECOND
    else:
        multiplying *= TWO_STAGES_FACTOR if config.stages < 3 and block_m == 256 else 1
        decoding = DECODE + DECODE_SCALE * _scale_reads(scheme)
        decoding += DECODE_CODEBOOK * (scheme.codebook is not None)
        each = max(multiplying, decoding + TOKEN_ISSUE * block_m)
    return ceil_div(problem.k, BLOCK_K * split_k) * warpgroups * each, rest


def _conv(device: Device, tiling: Tiling, problem: Problem) -> float:
    (config, warps_k, out_tile, warps_n, nbytes), conv = tiling, problem.convolution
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
