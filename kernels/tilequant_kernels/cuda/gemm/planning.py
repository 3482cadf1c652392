"""Chooses the GPU's kernel and tiles. It is pure: it needs no compiler, and no such GPU.

It lists the tilings that could run a problem, takes the one that `costs.py` expects to be fastest,
and writes that out as a `CudaPlan`.
"""

from collections.abc import Iterator

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.cuda.storage.layout import (
    BLOCK_K,
    MMA_K,
    TILE_K,
    TILE_M,
    TILE_N,
    WARP,
    TileLayout,
)
from tilequant_kernels.layout.axes import Cut, K, M, N, Space
from tilequant_kernels.layout.counting import ceil_div
from tilequant_kernels.layout.fields import Field
from tilequant_kernels.layout.target import Device
from tilequant_kernels.planning.conv_windows import Convolution, best_out_tile
from tilequant_kernels.planning.plan import KernelName, most_m_blocks, partitioned
from tilequant_kernels.planning.problem import Problem

from .configs import (
    CARRY_K,
    CELL_PADDING,
    HOPPER_SHARED_BYTES,
    MAX_SPLIT_K,
    ConvConfig,
    LargeMConfig,
    Mode,
    SimtConfig,
    SmallMConfig,
    Tiling,
    WgmmaConfig,
    XType,
)
from .costs import busiest_rows, likely_m_blocks, microseconds
from .dequant.eligible_8bit import conversion_to_8bit
from .plan import CudaPlan

WGMMA_CAPABILITY = 90  # later cards dropped the instruction
LEAST_SHARED_BYTES = 99 * 1024  # that a block may have, on any card from sm_80
WARPS_PER_SM = 16  # of the small-M kernel, at 128 registers for each thread
SMALL_M = 16  # the most rows of `x` that the small-M kernel takes at once
# Tensor cores truncate each time that they add, so a sum of like terms drifts by up to K * 2**-27,
# as cuBLAS's does. Longer sums run on the plain kernel. The gradient over a vocabulary still fits.
LONGEST_K = {"float16": 1 << 18, "bfloat16": 1 << 19}

# The configurations that won somewhere in benchmarks/sweep_tiles.py.
WGMMA_CONFIGS = (
    WgmmaConfig(block_m=32, warpgroups=1, occupancy=3),
    WgmmaConfig(block_m=32, warpgroups=2, occupancy=2),
    WgmmaConfig(block_m=64, warpgroups=1, occupancy=2),
    WgmmaConfig(block_m=64, warpgroups=2),
    WgmmaConfig(block_m=64, warpgroups=2, occupancy=2),
    WgmmaConfig(block_m=80, warpgroups=2, occupancy=2),
    WgmmaConfig(block_m=128, warpgroups=2),
    WgmmaConfig(block_m=256, warpgroups=2),
)
WGMMA_8BIT_CONFIGS = (
    WgmmaConfig(block_m=128, warpgroups=2, wgmmas_in_flight=0),
    WgmmaConfig(block_m=256, warpgroups=2, wgmmas_in_flight=0),
)
LARGE_M_CONFIGS = (
    LargeMConfig(block_m=64, n_tiles=2, warps=4, occupancy=3),
    LargeMConfig(block_m=128, n_tiles=2, warps=4, occupancy=2),
)
CONV_CONFIGS = (32, 2, 2), (64, 2, 1), (32, 4, 1)  # block_m, n_tiles, occupancy
CONV_WARPS = (1, 2), (1, 4), (1, 8), (2, 1), (2, 2), (2, 4), (4, 1), (4, 2), (8, 1)  # along N, K


def plan_product(
    device: Device,
    scheme: Scheme,
    field: Field,
    problem: Problem,
    is_finite: bool = True,
    x_type: XType | None = None,
) -> CudaPlan:
    """`is_finite` says that every weight is. `x_type` is what `x` may be quantized to."""
    options = _tensor_core_tilings(device, scheme, problem, is_finite, x_type)
    best = min(options, key=lambda one: microseconds(device, scheme, problem, one), default=None)
    return planned(device, scheme, field, problem, best or _simt_tiling(problem))


