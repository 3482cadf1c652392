"""Chooses attention's kernel and grid. They do not depend on the length, or on the capacity."""

from typing import NamedTuple

from tilequant_kernels.cuda.storage.layout import MMA_K, TILE_K, TILE_M, TILE_N, WARP
from tilequant_kernels.layout.counting import ceil_div
from tilequant_kernels.layout.target import Device
from tilequant_kernels.planning.attention import AttentionProblem

PLAIN_ROWS = 8
MOST_SPANS = 64
FEW_ROWS = 32  # up to here, each warp decodes keys of its own
WIDE_HEAD = 128  # beyond it, a warp has registers for one M tile


class Config(NamedTuple):
    """What a kernel is compiled for. The plain one has no `warps`.

    steps    of 16 columns in a head
    m_tiles  of eight rows, for each warp
    shares   whether warps have rows of their own, and share decoded keys. Or else the reverse.
    """

    q_kind: int
    out_kind: int
    rotary_kind: int | None
    steps: int
    warps: int = 0
    m_tiles: int = 0
    shares: bool = False

    @property
    def width(self) -> int:
        return self.steps * MMA_K

    @property
    def state_bytes(self) -> int:
        return 4 * self.width + 16

    @property
    def round_keys(self) -> int:
        """That a thread block takes at once."""
        return self.warps * TILE_N or TILE_K

    @property
    def alignment(self) -> int:
        """Of the stored row at which a round starts."""
        return TILE_N if self.warps else 1

    @property
    def k_tiles(self) -> int:
        return ceil_div(self.width, TILE_K)

    @property
    def rows(self) -> int:
        """Of a thread block."""
        if not self.warps:
            return PLAIN_ROWS
        return self.m_tiles * TILE_M * (self.warps if self.shares else 1)

    @property
    def threads(self) -> int:
        return self.warps * WARP


class AttentionPlan(NamedTuple):
    config: Config
    row_blocks: int
    spans: int


def plan_attention(
    gpu: Device, problem: AttentionProblem, kinds: tuple[int, int, int | None], uses_halves: bool
) -> AttentionPlan:
    """`kinds` are those of `q`, of the result and of any frequencies."""
    rows, steps = problem.sharing * problem.queries, ceil_div(problem.size, MMA_K)
    if uses_halves and gpu.capability >= 80:
        is_wide = problem.size > WIDE_HEAD
        m_tiles, shares = 1 if is_wide or rows <= TILE_M else 2, rows > FEW_ROWS
        config, per_sm = Config(*kinds, steps, 4 if is_wide and shares else 8, m_tiles, shares), 1
    else:
        config, per_sm = Config(*kinds, ceil_div(problem.size, TILE_K) * TILE_K // MMA_K), 4
    row_blocks = ceil_div(rows, config.rows)
    spans = per_sm * gpu.processors // (problem.batches * problem.groups * row_blocks)
    return AttentionPlan(config, row_blocks, min(max(spans, 1), MOST_SPANS))
