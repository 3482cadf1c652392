"""Rounds float32 to codes, on any target: the inverses of the portable decoders."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tilequant_kernels.codec.decoders import decoder
from tilequant_kernels.codec.decoders.ops import Lanes, Ops
from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.jit.casts import i64, u32
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.fields import Field
from tilequant_kernels.layout.numbers import BF16, F32, HALVED, HALVED_UE4M3, UE4M3, FloatFormat

from .recipes import Reach, Ties

ROUNDER = np.float32(1.5 * 2**23)  # adding it leaves the nearest integer in the low bits
MAGNITUDE, EXPONENT = 0x7FFFFFFF, 0x7F800000


class Rounder(NamedTuple):
    """For `t`, a value in units of its scale: the nearest level, and `code(t, zero_point)`."""

    level: Callable[[Lanes], Lanes]
    code: Callable[[Lanes, Lanes], Lanes]


def clamper(reach: Reach, ops: Ops) -> Callable[[Lanes], Lanes]:
    """NaN becomes `low`."""
    above, floor, ceiling = ops.above, np.float32(reach.bottom), np.float32(reach.top)

    @ops.jit
    def clamp(t: Lanes) -> Lanes:
        raised = above(t, floor, t, floor)
        return above(ceiling, raised, raised, ceiling)

    return clamp


def nearest(scheme: Scheme, ops: Ops) -> Rounder:
    if scheme.codebook is not None:
        return _in_codebook(scheme.levels, ops)
    if not scheme.codes().are_integers:
        number = scheme.field.value_format
        assert isinstance(number, FloatFormat)
        return _to_small_float(number, ops)
    truncate, mask = ops.truncate, (1 << scheme.field.bits) - 1
    clamp, clamp_code = clamper(Reach.of(scheme), ops), _code_clamper(scheme, ops)
    return Rounder(
        ops.jit(lambda t: clamp(t) + ROUNDER - ROUNDER),
        ops.jit(lambda t, zero: truncate(clamp_code(t + ROUNDER - ROUNDER + zero)) & mask),
    )


def _code_clamper(scheme: Scheme, ops: Ops) -> Callable[[Lanes], Lanes]:
    return clamper(Reach(*(level + scheme.implicit_zero for level in Reach.of(scheme))), ops)


def _binade_finder(number: FloatFormat, ops: Ops) -> Callable[[Lanes], Lanes]:
    """Make `binade(t)`: the bits of the power of two at or below `|t|`, or of the least normal."""
    to_bits, maximum, least_normal = ops.to_bits, ops.maximum, (128 - number.bias) << 23
    return ops.jit(lambda t: maximum(to_bits(t) & EXPONENT, least_normal))


def _to_small_float(number: FloatFormat, ops: Ops) -> Rounder:
    """Saturates, sends ties to even, and keeps the sign of zero."""
    to_bits, from_bits, binade = ops.to_bits, ops.from_bits, _binade_finder(number, ops)
    clamp, dropped = clamper(Reach(number.lowest, number.largest), ops), 23 - number.mantissa_bits
    least_normal, sign_at = (128 - number.bias) << 23, number.bits - 1

    @ops.jit
    def binade_and_parity(t: Lanes) -> Lanes:
        return binade(t) | binade(t) - least_normal >> 23 & 1

    # With no mantissa a code's last bit is its exponent's, so in every other binade the rounder
    # must be odd for a tie to reach the even code.
    anchor = binade if number.mantissa_bits else binade_and_parity

    @ops.jit
    def level(t: Lanes) -> Lanes:
        t = clamp(t)
        # A number whose last place is one step of the format, so that adding it rounds.
        rounder = from_bits(anchor(t) + (dropped << 23 | 1 << 22))
        return t + rounder - rounder

    @ops.jit
    def code(t: Lanes, zero: Lanes) -> Lanes:
        size = from_bits(to_bits(clamp(t)) & MAGNITUDE)
        rounder = anchor(size) + (dropped << 23)
        steps = to_bits(size + from_bits(rounder)) - rounder
        return steps + (binade(size) - least_normal >> dropped) | (to_bits(t) >> 31 & 1) << sign_at

    return Rounder(level, code)


def _ranking(levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A codebook's codes from the least level up, and the midpoints between those levels."""
    order = np.argsort(levels, kind="stable")
    ranked = levels[order].astype(np.float64)
    return order, ((ranked[1:] + ranked[:-1]) / 2).astype(np.float32)


