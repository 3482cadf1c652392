"""The tile shapes of the GPU's kernels."""

from typing import Literal, NamedTuple

from tilequant_kernels.cuda.storage.layout import BLOCK_K, TILE_K, TILE_N, WARP, TileLayout
from tilequant_kernels.layout.counting import round_up
from tilequant_kernels.layout.fields import Field

XType = Literal["int8", "fp8"]
Mode = Literal["dense", "grouped", "warp sorted", "conv"]
X_PITCH = 2 * BLOCK_K + 16  # a row of staged `x`; the padding keeps ldmatrix free of bank conflicts
CELL_PADDING = 16  # the same, for each pixel of a convolution's stage
MAX_SPLIT_K = 6  # blocks of the wgmma kernel that share a job
FACTOR_BYTES = 8 * BLOCK_K
HOPPER_SHARED_BYTES = 228 * 1024  # of a multiprocessor; each resident block gives up 1 KiB


class Variant(NamedTuple):
    """What a kernel is compiled for, beside its scheme and its tiles."""

    field: Field
    dtype: str
    mode: Mode
    transposed: bool


class SimtConfig(NamedTuple):
    block_m: int
    block_n: int = TILE_K

    @property
    def threads(self) -> int:
        return self.block_n // TILE_N * WARP


class SmallMConfig(NamedTuple):
    """A block has `n_tiles` tiles of weights, and each of its warps has `depth` chunks in flight.

    Scales multiply the float32 sums, or if `scales_fragments` the weights, as in the other kernels.
    """

    block_m: int
    n_tiles: int
    warps: int
    depth: int
    occupancy: int
    scales_fragments: bool = False

    @property
    def block_n(self) -> int:
        return self.n_tiles * TILE_N

    @property
    def shared_bytes(self) -> int:
        return self.warps * self.block_m * max(4 * self.block_n, self.depth * X_PITCH)


class LargeMConfig(NamedTuple):
    """Each warp has `n_tiles` tiles of weights, and all share the block's rows of `x`."""

    block_m: int
    n_tiles: int
    warps: int
    occupancy: int

    @property
    def block_n(self) -> int:
        return self.warps * self.n_tiles * TILE_N

    @property
    def shared_bytes(self) -> int:
        """Two stages, and the address of each row."""
        return self.block_m * (2 * X_PITCH + 8)


class ConvConfig(NamedTuple):
    """A convolution's block. Its warps and its shared memory are chosen at launch, up to these."""

    block_m: int
    most_bytes: int
    n_tiles: int
    occupancy: int
    most_warps: int = 8

    @property
    def block_n(self) -> int:
        return self.n_tiles * TILE_N


class WgmmaConfig(NamedTuple):
    """Each of a team's four warps has one tile. `wgmmas_in_flight` wgmma groups stay in flight.

    A stage is `k_tiles` deep: a chunk, or half of one where whole chunks would make too few stages.
    """

    block_m: int
    warpgroups: int
    wgmmas_in_flight: int = 2
    occupancy: int = 1
    k_tiles: int = 2
    stages: int = 0  # the planner gives it as many as fit
    has_factors: bool = False  # whether a stage holds its rows' outer scales
    x_type: XType | None = None

    @property
    def block_n(self) -> int:
        return 4 * self.warpgroups * TILE_N

    @property
    def borrows_registers(self) -> bool:
        """Whether the teams need more than an even share. Only a whole team can give some up."""
        return self.block_m == 256

    @property
    def threads(self) -> int:
        """The teams, and a warp to copy for them."""
        return (4 * self.warpgroups + (4 if self.borrows_registers else 1)) * WARP

    @property
    def depth(self) -> int:
        return self.k_tiles * TILE_K

    @property
    def boxes(self) -> int:
        """The copies that bring a stage's `x`, each of 128 bytes from every row."""
        return 1 if self.x_type else self.k_tiles

    def shared_bytes(self, layout: TileLayout) -> int:
        """The stages, two barriers for each and two for the inbox, and room to align them."""
        return self.stages * (StageLayout.of(layout, self).nbytes + 16) + 16 + 1024


class Tiling(NamedTuple):
    """What a kernel is compiled for, and then what is chosen at launch.

    splits  the blocks that share each tile along K; or for a convolution, the warps
    patch   a convolution's, with the teams and the shared memory of its blocks
    """

    config: SimtConfig | SmallMConfig | LargeMConfig | WgmmaConfig | ConvConfig
    split_k: int = 1
    out_tile: tuple[int, ...] = ()
    warpgroups: int = 1
    shared_bytes: int = 0


class StageLayout(NamedTuple):
    """A stage of the wgmma kernel: the boxes of `x`, codes, its chunk's headers, then factors."""

    x_bytes: int
    codes_at: int
    k_tile_bytes: int
    scales_at: int
    factors_at: int
    used: int
    nbytes: int

    @staticmethod
    def of(layout: TileLayout, config: WgmmaConfig) -> "StageLayout":
        n_tiles = config.block_n // TILE_N
        x_bytes, k_tile_bytes = 2 * TILE_K * config.block_m, n_tiles * layout.code_bytes
        scales_at = config.boxes * x_bytes + config.k_tiles * k_tile_bytes
        factors_at = scales_at + n_tiles * layout.scale_bytes
        used = factors_at + FACTOR_BYTES * config.has_factors
        sizes = x_bytes, config.boxes * x_bytes, k_tile_bytes, scales_at, factors_at, used
        return StageLayout(*sizes, round_up(used, 1024))
