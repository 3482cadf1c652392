"""Chooses the GPU's kernel and tiles. Pure: it needs no compiler, and no such GPU."""

from collections.abc import Iterator

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.cuda.gemm.configs import XType
from tilequant_kernels.cuda.gemm.dequant.eligible_8bit import conversion_to_8bit
from tilequant_kernels.cuda.storage.layout import BLOCK_K, MMA_K, TILE_K, TILE_N, TileLayout
from tilequant_kernels.layout.axes import Cut, K, M, N, Partitioning, Space
from tilequant_kernels.layout.counting import ceil_div
from tilequant_kernels.layout.fields import Field
from tilequant_kernels.layout.target import Device
from tilequant_kernels.planning.conv_windows import Convolution, best_out_tile
from tilequant_kernels.planning.plan import Plan, space_of
from tilequant_kernels.planning.problem import Problem

from .configs import (
    CELL_PADDING,
    HOPPER_SHARED_BYTES,
    MAX_SPLIT_K,
    ConvConfig,
    LargeMConfig,
    SimtConfig,
    SmallMConfig,
    Tiling,
    WgmmaConfig,
)
from .costs import crowded_rows, m_blocks_of, microseconds

WGMMA_CAPABILITY = 90  # later cards dropped it
LEAST_SHARED_BYTES = 99 * 1024  # that a block may have, on any card from sm_80
WARPS_PER_SM = 16  # of the mma.sync kernel on a multiprocessor, at 128 registers each
# The shapes that won somewhere in benchmarks/sweep_tiles.py.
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

# For convolutions: (tokens, tiles, resident), and (teams, warps to a team).
CONV_CONFIGS = (32, 2, 2), (64, 2, 1), (32, 4, 1)
TEAMS = (1, 2), (1, 4), (1, 8), (2, 1), (2, 2), (2, 4), (4, 1), (4, 2), (8, 1)


def plan_product(
    device: Device,
    scheme: Scheme,
    field: Field,
    problem: Problem,
    is_finite: bool = True,
    x_type: XType | None = None,
) -> Plan:
    options = _tilings(device, scheme, problem, is_finite, x_type)
    best = min(
        options, key=lambda tiling: microseconds(device, scheme, problem, tiling), default=None
    )
    return planned(device, scheme, field, problem, best or _simt(problem))


def _tilings(
    device: Device, scheme: Scheme, problem: Problem, is_finite: bool, x_type: XType | None
) -> Iterator[Tiling]:
    """The tensor cores' candidates."""
    if problem.dtype == "float32" or device.capability < 80 or not problem.k:
        return
    if problem.convolution:
        yield from conv_tilings(device, problem, problem.convolution)
        return
    can_stream, is_few = (
        not problem.transposed and not problem.is_k_grouped,
        crowded_rows(problem) <= 16,
    )
    if can_stream and (is_few or device.capability != WGMMA_CAPABILITY):
        yield from mma_sync_tilings(device, scheme, problem)
    # Otherwise wgmma reads weights beyond the range summed, and needs zeros to cancel them.
    elif device.capability == WGMMA_CAPABILITY and (can_stream or is_finite):
        yield from wgmma_tilings(scheme, problem, x_type)
        if can_stream and not problem.grouping:  # small weights can be read again from L2
            yield Tiling(_small_m(device, scheme, problem))


def _simt(problem: Problem) -> Tiling:
    if problem.convolution:
        return Tiling(
            SimtConfig(32), out_tile=best_out_tile(problem.convolution, 32, 32, 1 << 62) or ()
        )
    return Tiling(SimtConfig(8 if crowded_rows(problem) <= 16 else 32))


