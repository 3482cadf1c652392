"""What the GPU's kernels are compiled for: their tile sizes, and the shared memory those take.

A thread block computes `block_m` rows by `block_n` columns of the result. `occupancy` is how many
blocks should fit on one multiprocessor (SM).
"""

from typing import Literal, NamedTuple

from tilequant_kernels.cuda.storage.layout import BLOCK_K, TILE_K, TILE_M, TILE_N, WARP, TileLayout
from tilequant_kernels.layout.counting import ceil_div, round_up
from tilequant_kernels.layout.fields import Field
from tilequant_kernels.layout.numbers import as_dtype
from tilequant_kernels.layout.target import Device
from tilequant_kernels.planning.problem import Problem

XType = Literal["int8", "fp8"]  # what `x` may be quantized to
# How thread blocks find their rows. See `addressing.py`, and `sm80/warp_sort.py`.
Mode = Literal["dense", "grouped", "warp sorted", "conv"]

FLOAT32_TERMS = 3  # bfloat16 numbers that add up to any float32: see `sm80/split_x.py`
TERM_BYTES = 2 * BLOCK_K  # of one term of a row of `x`, in one K block
# After each row of `x` in shared memory, or each pixel, to avoid ldmatrix's bank conflicts.
CELL_PADDING = 16
CODEBOOK_BYTES = 32 * 1024  # of `dequant/shared_codebook.py`'s table
MAX_SPLIT_K = 6  # the most thread blocks in a cluster of the wgmma kernel
MAX_STREAM_SPLIT = 4  # the most that share a work tile under stream-K, on average
FACTOR_BYTES = 8 * BLOCK_K  # the `factors` of the rows that one transposed stage sums over
HOPPER_SHARED_BYTES = 228 * 1024  # of one SM
RESERVED_BYTES = 1024  # of shared memory, by CUDA, for each thread block


def shared_room(gpu: Device, shared_codebook: bool = False, occupancy: int = 1) -> int:
    """The bytes of shared memory that each of `occupancy` thread blocks has for its stages."""
    kibibytes = {80: 164, 87: 164, 90: 228, 100: 228}.get(gpu.capability, 100)
    return 1024 * kibibytes // occupancy - RESERVED_BYTES - CODEBOOK_BYTES * shared_codebook


def x_terms(dtype: str) -> int:
    return FLOAT32_TERMS if dtype == "float32" else 1


def x_pitch(dtype: str) -> int:
    """The bytes of a row of `x` in a stage of the `mma.sync` kernels."""
    return x_terms(dtype) * TERM_BYTES + CELL_PADDING


class Steps(NamedTuple):
    """The fused steps that a kernel runs. `fusing.py` chooses them.

    gate      "paired" sums it beside the weights. "loaded" reads an earlier kernel's result.
    residual  its dtype
    norm      the dtype of its weight. Only the small-M kernel has one, for a single row of `x`.
    metric    a search's, which excludes the others. The result is then `tile_maxima.py`'s.
    """

    function: str | None = None
    gate: Literal["paired", "loaded"] | None = None
    residual: str | None = None
    norm: str | None = None
    metric: str | None = None

    @property
    def are_any(self) -> bool:
        """Of those that a product fuses."""
        return any(self._replace(metric=None))

    @property
    def is_paired(self) -> bool:
        return self.gate == "paired"

    @property
    def matrices(self) -> int:
        """That the mainloop reads."""
        return 1 + self.is_paired


NO_STEPS = Steps()


class Variant(NamedTuple):
    """What a kernel is compiled for, beside its scheme and its config.

    `shared_codebook` looks levels up in shared memory, and not in registers.
    """

    field: Field
    dtype: str
    mode: Mode = "dense"
    transposed: bool = False
    shared_codebook: bool = False
    steps: Steps = NO_STEPS

    @property
    def table_bytes(self) -> int:
        return CODEBOOK_BYTES * self.shared_codebook


# The SIMT kernel adds to its float32 totals once for each K tile, and 256 such err by under 8e-6.
CARRY_K = 256 * TILE_K


class SimtConfig(NamedTuple):
    """`carries` moves the sums into float64 every `CARRY_K` columns, and takes 25% longer."""

    block_m: int
    block_n: int = TILE_K
    carries: bool = False

    @property
    def threads(self) -> int:
        return self.block_n // TILE_N * WARP


