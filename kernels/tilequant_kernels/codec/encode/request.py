"""What an encoding kernel is given, and what it reports."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tilequant_kernels.codec.scheme import Scheme

from .recipes import Recipe

RUN = 16  # values in a run, an encoder's vector; every block is a whole number of runs


class Encoding(NamedTuple):
    """A request to encode some rows.

    tensor_scale  1 if the scheme has none
    importance    float32 [columns], the weight of each column's squared error
    sums_halves   whether the input was float16
    feedback      takes a band's values and the band, and gives one with better codes
    random        what a stochastic recipe draws from: one float32 for each value, in order
    """

    scheme: Scheme
    recipe: Recipe
    tensor_scale: np.float32
    importance: np.ndarray | None = None
    sums_halves: bool = False
    feedback: Callable[[np.ndarray, Any], Any] | None = None
    random: "np.random.Generator | None" = None


class Report(NamedTuple):
    """The largest magnitudes met: of all blocks, and of those that the format cannot hold.

    `peak` is not finite if any value was not. A GPU leaves it zero below 2**100.
    """

    peak: float
    refused: float

    @staticmethod
    def of(bits: np.ndarray) -> "Report":
        """From int32 [..., 2]: magnitudes as their bits, which order NaN above infinity."""
        return Report(*bits.reshape(-1, 2).max(axis=0, initial=0).view(np.float32).tolist())
