"""Searches for the stored scales of least error. Each keeps what it found unless it does better.

A search is `search(block, norm, budget)`. It fits a free line, then measures the lines near it
that the format can store.
"""

from collections.abc import Callable

import numpy as np
from numba.types import float32

from tilequant_kernels.codec.encode.recipes import Reach
from tilequant_kernels.codec.encode.rounding import ROUNDER, scale_coder
from tilequant_kernels.codec.encode.rules import HALF_LIMIT, Choice, Rule
from tilequant_kernels.codec.encode.scale_access import Block, ScaleAccess
from tilequant_kernels.codec.scheme import ScaleTensor
from tilequant_kernels.codec.stand_ins import from_levels
from tilequant_kernels.cpu.intrinsics.isa import Isa
from tilequant_kernels.cpu.intrinsics.njit import inline, routine
from tilequant_kernels.cpu.intrinsics.primitives import Vec
from tilequant_kernels.cpu.intrinsics.vec import load, on_stack, store

from .blocks import measure
from .fitting import ONE, WORST, ZERO, Float, error_meter, line_fitter

Search = Callable[[Block, Float, int], None]


def stored_error(access: ScaleAccess, isa: Isa) -> Callable[[Block, Float], Float]:
    """Make `error(block, norm)`, of the line that the scale tensors hold now."""
    line, error = access.line(), error_meter(access.scheme, isa)
    implicit_zero = Float(access.scheme.implicit_zero)

    @routine
    def measure_stored(block: Block, norm: Float) -> Float:
        step, zero, offset = line(block)
        return error(
            block, norm, step * norm, (implicit_zero - zero) * (step * norm) + offset * norm
        )

    return measure_stored


def flat_search(access: ScaleAccess, isa: Isa) -> Search:
    """For a block with one scale, and perhaps a zero point or an offset."""
    scheme, from_bits = access.scheme, access.ops.from_bits
    fit, error = line_fitter(scheme, isa), stored_error(access, isa)
    _, nearest, up, _, last_code = scale_coder(scheme.scale_tensors[0].field, access.ops)
    number, (bottom, top) = scheme.scale_tensors[0].field.scale_format, map(Float, Reach.of(scheme))
    has_zero, is_affine, unit = bool(scheme.with_role("zero")), scheme.is_affine, Float(scheme.unit)
    get, put = access.get(0), access.put(0)
    get_second, put_second = access.get(int(is_affine)), access.put(int(is_affine))
    # A byte has so few scales that all within an octave or so are tried, and no fit is needed.
    is_coarse, octave = number.bits == 8, 1 << number.mantissa_bits
    below = from_levels(scheme, access.ops, octave * (1 + (top < 4)) + 1 if is_coarse else 1)
    above = octave if is_coarse else 1
    sign = 0 if is_coarse else 1 << number.bits - 1
    line = access.line()

    @routine
    def search(block: Block, norm: Float, budget: int) -> None:
        best, best_code, best_second = error(block, norm), get(block), get_second(block)
        step, shift, start = ZERO, ZERO, best_code
        if is_affine or not is_coarse:
            step, shift = fit(block, norm, budget)
            scale = step / norm / unit / from_bits(block.params.tensor_scale_bits)
            start = up(abs(scale)) if is_coarse else nearest(scale)
        size = start & ~sign
        for magnitude in range(max(size - int(below(0)), 0), min(size + above, last_code) + 1):
            code = second = magnitude | start & sign
            put(block, code)
            for side in range(2 if has_zero else 1):
                if has_zero:
                    zero = -bottom - shift / (line(block)[0] * norm)
                    second = int(min(zero + Float(side), top - bottom)) if zero > 0 else side
                elif is_affine:
                    second = nearest(shift / norm + bottom * line(block)[0])
                put_second(block, second)
                trial = error(block, norm)
                if trial < best:
                    best, best_code, best_second = trial, code, second
        put(block, best_code)
        put_second(block, best_second)

    return search