class SmallMConfig(NamedTuple):
    """All of a block's warps work on the same `n_tiles` weight tiles, and split K.

    most_warps      on one SM, as the registers allow. A block's own are chosen at launch.
    stages          the K blocks that each warp keeps in flight
    scales_weights  whether group scales multiply the weights, and not each group's float32 sums
    """

    block_m: int
    n_tiles: int
    most_warps: int
    stages: int
    scales_weights: bool = False

    @property
    def block_n(self) -> int:
        return self.n_tiles * TILE_N

    def warp_bytes(self, dtype: str) -> int:
        """The shared memory of one warp: its stages of `x`, and later its sums."""
        return self.block_m * max(4 * self.block_n, self.stages * x_pitch(dtype))

    def shared_bytes(self, problem: Problem, warps: int, norm: str | None) -> int:
        """With a norm, it holds one whole row in place of stages: see `sm80/normalize_row.py`."""
        if not norm:
            return warps * self.warp_bytes(problem.dtype)
        k_blocks, pitch = ceil_div(problem.k, BLOCK_K), x_pitch(problem.dtype)
        row_bytes = (k_blocks + TILE_M) * pitch + k_blocks * BLOCK_K * as_dtype(norm).itemsize
        return max(row_bytes, warps * 4 * self.block_m * self.block_n)


class LargeMConfig(NamedTuple):
    """Each warp has `n_tiles` weight tiles of its own, and all share the block's rows of `x`."""

    block_m: int
    n_tiles: int
    warps: int
    occupancy: int

    @property
    def block_n(self) -> int:
        return self.warps * self.n_tiles * TILE_N

    def shared_bytes(self, dtype: str) -> int:
        """Two stages of `x`, and the address of each of its rows."""
        return self.block_m * (2 * x_pitch(dtype) + 8)


class ConvConfig(NamedTuple):
    """The warps and the shared memory of a block are chosen at launch, up to these limits."""

    block_m: int
    most_bytes: int
    n_tiles: int
    occupancy: int
    most_warps: int = 8

    @property
    def block_n(self) -> int:
        return self.n_tiles * TILE_N


class WgmmaConfig(NamedTuple):
    """Each warp of each consumer warpgroup has one weight tile.

    wgmmas_in_flight  how many may still be running while the next fragment is decoded
    k_tiles           in a stage: a K block, or half of one where that would make too few stages
    x_type            for the 8-bit tensor cores
    stream_k          whether thread blocks may share work tiles: see `sm90/stream_k.py`
    """

    block_m: int
    warpgroups: int
    wgmmas_in_flight: int = 2
    occupancy: int = 1
    k_tiles: int = 2
    stages: int = 0  # the planner gives it as many as fit
    has_factors: bool = False  # whether a stage holds its rows' channel scales
    x_type: XType | None = None
    stream_k: bool = False

    @property
    def block_n(self) -> int:
        return 4 * self.warpgroups * TILE_N

    @property
    def consumers(self) -> int:
        """The threads that multiply."""
        return 4 * self.warpgroups * WARP

    @property
    def partial_bytes(self) -> int:
        """What a thread block may leave for another under stream-K: its sums, and their flags."""
        return 4 * self.block_m * self.block_n + 16 * self.consumers

    @property
    def borrows_registers(self) -> bool:
        """Whether the consumers need more than an even share, and take the producer's."""
        return self.block_m > (128 if self.x_type or self.warpgroups > 2 else 192)

    @property
    def threads(self) -> int:
        """The consumers and a producer warp. Only a whole warpgroup can give registers up."""
        return self.consumers + (4 if self.borrows_registers else 1) * WARP

    @property
    def stage_k(self) -> int:
        return self.k_tiles * TILE_K

    @property
    def boxes(self) -> int:
        """The TMA copies that bring a stage's `x`, each of 128 bytes from every row."""
        return 1 if self.x_type else self.k_tiles

    def shared_bytes(self, layout: TileLayout) -> int:
        """The stages with two mbarriers each, two more for split-K, and room to align them."""
        return self.stages * (StageLayout.of(layout, self).nbytes + 16) + 16 + 1024


Config = SimtConfig | SmallMConfig | LargeMConfig | WgmmaConfig | ConvConfig


class Tiling(NamedTuple):
    """One of the planner's candidates: a config, and what is chosen at launch.

    split_k          the thread blocks of a cluster; or with `mma.sync`, a block's warps along K
    out_tile         a convolution's extents of output pixels for each thread block
    warps_n          of a convolution's thread blocks
    shared_bytes     of a thread block, if the config does not fix them
    shared_codebook  as in `Variant`
    """

    config: Config
    split_k: int = 1
    out_tile: tuple[int, ...] = ()
    warps_n: int = 1
    shared_bytes: int = 0
    shared_codebook: bool = False


class Shares(NamedTuple):
    """How stream-K divides work: `blocks` thread blocks share the first `tiles` work tiles."""

    blocks: int
    tiles: int

    @staticmethod
    def of(slots: int, tiles: int, k_blocks: int) -> "Shares":
        """A tile's last block reads the others' sums in turn, so few should share one."""
        if tiles < slots:
            return Shares(min(slots, tiles * min(k_blocks, MAX_STREAM_SPLIT)), tiles)
        left_over = tiles % slots
        return Shares(slots, left_over + slots * (2 * left_over < slots or k_blocks < 2))


class StageLayout(NamedTuple):
    """The byte offsets in one stage of the wgmma kernel.

    | x: `boxes` of `x_bytes` | codes: `k_tiles` of `k_tile_bytes` | scales | factors | padding |
    """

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
