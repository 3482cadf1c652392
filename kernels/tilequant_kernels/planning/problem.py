"""A GEMM as the planners see it. Batches, routes, groups and convolutions only address its rows."""

from typing import Literal, NamedTuple

from tilequant_kernels.layout.axes import Axis, K, N
from tilequant_kernels.layout.counting import ceil_div

from .conv_windows import Convolution

# In place of a matrix's index: the row of the result is to be zeros, or NaN.
PADDING, INVALID = -1, -2


class Grouping(NamedTuple):
    """For a grouped GEMM: which row of `x`, and which matrix of the stack, gives each result row.

    The result's rows have `shape`. Their coordinates times `x_strides` give the row of `x`.
    The matrix is found as `kind` says, from `w_strides` or from a table that comes at launch:

    batches   the coordinates times `w_strides`
    routes    the table's entry for the row
    row ends  the first of the table's ends that lies past the row
    k ends    there is one matrix. `w_strides` gives a group, and the ends cut K between groups.
    """

    kind: Literal["batches", "routes", "row ends", "k ends"]
    shape: tuple[int, ...]
    x_strides: tuple[int, ...]
    w_strides: tuple[int, ...]


FUNCTIONS = "relu", "gelu", "gelu_tanh", "silu"


class Fusion(NamedTuple):
    """The constants of the steps that run inside a product's kernels.

    function  one of `FUNCTIONS`. With a gate, it applies to the gate's sums.
    eps       of the RMS norm of `x`, if there is one
    """

    function: str | None = None
    eps: float | None = None


class Problem(NamedTuple):
    """`m` rows of the result, each `n` long, from rows of `x` that are `k` long.

    dtype       of `x` and the result
    transposed  whether the sum runs over the stored rows, as in `grad @ w`, and not along them
    matrices    in the stack, or the groups that cut K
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
    def contracted(self) -> Axis:
        """The axis of the stored weights, (N, K), that is summed over."""
        return N if self.transposed else K

    @property
    def stored_shape(self) -> tuple[int, int]:
        """The weights' rows and columns. The matrices of a stack follow one another."""
        rows, columns = (self.k, self.n) if self.transposed else (self.n, self.k)
        if self.convolution and self.convolution.taps == 1:  # its channels are stored unpadded
            columns = self.convolution.channels
        return rows * (1 if self.is_k_grouped else self.matrices), columns

    @property
    def is_k_grouped(self) -> bool:
        return self.grouping is not None and self.grouping.kind == "k ends"

    @property
    def is_ragged(self) -> bool:
        """Whether only the table that comes at launch knows how many rows each matrix has."""
        return self.grouping is not None and self.grouping.kind in ("routes", "row ends")

    @property
    def rows_per_matrix(self) -> int:
        """The mean, rounded up."""
        return ceil_div(self.m, max(1, self.matrices))
