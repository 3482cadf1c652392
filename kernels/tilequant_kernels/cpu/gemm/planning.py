"""Chooses the CPU's kernel and cache tiles. Pure: it needs no compiler, and no such CPU."""

from math import prod
from typing import NamedTuple

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.cpu.intrinsics.isa import ISAS, SUPERBLOCK
from tilequant_kernels.layout.axes import Cut, K, M, N, Partitioning, Space
from tilequant_kernels.layout.counting import ceil_div, round_up
from tilequant_kernels.layout.fields import Field
from tilequant_kernels.layout.target import Device
from tilequant_kernels.planning.conv_windows import best_out_tile
from tilequant_kernels.planning.plan import Plan, space_of
from tilequant_kernels.planning.problem import Problem

MC = 288  # MC: enough rows that decoding a stage costs about 2% of using it
NC = 128  # NC: the stage and the partial sums together stay in a 512 KiB L2
KC = SUPERBLOCK  # KC: a strip of activations stays in L1
STAGE_PIXELS = 1024  # 32 channels of each take half of that L2
FEW_ROWS = 64  # their `x` stays in L2 anyway, so fewer columns can keep an int8 stage in L1
TASKS_PER_THREAD = 8  # spare tasks even out threads that start late or run slowly
SMALLEST_TASK = 1 << 17  # products; a few microseconds, about what handing a task over costs
SMALLEST_PIECE = 1 << 12  # values of `x`, which take about as long to pack
FREE_ROWS = 4  # on 16 cores, this many take no longer than reading the weights


class Tasks(NamedTuple):
    """The most rows and columns of the result that a task has, and a convolution's patch."""

    threads: int
    rows: int
    columns: int
    out_tile: tuple[int, ...] = ()


def pieces_per_x_panel(x_panels: int, values: int, threads: int) -> int:
    """Into how many pieces to cut each strip of `x` along K, if threads outnumber strips."""
    x_panels = max(1, x_panels)
    return max(1, min(ceil_div(threads, x_panels), values // x_panels // SMALLEST_PIECE))


def plan_product(
    device: Device, scheme: Scheme, field: Field, problem: Problem, may_round: bool
) -> Plan:
    (m, n, k), conv, isa = problem[:3], problem.convolution, ISAS[device.isa]
    always_staged = problem.transposed or problem.is_k_grouped or conv is not None
    rounded = may_round and not always_staged and scheme.codes(field).as_bytes is not None
    mr, _, fewest_staged, _ = isa.mr_choices(scheme, rounded)
    staged = always_staged or m >= fewest_staged

    out_tile: tuple[int, ...] = ()
    if conv is not None:
        out_tile = best_out_tile(conv, MC, mr, max(STAGE_PIXELS, conv.taps)) or ()
        rows, m_blocks = prod(out_tile), conv.out_tiles(out_tile)
    else:
        # Routes may send any number of rows to one matrix; other listings share them evenly.
        is_even = problem.grouping is None or problem.grouping.kind in ("batches", "k ends")
        most = max(1, problem.rows_per_matrix if is_even else m)
        rows = round_up(ceil_div(most, ceil_div(most, MC)), mr)
        m_blocks = max(1, ceil_div(m, rows), min(m, problem.matrices))
    work = max(m, FREE_ROWS) * n * k
    tasks = min(TASKS_PER_THREAD * device.processors, work // SMALLEST_TASK)
    whole = max(isa.nr, STRAND * problem.transposed)
    columns = round_up(max(1, n * m_blocks // max(1, tasks)), whole)
    widest = NC
    if staged and rows <= FEW_ROWS:
        widest = isa.nr if rounded and isa.has_matrix_unit_for(scheme) else widest // 2
    columns = min(columns, widest)

    cuts = (
        Cut("task", "spread", Space((M, rows), (N, columns))),
        *[Cut("stage", "loop", Space((K, KC)))] * staged,
        Cut("registers", "loop", Space((M, mr), (N, isa.nr), (K, STRAND))),
    )
    return Plan(
        device,
        scheme,
        field,
        problem,
        kernel="staged" if staged else "fused",
        activations="int8" if rounded else "float32",
        partitioning=Partitioning(space_of(problem), cuts),
        tuning=Tasks(max(1, min(device.processors, tasks)), rows, columns, out_tile),
    )
