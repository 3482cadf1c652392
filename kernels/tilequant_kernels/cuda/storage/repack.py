"""The one kernel that unpacks a file's rows into a band, by a program of `storage/repacking.py`.

Each thread makes one word. The bus is many times slower than this, so the kernel is kept plain.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numba import cuda

from tilequant_kernels.codec.strands import STRAND, Strand
from tilequant_kernels.cuda.intrinsics.portable import device, load, store_unsigned
from tilequant_kernels.cuda.runtime.current import runtime
from tilequant_kernels.cuda.runtime.kernel import Kernel
from tilequant_kernels.cuda.runtime.workspace import Scratch, Workspace
from tilequant_kernels.jit.casts import i64, u32
from tilequant_kernels.jit.params import Address
from tilequant_kernels.layout.counting import ceil_div
from tilequant_kernels.layout.target import Device
from tilequant_kernels.storage.facts import PackedFact
from tilequant_kernels.storage.repacking import (
    ADDRESS,
    END_OF_MOVES,
    FIRST_MOVE,
    FLIP,
    INDEX,
    INSTRUCTION_BYTES,
    ITEM_BYTES,
    MASK,
    MOVE_BYTES,
    OUTER_STRIDE,
    PER_PERIOD,
    ROTATION,
    ROWS_IN_ORDER,
    SOURCE_WORD,
    STRIDE,
    TARGET,
    TARGET_BYTES,
    Pass,
    RawArray,
    passes,
)

from .pack import DeviceBand

THREADS = 128
BYTE_CODES = Strand(8, lane_bits=8)  # its words, end to end, are a band's: one code to a byte
SPARE_BYTES = 8  # after a source, since words that straddle two aligned ones load both


class RepackParams(NamedTuple):
    """It runs some `instructions` from `first`, for `periods` periods of each row.

    Source word `w` of a row starts at bit `row * row_stride + w * word_stride`, once the row's
    place among eight is changed by `row_slots`. `entries` is uint32 [rows, periods, look_ups].
    """

    source: Address
    rows: int
    row_stride: int
    word_stride: int
    row_slots: int
    code: Address
    look_ups: int
    table_at: int
    period_words: int
    first_period: int
    periods: int
    entries: Address
    targets: Address
    first: int
    instructions: int


NO_REPACK_PARAMS = RepackParams(*[0] * len(RepackParams._fields))


@device
def _bits_at(source: Address, bit: int) -> int:
    aligned = source + (bit >> 5) * 4
    low, high = i64(load(np.uint32, aligned)), i64(load(np.uint32, aligned + 4))
    return (low >> (bit & 31) | high << 1 << 31 - (bit & 31)) & 0xFFFFFFFF


def unpack_rows(gpu: Device) -> Kernel:
    """One launch does a program's look-ups, if it has any, and the next does the rest."""

    def kernel(params: RepackParams) -> None:
        thread = u32(cuda.blockIdx.x * THREADS + cuda.threadIdx.x)
        cell = i64(thread // u32(params.instructions))
        row = i64(u32(cell) // u32(params.periods))
        if row >= params.rows:
            return
        period = params.first_period + cell - row * params.periods
        number = params.first + i64(thread) - cell * params.instructions
        code, entries = params.code, params.entries + 4 * cell * params.look_ups
        instruction = code + number * INSTRUCTION_BYTES
        place = row & -8 | params.row_slots >> 4 * (row & 7) & 7
        start = place * params.row_stride + period * params.period_words * params.word_stride

        word = i64(load(np.uint32, instruction + FLIP))
        end = code + load(np.int32, instruction + END_OF_MOVES)
        for move in range(code + load(np.int32, instruction + FIRST_MOVE), end, MOVE_BYTES):
            at, left = load(np.int32, move + SOURCE_WORD), load(np.int32, move + ROTATION)
            if at < 0:
                source = i64(load(np.uint32, entries + 4 * (-1 - at)))
            else:
                source = _bits_at(params.source, start + at * params.word_stride)
            word ^= (source << left | source >> 32 - left) & i64(load(np.uint32, move + MASK))

        if number < params.look_ups:
            entry = i64(load(np.uint32, code + params.table_at + 4 * word))
            store_unsigned(entry, entries, number, 4)
            return
        target = params.targets + load(np.int32, instruction + TARGET) * TARGET_BYTES
        index = period * load(np.int32, instruction + PER_PERIOD) + load(
            np.int32, instruction + INDEX
        )
        address = load(np.int64, target + ADDRESS) + row * load(np.int64, target + OUTER_STRIDE)
        address += index * load(np.int64, target + STRIDE)
        store_unsigned(word, address, 0, load(np.int64, target + ITEM_BYTES))

    return Kernel(kernel, NO_REPACK_PARAMS, THREADS)


def _targets(fact: PackedFact, band: DeviceBand) -> np.ndarray:
    words = [(band.codes + 4 * word, band.pitch, STRAND, 4) for word in range(BYTE_CODES.words)]
    sizes = [scales.dtype.itemsize for scales in fact.scheme.scale_tensors]
    scales = zip(band.scale_tensors, band.widths, sizes, strict=False)
    return np.array(
        words + [(at, width * size, size, size) for at, width, size in scales], np.int64
    )


def _run(gpu: Device, raw: RawArray, source: Address, work: Pass, targets: Address) -> None:
    program, cells, words = work.program, raw.height * work.periods, raw.words
    line_bits = 8 * words.itemsize * words.shape[not raw.is_column_major]
    with Scratch(Workspace()) as scratch:
        params = RepackParams(
            source,
            raw.height,
            row_stride=raw.word_bits if raw.is_column_major else line_bits,
            word_stride=line_bits if raw.is_column_major else raw.word_bits,
            row_slots=raw.row_slots or ROWS_IN_ORDER,
            code=scratch.upload(program.code),
            look_ups=program.look_ups,
            table_at=program.table_at,
            period_words=program.period_words,
            first_period=work.first_period,
            periods=work.periods,
            entries=scratch.take(4 * cells * program.look_ups) if program.look_ups else 0,
            targets=targets,
            first=0,
            instructions=0,
        )
        launch = runtime.launcher(gpu, unpack_rows)
        for first, limit in (0, program.look_ups), (program.look_ups, program.instructions):
            blocks = ceil_div(cells * (limit - first), THREADS)
            launch(params._replace(first=first, instructions=limit - first), blocks)


def unpack(
    gpu: Device, fact: PackedFact, arrays: Sequence[RawArray], band: DeviceBand, threads: int
) -> None:
    """Upload the arrays as they are, and fill `band`, whose pitch is whole strands."""
    with Scratch(Workspace()) as scratch:
        targets = scratch.upload(_targets(fact, band))
        for raw in (one.addressable() for one in arrays if one.words.size):
            lines = (raw.words.T if raw.is_column_major else raw.words).view(np.uint8)
            runtime.upload_rows(lines, source := scratch.take(lines.size + SPARE_BYTES), threads)
            for work in passes(raw, fact.lengths, BYTE_CODES):
                _run(gpu, raw, source, work, targets)
