"""Encodes bands of float32 on the CPU: for each block a rule, any searches, then rounding."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba.types import float32, uint8

from tilequant_kernels.codec.encode.recipes import (
    Recipe,
    has_tensor_scale,
    is_nested,
    superblock_length,
)
from tilequant_kernels.codec.encode.request import RUN, Encoding, Report
from tilequant_kernels.codec.encode.rounding import (
    MAGNITUDE,
    nearest,
    owner_rounder,
    stochastic_rounder,
)
from tilequant_kernels.codec.encode.rules import BlockAccess, Rules
from tilequant_kernels.codec.encode.scale_access import Block, ScaleAccess
from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.cpu.intrinsics.isa import Isa
from tilequant_kernels.cpu.intrinsics.isa_ops import vector_ops
from tilequant_kernels.cpu.intrinsics.njit import Task, inline
from tilequant_kernels.cpu.intrinsics.primitives import Tile
from tilequant_kernels.cpu.intrinsics.vec import convert, load, store, zeros
from tilequant_kernels.cpu.runtime import pool, thread_count
from tilequant_kernels.cpu.runtime.loader import address_of, compiled, host_isa, pack_params
from tilequant_kernels.jit.params import WHOLE_ROW, Address, per_scale_tensor
from tilequant_kernels.layout.counting import ceil_div
from tilequant_kernels.storage.base import Band, padded

from .blocks import NO_ENCODE_PARAMS, EncodeParams, Run, measure, run_at, start_of, value_at
from .fitting import Float, norm_finder
from .search import Nested, flat_search, stored_error

TASK_VALUES = 1 << 14  # ten microseconds of the quickest encoder


def _over_blocks(length: int | None, visit: Callable[[Block], tuple[int, int]]) -> Task:
    """Call `visit` on each of a task's blocks, and report the largest pair that it returns."""
    step, is_whole = length or WHOLE_ROW, length == RUN

    @inline
    def task(params: EncodeParams, number: int) -> None:
        blocks, first = (params.columns + step - 1) // step, number * params.task_blocks
        row, column, peak, refused = first // blocks, first % blocks * step, 0, 0
        for index in range(first, min(first + params.task_blocks, params.rows * blocks)):
            if is_whole or column + step <= params.columns:  # a constant count unrolls the loops
                found = visit(Block(params, row, column, step, index))
            else:
                found = visit(Block(params, row, column, params.columns - column, index))
            peak, refused = max(peak, found[0]), max(refused, found[1])
            row, column = (row, column + step) if column + step < params.columns else (row + 1, 0)
        store(np.int32(peak), params.reports + 8 * number)
        store(np.int32(refused), params.reports + 8 * number + 4)

    return task


def measure_blocks(length: int | None) -> Task:
    @inline
    def visit(block: Block) -> tuple[int, int]:
        low, high = measure(block)
        store(low, block.params.ranges + 8 * block.number)
        store(high, block.params.ranges + 8 * block.number + 4)
        return 0, 0

    return _over_blocks(length, visit)


def _run_coder(access: ScaleAccess, recipe: Recipe) -> Callable[[Tile, Float, Address], Tile]:
    """Make `code(t, zero_point, draws)`. Only a stochastic recipe reads the draws."""
    if recipe.is_stochastic:
        drawn_code = stochastic_rounder(access.scheme, access.ops)
        return inline(lambda t, zero, draws: drawn_code(t, zero, load(Run, draws)))
    nearest_code = nearest(access.scheme, access.ops).code
    return inline(lambda t, zero, draws: nearest_code(t, zero))


def _code_writer(access: ScaleAccess, recipe: Recipe) -> Callable[[Block, Float, Float], None]:
    scheme, line = access.scheme, access.line()
    code, group_size = _run_coder(access, recipe), scheme.scale_tensors[0].block or WHOLE_ROW

    @inline
    def write_rounded(block: Block, factor: Float, origin: Float) -> None:
        for first in range(0, block.length, group_size):
            part = Block(block.params, block.row, block.column + first, 0, block.number)
            step, zero, offset = line(part)
            for at in range(first, min(first + group_size, block.length), RUN):
                t = (run_at(block, at) - offset) / step if step != 0 else zeros(Run)
                codes = code(t, zero, block.params.draws + 4 * (start_of(block) + at))
                store(convert(codes, uint8), block.params.codes + start_of(block) + at)

    if recipe.ties == "even" or recipe.budgets:
        return write_rounded
    owner_code = owner_rounder(scheme, recipe.ties, access.ops)

    @inline
    def write_as_owner(block: Block, factor: Float, origin: Float) -> None:
        for at in range(0, block.length, RUN):
            codes = owner_code(run_at(block, at), factor, origin)
            store(convert(codes, uint8), block.params.codes + start_of(block) + at)

    return write_as_owner


