"""Chooses the GPU's kernel and tiles. Pure: it needs no compiler, and no such GPU."""

from collections.abc import Iterator
from math import sqrt
from typing import NamedTuple

from ..layout.axes import Cut, K, M, N, Partitioning, Space
from ..layout.fields import Field
from ..layout.packing import ceil_div
from ..layout.scheme import Scheme
from ..layout.target import Device
from ..plan import Plan, space_of
from ..problem import Problem
from ..strands import STRAND
from ..windows import Convolution, best_patch
from .narrowing import Rounding, narrowing_of
from .slabs import CHUNK, SLAB, STEP, TILE, Geometry
from .tiles import CELL_PADDING, Blocked, FewRows, ManyRows, Patches, Plain

WGMMA_CAPABILITY = 90  # later cards dropped it
HOPPER_SHARED_BYTES = 228 * 1024  # of a multiprocessor; each resident block gives up 1 KiB
LEAST_SHARED_BYTES = 99 * 1024  # that a block may have, on any card from sm_80
RESIDENT_WARPS = 16  # of the mma.sync kernel on a multiprocessor, at 128 registers each
SMALL_WEIGHTS = 1 << 24  # up to here, reading the weights twice beats starting wgmma's pipeline
MOST_SPLITS = 8
# (tokens, teams, lag, resident): the shapes that won somewhere in the sweep.
MANY_ROWS = (
    (32, 1, 2, 3), (32, 2, 2, 2), (64, 1, 2, 2), (64, 2, 2, 1),
    (64, 1, 2, 3), (80, 2, 2, 2), (128, 2, 2, 1), (128, 3, 2, 1), (256, 2, 2, 1),
)  # fmt: skip

BYTE_ROWS = (128, 2, 0, 1), (256, 2, 0, 1)
# For mma.sync: (tokens, tiles, warps, resident).
BLOCKED = (
    (32, 1, 4, 4),
    (64, 1, 4, 3),
    (64, 2, 4, 2),
    (96, 2, 4, 2),
    (96, 2, 8, 1),
    (64, 2, 4, 3),
    (128, 1, 8, 2),
    (128, 2, 4, 2),
    (128, 2, 8, 1),
    (64, 4, 4, 2),
)

# For convolutions: (tokens, tiles, resident), and (teams, warps to a team).
PATCHES = (32, 2, 2), (64, 2, 1), (32, 4, 1)
TEAMS = (1, 2), (1, 4), (1, 8), (2, 1), (2, 2), (2, 4), (4, 1), (4, 2), (8, 1)


class Tiling(NamedTuple):
    """What a kernel is compiled for, and then what is chosen at launch.

    splits  the blocks that share each tile along K; or for a convolution, the warps
    patch   a convolution's, with the teams and the shared memory of its blocks
    """

    shape: Plain | FewRows | Blocked | ManyRows | Patches
    splits: int = 1
    patch: tuple[int, ...] = ()
    teams: int = 1
    shared_bytes: int = 0


def plan_product(
    device: Device,
    scheme: Scheme,
    field: Field,
    problem: Problem,
    is_finite: bool = True,
    rounding: Rounding | None = None,
) -> Plan:
    return planned(
        device, scheme, field, problem, _tiling(device, scheme, problem, is_finite, rounding)
    )


def _tiling(
    device: Device, scheme: Scheme, problem: Problem, is_finite: bool, rounding: Rounding | None
) -> Tiling:
    has_cores = problem.dtype != "float32" and device.capability >= 80 and problem.k > 0
    if conv := problem.convolution:
        options = patch_tilings(device, problem, conv) if has_cores else iter(())
        patches = min(options, key=lambda t: _patch_microseconds(device, t, problem), default=None)
        return patches or Tiling(Plain(32), patch=best_patch(conv, 32, 32, 1 << 62) or ())
    rows = _crowded_rows(problem)
    can_stream = not problem.across and not problem.cuts_depth
    is_small = problem.listing is None and problem.n * problem.k <= SMALL_WEIGHTS
    if has_cores and can_stream and device.capability != WGMMA_CAPABILITY:
        options = streaming_tilings(device, scheme, problem)
        return min(options, key=lambda option: _streaming_microseconds(device, option, problem))
    if has_cores and can_stream and rows <= (32 if is_small else 16):
        return Tiling(_few_rows(device, scheme, problem))
    # Otherwise wgmma reads weights beyond the range summed, and needs zeros to cancel them.
    if has_cores and device.capability == WGMMA_CAPABILITY and (can_stream or is_finite):
        options = many_rows_tilings(scheme, problem, rounding)
        return min(options, key=lambda option: _microseconds(device, option, problem))
    return Tiling(Plain(8 if rows <= 16 else 32))


def _crowded_rows(problem: Problem) -> int:
    """The rows that one matrix has, or that random routes would seldom exceed."""
    even = problem.rows_per_matrix
    is_uneven = problem.listing is not None and problem.listing.kind in ("routes", "row ends")
    return min(problem.m, even + int(2 * sqrt(even)) * is_uneven)


def _segments(problem: Problem, tokens: int) -> int:
    return min(problem.m, problem.matrices) * ceil_div(_crowded_rows(problem), tokens)


