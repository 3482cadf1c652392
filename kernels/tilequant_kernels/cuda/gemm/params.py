"""The structs that the GEMM kernels take."""

from typing import Any, NamedTuple

import numpy as np

from tilequant_kernels.cuda.intrinsics.portable import device, load
from tilequant_kernels.cuda.storage.layout import NO_WEIGHTS, PackedWeights
from tilequant_kernels.jit.casts import i64
from tilequant_kernels.jit.params import Address
from tilequant_kernels.planning.problem import INVALID


class GemmParams(NamedTuple):
    """`out = x @ weights + bias`. Pitches and strides are in elements, and `bias` may be null.

    blocks_across  the blocks of threads that share a segment, side by side along N
    normaliser     the bits of a power of two that brings every weight within one
    rows           a `GroupTables` or a `Im2col`, if the mode has one; or the scales of a
    rounded `x`

    The tensor-core kernels need rows of `x` in whole, aligned pieces of 16 bytes, padded with
    zeros, and dense rows of `out` in pieces of 4. The wgmma kernel gets a tensor map as `x`.
    """

    x: Address
    x_pitch: int
    out: Address
    out_pitch: int
    bias: Address
    bias_stride: int
    bias_pitch: int
    bias_kind: int
    kind: int
    m: int
    n: int
    k: int
    n_blocks: int
    split_k: int
    prescale: int
    weights: PackedWeights
    rows: Any


class GroupTables(NamedTuple):
    """int64 arrays: the count of segments, the segments, and each position's two rows."""

    total: Address
    m_blocks: Address
    order: Address
    sources: Address


class MBlock(NamedTuple):
    """`rows` rows, from `position` in the product's order.

    matrix         which of the stack; `PADDING` or `INVALID` sum nothing, and fill their rows
    first          where the result's first column lies on the weights' output axis
    low, high      the range of the weights' other axis that is summed
    shift          that axis's index, less the column of `x` that it meets
    x_row, origin  the first row, and the shift, in the array that the copy engine reads
    """

    position: int
    rows: int
    matrix: int
    first: int
    low: int
    high: int
    shift: int
    x_row: int
    origin: int


M_BLOCK_BYTES = 8 * len(MBlock._fields)


def example_with(rows: Any) -> GemmParams:
    return GemmParams._make([*[0] * (len(GemmParams._fields) - 2), NO_WEIGHTS, rows])


class IndexTable(NamedTuple):
    """Routes or ends: integers of `size` bytes. The first axis has `stride` bytes."""

    address: Address = 0
    size: int = 8
    is_signed: int = 1
    stride: int = 0


class WarpRoutes(NamedTuple):
    """Routes that the product reads itself. `sharing` of them in a row read one row of `x`."""

    table: IndexTable
    slot_stride: int
    slots: int
    sharing: int
    experts: int


@device
def table_entry(table: IndexTable, offset: int) -> int:
    address, bits = table.address + offset, 8 * table.size
    if table.size == 8:
        value = load(np.int64, address)
        return value if value >= 0 or table.is_signed else INVALID
    if table.size == 4:
        value = i64(load(np.uint32, address))
    else:
        value = i64(load(np.uint16, address)) if table.size == 2 else i64(load(np.uint8, address))
    return value - (value >> bits - 1 << bits) * table.is_signed
