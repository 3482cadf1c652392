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
from tilequant_kernels.planning.conv_windows import NO_IM2COL, im2col_walker
from tilequant_kernels.planning.problem import PADDING

from .configs import Mode
from .params import M_BLOCK_BYTES, GemmParams, GroupTables, MBlock, example_with

GROUP_M = 8  # segments that run together, so that they share weights in L2
corner_of, input_pixel, output_pixel, first_cell, tap_cell = im2col_walker(device, load)


class Addressing(NamedTuple):
    """Device functions. A `token` counts a segment's rows.

    segments(job)                          how many there are
    segment(job, number)
    source(job, segment, token)            the row of `x`, for a token that exists
    target(job, segment, token)            the row of `out`, or -1
    element(job, segment, token, column)   the value of `x` that meets the weights' index `column`
    """

    example: GemmParams
    m_blocks: Callable[..., int]
    m_block: Callable[..., MBlock]
    source: Callable[..., int]
    target: Callable[..., int]
    element: Any = None  # only the plain kernel needs it


def _element_reader(source: Callable[..., int]) -> Callable[..., np.float32]:
    @device
    def element(params: GemmParams, m_block: MBlock, token: int, column: int) -> np.float32:
        index = source(params, m_block, token) * params.x_pitch + column - m_block.shift
        return load_float(params.x, index, params.kind)

    return element


def _dense(block_m: int) -> Addressing:
    @device
    def m_block(params: GemmParams, number: int) -> MBlock:
        position = i64(number) * block_m
        return MBlock(
            position, min(params.m - position, block_m), 0, 0, 0, params.k, 0, position, 0
        )

    count = device(lambda params: u32((params.m + block_m - 1) // block_m))
    source = device(lambda params, m_block, token: m_block.position + token)
    target = device(lambda params, at, token: at.position + token if token < at.rows else -1)
    return Addressing(example_with(0), count, m_block, source, target, _element_reader(source))


def _grouped() -> Addressing:
    word = device(lambda array, index: load(np.int64, array + 8 * index))

    @device
    def m_block(params: GemmParams, number: int) -> MBlock:
        at = params.rows.m_blocks + i64(number) * M_BLOCK_BYTES
        return MBlock(
            word(at, 0), word(at, 1), word(at, 2), word(at, 3), word(at, 4),
            word(at, 5), word(at, 6), word(at, 7), word(at, 8),
        )  # fmt: skip

    @device
    def target(params: GemmParams, m_block: MBlock, token: int) -> int:
        return word(params.rows.order, m_block.position + token) if token < m_block.rows else -1

    count = device(lambda params: u32(word(params.rows.total, 0)))
    source = device(lambda params, at, token: word(params.rows.sources, at.position + token))
    example = example_with(GroupTables(0, 0, 0, 0))
    return Addressing(example, count, m_block, source, target, _element_reader(source))


def _conv() -> Addressing:
    @device
    def target(params: GemmParams, m_block: MBlock, token: int) -> int:
        return output_pixel(params.rows, corner_of(params.rows, m_block.position), token)

    @device
    def element(params: GemmParams, m_block: MBlock, token: int, column: int) -> np.float32:
        im2col = params.rows
        tap, channel = divmod(column, params.k // im2col.taps)
        cell = first_cell(im2col, token) + tap_cell(im2col, tap)
        pixel = input_pixel(im2col, corner_of(im2col, m_block.position), cell)
        if pixel < 0 or channel >= im2col.channels:
            return np.float32(0)
        return load_float(params.x, pixel * params.x_pitch + channel, params.kind)

    count = device(lambda params: u32(params.m))  # of patches
    m_block = device(
        lambda params, at: MBlock(i64(at), params.rows.pixels, 0, 0, 0, params.k, 0, 0, 0)
    )
    return Addressing(example_with(NO_IM2COL), count, m_block, target, target, element)


def addressing(mode: Mode, block_m: int) -> Addressing:
    return _dense(block_m) if mode == "dense" else _grouped() if mode == "grouped" else _conv()


@device
def rasterize(block: int, m_blocks: int, transposed: int) -> tuple[int, int]:
    """A block's segment, and its place along N."""
    if m_blocks == 1:  # products so short notice two divisions
        return u32(0), u32(block)
    band, inside = divmod(block, u32(GROUP_M * transposed))
    column, row = divmod(u32(inside), u32(min(GROUP_M, m_blocks - band * GROUP_M)))
    return u32(band * GROUP_M + row), u32(column)


@device
def bias_of(params: GemmParams, m_block: MBlock, column: int) -> np.float32:
    """What is added to a column's sums."""
    if m_block.matrix < 0:
        return np.float32(0 if m_block.matrix == PADDING else np.nan)
    if params.bias and 0 <= column < params.n:
        index = m_block.matrix * params.bias_pitch + column * params.bias_stride
        return load_float(params.bias, index, params.bias_kind)
    return np.float32(-0.0)
