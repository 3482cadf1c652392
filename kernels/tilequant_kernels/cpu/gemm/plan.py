"""A plan for the CPU: its micro-kernels, its tasks and its threads."""

from dataclasses import dataclass

import numpy as np

from tilequant_kernels.cpu.intrinsics.isa import MrChoices
from tilequant_kernels.layout.axes import N
from tilequant_kernels.planning.plan import Grid, Plan, tile_size


@dataclass(frozen=True, repr=False)
class CpuPlan(Plan):
    """The partitioning's cuts are "task" (MC by NC), "stage" (KC) and "registers" (MR by NR).

    mr        the heights of the micro-kernels, and the rows from which the staged one is used
    out_tile  for a convolution: the extents of the output pixels in an M block
    """

    mr: MrChoices
    threads: int
    out_tile: tuple[int, ...] = ()

    @property
    def grid(self) -> Grid:
        return Grid.of(self, interleaved_rows=tile_size(self, "registers", N))

    def staged_x_panels(self, rows: np.ndarray) -> np.ndarray:
        """For M blocks of these rows, how many panels of `x` the staged micro-kernel takes.

        The fused ones take the rest: a short last panel, or an expert that few rows chose.
        """
        height, _, fewest_staged, fewest_left = self.mr
        is_staged = (rows >= fewest_staged) & (self.kernel == "staged")
        return (rows + height - fewest_left) // height * is_staged
