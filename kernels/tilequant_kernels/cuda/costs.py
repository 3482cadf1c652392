"""Models of how long each tiling takes, in microseconds. They need only rank the tilings.

Their constants are a least-squares fit to times on an H100: to benchmarks/sweep_tiles.py, where the
choice takes 1% longer than the best tiling on average and 25% at worst; and to ResNet-50's 3 by 3
layers, where it takes at most 10% longer.
"""

from math import sqrt

from ..layout.packing import ceil_div
from ..layout.scheme import Scheme
from ..layout.target import Device
from ..problem import Problem
from .narrowing import narrowing_of
from .slabs import CHUNK
from .tiles import HOPPER_SHARED_BYTES, Blocked, FewRows, ManyRows, Patches, Tiling

BYTES_PER_MICROSECOND = 2.7e6


def crowded_rows(problem: Problem) -> int:
    """The rows that one matrix has, or that random routes would seldom exceed."""
    even = problem.rows_per_matrix
    is_uneven = problem.listing is not None and problem.listing.kind in ("routes", "row ends")
    return min(problem.m, even + int(2 * sqrt(even)) * is_uneven)


def segments_of(problem: Problem, tokens: int) -> int:
    return min(problem.m, problem.matrices) * ceil_div(crowded_rows(problem), tokens)


def microseconds(device: Device, scheme: Scheme, problem: Problem, tiling: Tiling) -> float:
    shape = tiling.shape
    if isinstance(shape, Patches):
        return _patches(device, tiling, problem)
    blocks = segments_of(problem, shape.tokens) * ceil_div(problem.n, shape.rows)
    reading = problem.n * problem.k * scheme.field.bits / 8 / BYTES_PER_MICROSECOND
    if isinstance(shape, ManyRows):
        summing, rest = _many_rows(device, scheme, problem, shape, blocks, tiling.splits)
        return max(reading, summing) + rest
    jobs, chunks = ceil_div(blocks, device.processors), ceil_div(problem.k, CHUNK)
    if isinstance(shape, FewRows):
        each = jobs * shape.rows * 0.0027 * (1 + 0.03 * _scale_reads(scheme))
    else:
        assert isinstance(shape, Blocked)
        issuing = jobs * shape.rows * (6e-5 * shape.tokens + 0.0027)
        each = max(issuing, (0.6 + 0.009 * shape.tokens) * ceil_div(jobs, shape.resident))
    return max(reading, chunks * each) + 1.9


def _scale_reads(scheme: Scheme) -> int:
    """Of one row in one chunk: what most sets one format's decoding apart from another's."""
    return len(scheme.inner) * CHUNK // scheme.span(CHUNK)


def _many_rows(
    device: Device, scheme: Scheme, problem: Problem, shape: ManyRows, blocks: int, splits: int
) -> tuple[float, float]:
    """The time of the loops over K, and of all else."""
    # Clusters of three or more cannot use the last processors of each group of them.
    processors = max(1, device.processors * 10 // 11 if splits > 2 else device.processors)
    jobs, tokens, is_split = ceil_div(blocks * splits, processors), shape.tokens, splits > 1
    waves, reads = ceil_div(jobs, shape.resident), _scale_reads(scheme)
    rest = waves * (tokens * shape.teams * (0.0076 + 0.0028 * is_split) + 3.3 * is_split)
    if shape.rounding:
        decoding = 0.18 if narrowing_of(scheme, shape.rounding) == "values" else 0.05
        each = (
            jobs
            * shape.teams
            * (tokens * (0.0016 if shape.rounding == "int8" else 0.0014) + decoding)
        )
        rest += 1.4 + 3 * problem.m * problem.k / BYTES_PER_MICROSECOND  # rounding `x`
    else:
        multiplying = 0.0024 * tokens * (1.08 if shape.stages < 3 and tokens == 256 else 1)
        issuing = max(multiplying, 0.135 + 0.0047 * reads + 0.0015 * tokens)
        each = max(jobs * shape.teams * issuing, waves * (0.47 + 0.01 * reads))
    return ceil_div(problem.k, CHUNK * splits) * each, rest


def _patches(device: Device, tiling: Tiling, problem: Problem) -> float:
    (shape, warps, patch, teams, nbytes), conv = tiling, problem.convolution
    assert isinstance(shape, Patches) and conv is not None
    blocks = ceil_div(
        conv.patches(patch) * ceil_div(problem.n, shape.rows * teams), device.processors
    )
    by_registers = shape.most_warps * shape.resident // (teams * warps)
    waves = ceil_div(blocks, min(HOPPER_SHARED_BYTES // (nbytes + 1024), by_registers))
    chunks, each = ceil_div(problem.k, CHUNK), shape.tiles * (0.0107 + 0.00029 * shape.tokens)
    issuing = teams * chunks * each + 1.9e-5 * conv.cells(patch) * conv.padded_channels
    return blocks * issuing + waves * (2.3 + 13.6 * each * ceil_div(chunks, warps))
