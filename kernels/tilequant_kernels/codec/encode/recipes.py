"""Recipes: how an encoder chooses a block's scale, and how it rounds the block's values."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.layout.fields import Index
from tilequant_kernels.layout.numbers import HALVED_UE8M0, UE8M0

Rule = Literal[
    "up", "nearest", "floor", "even", "ceil", "stochastic",
    "log2", "half up", "peak", "signed peak", "mean", "span",
]  # fmt: skip
Ties = Literal["even", "up", "away", "inward", "sign"]

MX_RULES = ("floor", "even", "ceil")
QUICK, THOROUGH = 1, 3  # search budgets: the candidates tried grow in proportion


@dataclass(frozen=True)
class Recipe:
    """`rule` names a function of `rules.py`, and `divisor` is the level that it aims at.

    ties      where a value halfway between two levels goes. Under "up" and "away", values are
              rounded against the scale before it is stored, as ggml and tract do. "sign" is
              for one bit, and gives both zeros the upper level.
    budgets   one for each search that then improves on the rule's scales, in order
    """

    rule: Rule = "up"
    divisor: float = 1.0
    ties: Ties = "even"
    budgets: tuple[int, ...] = ()

    @property
    def is_stochastic(self) -> bool:
        """If so, every value lies between two levels, and goes to one of them at random."""
        return self.rule == "stochastic"


class Reach(NamedTuple):
    """The lowest and the highest level that an encoder may choose, less any implicit zero."""

    bottom: float
    top: float

    @staticmethod
    def of(scheme: Scheme) -> "Reach":
        if not isinstance(scheme.field, Index):
            number = scheme.field.value_format
            return Reach(number.lowest, number.largest)
        bottom, top = float(scheme.levels.min()), float(scheme.levels.max())
        return Reach(bottom, -bottom if scheme.is_ternary else top)

    @property
    def width(self) -> float:
        return self.top - self.bottom


def has_power_scales(scheme: Scheme) -> bool:
    """Whether the MX rules apply: plain values under scales that are powers of two."""
    scale = scheme.with_role("scale")[-1].field.scale_format
    return scale in (UE8M0, HALVED_UE8M0) and not isinstance(scheme.field, Index)


def is_nested(scheme: Scheme) -> bool:
    """Whether blocks have sub-blocks, whose small integer scales share a float one."""
    return sum(scales.block is not None for scales in scheme.with_role("scale")) > 1


def needs_host(scheme: Scheme, recipe: Any) -> bool:
    """Whether encoding takes a search or random draws, which only the CPU has."""
    return bool(recipe.budgets) or recipe.is_stochastic or is_nested(scheme)


def has_tensor_scale(scheme: Scheme) -> bool:
    """If so, it is the last scale tensor."""
    return len(scheme.with_role("scale")) > 1 and not is_nested(scheme)


def superblock_length(scheme: Scheme) -> int | None:
    """The columns that an encoder must see together, or None for a whole row."""
    return scheme.scale_tensors[is_nested(scheme)].block


def wanted_scale_terms(scheme: Scheme, recipe: Recipe) -> tuple[np.float32, np.float32]:
    """The two divisors in a symmetric block's wanted scale: `max(low / first, high / second)`."""
    bottom, top = Reach.of(scheme)
    # A full range reaches half a step past its top, which only rounding to nearest can afford.
    if not (isinstance(scheme.field, Index) or recipe.is_stochastic):
        bottom, top = (bottom - top) / 2, (top - bottom) / 2
    bottom, top = bottom if bottom < 0 else -top, top if top > 0 else -bottom
    return np.float32(bottom * scheme.unit), np.float32(top * scheme.unit)


def tensor_scale(scheme: Scheme, recipe: Recipe, low: np.float32, high: np.float32) -> np.float32:
    """The scale that brings the largest block scale to the top of its format."""
    largest = np.float32(scheme.scale_tensors[0].field.scale_format.largest)
    below, above = wanted_scale_terms(scheme, recipe)
    with np.errstate(over="ignore"):
        if recipe.rule == "nearest":
            scale = max(-low, high) / (above * largest)
        elif scheme.is_affine:
            steps = np.float32(Reach.of(scheme).width - recipe.is_stochastic)
            scale = (high / steps - low / steps) / largest
        else:
            scale = max(low / below, high / above) / largest
    return scale or np.float32(1)
