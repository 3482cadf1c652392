"""Encodes bands on a GPU, by the same rules and to the same bytes as the CPU.

Each thread takes a piece of at most 32 values. One kernel gathers the pieces' ranges into their
blocks'. In the next, every piece of a block applies the rule, to the same end, and rounds itself.
"""

from collections.abc import Callable
from math import gcd
from typing import NamedTuple

import numpy as np
from numba import cuda

from ..decoders import Lanes
from ..encode.cells import Block, Cells
from ..encode.job import Encoding, Report
from ..encode.recipes import Recipe, has_tensor_scale
from ..encode.rounding import MAGNITUDE, nearest, owner_rounder
from ..encode.rules import BlockAccess, Rules
from ..jobs import WHOLE_ROW, per_grid
from ..layout.packing import ceil_div
from ..layout.scheme import Scheme
from ..layout.target import Device
from .kernel import Address, Kernel
from .matrix import DeviceMatrix
from .portable import KINDS, atomic_max, device, load, load_float, ops_for, store
from .runtime import runtime
from .views import View

THREADS, PIECE = 64, 32
_SIGN, _WORD = 1 << 31, (1 << 32) - 1


class Job(NamedTuple):
    """`keys` is uint32 [rows, blocks, 2]: of each block's negated low, and of its high."""

    rows: int
    columns: int
    length: int
    x: Address
    pitch: int
    kind: int
    keys: Address
    report: Address = 0
    tensor_scale_bits: int = 0
    codes: Address = 0
    grids: tuple[Address, ...] = per_grid([])


NO_JOB = Job(0, 0, 0, 0, 0, 0, 0)


def _to_key(bits: Lanes) -> Lanes:
    """A float's bits as an unsigned integer that sorts as the float does, with NaN at the ends."""
    return (bits ^ (bits >> 31 | _SIGN)) & _WORD


def _from_key(key: Lanes) -> Lanes:
    return (key ^ ((key >> 31) - 1 | _SIGN)) & _WORD


to_key, from_key = device(_to_key), device(_from_key)


