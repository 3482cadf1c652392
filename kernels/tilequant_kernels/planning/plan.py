"""The dispatcher's answer: everything a back end needs to compile and launch a product."""

from dataclasses import dataclass
from typing import Any

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.layout.axes import EXPERT, K, M, N, Partitioning, Space
from tilequant_kernels.layout.fields import Field
from tilequant_kernels.layout.target import Device

from .problem import Problem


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
    kernel: str
    activations: str
    partitioning: Partitioning
    tuning: Any = None  # what else the kernel is compiled for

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


def space_of(problem: Problem) -> Space:
    """The product's extents, with its rows shared evenly among the matrices of a stack."""
    stack = [(EXPERT, problem.matrices)] * (problem.grouping is not None)
    return Space(*stack, (M, problem.rows_per_matrix), (N, problem.n), (K, problem.k))
