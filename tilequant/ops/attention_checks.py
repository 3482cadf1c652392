"""What attention checks of its arrays on any device, and the problem that they describe."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from tilequant.core.buffer_base import BufferBase
from tilequant.core.format import Format
from tilequant.core.tensor_base import TensorBase
from tilequant.interop import host_arrays
from tilequant.interop.operand import Operand
from tilequant_kernels.planning.attention import LARGEST_HEAD, UNLIMITED, AttentionProblem, Strides
from tilequant_kernels.storage.views import View, dense_strides

from . import heads
from .shapes import Shape

OP = "attention"
Cache = Any  # a buffer or a quantized tensor


class Settings(NamedTuple):
    scale: float | None
    causal: bool
    window: int | None
    interleaved: bool
    may_round: bool

    def scale_for(self, size: int) -> float:
        return size**-0.5 if self.scale is None else self.scale


class Description(NamedTuple):
    """A call whose arrays fit together.

    stored_shape  of the result, in memory
    swaps_heads   whether the result's heads lie inside its positions, as those of `q` do
    """

    formats: tuple[Format, ...]
    groups: int
    stored_shape: Shape
    swaps_heads: bool
    dtype: np.dtype

    def problem(
        self, q: Shape, strides: Strides, settings: Settings, itemsize: int
    ) -> AttentionProblem:
        """For a kernel that reads `q` by `strides`, and writes elements of `itemsize` bytes."""
        *batch, query_heads, queries, size = q
        batch_stride, outer, inner, _ = dense_strides((1, *self.stored_shape[-3:]), itemsize)
        behind = min((settings.window or UNLIMITED) - 1, UNLIMITED)
        return AttentionProblem(
            math.prod(batch), self.groups, query_heads // self.groups, queries, size,
            behind, ahead=0 if settings.causal else behind,
            q=strides,
            out=Strides(batch_stride, *((inner, outer) if self.swaps_heads else (outer, inner))),
        )  # fmt: skip


def matrix_of(name: str, cache: Cache) -> Any:
    if isinstance(cache, BufferBase):
        return cache._stack.whole
    if not isinstance(cache, TensorBase):
        raise TypeError(
            f"{OP}: {name} must be a Buffer or a QuantizedTensor, but got {type(cache).__name__}. "
            "Quantize it."
        )
    cache._require_stored_order(OP)
    return cache._handle.laid_out()


def length_of(cache: Cache) -> int:
    return cache._stack.length if isinstance(cache, BufferBase) else cache._fact.shape[-2:][0]


def described(
    q: View, caches: tuple[Cache, Cache], rotary: Operand | None, new: list[Operand], may_swap: bool
) -> Description:
    k, v = caches
    if k.device != v.device:
        raise ValueError(
            f"{OP}: k is on {k.device} and v on {v.device}, but they must be together."
        )
    formats, shapes = zip(*map(_format_and_shape, caches), strict=True)
    _require_shapes(q.shape, *shapes)
    *batch, query_heads, queries, size = q.shape
    if rotary:
        _require_rotary(rotary, size)
    added = [heads.new_rows(OP, *pair) for pair in zip(caches, new, strict=False)]
    if any(rows.shape[-2] != queries for rows in added):
        raise ValueError(
            f"{OP}: q, new_k and new_v must have as many positions, but have shapes {q.shape}, "
            f"{new[0].shape} and {new[1].shape}."
        )
    swaps_heads = may_swap and queries > 1 and abs(q.strides[-3]) < abs(q.strides[-2])
    stored_shape = (*batch, queries, query_heads, size) if swaps_heads else q.shape
    dtype = host_arrays.result_dtype(q.dtype)
    return Description(formats, shapes[0][-3], stored_shape, swaps_heads, dtype)


def require_keys(keys: int, values: int, total: int, queries: int, settings: Settings) -> None:
    if keys != values:
        raise ValueError(f"{OP}: k has {keys} rows and v has {values}, but they must be as many.")
    ahead = 0 if settings.causal else (settings.window or UNLIMITED) - 1
    if not total or total - queries + ahead < 0:
        raise ValueError(
            f"{OP}: q has {queries} positions, but there are only {total} keys, so some query "
            "would see none. Append the keys first."
        )


@functools.lru_cache(maxsize=16)
def finite_frequencies(given: bytes, dtype: np.dtype) -> bytes:
    """As float64."""
    frequencies = np.frombuffer(given, dtype).astype(np.float64)
    if not np.isfinite(frequencies).all():
        raise ValueError(f"{OP}: rotary's frequencies must be finite, but are {frequencies}.")
    return frequencies.tobytes()


def _format_and_shape(cache: Cache) -> tuple[Format, Shape]:
    if isinstance(cache, BufferBase):
        return cache._format, cache._shape_with(cache._stack.known_length)
    return cache.format, cache.shape


def _require_shapes(q: Shape, k: Shape, v: Shape) -> None:
    are_alike = k[:-2] + k[-1:] == v[:-2] + v[-1:] and k[:-3] + k[-1:] == q[:-3] + q[-1:]
    if not (are_alike and len(q) == len(k) == len(v) >= 3):
        raise ValueError(
            f"{OP}: needs q of shape (..., H, T, D), and k and v of shape (..., G, S, D), but got "
            f"q {q}, k {k} and v {v}."
        )
    if not (q[-3] and k[-3]) or q[-3] % k[-3]:
        raise ValueError(
            f"{OP}: q has {q[-3]} heads, which must be a multiple of the {k[-3]} heads of k and v. "
            "Heads come before positions."
        )
    if not 0 < q[-1] <= LARGEST_HEAD:
        raise ValueError(f"{OP}: a head has 1 to {LARGEST_HEAD} columns, but these have {q[-1]}.")


def _require_rotary(rotary: Operand, size: int) -> None:
    if size % 2 or rotary.float_view(OP).shape != (size // 2,):
        raise ValueError(
            f"{OP}: rotary needs one frequency for each pair of a head's {size} columns, but has "
            f"shape {rotary.shape}. To turn only some columns, turn q and new_k beforehand."
        )
