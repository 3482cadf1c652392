"""Chooses the GPU's kernel and tiles. Pure: it needs no compiler, and no such GPU."""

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


class Tiling(NamedTuple):
    """What a kernel is compiled for, and the blocks that share each tile along K."""

    shape: Plain | FewRows | ManyRows
    splits: int = 1


def plan_product(
    device: Device, scheme: Scheme, field: Field, shape: tuple[int, int, int], dtype: str
) -> Plan:
    (m, _, k), geometry = shape, Geometry.of(scheme)
    if dtype == "float32" or device.capability < 80 or k == 0:
        tiling = Tiling(Plain(8 if m <= 16 else 32))
    elif m <= 16 or device.capability != 90:
        tiling = Tiling(FewRows(8 if m <= 8 else 16, 2, 4, 2, 4))
    else:
        tiling = Tiling(
            with_stages(geometry, min(256, max(32, 1 << (m - 1).bit_length())), 1, 2, 1, 1)
        )
    return planned(device, scheme, field, shape, dtype, tiling)


def with_stages(
    geometry: Geometry, tokens: int, tiles: int, teams: int, lag: int, resident: int
) -> ManyRows:
    """The shape with as many stages as fit, up to the eight that hide any latency."""
    shapes = (ManyRows(tokens, tiles, teams, lag, resident, stages) for stages in range(8, 0, -1))
    room = HOPPER_SHARED_BYTES // resident - 1024
    return next(shape for shape in shapes if shape.shared_bytes(geometry) <= room)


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
