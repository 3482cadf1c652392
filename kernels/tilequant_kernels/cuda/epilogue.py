"""Finishing a tensor-core product: outer scales, bias, rounding, and the store.

A lane's four sums are for two neighbouring tokens of one weight row, then of the next row.
"""

from collections.abc import Callable

import numpy as np

from ..casts import i32
from .instructions import Halves, load_four, store_word_if
from .kernel import Address
from .portable import device, fma, load_float
from .tiles import Product

Floats = tuple[np.float32, ...]
NO_SUMS = (np.float32(0),) * 4


@device
def added(a: Floats, b: Floats) -> Floats:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]


@device
def factors_of(job: Product, row: int) -> Floats:
    """The outer scale and the normaliser of `row`, then of the next."""
    return load_four(job.weights.factors + 8 * row)


@device
def bias_of(job: Product, row: int) -> np.float32:
    if job.bias and row < job.weights.rows:
        return load_float(job.bias, row * job.bias_stride, job.bias_kind)
    return np.float32(-0.0)


def sums_writer(halves: Halves) -> Callable[..., None]:
    """Make `write(target, pitch, room, sums, scales, biases)`; `room` tokens exist from here."""
    pack = halves.pack

    @device
    def write(
        target: Address, pitch: int, room: int, sums: Floats, scales: Floats, biases: Floats
    ) -> None:
        first = pack(fma(sums[0], scales[0], biases[0]), fma(sums[2], scales[1], biases[1]))
        second = pack(fma(sums[1], scales[0], biases[0]), fma(sums[3], scales[1], biases[1]))
        store_word_if(target, first, room > 0)
        store_word_if(target + pitch, second, room > 1)

    return write


@device
def place_of(job: Product, token: int, row: int) -> tuple[Address, int]:
    """Where a lane's first pair of outputs goes, and how many tokens exist from there."""
    room = min(job.m - token, 1 << 30) if row < job.weights.rows else 0
    return job.out + 2 * (token * job.out_pitch + row), i32(room)
