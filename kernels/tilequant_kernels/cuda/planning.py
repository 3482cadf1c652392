"""Chooses the GPU's kernel and tiles. Pure: it needs no compiler, and no such GPU."""

from collections.abc import Iterator
from typing import NamedTuple

from ..layout.axes import Cut, K, M, N, Partitioning, Space
from ..layout.fields import Field
from ..layout.packing import ceil_div
from ..layout.scheme import Scheme
from ..layout.target import Device
from ..plan import Plan
from .slabs import CHUNK, SLAB, STEP, TILE, Geometry
from .tiles import FewRows, ManyRows, Plain

HOPPER_SHARED_BYTES = 228 * 1024  # of a multiprocessor; each resident block gives up 1 KiB
RESIDENT_WARPS = 16  # of the mma.sync kernel on a multiprocessor, at 128 registers each
SMALL_WEIGHTS = 1 << 24  # up to here, reading the weights twice beats starting wgmma's pipeline
MOST_SPLITS = 4
# (tokens, teams, lag, resident): the shapes that won somewhere in the sweep.
MANY_ROWS = (
    (32, 1, 2, 3),
    (32, 2, 2, 2),
    (64, 1, 2, 2),
    (64, 2, 2, 1),
    (128, 2, 2, 1),
    (256, 2, 1, 1),
)


class Tiling(NamedTuple):
    """What a kernel is compiled for, and the blocks that share each tile along K."""

    shape: Plain | FewRows | ManyRows
    splits: int = 1


def plan_product(
    device: Device, scheme: Scheme, field: Field, extents: tuple[int, int, int], dtype: str
) -> Plan:
    m, n, k = extents
    if dtype == "float32" or device.capability < 80 or k == 0:
        tiling = Tiling(Plain(8 if m <= 16 else 32))
    elif device.capability != 90 or m <= (32 if n * k <= SMALL_WEIGHTS else 16):
        tiling = Tiling(_few_rows(device, scheme, extents))
    else:
        options = many_rows_tilings(scheme, k)
        tiling = min(options, key=lambda option: _microseconds(device, option, extents))
    return planned(device, scheme, field, extents, dtype, tiling)


def _few_rows(device: Device, scheme: Scheme, extents: tuple[int, int, int]) -> FewRows:
    """As many warps to a block as still lets every block be resident at once."""
    (m, n, k), tiles = extents, 2
    tokens = 8 if m <= 8 else 16
    blocks = ceil_div(m, tokens) * ceil_div(n, tiles * TILE)
    warps = RESIDENT_WARPS
    while warps > 4 and (
        blocks * warps > RESIDENT_WARPS * device.processors or warps * CHUNK >= 2 * k
    ):
        warps //= 2
    depth = 2 if tokens == 8 and scheme.field.bits <= 4 else 1  # as the registers allow
    return FewRows(tokens, tiles, warps, depth, RESIDENT_WARPS // warps)


def many_rows_tilings(scheme: Scheme, k: int) -> Iterator[Tiling]:
    geometry = Geometry.of(scheme)
    for tokens, teams, lag, resident in MANY_ROWS:
        # Beside 128 sums there are no registers for many shifts, and the wgmmas would serialise.
        if tokens < 256 or not scheme.is_affine or geometry.header_words <= 2:
            shape = with_stages(geometry, tokens, 1, teams, lag, resident)
            most = max(1, min(MOST_SPLITS, k // (2 * CHUNK)))
            yield from (Tiling(shape, splits) for splits in range(1, most + 1))


def with_stages(
    geometry: Geometry, tokens: int, tiles: int, teams: int, lag: int, resident: int
) -> ManyRows:
    """The shape with as many stages as fit, up to the eight that hide any latency."""
    shapes = (ManyRows(tokens, tiles, teams, lag, resident, stages) for stages in range(8, 0, -1))
    room = HOPPER_SHARED_BYTES // resident - 1024
    return next(shape for shape in shapes if shape.shared_bytes(geometry) <= room)


def _microseconds(device: Device, tiling: Tiling, extents: tuple[int, int, int]) -> float:
    """A model of the wgmma kernel, fitted to benchmarks/sweep_tiles.py on an H100.

    Its choice takes 2% longer than the best tiling swept on average, and 19% at worst.
    """
    (m, n, k), (shape, splits) = extents, tiling
    assert isinstance(shape, ManyRows)
    # Clusters of three or more cannot use the last processors of each group of them.
    processors = max(1, device.processors * 10 // 11 if splits > 2 else device.processors)
    jobs = ceil_div(ceil_div(m, shape.tokens) * ceil_div(n, shape.rows) * splits, processors)
    waves, is_split = ceil_div(jobs, shape.resident), splits > 1
    issuing, latency = jobs * shape.teams * (0.0019 * shape.tokens + 0.125), 0.51 * waves
    finishing = shape.tokens * shape.teams * (0.0045 + 0.0034 * is_split) + 2.9 * is_split
    return ceil_div(k, CHUNK * splits) * max(issuing, latency) + waves * finishing


def planned(
    device: Device,
    scheme: Scheme,
    field: Field,
    extents: tuple[int, int, int],
    dtype: str,
    tiling: Tiling,
) -> Plan:
    (m, n, k), (shape, splits) = extents, tiling
    depth = CHUNK * max(1, ceil_div(ceil_div(k, CHUNK), splits))
    block = Cut("block", "spread", Space((M, shape.tokens), (N, shape.rows), (K, depth)))
    if isinstance(shape, Plain):
        kernel, inner = "plain", [Cut("stage", "loop", Space((K, SLAB)))]
    elif isinstance(shape, FewRows):
        kernel = "mma.sync"
        inner = [
            Cut("round", "loop", Space((K, CHUNK * shape.warps))),
            Cut("warp", "spread", Space((K, CHUNK))),
            Cut("mma", "loop", Space((M, 8), (N, TILE), (K, STEP))),
        ]
    else:
        kernel = "wgmma"
        inner = [
            Cut("stage", "loop", Space((K, CHUNK))),
            Cut("team", "spread", Space((N, shape.rows // shape.teams))),
            Cut("mma", "loop", Space((N, 4 * TILE), (K, STEP))),
        ]
    partitioning = Partitioning(Space((M, m), (N, n), (K, k)), (block, *inner))
    return Plan(device, scheme, field, kernel, dtype, partitioning, tiling)