def _tensor_core_tilings(
    device: Device, scheme: Scheme, problem: Problem, is_finite: bool, x_type: XType | None
) -> Iterator[Tiling]:
    if device.capability < 80 or not 0 < problem.k <= LONGEST_K.get(problem.dtype, 0):
        return
    if problem.convolution:
        yield from conv_tilings(device, problem, problem.convolution)
        return
    has_wgmma = device.capability == WGMMA_CAPABILITY
    # The mma.sync kernels can sum only a whole stored row.
    sums_whole_rows = not problem.transposed and not problem.is_k_grouped
    if sums_whole_rows and (busiest_rows(problem) <= SMALL_M or not has_wgmma):
        yield from mma_sync_tilings(device, scheme, problem)
    # For any other sum, wgmma also reads the weights just outside its range. It multiplies them
    # by zeros, which cancels them only if they are finite.
    elif has_wgmma and (sums_whole_rows or is_finite):
        yield from wgmma_tilings(scheme, problem, x_type)
        if sums_whole_rows and not problem.grouping:  # small weights can be read again from L2
            yield Tiling(_small_m_config(device, scheme, problem))


def _simt_tiling(problem: Problem) -> Tiling:
    carries = problem.k > CARRY_K
    if conv := problem.convolution:
        return Tiling(
            SimtConfig(32, carries=carries), out_tile=best_out_tile(conv, 32, 32, 1 << 62) or ()
        )
    return Tiling(SimtConfig(8 if busiest_rows(problem) <= SMALL_M else 32, carries=carries))


