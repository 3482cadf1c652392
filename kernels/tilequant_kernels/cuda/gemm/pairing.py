"""How a tensor-core kernel multiplies by weights and by their gate at once.

Each MMA then takes eight rows of the gate, in lanes 0 to 15, and the same eight of the weights, in
lanes 16 to 31. So two MMAs share a stored tile of each:

    lanes    first MMA           second MMA
    0-15     gate, rows 0-7      gate, rows 8-15
    16-31    weights, rows 0-7   weights, rows 8-15

Only the lanes' addresses change. The mainloop is that of a matrix twice as tall, and in the
epilogue one shuffle brings each sum to its gate.
"""

from collections.abc import Callable
from typing import NamedTuple

from numba import cuda

from tilequant_kernels.cuda.intrinsics.portable import device
from tilequant_kernels.cuda.storage.layout import TILE_N, WARP, PackedWeights

from .configs import Variant
from .params import GemmParams

HALF_WARP = WARP // 2


class Pairing(NamedTuple):
    """Device functions. `n_tile` counts MMAs along N, from one that starts a stored tile.

    weights(params)        the matrix that this lane reads
    strand(n_tile, lane)   how many stored tiles further it reads, and as which lane
    output(first stored tile, n_tile, lane)   the first of its two rows
    """

    weights: Callable[[GemmParams], PackedWeights]
    strand: Callable[[int, int], tuple[int, int]]
    output: Callable[[int, int, int], int]


@device
def holds_gate() -> bool:
    return cuda.threadIdx.x & HALF_WARP == 0


@device
def _gate_or_weights(params: GemmParams) -> PackedWeights:
    return params.fused.gate if holds_gate() else params.weights


@device
def _half_tile(n_tile: int, lane: int) -> tuple[int, int]:
    return n_tile >> 1, lane & HALF_WARP - 1 | HALF_WARP * (n_tile & 1)


def _pairing(weights: Callable, strand: Callable) -> Pairing:
    @device
    def output(first: int, n_tile: int, lane: int) -> int:
        further, as_lane = strand(n_tile, lane)
        return (first + further) * TILE_N + 2 * (as_lane >> 2)

    return Pairing(weights, strand, output)


UNPAIRED = _pairing(device(lambda params: params.weights), device(lambda at, lane: (at, lane)))
_PAIRED = _pairing(_gate_or_weights, _half_tile)


def pairing(variant: Variant) -> Pairing:
    return _PAIRED if variant.steps.is_paired else UNPAIRED
