"""The checks that `conv` and `resample` share."""

from numbers import Integral
from typing import Any

import numpy as np

LONGEST_AXIS = 1 << 29  # so that kernels can hold any coordinate, or sum of two, in 32 bits


def require_image(op: str, shape: tuple[int, ...]) -> int:
    """The number of spatial axes."""
    if not 3 <= len(shape) <= 5 or max(shape) > LONGEST_AXIS:
        raise ValueError(
            f"{op}: x must have shape (B, *spatial, C), with 1 to 3 spatial axes and none past "
            f"2**29, but has shape {shape}. For a single image, add a batch axis with x[None]."
        )
    return len(shape) - 2


def per_axis(op: str, what: str, given: Any, axes: int, least: int) -> tuple[int, ...]:
    """One integer for each spatial axis, from that many or from one."""
    plain = given.tolist() if isinstance(given, np.ndarray) else given
    values = tuple(plain) if isinstance(plain, tuple | list) else (plain,) * axes
    are_integers = all(isinstance(v, Integral) and not isinstance(v, bool) for v in values)
    if (
        len(values) != axes
        or not are_integers
        or not least <= min(values) <= max(values) <= LONGEST_AXIS
    ):
        raise ValueError(
            f"{op}: {what} must be an integer from {least} to 2**29, or {axes} of them, but got "
            f"{given!r}."
        )
    return tuple(map(int, values))