def _small_m_config(device: Device, scheme: Scheme, problem: Problem) -> SmallMConfig:
    """As many warps to a block as still lets every block be on the card at once."""
    block_m, n_tiles = TILE_M if busiest_rows(problem) <= TILE_M else SMALL_M, 2
    blocks = likely_m_blocks(problem, block_m) * ceil_div(problem.n, n_tiles * TILE_N)
    warps, room = WARPS_PER_SM, WARPS_PER_SM * device.processors
    while warps > 4 and (blocks * warps > room or warps * BLOCK_K >= 2 * problem.k):
        warps //= 2
    stages = 2 if block_m == TILE_M and scheme.field.bits <= 4 else 1  # as the registers allow
    if block_m == TILE_M and warps == WARPS_PER_SM:  # two smaller blocks start and end sooner
        n_tiles, warps = 1, warps // 2
    # With two M tiles of sums to scale in each short group, scaling the weights is 14% faster.
    scales_weights = block_m == SMALL_M and scheme.group_size(BLOCK_K) <= STRAND
    return SmallMConfig(block_m, n_tiles, warps, stages, WARPS_PER_SM // warps, scales_weights)


def mma_sync_tilings(device: Device, scheme: Scheme, problem: Problem) -> Iterator[Tiling]:
    yield Tiling(_small_m_config(device, scheme, problem))
    if busiest_rows(problem) > SMALL_M:
        yield from map(Tiling, LARGE_M_CONFIGS)


def conv_tilings(device: Device, problem: Problem, conv: Convolution) -> Iterator[Tiling]:
    """There are none if the input of even one output pixel would not fit in shared memory."""
    room = HOPPER_SHARED_BYTES - 1024 if device.capability in (90, 100) else LEAST_SHARED_BYTES
    cell_bytes = 2 * conv.padded_channels + CELL_PADDING
    for block_m, n_tiles, occupancy in CONV_CONFIGS:
        config = ConvConfig(block_m, room, n_tiles, occupancy)
        table_bytes = 8 * block_m + 4 * problem.k // STRAND + 16  # and 8 more for each cell
        out_tile = best_out_tile(conv, block_m, block_m, (room - table_bytes) // (cell_bytes + 8))
        if out_tile is None:
            return
        cells = conv.cells(out_tile)
        for warps_n, warps_k in CONV_WARPS:
            # The warps' partial sums reuse the stage's memory.
            sum_bytes = 4 * warps_n * warps_k * block_m * config.block_n
            nbytes = table_bytes + 8 * cells + max(cells * cell_bytes, sum_bytes)
            if nbytes <= room and (warps_n - 1) * config.block_n < max(problem.n, 1):
                yield Tiling(config, warps_k, out_tile, warps_n, nbytes)


def wgmma_tilings(
    scheme: Scheme, problem: Problem, x_type: XType | None = None
) -> Iterator[Tiling]:
    layout = TileLayout.of(scheme)
    has_factors = scheme.loads_channel_scales_in_mainloop(problem.contracted)
    max_split_k = 1 if problem.grouping else max(1, min(MAX_SPLIT_K, problem.k // (2 * BLOCK_K)))
    outlines = [config._replace(has_factors=has_factors) for config in WGMMA_CONFIGS]
    is_dense = not (problem.grouping or problem.transposed)
    if x_type and is_dense and conversion_to_8bit(scheme, x_type):
        outlines += [config._replace(x_type=x_type) for config in WGMMA_8BIT_CONFIGS]
    for outline in outlines:
        if problem.transposed and outline.warpgroups != 2:  # one for each tile of a K block
            continue
        config = _with_stages(outline, layout)
        # Two stages cannot hide a copy, and cost up to 23%. Stages half as deep make more.
        if config.stages < 3 and not (problem.transposed or outline.x_type):
            config = _with_stages(outline._replace(k_tiles=1), layout)
        yield from (Tiling(config, split_k) for split_k in range(1, max_split_k + 1))


def _with_stages(outline: WgmmaConfig, layout: TileLayout) -> WgmmaConfig:
    configs = (outline._replace(stages=stages) for stages in range(8, 0, -1))
    room = HOPPER_SHARED_BYTES // outline.occupancy - 1024
    return next(config for config in configs if config.shared_bytes(layout) <= room)


def planned(
    device: Device, scheme: Scheme, field: Field, problem: Problem, tiling: Tiling
) -> CudaPlan:
    """The plan that runs `problem` with this tiling."""
    config, mode = tiling.config, _mode(problem, tiling)
    cluster, activations = 1, problem.dtype
    if isinstance(config, WgmmaConfig):
        cluster, activations = tiling.split_k, config.x_type or activations
    m_blocks = None
    if problem.convolution:
        m_blocks = problem.convolution.out_tiles(tiling.out_tile)
    elif problem.is_ragged:
        m_blocks = problem.m if mode == "warp sorted" else most_m_blocks(problem, config.block_m)
    # A cluster's blocks have an equal share of K, though they take alternate K blocks of it.
    k_share = max(1, ceil_div(problem.k, cluster))
    tile = Space((M, config.block_m), (N, config.block_n * tiling.warps_n), (K, k_share))
    kernel, *inner = _inner_cuts(tiling)
    partitioning = partitioned(problem, m_blocks, Cut("block", "spread", tile), *inner)
    return CudaPlan(
        device, scheme, field, problem, kernel, activations, partitioning,
        config, mode, tiling.out_tile, tiling.shared_bytes,
    )  # fmt: skip


def _mode(problem: Problem, tiling: Tiling) -> Mode:
    if problem.grouping is None:
        return "conv" if problem.convolution else "dense"
    fits_a_warp = problem.grouping.kind == "routes" and problem.m <= WARP
    return "warp sorted" if fits_a_warp and isinstance(tiling.config, SmallMConfig) else "grouped"


def _inner_cuts(tiling: Tiling) -> tuple[KernelName, *tuple[Cut, ...]]:
    """The kernel, and how it cuts a thread block's work."""
    config, mma = tiling.config, Cut("mma", "loop", Space((M, TILE_M), (N, TILE_N), (K, MMA_K)))
    if isinstance(config, SimtConfig):
        return "plain", Cut("stage", "loop", Space((K, TILE_K)))
    if isinstance(config, WgmmaConfig):
        return (
            "wgmma",
            Cut("stage", "loop", Space((K, config.stage_k))),
            Cut("warpgroup", "spread", Space((N, 4 * TILE_N))),
            Cut("mma", "loop", Space((K, 2 * MMA_K if config.x_type else MMA_K))),
        )
    warp_n = N, config.n_tiles * TILE_N
    if isinstance(config, LargeMConfig):
        stage = Cut("stage", "loop", Space((K, BLOCK_K)))
        return "mma.sync", stage, Cut("warp", "spread", Space(warp_n)), mma
    warps_k = config.warps if isinstance(config, SmallMConfig) else tiling.split_k
    rounds = Cut("round", "loop", Space((K, BLOCK_K * warps_k)))
    return "mma.sync", rounds, Cut("warp", "spread", Space(warp_n, (K, BLOCK_K))), mma
