"""Chooses the CPU's kernel and cache tiles. Pure: it needs no compiler, and no such CPU."""

from ..layout.axes import Cut, K, M, N, Partitioning, Space
from ..layout.fields import Field
from ..layout.packing import ceil_div, round_up
from ..layout.scheme import Scheme
from ..layout.target import Device
from ..plan import Plan
from ..strands import STRAND
from .isa import ISAS, ByteLevels

TASK_ROWS = 288  # MC: enough rows that decoding a stage costs about 2% of using it
STAGE_COLUMNS = 64  # NC: the stage and the partial sums together stay in a 256 KiB L2
STAGE_DEPTH = 256  # KC: a strip of activations stays in L1
FUSED_COLUMNS = 128  # a task's packed weights stay in L2 while its strips pass over them
TASKS_PER_THREAD = 8  # spare tasks even out threads that start late or run slowly
SMALLEST_TASK = 1 << 17  # products; a few microseconds, about what handing a task over costs


def plan_product(
    device: Device, scheme: Scheme, field: Field, shape: tuple[int, int, int], may_round: bool
) -> Plan:
    (m, n, k), isa = shape, ISAS[device.isa]
    rounded = may_round and ByteLevels.of(scheme, field) is not None
    strip_rows = isa.int8_rows if rounded else isa.float_rows
    staged = not rounded and m >= strip_rows

    row_blocks = max(1, ceil_div(m, TASK_ROWS))
    rows = round_up(max(1, ceil_div(m, row_blocks)), strip_rows)
    tasks = min(TASKS_PER_THREAD * device.processors, m * n * k // SMALLEST_TASK)
    columns = round_up(max(1, n * row_blocks // max(1, tasks)), isa.panel_rows)
    columns = min(columns, STAGE_COLUMNS if staged else FUSED_COLUMNS)

    cuts = (
        Cut("task", "spread", Space((M, rows), (N, columns))),
        *[Cut("stage", "loop", Space((K, STAGE_DEPTH)))] * staged,
        Cut("registers", "loop", Space((M, strip_rows), (N, isa.panel_rows), (K, STRAND))),
    )
    return Plan(
        device,
        scheme,
        field,
        kernel="staged" if staged else "fused",
        activations="int8" if rounded else "float32",
        partitioning=Partitioning(Space((M, m), (N, n), (K, k)), cuts),
        tuning=max(1, min(device.processors, tasks)),  # threads
    )
