"""Prepares attention's launches: append, attend, and merge the spans. None waits for the GPU."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from tilequant_kernels.codec.encode.recipes import Recipe
from tilequant_kernels.cuda.intrinsics.portable import KINDS
from tilequant_kernels.cuda.runtime.current import runtime
from tilequant_kernels.cuda.runtime.kernel import LaunchShape
from tilequant_kernels.cuda.runtime.strided_copy import copy
from tilequant_kernels.cuda.runtime.workspace import Scratch
from tilequant_kernels.cuda.storage.growing import DeviceStack, Stack
from tilequant_kernels.cuda.storage.layout import TILE_N
from tilequant_kernels.cuda.storage.matrix import DeviceMatrix
from tilequant_kernels.jit.compiler_thread import imported
from tilequant_kernels.jit.params import Address
from tilequant_kernels.layout.counting import ceil_div
from tilequant_kernels.layout.fields import Field
from tilequant_kernels.layout.target import Device
from tilequant_kernels.planning.attention import AttentionProblem, Strides
from tilequant_kernels.planning.functions import LOG2_E
from tilequant_kernels.storage.base import Band, Storage, bands
from tilequant_kernels.storage.views import View, dense_strides

from . import append, spans
from .planning import plan_attention
from .rows import Heads, Rotation
from .simt import simt_kernel


class Rotary(NamedTuple):
    """`kind` is the frequencies', or None if nothing turns."""

    kind: int | None = None
    params: Rotation = Rotation()

    @staticmethod
    def of(frequencies: View | None, is_interleaved: bool) -> "Rotary":
        if frequencies is None:
            return NO_ROTARY
        return Rotary(KINDS[frequencies.dtype], Rotation(0, frequencies.strides[0], is_interleaved))


NO_ROTARY = Rotary()


class HeadReader:
    """Kernels read an array where it lies, unless it has more than one batch axis."""

    def __init__(self, gpu: Device, view: View) -> None:
        self._gpu, self._given, self.kind = gpu, view, KINDS[view.dtype]
        strides = Strides.of(view)
        self._copy = None if strides else View.dense(0, view.shape, view.dtype)
        dense = dense_strides((1, 1, *view.shape), view.dtype.itemsize)[-4:]
        self.heads = Heads(0, *strides, view.strides[-1]) if strides else Heads(0, *dense)

    def address(self, given: Address, scratch: Scratch) -> Address:
        if self._copy is None:
            return given
        target = self._copy.at(scratch.take(self._copy.size * self._copy.dtype.itemsize))
        copy(self._gpu, self._given.at(given), target, scratch.stream)
        return target.address


def _new_rows(stack: DeviceStack, positions: int) -> append.NewRows:
    rows = stack.matrices * positions
    if rows >= 1 << 31:
        raise ValueError(f"A GPU appends under 2**31 rows at once, but got {rows}. Split them.")
    return append.NewRows(stack.params, positions, rows, max(1, ceil_div(rows, append.ROWS)))


class Append:
    """Encodes arrays of (..., heads, positions, size) into one or two stacks, turning the first."""

    def __init__(
        self, targets: Sequence[tuple[DeviceStack, Recipe, View]], rotary: Rotary = NO_ROTARY
    ) -> None:
        gpu, sides, encodings = targets[0][0].whole.gpu, list[append.Floats](), []
        self._readers = [HeadReader(gpu, view) for _, _, view in targets]
        for (stack, recipe, view), reader in zip(targets, self._readers, strict=True):
            heads, turned = prod(view.shape[-3:-2]), NO_ROTARY if sides else rotary
            sides.append(
                append.Floats(_new_rows(stack, view.shape[-2]), heads, reader.heads, turned.params)
            )
            encodings.append((stack.whole.scheme, recipe, reader.kind, turned.kind))
        options = (one for encoding in dict.fromkeys(encodings) for one in encoding)
        late = "first.rotation.frequencies", "first.source.address", "second.source.address"
        self._launch = runtime.launcher(gpu, append.append_rows, *options).prepare(
            append.AppendParams(*[*sides, append.NO_FLOATS][:2]),
            late[: 1 + len(sides)],
            LaunchShape(sum(side.new.blocks for side in sides)),
        )

    def run(self, sources: Sequence[Address], frequencies: Address, scratch: Scratch) -> None:
        pairs = zip(self._readers, sources, strict=True)
        self._launch(scratch.stream, frequencies, *[one.address(at, scratch) for one, at in pairs])


