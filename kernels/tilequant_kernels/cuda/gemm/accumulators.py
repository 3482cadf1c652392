"""Takes the tensor cores' accumulators through the epilogue, and stores them.

For one MMA a lane has four sums: two neighbouring tokens of one output, then the same two of the
next output. `output` counts along the weights' N, and is always even.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from tilequant_kernels.cuda.intrinsics.instructions import (
    Floats,
    float_loader,
    half2_of,
    load_four,
    load_shared_four,
    load_two,
    store_float_if,
    store_half_if,
    store_shared_four,
    store_two_if,
    store_word_if,
)
from tilequant_kernels.cuda.intrinsics.portable import (
    BASIC_OPS,
    device,
    exchange_float,
    fma,
    larger,
    reciprocal,
    registers,
)
from tilequant_kernels.cuda.intrinsics.ptx import contents
from tilequant_kernels.cuda.storage.layout import QUAD, TILE_M, TILE_N, WARP, PackedWeights
from tilequant_kernels.jit.casts import i32
from tilequant_kernels.jit.params import Address
from tilequant_kernels.jit.unroll import unroll

from .addressing import Addressing
from .configs import Variant
from .epilogue import finish, load_addend, step_applier
from .pairing import HALF_WARP, UNPAIRED, Pairing, holds_gate, pairing
from .params import GemmParams, MBlock
from .tile_maxima import maximum_at, merit_maker

NO_SUMS = (np.float32(0),) * 4
NO_INPUTS = NO_SUMS * 2
_fetch_nothing = device(lambda params, m_block, place, m_tile: NO_INPUTS)


@device
def added(a: Floats, b: Floats) -> Floats:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]


@device
def scaled_and_added(sums: Floats, upper: np.float32, lower: np.float32, totals: Floats) -> Floats:
    """With a scale for each of the two outputs."""
    first = fma(sums[0], upper, totals[0]), fma(sums[1], upper, totals[1])
    return (*first, fma(sums[2], lower, totals[2]), fma(sums[3], lower, totals[3]))


@device
def four_of(sums: Any, m_tile: int) -> Floats:
    """One MMA's worth of a wgmma's sums."""
    return sums[4 * m_tile], sums[4 * m_tile + 1], sums[4 * m_tile + 2], sums[4 * m_tile + 3]


@device
def prescales_of(weights: PackedWeights, output: int) -> Floats:
    """Of the weight rows `output` and `output + 1`."""
    factors = load_four(weights.factors + 8 * output)
    return factors[1], factors[3]


class Writer(NamedTuple):
    """Device functions.

    prepare(params, m_block, token, output)  loads what a lane's two outputs need, its `place`
    fetch(params, m_block, place, m_tile)    loads one MMA's gates and residual, its `inputs`
    write(params, m_block, place, m_tile, sums, inputs)  finishes and stores one MMA's four sums

    No load can pass a store, so a caller with many MMAs should fetch for several, then write.
    """

    prepare: Callable[..., Any]
    fetch: Callable[..., Floats]
    write: Callable[..., None]


class _Place(NamedTuple):
    """A lane's first token and column. `target` and `room` serve only dense products."""

    token: int
    column: int
    target: Address
    room: int
    scales: Floats
    addends: Floats


def _pair_storers(dtype: str) -> tuple[Callable[..., None], Callable[..., None]]:
    """Make `store_both(target, pair, is_wanted)` and `store_either(target, pair, left, right)`."""
    pack = half2_of(dtype).pack

    @device
    def either_half(target: Address, pair: Floats, has_left: bool, has_right: bool) -> None:
        halves, is_whole = pack(pair), has_left & has_right & (target & 3 == 0)
        store_word_if(target, halves, is_whole)
        store_half_if(target, halves, has_left & ~is_whole)
        store_half_if(target + 2, halves >> 16, has_right & ~is_whole)

    @device
    def either_float(target: Address, pair: Floats, has_left: bool, has_right: bool) -> None:
        store_float_if(target, pair[0], has_left)
        store_float_if(target + 4, pair[1], has_right)

    if dtype == "float32":
        return store_two_if, either_float
    return device(lambda at, pair, wanted: store_word_if(at, pack(pair), wanted)), either_half


