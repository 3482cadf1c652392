"""A search's epilogue, which keeps only the greatest merit among each tile's `TILE_N` vectors.

`out` is float32 [tiles, rows of `x`], so that a warp's stores are neighbours. `bias` holds the
vectors' terms. A query's own term is the same for all of them, and is left out.
The simulator runs this module too.
"""

from collections.abc import Callable

import numpy as np

from tilequant_kernels.cuda.intrinsics.portable import device, load
from tilequant_kernels.cuda.storage.layout import TILE_N
from tilequant_kernels.jit.params import Address

from .params import GemmParams

NO_MERIT = np.float32(np.nan)  # which `larger` passes over
_ZERO = np.float32(0)


def merit_maker(metric: str | None) -> Callable[..., tuple[np.float32, np.float32]]:
    """Make `as_merit(params, column, scale)`: the scale and the addend with which to `finish`."""
    is_cosine, is_l2 = metric == "cosine", metric == "l2"

    @device
    def as_merit(
        params: GemmParams, column: int, scale: np.float32
    ) -> tuple[np.float32, np.float32]:
        if column >= params.n:
            return scale, NO_MERIT
        if not (is_cosine or is_l2):
            return scale, _ZERO
        term = load(np.float32, params.bias + 4 * column)
        return (scale * term, _ZERO) if is_cosine else (scale + scale, -term)

    return as_merit


@device
def maximum_at(params: GemmParams, row: int, column: int) -> Address:
    return params.out + 4 * (column // TILE_N * params.out_pitch + row)