def _small_m(device: Device, scheme: Scheme, problem: Problem) -> SmallMConfig:
    """As many warps to a block as still lets every block be resident at once."""
    block_m, n_tiles = 8 if crowded_rows(problem) <= 8 else 16, 2
    blocks, warps = (
        m_blocks_of(problem, block_m) * ceil_div(problem.n, n_tiles * TILE_N),
        WARPS_PER_SM,
    )
    room = WARPS_PER_SM * device.processors
    while warps > 4 and (blocks * warps > room or warps * BLOCK_K >= 2 * problem.k):
        warps //= 2
    depth = 2 if block_m == 8 and scheme.field.bits <= 4 else 1  # as the registers allow
    if block_m == 8 and warps == WARPS_PER_SM:  # two smaller blocks start and end sooner
        n_tiles, warps = 1, warps // 2
    # With two octets of sums to scale, scaling the weights instead is up to 14% faster.
    scales_fragments = block_m == 16 and scheme.group_size(BLOCK_K) <= STRAND
    return SmallMConfig(block_m, n_tiles, warps, depth, WARPS_PER_SM // warps, scales_fragments)


def mma_sync_tilings(device: Device, scheme: Scheme, problem: Problem) -> Iterator[Tiling]:
    yield Tiling(_small_m(device, scheme, problem))
    if crowded_rows(problem) > 16:
        yield from map(Tiling, LARGE_M_CONFIGS)


def conv_tilings(device: Device, problem: Problem, conv: Convolution) -> Iterator[Tiling]:
    """None, if not even one pixel's stage fits in shared memory."""
    room = HOPPER_SHARED_BYTES - 1024 if device.capability in (90, 100) else LEAST_SHARED_BYTES
    cell_bytes = 2 * conv.padded_channels + CELL_PADDING
    for block_m, n_tiles, occupancy in CONV_CONFIGS:
        config = ConvConfig(block_m, room, n_tiles, occupancy)
        fixed = 8 * block_m + 4 * problem.k // STRAND + 16
        if (
            out_tile := best_out_tile(conv, block_m, block_m, (room - fixed) // (cell_bytes + 8))
        ) is None:
            return
        cells = conv.cells(out_tile)
        for warpgroups, warps in TEAMS:
            staged, summed = cells * cell_bytes, 4 * warpgroups * warps * block_m * config.block_n
            nbytes = fixed + 8 * cells + max(staged, summed)
            if nbytes <= room and (warpgroups - 1) * config.block_n < max(problem.n, 1):
                yield Tiling(config, warps, out_tile, warpgroups, nbytes)


def wgmma_tilings(
    scheme: Scheme, problem: Problem, x_type: XType | None = None
) -> Iterator[Tiling]:
    layout, has_factors = (
        TileLayout.of(scheme),
        scheme.loads_channel_scales_in_mainloop(problem.contracted),
    )
    max_split_k = 1 if problem.grouping else max(1, min(MAX_SPLIT_K, problem.k // (2 * BLOCK_K)))
    outlines = [config._replace(has_factors=has_factors) for config in WGMMA_CONFIGS]
    if (
        x_type
        and not (problem.grouping or problem.transposed)
        and conversion_to_8bit(scheme, x_type)
    ):
        outlines += [config._replace(x_type=x_type) for config in WGMMA_8BIT_CONFIGS]
    for outline in outlines:
        if problem.transposed and outline.warpgroups != 2:  # two teams take a chunk's two slabs
            continue
        config = _with_stages(outline, layout)
        can_halve = not (problem.transposed or outline.x_type)
        if config.stages < 3 and can_halve:  # two cannot hide a copy, and cost up to 23%
            config = _with_stages(outline._replace(k_tiles=1), layout)
        yield from (Tiling(config, split_k) for split_k in range(1, max_split_k + 1))


def _with_stages(outline: WgmmaConfig, layout: TileLayout) -> WgmmaConfig:
    configs = (outline._replace(stages=stages) for stages in range(8, 0, -1))
    room = HOPPER_SHARED_BYTES // outline.occupancy - 1024
    return next(config for config in configs if config.shared_bytes(layout) <= room)


def planned(device: Device, scheme: Scheme, field: Field, problem: Problem, tiling: Tiling) -> Plan:
    config, activations = tiling.config, problem.dtype
    # A cluster's blocks have this much of K each, though they take its chunks in turn.
    sharers = tiling.split_k if isinstance(config, WgmmaConfig) else 1
    depth, rows = (
        BLOCK_K * max(1, ceil_div(problem.k, BLOCK_K * sharers)),
        config.block_n * tiling.warpgroups,
    )
    block = Cut("block", "spread", Space((M, config.block_m), (N, rows), (K, depth)))
    if isinstance(config, SimtConfig):
        kernel, group_scales = "plain", [Cut("stage", "loop", Space((K, TILE_K)))]
    elif isinstance(config, WgmmaConfig):
        kernel = "wgmma"
        group_scales = [
            Cut("stage", "loop", Space((K, config.depth))),
            Cut("team", "spread", Space((N, 4 * TILE_N))),
            Cut("mma", "loop", Space((K, MMA_K * config.k_tiles // config.boxes))),
        ]
        activations = config.x_type or activations
    elif isinstance(config, LargeMConfig):
        kernel = "mma.sync"
        group_scales = [
            Cut("stage", "loop", Space((K, BLOCK_K))),
            Cut("warp", "spread", Space((N, config.n_tiles * TILE_N))),
            Cut("mma", "loop", Space((M, 8), (N, TILE_N), (K, MMA_K))),
        ]
    else:
        kernel, warps = (
            "mma.sync",
            config.warps if isinstance(config, SmallMConfig) else tiling.split_k,
        )
        group_scales = [
            Cut("round", "loop", Space((K, BLOCK_K * warps))),
            Cut("warp", "spread", Space((K, BLOCK_K))),
            Cut("mma", "loop", Space((M, 8), (N, TILE_N), (K, MMA_K))),
        ]
    partitioning = Partitioning(space_of(problem), (block, *group_scales))
    return Plan(device, scheme, field, problem, kernel, activations, partitioning, tiling)
