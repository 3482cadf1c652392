"""Cuts attention into tasks. Only shapes decide the cuts, so threads cannot change a result."""

from typing import NamedTuple

from tilequant_kernels.cpu.gemm.planning import FREE_ROWS, SMALLEST_TASK
from tilequant_kernels.cpu.intrinsics.isa import Isa
from tilequant_kernels.layout.counting import ceil_div, round_up
from tilequant_kernels.planning.attention import AttentionProblem

CHUNK = 128  # keys between two updates of the softmax. One step of their values fills half of L1.
BLOCK_ROWS = 144  # rows of queries that share each decoded key and value
WANTED_TASKS = 64  # with fewer row blocks than this, their keys are cut into spans too
SHORTEST_SPAN = 2 * CHUNK
LONGEST_SPAN = 256 * CHUNK  # adding this many chunks' sums errs by 8e-6 at most


class RowBlocks(NamedTuple):
    """How a group's rows of queries, ordered by position and then by head, are cut up."""

    mr: int
    rows: int
    per_group: int


class Spans(NamedTuple):
    """How the keys that a row block sees are cut up. The last span takes any that are left."""

    keys: int
    per_block: int
    threads: int


def row_blocks(problem: AttentionProblem, isa: Isa) -> RowBlocks:
    rows, (tallest, shorter, fewest_for_tallest, _) = problem.sharing * problem.queries, isa.float32
    mr = min((height for height in shorter if height >= rows), default=max(shorter))
    mr = tallest if rows >= fewest_for_tallest else mr
    height = round_up(ceil_div(rows, ceil_div(rows, BLOCK_ROWS)), mr)
    return RowBlocks(mr, height, ceil_div(rows, height))


def spans(problem: AttentionProblem, blocks: RowBlocks, keys: int, threads: int) -> Spans:
    positions = ceil_div(blocks.rows, problem.sharing) + 1
    seen = min(keys, problem.behind + positions + problem.ahead)
    tasks = problem.batches * problem.groups * blocks.per_group
    wanted = round_up(ceil_div(seen, ceil_div(WANTED_TASKS, tasks)), CHUNK)
    span = min(max(wanted, SHORTEST_SPAN), LONGEST_SPAN)
    work = tasks * (blocks.rows + FREE_ROWS) * seen * 2 * problem.size
    return Spans(span, ceil_div(seen, span), max(1, min(threads, work // SMALLEST_TASK)))
