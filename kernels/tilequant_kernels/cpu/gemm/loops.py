"""The loop nests around the micro-kernels. A task is one M block times one N block of panels.

    fused   for each weight panel, for each panel of `x`: decode and multiply, over all of K
    staged  for each KC of K: decode the N block into a stage; then for each panel of `x`, for each
            weight panel: multiply, and add to the partial sums. These are BLIS's inner loops.

The plan says which of an M block's rows go to which. Tasks own disjoint outputs and never split
K, so the thread count cannot change a result.
"""

from collections.abc import Callable

from numba.types import float32

from tilequant_kernels.codec.encode.request import RUN
from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.cpu.intrinsics.isa import Isa
from tilequant_kernels.cpu.intrinsics.njit import Task, inline, routine
from tilequant_kernels.cpu.intrinsics.primitives import Tile, Vec
from tilequant_kernels.cpu.intrinsics.vec import on_stack, opaque, store, zeros
from tilequant_kernels.cpu.runtime.pool import SCRATCH_BYTES
from tilequant_kernels.cpu.storage.layout import PackedWeights
from tilequant_kernels.cpu.storage.pack import row_decoder
from tilequant_kernels.cpu.storage.readers import step_prefetcher
from tilequant_kernels.jit.params import Address
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.layout.axes import Axis, K, N
from tilequant_kernels.layout.fields import Field

from .epilogue import Extent, epilogue
from .m_blocks import MBlock
from .microkernel import MicroKernels, PrefetchShare
from .microkernel_amx import AmxKernels, with_tile_registers
from .microkernel_f32 import FloatKernels
from .microkernel_int8 import Int8Kernels
from .params import GemmParams, m_block_at, steps_of
from .partial_sums import SUMS_BYTES, TOTALS, accumulator, carry
from .planning import KC, NC

_CARRY_STEPS = 256  # the fused kernel adds once a step; adding this many errs by 8e-6 at most


def _panel_bytes(kernels: MicroKernels) -> int:
    return KC // STRAND * kernels.step_lines * 4 * kernels.isa.nr


def _fused_x_panel(kernels: MicroKernels, fused_mrs: tuple[int, ...]) -> Callable[..., None]:
    """Make `multiply(params, m_block, first, panel, scratch)`, for `x` from row `first`."""
    nr = kernels.isa.nr
    mr = kernels.mr
    x_block_bytes = kernels.x_block.nbytes
    finish, Sums = epilogue(kernels.scheme, K, nr), Vec(float32, nr, mr)
    cover = _tallest_tile(kernels, fused_mrs)

    @inline
    def multiply(
        params: GemmParams, m_block: MBlock, first: int, panel: int, scratch: Address
    ) -> None:
        (start, stop), height = steps_of(m_block), min(mr, m_block.rows - first)
        x_panel = params.x_blocks + (m_block.x_blocks + first * (stop - start)) * x_block_bytes
        lines, step_bytes = on_stack(Sums), height * x_block_bytes
        for step in range(start, max(stop, start + 1), _CARRY_STEPS):
            limit, done = min(step + _CARRY_STEPS, stop), 0
            while done < height:
                x_blocks = x_panel + (step - start) * step_bytes + done * x_block_bytes
                # Without `opaque`, LLVM steps a pointer for each stream, which is 5% slower.
                operands = params.weights, opaque(panel), opaque(step), limit, x_blocks, step_bytes
                done += cover(operands, height - done, lines + 4 * nr * done)
            if stop - start > _CARRY_STEPS:
                carry(lines, scratch + TOTALS, nr * height, step == start, limit == stop)
        finish(params, m_block, params.order, lines, (first, height), panel)

    return multiply


