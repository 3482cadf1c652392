"""Prepares attention's launch. Its phases are: append, attend, and merge the spans."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tilequant_kernels.codec.encode.recipes import Recipe
from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.cpu.intrinsics.njit import Task
from tilequant_kernels.cpu.runtime import pool, thread_count
from tilequant_kernels.cpu.runtime.loader import address_of, compiled, pack_params
from tilequant_kernels.cpu.runtime.scheduler import Kernel, Phase
from tilequant_kernels.cpu.storage.growing import GrowingStack
from tilequant_kernels.cpu.storage.layout import NO_WEIGHTS
from tilequant_kernels.cpu.storage.matrix import HostMatrix
from tilequant_kernels.jit.params import flatten, late_packer
from tilequant_kernels.layout.counting import round_up
from tilequant_kernels.layout.fields import Field
from tilequant_kernels.planning.attention import AttentionProblem, NewRows
from tilequant_kernels.planning.functions import LOG2_E

from . import append, planning
from .loops import attend, merge_spans
from .params import LATE, NO_PARAMS, SUMS, AttentionParams, Stack
from .rows import Rotation, rotation_table
from .stagers import stage_keys, stage_values

_PARAMS_BYTES = len(pack_params(NO_PARAMS))
_SPANS_EVERY = 32  # keys: planning at each step of a generation would outlast a short one


class _Launch(NamedTuple):
    """For lengths that round up to `keys`, on this many of the caller's threads."""

    keys: int
    threads: int
    spans: planning.Spans
    states_bytes: int
    run: Callable[[bytes], None]


class Attention:
    """Prepared for two matrices' memory, and one layout of arrays. It keeps neither alive."""

    def __init__(
        self,
        problem: AttentionProblem,
        matrices: Sequence[HostMatrix],
        fields: Sequence[Field],
        scale: float,
        is_interleaved: bool,
        appends: Sequence[tuple[GrowingStack, Recipe, NewRows]],
    ) -> None:
        isa, self._tables = matrices[0].isa, list[np.ndarray]()
        self._problem, self._blocks = problem, planning.row_blocks(problem, isa)
        self._is_interleaved = is_interleaved
        self.appends = [append.Append(*one, is_interleaved) for one in appends]
        self._attend = Kernel(compiled(attend, NO_PARAMS, isa.nr, self._blocks.mr))
        self._merge = Kernel(compiled(merge_spans, NO_PARAMS))
        keys, values = map(self._stack, (stage_keys, stage_values), matrices, fields)
        scale_bits = int(np.float32(scale * float(LOG2_E)).view(np.int32))
        rotation = Rotation(is_interleaved, 0)
        params = AttentionParams(problem, keys, values, self._blocks, scale_bits, rotation)
        self._pack_params, self._launch = late_packer(params, LATE), self._launch_for(1, 1)

    def _stack(self, stager: Callable[..., Task], matrix: HostMatrix, field: Field) -> Stack:
        pitch = matrix.rows // (self._problem.batches * self._problem.groups) + matrix.gap
        self._tables.append(weights := np.array(flatten(matrix.packed), np.int64))
        entry = compiled(stager, NO_WEIGHTS, matrix.scheme, field, matrix.isa)
        return Stack(entry, address_of(weights), pitch)

    def _launch_for(self, keys: int, threads: int) -> _Launch:
        problem, blocks = self._problem, self._blocks
        spans = planning.spans(problem, blocks, keys, threads)
        tasks, phases = problem.batches * problem.groups * blocks.per_group, []
        if self.appends:
            of_keys, of_values = (
                Kernel(one.entry, _PARAMS_BYTES + number * append.PARAMS_BYTES)
                for number, one in enumerate(self.appends)
            )
            phases.append(Phase(of_keys, self.appends[0].tasks, of_values))
        phases += (
            Phase(self._attend, tasks * spans.per_block),
            Phase(self._merge, tasks * (spans.per_block > 1)),
        )
        states = tasks * spans.per_block * blocks.rows * (spans.per_block > 1)
        state_bytes = SUMS + 4 * round_up(problem.size, STRAND)
        return _Launch(
            keys, threads, spans, states * state_bytes, pool.prepared(phases, spans.threads)
        )

    def run(
        self, q: np.ndarray, out: np.ndarray, length: int, frequencies: bytes, new: list[np.ndarray]
    ) -> None:
        """`length` counts the `new` keys and values, for which there must be room."""
        launch, keys = self._launch, length + -length % _SPANS_EVERY
        if launch.keys != keys or launch.threads != thread_count.count:
            launch = self._launch = self._launch_for(keys, thread_count.count)
        queries, table_at = self._problem.queries, 0
        if frequencies:
            table = rotation_table(frequencies, length - queries, queries, self._is_interleaved)
            table_at = address_of(table)
        states, (span, spans, _) = np.empty(launch.states_bytes, np.uint8), launch.spans
        params = self._pack_params(
            table_at, length, span, spans, address_of(q), address_of(out), address_of(states)
        )
        if new:
            of_keys, of_values = self.appends
            params += of_keys.begin(table_at, length - queries, new[0])
            params += of_values.begin(0, length - queries, new[1])
        launch.run(params)
