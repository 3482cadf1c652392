"""Attention's route on the CPU: find its prepared call, or check and prepare it; then run it.

A call is prepared for a buffer's memory, and serves any length of it.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tilequant.core import hardware
from tilequant.core.buffer_base import BufferBase
from tilequant.interop import host_arrays
from tilequant.interop.operand import Operand
from tilequant_kernels.jit.compiler_thread import imported
from tilequant_kernels.jit.float_mode import in_default_mode

from . import appending, dispatch, heads
from .attention_checks import (
    OP,
    Cache,
    Settings,
    described,
    finite_frequencies,
    length_of,
    matrix_of,
    require_keys,
)
from .call import keep
from .heads import HeadLayout
from .shapes import Shape


class _Prepared(NamedTuple):
    """`launch` is None if the result is empty. `layouts` are of `q`, and of any new rows."""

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
        require_keys(length, value_count, total, queries, settings)
    frequencies = finite_frequencies(rotary.data.tobytes(), rotary.data.dtype) if rotary else b""
    if new and k._stack.make_room(queries) | v._stack.make_room(queries):
        return run(q, k, v, settings, rotary, new)

    result = np.empty(call.stored_shape, host_arrays.FLOAT32)
    if call.launch:
        rows, *added = map(HeadLayout.array_of, call.layouts, (q, *new))
        call.launch.run(rows, result, total, frequencies, added)
        if new and not call.launch.appends[0].settle(keys):
            raise heads.not_held(OP, k, new[0].what, new[0].data)
        if new and not call.launch.appends[1].settle(values):
            raise heads.not_held(OP, v, new[1].what, new[1].data)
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
    matrix = matrix_of(name, cache)
    return length_of(cache), matrix


@in_default_mode
def _prepare(
    q: Operand,
    caches: tuple[Cache, Cache],
    matrices: tuple[Any, Any],
    settings: Settings,
    rotary: Operand | None,
    new: list[Operand],
) -> _Prepared:
    for array in filter(None, (q, rotary, *new)):
        if array.library:
            raise appending.not_on_the_cpu(OP, array.what)
    call = described(view := q.float_view(OP), caches, rotary, new, may_swap=True)
    new_views = [one.view(OP) for one in new]
    layouts = [HeadLayout.of(one) for one in (q.view(OP), *new_views)]
    in_kind = host_arrays.converter_to_kind(q.given, view.shape, call.dtype)
    prepared = _Prepared(None, layouts, call.stored_shape, call.swaps_heads, call.dtype, in_kind)
    if not view.size:
        return prepared

    fields = [
        dispatch.chosen_field(OP, hardware.host(), format, matrix.range_flags, None)
        for format, matrix in zip(call.formats, matrices, strict=True)
    ]
    appends = [
        (cache._stack, cache._format.recipe, heads.host_rows(rows))
        for cache, rows in zip(caches, new_views, strict=False)
    ]
    problem = call.problem(view.shape, layouts[0].strides, settings, 4)
    scale = settings.scale_for(problem.size)
    launch = imported("tilequant_kernels.cpu.attention.launch").Attention
    return prepared._replace(
        launch=launch(problem, matrices, fields, scale, settings.interleaved, appends)
    )
