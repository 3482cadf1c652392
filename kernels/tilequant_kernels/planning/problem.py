"""A product as the back ends see it. Batches, routes, groups and windows only address its rows."""

from typing import Literal, NamedTuple

from .conv_windows import Convolution

PADDING, INVALID = -1, -2  # in place of a matrix: the row is zeros, or NaN


class Grouping(NamedTuple):
    """Says which row of `x`, and which matrix of the stack, each row of the result comes from.

    The result's rows have `shape`. Their coordinates times `x_strides` give the row of `x`.
    The matrix is found as `kind` says, from `w_strides` or from a table that comes at launch:

    batches     the coordinates times `w_strides`
    routes      the table's entry for the row
    row ends    the first of the table's ends that lies past the row
    depth ends  there is one matrix. `w_strides` gives a group, and the ends cut K between groups.
    """

    kind: Literal["batches", "routes", "row ends", "k ends"]
    shape: tuple[int, ...]
    x_strides: tuple[int, ...]
    w_strides: tuple[int, ...]


class Problem(NamedTuple):
    """`m` rows of the result, each `n` long, from rows of `x` that are `k` long.

    dtype     of `x` and the result
    across    whether the sum runs over the stored rows, as in `grad @ w`, and not along them
    matrices  in the stack, or the groups that cut K
    """

    m: int
    n: int
    k: int
    dtype: str = "float32"
    transposed: bool = False
    matrices: int = 1
    grouping: Grouping | None = None
    convolution: Convolution | None = None

    @property
    def is_k_grouped(self) -> bool:
        return self.grouping is not None and self.grouping.kind == "k ends"

    @property
    def rows_per_matrix(self) -> int:
        """If they are shared evenly."""
        return -(-self.m // max(1, self.matrices))
