"""The tile shapes of the GPU's kernels, and the job that they all take."""

from typing import NamedTuple

from ..layout.packing import round_up
from .kernel import Address
from .slabs import CHUNK, NO_SLABS, SLAB, TILE, WARP, Geometry, Slabs

X_PITCH = 2 * CHUNK + 16  # a row of staged `x`; the padding keeps ldmatrix free of bank conflicts


class Product(NamedTuple):
    """`out = x @ weights.T + bias`. Pitches and strides are in elements, and `bias` may be null.

    The tensor-core kernels need rows of `x` in whole, aligned pieces of 16 bytes, padded with
    zeros, and rows of `out` in pieces of 4. The wgmma kernel gets a tensor map in place of `x`.
    """

    x: Address
    x_pitch: int
    out: Address
    out_pitch: int
    kind: int
    bias: Address
    bias_stride: int
    bias_kind: int
    m: int
    splits: int
    weights: Slabs


NO_PRODUCT = Product(0, 0, 0, 0, 0, 0, 0, 0, 0, 0, NO_SLABS)


class Plain(NamedTuple):
    tokens: int
    rows: int = 64

    @property
    def threads(self) -> int:
        return self.rows // TILE * WARP


class FewRows(NamedTuple):
    """A block has `tiles` tiles of weights, and each of its warps has `depth` chunks in flight."""

    tokens: int
    tiles: int
    warps: int
    depth: int
    resident: int

    @property
    def rows(self) -> int:
        return self.tiles * TILE

    @property
    def shared_bytes(self) -> int:
        return self.warps * self.tokens * max(4 * self.rows, self.depth * X_PITCH)


class ManyRows(NamedTuple):
    """Each warp of `teams` teams has `tiles` tiles. `lag` wgmma groups stay in flight."""

    tokens: int
    tiles: int
    teams: int
    lag: int
    resident: int
    stages: int

    @property
    def rows(self) -> int:
        return 4 * self.teams * self.tiles * TILE

    @property
    def threads(self) -> int:
        """The teams, and a warp to copy for them."""
        return (4 * self.teams + 1) * WARP

    def shared_bytes(self, geometry: Geometry) -> int:
        """The stages, two barriers for each, and room to align them."""
        return self.stages * (Stage.of(geometry, self).nbytes + 16) + 1024


class Stage(NamedTuple):
    """A stage of the wgmma kernel: two slabs of `x`, two of codes, then the headers."""

    x_bytes: int
    codes_at: int
    slab_bytes: int
    headers_at: int
    used: int
    nbytes: int

    @staticmethod
    def of(geometry: Geometry, shape: ManyRows) -> "Stage":
        tiles = shape.rows // TILE
        x_bytes, slab_bytes = 2 * SLAB * shape.tokens, tiles * geometry.code_bytes
        headers_at = 2 * (x_bytes + slab_bytes)
        used = headers_at + tiles * geometry.header_bytes
        return Stage(x_bytes, 2 * x_bytes, slab_bytes, headers_at, used, round_up(used, 1024))