def _input_fetcher(variant: Variant, target_of: Callable[..., int]) -> Callable[..., Floats]:
    """Make `Writer.fetch`. It gives each token's two gates, and then each token's two residuals."""
    steps = variant.steps

    def loader(dtype: str | None) -> Callable[..., Floats]:
        if dtype is None:
            return device(lambda params, array, pitch, row, column: NO_SUMS[:2])
        load, size = float_loader(dtype), np.dtype(dtype).itemsize

        @device
        def load_pair(
            params: GemmParams, array: Address, pitch: int, row: int, column: int
        ) -> Floats:
            source, (has_left, has_right) = (
                array + size * (row * pitch + column),
                _exist(params, row, column),
            )
            return load(source, has_left), load(source + size, has_right)

        return load_pair

    load_gates = loader(variant.dtype if steps.gate == "loaded" else None)
    load_residual, tokens = loader(steps.residual), 2 // steps.matrices

    @device
    def fetch(params: GemmParams, m_block: MBlock, place: _Place, m_tile: int) -> Floats:
        fused, column, inputs = params.fused, place.column, registers(NO_INPUTS)
        for token in unroll(tokens):
            row, at = target_of(params, m_block, place.token + TILE_M * m_tile + token), 2 * token
            inputs[at], inputs[at + 1] = load_gates(
                params, fused.gates, fused.gates_pitch, row, column
            )
            inputs[at + 4], inputs[at + 5] = load_residual(
                params, fused.residual, fused.residual_pitch, row, column
            )
        return contents(inputs, NO_INPUTS)

    has_inputs = steps.gate == "loaded" or steps.residual
    return fetch if has_inputs else _fetch_nothing


@device
def _exist(params: GemmParams, row: int, column: int) -> tuple[bool, bool]:
    """Whether the result has this column, and the next. A matrix may start at an odd output."""
    # Predicates, not branches: NVVM would copy the rest of the unrolled loop into each branch.
    has_left = (column >= 0) & (column < params.n)
    has_right = (column >= -1) & (column < params.n - 1)
    return (row >= 0) & has_left, (row >= 0) & has_right


def _pair_finisher(variant: Variant, post_scale: float) -> Callable[..., Floats]:
    """Make `finished(place, token, sums, inputs)`: one token's two values of the result."""
    factor, apply_steps = np.float32(post_scale), step_applier(variant.steps)
    transposed, is_paired = variant.transposed, variant.steps.is_paired

    @device
    def before_steps(place: _Place, token: int, sums: Floats) -> Floats:
        first, second = (sums[1], sums[3]) if token else (sums[0], sums[2])
        if not transposed:
            first, second = first * factor, second * factor
        (upper, lower), addends = place.scales, place.addends
        return finish(first, upper, addends[0]), finish(second, lower, addends[1])

    @device
    def finished(place: _Place, token: int, sums: Floats, inputs: Floats) -> Floats:
        values = before_steps(place, token, sums)
        gates, residual = (inputs[2:4], inputs[6:]) if token else (inputs[:2], inputs[4:6])
        if is_paired:  # the gate's lanes keep the first token, and the weights' lanes the second
            later, is_gate = before_steps(place, 1, sums), holds_gate()
            sent = later if is_gate else values
            got = exchange_float(sent[0], HALF_WARP), exchange_float(sent[1], HALF_WARP)
            gates, values = (values, got) if is_gate else (got, later)
        first = apply_steps(values[0], gates[0], residual[0])
        return first, apply_steps(values[1], gates[1], residual[1])

    return finished


def _maxima_writer(
    variant: Variant, scales_of: Callable[..., Floats], finished: Callable[..., Floats]
) -> Writer:
    """For a search. Eight lanes share a tile's vectors, and two of them store a token each."""
    as_merit = merit_maker(variant.steps.metric)

    @device
    def prepare(params: GemmParams, m_block: MBlock, token: int, output: int) -> _Place:
        upper, lower = scales_of(params, m_block, output)
        upper, upper_addend = as_merit(params, output, upper)
        lower, lower_addend = as_merit(params, output + 1, lower)
        pair, tile_start = output % TILE_N // 2, output & -TILE_N
        token, is_stored = token + pair, pair < 2 and tile_start < params.n
        target = maximum_at(params, m_block.position + token, output)
        room = i32(m_block.rows - token if is_stored else 0)
        return _Place(token, output, target, room, (upper, lower), (upper_addend, lower_addend))

    @device
    def write(
        params: GemmParams, m_block: MBlock, place: _Place, m_tile: int, sums: Floats, _: Floats
    ) -> None:
        first = larger(finished(place, 0, sums, NO_INPUTS))
        second = larger(finished(place, 1, sums, NO_INPUTS))
        # Odd pairs keep the second token and even ones the first, so three shuffles serve both.
        best, sent = (second, first) if cuda.threadIdx.x & QUAD else (first, second)
        for step in unroll(3):
            best = sent = larger((best, exchange_float(sent, QUAD << step)))
        store_float_if(place.target + 4 * TILE_M * m_tile, best, place.room > TILE_M * m_tile)

    return Writer(prepare, _fetch_nothing, write)


