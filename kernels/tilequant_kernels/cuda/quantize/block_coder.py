"""How a GPU thread chooses one block's scales, and rounds its values, as the CPU does."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tilequant_kernels.codec.block_scales import Reader
from tilequant_kernels.codec.decoders.ops import Lanes, Ops
from tilequant_kernels.codec.encode.recipes import Recipe, has_tensor_scale
from tilequant_kernels.codec.encode.rounding import bisecting_rounder, nearest, owner_rounder
from tilequant_kernels.codec.encode.rules import BlockAccess, Rules
from tilequant_kernels.codec.encode.scale_access import Block, ScaleAccess
from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.cuda.intrinsics.portable import device, fma, ops_for
from tilequant_kernels.jit.casts import i64
from tilequant_kernels.layout.target import Device

SIGN, WORD = 1 << 31, (1 << 32) - 1
_FAR = np.float32(2.0**60)


def sort_key(bits: Lanes) -> Lanes:
    """A float's bits as an unsigned integer that sorts as the float does, with NaN at the ends."""
    return (bits ^ (bits >> 31 | SIGN)) & WORD


def bits_of_key(key: Lanes) -> Lanes:
    return (key ^ ((key >> 31) - 1 | SIGN)) & WORD


to_key, from_key = device(sort_key), device(bits_of_key)


class _ScalesInRegisters(ScaleAccess):
    """Keeps scale codes in registers. A block's `number` is (those registers, its first index)."""

    def __init__(self, scheme: Scheme, ops: Ops) -> None:
        self.scheme, self.ops = scheme, ops

    def get(self, position: int) -> Reader:
        return device(lambda block: i64(block.number[0][block.number[1] + position]))

    def put(self, position: int) -> Callable[[Block, int], None]:
        mask = (1 << self.scheme.scale_tensors[position].field.bits) - 1

        @device
        def put(block: Any, code: int) -> None:
            block.number[0][block.number[1] + position] = code & mask

        return put


@device
def _divisor_of(step: np.float32) -> tuple[np.float32, ...]:
    """What `_divided` needs. Extreme steps are rescaled, so that the reciprocal stays normal.

    Division by zero is made to give +0.
    """
    zero, one = np.float32(0), np.float32(1)
    if step == 0:
        return zero, zero, one, one
    gain = _FAR if step < one / _FAR else one / _FAR if step > _FAR else one
    return gain, np.float32(-0.0), step * gain, one / (step * gain)


@device
def _divided(value: np.float32, divisor: tuple[np.float32, ...]) -> np.float32:
    """`value / step`, correctly rounded: a product by the reciprocal, then one Newton step."""
    gain, zero, step, reciprocal = divisor
    value = fma(value, gain, zero)
    quotient = value * reciprocal
    return fma(-fma(quotient, step, -value), reciprocal, quotient)


class BlockCoder(NamedTuple):
    """Device functions. `low` and `high` are the bits of the block's least and greatest values.

    held, terms = choose(block, low, high)  `held` says whether the format can hold the block
    code(value, terms)                      every lane of a warp must call it together
    """

    choose: Callable[..., tuple[bool, tuple]]
    code: Callable[[np.float32, tuple], int]


def block_coder(
    gpu: Device, scheme: Scheme, recipe: Recipe, value_at: Callable, sums_halves: bool
) -> BlockCoder:
    """`value_at(block, offset)` reads a value again, for the rules that need more than a range."""
    ops, is_owners = ops_for(gpu), recipe.ties != "even"
    access, from_bits = _ScalesInRegisters(scheme, ops), ops.from_bits
    nearest_code = (
        bisecting_rounder(scheme.levels, ops) if scheme.codebook else nearest(scheme, ops).code
    )
    owner_code, line = owner_rounder(scheme, recipe.ties if is_owners else "up", ops), access.line()
    is_two_level, put_last = has_tensor_scale(scheme), access.put(len(scheme.scale_tensors) - 1)
    rule = Rules(scheme, recipe, BlockAccess(value_at, access.put), ops).make(sums_halves)

    @device
    def choose(block: Block, low: int, high: int) -> tuple[bool, tuple]:
        tensor_scale = from_bits(block.params.tensor_scale_bits)
        if is_two_level:
            put_last(block, block.params.tensor_scale_bits)
        held, factor, origin = rule(block, from_bits(low), from_bits(high), tensor_scale)
        step, zero, offset = line(block)
        return bool(held), (factor, origin, zero, offset, _divisor_of(step))

    @device
    def code(value: np.float32, terms: tuple) -> int:
        factor, origin, zero, offset, divisor = terms
        if is_owners:
            return owner_code(value, factor, origin)
        return nearest_code(_divided(value - offset, divisor), zero)

    return BlockCoder(choose, code)
