"""The dispatcher's answer. It is a launcher's one source of the kernel, tiles and grid."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.layout.axes import EXPERT, Axis, Cut, Dynamic, K, M, N, Partitioning, Space
from tilequant_kernels.layout.counting import ceil_div
from tilequant_kernels.layout.fields import Field
from tilequant_kernels.layout.target import Device

from .problem import Problem

KernelName = Literal["fused", "staged", "plain", "mma.sync", "wgmma"]


@dataclass(frozen=True)
class Plan:
    """How a product runs. Print it for the table of tiles.

    kernel        the loop nest
    activations   the type that the kernel multiplies the weights by
    partitioning  the tiles along M, N and K

    >>> w = tq.quantize(np.ones((64, 64)), "q4_0")
    >>> plan = tq.explain(np.ones((1, 64)), w.T, target="avx2")
    >>> plan
    Plan(backend='cpu', isa='avx2', kernel='fused', decode='unsigned', activations='float32')
    >>> plan.backend, plan.isa, plan.decode
    ('cpu', 'avx2', 'unsigned')
    """

    device: Device
    scheme: Scheme
    field: Field
    problem: Problem
    kernel: KernelName
    activations: str
    partitioning: Partitioning

    @property
    def backend(self) -> str:
        """Either "cpu" or "cuda"."""
        return self.device.backend

    @property
    def isa(self) -> str:
        """The instruction set, such as "avx2" or "sm_90"."""
        return self.device.isa

    @property
    def decode(self) -> str:
        """The strategy that reads the codes."""
        return self.field.strategy

    def __str__(self) -> str:
        return (
            f"{self.kernel} kernel on {self.backend} ({self.isa}), "
            f"{self.decode} decoding, {self.activations} activations\n{self.partitioning}"
        )

    def __repr__(self) -> str:
        shown = ("backend", "isa", "kernel", "decode", "activations")
        return f"Plan({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"


def partitioned(problem: Problem, m_blocks: int | None, outer: Cut, *inner: Cut) -> Partitioning:
    """A problem's space under these cuts. The first makes the tasks, or the thread blocks.

    Routes and convolutions leave M blocks partly empty, so their planners give `m_blocks`, and M
    counts the padding too. For routes that is an upper bound, and M is dynamic.
    """
    n, k = (N, problem.n), (K, problem.k)
    if m_blocks is not None:
        padded = m_blocks * outer.tile.size(M)
        space = Space((M, Dynamic(padded) if problem.is_ragged else padded), n, k)
    elif problem.grouping:
        space = Space((EXPERT, problem.matrices), (M, problem.rows_per_matrix), n, k)
        outer = Cut(outer.name, outer.mode, Space((EXPERT, 1), *outer.tile.items()))
    else:
        space = Space((M, problem.m), n, k)
    return Partitioning(space, (outer, *inner))


def most_m_blocks(problem: Problem, block_m: int) -> int:
    """For a ragged problem: each matrix, `PADDING` and `INVALID` may end with a short block."""
    short = min(problem.m, problem.matrices + 2)
    return short + (problem.m - short) // block_m


def _depth_of(partitioning: Partitioning, level: str) -> int:
    return [cut.name for cut in partitioning.cuts].index(level)


def tile_size(plan: Plan, level: str, axis: Axis) -> int:
    """The extent along `axis` of a tile of the cut called `level`."""
    return plan.partitioning.tile(_depth_of(plan.partitioning, level) + 1).size(axis)


def tile_count(plan: Plan, level: str, axis: Axis) -> int:
    """How many tiles along `axis` the cut called `level` makes of one enclosing tile."""
    return plan.partitioning.count(_depth_of(plan.partitioning, level), axis)


class Grid(NamedTuple):
    """The tiles of a plan's outermost cut."""

    m_blocks: int
    n_blocks: int
    split_k: int

    @staticmethod
    def of(plan: Plan, interleaved_rows: int) -> "Grid":
        """`interleaved_rows` weight rows are packed together, and an N block starts with them.

        So if a matrix of a stack can begin among them, its blocks must reach that much further.
        """
        tiles, n = plan.partitioning, plan.problem.n
        is_offset = plan.problem.grouping and not plan.problem.transposed and n % interleaved_rows
        reach = n + (interleaved_rows - 1 if is_offset else 0)
        m_blocks = tiles.count(0, EXPERT) * tiles.count(0, M)
        return Grid(m_blocks, ceil_div(reach, tiles.tile(1).size(N)), max(1, tiles.count(0, K)))
