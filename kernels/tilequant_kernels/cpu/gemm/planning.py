"""Chooses the CPU's kernel and cache tiles. It is pure: it needs no compiler, and no such CPU."""

from math import prod

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.cpu.intrinsics.isa import ISAS, SUPERBLOCK
from tilequant_kernels.layout.axes import Cut, K, M, N, Space
from tilequant_kernels.layout.counting import ceil_div, round_up
from tilequant_kernels.layout.fields import Field
from tilequant_kernels.layout.target import Device
from tilequant_kernels.planning.conv_windows import best_out_tile
from tilequant_kernels.planning.plan import most_m_blocks, partitioned
from tilequant_kernels.planning.problem import Problem

from .plan import CpuPlan

MC = 288  # enough rows of `x` that decoding a stage costs about 2% of using it
NC = 128  # the stage and the partial sums together stay in a 512 KiB L2
KC = SUPERBLOCK  # a panel of `x` stays in L1
STAGE_PIXELS = 1024  # of a convolution: 32 channels of each take half of that L2
FEW_ROWS = 64  # this much `x` stays in L2 anyway, so a narrower int8 stage can stay in L1
TASKS_PER_THREAD = 8  # spare tasks even out threads that start late or run slowly
SMALLEST_TASK = 1 << 17  # multiplications: a few microseconds, about what a hand-over costs
SMALLEST_PIECE = 1 << 12  # values of `x`, which take about as long to pack
FREE_ROWS = 4  # on 16 cores, multiplying this many takes no longer than reading the weights


def pieces_per_x_panel(x_panels: int, values: int, threads: int) -> int:
    """Into how many tasks to cut the packing of each panel of `x`, if threads outnumber panels."""
    x_panels = max(1, x_panels)
    return max(1, min(ceil_div(threads, x_panels), values // x_panels // SMALLEST_PIECE))


def plan_product(
    device: Device, scheme: Scheme, field: Field, problem: Problem, may_quantize_x: bool
) -> CpuPlan:
    (m, n, k), conv, isa = problem[:3], problem.convolution, ISAS[device.isa]
    must_stage = problem.transposed or problem.is_k_grouped or conv is not None
    is_int8 = may_quantize_x and not must_stage and scheme.codes(field).as_bytes is not None
    mr = isa.mr_choices(scheme, is_int8)
    if must_stage:  # there is no fused kernel for these
        mr = mr._replace(fewest_staged=1, fewest_left=1)
    # Routes may send every row to one matrix.
    most_rows = max(1, m if problem.is_ragged else problem.rows_per_matrix)
    is_staged = most_rows >= mr.fewest_staged

    out_tile: tuple[int, ...] = ()
    if conv is not None:
        out_tile = best_out_tile(conv, MC, mr.staged, max(STAGE_PIXELS, conv.taps)) or ()
        mc, likely_m_blocks = prod(out_tile), conv.out_tiles(out_tile)
    else:
        mc = round_up(ceil_div(most_rows, ceil_div(most_rows, MC)), mr.staged)
        likely_m_blocks = max(1, ceil_div(m, mc), min(m, problem.matrices))

    work = max(m, FREE_ROWS) * n * k
    tasks = max(1, min(TASKS_PER_THREAD * device.processors, work // SMALLEST_TASK))
    narrowest, widest = max(isa.nr, STRAND * problem.transposed), NC
    if is_staged and mc <= FEW_ROWS:
        widest = isa.nr if is_int8 and isa.has_matrix_unit_for(scheme) else NC // 2
    nc = min(round_up(max(1, n * likely_m_blocks // tasks), narrowest), widest)

    m_blocks = (
        likely_m_blocks if conv else most_m_blocks(problem, mc) if problem.is_ragged else None
    )
    partitioning = partitioned(
        problem,
        m_blocks,
        Cut("task", "spread", Space((M, mc), (N, nc))),
        *[Cut("stage", "loop", Space((K, KC)))] * is_staged,
        Cut("registers", "loop", Space((M, mr.staged), (N, isa.nr), (K, STRAND))),
    )
    return CpuPlan(
        device,
        scheme,
        field,
        problem,
        kernel="staged" if is_staged else "fused",
        activations="int8" if is_int8 else "float32",
        partitioning=partitioning,
        mr=mr,
        threads=min(device.processors, tasks),
        out_tile=out_tile,
    )
