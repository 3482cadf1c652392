"""Chooses the GPU's kernel and tiles. Pure: it needs no compiler, and no such GPU."""

from collections.abc import Iterator

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.cuda.gemm.configs import Rounding
from tilequant_kernels.cuda.gemm.dequant.eligible_8bit import narrowing_of
from tilequant_kernels.cuda.storage.layout import CHUNK, SLAB, STEP, TILE, Geometry
from tilequant_kernels.layout.axes import Cut, K, M, N, Partitioning, Space
from tilequant_kernels.layout.counting import ceil_div
from tilequant_kernels.layout.fields import Field
from tilequant_kernels.layout.target import Device
from tilequant_kernels.planning.conv_windows import Convolution, best_patch
from tilequant_kernels.planning.plan import Plan, space_of
from tilequant_kernels.planning.problem import Problem

from .configs import (
    CELL_PADDING,
    HOPPER_SHARED_BYTES,
    MOST_SPLITS,
    Blocked,
    FewRows,
    ManyRows,
    Patches,
    Plain,
    Tiling,
)
from .costs import crowded_rows, microseconds, segments_of

WGMMA_CAPABILITY = 90  # later cards dropped it
LEAST_SHARED_BYTES = 99 * 1024  # that a block may have, on any card from sm_80
RESIDENT_WARPS = 16  # of the mma.sync kernel on a multiprocessor, at 128 registers each
# The shapes that won somewhere in benchmarks/sweep_tiles.py.
MANY_ROWS = (
    ManyRows(tokens=32, teams=1, resident=3),
    ManyRows(tokens=32, teams=2, resident=2),
    ManyRows(tokens=64, teams=1, resident=2),
    ManyRows(tokens=64, teams=2),
    ManyRows(tokens=64, teams=2, resident=2),
    ManyRows(tokens=80, teams=2, resident=2),
    ManyRows(tokens=128, teams=2),
    ManyRows(tokens=256, teams=2),
)
BYTE_ROWS = ManyRows(tokens=128, teams=2, lag=0), ManyRows(tokens=256, teams=2, lag=0)
BLOCKED = (
    Blocked(tokens=64, tiles=2, warps=4, resident=3),
    Blocked(tokens=128, tiles=2, warps=4, resident=2),
)

# For convolutions: (tokens, tiles, resident), and (teams, warps to a team).
PATCHES = (32, 2, 2), (64, 2, 1), (32, 4, 1)
TEAMS = (1, 2), (1, 4), (1, 8), (2, 1), (2, 2), (2, 4), (4, 1), (4, 2), (8, 1)


def plan_product(
    device: Device,
    scheme: Scheme,
    field: Field,
    problem: Problem,
    is_finite: bool = True,
    rounding: Rounding | None = None,
) -> Plan:
    options = _tilings(device, scheme, problem, is_finite, rounding)
    best = min(
        options, key=lambda tiling: microseconds(device, scheme, problem, tiling), default=None
    )
    return planned(device, scheme, field, problem, best or _plain(problem))


def _tilings(
    device: Device, scheme: Scheme, problem: Problem, is_finite: bool, rounding: Rounding | None
) -> Iterator[Tiling]:
    """The tensor cores' candidates."""
    if problem.dtype == "float32" or device.capability < 80 or not problem.k:
        return
    if problem.convolution:
        yield from patch_tilings(device, problem, problem.convolution)
        return
    can_stream, is_few = not problem.across and not problem.cuts_depth, crowded_rows(problem) <= 16
    if can_stream and (is_few or device.capability != WGMMA_CAPABILITY):
        yield from streaming_tilings(device, scheme, problem)
    # Otherwise wgmma reads weights beyond the range summed, and needs zeros to cancel them.
    elif device.capability == WGMMA_CAPABILITY and (can_stream or is_finite):
        yield from many_rows_tilings(scheme, problem, rounding)
        if can_stream and not problem.listing:  # small weights can be read again from L2
            yield Tiling(_few_rows(device, scheme, problem))


def _plain(problem: Problem) -> Tiling:
    if problem.convolution:
        return Tiling(Plain(32), patch=best_patch(problem.convolution, 32, 32, 1 << 62) or ())
    return Tiling(Plain(8 if crowded_rows(problem) <= 16 else 32))


