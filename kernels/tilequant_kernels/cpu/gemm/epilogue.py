"""The epilogue: what turns finished sums into values of the result. Every loop nest uses it.

It works on lines of NR sums, one for each row of `x`. docs/extending.md says how to add a step.
"""

import functools
from collections.abc import Callable

from numba.types import float32, int64

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.cpu.intrinsics.njit import inline, routine
from tilequant_kernels.cpu.intrinsics.primitives import Tile, Vec
from tilequant_kernels.cpu.intrinsics.vec import (
    NO_ADDEND,
    copy_bytes,
    filled,
    load,
    on_stack,
    store,
)
from tilequant_kernels.cpu.runtime.atomics import call_pointer
from tilequant_kernels.jit.params import Address
from tilequant_kernels.layout.axes import Axis

from .m_blocks import MBlock
from .params import GemmParams

Extent = tuple[int, int]  # the first of some rows, panels or steps, and their count


def epilogue(scheme: Scheme, contracted: Axis, nr: int) -> Callable[..., None]:
    """Make `finish(params, m_block, order, lines, rows, panel)`, for a sum over `contracted`.

    `lines` holds the sums for these `rows` of the M block, and is overwritten. `order` lists each
    position's row of the result, with -1 for none. If it is null, the rows follow one another.
    """
    return _epilogue(bool(scheme.scale_loads(contracted).epilogue), nr)


@functools.cache  # so that formats share its compilation
def _epilogue(has_channel_scales: bool, nr: int) -> Callable[..., None]:
    Line = Vec(float32, nr)

    @inline
    def load_columns(address: Address, start: int, stop: int) -> Tile:
        """Only the lanes from `start` to `stop` are columns of the result, and may be read."""
        if stop - start == nr:
            return load(Line, address)
        edge = on_stack(Line)
        store(filled(Line, NO_ADDEND), edge)
        copy_bytes(edge + 4 * start, address + 4 * start, 4 * (stop - start))
        return load(Line, edge)

    @routine
    def fuse(steps: tuple, line: Address, offset: int, start: int, stop: int) -> None:
        """In place, for the line that goes `offset` bytes into the result."""
        function, gates, residual = steps
        if function:
            call_pointer(function, 0, line)
        sums = load(Line, line)
        if gates:
            sums *= load_columns(gates + offset, start, stop)
        if residual:
            sums += load_columns(residual + offset, start, stop)
        store(sums, line)

    @inline
    def finish(
        params: GemmParams,
        m_block: MBlock,
        order: Address,
        lines: Address,
        rows: Extent,
        panel: int,
    ) -> None:
        first_row, height = rows
        column, position = panel * nr - m_block.n_start, m_block.position + first_row
        start, stop = max(-column, 0), min(params.n - column, nr)
        bias, steps = filled(Line, NO_ADDEND), (params.function, params.gates, params.residual)
        if params.bias:
            biases = params.bias + 4 * m_block.matrix * params.bias_pitch
            bias = load_columns(biases + 4 * column, start, stop)
        for index in range(min(height, m_block.rows - first_row)):
            line = lines + 4 * nr * index
            sums = load(Line, line)
            if has_channel_scales:
                sums *= load(Line, params.weights.channel_scales + 4 * panel * nr)
            sums += bias

            row = load(int64, order + 8 * (position + index)) if order else position + index
            offset = 4 * (row * params.n + column)
            if params.function | params.gates | params.residual:
                store(sums, line)
                fuse(steps, line, offset, start, stop)
                sums = load(Line, line)

            target = params.out + offset
            if row >= 0 and stop - start == nr:
                store(sums, target)
            elif row >= 0:
                store(sums, line)
                copy_bytes(target + 4 * start, line + 4 * start, 4 * (stop - start))

    return finish
