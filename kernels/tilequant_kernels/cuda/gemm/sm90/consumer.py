"""How a team of the wgmma kernel turns a job's stages into sums."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.cuda.gemm.accumulators import NO_SUMS, OCTET, Floats, normalisers_of
from tilequant_kernels.cuda.gemm.configs import ManyRows, Stage, Variant
from tilequant_kernels.cuda.gemm.dequant.fragments import Fragment
from tilequant_kernels.cuda.gemm.dequant.to_8bit import ByteWeights, byte_weights
from tilequant_kernels.cuda.gemm.dequant.to_half import weights_across, weights_along
from tilequant_kernels.cuda.intrinsics import instructions as op
from tilequant_kernels.cuda.intrinsics.instructions import Halves
from tilequant_kernels.cuda.intrinsics.portable import device, fma, ops_for, registers
from tilequant_kernels.cuda.intrinsics.ptx import contents
from tilequant_kernels.cuda.storage.layout import CHUNK, PAIRS, SLAB, STEP, TILE, WARP, Geometry
from tilequant_kernels.jit.casts import i32, u32
from tilequant_kernels.jit.unroll import unroll

from .producer import Ring, ring_walker

SWIZZLED = 1 << 62 | 64 << 32  # describes rows of 128 swizzled bytes, less the address
FIRST_TURN = 2  # of the block's numbered barriers; the second team's follows
PASS_TOKENS = 128  # of one 8-bit wgmma, whose sums wait in registers beside the totals


class Consumer(NamedTuple):
    """Its sums are `unit` times too small, and carry their normalisers if `is_normalised`.

    normalisers(job, output)                         once for each job
    consume(ring, chunks, normalisers, warp, lane)   gives the next place in the ring, and the sums
    """

    normalisers: Callable[..., Any]
    consume: Callable[..., tuple[Ring, Floats]]
    unit: float
    is_normalised: bool


def consumer(capability: int, scheme: Scheme, variant: Variant, shape: ManyRows) -> Consumer:
    geometry, halves = Geometry.of(scheme), op.halves_of(variant.dtype)
    stage = Stage.of(geometry, shape)
    if shape.rounding:
        narrow = byte_weights(capability, scheme, variant.field, shape.rounding)
        consume = _byte_consumer(stage, _strand_loader(geometry, stage), narrow, shape)
        return Consumer(device(lambda job, output: 0), consume, narrow.unit, is_normalised=False)
    weights_of, feeder_of = (
        (weights_across, _feeder_across) if variant.across else (weights_along, _feeder_along)
    )
    fragment, unit, is_normalised = weights_of(capability, scheme, variant.field, halves)
    feeder = feeder_of(geometry, stage, fragment)
    return Consumer(
        feeder.normalisers, _half_consumer(stage, feeder, halves, shape), unit, is_normalised
    )


class _Feeder(NamedTuple):
    """How a warp turns a stage into wgmma's A operands.

    normalisers(job, output)                    once for each job
    load(stage, warp, lane)                     once for each stage
    fragment(loaded, step, normalisers)
    """

    normalisers: Callable[..., Any]
    load: Callable[..., Any]
    fragment: Callable[..., Fragment]


def _strand_loader(geometry: Geometry, stage: Stage) -> Callable[..., tuple]:
    """Each warp takes one tile, and reads its own strands and its header."""
    load_strand = op.words_loader("shared", geometry.bits, WARP)
    load_header = op.words_loader("shared", geometry.header_words, PAIRS)
    code_bytes, header_bytes = geometry.code_bytes, geometry.header_bytes
    _, codes_at, slab_bytes, headers_at, *_ = stage
    last_slab = headers_at - codes_at - slab_bytes

    @device
    def load(stage: int, warp: int, lane: int) -> tuple:
        codes = stage + codes_at + warp * code_bytes
        first = load_strand(codes, lane, True)
        header = load_header(stage + headers_at + warp * header_bytes, lane >> 2, True)
        return first, load_strand(codes + last_slab, lane, True) if last_slab else first, header

    return load


def _feeder_along(geometry: Geometry, stage: Stage, fragment_of: Callable) -> _Feeder:
    @device
    def fragment(loaded: tuple, step: int, normalisers: Floats) -> Fragment:
        first, second, header = loaded
        strand = registers(first if step < SLAB // STEP else second)
        return fragment_of(strand, registers(header), step, normalisers)

    return _Feeder(normalisers_of, _strand_loader(geometry, stage), fragment)


def _feeder_across(geometry: Geometry, stage: Stage, fragment_of: Callable) -> _Feeder:
    """Each warp takes 16 columns, and each step is one tile."""
    code_bytes = geometry.code_bytes
    header_bytes = geometry.header_bytes
    from_bits = ops_for(0).from_bits
    _, codes_at, slab_bytes, headers_at, factors_at, *_ = stage

    @device
    def fragment(loaded: tuple, step: int, normaliser: np.float32) -> Fragment:
        stage, warp, lane = loaded
        codes = stage + codes_at + (warp >> 2) * slab_bytes + step * code_bytes
        tile = codes, stage + headers_at + step * header_bytes, stage + factors_at + step * 8 * TILE
        return fragment_of(tile, STEP * (warp & 7), lane, normaliser)

    normaliser = device(lambda job, output: from_bits(job.normaliser))
    return _Feeder(normaliser, device(lambda stage, warp, lane: (stage, warp, lane)), fragment)


@device
def _descriptor(stage: int, offset: int) -> int:
    """Tells wgmma where `x` is, in units of 16 bytes. Shifted apart, the offset is a constant."""
    return SWIZZLED | u32((stage >> 4) + (offset >> 4))


def _half_consumer(
    stage: Stage, feeder: _Feeder, halves: Halves, shape: ManyRows
) -> Callable[..., Any]:
    """Scales are in the fragments, so the sums stay with the tensor cores until the job ends."""
    stage_of, full, empty, advanced = ring_walker(shape.stages, stage.nbytes)
    (_, load, fragment_of), x_bytes, lag = feeder, stage.x_bytes, shape.lag
    multiply = op.wgmma(halves, shape.tokens)
    keep_going = op.wgmma_waiter(lag)
    drain = op.wgmma_waiter(0)
    pin_fragment, pin_sums = op.pinner("rrrr"), op.pinner("f" * (shape.tokens // 2))
    no_sums = NO_SUMS * (shape.tokens // OCTET)
    steps, parts = shape.depth // STEP, CHUNK // shape.depth

    @device
    def consume(
        ring: Ring, chunks: int, normalisers: Any, warp: int, lane: int
    ) -> tuple[Ring, Floats]:
        sums, previous = no_sums, empty(ring)
        for chunk in range(i32(chunks)):
            for part in unroll(parts):
                stage = stage_of(ring)
                op.barrier_wait(full(ring), ring.phase)
                loaded = load(stage, warp, lane)
                # Each step is a group of its own: longer groups ran up to 2.2 times slower.
                for step in unroll(steps):
                    fragment = pin_fragment(fragment_of(loaded, part * steps + step, normalisers))
                    box, column = step * STEP // SLAB, step * STEP % SLAB
                    x = _descriptor(stage, box * x_bytes + 2 * column)
                    op.wgmma_fence()
                    sums = multiply(sums, fragment, x)
                    keep_going()
                    if step == lag - 1:  # nothing reads the previous stage any more
                        op.barrier_arrive_if(previous, chunk > 0 or part > 0)
                previous, ring = empty(ring), advanced(ring)
        drain()
        op.barrier_arrive_if(previous, chunks > 0)
        return ring, pin_sums(sums)

    return consume


@device
def begin_turns(warp: int) -> None:
    """Once for all of a block's jobs. Between two of them, a turn could be given twice over."""
    if warp >> 2:
        op.give_turn(FIRST_TURN)


