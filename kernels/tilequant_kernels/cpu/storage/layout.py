"""The CPU's layout of a matrix.

A panel interleaves NR weight rows, one to each 32-bit lane of a vector. Every lane therefore
finishes its own output, with no sum across lanes, and one layout serves every M and strategy.
Along K, a panel is cut into steps of 32 columns, each of which is one strand for each row:

                            step 0                     step 1
    stream 0 (word 0)   [row 0][row 1] .. [row NR-1] [row 0][row 1] .. [row NR-1] .. next panel
    stream 1 (word 1)   [row 0][row 1] .. [row NR-1] [row 0][row 1] .. [row NR-1] .. next panel
    ..                   \\________ one line ________/

Each word of a strand has a stream of its own, because a core reads memory faster from several
streams than from one. Rows and columns past the matrix hold zeros.

A matrix of fewer than NR long rows is narrow: its lines have only that many `lanes`, so that it
takes no more memory than its codes. Kernels still load NR lanes: the rest hold the lines that
follow, and their sums are never stored.

    codes           uint32  [strand words, panels, steps, lanes]
    scales 0, 1 ..  codes   [panels, width, lanes], for each of the scheme's scale tensors
    channel scales  float32 [panels * NR], the product of those that are constant along a row
"""

from typing import NamedTuple

import numpy as np

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import STRAND, Strand
from tilequant_kernels.jit.params import Address, per_scale_tensor
from tilequant_kernels.layout.counting import ceil_div
from tilequant_kernels.storage.facts import Buffer, PackedFact

K_PACK = 4  # the columns that a lane holds at once, a byte each, as int8 dot products take them
CACHE_LINE = 64
_SHORT_ROW = 2048  # padding these takes under 80 KiB, which is not worth compiling other kernels


class PackedWeights(NamedTuple):
    """Where a matrix lies, as kernels see it.

    `scale_tensors` and `widths` list only the scheme's group scales, which the mainloop reads.
    """

    rows: int
    columns: int
    steps: int
    lanes: int
    codes: Address
    stream_bytes: int
    channel_scales: Address
    scale_tensors: tuple[Address, ...]
    widths: tuple[int, ...]


NO_WEIGHTS = PackedWeights(0, 0, 0, 0, 0, 0, 0, per_scale_tensor([]), per_scale_tensor([]))


def strand_of(bits: int) -> Strand:
    """A vector of the strand is one K pack."""
    return Strand(bits, lane_bits=32 // K_PACK)


def lanes_of(rows: int, columns: int, nr: int) -> int:
    return rows if 0 < rows < nr and columns > _SHORT_ROW else nr


def panel_fact(scheme: Scheme, rows: int, columns: int, nr: int) -> PackedFact:
    panels, steps = ceil_div(rows, nr), ceil_div(columns, STRAND)
    lanes = lanes_of(rows, columns, nr)
    # An odd number of spare lines keeps the streams out of each other's cache sets.
    stream_words = panels * steps * lanes + 5 * CACHE_LINE // 4
    buffers = {
        "codes": Buffer((strand_of(scheme.field.bits).words, stream_words), np.uint32),
        "channel scales": Buffer((panels * nr * bool(scheme.channel_scales),), np.float32),
    }
    spare_lines = (nr - 1) // lanes  # a load of NR lanes runs past a narrow matrix's last line
    for position, scales in enumerate(scheme.scale_tensors):
        shape = panels, scales.width(steps * STRAND) + spare_lines, lanes
        buffers[f"scales {position}"] = Buffer(shape, scales.dtype)
    return PackedFact(scheme, rows, columns, buffers)
