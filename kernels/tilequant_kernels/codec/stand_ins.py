"""Codebooks of one kind share their kernels, which are compiled for a stand-in of that kind.

So whatever a kernel takes from a codebook's values must be linked, as `jit/linked.py` describes,
or else be part of its kind.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tilequant_kernels.layout.numbers import BF16, E4M3

from .decoders.ops import Ops
from .scheme import Scheme


class _Kind(NamedTuple):
    """What the makers of kernels branch on."""

    is_sorted: bool
    fits_bfloat16: bool
    fits_a_byte: bool  # as integers or as FP8: such tables have decoders of their own
    scale: float

    @staticmethod
    def of(scheme: Scheme) -> "_Kind":
        levels, codes = scheme.levels, scheme.codes()
        with np.errstate(over="ignore", invalid="ignore"):
            are_fp8 = np.array_equal(levels.astype(E4M3.dtype), levels)
        are_integers = bool(np.isin(levels, np.arange(-128, 128)).all() or codes.as_bytes)
        is_sorted = bool((levels[1:] >= levels[:-1]).all())
        return _Kind(is_sorted, codes.fits_bfloat16, are_fp8 or are_integers, codes.codebook_scale)


def _stand_in(scheme: Scheme, keeps_scale: bool) -> Scheme:
    if scheme.codebook is None or len(scheme.group_scales) > 1:
        return scheme
    kind = _Kind.of(scheme) if keeps_scale else _Kind.of(scheme)._replace(scale=1.0)
    levels = (
        kind.scale * np.linspace(-0.6, 0.7, len(scheme.codebook))[:: 1 if kind.is_sorted else -1]
    )
    rounded = levels.astype(BF16.dtype if kind.fits_bfloat16 else np.float32)
    stand_in = replace(scheme, codebook=tuple(map(float, rounded)))
    return stand_in if not kind.fits_a_byte and _Kind.of(stand_in) == kind else scheme


def with_stand_ins(options: tuple, keeps_scale: bool) -> tuple:
    """A maker's options. `keeps_scale` is for kernels that `Codes.codebook_scale` is built into."""
    return tuple(_stand_in(one, keeps_scale) if isinstance(one, Scheme) else one for one in options)


def from_levels(scheme: Scheme, ops: Ops, *numbers: Any) -> Callable[[int], np.float32]:
    """Make `number(index)`, for float32 `numbers` that follow from the scheme's levels."""
    values = tuple(map(np.float32, numbers))
    return ops.linked(np.array(values)) if scheme.codebook else ops.jit(lambda at: values[at])