def _choosers(between: np.ndarray, ops: Ops) -> Callable[[np.ndarray], Callable[[Lanes], Lanes]]:
    """`chooser(answers)` makes `choose(t)`, whose index is the count of `between` below `t`."""
    above, midpoint, count = ops.above, ops.linked(between), len(between)

    def chooser(answers: np.ndarray) -> Callable[[Lanes], Lanes]:
        answer = ops.linked(answers)

        @ops.jit
        def choose(t: Lanes) -> Lanes:
            chosen = above(t, midpoint(0), answer(1), answer(0))
            for rank in range(1, count):
                chosen = above(t, midpoint(rank), answer(rank + 1), chosen)
            return chosen

        return choose

    return chooser


def _in_codebook(levels: np.ndarray, ops: Ops) -> Rounder:
    (order, between), truncate = _ranking(levels), ops.truncate
    chooser = _choosers(between, ops)
    position = chooser(order.astype(np.float32))
    return Rounder(chooser(levels[order]), ops.jit(lambda t, zero: truncate(position(t))))


def _gap_finder(scheme: Scheme, ops: Ops) -> Callable[[Lanes], Lanes]:
    """Make `gap(t)`: the distance between the levels on either side of `t`."""
    if scheme.codebook is not None:
        ranked = np.sort(scheme.levels)
        return _choosers(ranked[1:], ops)(np.diff(ranked, append=ranked[-1]))
    if scheme.codes().are_integers:
        one = np.float32(1)
        return ops.jit(lambda t: one)
    number, from_bits = scheme.field.value_format, ops.from_bits
    assert isinstance(number, FloatFormat)
    binade, steps = _binade_finder(number, ops), number.mantissa_bits << 23
    return ops.jit(lambda t: from_bits(binade(t) - steps))


def stochastic_rounder(scheme: Scheme, ops: Ops) -> Callable[[Lanes, Lanes, Lanes], Lanes]:
    """Make `code(t, zero_point, draw)`, whose level is `t` on average over draws from 0 to 1."""
    (level, nearest_code), gap_at = nearest(scheme, ops), _gap_finder(scheme, ops)
    above, implicit_zero = ops.above, np.float32(scheme.implicit_zero)

    @ops.jit
    def code(t: Lanes, zero: Lanes, draw: Lanes) -> Lanes:
        t = t + (zero - implicit_zero)
        near, gap = level(t), gap_at(t)
        lowered = above(near - t, draw * gap, near - gap, near)
        return nearest_code(above(t - near, draw * gap, near + gap, lowered), implicit_zero)

    return code


def bisecting_rounder(levels: np.ndarray, ops: Ops) -> Callable[[Lanes, Lanes], Lanes]:
    """Make a codebook's `Rounder.code`, for a target whose look-ups are cheap.

    The midpoints form a binary tree, in which node `i` has the children `2i` and `2i + 1`.
    """
    (order, midpoints), count = _ranking(levels), len(levels)
    depth, is_sorted = count.bit_length() - 1, bool((np.diff(order) > 0).all())
    midpoints += 0  # -0.0 would lose to +0.0 below
    tiers = [midpoints[(count >> tier + 1) - 1 :: count >> tier] for tier in range(depth)]
    midpoint_at, root = ops.table(np.concatenate([tiers[0], *tiers])), ops.linked(tiers[0])
    code_at, to_bits, truncate = ops.table(order.astype(np.float32)), ops.to_bits, ops.truncate

    @ops.jit
    def code(t: Lanes, zero: Lanes) -> Lanes:
        node = u32(1)
        for tier in unroll(depth):
            midpoint = midpoint_at(node) if tier else root(0)
            node = u32(node << 1 | u32(to_bits(midpoint - t)) >> 31)
        return i64(node - count) if is_sorted else i64(truncate(code_at(node - count)))

    return code


