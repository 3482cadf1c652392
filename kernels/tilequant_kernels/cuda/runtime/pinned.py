"""Large uploads, which several threads gather into pinned memory for the bus to take whole.

The driver's own upload of pageable memory copies it on one thread, which also takes every page
fault of a mapped file.
"""

import ctypes
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from tilequant_kernels.jit import native_threads
from tilequant_kernels.jit.params import Address
from tilequant_kernels.layout.counting import ceil_div

from .driver import checked

_PINNED_BYTES = 32 << 20  # kept for the life of the process, since pinning is slow
_SMALLEST_SHARE = 1 << 19
_MOST_THREADS = 8

_in_use = native_threads.Lock()


@functools.cache
def _pinned() -> np.ndarray:
    address = int(checked(cu.cuMemHostAlloc(_PINNED_BYTES, cu.CU_MEMHOSTALLOC_PORTABLE)))
    return np.ctypeslib.as_array((ctypes.c_uint8 * _PINNED_BYTES).from_address(address))


def _loads(matrix: np.ndarray) -> Iterator[np.ndarray]:
    """Pieces of a matrix of bytes that each fit the pinned memory."""
    height = max(1, _PINNED_BYTES // matrix.shape[1])
    for top in range(0, len(matrix), height):
        for left in range(0, matrix.shape[1], _PINNED_BYTES):
            yield matrix[top : top + height, left : left + _PINNED_BYTES]


def _start_copy(target: np.ndarray, source: np.ndarray) -> Any:
    """Gives a lock that is free once the copy is done.

    The thread and the lock are native: under gevent, a wait that let another greenlet begin an
    upload would deadlock.
    """
    unfinished = native_threads.Lock()

    def copy() -> None:
        try:
            target[:] = source
        finally:
            unfinished.release()

    unfinished.acquire()
    if not native_threads.start(copy):
        copy()
    return unfinished


def _copy(target: np.ndarray, source: np.ndarray, threads: int) -> None:
    shares = min(threads, _MOST_THREADS, ceil_div(source.size, _SMALLEST_SHARE))
    height, pending = ceil_div(len(source), shares), []
    try:
        for top in range(height, len(source), height):
            pending.append(_start_copy(target[top : top + height], source[top : top + height]))
        target[:height] = source[:height]
    finally:
        for unfinished in pending:
            unfinished.acquire()


def upload_rows(matrix: np.ndarray, address: Address, threads: int) -> None:
    with _in_use:
        for piece in _loads(matrix):
            staged = _pinned()[: piece.size].reshape(piece.shape)
            _copy(staged, piece, threads)
            checked(cu.cuMemcpyHtoD(address, staged.ctypes.data, piece.size))
            address += piece.size