class Nested:
    """The makers of the encoders for blocks whose sub-blocks have small integer scales.

    The scale tensors are the sub-scales and their float16, then perhaps the sub-offsets and theirs.
    Offsets are subtracted.
    """

    def __init__(self, access: ScaleAccess, isa: Isa) -> None:
        self.access, self.isa, self.scheme = access, isa, access.scheme
        fine, coarse = self.scheme.scale_tensors[:2]
        assert fine.block and coarse.block
        length, self.parts = fine.block, coarse.block // fine.block
        self.coder = scale_coder(coarse.field, access.ops)
        self.numbers = fine.decode(np.arange(1 << fine.field.bits))
        self.put_scale, self.put_offset = (self._sub_putter(fine, at) for at in self._positions(0))
        self.put_top, self.put_base = map(access.put, self._positions(1))

        @inline
        def part_of(block: Block, part: int) -> Block:
            return Block(
                block.params, block.row, block.column + part * length, length, block.number
            )

        self.part_of = part_of

    def _positions(self, first: int) -> tuple[int, int]:
        return first, first + 2 * self.scheme.is_affine

    def _sub_putter(self, scales: ScaleTensor, position: int) -> Callable[[Block, Float], None]:
        put = self.access.put(position)
        zero_point = int(scales.zero_point)
        mask = (1 << scales.field.bits) - 1
        return inline(lambda block, number: put(block, int(number) + zero_point & mask))

    def up(self) -> Rule:
        """The rule that clips nothing."""
        part_of, parts, is_affine = self.part_of, self.parts, self.scheme.is_affine
        put_scale, put_offset = self.put_scale, self.put_offset
        put_top, put_base, (decode, _, up, _, _) = self.put_top, self.put_base, self.coder
        (bottom, top), most = map(Float, Reach.of(self.scheme)), self.numbers.max()

        @inline
        def steps_up(value: Float, step: Float) -> Float:
            ratio = min(value / step, most) if step > 0 and value > 0 else ZERO
            rounded = ratio + ROUNDER - ROUNDER
            return rounded + ONE if rounded < ratio else rounded

        @inline
        def wanted(block: Block, base: Float) -> tuple[Float, Float]:
            """A sub-block's scale and its count of `base`, which is its offset."""
            low, high = measure(block)
            if not is_affine:
                return abs(max(low / bottom, high / top)), ZERO
            count = steps_up(-low, base)
            return abs(high + count * base) / (top - bottom), count

        @inline
        def rule(block: Block, low: Float, high: Float, _: Float) -> Choice:
            depth = abs(min(low, ZERO)) / most if is_affine else ZERO
            base, largest = decode(up(depth)), ZERO
            for part in range(parts):
                largest = max(largest, wanted(part_of(block, part), base)[0])
            put_base(block, up(depth))
            put_top(block, up(largest / most))
            for part in range(parts):
                scale, count = wanted(part_of(block, part), base)
                put_offset(part_of(block, part), count)
                put_scale(part_of(block, part), steps_up(scale, decode(up(largest / most))))
            return max(largest / most, depth) < HALF_LIMIT, ZERO, ZERO

        return rule

    def search(self) -> Search:
        part_of, parts, is_affine = self.part_of, self.parts, self.scheme.is_affine
        put_scale, put_offset = self.put_scale, self.put_offset
        put_top, put_base, (decode, nearest, _, _, _) = self.put_top, self.put_base, self.coder
        fit, incumbent = line_fitter(self.scheme, self.isa), stored_error(self.access, self.isa)
        settle, bottom = self._settler(), Float(Reach.of(self.scheme).bottom)
        end = self.numbers[abs(self.numbers).argmax()]
        Pairs, shrink = Vec(float32, 2 * parts), Float(0.7) / abs(end)

        @routine
        def search(block: Block, norm: Float, budget: int) -> None:
            lines, counts = on_stack(Pairs), on_stack(Pairs)
            best, widest, deepest = ZERO, ZERO, ZERO
            for part in range(parts):
                best += incumbent(part_of(block, part), norm)
                step, shift = fit(part_of(block, part), norm, budget)
                depth = -shift - bottom * step if is_affine else ZERO
                store(step, lines + 8 * part)
                store(depth, lines + 8 * part + 4)
                widest, deepest = step if abs(step) > abs(widest) else widest, max(deepest, depth)
            for trial in range(budget * budget):  # each moves where the sub-scales' steps fall
                reach = end * (ONE - shrink * Float(trial) / Float(budget))
                top, base = nearest(widest / norm / reach), nearest(deepest / norm / abs(reach))
                total, units = ZERO, (decode(top) * norm, decode(base) * norm)
                for part in range(parts):
                    line = load(float32, lines + 8 * part), load(float32, lines + 8 * part + 4)
                    error, scale, offset = settle(part_of(block, part), norm, line, units)
                    store(scale, counts + 8 * part)
                    store(offset, counts + 8 * part + 4)
                    total += error
                if total < best:
                    best = total
                    put_base(block, base)
                    put_top(block, top)
                    for part in range(parts):
                        put_offset(part_of(block, part), load(float32, counts + 8 * part + 4))
                        put_scale(part_of(block, part), load(float32, counts + 8 * part))

        return search

    def _settler(self) -> Callable[..., tuple[Float, Float, Float]]:
        """Make `settle`: the best whole counts of `units` around a line's (step, depth)."""
        error, is_affine = error_meter(self.scheme, self.isa), self.scheme.is_affine
        least = self.numbers.min()
        most = self.numbers.max()
        bottom = Float(Reach.of(self.scheme)[0])

        @inline
        def below(value: Float, unit: Float) -> Float:
            ratio = value / unit - Float(0.5) if unit != 0 else ZERO
            return min(max(ratio, least), most - ONE) + ROUNDER - ROUNDER

        @inline
        def settle(block: Block, norm: Float, line: tuple, units: tuple) -> tuple[Float, ...]:
            best, best_scale, best_offset = WORST, ZERO, ZERO
            first_scale, first_offset = below(line[0], units[0]), below(line[1], units[1])
            for corner in range(4 if is_affine else 2):
                scale, offset = first_scale + Float(corner & 1), first_offset + Float(corner >> 1)
                step = scale * units[0]
                shift = -bottom * step - offset * units[1] if is_affine else ZERO
                trial = error(block, norm, step, shift)
                if trial < best:
                    best, best_scale, best_offset = trial, scale, offset
            return best, best_scale, best_offset

        return settle