@device
def end_turns(warp: int) -> None:
    if not warp >> 2:
        op.take_turn(FIRST_TURN)


def _byte_consumer(
    stage: Stage, load: Callable[..., tuple], weights: ByteWeights, shape: ManyRows
) -> Callable[..., Any]:
    """Each chunk's sums are scaled into float32 totals, while the other team has the cores.

    The teams take strict turns: left alone, they fall into step and scale at the same time.
    FP8 sums must leave the cores that often anyway, since those keep only some 14 bits.
    """
    stage_of, full, empty, advanced = ring_walker(shape.stages, stage.nbytes)
    tokens, (prepare, rows_of, _, name) = min(shape.tokens, PASS_TOKENS), weights
    multiply, passes, count = op.byte_wgmma(name, tokens), shape.tokens // tokens, tokens // 2
    widen = ops_for(0).to_float if name == "s8" else device(lambda sum: sum)
    no_totals, no_bytes = NO_SUMS * (shape.tokens // OCTET), (u32(0),) * (2 * CHUNK // STEP)

    @device
    def decoded(loaded: tuple) -> tuple[Any, Floats]:
        first, second, words = loaded
        header, fragments = registers(words), registers(no_bytes)
        scales, terms = prepare(header)
        for step in unroll(CHUNK // STEP):
            strand = registers(first if step < SLAB // STEP else second)
            fragments[2 * step], fragments[2 * step + 1] = rows_of(strand, header, step, terms)
        return contents(fragments, no_bytes), scales

    @device
    def consume(ring: Ring, chunks: int, _: int, warp: int, lane: int) -> tuple[Ring, Floats]:
        totals, turn = registers(no_totals), FIRST_TURN + (warp >> 2)
        for _chunk in range(i32(chunks)):
            stage = stage_of(ring)
            op.barrier_wait(full(ring), ring.phase)
            fragments, scales = decoded(load(stage, warp, lane))
            for part in unroll(passes):
                x = _descriptor(stage, part * tokens * CHUNK)
                sums = registers(multiply(fragments, x, turn, turn ^ 1))
                op.barrier_arrive_if(empty(ring), part == passes - 1)
                for at in unroll(count):
                    scale = scales[1] if at & 2 else scales[0]
                    totals[part * count + at] = fma(
                        widen(sums[at]), scale, totals[part * count + at]
                    )
            ring = advanced(ring)
        return ring, contents(totals, no_totals)

    return consume