def _tallest_tile(kernels: MicroKernels, mrs: tuple[int, ...]) -> Callable[..., int]:
    """Make `cover(operands, rows, lines)`: run the tallest micro-kernel that fits, and give its MR.

    One row too many costs less than a second pass. The sums of that row are never stored.
    """
    if not mrs:
        return inline(lambda operands, rows, lines: rows)
    height, line_bytes = mrs[0], 4 * kernels.isa.nr
    fewest = height - 1 if height > 2 else height
    tile, shorter = kernels.fused(height), _tallest_tile(kernels, mrs[1:])

    @inline
    def cover(operands: tuple, rows: int, lines: Address) -> int:
        if rows < fewest:
            return shorter(operands, rows, lines)
        store(tile(*operands), lines, line_bytes)
        return height

    return cover


def _locator(isa: Isa) -> Callable[..., tuple[MBlock, int, int]]:
    nr = isa.nr

    @inline
    def locate(params: GemmParams, task: int) -> tuple[MBlock, int, int]:
        """A task's M block, first weight panel and panel limit."""
        number, n_block = divmod(task, params.n_blocks)
        m_block = m_block_at(params, number)
        panel = m_block.n_start // nr + n_block * params.task_panels
        limit = m_block.n_start + params.n
        return m_block, panel, min(panel + params.task_panels, (limit + nr - 1) // nr)

    return locate


def multiply_int8(
    scheme: Scheme, field: Field, isa: Isa, mr: int, fused_mrs: tuple[int, ...]
) -> Task:
    if isa.has_matrix_unit_for(scheme):
        return with_tile_registers(_staged_or_fused(AmxKernels(scheme, field, isa, mr), fused_mrs))
    return _staged_or_fused(Int8Kernels(scheme, field, isa, mr), fused_mrs)


def multiply_float(
    scheme: Scheme, field: Field, isa: Isa, mr: int, fused_mrs: tuple[int, ...]
) -> Task:
    return _staged_or_fused(FloatKernels(scheme, field, isa, mr), fused_mrs)


def _staged_or_fused(kernels: MicroKernels, fused_mrs: tuple[int, ...]) -> Task:
    """Many rows share a decoded stage. A few, or those left over, decode as they multiply."""
    mr = kernels.mr
    multiply_fused, locate = _fused_x_panel(kernels, fused_mrs), _locator(kernels.isa)
    fill_panel, panel_bytes = kernels.stager(), _panel_bytes(kernels)

    @inline
    def fill(
        weights: PackedWeights, _: MBlock, panels: Extent, steps: Extent, stage: Address
    ) -> None:
        (first_panel, width), (first_step, depth) = panels, steps
        for panel in range(width):
            fill_panel(weights, first_panel + panel, first_step, depth, stage + panel * panel_bytes)

    look_ahead = step_prefetcher(kernels.scheme, kernels.isa, 2 * KC // STRAND)
    multiply_staged = _staged_block(kernels, fill, look_ahead, K)

    @inline
    def multiply(params: GemmParams, task: int, scratch: Address) -> None:
        m_block, first_panel, panel_limit = locate(params, task)
        x_panels = m_block.staged_x_panels
        if x_panels:
            multiply_staged(params, m_block, first_panel, panel_limit - first_panel, scratch)
        for panel in range(first_panel, panel_limit):
            for row in range(x_panels * mr, m_block.rows, mr):
                multiply_fused(params, m_block, row, panel, scratch)

    return multiply


def multiply_transposed(
    scheme: Scheme, field: Field, isa: Isa, mr: int, _: tuple[int, ...]
) -> Task:
    """For `grad @ w`. The stage is filled by rows: a weight row is one line of each panel."""
    nr = isa.nr
    line_bytes, panel_bytes, Run = 4 * nr, 4 * KC * nr, Vec(float32, RUN)

    @inline
    def put(line: tuple[Address, int], column: int, values: Tile) -> None:
        address, left = line
        panel, lane = divmod(column - left, nr)
        store(values, address + panel * panel_bytes + 4 * lane)

    decode_row = row_decoder(scheme, field, isa, put)

    @routine
    def fill(
        weights: PackedWeights, m_block: MBlock, panels: Extent, steps: Extent, stage: Address
    ) -> None:
        (first_panel, width), (first_step, depth) = panels, steps
        left, right = first_panel * nr, (first_panel + width) * nr
        for row in range(first_step * STRAND, (first_step + depth) * STRAND):
            if m_block.k_start <= row < m_block.k_stop:
                decode_row(
                    weights, row, left // STRAND, (right + STRAND - 1) // STRAND, (stage, left)
                )
            else:
                for run in unroll(NC // RUN):
                    put((stage, 0), run * RUN, zeros(Run))
            stage += line_bytes

    return _always_staged(FloatKernels(scheme, field, isa, mr), fill, N)


def multiply_k_grouped(scheme: Scheme, field: Field, isa: Isa, mr: int, _: tuple[int, ...]) -> Task:
    """For a range of K. Weights outside it are cleared, since zero times a NaN is not zero."""
    kernels, line_bytes = FloatKernels(scheme, field, isa, mr), 4 * isa.nr
    fill_panel, Line = kernels.stager(), Vec(float32, isa.nr)

    @routine
    def fill(
        weights: PackedWeights, m_block: MBlock, panels: Extent, steps: Extent, stage: Address
    ) -> None:
        (first_panel, width), (first_step, depth) = panels, steps
        for panel in range(first_panel, first_panel + width):
            fill_panel(weights, panel, first_step, depth, stage)
            for line in range(depth * STRAND):
                if not m_block.k_start <= first_step * STRAND + line < m_block.k_stop:
                    store(zeros(Line), stage + line * line_bytes)
            stage += KC * line_bytes

    return _always_staged(kernels, fill, K)


def _always_staged(kernels: MicroKernels, fill: Callable[..., None], contracted: Axis) -> Task:
    multiply_staged = _staged_block(kernels, fill, inline(lambda w, panel, step: None), contracted)
    locate = _locator(kernels.isa)

    @inline
    def multiply(params: GemmParams, task: int, scratch: Address) -> None:
        m_block, first_panel, panel_limit = locate(params, task)
        multiply_staged(params, m_block, first_panel, panel_limit - first_panel, scratch)

    return multiply


def _staged_block(
    kernels: MicroKernels,
    fill: Callable[..., None],
    look_ahead: Callable[..., None],
    contracted: Axis,
) -> Callable[..., None]:
    """`fill(weights, m_block, panels, steps, stage)` decodes an `Extent` of panels and of steps."""
    isa, mr, x_block_bytes = kernels.isa, kernels.mr, kernels.x_block.nbytes
    panel_bytes, depth = _panel_bytes(kernels), KC // STRAND
    staged_tile, finish = kernels.staged(look_ahead), epilogue(kernels.scheme, contracted, isa.nr)
    accumulate = accumulator(isa.nr, mr)
    assert SUMS_BYTES + NC // isa.nr * panel_bytes <= SCRATCH_BYTES

    @routine
    def multiply_staged(
        params: GemmParams, m_block: MBlock, first: int, panels: int, scratch: Address
    ) -> None:
        stage, x_panels = scratch + SUMS_BYTES, m_block.staged_x_panels
        start, stop = steps_of(m_block)
        passes = max(1, (stop - start + depth - 1) // depth)
        for done in range(passes):
            step = start + done * depth
            steps = min(depth, stop - step)
            fill(params.weights, m_block, (first, panels), (step, steps), stage)
            for x_panel in range(x_panels):
                row = x_panel * mr
                height = min(mr, m_block.rows - row)
                passed = m_block.x_blocks + row * (stop - start) + (step - start) * height
                x_blocks = params.x_blocks + passed * x_block_bytes
                for panel in range(panels):
                    share = PrefetchShare(
                        params.weights, first + panel, step + x_panel, step + depth, x_panels
                    )
                    decoded = stage + panel * panel_bytes
                    sums = staged_tile(decoded, steps, x_blocks, height * x_block_bytes, share)
                    lines = accumulate(sums, scratch, x_panel * panels + panel, done, passes)
                    if done + 1 == passes:
                        finish(params, m_block, params.order, lines, (row, height), first + panel)

    return multiply_staged
