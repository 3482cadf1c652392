"""What a GPU can do at best: read memory, copy it, and multiply."""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numba import cuda

import tilequant as tq
from graphs import MOST_MULTIPLY_ADDS, Replay, copies
from tilequant.layout import Device
from tilequant_kernels.cuda.intrinsics.instructions import STREAMED, words_loader
from tilequant_kernels.cuda.intrinsics.portable import pdl_waiter, registers, store
from tilequant_kernels.cuda.runtime.current import runtime
from tilequant_kernels.cuda.runtime.kernel import Kernel
from tilequant_kernels.jit.unroll import unroll

_SOURCE = Path(__file__).read_text()  # part of the cache's key, which covers only the package
_THREADS, _LOADS = 256, 4
_BLOCK_BYTES = 16 * _THREADS * _LOADS


class _Job(NamedTuple):
    source: int
    nbytes: int


def _read(gpu: Device, _: str) -> Kernel:
    """Like the products, it may start reading while the kernel before it ends."""
    load, pdl_wait = words_loader(STREAMED, 4, _THREADS), pdl_waiter(gpu)
    blank = ((np.uint32(0),) * 4,) * _LOADS

    def kernel(job: _Job) -> None:
        loaded, joined, thread = registers(blank), 0, cuda.threadIdx.x
        for turn in unroll(_LOADS):
            at = cuda.blockIdx.x * _BLOCK_BYTES + 16 * _THREADS * turn
            loaded[turn] = load(job.source + at, thread, at < job.nbytes)
        pdl_wait()
        for turn in unroll(_LOADS):
            a, b, c, d = loaded[turn]
            joined ^= a ^ b ^ c ^ d
        if joined == 0x12345678:
            store(np.uint32(joined), job.source)

    return Kernel(kernel, _Job(0, 0), _THREADS, occupancy=8, uses_pdl=gpu.capability >= 90)


def reading(nbytes: int) -> list:
    """Calls that each only read a buffer of their own."""
    gpu = tq.devices()[1]
    with runtime.using(gpu.name):
        launch = runtime.launcher(gpu, _read, _SOURCE)

    def read(buffer):
        stream = torch.cuda.current_stream().cuda_stream
        launch((buffer.data_ptr(), nbytes), -(-nbytes // _BLOCK_BYTES), stream)

    buffers = (
        torch.randn((nbytes + _BLOCK_BYTES) // 4, device="cuda") for _ in range(copies(nbytes))
    )
    return [functools.partial(read, buffer) for buffer in buffers]


def _seconds(calls: list) -> float:
    replay = Replay(calls, MOST_MULTIPLY_ADDS / 4)
    for _ in range(3):
        replay()
    return replay.seconds


@functools.cache
def read_bandwidth() -> float:
    return (1 << 30) / _seconds(reading(1 << 30))


@functools.cache
def copy_bandwidth() -> float:
    """Counting the bytes read and written, by the faster of the driver's copy and a kernel."""
    source, target = torch.randn(2, 1 << 27, device="cuda")
    ways = lambda: target.copy_(source), lambda: torch.neg(source, out=target)
    return 2 * source.nbytes / min(_seconds([way]) for way in ways)


@functools.cache
def multiply_adds_per_second(in_bytes: bool) -> float:
    """Of cuBLAS on a large square, in bfloat16 or in FP8."""
    a = torch.randn(8192, 8192, device="cuda").to(
        torch.float8_e4m3fn if in_bytes else torch.bfloat16
    )
    one = torch.ones((), device="cuda")
    scaled = functools.partial(
        torch._scaled_mm, a, a.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True
    )
    return 8192**3 / _seconds([scaled if in_bytes else lambda: a @ a.T])
