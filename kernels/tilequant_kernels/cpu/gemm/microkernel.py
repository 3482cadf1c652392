"""What the loop nests ask of a family of micro-kernels."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.cpu.intrinsics.isa import Isa
from tilequant_kernels.cpu.intrinsics.njit import inline
from tilequant_kernels.cpu.intrinsics.primitives import Tile
from tilequant_kernels.cpu.storage.layout import PackedWeights
from tilequant_kernels.jit.params import Address

from .pack_x import XBlock


class MicroKernels(Protocol):
    """The micro-kernels for one type of `x`: MR rows of it times one weight panel, over some of K.

    Each gives a register tile of float32 sums. `x_blocks` points at its first row in a panel of
    `x`, and `step_bytes` is that panel's stride along K. In a stage, each step of 32 columns takes
    `step_lines` lines of NR 32-bit lanes. `mr` is the height of the staged micro-kernel.
    """

    scheme: Scheme
    isa: Isa
    mr: int
    x_block: XBlock
    step_lines: int

    def fused(self, mr: int) -> Callable[..., Tile]:
        """`tile(weights, panel, start, stop, x_blocks, step_bytes)` decodes as it multiplies."""

    def stager(self) -> Callable[..., None]:
        """`fill(weights, panel, first, steps, stage)` decodes some steps of a panel."""

    def staged(self, look_ahead: Callable[..., None]) -> Callable[..., Tile]:
        """`tile(stage, steps, x_blocks, step_bytes, share)` multiplies a panel of `x` by a stage.

        Past a short panel it reads whatever blocks follow, into sums that are never stored.
        """


class PrefetchShare(NamedTuple):
    """The steps of a weight panel that one call of the staged micro-kernel prefetches from.

    The panels of `x` take turns, so that the next stages' weights arrive while this one is
    multiplied.
    """

    weights: PackedWeights
    panel: int
    first: int
    limit: int
    stride: int


def prefetching(tile: Callable[..., Tile], look_ahead: Callable[..., None]) -> Callable:
    """The staged `tile`, taking a `PrefetchShare` too, and prefetching all of it at the start."""

    @inline
    def fetch_and_multiply(
        stage: Address, steps: int, x_blocks: Address, step_bytes: int, share: PrefetchShare
    ) -> Tile:
        for step in range(share.first, share.limit, share.stride):
            look_ahead(share.weights, share.panel, step)
        return tile(stage, steps, x_blocks, step_bytes)

    return fetch_and_multiply
