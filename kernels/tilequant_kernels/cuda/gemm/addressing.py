"""How a GEMM kernel finds its rows of `x` and of `out`. Each `Mode` has one `Addressing`.

A thread block works on one `MBlock`. A dense product finds it by arithmetic, and a grouped one in
the tables that `grouped/sort_rows.py` fills. A convolution's is a tile of output pixels.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tilequant_kernels.cuda.intrinsics.portable import device, load, load_float
from tilequant_kernels.jit.casts import i64, u32
from tilequant_kernels.planning.conv_windows import NO_IM2COL, im2col_walker

from .configs import Mode
from .params import M_BLOCK_BYTES, GemmParams, GroupTables, MBlock, example_with

GROUP_M = 8
corner_of, input_pixel, output_pixel, first_cell, tap_cell = im2col_walker(device, load)


class Addressing(NamedTuple):
    """Device functions. `token` counts the rows of an M block from zero.

    m_blocks(params)                         how many there are
    m_block(params, number)
    source(params, m_block, token)           the row of `x`, for a token that exists
    target(params, m_block, token)           the row of `out`, or -1
    element(params, m_block, token, column)  the value of `x` that meets the weights' index `column`
    """

    example: GemmParams
    m_blocks: Callable[..., int]
    m_block: Callable[..., MBlock]
    source: Callable[..., int]
    target: Callable[..., int]
    element: Any = None  # only the SIMT kernel needs it


def _element_reader(source: Callable[..., int]) -> Callable[..., np.float32]:
    @device
    def element(params: GemmParams, m_block: MBlock, token: int, column: int) -> np.float32:
        index = source(params, m_block, token) * params.x_pitch + column - m_block.x_shift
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
        at = params.row_info.m_blocks + i64(number) * M_BLOCK_BYTES
        return MBlock(
            word(at, 0), word(at, 1), word(at, 2), word(at, 3), word(at, 4),
            word(at, 5), word(at, 6), word(at, 7), word(at, 8),
        )  # fmt: skip

    @device
    def target(params: GemmParams, m_block: MBlock, token: int) -> int:
        return word(params.row_info.order, m_block.position + token) if token < m_block.rows else -1

    count = device(lambda params: u32(word(params.row_info.total, 0)))
    source = device(lambda params, at, token: word(params.row_info.sources, at.position + token))
    example = example_with(GroupTables(0, 0, 0, 0))
    return Addressing(example, count, m_block, source, target, _element_reader(source))


def _conv() -> Addressing:
    @device
    def target(params: GemmParams, m_block: MBlock, token: int) -> int:
        return output_pixel(params.row_info, corner_of(params.row_info, m_block.position), token)

    @device
    def element(params: GemmParams, m_block: MBlock, token: int, column: int) -> np.float32:
        im2col = params.row_info
        tap, channel = divmod(column, params.k // im2col.taps)
        cell = first_cell(im2col, token) + tap_cell(im2col, tap)
        pixel = input_pixel(im2col, corner_of(im2col, m_block.position), cell)
        if pixel < 0 or channel >= im2col.channels:
            return np.float32(0)
        return load_float(params.x, pixel * params.x_pitch + channel, params.kind)

    count = device(lambda params: u32(params.m))  # here, of output tiles
    m_block = device(
        lambda params, at: MBlock(i64(at), params.row_info.pixels, 0, 0, 0, params.k, 0, 0, 0)
    )
    return Addressing(example_with(NO_IM2COL), count, m_block, target, target, element)


def addressing(mode: Mode, block_m: int) -> Addressing:
    return _dense(block_m) if mode == "dense" else _grouped() if mode == "grouped" else _conv()


@device
def rasterize(block: int, m_blocks: int, n_blocks: int) -> tuple[int, int]:
    """A thread block's M block and N block, in an order that goes down `GROUP_M` M blocks first.

    Blocks that run at the same time then share their weights through L2.
    """
    if m_blocks == 1:  # such a product is so short that two divisions would show
        return u32(0), u32(block)
    group, inside = divmod(block, u32(GROUP_M * n_blocks))
    column, row = divmod(u32(inside), u32(min(GROUP_M, m_blocks - group * GROUP_M)))
    return u32(group * GROUP_M + row), u32(column)
