"""Attention's route: find its prepared call, or check the arrays and prepare it; then run it.

A call is prepared for a buffer's memory, and serves any length of it.
"""

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tilequant.core import hardware
from tilequant.core.buffer_base import BufferBase
from tilequant.core.format import Format
from tilequant.core.tensor_base import TensorBase
from tilequant.interop import host_arrays
from tilequant.interop.operand import Operand
from tilequant_kernels.jit.compiler_thread import imported
from tilequant_kernels.jit.float_mode import in_default_mode
from tilequant_kernels.planning.attention import LARGEST_HEAD, UNLIMITED, AttentionProblem, Strides
from tilequant_kernels.storage.views import dense_strides

from . import dispatch, heads
from .call import keep
from .heads import HeadLayout
from .shapes import Shape

OP = "attention"
Cache = Any  # a buffer or a quantized tensor


class Settings(NamedTuple):
    scale: float | None
    causal: bool
    window: int | None
    interleaved: bool


class _Prepared(NamedTuple):
    """`launch` is None if the result is empty.

    layouts      of `q`, and of any new keys and values
    swaps_heads  whether the result's heads lie inside its positions, as those of `q` do
    """

    launch: Any
    layouts: list[HeadLayout]
    stored_shape: Shape
    swaps_heads: bool
    dtype: np.dtype
    in_kind: Callable[[np.ndarray], Any] | None


def run(
    q: Operand, k: Cache, v: Cache, settings: Settings, rotary: Operand | None, new: list[Operand]
) -> Any:
    """With `new` rows, the caller holds both buffers' locks."""
    (length, keys), (value_count, values) = _rows_of("k", k), _rows_of("v", v)
    flags = keys.range_flags, values.range_flags
    key = (
        settings,
        weakref.ref(values),  # it must not live as long as the keys
        flags,
        q.layout,
        rotary and rotary.layout,
        (new[0].layout, new[1].layout) if new else None,
    )
    if (call := keys.prepared_calls.get(key)) is None:
        keep(keys, key, call := _prepare(q, (k, v), (keys, values), settings, rotary, new))
    queries = q.layout[0][-2]
    total = length + queries * bool(new)
    if length != value_count or total < queries:
        _require_keys(length, value_count, total, queries, settings)
    frequencies = _frequencies(rotary.data.tobytes(), rotary.data.dtype) if rotary else b""
    if new and k._stack.make_room(queries) | v._stack.make_room(queries):
        return run(q, k, v, settings, rotary, new)

    result = np.empty(call.stored_shape, host_arrays.FLOAT32)
    if call.launch:
        rows, *added = map(HeadLayout.array_of, call.layouts, (q, *new))
        call.launch.run(rows, result, total, frequencies, added)
        if new and not call.launch.appends[0].settle(keys):
            raise heads.not_held(OP, k, new[0])
        if new and not call.launch.appends[1].settle(values):
            raise heads.not_held(OP, v, new[1])
    if new:
        k._stack.length = v._stack.length = total
        if flags != (keys.range_flags, values.range_flags):  # the new rows need other decoders
            return run(q, k, v, settings, rotary, [])
    if call.dtype is not host_arrays.FLOAT32:
        result = host_arrays.as_contiguous(result, call.dtype)
    result = result.swapaxes(-2, -3) if call.swaps_heads else result
    return call.in_kind(result) if call.in_kind else result


def _rows_of(name: str, cache: Cache) -> tuple[int, Any]:
    """The length and the matrix. Read in this order, they fit even if another thread appends."""
    if isinstance(cache, BufferBase):
        return cache._stack.length, cache._stack.whole
    if not isinstance(cache, TensorBase):
        raise TypeError(
            f"{OP}: {name} must be a Buffer or a QuantizedTensor, but got {type(cache).__name__}. "
            "Quantize it."
        )
    cache._require_stored_order(OP)
    return cache._fact.shape[-2:][0], cache._handle.laid_out()


