"""The online softmax on tensor cores: how a warp adds 16 keys to its rows' sums.

Keys and values are the MMA's A operand, as weights are. Queries, and then their weights, are its B.
So lane `4g + t` has the scores of keys `2g` and `2g + 1`, whose factors it loaded with their codes,
for rows `2t` and `2t + 1` of each M tile.

All operands are float16, whatever the dtype of `q`, and powers of two keep them in its range. Each
query has its own, which is undone in its scores. Each value's is folded into its weight, over
`unit`, the largest so far.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tilequant_kernels.codec.encode.rounding import EXPONENT
from tilequant_kernels.cuda.gemm.accumulators import NO_SUMS, scaled_and_added
from tilequant_kernels.cuda.intrinsics import instructions as op
from tilequant_kernels.cuda.intrinsics.portable import (
    BASIC_OPS,
    device,
    exchange_float,
    exp2,
    reciprocal,
    registers,
)
from tilequant_kernels.jit.casts import u32
from tilequant_kernels.jit.unroll import unroll

from .planning import Config
from .tiles import KeyDecoder, ValueDecoder

# A reference may lag this far behind the highest score. So the sums are seldom rescaled, and a
# weight is at most 2**SLACK. Times `HEADROOM` and a factor under two, it still fits in float16.
SLACK, HEADROOM = np.float32(4), np.float32(2**10)
LEAST_UNIT = np.float32(2.0**-126)
_ZERO, _HIDDEN = np.float32(0), np.float32(-np.inf)
_pack, _mma = op.half2_of("float16").pack, op.half2_of("float16").mma
_ONES = (u32(op.half2_of("float16").pair(1)),) * 4
_from_bits, _to_bits = BASIC_OPS.from_bits, BASIC_OPS.to_bits


class Rows(NamedTuple):
    """A lane's arrays of registers. All but the first two have an item for each of its rows.

    queries  the B operand of each step, for each M tile
    sums     the weighted values of each step, for each M tile
    scales   what turns a query's sums into scores
    seen     the first key that a row sees, and how many
    totals   of this lane's own keys' weights
    """

    queries: Any
    sums: Any
    scales: Any
    seen: Any
    references: Any
    totals: Any


@device
def across_keys(value: np.float32, is_sum: bool) -> np.float32:
    """The sum, or else the greatest, among the eight lanes that have the same rows."""
    for turn in unroll(3):
        theirs = exchange_float(value, 4 << turn)
        value = value + theirs if is_sum else max(value, theirs)
    return value


def softmax_steps(
    config: Config, keys: KeyDecoder, values: ValueDecoder
) -> tuple[Callable[..., None], Callable[..., np.float32]]:
    """Make the two halves of a tile's work.

    score(scores, rows, tile, the lane's first key, its two keys' factors)
    unit = weigh(scores, rows, tile, its two values' factors, unit)
    """
    steps, m_tiles, value_fragment = config.steps, config.m_tiles, values.fragment
    levels_of, scales_of, _, group_steps, is_affine, _ = keys
    no_weights, no_scores = ((u32(0),) * 2,) * m_tiles, (NO_SUMS,) * m_tiles

    @device
    def score(scores: Any, rows: Rows, tile: Any, key: int, factors: op.Floats) -> None:
        sums, query_sums = registers(no_scores), registers(no_scores)
        for step in unroll(steps):
            fragment, ends_group = levels_of(tile, step), (step + 1) % group_steps == 0
            for m_tile in unroll(m_tiles):
                queries = rows.queries[m_tile * steps + step]
                sums[m_tile] = _mma(fragment, queries, sums[m_tile])
                if is_affine:
                    query_sums[m_tile] = _mma(_ONES, queries, query_sums[m_tile])
            if not (ends_group or step == steps - 1):
                continue
            upper, lower, upper_shift, lower_shift = scales_of(tile, step // group_steps)
            for m_tile in unroll(m_tiles):
                earlier = NO_SUMS if step < group_steps else scores[m_tile]
                total = scaled_and_added(sums[m_tile], upper, lower, earlier)
                if is_affine:
                    total = scaled_and_added(query_sums[m_tile], upper_shift, lower_shift, total)
                scores[m_tile], sums[m_tile], query_sums[m_tile] = total, NO_SUMS, NO_SUMS
        for m_tile in unroll(m_tiles):
            four = registers(scores[m_tile])
            for at in unroll(4):
                row, factor = 2 * m_tile + at % 2, factors[1] if at // 2 else factors[0]
                first, count = rows.seen[row]
                value = four[at] * factor * rows.scales[row]
                four[at] = value if u32(key + at // 2 - first) < count else _HIDDEN
            scores[m_tile] = four[0], four[1], four[2], four[3]

    @device
    def rescale(scores: Any, rows: Rows, largest: np.float32, unit: np.float32) -> np.float32:
        raised = max(unit, _from_bits(_to_bits(across_keys(largest, False)) & EXPONENT))
        shrinking = unit * reciprocal(raised)
        for m_tile in unroll(m_tiles):
            (a, b, c, d), fading = scores[m_tile], registers(NO_SUMS[:2])
            for side in unroll(2):
                row, own = 2 * m_tile + side, max(b, d) if side else max(a, c)
                highest = max(rows.references[row], across_keys(own, False))
                fading[side], rows.references[row] = exp2(rows.references[row] - highest), highest
                rows.totals[row] *= fading[side]
            left, right = fading[0] * shrinking, fading[1] * shrinking
            for step in unroll(steps):
                a, b, c, d = rows.sums[m_tile * steps + step]
                rows.sums[m_tile * steps + step] = a * left, b * right, c * left, d * right
        return raised

    @device
    def weigh(
        scores: Any, rows: Rows, tile: Any, factors: op.Floats, unit: np.float32
    ) -> np.float32:
        largest, weights = max(abs(factors[0]), abs(factors[1])), registers(no_weights)
        has_risen = largest >= unit + unit
        for m_tile in unroll(m_tiles):
            a, b, c, d = scores[m_tile]
            has_risen |= max(a, c) - rows.references[2 * m_tile] > SLACK
            has_risen |= max(b, d) - rows.references[2 * m_tile + 1] > SLACK
        if op.any_lane(has_risen):
            unit = rescale(scores, rows, largest, unit)

        inverse = reciprocal(unit)
        upper, lower = factors[0] * inverse * HEADROOM, factors[1] * inverse * HEADROOM
        for m_tile in unroll(m_tiles):
            four = registers(scores[m_tile])
            for at in unroll(4):
                weight = exp2(four[at] - rows.references[2 * m_tile + at % 2])
                rows.totals[2 * m_tile + at % 2] += weight
                # A value that its buffer could not hold has a NaN factor, which a mask must hide.
                four[at] = _ZERO if weight == 0 else weight * (lower if at // 2 else upper)
            pairs = _pack(four[0], four[1]), _pack(four[2], four[3])
            weights[m_tile] = op.transposed(pairs[0]), op.transposed(pairs[1])
        for step in unroll(steps):
            fragment = value_fragment(tile, step)
            for m_tile in unroll(m_tiles):
                at = m_tile * steps + step
                rows.sums[at] = _mma(fragment, weights[m_tile], rows.sums[at])
        return unit

    return score, weigh