def _few_rows(device: Device, scheme: Scheme, problem: Problem) -> FewRows:
    """As many warps to a block as still lets every block be resident at once."""
    tokens, tiles = 8 if crowded_rows(problem) <= 8 else 16, 2
    blocks, warps = segments_of(problem, tokens) * ceil_div(problem.n, tiles * TILE), RESIDENT_WARPS
    room = RESIDENT_WARPS * device.processors
    while warps > 4 and (blocks * warps > room or warps * CHUNK >= 2 * problem.k):
        warps //= 2
    depth = 2 if tokens == 8 and scheme.field.bits <= 4 else 1  # as the registers allow
    if tokens == 8 and warps == RESIDENT_WARPS:  # two smaller blocks start and end sooner
        tiles, warps = 1, warps // 2
    # With two octets of sums to scale, scaling the weights instead is up to 14% faster.
    scales_fragments = tokens == 16 and scheme.span(CHUNK) <= STRAND
    return FewRows(tokens, tiles, warps, depth, RESIDENT_WARPS // warps, scales_fragments)


def streaming_tilings(device: Device, scheme: Scheme, problem: Problem) -> Iterator[Tiling]:
    yield Tiling(_few_rows(device, scheme, problem))
    if crowded_rows(problem) > 16:
        yield from map(Tiling, BLOCKED)


def patch_tilings(device: Device, problem: Problem, conv: Convolution) -> Iterator[Tiling]:
    """None, if not even one pixel's stage fits in shared memory."""
    room = HOPPER_SHARED_BYTES - 1024 if device.capability in (90, 100) else LEAST_SHARED_BYTES
    cell_bytes = 2 * conv.padded_channels + CELL_PADDING
    for tokens, tiles, resident in PATCHES:
        shape = Patches(tokens, room, tiles, resident)
        fixed = 8 * tokens + 4 * problem.k // STRAND + 16
        if (patch := best_patch(conv, tokens, tokens, (room - fixed) // (cell_bytes + 8))) is None:
            return
        cells = conv.cells(patch)
        for teams, warps in TEAMS:
            staged, summed = cells * cell_bytes, 4 * teams * warps * tokens * shape.rows
            nbytes = fixed + 8 * cells + max(staged, summed)
            if nbytes <= room and (teams - 1) * shape.rows < max(problem.n, 1):
                yield Tiling(shape, warps, patch, teams, nbytes)


def many_rows_tilings(
    scheme: Scheme, problem: Problem, rounding: Rounding | None = None
) -> Iterator[Tiling]:
    geometry, has_factors = Geometry.of(scheme), problem.across and bool(scheme.outer)
    most_splits = 1 if problem.listing else max(1, min(MOST_SPLITS, problem.k // (2 * CHUNK)))
    outlines = [shape._replace(has_factors=has_factors) for shape in MANY_ROWS]
    if rounding and not (problem.listing or problem.across) and narrowing_of(scheme, rounding):
        outlines += [shape._replace(rounding=rounding) for shape in BYTE_ROWS]
    for outline in outlines:
        if problem.across and outline.teams != 2:  # two teams take a chunk's two slabs
            continue
        shape = _with_stages(outline, geometry)
        can_halve = not (problem.across or outline.rounding)
        if shape.stages < 3 and can_halve:  # two cannot hide a copy, and cost up to 23%
            shape = _with_stages(outline._replace(slabs=1), geometry)
        yield from (Tiling(shape, splits) for splits in range(1, most_splits + 1))


def _with_stages(outline: ManyRows, geometry: Geometry) -> ManyRows:
    shapes = (outline._replace(stages=stages) for stages in range(8, 0, -1))
    room = HOPPER_SHARED_BYTES // outline.resident - 1024
    return next(shape for shape in shapes if shape.shared_bytes(geometry) <= room)


def planned(device: Device, scheme: Scheme, field: Field, problem: Problem, tiling: Tiling) -> Plan:
    shape, activations = tiling.shape, problem.dtype
    # A cluster's blocks have this much of K each, though they take its chunks in turn.
    sharers = tiling.splits if isinstance(shape, ManyRows) else 1
    depth, rows = CHUNK * max(1, ceil_div(problem.k, CHUNK * sharers)), shape.rows * tiling.teams
    block = Cut("block", "spread", Space((M, shape.tokens), (N, rows), (K, depth)))
    if isinstance(shape, Plain):
        kernel, inner = "plain", [Cut("stage", "loop", Space((K, SLAB)))]
    elif isinstance(shape, ManyRows):
        kernel = "wgmma"
        inner = [
            Cut("stage", "loop", Space((K, shape.depth))),
            Cut("team", "spread", Space((N, 4 * TILE))),
            Cut("mma", "loop", Space((K, STEP * shape.slabs // shape.boxes))),
        ]
        activations = shape.rounding or activations
    elif isinstance(shape, Blocked):
        kernel = "mma.sync"
        inner = [
            Cut("stage", "loop", Space((K, CHUNK))),
            Cut("warp", "spread", Space((N, shape.tiles * TILE))),
            Cut("mma", "loop", Space((M, 8), (N, TILE), (K, STEP))),
        ]
    else:
        kernel, warps = "mma.sync", shape.warps if isinstance(shape, FewRows) else tiling.splits
        inner = [
            Cut("round", "loop", Space((K, CHUNK * warps))),
            Cut("warp", "spread", Space((K, CHUNK))),
            Cut("mma", "loop", Space((M, 8), (N, TILE), (K, STEP))),
        ]
    partitioning = Partitioning(space_of(problem), (block, *inner))
    return Plan(device, scheme, field, problem, kernel, activations, partitioning, tiling)
