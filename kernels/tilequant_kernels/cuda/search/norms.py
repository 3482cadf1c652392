"""The terms that cosine and l2 need of each vector's norm, and of each query's."""

from typing import NamedTuple

import numpy as np
from numba import cuda

from tilequant_kernels.cuda.intrinsics.portable import FLOAT32, load_float, store
from tilequant_kernels.cuda.runtime.current import runtime
from tilequant_kernels.cuda.runtime.kernel import Kernel
from tilequant_kernels.cuda.runtime.workspace import Scratch, Workspace
from tilequant_kernels.cuda.storage import pack
from tilequant_kernels.cuda.storage.dense_io import WARPS, Dense
from tilequant_kernels.cuda.storage.layout import TILE_N, WARP, rows_of
from tilequant_kernels.cuda.storage.matrix import DeviceMatrix
from tilequant_kernels.jit.casts import i64
from tilequant_kernels.jit.params import Address
from tilequant_kernels.layout.counting import ceil_div, round_up
from tilequant_kernels.layout.target import Device
from tilequant_kernels.planning.search import METRICS

from .select import term_of

BAND_VALUES = 4 << 20  # decoded at once for their norms, which then find them in L2


class TermParams(NamedTuple):
    """`vectors` are rows of floats of a `kind`, `pitch` elements apart."""

    metric: int = 0
    columns: int = 0
    pitch: int = 0
    kind: int = 0
    vectors: Address = 0
    terms: Address = 0


def find_terms(gpu: Device) -> Kernel:
    """A warp takes a row. It sums in float64, where no square overflows or underflows."""

    def kernel(params: TermParams) -> None:
        lane, row, squares = i64(cuda.threadIdx.x), i64(cuda.blockIdx.x), np.float64(0)
        sums = cuda.shared.array(WARP, np.float64)
        for column in range(lane, params.columns, WARP):
            value = load_float(params.vectors, row * params.pitch + column, params.kind)
            squares += np.float64(value) * np.float64(value)
        sums[lane] = squares
        cuda.syncthreads()
        if lane == 0:
            for other in range(1, WARP):
                squares += sums[other]
            store(term_of(params.metric, squares), params.terms + 4 * row)

    return Kernel(kernel, TermParams(), WARP)


def row_terms(matrix: DeviceMatrix, metric: int, space: Workspace) -> Address:
    """It decodes only the rows that no search has met, and waits, since any stream may follow."""
    kept, gpu = matrix.row_terms, matrix.gpu
    if (known := kept.known.get(metric, 0)) >= matrix.rows:
        return kept.memory[metric].address
    if runtime.is_capturing(space.stream):
        raise ValueError(
            f"topk: {METRICS[metric]} needs the vectors' norms, which a graph cannot keep. Make "
            "this call once before capturing it."
        )
    if metric not in kept.memory:
        kept.memory.setdefault(metric, runtime.allocate(4 * kept.capacity, unset=4 * kept.capacity))
    terms, start = kept.memory[metric].address, known // TILE_N * TILE_N
    height = min(matrix.rows - start, round_up(1 + BAND_VALUES // (matrix.columns + 1), TILE_N))
    decode = runtime.launcher(gpu, pack.read_values, matrix.scheme, FLOAT32)
    with Scratch(space) as scratch:
        vectors = scratch.take(4 * height * matrix.columns)
        for first in range(start, matrix.rows, height):
            band = rows_of(matrix.packed, matrix.scheme, first, min(height, matrix.rows - first))
            decode(
                pack.DequantizeParams(band, Dense(vectors, band.rows, band.columns)),
                ceil_div(ceil_div(band.rows, TILE_N) * band.k_tiles, WARPS),
                space.stream,
            )
            params = TermParams(
                metric, band.columns, band.columns, FLOAT32, vectors, terms + 4 * first
            )
            runtime.launcher(gpu, find_terms)(params, band.rows, space.stream)
    runtime.synchronize(space.stream)
    kept.known[metric] = matrix.rows
    return terms
