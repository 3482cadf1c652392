"""How a matrix-multiply instruction spreads its operands over the lanes of a plane (warp)."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from .numbers import as_dtype

Role = Literal["a", "b", "accumulator"]
Order = Literal["row", "column"]
_ROLES = ("a", "b", "accumulator")


class Matrix(NamedTuple):
    """One operand: A is m by k, B is k by n and the accumulator is m by n.

    >>> Matrix((16, 8), "bfloat16").bits
    16
    """

    shape: tuple[int, int]
    dtype: DTypeLike

    @property
    def bits(self) -> int:
        """The width of one element."""
        return 8 * as_dtype(self.dtype).itemsize


def _pairs(role: Role, matrix: Matrix) -> int:
    return 2


@dataclass(frozen=True)
class MmaProperties:
    """`layouts` and `copies` list A, B and the accumulator.

    `contiguous` gives the length of the vectors that a lane holds. It compares by identity,
    and stays out of the repr, the hash and `to_dict`.

    >>> b = Matrix((16, 8), np.float16)
    >>> NVIDIA.elements_per_lane("b", b), NVIDIA.positions("b", b)[5].tolist()
    (4, [[2, 1], [3, 1], [10, 1], [11, 1]])
    >>> list(RDNA3.to_dict()), RDNA3.to_dict()["copies"]
    (['register_bits', 'plane_size', 'layouts', 'copies'], (2, 2, 1))
    """

    register_bits: int = 32
    plane_size: int = 32
    layouts: tuple[Order, Order, Order] = ("row", "column", "row")
    copies: tuple[int, int, int] = (1, 1, 1)
    contiguous: Callable[[Role, Matrix], int] = field(default=_pairs, repr=False, hash=False)

    def to_dict(self) -> dict[str, Any]:
        """The plain fields, by name."""
        return {part.name: getattr(self, part.name) for part in fields(self) if part.repr}

    def elements_per_lane(self, role: Role, matrix: Matrix) -> int:
        """How many of an operand's elements each lane holds."""
        rows, columns = matrix.shape
        return rows * columns * self.copies[_ROLES.index(role)] // self.plane_size

    def positions(self, role: Role, matrix: Matrix) -> np.ndarray:
        """The (row, column) of each element of each lane, shaped [lanes, elements, 2].

        Vectors run along lines: rows in a row layout, columns otherwise. Two families of
        hardware exist. With a row-major accumulator (NVIDIA), four neighbouring lanes take
        turns along a line. With a column-major one (AMD), neighbouring lanes take neighbouring
        lines, and lanes that share a line split it into runs.
        """
        which = _ROLES.index(role)
        by_rows = self.layouts[which] == "row"
        lines = matrix.shape[0 if by_rows else 1]
        width, count = self.contiguous(role, matrix), self.elements_per_lane(role, matrix)
        lane, element = np.mgrid[: self.plane_size, :count]
        lane %= self.plane_size // self.copies[which]

        if self.layouts[2] == "row":
            quads = self.plane_size // 4
            turn, sweep = np.divmod(element // width, lines // quads)
            line = lane // 4 + quads * sweep
            along = (4 * turn + lane % 4) * width + element % width
        else:
            share, line = np.divmod(lane, lines)
            # Where inputs are duplicated, the plane's halves produce alternate output rows.
            sharers = self.copies[0] if role == "accumulator" else 1
            along = element * sharers + share * (1 if sharers > 1 else count)
        return np.stack((line, along) if by_rows else (along, line), axis=-1)


def _nvidia_vector(role: Role, matrix: Matrix) -> int:
    return 2 if role == "accumulator" else 32 // matrix.bits


def _rdna_vector(lanes_per_line: int) -> Callable[[Role, Matrix], int]:
    def contiguous(role: Role, matrix: Matrix) -> int:
        k = matrix.shape[role == "a"]
        return 1 if role == "accumulator" else min(k // lanes_per_line, 128 // matrix.bits)

    return contiguous


NVIDIA = MmaProperties(contiguous=_nvidia_vector)
RDNA3 = MmaProperties(32, 32, ("row", "column", "column"), (2, 2, 1), _rdna_vector(1))
RDNA4 = MmaProperties(32, 32, ("row", "column", "column"), (1, 1, 1), _rdna_vector(2))
