"""The job that every product kernel takes, and the ways in which it addresses rows.

A block of threads works on a segment: a few rows of the result that share a matrix and a range
of K. Dense products find theirs by arithmetic, listed ones in a table that `listing.py` fills,
and a convolution's are its patches.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tilequant_kernels.cuda.intrinsics.portable import device, load, load_float
from tilequant_kernels.jit.casts import i64, u32
from tilequant_kernels.planning.conv_windows import NO_WINDOW, window_walker
from tilequant_kernels.planning.problem import PADDING

from .configs import Mode
from .params import SEGMENT_BYTES, Listed, Product, Segment, example_with

BAND = 8  # segments that run together, so that they share weights in L2
corner_of, input_pixel, output_pixel, first_cell, tap_cell = window_walker(device, load)


class Addressing(NamedTuple):
    """Device functions. A `token` counts a segment's rows.

    segments(job)                          how many there are
    segment(job, number)
    source(job, segment, token)            the row of `x`, for a token that exists
    target(job, segment, token)            the row of `out`, or -1
    element(job, segment, token, column)   the value of `x` that meets the weights' index `column`
    """

    example: Product
    segments: Callable[..., int]
    segment: Callable[..., Segment]
    source: Callable[..., int]
    target: Callable[..., int]
    element: Any = None  # only the plain kernel needs it


def _element_reader(source: Callable[..., int]) -> Callable[..., np.float32]:
    @device
    def element(job: Product, segment: Segment, token: int, column: int) -> np.float32:
        index = source(job, segment, token) * job.x_pitch + column - segment.shift
        return load_float(job.x, index, job.kind)

    return element


def _dense(tokens: int) -> Addressing:
    @device
    def segment(job: Product, number: int) -> Segment:
        position = i64(number) * tokens
        return Segment(position, min(job.m - position, tokens), 0, 0, 0, job.k, 0, position, 0)

    count = device(lambda job: u32((job.m + tokens - 1) // tokens))
    source = device(lambda job, segment, token: segment.position + token)
    target = device(lambda job, at, token: at.position + token if token < at.rows else -1)
    return Addressing(example_with(0), count, segment, source, target, _element_reader(source))


def _listed() -> Addressing:
    word = device(lambda array, index: load(np.int64, array + 8 * index))

    @device
    def segment(job: Product, number: int) -> Segment:
        at = job.rows.segments + i64(number) * SEGMENT_BYTES
        return Segment(
            word(at, 0), word(at, 1), word(at, 2), word(at, 3), word(at, 4),
            word(at, 5), word(at, 6), word(at, 7), word(at, 8),
        )  # fmt: skip

    @device
    def target(job: Product, segment: Segment, token: int) -> int:
        return word(job.rows.order, segment.position + token) if token < segment.rows else -1

    count = device(lambda job: u32(word(job.rows.total, 0)))
    source = device(lambda job, at, token: word(job.rows.sources, at.position + token))
    example = example_with(Listed(0, 0, 0, 0))
    return Addressing(example, count, segment, source, target, _element_reader(source))


def _window() -> Addressing:
    @device
    def target(job: Product, segment: Segment, token: int) -> int:
        return output_pixel(job.rows, corner_of(job.rows, segment.position), token)

    @device
    def element(job: Product, segment: Segment, token: int, column: int) -> np.float32:
        window = job.rows
        tap, channel = divmod(column, job.k // window.taps)
        cell = first_cell(window, token) + tap_cell(window, tap)
        pixel = input_pixel(window, corner_of(window, segment.position), cell)
        if pixel < 0 or channel >= window.channels:
            return np.float32(0)
        return load_float(job.x, pixel * job.x_pitch + channel, job.kind)

    count = device(lambda job: u32(job.m))  # of patches
    segment = device(lambda job, at: Segment(i64(at), job.rows.pixels, 0, 0, 0, job.k, 0, 0, 0))
    return Addressing(example_with(NO_WINDOW), count, segment, target, target, element)


def addressing(mode: Mode, tokens: int) -> Addressing:
    return _dense(tokens) if mode == "dense" else _listed() if mode == "listed" else _window()


@device
def banded(block: int, segments: int, across: int) -> tuple[int, int]:
    """A block's segment, and its place along N."""
    if segments == 1:  # products so short notice two divisions
        return u32(0), u32(block)
    band, inside = divmod(block, u32(BAND * across))
    column, row = divmod(u32(inside), u32(min(BAND, segments - band * BAND)))
    return u32(band * BAND + row), u32(column)


@device
def bias_of(job: Product, segment: Segment, column: int) -> np.float32:
    """What is added to a column's sums."""
    if segment.matrix < 0:
        return np.float32(0 if segment.matrix == PADDING else np.nan)
    if job.bias and 0 <= column < job.n:
        index = segment.matrix * job.bias_pitch + column * job.bias_stride
        return load_float(job.bias, index, job.bias_kind)
    return np.float32(-0.0)