def _require_keys(keys: int, values: int, total: int, queries: int, settings: Settings) -> None:
    if keys != values:
        raise ValueError(f"{OP}: k has {keys} rows and v has {values}, but they must be as many.")
    ahead = 0 if settings.causal else (settings.window or UNLIMITED) - 1
    if not total or total - queries + ahead < 0:
        raise ValueError(
            f"{OP}: q has {queries} positions, but there are only {total} keys, so some query "
            "would see none. Append the keys first."
        )


@functools.lru_cache(maxsize=16)
def _frequencies(given: bytes, dtype: np.dtype) -> bytes:
    frequencies = np.frombuffer(given, dtype).astype(np.float64)
    if not np.isfinite(frequencies).all():
        raise ValueError(f"{OP}: rotary's frequencies must be finite, but are {frequencies}.")
    return frequencies.tobytes()


def _format_and_shape(cache: Cache) -> tuple[Format, Shape]:
    if isinstance(cache, BufferBase):
        return cache._format, cache._shape_with(len(cache))
    hardware.require_cpu(OP, "it runs", cache.device)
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
    if size % 2 or heads.host_view(OP, rotary).shape != (size // 2,):
        raise ValueError(
            f"{OP}: rotary needs one frequency for each pair of a head's {size} columns, but has "
            f"shape {rotary.shape}. To turn only some columns, turn q and new_k beforehand."
        )


@in_default_mode
def _prepare(
    q: Operand,
    caches: tuple[Cache, Cache],
    matrices: tuple[Any, Any],
    settings: Settings,
    rotary: Operand | None,
    new: list[Operand],
) -> _Prepared:
    view, (formats, shapes) = (
        heads.host_view(OP, q),
        zip(*map(_format_and_shape, caches), strict=True),
    )
    _require_shapes(view.shape, *shapes)
    *batch, query_heads, queries, size = view.shape
    if rotary:
        _require_rotary(rotary, size)
    added = [heads.new_rows(OP, *pair) for pair in zip(caches, new, strict=False)]
    if any(rows.positions != queries for rows, _ in added):
        raise ValueError(
            f"{OP}: q, new_k and new_v must have as many positions, but have shapes {q.shape}, "
            f"{new[0].shape} and {new[1].shape}."
        )
    layout, dtype = HeadLayout.of(view), host_arrays.result_dtype(view.dtype)
    swaps_heads = queries > 1 and abs(view.strides[-3]) < abs(view.strides[-2])
    stored_shape = (*batch, queries, query_heads, size) if swaps_heads else view.shape
    prepared = _Prepared(
        None,
        [layout, *(one for _, one in added)],
        stored_shape,
        swaps_heads,
        dtype,
        host_arrays.converter_to_kind(q.given, view.shape, dtype),
    )
    if not view.size:
        return prepared

    batch_stride, outer, inner, _ = dense_strides((1, *stored_shape[-3:]), 4)
    behind, groups = min((settings.window or UNLIMITED) - 1, UNLIMITED), shapes[0][-3]
    problem = AttentionProblem(
        math.prod(batch), groups, query_heads // groups, queries, size,
        behind, ahead=0 if settings.causal else behind,
        q=layout.strides,
        out=Strides(batch_stride, *((inner, outer) if swaps_heads else (outer, inner))),
    )  # fmt: skip
    fields = [
        dispatch.chosen_field(OP, hardware.host(), format, matrix.range_flags, None)
        for format, matrix in zip(formats, matrices, strict=True)
    ]
    appends = [
        (cache._stack, cache._format.recipe, rows)
        for cache, (rows, _) in zip(caches, added, strict=False)
    ]
    scale = size**-0.5 if settings.scale is None else settings.scale
    launch = imported("tilequant_kernels.cpu.attention.launch").Attention
    return prepared._replace(
        launch=launch(problem, matrices, fields, scale, settings.interleaved, appends)
    )
