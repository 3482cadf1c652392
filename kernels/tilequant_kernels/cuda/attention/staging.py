"""A decoded tile of keys and values in shared memory, where every warp can use it.

    | keys' levels: a fragment for each step | values: likewise | factors | each group's scales |

A lane stores and loads its own 16 bytes of each fragment. The rest is the same for a whole quad.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numba import cuda

from tilequant_kernels.cuda.intrinsics import instructions as op
from tilequant_kernels.cuda.intrinsics.portable import device
from tilequant_kernels.cuda.storage.layout import ROW_PAIRS, WARP
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.counting import ceil_div

from .planning import Config
from .tiles import KeyDecoder, ValueDecoder

FRAGMENT_BYTES, SCALES_BYTES = 16 * WARP, 16 * ROW_PAIRS


class TileStager(NamedTuple):
    """`put(address, keys' tile, values' tile, the keys' and then the values' factors)`.

    `factors` and the `decoders` take that address for a tile.
    """

    put: Callable[..., None]
    factors: Callable[[int], op.Floats]
    decoders: tuple[KeyDecoder, ValueDecoder]
    nbytes: int


def tile_stager(config: Config, keys: KeyDecoder, values: ValueDecoder) -> TileStager:
    steps, groups = config.steps, ceil_div(config.steps, keys.group_steps)
    levels_of, scales_of, fragment_of = keys.levels, keys.scales, values.fragment

    @device
    def fragment_at(tile: int, index: int) -> int:
        return tile + 16 * (cuda.threadIdx.x & 31) + index * FRAGMENT_BYTES

    @device
    def scales_at(tile: int, index: int) -> int:
        return (
            tile
            + 16 * (cuda.threadIdx.x >> 2 & 7)
            + 2 * steps * FRAGMENT_BYTES
            + index * SCALES_BYTES
        )

    @device
    def put(tile: int, key_tile: Any, value_tile: Any, factors: op.Floats) -> None:
        for step in unroll(steps):
            op.store_shared_words(fragment_at(tile, step), levels_of(key_tile, step))
            op.store_shared_words(fragment_at(tile, steps + step), fragment_of(value_tile, step))
        for index in unroll(1 + groups):
            four = scales_of(key_tile, index - 1) if index else factors
            if cuda.threadIdx.x & 3 == 0:
                op.store_shared_four(scales_at(tile, index), four)

    fragment = device(lambda tile, index: op.load_shared_words(fragment_at(tile, index)))
    scales = device(lambda tile, group: op.load_shared_four(scales_at(tile, 1 + group)))
    decoders = (
        keys._replace(levels=fragment, scales=scales),
        values._replace(fragment=device(lambda tile, step: fragment(tile, steps + step))),
    )
    nbytes = 2 * steps * FRAGMENT_BYTES + (1 + groups) * SCALES_BYTES
    return TileStager(put, device(lambda tile: scales(tile, -1)), decoders, nbytes)
