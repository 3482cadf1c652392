"""How new rows reach a buffer. The caller holds its lock."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilequant.core.buffer_base import BufferBase
from tilequant.interop import gpu_arrays
from tilequant.interop.operand import Operand
from tilequant_kernels.codec.encode import recipes
from tilequant_kernels.cpu.runtime import thread_count
from tilequant_kernels.cuda.runtime.workspace import Scratch, current_runtime
from tilequant_kernels.jit.compiler_thread import imported
from tilequant_kernels.storage.base import Storage

from . import heads
from .call import keep
from .heads import HeadLayout

_OP = "append"
GPU_KERNELS = "tilequant_kernels.cuda.attention.launch"


def on_cpu(buffer: BufferBase, rows: Operand) -> None:
    stack = buffer._stack
    if (known := stack.whole.prepared_calls.get(rows.layout)) is None:
        if rows.library:
            raise not_on_the_cpu(_OP, rows.what)
        view = heads.new_rows(_OP, buffer, rows)
        known = heads.host_rows(view), HeadLayout.of(view), None
    new, layout, launch = known
    if not rows.data.size:
        stack.length += new.positions
        return
    if stack.make_room(new.positions) or launch is None:
        kernels = imported("tilequant_kernels.cpu.attention.append")
        launch = kernels.Append(stack, buffer._format.recipe, new)
        keep(stack.whole, rows.layout, (new, layout, launch))
    if not launch.run(stack.whole, stack.length, layout.array_of(rows), thread_count.count):
        raise heads.not_held(_OP, buffer, rows.what, rows.data)
    stack.length += new.positions


def on_gpu(buffer: BufferBase, given: Operand) -> None:
    """Outside a graph it waits for the kernel, to refuse what the format cannot hold."""
    stack, runtime = buffer._stack, current_runtime()
    positions = heads.new_rows(_OP, buffer, given).shape[-2]
    rows = beside(_OP, given, buffer.device)
    assert rows.library is not None
    space = rows.library.workspace(rows.given)
    with runtime.using(buffer.device):
        is_capturing = runtime.is_capturing(space.stream)
        if not is_capturing:
            before = settled(_OP, [buffer])
            require_room(_OP, buffer, stack.known_length, positions)
        if is_searched(buffer):
            return through_cpu(_OP, [buffer], [given], is_capturing)
        if (launch := stack.whole.prepared_calls.get(rows.layout)) is None:
            launch = imported(GPU_KERNELS).Append([(stack, buffer._format.recipe, rows.view(_OP))])
            keep(stack.whole, rows.layout, launch)
        with Scratch(space) as scratch:
            launch.run([rows.data], 0, scratch)
    stack.note_append(positions, is_capturing)
    if not is_capturing:
        require_held(_OP, [buffer], [given], before)


def encoded(buffer: BufferBase, source: Storage, positions: int) -> None:
    """Add a stack that has `positions` rows in each matrix. On the CPU the buffer must be empty."""
    if buffer.device == "cpu":
        return buffer._stack.fill(source, positions)
    with current_runtime().using(buffer.device):
        imported(GPU_KERNELS).append_encoded(buffer._stack, source, positions)


def beside(op: str, x: Operand, device: str) -> Operand:
    """An array of floats on this GPU, or a copy there of one in host memory."""
    if (view := x.float_view(op)).device == "cpu":
        return Operand(op, x.what, gpu_arrays.to_device(x.data, device))
    if view.device not in (device, None):
        raise ValueError(f"{op}: {x.what} is on {view.device}, but must be on {device}.")
    return x


def in_host_memory(op: str, x: Operand, device: str) -> np.ndarray:
    if not x.library:
        return x.data
    return gpu_arrays.to_host(x.view(op), device, x.library.stream(x.given) or 0)


def require_room(op: str, buffer: BufferBase, length: int, positions: int) -> None:
    if length + positions > buffer._stack.capacity:
        raise ValueError(
            f"{op}: the buffer is full: it has {length} rows and a capacity of "
            f"{buffer._stack.capacity}, but got {positions} more. On a GPU it cannot grow, so make "
            "a larger one, or truncate it."
        )


def not_on_the_cpu(op: str, what: str) -> ValueError:
    return ValueError(
        f"{op}: {what} is on a GPU, but the quantized rows are on the CPU. Make the Buffer with "
        "device='cuda', move a tensor with .to('cuda'), or copy the floats over."
    )


def settled(op: str, buffers: Sequence[BufferBase]) -> list[Any]:
    """Their states, once the appends that may be queued on any stream are done."""
    states = [buffer._stack.settled() for buffer in buffers]
    for buffer, state in zip(buffers, states, strict=True):
        buffer._stack.require_sound(op, state)
    return states


def require_held(
    op: str, buffers: Sequence[BufferBase], new: Sequence[Operand], before: list[Any]
) -> None:
    """Wait for an append. If any buffer refused a row, give each its state from `before`."""
    for buffer, rows in zip(buffers, new, strict=True):
        if buffer._stack.settled().refused:
            for one, state in zip(buffers, before, strict=True):
                one._stack.restore(state)
            raise heads.not_held(op, buffer, rows.what, in_host_memory(op, rows, buffer.device))


def is_searched(buffer: BufferBase) -> bool:
    """Whether its encoder searches for scales, which only the CPU's does."""
    return recipes.needs_host(buffer._format.scheme, buffer._format.recipe)


def through_cpu(
    op: str,
    buffers: Sequence[BufferBase],
    new: Sequence[Operand],
    is_capturing: bool,
    frequencies: bytes = b"",
    is_interleaved: bool = False,
) -> None:
    """Encode all the rows on the CPU, turning those for the first buffer. Then add them."""
    if is_capturing:
        format = next(one._format for one in buffers if is_searched(one))
        raise ValueError(
            f"{op}: {format} is encoded on the CPU, so a graph cannot append it. Use a format such "
            "as q8_0, q5_0, q4_0, nf4 or mxfp4."
        )
    kernels, positions = imported("tilequant_kernels.cpu.attention.append"), new[0].shape[-2]
    done: list[Any] = []
    for buffer, given in zip(buffers, new, strict=True):
        rows = Operand(op, given.what, in_host_memory(op, given, buffer.device))
        stack = BufferBase(buffer._format, rows.shape)._stack
        if rows.data.size:
            view, turns = rows.view(op), b"" if done else frequencies
            launch = kernels.Append(
                stack, buffer._format.recipe, heads.host_rows(view), is_interleaved
            )
            array, first = HeadLayout.of(view).array_of(rows), len(buffer)
            if not launch.run_turned(stack.whole, array, turns, first, thread_count.count):
                raise heads.not_held(op, buffer, rows.what, rows.data)
        stack.length = positions
        done.append(stack.view())
    current_runtime().synchronize_all()  # earlier appends may be on any stream
    for buffer, source in zip(buffers, done, strict=True):
        encoded(buffer, source, positions)
