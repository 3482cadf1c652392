"""What this processor can do at best: read memory, and multiply from its first cache."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numba.types import float32, int32, uint8

import tilequant as tq
from tilequant_kernels.cpu.intrinsics.isa import Dot
from tilequant_kernels.cpu.intrinsics.isa_ops import byte_dot
from tilequant_kernels.cpu.intrinsics.njit import Task, inline
from tilequant_kernels.cpu.intrinsics.primitives import Vec
from tilequant_kernels.cpu.intrinsics.vec import add_outer, load, prefetch, splat, store, zeros
from tilequant_kernels.cpu.runtime import pool
from tilequant_kernels.cpu.runtime.loader import address_of, compiled, host_isa, pack_params
from tilequant_kernels.jit.unroll import unroll

_SOURCE = Path(__file__).read_text()  # part of the cache's key, which covers only the package
_STREAMS, _AHEAD = 4, 2048  # the fastest of 1 to 8 streams, and of 0 to 4096 bytes
_PIECE, _LINES, _PASSES = 1 << 18, 64, 1024


class _Job(NamedTuple):
    source: int
    stream_bytes: int
    sink: int


def _read(_: str) -> Task:
    Line = Vec(int32, 16)

    @inline
    def read(job: _Job, task: int) -> None:
        total = zeros(Line)
        for at in range(job.source + task * _PIECE, job.source + (task + 1) * _PIECE, 64):
            for stream in unroll(_STREAMS):
                prefetch(at + stream * job.stream_bytes + _AHEAD)
                total |= load(Line, at + stream * job.stream_bytes)
        store(total, job.sink)

    return read


def _multiply(activations: str, _: str) -> Task:
    isa, scheme = host_isa(), tq.FORMATS["q4_0"].scheme
    is_float, lanes = activations == "float32", isa.nr
    dot4 = byte_dot(isa, Dot.of(isa, scheme).kind)[0]
    Sums = Vec(float32 if is_float else int32, lanes, getattr(isa, activations).staged)
    Line, line_bytes = Vec(float32, lanes) if is_float else Vec(uint8, 4 * lanes), 4 * lanes
    if is_float:
        add = inline(lambda sums, line, x: add_outer(sums, line, x, 4))
    else:
        add = inline(lambda sums, line, x: dot4(sums, line, splat(Sums, x, 4)))

    @inline
    def multiply(job: _Job, task: int) -> None:
        sums = zeros(Sums)
        for turn in range(_PASSES * _LINES // 8):
            first = job.source + turn % (_LINES // 8) * 8 * line_bytes
            for line in unroll(8):
                at = first + line * line_bytes
                sums = add(sums, load(Line, at), at + _LINES * line_bytes)
        store(sums, job.sink, line_bytes)

    return multiply


class Ceiling:
    """Calling it does `amount` of work on all threads: bytes read, or multiply-adds."""

    def __init__(self, entry: int, source: np.ndarray, tasks: int, amount: int) -> None:
        self._memory = source, np.empty(4096, np.uint8)
        job = _Job(address_of(source) + 63 & -64, tasks * _PIECE + 320, address_of(self._memory[1]))
        self._arguments, self.amount = (entry, pack_params(job), tasks), amount

    def __call__(self) -> None:
        pool.run(*self._arguments, tq.get_num_threads())


def reading(nbytes: int) -> Ceiling:
    tasks = nbytes // (_STREAMS * _PIECE)
    source = np.ones(nbytes + 4096, np.uint8)
    return Ceiling(
        compiled(_read, _Job(0, 0, 0), _SOURCE), source, tasks, tasks * _STREAMS * _PIECE
    )


def multiplying(activations: str) -> Ceiling:
    """The micro-kernel's multiplications alone, with no decoding and no scales."""
    isa, tasks = host_isa(), 16 * tq.get_num_threads()
    source = np.random.default_rng(0).standard_normal(4 * _LINES * isa.nr, np.float32)
    per_line = getattr(isa, activations).staged * isa.nr * (4 // np.dtype(activations).itemsize)
    entry = compiled(_multiply, _Job(0, 0, 0), activations, _SOURCE)
    return Ceiling(entry, source, tasks, tasks * _PASSES * _LINES * per_line)
