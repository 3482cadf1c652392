"""The job that a product's kernels read: its arrays, and its list of segments."""

from typing import NamedTuple

from tilequant_kernels.codec.strands import STRAND
from tilequant_kernels.cpu.intrinsics.njit import inline, record_reader
from tilequant_kernels.cpu.storage.layout import NO_PANELS, Panels
from tilequant_kernels.jit.params import Address

from .m_blocks import Segment


class Product(NamedTuple):
    """Rows of `x` are `k` float32 long, and rows of `out` are `n`. Both are contiguous.

    `bias` may be null. So may `order` and `sources`, if rows keep their places.
    """

    weights: Panels
    n: int
    k: int
    segment_tasks: int
    task_panels: int
    x: Address = 0
    out: Address = 0
    bias: Address = 0
    bias_pitch: int = 0
    order: Address = 0
    sources: Address = 0
    segments: Address = 0
    records: Address = 0
    segment_strips: int = 0
    strip_pieces: int = 0


NO_PRODUCT = Product(NO_PANELS, 0, 0, 0, 0)
_read_segment, _SEGMENT_BYTES = record_reader(Segment._make([0] * len(Segment._fields)))


@inline
def segment_at(job: Product, number: int) -> Segment:
    return _read_segment(job.segments + number * _SEGMENT_BYTES)


@inline
def steps_of(segment: Segment) -> tuple[int, int]:
    return segment.low // STRAND, (segment.high + STRAND - 1) // STRAND
