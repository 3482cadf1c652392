"""A plan for a GPU: what its kernel is compiled for, and the grid that runs it."""

from dataclasses import dataclass

from tilequant_kernels.cuda.runtime.kernel import LaunchShape
from tilequant_kernels.cuda.storage.layout import BLOCK_K, TILE_N, WARP
from tilequant_kernels.layout.axes import K, N
from tilequant_kernels.layout.counting import ceil_div
from tilequant_kernels.planning.plan import Grid, Plan, tile_count

from .configs import (
    NO_STEPS,
    Config,
    ConvConfig,
    Mode,
    Shares,
    SmallMConfig,
    Steps,
    Variant,
    WgmmaConfig,
    XType,
)


@dataclass(frozen=True, repr=False)
class CudaPlan(Plan):
    """The partitioning's outermost cut is "block": the work of one thread block.

    config           the tile sizes that the kernel is compiled for, from which the cuts were made
    mode             how thread blocks find their rows
    out_tile         for a convolution: the extents of the output pixels in an M block
    shared_bytes     of a thread block, if its warps are chosen at launch
    shared_codebook  as in `Variant`, like `steps`
    x_type           what the caller lets `x` be rounded to
    """

    config: Config
    mode: Mode
    out_tile: tuple[int, ...] = ()
    shared_bytes: int = 0
    shared_codebook: bool = False
    steps: Steps = NO_STEPS
    x_type: XType | None = None

    @property
    def variant(self) -> Variant:
        dtype = "any" if self.kernel == "plain" else self.problem.dtype  # it is told at launch
        transposed = self.problem.transposed
        return Variant(self.field, dtype, self.mode, transposed, self.shared_codebook, self.steps)

    @property
    def grid(self) -> Grid:
        return Grid.of(self, interleaved_rows=TILE_N)

    @property
    def split_k(self) -> int:
        """How many take turns at the K blocks: a cluster's blocks, or a block's warps."""
        by_warps = isinstance(self.config, ConvConfig | SmallMConfig)
        return tile_count(self, "warp", K) if by_warps else self.grid.split_k

    @property
    def shares(self) -> Shares | None:
        """None without stream-K."""
        if not (isinstance(self.config, WgmmaConfig) and self.config.stream_k):
            return None
        slots = self.device.processors * self.config.occupancy
        return Shares.of(slots, self.partitioning.workers, ceil_div(self.problem.k, BLOCK_K))

    @property
    def launch_shape(self) -> LaunchShape:
        m_blocks, n_blocks, cluster = self.grid
        blocks = m_blocks * n_blocks * cluster
        if shares := self.shares:
            return LaunchShape(shares.blocks)
        if isinstance(self.config, ConvConfig | SmallMConfig):
            warps = tile_count(self, "warp", N) * tile_count(self, "warp", K)
            return LaunchShape(blocks, threads=WARP * warps, shared_bytes=self.shared_bytes)
        if isinstance(self.config, WgmmaConfig) and cluster == 1:
            # A persistent kernel: as many blocks as fit at once, which take work tiles in turn.
            blocks = min(blocks, self.device.processors * self.config.occupancy)
        return LaunchShape(blocks, cluster)
