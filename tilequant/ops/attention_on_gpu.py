"""Attention's route on a GPU. Like the CPU's, a prepared call serves any length of its buffers.

The host checks the lengths that it knows. A graph may be replayed at any, so there the kernels
check, and give NaN.
"""

import weakref
from typing import Any, NamedTuple

import numpy as np

from tilequant.core.buffer_base import BufferBase
from tilequant.interop import host_arrays
from tilequant.interop.gpu_arrays import Allocator
from tilequant.interop.operand import Operand, after_streams_of
from tilequant_kernels.cuda.runtime.workspace import Scratch, current_runtime
from tilequant_kernels.jit.compiler_thread import imported
from tilequant_kernels.jit.float_mode import in_default_mode
from tilequant_kernels.planning.attention import Strides
from tilequant_kernels.storage.views import View

from . import appending, dispatch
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


class _Prepared(NamedTuple):
    """`append` is None if no kernel appends, and `attend` if the result is empty."""

    append: Any
    attend: Any
    allocate: Allocator
    swaps_heads: bool
    has_other_streams: bool


def run(
    q: Operand, k: Cache, v: Cache, settings: Settings, rotary: Operand | None, new: list[Operand]
) -> Any:
    """With `new` rows, the caller holds both buffers' locks."""
    keys, values = matrix_of("k", k), matrix_of("v", v)
    if q.library is None:
        return _through_device(q, k, v, settings, rotary, new)
    key = (
        settings,
        weakref.ref(values),
        q.layout,
        rotary and rotary.layout,
        *[x.layout for x in new],
    )
    if (call := keys.prepared_calls.get(key)) is None:
        keep(keys, key, call := _prepare(q, (k, v), (keys, values), settings, rotary, new))
    runtime, space, queries = current_runtime(), q.library.workspace(q.given), q.layout[0][-2]
    context = runtime.using(keys.device)
    if call.has_other_streams:
        context = after_streams_of((rotary, *new), space.stream, keys.device)
    with context, Scratch(space) as scratch:
        is_capturing = runtime.is_capturing(space.stream)
        if not (is_capturing and (isinstance(k, BufferBase) or isinstance(v, BufferBase))):
            _require_lengths(k, v, queries, settings, bool(new))
        frequencies = rotary.data if rotary and rotary.library else 0
        if rotary and not rotary.library:
            table = np.frombuffer(_frequencies(rotary, keys.device))
            frequencies = keys.constant(table) if is_capturing else scratch.upload(table)
        result, address = call.allocate(q.given)
        if call.append:
            call.append.run([x.data for x in new], frequencies, scratch)
            for cache in k, v:
                cache._stack.note_append(queries, is_capturing)
        elif new:
            turns = b"" if is_capturing or not rotary else _frequencies(rotary, keys.device)
            appending.through_cpu(OP, (k, v), new, is_capturing, turns, settings.interleaved)
        if call.attend:
            call.attend.run(q.data, address, frequencies, scratch)
    if q.library.is_lent:
        q.library.release(q.given)
        return q.library.in_kind(q.given, result)
    return result.swapaxes(-2, -3) if call.swaps_heads else result


def _require_lengths(k: Cache, v: Cache, queries: int, settings: Settings, appends: bool) -> None:
    if (
        appends
        and (length := k._stack.ample_length(queries)) is not None
        and length == v._stack.ample_length(queries)
    ):
        return
    length, value_count = length_of(k), length_of(v)
    total = length + queries * appends
    if length != value_count or total < queries:
        require_keys(length, value_count, total, queries, settings)
    for cache in (k, v) * appends:
        appending.require_room(OP, cache, length, queries)


def _frequencies(rotary: Operand, device: str) -> bytes:
    array = appending.in_host_memory(OP, rotary, device)
    return finite_frequencies(array.tobytes(), array.dtype)


def _through_device(
    q: Operand, k: Cache, v: Cache, settings: Settings, rotary: Operand | None, new: list[Operand]
) -> Any:
    """For `q` in host memory. It must wait for the result, so it refuses rows as the CPU does."""
    described(q.float_view(OP), (k, v), rotary, new, may_swap=False)
    before = appending.settled(OP, (k, v) if new else ())
    queries, *rows = (appending.beside(OP, one, k.device) for one in (q, *new))
    with current_runtime().using(k.device):
        current_runtime().synchronize_all()  # earlier appends may be on any stream
    result = run(queries, k, v, settings, rotary, rows)
    if new:
        appending.require_held(OP, (k, v), new, before)
    return host_arrays.in_kind(q.given, result.copy_to_host())


@in_default_mode
def _prepare(
    q: Operand,
    caches: tuple[Cache, Cache],
    matrices: tuple[Any, Any],
    settings: Settings,
    rotary: Operand | None,
    new: list[Operand],
) -> _Prepared:
    kernels, gpu, library = imported(appending.GPU_KERNELS), matrices[0].gpu, q.library
    assert library is not None
    # Numba's arrays cannot swap their axes.
    call = described(view := q.float_view(OP), caches, rotary, new, library.has_current_stream)
    on_device = [q, *new, *([rotary] if rotary and rotary.library else [])]
    for array in on_device:
        if (place := array.view(OP).device) not in (gpu.name, None):
            raise ValueError(
                f"{OP}: k and v are on {gpu.name}, but {array.what} is on {place}. Move it."
            )
    frequencies = rotary and rotary.view(OP)
    if frequencies and frequencies.device == "cpu":
        frequencies = View.dense(0, frequencies.shape, np.dtype(np.float64))
    rotation, append, attend = kernels.Rotary.of(frequencies, settings.interleaved), None, None
    if new and not any(map(appending.is_searched, caches)):
        targets = zip(caches, new, strict=True)
        append = kernels.Append(
            [(to._stack, to._format.recipe, x.view(OP)) for to, x in targets], rotation
        )
    if view.size:
        sides = [
            (
                matrix,
                dispatch.chosen_field(OP, gpu, format, matrix.range_flags, None),
                cache._stack.params
                if isinstance(cache, BufferBase)
                else kernels.stack_of(matrix, length_of(cache)),
            )
            for cache, matrix, format in zip(caches, matrices, call.formats, strict=True)
        ]
        problem = call.problem(view.shape, Strides(0, 0, 0), settings, call.dtype.itemsize)
        scale = settings.scale_for(problem.size)
        attend = kernels.Attention(
            problem, sides, view, call.dtype, scale, rotation, settings.may_round
        )
    others = any(
        one.library is not library or not library.has_current_stream for one in on_device[1:]
    )
    allocate = library.allocator(q.given, gpu.name, call.stored_shape, call.dtype)
    return _Prepared(append, attend, allocate, call.swaps_heads, others)
