"""Finishing a tensor-core product: outer scales, bias, rounding, and the store.

A lane's four sums are for two neighbouring tokens of one output, then of the next output.
`output` counts along the weights' axis, and is always even.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from tilequant_kernels.cuda.intrinsics.instructions import (
    Floats,
    Halves,
    inverse,
    load_four,
    load_shared_four,
    load_two,
    store_half_if,
    store_shared_four,
    store_word_if,
)
from tilequant_kernels.cuda.intrinsics.portable import device, fma, ops_for, registers
from tilequant_kernels.cuda.storage.layout import TILE, WARP
from tilequant_kernels.jit.casts import i32
from tilequant_kernels.jit.unroll import unroll

from .addressing import Addressing, bias_of
from .configs import Variant
from .params import Product, Segment

NO_SUMS = (np.float32(0),) * 4
OCTET = 8  # the tokens of one MMA


@device
def added(a: Floats, b: Floats) -> Floats:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]


@device
def normalisers_of(job: Product, output: int) -> Floats:
    factors = load_four(job.weights.factors + 8 * output)
    return factors[1], factors[3]


class Writer(NamedTuple):
    """Device functions.

    prepare(job, segment, token, output)     gives a lane's `place`
    write(job, segment, place, octet, sums)
    """

    prepare: Callable[..., Any]
    write: Callable[..., None]


def sums_writer(
    variant: Variant, rows: Addressing, halves: Halves, unit: float, is_normalised: bool
) -> Writer:
    """Sums are `unit` times too small, and carry their normalisers if `is_normalised`."""
    pack, target_of, across, gain = halves.pack, rows.target, variant.across, np.float32(unit)
    from_bits, zero = ops_for(0).from_bits, np.float32(0)

    @device
    def terms(job: Product, segment: Segment, output: int) -> tuple[Floats, Floats]:
        column = output - segment.first
        biases = bias_of(job, segment, column), bias_of(job, segment, column + 1)
        if across:
            scale = inverse(from_bits(job.normaliser)) * gain
            return (scale, scale), biases
        upper, upper_normaliser, lower, lower_normaliser = load_four(
            job.weights.factors + 8 * output
        )
        if is_normalised:
            upper, lower = upper * inverse(upper_normaliser), lower * inverse(lower_normaliser)
        return (upper, lower) if segment.matrix >= 0 else (zero, zero), biases

    @device
    def rounded(sums: Floats, token: int, terms: tuple[Floats, Floats]) -> int:
        (upper, lower), biases = terms
        first, second = (sums[1], sums[3]) if token else (sums[0], sums[2])
        if not across:
            first, second = first * gain, second * gain
        return pack(fma(first, upper, biases[0]), fma(second, lower, biases[1]))

    @device
    def prepare_dense(job: Product, segment: Segment, token: int, output: int) -> tuple:
        target = job.out + 2 * ((segment.position + token) * job.out_pitch + output)
        return (
            target,
            i32(segment.rows - token if output < job.n else 0),
            terms(job, segment, output),
        )

    @device
    def write_dense(job: Product, segment: Segment, place: tuple, octet: int, sums: Floats) -> None:
        first, room, terms = place
        for token in unroll(2):
            target = first + (OCTET * octet + token) * (2 * job.out_pitch)
            store_word_if(target, rounded(sums, token, terms), room > OCTET * octet + token)

    @device
    def prepare_scattered(job: Product, segment: Segment, token: int, output: int) -> tuple:
        return token, output - segment.first, terms(job, segment, output)

    @device
    def write_scattered(
        job: Product, segment: Segment, place: tuple, octet: int, sums: Floats
    ) -> None:
        first, column, terms = place
        # No branches: NVVM would copy the rest of an unrolled epilogue into each.
        has_left = (column >= 0) & (column < job.n)
        has_right = (column >= -1) & (column < job.n - 1)
        for token in unroll(2):
            row = target_of(job, segment, first + OCTET * octet + token)
            target, pair = job.out + 2 * (row * job.out_pitch + column), rounded(sums, token, terms)
            is_whole = has_left & has_right & (target & 3 == 0)
            store_word_if(target, pair, (row >= 0) & is_whole)
            store_half_if(target, pair, (row >= 0) & has_left & ~is_whole)
            store_half_if(target + 2, pair >> 16, (row >= 0) & has_right & ~is_whole)

    if variant.mode == "dense":
        return Writer(prepare_dense, write_dense)
    return Writer(prepare_scattered, write_scattered)


def token_scaler(octets: int) -> Callable[..., None]:
    """Make `scale(job, position, sums)` for rounded rows of `x`, from a lane's first token.

    `job.rows` has a float32 for each row, padded to whole segments.
    """
    blank = (NO_SUMS[:2],) * octets

    @device
    def scale(job: Product, position: int, sums: Any) -> None:
        scales = registers(blank)
        for octet in unroll(octets):  # all at once, so that their latencies overlap
            scales[octet] = load_two(job.rows + 4 * (position + OCTET * octet))
        for octet in unroll(octets):
            first, second = scales[octet]
            for at in unroll(4):
                sums[4 * octet + at] *= second if at % 2 else first

    return scale


def warps_finisher(writer: Writer, tiles: int, octets: int) -> Callable[..., None]:
    """Make `finish`, for warps that took turns along K.

    Their totals meet in shared memory, which must be free, and are added in a fixed order.
    """
    prepare, write = writer
    warp_bytes = 16 * WARP * tiles * octets

    @device
    def finish(
        job: Product,
        segment: Segment,
        totals: Any,
        first_tile: int,
        shared: int,
        warp: int,
        warps: int,
    ) -> None:
        lane, part = cuda.threadIdx.x & 31, warp
        for mine in unroll(tiles * octets):
            store_shared_four(shared + warp * warp_bytes + 16 * (mine * WARP + lane), totals[mine])
        cuda.syncthreads()
        while part < tiles * octets:
            output = (first_tile + part // octets) * TILE + 2 * (lane >> 2)
            place, sums = prepare(job, segment, 2 * (lane & 3), output), NO_SUMS
            for other in range(warps):
                theirs = shared + other * warp_bytes + 16 * (part * WARP + lane)
                sums = added(sums, load_shared_four(theirs))
            write(job, segment, place, part % octets, sums)
            part = i32(part + warps)

    return finish
