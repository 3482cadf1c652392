"""The structs that the GEMM kernels take."""

from typing import Any, NamedTuple

import numpy as np

from tilequant_kernels.cuda.intrinsics.portable import device, load
from tilequant_kernels.cuda.storage.layout import NO_WEIGHTS, PackedWeights
from tilequant_kernels.jit.casts import i64
from tilequant_kernels.jit.params import Address
from tilequant_kernels.planning.problem import INVALID


class StreamK(NamedTuple):
    """How thread blocks share the first `tiles` work tiles. `sm90/stream_k.py` explains.

    share, longer  each block takes `share` K blocks, and the first `longer` take one more
    partials       room for each block's sums and flags. It need not be cleared.
    salt           random bits for those flags
    """

    tiles: int = 0
    share: int = 0
    longer: int = 0
    partials: Address = 0
    salt: int = 0


class FusedParams(NamedTuple):
    """What the `Steps` read. Pitches are in elements, and `eps_bits` are a float64's."""

    norm: Address = 0
    gates: Address = 0
    residual: Address = 0
    gates_pitch: int = 0
    residual_pitch: int = 0
    eps_bits: int = 0
    gate: PackedWeights = NO_WEIGHTS


NOTHING_FUSED = FusedParams()


class GemmParams(NamedTuple):
    """`out = x @ weights + bias`. Pitches and strides are in elements, and `bias` may be null.

    kind, bias_kind  the float types of `x` and `out`, and of the bias, from `KINDS`
    n_blocks         the thread blocks that share an M block, side by side along N
    prescale         for transposed products: the bits of a power of two that suits every row
    row_info         `GroupTables`, `WarpRoutes` or `Im2col`, as the mode needs. For the 8-bit
                     kernel it is the address of the scales of `x`.

    The tensor-core kernels need rows of `x` in whole, aligned pieces of 16 bytes, padded with
    zeros, and dense rows of `out` in pairs. The wgmma kernel gets a tensor map as `x`.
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
    stream_k: StreamK
    weights: PackedWeights
    row_info: Any
    fused: FusedParams


class GroupTables(NamedTuple):
    """What `grouped/sort_rows.py` writes, all int64.

    total           how many M blocks there are
    order, sources  for each sorted position, its row of `out` and its row of `x`
    """

    total: Address
    m_blocks: Address
    order: Address
    sources: Address


class MBlock(NamedTuple):
    """Up to `block_m` rows of the result that share a matrix and a range of K.

    position, rows      where they start in the sorted order, and how many there are
    matrix              which of the stack; `PADDING` or `INVALID` sum nothing, and fill their rows
    n_start             where the result's first column lies on the weights' output axis
    k_start, k_stop     the range of the weights' other axis that is summed
    x_shift             index `i` on that axis meets column `i - x_shift` of `x`
    tma_row, tma_shift  the first row, and that shift, in the gathered `x` that the TMA reads

    Two kernels keep their rows' places elsewhere, and use `position` to find them: see
    `sm80/conv.py` and `sm80/warp_sort.py`.
    """

    position: int
    rows: int
    matrix: int
    n_start: int
    k_start: int
    k_stop: int
    x_shift: int
    tma_row: int
    tma_shift: int


M_BLOCK_BYTES = 8 * len(MBlock._fields)


def example_with(row_info: Any) -> GemmParams:
    structs = StreamK(), NO_WEIGHTS, row_info, NOTHING_FUSED
    return GemmParams._make([*[0] * (len(GemmParams._fields) - len(structs)), *structs])


class IndexTable(NamedTuple):
    """Routes or ends: integers of `size` bytes. The first axis has `stride` bytes."""

    address: Address = 0
    size: int = 8
    is_signed: int = 1
    stride: int = 0


class WarpRoutes(NamedTuple):
    """Routes of shape (M, `slots`) that the GEMM reads itself. `slot_stride` is in bytes.

    `pitch` counts the stored rows from one expert to the next.
    """

    table: IndexTable
    slot_stride: int
    slots: int
    routes_per_x_row: int
    experts: int
    pitch: int


@device
def table_entry(table: IndexTable, offset: int) -> int:
    """The integer `offset` bytes into the table. One too large for int64 is `INVALID`."""
    address, bits = table.address + offset, 8 * table.size
    if table.size == 8:
        value = load(np.int64, address)
        return value if value >= 0 or table.is_signed else INVALID
    if table.size == 4:
        value = i64(load(np.uint32, address))
    else:
        value = i64(load(np.uint16, address)) if table.size == 2 else i64(load(np.uint8, address))
    return value - (value >> bits - 1 << bits) * table.is_signed