def append_encoded(stack: DeviceStack, source: Storage, positions: int) -> None:
    """Add `positions` rows to each matrix, from a stack that has just those. It waits for them."""
    whole, matrices = stack.whole, np.arange(stack.matrices)[:, None]
    place = runtime.launcher(whole.gpu, append.append_codes, whole.scheme)
    for part in bands(positions, stack.matrices * whole.columns, multiple=1):
        band: Band = source.read((matrices * positions + np.arange(part.start, part.stop)).ravel())
        new = _new_rows(stack, part.stop - part.start)
        with whole.uploaded(band) as staged:
            place(append.CodesParams(new, staged), new.blocks)
            runtime.synchronize()
    stack.note_append(positions, is_capturing=False)


def stack_of(matrix: DeviceMatrix, length: int) -> Stack:
    """For a tensor."""
    return Stack(matrix.packed, length + matrix.gap, length)


class Attention:
    """Prepared for two stacks' memory, and one layout of arrays. It keeps neither alive."""

    def __init__(
        self,
        problem: AttentionProblem,
        caches: Sequence[tuple[DeviceMatrix, Field, Stack]],
        q: View,
        out_dtype: np.dtype,
        scale: float,
        rotary: Rotary,
        may_round: bool,
    ) -> None:
        (keys, key_field, key_stack), (values, value_field, value_stack) = caches
        gpu, matrices, rows = (
            keys.gpu,
            problem.batches * problem.groups,
            problem.sharing * problem.queries,
        )
        self._q = HeadReader(gpu, q)
        are_aligned = matrices == 1 or (key_stack.pitch - value_stack.pitch) % TILE_N == 0
        are_ordinary = not (keys.range_flags.non_finite or values.range_flags.non_finite)
        fit_float16 = not any(one.scheme.codes().spans_past_float16 for one in (keys, values))
        may_use_halves = are_aligned and are_ordinary and fit_float16
        uses_halves = (out_dtype.itemsize == 2 or may_round) and may_use_halves
        plan = plan_attention(
            gpu, problem, (self._q.kind, KINDS[out_dtype], rotary.kind), uses_halves
        )
        config, row_blocks, span_count = plan
        params = spans.AttentionParams(
            self._q.heads, Heads(0, *problem.out, out_dtype.itemsize), 0, rotary.params,
            key_stack, value_stack, matrices, *problem[1:7],
            int(np.float32(scale * float(LOG2_E)).view(np.int32)),
            row_blocks, span_count,
        )  # fmt: skip
        # The tensor-core kernel is imported late: it has PTX, which the simulator cannot import.
        make = (
            imported("tilequant_kernels.cuda.attention.sm80").mma_kernel
            if config.warps
            else simt_kernel
        )
        launcher = runtime.launcher(
            gpu, make, keys.scheme, key_field, values.scheme, value_field, config
        )
        late = "out.address", "states", "q.address", "rotation.frequencies"
        self._attend = launcher.prepare(
            params, late, LaunchShape(matrices * row_blocks * span_count)
        )
        self._states_bytes = config.state_bytes * matrices * rows * span_count * (span_count > 1)
        if self._states_bytes:
            merger = runtime.launcher(
                gpu, spans.merge_spans, config._replace(q_kind=0, rotary_kind=None)
            )
            self._merge = merger.prepare(params, late[:2], LaunchShape(matrices * rows))

    def run(self, q: Address, out: Address, frequencies: Address, scratch: Scratch) -> None:
        states = self._states_bytes and scratch.take(self._states_bytes)
        self._attend(scratch.stream, out, states, self._q.address(q, scratch), frequencies)
        if states:
            self._merge(scratch.stream, out, states)