def _few_rows(device: Device, scheme: Scheme, problem: Problem) -> FewRows:
    """As many warps to a block as still lets every block be resident at once."""
    tokens, tiles = 8 if _crowded_rows(problem) <= 8 else 16, 2
    blocks, warps = _segments(problem, tokens) * ceil_div(problem.n, tiles * TILE), RESIDENT_WARPS
    room = RESIDENT_WARPS * device.processors
    while warps > 4 and (blocks * warps > room or warps * CHUNK >= 2 * problem.k):
        warps //= 2
    depth = 2 if tokens == 8 and scheme.field.bits <= 4 else 1  # as the registers allow
    if tokens == 8 and warps == RESIDENT_WARPS:  # two smaller blocks start and end sooner
        tiles, warps = 1, warps // 2
    return FewRows(tokens, tiles, warps, depth, RESIDENT_WARPS // warps)


def streaming_tilings(device: Device, scheme: Scheme, problem: Problem) -> Iterator[Tiling]:
    yield Tiling(_few_rows(device, scheme, problem))
    if _crowded_rows(problem) > 16:
        yield from (Tiling(Blocked(*shape)) for shape in BLOCKED)


def _streaming_microseconds(device: Device, tiling: Tiling, problem: Problem) -> float:
    shape = tiling.shape
    blocks = _segments(problem, shape.tokens) * ceil_div(problem.n, shape.rows)
    if isinstance(shape, FewRows):
        return 2.5e-5 * blocks * shape.rows * problem.k / device.processors
    assert isinstance(shape, Blocked)
    jobs = ceil_div(blocks, device.processors)
    issuing = jobs * shape.rows * (7.3e-5 * shape.tokens + 1.5e-3)
    return ceil_div(problem.k, CHUNK) * max(issuing, 0.7 * ceil_div(jobs, shape.resident))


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


def _patch_microseconds(device: Device, tiling: Tiling, problem: Problem) -> float:
    """A model of the convolution's kernel, fitted to ResNet-50's 3 by 3 layers on an H100.

    Its choice takes at most 10% longer than the best tiling on each of them.
    """
    (shape, warps, patch, teams, nbytes), conv = tiling, problem.convolution
    assert isinstance(shape, Patches) and conv is not None
    blocks = ceil_div(
        conv.patches(patch) * ceil_div(problem.n, shape.rows * teams), device.processors
    )
    by_registers = shape.most_warps * shape.resident // (teams * warps)
    waves = ceil_div(blocks, min(HOPPER_SHARED_BYTES // (nbytes + 1024), by_registers))
    chunks, each = ceil_div(problem.k, CHUNK), shape.tiles * (0.0107 + 0.00029 * shape.tokens)
    issuing = teams * chunks * each + 1.9e-5 * conv.cells(patch) * conv.padded_channels
    return blocks * issuing + waves * (2.3 + 13.6 * each * ceil_div(chunks, warps))


def many_rows_tilings(
    scheme: Scheme, problem: Problem, rounding: Rounding | None = None
) -> Iterator[Tiling]:
    geometry, has_factors = Geometry.of(scheme), problem.across and bool(scheme.outer)
    most_splits = 1 if problem.listing else max(1, min(MOST_SPLITS, problem.k // (2 * CHUNK)))
    outlines = [ManyRows(*sizes, 0, has_factors) for sizes in MANY_ROWS]
    if rounding and not (problem.listing or problem.across) and narrowing_of(scheme, rounding):
        outlines += [ManyRows(*sizes, 0, rounding=rounding) for sizes in BYTE_ROWS]
    for outline in outlines:
        if problem.across and outline.teams != 2:  # two teams take a chunk's two slabs
            continue
        shapes = (outline._replace(stages=stages) for stages in range(8, 0, -1))
        room = HOPPER_SHARED_BYTES // outline.resident - 1024
        shape = next(shape for shape in shapes if shape.shared_bytes(geometry) <= room)
        yield from (Tiling(shape, splits) for splits in range(1, most_splits + 1))


def _microseconds(device: Device, tiling: Tiling, problem: Problem) -> float:
    """A model of the wgmma kernel, fitted to benchmarks/sweep_tiles.py on an H100.

    Its choice takes 2% longer than the best tiling swept on average, and 19% at worst.
    """
    shape, splits = tiling.shape, tiling.splits
    assert isinstance(shape, ManyRows)
    # Clusters of three or more cannot use the last processors of each group of them.
    processors = max(1, device.processors * 10 // 11 if splits > 2 else device.processors)
    blocks = _segments(problem, shape.tokens) * ceil_div(problem.n, shape.rows) * splits
    jobs = ceil_div(blocks, processors)
    waves, is_split = ceil_div(jobs, shape.resident), splits > 1
    issuing, latency = (
        jobs * shape.teams * ((0.0012 if shape.rounding else 0.0019) * shape.tokens + 0.125),
        0.51 * waves,
    )
    finishing = shape.tokens * shape.teams * (0.0045 + 0.0034 * is_split) + 2.9 * is_split
    return ceil_div(problem.k, CHUNK * splits) * max(issuing, latency) + waves * finishing


def planned(device: Device, scheme: Scheme, field: Field, problem: Problem, tiling: Tiling) -> Plan:
    shape, activations = tiling.shape, problem.dtype
    sharers = tiling.splits if isinstance(shape, ManyRows) else 1
    depth, rows = CHUNK * max(1, ceil_div(problem.k, CHUNK * sharers)), shape.rows * tiling.teams
    block = Cut("block", "spread", Space((M, shape.tokens), (N, rows), (K, depth)))
    if isinstance(shape, Plain):
        kernel, inner = "plain", [Cut("stage", "loop", Space((K, SLAB)))]
    elif isinstance(shape, ManyRows):
        kernel = "wgmma"
        inner = [
            Cut("stage", "loop", Space((K, CHUNK))),
            Cut("team", "spread", Space((N, 4 * TILE))),
            Cut("mma", "loop", Space((K, STEP * 2 // shape.boxes))),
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
