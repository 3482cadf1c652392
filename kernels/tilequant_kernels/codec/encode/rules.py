"""Portable rules that choose a block's scale from its range, in one pass.

A rule is `rule(block, low, high, tensor_scale) -> (held, factor, origin)`. It stores the block's
scale codes. `held` says whether the format can hold the block, and the rest is for
`owner_rounder`. All arithmetic is float32, in the order that each format's owner uses.
"""

from collections.abc import Callable
from math import floor, log2
from typing import NamedTuple

import numpy as np

from tilequant_kernels.codec.decoders.ops import Ops
from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.stand_ins import from_levels
from tilequant_kernels.codec.strands import Cursor
from tilequant_kernels.layout.numbers import FloatFormat

from .recipes import MX_RULES, Reach, Recipe, has_tensor_scale, wanted_scale_terms
from .rounding import ROUNDER, scale_coder

Float = np.float32
Choice = tuple[bool | np.bool_, Float, Float]
Rule = Callable[[Cursor, Float, Float, Float], Choice]

ZERO, ONE = Float(0), Float(1)
TINY = np.finfo(Float).smallest_subnormal
HALF_LIMIT = Float(65520)  # from here on, float16 rounds to infinity


class BlockAccess(NamedTuple):
    """What a back end lends the rules.

    value(block, index)         one of the block's values
    put(position)(block, code)  stores the block's code in one of the scale tensors
    """

    value: Callable[[Cursor, int], Float]
    put: Callable[[int], Callable[[Cursor, int], None]]


