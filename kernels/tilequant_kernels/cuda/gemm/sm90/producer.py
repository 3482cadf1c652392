"""The wgmma kernel's jobs, its ring of stages in shared memory, and the thread that fills it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numba import cuda

from tilequant_kernels.cuda.gemm.addressing import Addressing, banded
from tilequant_kernels.cuda.gemm.configs import FACTOR_BYTES, ManyRows, Stage
from tilequant_kernels.cuda.gemm.params import Product, Segment
from tilequant_kernels.cuda.intrinsics import instructions as op
from tilequant_kernels.cuda.intrinsics.portable import device
from tilequant_kernels.cuda.storage.layout import CHUNK, SLAB, TILE, Geometry
from tilequant_kernels.jit.casts import i64, u32
from tilequant_kernels.jit.unroll import unroll


class Ring(NamedTuple):
    """A place in the ring. Barriers flip `phase` each time round."""

    base: int
    slot: int
    phase: int


def ring_walker(stages: int, stage_bytes: int) -> tuple[Callable[..., Any], ...]:
    """Make `stage(ring)`, its barriers `full(ring)` and `empty(ring)`, and `advanced(ring)`."""
    barriers = stages * stage_bytes

    @device
    def advanced(ring: Ring) -> Ring:
        is_last = ring.slot == stages - 1
        return Ring(ring.base, u32(0 if is_last else ring.slot + 1), u32(ring.phase ^ is_last))

    return (
        device(lambda ring: u32(ring.base + ring.slot * stage_bytes)),
        device(lambda ring: u32(ring.base + barriers + 16 * ring.slot)),
        device(lambda ring: u32(ring.base + barriers + 16 * ring.slot + 8)),
        advanced,
    )


def job_finder(rows: Addressing, shape: ManyRows) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Make `count(job)`, and `locate(job, number)`: (segment, output, chunk, chunk limit).

    A cluster's blocks lie along the grid's y, and take a job's chunks in turn. That needs no
    division, which would delay the first copy.
    """
    segments, segment_at, outputs = rows.segments, rows.segment, shape.rows

    @device
    def locate(job: Product, number: int) -> tuple[Segment, int, int, int]:
        row, column = banded(u32(number), segments(job), u32(job.blocks_across))
        segment = segment_at(job, row)
        first = u32(segment.low // CHUNK + cuda.blockIdx.y)
        output = (segment.first & -TILE) + i64(column) * outputs
        return segment, output, first, u32((segment.high + CHUNK - 1) // CHUNK)

    return device(lambda job: u32(segments(job) * job.blocks_across)), locate


def producer(
    geometry: Geometry, rows: Addressing, shape: ManyRows, across: bool
) -> Callable[..., None]:
    """A stage holds slabs of the block's tiles, whichever way the product sums over them."""
    x_bytes, codes_at, slab_bytes, headers_at, factors_at, used, stage_bytes = Stage.of(
        geometry, shape
    )
    stage_of, full, empty, advanced = ring_walker(shape.stages, stage_bytes)
    (count, locate), has_factors, boxes = job_finder(rows, shape), shape.has_factors, shape.boxes
    code_bytes, header_bytes = geometry.code_bytes, geometry.header_bytes
    slabs, depth, parts = shape.slabs, shape.depth, CHUNK // shape.depth

    @device
    def copy_weights(job: Product, stage: int, barrier: int, part: int, tile: int) -> None:
        weights, chunk = job.weights, part // parts
        for half in unroll(slabs):
            # A last chunk of one slab reads it twice, and the second copy counts for nothing.
            slab = min(slabs * part + half, weights.slabs - 1)
            codes = weights.codes + (slab * weights.tiles + tile) * code_bytes
            op.copy_bulk(stage + codes_at + half * slab_bytes, codes, slab_bytes, barrier)
        if header_bytes:
            headers = weights.headers + (chunk * weights.tiles + tile) * header_bytes
            op.copy_bulk(stage + headers_at, headers, factors_at - headers_at, barrier)
        if has_factors:
            op.copy_bulk(
                stage + factors_at, weights.factors + 8 * TILE * tile, FACTOR_BYTES, barrier
            )

    @device
    def fill(job: Product, ring: Ring, segment: Segment, output: int, step: int) -> None:
        stage, barrier = stage_of(ring), full(ring)
        op.barrier_wait(empty(ring), ring.phase ^ 1)
        op.barrier_expect(barrier, used)
        left, top = (output, step * depth) if across else (step * depth, output)
        copy_weights(job, stage, barrier, left // depth, top // TILE)
        op.wait_for_previous_kernel()  # it may be writing `x`, but never the weights
        for half in unroll(boxes):
            column = (step * boxes + half) * SLAB - segment.origin  # counted in 16 bits
            op.copy_box(stage + half * x_bytes, op.tensor_map(), column, segment.x_row, barrier)

    @device
    def produce(job: Product, ring: Ring) -> None:
        number, jobs = u32(cuda.blockIdx.x), count(job)
        while number < jobs:
            segment, output, chunk, limit = locate(job, number)
            number = u32(number + cuda.gridDim.x)
            while chunk < limit:
                for part in unroll(parts):
                    fill(job, ring, segment, output, i64(chunk) * parts + part)
                    ring = advanced(ring)
                chunk = u32(chunk + job.splits)

    return produce
