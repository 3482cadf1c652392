"""Chooses the GPU's kernel and tiles. It is pure: it needs no compiler, and no such GPU.

It lists the tilings that could run a problem, takes the one that `costs.py` expects to be fastest,
and writes that out as a `CudaPlan`.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace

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
from tilequant_kernels.storage.base import RangeFlags

from .configs import (
    CARRY_K,
    CELL_PADDING,
    CODEBOOK_BYTES,
    MAX_SPLIT_K,
    NO_STEPS,
    ConvConfig,
    LargeMConfig,
    Mode,
    SimtConfig,
    SmallMConfig,
    Steps,
    Tiling,
    WgmmaConfig,
    XType,
    shared_room,
)
from .costs import busiest_rows, microseconds
from .dequant.eligible_8bit import conversion_to_8bit
from .plan import CudaPlan

WGMMA_CAPABILITY = 90  # later cards dropped the instruction
SMALL_M = 16  # the most rows of `x` that the small-M kernel takes at once
# Tensor cores truncate each time that they add, so a sum of like terms drifts by up to K * 2**-27,
# as cuBLAS's does. Longer sums run on the plain kernel. The gradient over a vocabulary still fits.
# Float32 totals take one rounding for each K block, and 256 such err by under 8e-6.
LONGEST_K = {"float16": 1 << 18, "bfloat16": 1 << 19, "float32": 256 * BLOCK_K}
NORMALIZED_K = 16384  # the longest row that the small-M kernel keeps whole, to apply a norm
_ORDINARY = RangeFlags()

# The configurations that won somewhere in benchmarks/sweep_tiles.py.
WGMMA_CONFIGS = (
    WgmmaConfig(block_m=32, warpgroups=1, occupancy=3),
    WgmmaConfig(block_m=32, warpgroups=2, occupancy=2),
    WgmmaConfig(block_m=64, warpgroups=1, occupancy=2),
    *(WgmmaConfig(block_m, warpgroups=2) for block_m in range(64, 257, 32)),
    *(WgmmaConfig(block_m, warpgroups=3) for block_m in (64, 128, 192)),
    WgmmaConfig(block_m=64, warpgroups=4),
)
# For an expert's 64 rows or so, which random routes overshoot. Elsewhere the model misjudges it.
RAGGED_WGMMA_CONFIGS = (WgmmaConfig(block_m=80, warpgroups=2, occupancy=2),)
WGMMA_8BIT_CONFIGS = tuple(
    WgmmaConfig(block_m, warpgroups=2, wgmmas_in_flight=0) for block_m in range(96, 257, 32)
)
STREAM_K_TILE = 192  # the least `block_m` times `warpgroups` at which stream-K won
LARGE_M_CONFIGS = (
    LargeMConfig(block_m=64, n_tiles=2, warps=4, occupancy=3),
    LargeMConfig(block_m=128, n_tiles=2, warps=4, occupancy=2),
)
FLOAT32_LARGE_M_CONFIGS = (LargeMConfig(block_m=32, n_tiles=2, warps=4, occupancy=2),)
WARPS_K = 2, 3, 4, 5, 6, 8, 10, 12, 16  # of a thread block of the small-M kernel
CONV_CONFIGS = (32, 2, 2), (64, 2, 1), (32, 4, 1)  # block_m, n_tiles, occupancy
CONV_WARPS = (1, 2), (1, 4), (1, 8), (2, 1), (2, 2), (2, 4), (4, 1), (4, 2), (8, 1)  # along N, K


@functools.lru_cache(maxsize=1024)  # it takes a millisecond or two, and a model's layers repeat
def plan_product(
    device: Device,
    scheme: Scheme,
    field: Field,
    problem: Problem,
    flags: RangeFlags = _ORDINARY,
    x_type: XType | None = None,
    steps: Steps = NO_STEPS,
) -> CudaPlan:
    """`x_type` is what `x` may be quantized to. The plan drops any `steps` that it cannot run."""
    is_one_row = problem.m == 1 and not (problem.grouping or problem.transposed)
    if not is_one_row or problem.dtype == "float32" or problem.k > NORMALIZED_K:
        steps = steps._replace(norm=None)
    if steps.is_paired and problem.transposed:
        steps = steps._replace(gate=None)
    summed = problem._replace(n=problem.n * steps.matrices)
    options = tensor_core_tilings(device, scheme, summed, flags, x_type, steps)
    if steps.metric:  # stream-K sums each tile in its own order, so equal vectors would not tie
        options = (one for one in options if not getattr(one.config, "stream_k", False))
    best = min(options, key=lambda one: microseconds(device, scheme, summed, one), default=None)
    if best is None:
        best = _simt_tiling(problem)
        steps = steps._replace(norm=None, gate=None if steps.is_paired else steps.gate)
    return replace(planned(device, scheme, field, problem, best, steps), x_type=x_type)


def with_steps(plan: CudaPlan, flags: RangeFlags, steps: Steps) -> CudaPlan:
    return plan_product(
        plan.device, plan.scheme, plan.field, plan.problem, flags, plan.x_type, steps
    )


def tensor_core_tilings(
    device: Device,
    scheme: Scheme,
    problem: Problem,
    flags: RangeFlags,
    x_type: XType | None,
    steps: Steps = NO_STEPS,
) -> Iterator[Tiling]:
    if device.capability < 80 or not 0 < problem.k <= LONGEST_K.get(problem.dtype, 0):
        return
    if problem.dtype == "float16" and scheme.codes().spans_past_float16:
        return
    has_wgmma = device.capability == WGMMA_CAPABILITY
    is_ordinary = not (flags.non_finite or flags.extreme)
    # The mma.sync kernels can sum only a whole stored row.
    sums_whole_rows = not problem.transposed and not problem.is_k_grouped
    if problem.dtype == "float32":
        # An infinite weight would meet terms of `x` that are zero, and give NaN.
        if sums_whole_rows and is_ordinary and not problem.convolution:
            yield from mma_sync_tilings(device, scheme, problem, steps)
    elif problem.convolution:
        yield from conv_tilings(device, problem, problem.convolution)
    elif sums_whole_rows and (busiest_rows(problem) <= SMALL_M or not has_wgmma):
        yield from mma_sync_tilings(device, scheme, problem, steps)
    # For any other sum, wgmma also reads the weights just outside its range. It multiplies them
    # by zeros, which cancels them only if they are finite.
    elif has_wgmma and (sums_whole_rows or not (flags.non_finite or flags.has_spare_rows)):
        yield from wgmma_tilings(device, scheme, problem, x_type if is_ordinary else None)
        if sums_whole_rows and not problem.grouping:  # small weights can be read again from L2
            yield from small_m_tilings(device, scheme, problem, steps)


def _simt_tiling(problem: Problem) -> Tiling:
    carries = problem.k > CARRY_K
    if conv := problem.convolution:
        return Tiling(
            SimtConfig(32, carries=carries), out_tile=best_out_tile(conv, 32, 32, 1 << 62) or ()
        )
    return Tiling(SimtConfig(8 if busiest_rows(problem) <= SMALL_M else 32, carries=carries))


def _codebook_places(scheme: Scheme, problem: Problem) -> tuple[bool, ...]:
    """The choices for `shared_codebook`. Registers hold only one term of each level."""
    if scheme.codebook is None:
        return (False,)
    return (True,) if problem.dtype == "float32" else (True, False)


def _small_m_configs(scheme: Scheme, problem: Problem) -> Iterator[SmallMConfig]:
    is_float32, is_short = problem.dtype == "float32", busiest_rows(problem) <= TILE_M
    block_m = TILE_M if is_short else SMALL_M
    has_spare_registers = is_short and scheme.field.bits <= 4 and not is_float32
    # With two M tiles of sums to scale in each short group, scaling the weights is 14% faster.
    scales_weights = not (is_short or is_float32) and scheme.group_size(BLOCK_K) <= STRAND
    for n_tiles, most_warps in (1, 16), (2, 16), (4, 8):
        yield SmallMConfig(block_m, n_tiles, most_warps, 1 + has_spare_registers, scales_weights)


def small_m_tilings(
    device: Device, scheme: Scheme, problem: Problem, steps: Steps = NO_STEPS
) -> Iterator[Tiling]:
    choices = _small_m_configs(scheme, problem), _codebook_places(scheme, problem), WARPS_K
    for config, shared_codebook, warps in itertools.product(*choices):
        nbytes = CODEBOOK_BYTES * shared_codebook + config.shared_bytes(problem, warps, steps.norm)
        fits = warps <= config.most_warps and nbytes <= shared_room(device)
        if fits and config.n_tiles % steps.matrices == 0:
            yield Tiling(config, warps, shared_bytes=nbytes, shared_codebook=shared_codebook)


def mma_sync_tilings(
    device: Device, scheme: Scheme, problem: Problem, steps: Steps = NO_STEPS
) -> Iterator[Tiling]:
    yield from small_m_tilings(device, scheme, problem, steps)
    if busiest_rows(problem) <= SMALL_M:
        return
    is_float32 = problem.dtype == "float32"
    shared_codebook = is_float32 and scheme.codebook is not None
    for config in FLOAT32_LARGE_M_CONFIGS if is_float32 else LARGE_M_CONFIGS:
        if config.shared_bytes(problem.dtype) <= shared_room(device, shared_codebook):
            yield Tiling(config, shared_codebook=shared_codebook)


def conv_tilings(device: Device, problem: Problem, conv: Convolution) -> Iterator[Tiling]:
    """There are none if the input of even one output pixel would not fit in shared memory."""
    room = shared_room(device)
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
    device: Device, scheme: Scheme, problem: Problem, x_type: XType | None = None
) -> Iterator[Tiling]:
    layout = TileLayout.of(scheme)
    has_factors = scheme.loads_channel_scales_in_mainloop(problem.contracted)
    max_split_k = 1 if problem.grouping else max(1, min(MAX_SPLIT_K, problem.k // (2 * BLOCK_K)))
    configs = WGMMA_CONFIGS + RAGGED_WGMMA_CONFIGS * problem.is_ragged
    outlines = [config._replace(has_factors=has_factors) for config in configs]
    is_dense = not (problem.grouping or problem.transposed)
    if x_type and is_dense and conversion_to_8bit(scheme, x_type):
        outlines += [config._replace(x_type=x_type) for config in WGMMA_8BIT_CONFIGS]
    for outline, shared_codebook in itertools.product(outlines, _codebook_places(scheme, problem)):
        if problem.transposed and outline.warpgroups != 2:  # one for each tile of a K block
            continue
        if shared_codebook and outline.x_type:
            continue
        room = shared_room(device, shared_codebook, outline.occupancy)
        config = _with_stages(outline, layout, room)
        # Two stages cannot hide a copy, and cost up to 23%. Stages half as deep make more.
        if config.stages < 3 and not (problem.transposed or outline.x_type):
            config = _with_stages(outline._replace(k_tiles=1), layout, room)
        if config.stages < 2 + shared_codebook:
            continue
        for split_k in range(1, max_split_k + 1):
            yield Tiling(config, split_k, shared_codebook=shared_codebook)
        if not problem.grouping and config.block_m * config.warpgroups >= STREAM_K_TILE:
            yield Tiling(config._replace(stream_k=True), shared_codebook=shared_codebook)


def _with_stages(outline: WgmmaConfig, layout: TileLayout, room: int) -> WgmmaConfig:
    configs = (outline._replace(stages=stages) for stages in range(8, -1, -1))
    return next(config for config in configs if config.shared_bytes(layout) <= room)


def planned(
    device: Device,
    scheme: Scheme,
    field: Field,
    problem: Problem,
    tiling: Tiling,
    steps: Steps = NO_STEPS,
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
    outputs = config.block_n * tiling.warps_n // steps.matrices
    tile = Space((M, config.block_m), (N, outputs), (K, k_share))
    kernel, *inner = _inner_cuts(tiling, TILE_N // steps.matrices)
    partitioning = partitioned(problem, m_blocks, Cut("block", "spread", tile), *inner)
    return CudaPlan(
        device, scheme, field, problem, kernel, activations, partitioning,
        config, mode, tiling.out_tile, tiling.shared_bytes, tiling.shared_codebook, steps,
    )  # fmt: skip


def _mode(problem: Problem, tiling: Tiling) -> Mode:
    if problem.grouping is None:
        return "conv" if problem.convolution else "dense"
    fits_a_warp = problem.grouping.kind == "routes" and problem.m <= WARP
    return "warp sorted" if fits_a_warp and isinstance(tiling.config, SmallMConfig) else "grouped"


def _inner_cuts(tiling: Tiling, mma_n: int) -> tuple[KernelName, *tuple[Cut, ...]]:
    """The kernel, and how it cuts a thread block's work. An MMA gives `mma_n` outputs."""
    config, mma = tiling.config, Cut("mma", "loop", Space((M, TILE_M), (N, mma_n), (K, MMA_K)))
    if isinstance(config, SimtConfig):
        return "plain", Cut("stage", "loop", Space((K, TILE_K)))
    if isinstance(config, WgmmaConfig):
        return (
            "wgmma",
            Cut("stage", "loop", Space((K, config.stage_k))),
            Cut("warpgroup", "spread", Space((N, 4 * mma_n))),
            Cut("mma", "loop", Space((K, 2 * MMA_K if config.x_type else MMA_K))),
        )
    warp_n = N, config.n_tiles * mma_n
    if isinstance(config, LargeMConfig):
        stage = Cut("stage", "loop", Space((K, BLOCK_K)))
        return "mma.sync", stage, Cut("warp", "spread", Space(warp_n)), mma
    rounds = Cut("round", "loop", Space((K, BLOCK_K * tiling.split_k)))
    return "mma.sync", rounds, Cut("warp", "spread", Space(warp_n, (K, BLOCK_K))), mma