def owner_rounder(scheme: Scheme, ties: Ties, ops: Ops) -> Callable[..., Lanes]:
    """Make ggml's `code(x, factor, origin)`, with its very operations, so that bytes agree.

    `factor` is the scale's reciprocal, or the scale itself for ties that go "inward".
    """
    to_bits, from_bits, truncate, above = ops.to_bits, ops.from_bits, ops.truncate, ops.above
    mask, zero_point = (1 << scheme.field.bits) - 1, scheme.zero_point
    clamp_code, clamp = _code_clamper(scheme, ops), clamper(Reach.of(scheme), ops)
    lift = np.float32(zero_point + 0.5)
    almost_half = int(np.nextafter(np.float32(0.5), np.float32(0)).view(np.int32))
    sizes = scheme.levels[:8] * np.float32(scheme.unit)  # of E2M1, the one user of "inward"
    midpoints = tuple((sizes[1:] + sizes[:-1]) / 2)
    zero, one, eight = np.float32(0), np.float32(1), np.float32(8)

    def up(x: Lanes, factor: Lanes, origin: Lanes) -> Lanes:
        return truncate(clamp_code((x - origin) * factor + lift))

    def away(x: Lanes, factor: Lanes, origin: Lanes) -> Lanes:
        t = clamp(x * factor)
        return truncate(t + from_bits(to_bits(t) & ~MAGNITUDE | almost_half)) + zero_point & mask

    def inward(x: Lanes, factor: Lanes, origin: Lanes) -> Lanes:
        size = from_bits(to_bits(x) & MAGNITUDE)
        code = above(-midpoints[0] * factor, x, eight, zero)  # never a negative zero
        for midpoint in midpoints:
            code += above(size, midpoint * factor, one, zero)
        return truncate(above(factor, zero, code, zero))

    def sign(x: Lanes, factor: Lanes, origin: Lanes) -> Lanes:
        return truncate(above(zero, x, zero, one))

    return ops.jit({"up": up, "away": away, "inward": inward, "sign": sign}[ties])


class ScaleCoder(NamedTuple):
    """Scalar functions between scales and their codes. The encoders saturate."""

    decode: Callable[[int], np.float32]
    nearest: Callable[[np.float32], int]
    up: Callable[[np.float32], int]  # the smallest at or above a scale that is not negative
    largest: np.float32
    last_code: int  # the code of `largest`


def scale_coder(field: Field, ops: Ops) -> ScaleCoder:
    number, decode = field.scale_format, decoder(field, ops)
    to_bits, largest = ops.to_bits, np.float32(number.largest)
    clamp = clamper(Reach(-number.largest, number.largest), ops)
    # Halved formats store the double of what they decode to.
    doubling = np.float32(2 if number in HALVED else 1)
    if number.exponent_bits < 8:
        code = _to_small_float(UE4M3 if number == HALVED_UE4M3 else number, ops).code
        to_code = ops.jit(lambda scale: code(scale * doubling, 0))
    elif number in (F32, BF16):
        dropped = 32 - number.bits
        almost_half, odd = (1 << dropped) - 1 >> 1, min(dropped, 1)

        @ops.jit
        def to_code(scale: np.float32) -> int:
            bits = to_bits(clamp(scale)) & 0xFFFFFFFF
            return bits + almost_half + (bits >> dropped & odd) >> dropped
    else:
        bias = int(doubling) - 1

        @ops.jit
        def to_code(scale: np.float32) -> int:  # rounds down, which `up` then corrects
            exponent = to_bits(clamp(scale)) >> 23
            return exponent + bias if exponent else i64(bias * (scale > decode(1)))

    @ops.jit
    def up(scale: np.float32) -> int:
        code = to_code(scale)
        return code + 1 if decode(code) < min(scale, largest) else code

    last_code = int(np.array(number.largest).astype(number.dtype).view(f"u{number.bits // 8}"))
    last_code += (int(doubling) - 1) << number.mantissa_bits
    return ScaleCoder(decode, to_code, up, largest, last_code)
