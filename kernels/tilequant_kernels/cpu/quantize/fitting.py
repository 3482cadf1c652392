"""Least-squares fits of one block: the line `step * level + shift` that is nearest its values.

Levels have had any implicit zero subtracted. Values are first multiplied by `norm`, a power of two
that brings their peak near one, so no square overflows or vanishes. Sums go lane by lane and
then fold in a fixed order, so every processor finds the same bytes.
"""

from collections.abc import Callable
from math import log2

import numpy as np
from numba.types import float32

from tilequant_kernels.codec.encode.recipes import Reach
from tilequant_kernels.codec.encode.request import RUN
from tilequant_kernels.codec.encode.rounding import nearest
from tilequant_kernels.codec.encode.scale_access import Block
from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.stand_ins import from_levels
from tilequant_kernels.cpu.intrinsics.isa import Isa
from tilequant_kernels.cpu.intrinsics.isa_ops import vector_ops
from tilequant_kernels.cpu.intrinsics.njit import inline, routine
from tilequant_kernels.cpu.intrinsics.primitives import Tile, Vec
from tilequant_kernels.cpu.intrinsics.vec import fold, lane, load, zeros

from .blocks import Run, measure, run_at

Float = np.float32
Line = tuple[Float, Float]
ZERO, ONE, TWO, WORST = Float(0), Float(1), Float(2), Float(np.inf)
CANDIDATES = 8  # for each unit of budget; three times as many gain under 1% on SmolLM2
_One = Vec(float32, 1)


@inline
def _total(sums: Tile) -> Float:
    return lane(fold(sums, _One), 0)


@inline
def _weights_at(block: Block, offset: int) -> Tile:
    return load(Run, block.params.importance + 4 * (block.column + offset))


def norm_finder(isa: Isa) -> Callable[[Float], Float]:
    to_bits, from_bits = vector_ops(isa).to_bits, vector_ops(isa).from_bits
    return inline(lambda peak: from_bits(max(254 - (to_bits(abs(peak)) >> 23), 1) << 23))


def error_meter(scheme: Scheme, isa: Isa) -> Callable[..., Float]:
    """Make `error(block, norm, step, shift)`, for a line that is already multiplied by `norm`."""
    level = nearest(scheme, vector_ops(isa)).level

    @inline
    def error(block: Block, norm: Float, step: Float, shift: Float) -> Float:
        inverse, sums = ONE / step if step != 0 else ZERO, zeros(Run)
        for offset in range(0, block.length, RUN):
            shifted = run_at(block, offset) * norm - shift
            miss = shifted - level(shifted * inverse) * step
            sums += miss * miss * _weights_at(block, offset)
        return _total(sums)

    return error


def _stretches(scheme: Scheme) -> tuple[Float, Float]:
    """The least and the most that a block's range is stretched beyond the levels' own."""
    gaps = np.diff(np.unique(scheme.levels[np.isfinite(scheme.levels)]))
    if scheme.codebook or (gaps != gaps[0]).any():
        # Wide levels are sparse, so the peak may do better below.
        return Float(0.6 if scheme.codebook is None else 0.8), Float(1.25)
    # Clipping pays more where levels are few, and where a long block has a far-out peak.
    reach, length = (
        Reach.of(scheme).width / 2 / float(gaps[0]),
        scheme.scale_tensors[0].block or 4096,
    )
    overshoot = (log2(min(length, 4096)) - 3.5) / (2 if scheme.is_affine else 1)
    return Float(1 - min(0.25, 1.2 / reach)), Float(1 + min(2.5, max(overshoot, 0.8) / reach))


def line_fitter(scheme: Scheme, isa: Isa) -> Callable[..., Line]:
    """Make `fit(block, norm, budget)`, which ignores how the line will be stored."""
    refit, (least, most) = _refitter(scheme, isa), _stretches(scheme)
    reach = from_levels(scheme, vector_ops(isa), *Reach.of(scheme))
    is_affine = scheme.is_affine
    holds_zero = scheme.offset_sign < 0 or scheme.with_role("zero") != ()

    @routine
    def fit(block: Block, norm: Float, budget: int) -> Line:
        (low, high), bottom, top = measure(block), reach(0), reach(1)
        # Uneven levels can put the peak at either end, through the scale's sign.
        anchors = 3 if is_affine else 1 if -bottom == top else 2
        low, high = low * norm, high * norm
        if holds_zero:
            low = min(low, ZERO)
        peak = low if -low > high else high
        best, step, shift = -WORST, ZERO, low if is_affine else ZERO
        count = CANDIDATES * budget
        for candidate in range(count):
            stretch = least + (most - least) * Float(candidate) / Float(count - 1)
            for anchor in range(anchors):
                if is_affine:  # pin the low end, the middle or the high end
                    share = Float(anchor) / TWO
                    trial = (high - low) / ((top - bottom) * stretch)
                    origin = low + share * (high - low) - trial * (bottom + share * (top - bottom))
                else:
                    end = bottom if anchor else top
                    trial, origin = (peak if anchors > 1 else abs(peak)) / (end * stretch), ZERO
                gain, new_step, new_shift = refit(block, norm, trial, origin)
                if gain > best:
                    best, step, shift = gain, new_step, new_shift
        for _ in range(2):
            gain, new_step, new_shift = refit(block, norm, step, shift)
            if gain > best:
                best, step, shift = gain, new_step, new_shift
        return step, shift

    return fit


def _refitter(scheme: Scheme, isa: Isa) -> Callable[..., tuple[Float, Float, Float]]:
    """Make `refit(block, norm, step, shift)`: round to that line, then solve for the best one.

    It returns the new line after its gain, the negated error. Sums are of misses rather than of
    values, so that fine levels lose nothing to cancellation.
    """
    level, is_affine = nearest(scheme, vector_ops(isa)).level, scheme.is_affine
    bottom, is_never_raised = Float(Reach.of(scheme).bottom), scheme.offset_sign < 0

    @inline
    def refit(block: Block, norm: Float, step: Float, shift: Float) -> tuple[Float, Float, Float]:
        inverse = ONE / step if step != 0 else ZERO
        w = wl = wll = wm = wlm = wmm = zeros(Run)  # sums over weights, levels and misses
        for offset in range(0, block.length, RUN):
            shifted, weights = run_at(block, offset) * norm - shift, _weights_at(block, offset)
            levels = level(shifted * inverse)
            miss, weighted = shifted - levels * step, weights * levels
            wll += weighted * levels
            wlm += weighted * miss
            wmm += weights * miss * miss
            if is_affine:
                w, wl, wm = w + weights, wl + weighted, wm + weights * miss
        ll, lm, mm = _total(wll), _total(wlm), _total(wmm)
        if not is_affine:
            more = lm / ll if ll > 0 else ZERO
            return more * lm - mm, step + more, ZERO
        n, first, m = _total(w), _total(wl), _total(wm)
        determinant = n * ll - first * first
        more = (n * lm - first * m) / determinant if determinant > 1e-4 * n * ll else ZERO
        move = (m - more * first) / n if n > 0 else ZERO
        if is_never_raised and shift + move + bottom * (step + more) > 0:
            # The format can only subtract its offset, so hold the lowest level at zero.
            gap, spread = shift + bottom * step, ll - TWO * bottom * first + bottom * bottom * n
            pull = lm - bottom * m + gap * (first - bottom * n)
            more = pull / spread if spread > 0 else ZERO
            return (
                more * pull - mm - gap * (TWO * m + gap * n),
                step + more,
                -bottom * (step + more),
            )
        return more * lm + move * m - mm, step + more, shift + move

    return refit
