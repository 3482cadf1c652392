"""Attention and appending as the back ends see them, without the arrays or the cache's length."""

from typing import Any, NamedTuple

LARGEST_HEAD = 256
LONGEST_BUFFER_ROW = 1 << 16  # a row is encoded in one thread's scratch
LARGEST_GPU_CAPACITY = 1 << 30  # kernels count keys in 32 bits
UNLIMITED = 1 << 60
# As float32. A buffer refuses values above 2**126, which may round to infinity.
ONE_BITS, LARGEST_BITS = 127 << 23, (127 + 126) << 23


class Strides(NamedTuple):
    """In bytes, of an array (batch, head, position, column)."""

    batch: int
    head: int
    position: int

    @staticmethod
    def of(array: Any) -> "Strides | None":
        """None if it has more than one batch axis."""
        shape, strides = (1, 1, *array.shape), (0, 0, *array.strides)
        batches = [step for size, step in zip(shape[:-3], strides, strict=False) if size > 1]
        return Strides(sum(batches), *strides[-3:-1]) if len(batches) <= 1 else None


class NewRows(NamedTuple):
    """An array with a row for each of `positions`, in each of a batch's `heads` matrices.

    was_float16  if so, a format that stores sums adds them as float16, like `quantize`
    """

    heads: int
    positions: int
    strides: Strides
    was_float16: bool


class AttentionProblem(NamedTuple):
    """In each batch, `groups` heads of keys each serve `sharing` heads of `queries` rows.

    The last query has the position of the last key. Each sees the keys from `behind` positions
    before its own to `ahead` after.
    """

    batches: int
    groups: int
    sharing: int
    queries: int
    size: int
    behind: int
    ahead: int
    q: Strides
    out: Strides
