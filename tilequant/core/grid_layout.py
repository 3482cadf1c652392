"""The blocks of GGML's IQ1 to IQ3 types, to and from one scalar code for each value.

Such a block names each run of 4 or 8 values by its index in a fixed grid, and has signs beside
the indices. Following an index costs a gather, so kernels get the runs spelt out instead:

    code = the value's rank among the grid's numbers, with its top bit flipped by its sign

Every run of a grid is different, so the index can be found again, and nothing is lost.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilequant_kernels.codec.packing import pack_codes
from tilequant_kernels.jit.compiler_thread import imported
from tilequant_kernels.layout.bit_maps import BitMap, Origins, constant, entry_bits, widened, xor
from tilequant_kernels.layout.blocks import BlockLayout

_STORED_DTYPES = tuple(map(np.dtype, ("u2", "u1", "u1", "u2")))


class _Grid(NamedTuple):
    runs: np.ndarray  # by index: a run's ranks, a byte each, viewed as one integer
    indices: np.ndarray  # by `_keys` of those ranks


def _keys(ranks: np.ndarray, run: int) -> np.ndarray:
    """Each run of ranks, squeezed into 16 bits."""
    return pack_codes(ranks, 16 // run).view("<u2")


@functools.cache
def _grid_of(ggml_type: str) -> _Grid:
    owner = getattr(imported("gguf.quants"), ggml_type)
    owner.init_grid()
    count, run = owner.grid_shape
    ranks = np.searchsorted(owner.grid_map, owner.grid.reshape(-1)).astype(np.uint8)
    indices = np.zeros(1 << 16, np.uint16)
    indices[_keys(ranks, run)] = np.arange(count)
    return _Grid(ranks.view(f"u{run}"), indices)


@functools.cache
def _flips(sign_bits: int, top_bit: int) -> np.ndarray:
    """By the number in a sign field: what to XOR eight codes with, viewed as one integer."""
    numbers = np.arange(1 << sign_bits, dtype=np.uint8)
    if sign_bits == 1:
        numbers *= 0xFF
    elif sign_bits == 7:
        numbers |= np.bitwise_count(numbers) << 7
    return (np.unpackbits(numbers, bitorder="little") * np.uint8(top_bit)).view(np.uint64)


@dataclass(frozen=True)
class GridLayout(BlockLayout):
    """`places` and `counts` are of the indices, the signs, the sub-scales and the float16.

    ggml_type   names the grid in the gguf package
    top_bit     of a code
    sign_bits   for eight values: one each; seven, and an eighth that makes their parity even; or
                one that they share
    folds_sign  whether a sign is instead shared by a sub-block, and also negates its sub-scale,
                which is then held as `8 + s` or as `7 - s`
    """

    ggml_type: str
    top_bit: int
    sign_bits: int
    folds_sign: bool = False

    def _flips_of(self, signs: np.ndarray) -> np.ndarray:
        flips = _flips(self.sign_bits, self.top_bit).take(signs)
        return flips.repeat(self.values // 8 // self.counts[1], axis=1).view(np.uint8)

    def _ranks_of(self, indices: np.ndarray) -> np.ndarray:
        return _grid_of(self.ggml_type).runs.take(indices).view(np.uint8)

    def split(self, rows: np.ndarray, dtypes: Sequence[np.dtype]) -> list[np.ndarray]:
        indices, signs, sub_scales, scales = super().split(rows, _STORED_DTYPES)
        if self.folds_sign:
            sub_scales = np.where(signs, 7 - sub_scales, 8 + sub_scales)
        return [self._ranks_of(indices) ^ self._flips_of(signs), sub_scales, scales]

    def _trace(self) -> BitMap:
        indices, signs, sub_scales, scales = super()._trace().arrays.values()
        run, bits = self.values // self.counts[0], self.top_bit.bit_length()
        ranks = _grid_of(self.ggml_type).runs.view(np.uint8).reshape(-1, run)
        # An entry has its ranks as a strand would: four to a byte each, in bit planes. Then one
        # move carries all of a plane's bits there.
        at, bit = np.arange(run)[:, None], np.arange(bits)
        width = np.where(bit < bits & ~1, bits & ~1, 1)
        places = at % 4 * 8 + at // 4 * width + np.where(width == 1, 2 * bit, bit)
        table = ((ranks[..., None] >> bit & 1) << places).sum(axis=(1, 2), dtype=np.uint32)
        index, at = np.divmod(np.arange(self.values)[:, None], run)
        looked_up = entry_bits(index, places[at[:, 0]])[None]
        codes = xor(looked_up, widened(self._sign_origins(signs), bits, low=bits - 1))
        if self.folds_sign:  # 7 - s is 8 + s with every bit flipped
            eight = constant(8, self.counts[2], 4)
            sub_scales = xor(widened(sub_scales, 4), eight, signs.repeat(4, axis=2))
        return BitMap(8 * self.nbytes, dict(enumerate([codes, sub_scales, scales])), indices, table)

    def _sign_origins(self, signs: Origins) -> Origins:
        """One bit for each value."""
        if self.sign_bits == 7:
            signs = xor(widened(signs, 8), widened(signs.T, 8, low=7))
        each = signs.reshape(len(signs), -1, 1)
        return each.repeat(self.values // each.shape[1], axis=1)

    def join(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        return super().join(self._stored_fields(*arrays))

    def require_held(self, arrays: Sequence[np.ndarray]) -> None:
        self._stored_fields(*arrays)

    def _stored_fields(self, codes: np.ndarray, *scale_codes: np.ndarray) -> list[np.ndarray]:
        (sub_scales, scales), run = scale_codes, self.values // self.counts[0]
        if self.folds_sign:
            signs = (sub_scales < 8).view(np.uint8)
            sub_scales = np.where(signs, 7 - sub_scales, sub_scales - 8)
        else:
            signs = np.packbits(codes & self.top_bit, axis=1, bitorder="little")
            signs &= (1 << self.sign_bits) - 1
        ranks = codes ^ self._flips_of(signs)
        indices = _grid_of(self.ggml_type).indices.take(_keys(ranks, run))
        if (is_off := self._ranks_of(indices) != ranks).any():
            first = is_off.argmax() // 8 * 8
            raise ValueError(
                f"cannot hold the codes {codes.flat[first : first + 8].tolist()}, from column "
                f"{first % codes.shape[1]}: they are not on its grid, or not with those signs. "
                "A Format with the same codebook holds any codes."
            )
        return [indices, signs, sub_scales, scales]