class Rules:
    """The makers of the rules, for one scheme and target."""

    def __init__(self, scheme: Scheme, recipe: Recipe, access: BlockAccess, ops: Ops) -> None:
        self.scheme, self.recipe, self.access, self.ops = scheme, recipe, access, ops
        self.coder, self.put = scale_coder(scheme.scale_tensors[0].field, ops), access.put(0)
        self.length = scheme.scale_tensors[0].block or 0
        self.has_tensor_scale = has_tensor_scale(scheme)

    def make(self, sums_halves: bool) -> Rule:
        """`sums_halves` says that the input was float16, in which a stored sum accumulates."""
        name, roles = self.recipe.rule, {scales.role for scales in self.scheme.scale_tensors}
        if name == "up":
            affine = self._up_with_zero if "zero" in roles else self._up_with_offset
            rule = (affine if self.scheme.is_affine else self._up)()
        elif name == "stochastic":
            affine = self._cover_with_zero if "zero" in roles else self._up_with_offset
            rule = (affine if self.scheme.is_affine else self._cover)()
        elif name in (*MX_RULES, "log2"):
            rule = self._power()
        elif name in ("nearest", "half up", "span"):
            rule = {"nearest": self._nearest, "half up": self._half_up, "span": self._span}[name]()
        else:
            rule = self._divided()
        return self._with_sum(rule, sums_halves) if "spare" in roles else rule

    def _up(self) -> Rule:
        """The smallest scale that clips nothing."""
        put, (_, _, up, largest, _), is_safe = self.put, self.coder, self.has_tensor_scale
        term = from_levels(self.scheme, self.ops, *wanted_scale_terms(self.scheme, self.recipe))

        def rule(block: Cursor, low: Float, high: Float, tensor_scale: Float) -> Choice:
            wanted = abs(max(low / term(0), high / term(1))) / tensor_scale
            put(block, up(wanted))
            return is_safe or wanted <= largest, ZERO, ZERO

        return self.ops.jit(rule)

    def _up_with_zero(self) -> Rule:
        put, put_zero, is_safe = self.put, self.access.put(1), self.has_tensor_scale
        (decode, _, up, largest, _), steps = self.coder, Float(Reach.of(self.scheme).width)

        def rule(block: Cursor, low: Float, high: Float, tensor_scale: Float) -> Choice:
            depth = max(-low, ZERO)
            wanted = abs(max(high, ZERO) / steps + depth / steps) / tensor_scale
            code = up(wanted)
            scale = decode(code) * tensor_scale
            put(block, code)
            put_zero(block, int(min(depth / scale + ROUNDER - ROUNDER, steps)) if scale > 0 else 0)
            return is_safe or wanted <= largest, ZERO, ZERO

        return self.ops.jit(rule)

    def _up_with_offset(self) -> Rule:
        put, put_offset, steps = self.put, self.access.put(1), Float(Reach.of(self.scheme).width)
        decode, nearest, up, largest, _ = self.coder
        sign = 1 << self.scheme.scale_tensors[1].field.bits - 1

        def rule(block: Cursor, low: Float, high: Float, tensor_scale: Float) -> Choice:
            offset = up(-low) | sign if low < 0 else nearest(abs(low))
            if decode(offset) > low and low > 0:
                offset -= 1
            wanted = abs(high - decode(offset)) / steps
            put(block, up(wanted))
            put_offset(block, offset)
            return max(wanted, -low) <= largest, ZERO, ZERO

        return self.ops.jit(rule)

    def _cover(self) -> Rule:
        """The smallest scale that has a level at or beyond each end of the block."""
        put, (_, _, up, largest, _), is_safe = self.put, self.coder, self.has_tensor_scale
        term = from_levels(self.scheme, self.ops, *wanted_scale_terms(self.scheme, self.recipe))

        def rule(block: Cursor, low: Float, high: Float, tensor_scale: Float) -> Choice:
            wanted = abs(max(low / term(0), high / term(1))) / tensor_scale
            if max(-low, high) > 0:
                wanted += TINY  # in case the quotient was subnormal, and rounded down
            put(block, up(wanted))
            return is_safe or wanted <= largest, ZERO, ZERO

        return self.ops.jit(rule)

    def _cover_with_zero(self) -> Rule:
        """A zero point is whole, so a block of both signs gives up one step to reach both ends."""
        put, put_zero, is_safe = self.put, self.access.put(1), self.has_tensor_scale
        (decode, _, up, largest, _), steps = self.coder, Float(Reach.of(self.scheme).width)

        def rule(block: Cursor, low: Float, high: Float, tensor_scale: Float) -> Choice:
            depth, height = max(-low, ZERO), max(high, ZERO)
            usable = steps - ONE if depth > 0 and height > 0 else steps
            wanted = abs(height / usable + depth / usable) / tensor_scale
            code = up(wanted)
            scale = decode(code) * tensor_scale
            below = min(depth / scale, steps) if scale > 0 else ZERO
            put(block, code)
            put_zero(block, int(below) + 1 if int(below) < below else int(below))
            return is_safe or wanted <= largest, ZERO, ZERO

        return self.ops.jit(rule)

    def _nearest(self) -> Rule:
        """NVIDIA's: a scale is never zero, and a zero block's is one."""
        put, nearest = self.put, self.coder.nearest
        term = from_levels(self.scheme, self.ops, *wanted_scale_terms(self.scheme, self.recipe))

        def rule(block: Cursor, low: Float, high: Float, tensor_scale: Float) -> Choice:
            wanted = max(-low, high) / (term(1) * tensor_scale)
            put(block, max(nearest(wanted if wanted > 0 else ONE), 1))
            return True, ZERO, ZERO

        return self.ops.jit(rule)

    def _power(self) -> Rule:
        """The MX modes: the peak's exponent, rounded one of four ways, less the element's."""
        put, decode = self.put, self.coder.decode
        to_bits, from_bits = self.ops.to_bits, self.ops.from_bits
        number, is_log2 = self.scheme.field.value_format, self.recipe.rule == "log2"
        code_127 = float(self.scheme.scale_tensors[0].decode(np.array(127)))
        emax = floor(log2(number.largest * self.scheme.unit * code_127))
        precision = number.bits - 2  # the bits after the largest level's leading one
        if isinstance(number, FloatFormat) and number.exponent_bits:
            precision = number.mantissa_bits
        nudge = {"even": 1 << 22 - precision, "ceil": (1 << 23) - 1}.get(self.recipe.rule, 0)
        log2_e = Float(np.log2(np.e))

        def rule(block: Cursor, low: Float, high: Float, tensor_scale: Float) -> Choice:
            bits = to_bits(abs(max(-low, high)))
            exponent = bits + nudge >> 23
            if is_log2:  # ggml floors a float32 logarithm, which rounds up just below a power
                shortfall = ONE - from_bits(bits & 0x7FFFFF | 126 << 23)
                power = Float(exponent - 126)
                exponent += power - shortfall * log2_e == power
            code = min(max(exponent - emax, 0), 254)
            put(block, code)
            return True, decode(code), ZERO

        return self.ops.jit(rule)

    def _half_up(self) -> Rule:
        """ggml's E4M3: halves round up, and the top binade collapses to its largest value."""
        put, (decode, _, _, _, last_code), to_bits = self.put, self.coder, self.ops.to_bits
        divisor, half = Float(self.recipe.divisor), Float(0.5)

        def rule(block: Cursor, low: Float, high: Float, tensor_scale: Float) -> Choice:
            wanted = abs(max(-low, high)) / divisor
            if wanted < 2.0**-6:
                code = min(int(wanted * Float(512) + half), 7)
            else:
                code = (to_bits(wanted) + (1 << 19) >> 20) - (120 << 3)
            code = last_code if code >= 15 << 3 else code
            put(block, code)
            return wanted <= 448, decode(code), ZERO

        return self.ops.jit(rule)

    def _divided(self) -> Rule:
        """ggml's and tract's: a statistic over the divisor, stored as the nearest float16."""
        put, nearest, value = self.put, self.coder.nearest, self.access.value
        length, divisor = self.length, Float(self.recipe.divisor)

        def peak(block: Cursor, low: Float, high: Float) -> Float:
            return abs(max(-low, high))

        def signed_peak(block: Cursor, low: Float, high: Float) -> Float:
            if -low == high:  # the first of the two decides the sign
                for index in range(length):
                    if abs(value(block, index)) == high:
                        return value(block, index)
            return low if -low > high else high

        def mean(block: Cursor, low: Float, high: Float) -> Float:
            total = ZERO
            for index in range(length):
                total += abs(value(block, index))
            return total / Float(length)

        statistics = {"peak": peak, "signed peak": signed_peak, "mean": mean}
        statistic = self.ops.jit(statistics[self.recipe.rule])

        def rule(block: Cursor, low: Float, high: Float, tensor_scale: Float) -> Choice:
            scale = statistic(block, low, high) / divisor
            put(block, nearest(scale))
            return abs(scale) < HALF_LIMIT, ONE / scale if scale != 0 else ZERO, ZERO

        return self.ops.jit(rule)

    def _span(self) -> Rule:
        put, put_offset, nearest = self.put, self.access.put(1), self.coder.nearest
        divisor = Float(self.recipe.divisor)

        def rule(block: Cursor, low: Float, high: Float, tensor_scale: Float) -> Choice:
            scale = (high - low) / divisor
            put(block, nearest(scale))
            put_offset(block, nearest(low))
            return max(scale, abs(low)) < HALF_LIMIT, ONE / scale if scale != 0 else ZERO, low

        return self.ops.jit(rule)

    def _with_sum(self, inner: Rule, sums_halves: bool) -> Rule:
        put_sum, value, length = self.access.put(1), self.access.value, self.length
        decode, nearest = self.coder.decode, self.coder.nearest

        def rule(block: Cursor, low: Float, high: Float, tensor_scale: Float) -> Choice:
            held, factor, origin = inner(block, low, high, tensor_scale)
            total = ZERO
            for index in range(length):
                total += value(block, index)
                if sums_halves:
                    held, total = held and abs(total) < HALF_LIMIT, decode(nearest(total))
            put_sum(block, nearest(total))
            return held and abs(total) < HALF_LIMIT, factor, origin

        return self.ops.jit(rule)