@device
def _piece_of(job: Job, thread: int) -> Block:
    """The thread's piece. Past the band, its length is zero."""
    length = PIECE if job.length % PIECE == 0 else PIECE // 2
    row, piece = divmod(thread, (job.columns + length - 1) // length)
    column, across = piece * length, (job.columns + job.length - 1) // job.length
    count = min(length, job.columns - column) if row < job.rows else 0
    return Block(job, row, column, count, row * across + column // job.length)


@device
def _value_at(block: Block, offset: int) -> np.float32:
    job = block.job
    return load_float(job.x, block.row * job.pitch + block.column + offset, job.kind)


@device
def _raise_to(address: Address, value: int) -> None:
    if value > load(np.uint32, address):  # reading first spares most of the contention
        atomic_max(address, value)


def measure_blocks(capability: int) -> Kernel:
    to_bits = ops_for(capability).to_bits

    def kernel(job: Job) -> None:
        piece = _piece_of(job, cuda.blockIdx.x * THREADS + cuda.threadIdx.x)
        # The CPU pads a row to whole runs, so a ragged end counts a zero too.
        low, high = (_SIGN - 1, _SIGN) if piece.length % (PIECE // 2) else (0, 0)
        for offset in range(piece.length):
            key = to_key(np.int64(to_bits(_value_at(piece, offset))))
            low, high = max(low, key ^ _WORD), max(high, key)
        if piece.length:
            _raise_to(job.keys + 8 * piece.number, low)
            _raise_to(job.keys + 8 * piece.number + 4, high)

    return Kernel(kernel, NO_JOB, THREADS)


def _code_writer(cells: Cells, recipe: Recipe) -> Callable[..., None]:
    scheme, line, is_owners = cells.scheme, cells.line(), recipe.ties != "even"
    code, nothing = nearest(scheme, cells.ops).code, np.float32(0)

    @device
    def write_nearest(
        piece: Block, target: Address, factor: np.float32, origin: np.float32
    ) -> None:
        step, zero, offset = line(piece)
        for at in range(piece.length):
            t = (_value_at(piece, at) - offset) / step if step != 0 else nothing
            store(np.uint8(code(t, zero)), target + at)

    if not is_owners:
        return write_nearest
    owner_code = owner_rounder(scheme, recipe.ties, cells.ops)

    @device
    def write_as_owner(
        piece: Block, target: Address, factor: np.float32, origin: np.float32
    ) -> None:
        for at in range(piece.length):
            store(np.uint8(owner_code(_value_at(piece, at), factor, origin)), target + at)

    return write_as_owner


def encode_blocks(capability: int, scheme: Scheme, recipe: Recipe, sums_halves: bool) -> Kernel:
    ops = ops_for(capability)
    cells = Cells(scheme, ops, load, store)
    from_bits = ops.from_bits
    is_two_level = has_tensor_scale(scheme)
    rule = Rules(scheme, recipe, BlockAccess(_value_at, cells.put), ops).make(sums_halves)
    write_codes, last = _code_writer(cells, recipe), len(scheme.grids) - 1

    def kernel(job: Job) -> None:
        piece = _piece_of(job, cuda.blockIdx.x * THREADS + cuda.threadIdx.x)
        if not piece.length:
            return
        keys = job.keys + 8 * piece.number
        low = from_key(np.int64(load(np.uint32, keys)) ^ _WORD)
        high = from_key(np.int64(load(np.uint32, keys + 4)))
        tensor_scale = from_bits(job.tensor_scale_bits)
        peak = max(low & MAGNITUDE, high & MAGNITUDE)
        _raise_to(job.report, peak)
        if peak >= 0x7F800000:
            return
        held, factor, origin = rule(piece, from_bits(low), from_bits(high), tensor_scale)
        _raise_to(job.report + 4, 0 if held else peak)
        write_codes(piece, job.codes + piece.row * job.columns + piece.column, factor, origin)
        if is_two_level and piece.column == 0:
            store(tensor_scale, job.grids[last] + 4 * piece.row)

    return Kernel(kernel, NO_JOB, THREADS)


def _job(x: View, length: int | None, keys: Address) -> tuple[Job, int]:
    """For a matrix whose rows are dense: the job, and the blocks of threads that it needs."""
    (rows, columns), length = x.shape, length or WHOLE_ROW
    job = Job(
        rows, columns, length, x.address, x.strides[0] // x.dtype.itemsize, KINDS[x.dtype], keys
    )
    return job, ceil_div(rows * ceil_div(columns, gcd(length, PIECE)), THREADS)


def block_ranges(gpu: Device, x: View, length: int | None) -> np.ndarray:
    """float32 [rows, blocks, 2]: the least and the greatest of each `length` columns of `x`."""
    rows, columns = x.shape
    keys = np.zeros((rows, ceil_div(columns, length) if length else 1, 2), np.uint32)
    if not columns:
        return keys.view(np.float32)
    with runtime.using(gpu.name), runtime.borrow(keys.nbytes) as address:
        runtime.clear(address, keys.nbytes)
        runtime.launcher(gpu, measure_blocks)(*_job(x, length, address))
        runtime.download(address, keys)
    return _from_key(keys ^ np.array([_WORD, 0])).astype(np.uint32).view(np.float32)


def encode_band(
    x: View, encoding: Encoding, ranges: np.ndarray | None, target: DeviceMatrix, first_row: int
) -> Report:
    """Encode rows into `target`, taking the blocks' `ranges` as given if there are any."""
    (rows, columns), gpu, first = x.shape, target.gpu, encoding.scheme.grids[0]
    report, key_bytes = np.zeros(2, np.int32), 8 * rows * first.width(columns)
    with target.staging(rows) as band, runtime.borrow(8 + key_bytes) as scratch:
        runtime.clear(scratch, 8 + key_bytes)
        job, blocks = _job(x, first.block, scratch + 8)
        if ranges is None:
            runtime.launcher(gpu, measure_blocks)(job, blocks)
        else:
            keys = _to_key(ranges.view(np.int32).astype(np.int64)) ^ np.array([_WORD, 0])
            runtime.upload(keys.astype(np.uint32), job.keys)
        scale_bits = int(encoding.tensor_scale.view(np.int32))
        job = job._replace(
            report=scratch, tensor_scale_bits=scale_bits, codes=band.codes, grids=band.grids
        )
        options = encoding.scheme, encoding.recipe, encoding.sums_halves
        runtime.launcher(gpu, encode_blocks, *options)(job, blocks)
        target.write_staged(first_row, band)
        runtime.download(scratch, report)
    return Report.of(report)
