"""Attention and appending as the back ends see them, without the arrays or the cache's length."""

from typing import NamedTuple

LARGEST_HEAD = 256
LONGEST_BUFFER_ROW = 1 << 16  # a row is encoded in one thread's scratch
UNLIMITED = 1 << 60


class Strides(NamedTuple):
    """In bytes, of a float32 array (batch, head, position, column) whose rows are dense."""

    batch: int
    head: int
    position: int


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