def accumulator_writer(
    variant: Variant, addresses: Addressing, post_scale: float, is_prescaled: bool
) -> Writer:
    """The true sums are these times `post_scale`, and over their prescales if `is_prescaled`."""
    target_of, transposed, is_dense = addresses.target, variant.transposed, variant.mode == "dense"
    store_both, store_either = _pair_storers(variant.dtype)
    size, finished = np.dtype(variant.dtype).itemsize, _pair_finisher(variant, post_scale)
    from_bits, factor = BASIC_OPS.from_bits, np.float32(post_scale)
    weights_of, is_paired = pairing(variant).weights, variant.steps.is_paired
    tokens = 2 // variant.steps.matrices

    @device
    def scales_of(params: GemmParams, m_block: MBlock, output: int) -> Floats:
        if transposed:
            scale = reciprocal(from_bits(params.prescale)) * factor
            return scale, scale
        factors = load_four(weights_of(params).factors + 8 * output)
        upper, upper_prescale, lower, lower_prescale = factors
        if is_prescaled:
            upper, lower = upper * reciprocal(upper_prescale), lower * reciprocal(lower_prescale)
        return (upper, lower) if m_block.matrix >= 0 else NO_SUMS[:2]

    if variant.steps.metric:
        return _maxima_writer(variant, scales_of, finished)

    @device
    def prepare(params: GemmParams, m_block: MBlock, token: int, output: int) -> _Place:
        column = output - m_block.n_start
        addends = load_addend(params, m_block, column), load_addend(params, m_block, column + 1)
        if is_paired:
            token, addends = (token, NO_SUMS[:2]) if holds_gate() else (token + 1, addends)
        target = params.out + size * ((m_block.position + token) * params.out_pitch + output)
        room = i32(m_block.rows - token if output < params.n else 0)
        return _Place(token, column, target, room, scales_of(params, m_block, output), addends)

    @device
    def write(
        params: GemmParams,
        m_block: MBlock,
        place: _Place,
        m_tile: int,
        sums: Floats,
        inputs: Floats,
    ) -> None:
        for token in unroll(tokens):
            pair, further = finished(place, token, sums, inputs), TILE_M * m_tile + token
            if is_dense:
                target = place.target + further * (size * params.out_pitch)
                store_both(target, pair, place.room > further)
            else:
                row = target_of(params, m_block, place.token + further)
                has_left, has_right = _exist(params, row, place.column)
                target = params.out + size * (row * params.out_pitch + place.column)
                store_either(target, pair, has_left, has_right)

    return Writer(prepare, _input_fetcher(variant, target_of), write)


def tiles_writer(writer: Writer, m_tiles: int) -> Callable[..., None]:
    """Make `write_all(params, m_block, place, sums)`, for a flat array of `m_tiles` MMAs' sums."""
    (_, fetch, write), batch = writer, max(size for size in range(1, 9) if m_tiles % size == 0)
    no_batch = (NO_INPUTS,) * batch

    @device
    def write_all(params: GemmParams, m_block: MBlock, place: Any, sums: Any) -> None:
        inputs = registers(no_batch)
        for turn in unroll(m_tiles // batch):
            for at in unroll(batch):
                inputs[at] = fetch(params, m_block, place, turn * batch + at)
            for at in unroll(batch):
                m_tile = turn * batch + at
                write(params, m_block, place, m_tile, four_of(sums, m_tile), inputs[at])

    return write_all


def x_scale_applier(m_tiles: int) -> Callable[..., None]:
    """Make `scale(params, position, sums)`, which multiplies by the scales of a quantized `x`.

    `position` is the lane's first token. `params.row_info` is the address of a float32 for each
    row, padded to whole M blocks.
    """
    blank = (NO_SUMS[:2],) * m_tiles

    @device
    def scale(params: GemmParams, position: int, sums: Any) -> None:
        scales = registers(blank)
        for m_tile in unroll(m_tiles):  # all at once, so that their latencies overlap
            scales[m_tile] = load_two(params.row_info + 4 * (position + TILE_M * m_tile))
        for m_tile in unroll(m_tiles):
            first, second = scales[m_tile]
            for at in unroll(4):
                sums[4 * m_tile + at] *= second if at % 2 else first

    return scale


def warp_reducer(
    writer: Writer, n_tiles: int, m_tiles: int, lanes: Pairing = UNPAIRED
) -> Callable[..., None]:
    """Make `reduce_and_write`, for warps that have split K between them.

    Their sums meet in shared memory, which must be free. They are added in a fixed order, so that
    results repeat.
    """
    (prepare, fetch, write), output_of = writer, lanes.output
    warp_bytes = 16 * WARP * n_tiles * m_tiles

    @device
    def reduce_and_write(
        params: GemmParams,
        m_block: MBlock,
        totals: Any,
        first_n_tile: int,
        shared: int,
        warp: int,
        warps: int,
    ) -> None:
        lane, part = cuda.threadIdx.x & 31, warp
        for mine in unroll(n_tiles * m_tiles):
            store_shared_four(shared + warp * warp_bytes + 16 * (mine * WARP + lane), totals[mine])
        cuda.syncthreads()
        while part < n_tiles * m_tiles:
            output = output_of(first_n_tile, part // m_tiles, lane)
            place, sums = prepare(params, m_block, 2 * (lane & 3), output), NO_SUMS
            inputs = fetch(params, m_block, place, part % m_tiles)
            for other in range(warps):
                theirs = shared + other * warp_bytes + 16 * (part * WARP + lane)
                sums = added(sums, load_shared_four(theirs))
            write(params, m_block, place, part % m_tiles, sums, inputs)
            part = i32(part + warps)

    return reduce_and_write