def encode_blocks(scheme: Scheme, recipe: Recipe, sums_halves: bool, rates: bool, isa: Isa) -> Task:
    """With `rates`, it writes each block's error in place of its codes."""
    access = ScaleAccess(scheme, vector_ops(isa), load, store)
    if is_nested(scheme):
        rule, search = Nested(access, isa).up(), Nested(access, isa).search()
    else:
        rules = Rules(scheme, recipe, BlockAccess(value_at, access.put), access.ops)
        rule, search = rules.make(sums_halves), flat_search(access, isa)
    to_bits, from_bits, budgets = access.ops.to_bits, access.ops.from_bits, recipe.budgets
    write_codes = _code_writer(access, recipe)
    error = stored_error(access, isa)
    norm_of = norm_finder(isa)

    @inline
    def improve(block: Block, peak: Float) -> None:
        for budget in budgets:
            search(block, norm_of(peak), budget)

    @inline
    def rate(block: Block, factor: Float, origin: Float) -> None:
        norm = load(float32, block.params.errors + 4 * block.number)
        store(error(block, norm), block.params.errors + 4 * block.number)

    refine = improve if budgets else inline(lambda block, peak: None)
    finish = rate if rates else write_codes

    @inline
    def visit(block: Block) -> tuple[int, int]:
        low, high = measure(block)
        peak = max(to_bits(low) & MAGNITUDE, to_bits(high) & MAGNITUDE)
        if block.params.ranges:
            given = block.params.ranges + 8 * block.number
            low, high = load(float32, given), load(float32, given + 4)
        held, factor, origin = rule(block, low, high, from_bits(block.params.tensor_scale_bits))
        refine(block, from_bits(peak))
        finish(block, factor, origin)
        return peak, 0 if held else peak

    return _over_blocks(superblock_length(scheme), visit)


def _run(entry: int, x: np.ndarray, length: int | None, **fields: Any) -> Report:
    rows, columns = x.shape
    task_blocks = ceil_div(TASK_VALUES, min(length or columns, columns) or 1)
    tasks = ceil_div(rows * ceil_div(columns, length or WHOLE_ROW), task_blocks)
    reports = np.empty((tasks, 2), np.int32)
    params = NO_ENCODE_PARAMS._replace(
        rows=rows,
        columns=columns,
        task_blocks=task_blocks,
        x=address_of(x),
        reports=address_of(reports),
        **fields,
    )
    pool.run(entry, pack_params(params), tasks, thread_count.count)
    return Report.of(reports)


def block_ranges(x: np.ndarray, length: int | None) -> np.ndarray:
    """float32 [rows, blocks, 2]: the least and the greatest of each `length` columns of `x`."""
    blocks = ceil_div(x.shape[1], length) if length else 1
    ranges = np.zeros((len(x), blocks, 2), np.float32)
    entry = compiled(measure_blocks, NO_ENCODE_PARAMS, length)
    _run(entry, padded(x, 1, RUN), length, ranges=address_of(ranges))
    return ranges


def encode_band(
    x: np.ndarray, encoding: Encoding, ranges: np.ndarray | None, errors: np.ndarray | None = None
) -> tuple[Band, Report]:
    """Encode contiguous float32 rows, taking the blocks' `ranges` as given if there are any.

    `errors`, float32 [rows, blocks], asks for errors instead of codes. It arrives holding the
    factor to multiply each block by first.
    """
    scheme, recipe, tensor_scale, importance, sums_halves, _, random = encoding
    (rows, columns), values = x.shape, padded(x, 1, RUN)
    codes = np.empty(values.shape, np.uint8)
    scale_tensors = [
        np.zeros((rows, scales.width(columns)), scales.dtype) for scales in scheme.scale_tensors
    ]
    if has_tensor_scale(scheme):
        scale_tensors[-1][:] = tensor_scale.view(np.uint32)
    weights = np.zeros(values.shape[1] * (bool(recipe.budgets) or errors is not None), np.float32)
    weights[:columns] = 1 if importance is None else importance
    draws = None if random is None else padded(random.random(x.shape, np.float32), 1, RUN)

    options = scheme, recipe, sums_halves, errors is not None, host_isa()
    report = _run(
        compiled(encode_blocks, NO_ENCODE_PARAMS, *options),
        values,
        superblock_length(scheme),
        tensor_scale_bits=int(tensor_scale.view(np.int32)),
        codes=address_of(codes),
        ranges=0 if ranges is None else address_of(ranges),
        importance=address_of(weights),
        errors=0 if errors is None else address_of(errors),
        scale_tensors=per_scale_tensor([address_of(scales) for scales in scale_tensors]),
        draws=0 if draws is None else address_of(draws),
    )
    return Band(codes[:, :columns], tuple(scale_tensors)), report
