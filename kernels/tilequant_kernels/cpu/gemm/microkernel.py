"""What the loop nests ask of a family of micro-kernels."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.cpu.intrinsics.isa import Isa, MrChoices
from tilequant_kernels.cpu.intrinsics.njit import inline
from tilequant_kernels.cpu.intrinsics.primitives import Tile
from tilequant_kernels.cpu.storage.layout import PackedWeights
from tilequant_kernels.jit.params import Address

from .pack_x import XBlock


class MicroKernels(Protocol):
    """The register tiles for one kind of activations: some rows of `x` times one panel, over K.

    A tile gives float32 sums. `x_blocks` points at its first row in a strip, and `step_bytes` is
    the strip's stride along K. A staged step is `step_lines` lines, each of NR 32-bit lanes.
    """

    scheme: Scheme
    isa: Isa
    mr_choices: MrChoices
    x_block: XBlock
    step_lines: int

    def fused(self, height: int) -> Callable[..., Tile]:
        """`tile(weights, panel, start, stop, x_blocks, step_bytes)` decodes as it multiplies."""

    def stager(self) -> Callable[..., None]:
        """`fill(weights, panel, first, steps, stage)` decodes some steps of a panel."""

    def staged(self, look_ahead: Callable[..., None]) -> Callable[..., Tile]:
        """`tile(stage, steps, x_blocks, step_bytes, share)` multiplies a strip by a stage.

        Past a short strip it reads whatever records follow, into sums that are never stored.
        """


class PrefetchShare(NamedTuple):
    """The steps of a panel that one staged tile looks ahead from. The strips share the fetching."""

    weights: PackedWeights
    panel: int
    first: int
    limit: int
    stride: int


def prefetching(tile: Callable[..., Tile], look_ahead: Callable[..., None]) -> Callable:
    """The staged `tile`, taking a `PrefetchShare` too, and asking for all of it at once."""

    @inline
    def fetch_and_multiply(
        stage: Address, steps: int, x_blocks: Address, step_bytes: int, share: PrefetchShare
    ) -> Tile:
        for step in range(share.first, share.limit, share.stride):
            look_ahead(share.weights, share.panel, step)
        return tile(stage, steps, x_blocks, step_bytes)

    return fetch_and_multiply
