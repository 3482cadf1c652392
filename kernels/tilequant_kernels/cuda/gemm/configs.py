"""The tile shapes of the GPU's kernels."""

from typing import Literal, NamedTuple

from tilequant_kernels.cuda.storage.layout import CHUNK, SLAB, TILE, WARP, Geometry
from tilequant_kernels.layout.counting import round_up
from tilequant_kernels.layout.fields import Field

Rounding = Literal["int8", "fp8"]
Mode = Literal["dense", "listed", "few routes", "window"]
X_PITCH = 2 * CHUNK + 16  # a row of staged `x`; the padding keeps ldmatrix free of bank conflicts
CELL_PADDING = 16  # the same, for each pixel of a convolution's stage
MOST_SPLITS = 6  # blocks of the wgmma kernel that share a job
FACTOR_BYTES = 8 * CHUNK
HOPPER_SHARED_BYTES = 228 * 1024  # of a multiprocessor; each resident block gives up 1 KiB


class Variant(NamedTuple):
    """What a kernel is compiled for, beside its scheme and its tiles."""

    field: Field
    dtype: str
    mode: Mode
    across: bool


class Plain(NamedTuple):
    tokens: int
    rows: int = SLAB

    @property
    def threads(self) -> int:
        return self.rows // TILE * WARP


class FewRows(NamedTuple):
    """A block has `tiles` tiles of weights, and each of its warps has `depth` chunks in flight.

    Scales multiply the float32 sums, or if `scales_fragments` the weights, as in the other kernels.
    """

    tokens: int
    tiles: int
    warps: int
    depth: int
    resident: int
    scales_fragments: bool = False

    @property
    def rows(self) -> int:
        return self.tiles * TILE

    @property
    def shared_bytes(self) -> int:
        return self.warps * self.tokens * max(4 * self.rows, self.depth * X_PITCH)


class Blocked(NamedTuple):
    """Each warp has `tiles` tiles of weights, and all share the block's rows of `x`."""

    tokens: int
    tiles: int
    warps: int
    resident: int

    @property
    def rows(self) -> int:
        return self.warps * self.tiles * TILE

    @property
    def shared_bytes(self) -> int:
        """Two stages, and the address of each row."""
        return self.tokens * (2 * X_PITCH + 8)


class Patches(NamedTuple):
    """A convolution's block. Its warps and its shared memory are chosen at launch, up to these."""

    tokens: int
    most_bytes: int
    tiles: int
    resident: int
    most_warps: int = 8

    @property
    def rows(self) -> int:
        return self.tiles * TILE


class ManyRows(NamedTuple):
    """Each of a team's four warps has one tile. `lag` wgmma groups stay in flight.

    A stage is `slabs` deep: a chunk, or half of one where whole chunks would make too few stages.
    """

    tokens: int
    teams: int
    lag: int = 2
    resident: int = 1
    slabs: int = 2
    stages: int = 0  # the planner gives it as many as fit
    has_factors: bool = False  # whether a stage holds its rows' outer scales
    rounding: Rounding | None = None

    @property
    def rows(self) -> int:
        return 4 * self.teams * TILE

    @property
    def borrows_registers(self) -> bool:
        """Whether the teams need more than an even share. Only a whole team can give some up."""
        return self.tokens == 256

    @property
    def threads(self) -> int:
        """The teams, and a warp to copy for them."""
        return (4 * self.teams + (4 if self.borrows_registers else 1)) * WARP

    @property
    def depth(self) -> int:
        return self.slabs * SLAB

    @property
    def boxes(self) -> int:
        """The copies that bring a stage's `x`, each of 128 bytes from every row."""
        return 1 if self.rounding else self.slabs

    def shared_bytes(self, geometry: Geometry) -> int:
        """The stages, two barriers for each and two for the inbox, and room to align them."""
        return self.stages * (Stage.of(geometry, self).nbytes + 16) + 16 + 1024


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


class Stage(NamedTuple):
    """A stage of the wgmma kernel: the boxes of `x`, codes, its chunk's headers, then factors."""

    x_bytes: int
    codes_at: int
    slab_bytes: int
    headers_at: int
    factors_at: int
    used: int
    nbytes: int

    @staticmethod
    def of(geometry: Geometry, shape: ManyRows) -> "Stage":
        tiles = shape.rows // TILE
        x_bytes, slab_bytes = 2 * SLAB * shape.tokens, tiles * geometry.code_bytes
        headers_at = shape.boxes * x_bytes + shape.slabs * slab_bytes
        factors_at = headers_at + tiles * geometry.header_bytes
        used = factors_at + FACTOR_BYTES * shape.has_factors
        sizes = x_bytes, shape.boxes * x_bytes, slab_bytes, headers_at, factors_at, used
        return Stage(*sizes, round_up(used, 1024))
