"""Models of how long each tiling takes, in microseconds. They need only rank the tilings.

Their constants are fitted to times on an H100: to benchmarks/sweep_tiles.py, where the choice takes
1% longer than the best wgmma tiling on average and 23% at worst; and to ResNet-50's 3 by 3 layers,
where it takes at most 10% longer.
"""

from math import sqrt

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.cuda.gemm.dequant.eligible_8bit import narrowing_of
from tilequant_kernels.cuda.storage.layout import CHUNK
from tilequant_kernels.layout.counting import ceil_div
from tilequant_kernels.layout.target import Device
from tilequant_kernels.planning.problem import Problem

from .configs import HOPPER_SHARED_BYTES, Blocked, FewRows, ManyRows, Patches, Tiling

BYTES_PER_MICROSECOND = 2.7e6

# mma.sync. Like all times here that belong to a loop, these are for one chunk.
STREAM_ROW = 0.0027  # to load and decode a row of weights
STREAM_SCALE_SHARE = 0.03  # which grows by this for each scale that it reads
MMA_CELL = 6e-5  # for a row of weights and a token
BLOCKED_LATENCY, BLOCKED_TOKEN_LATENCY = 0.6, 0.009  # of a block that has nothing to hide behind
STREAM_START = 1.7

# wgmma, for one team.
TOKEN_MULTIPLY = {None: 0.0023, "int8": 0.0013, "fp8": 0.0012}
TWO_STAGES_FACTOR = 1.15  # when the largest tile leaves no room for a third
DECODE, DECODE_SCALE, DECODE_CODEBOOK, TOKEN_ISSUE = 0.15, 0.004, 0.1, 0.0011
DECODE_BYTES, DECODE_SCALED_BYTES = 0.07, 0.19
CLUSTER_WASTE = 10  # places, for each block of a cluster after the first
CROWDING = 0.44  # blocks that start early fill some processors, and leave others idle
FOURTH_TEAM_SAVING = 0.08  # of a team's time: four on a processor hide each other's waits
TOKEN_STORE, EXCHANGE = 0.005, 1.4  # once for each job
WGMMA_START, ROUNDING_START = 0.87, 2.2

# Convolutions.
PATCH_TILE, PATCH_TILE_TOKEN, STAGE_VALUE = 0.0107, 0.00029, 1.9e-5
PATCH_START, PATCH_LATENCY_FACTOR = 2.3, 13.6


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
        return (reading**4 + summing**4) ** 0.25 + rest  # they overlap, though not wholly
    jobs, chunks = ceil_div(blocks, device.processors), ceil_div(problem.k, CHUNK)
    if isinstance(shape, FewRows):
        each = jobs * shape.rows * STREAM_ROW * (1 + STREAM_SCALE_SHARE * _scale_reads(scheme))
    else:
        assert isinstance(shape, Blocked)
        issuing = jobs * shape.rows * (MMA_CELL * shape.tokens + STREAM_ROW)
        latency = BLOCKED_LATENCY + BLOCKED_TOKEN_LATENCY * shape.tokens
        each = max(issuing, latency * ceil_div(jobs, shape.resident))
    return max(reading, chunks * each) + STREAM_START


def _scale_reads(scheme: Scheme) -> int:
    """Of one row in one chunk: what most sets one format's decoding apart from another's."""
    return len(scheme.inner) * CHUNK // scheme.span(CHUNK)


def _many_rows(
    device: Device, scheme: Scheme, problem: Problem, shape: ManyRows, blocks: int, splits: int
) -> tuple[float, float]:
    """The time of the loops over K, and of all else."""
    # A cluster lies within one group of processors, so larger ones leave more places empty.
    slots = device.processors * shape.resident - (splits > 2) * CLUSTER_WASTE * (splits - 1)
    waves, tokens = ceil_div(blocks * splits, max(1, slots)), shape.tokens
    jobs = ceil_div(blocks * splits * shape.resident, max(1, slots))
    teams = shape.teams * (jobs + CROWDING * (waves * shape.resident - jobs))
    teams -= FOURTH_TEAM_SAVING * waves * (shape.teams * shape.resident >= 4)
    rest = WGMMA_START + waves * (TOKEN_STORE * tokens * shape.teams + EXCHANGE * (splits > 1))
    multiplying = tokens * TOKEN_MULTIPLY[shape.rounding]
    if shape.rounding:
        is_scaled = narrowing_of(scheme, shape.rounding) == "values"
        each = multiplying + (DECODE_SCALED_BYTES if is_scaled else DECODE_BYTES)
        rest += ROUNDING_START + 3 * problem.m * problem.k / BYTES_PER_MICROSECOND
    else:
        multiplying *= TWO_STAGES_FACTOR if shape.stages < 3 and tokens == 256 else 1
        decoding = DECODE + DECODE_SCALE * _scale_reads(scheme)
        decoding += DECODE_CODEBOOK * (scheme.codebook is not None)
        each = max(multiplying, decoding + TOKEN_ISSUE * tokens)
    return ceil_div(problem.k, CHUNK * splits) * teams * each, rest


def _patches(device: Device, tiling: Tiling, problem: Problem) -> float:
    (shape, warps, patch, teams, nbytes), conv = tiling, problem.convolution
    assert isinstance(shape, Patches) and conv is not None
    blocks = ceil_div(
        conv.patches(patch) * ceil_div(problem.n, shape.rows * teams), device.processors
    )
    by_registers = shape.most_warps * shape.resident // (teams * warps)
    waves = ceil_div(blocks, min(HOPPER_SHARED_BYTES // (nbytes + 1024), by_registers))
    chunks = ceil_div(problem.k, CHUNK)
    each = shape.tiles * (PATCH_TILE + PATCH_TILE_TOKEN * shape.tokens)
    issuing = teams * chunks * each + STAGE_VALUE * conv.cells(patch) * conv.padded_channels
    return blocks * issuing + waves * (
        PATCH_START + PATCH_LATENCY_FACTOR * each * ceil_div(chunks, warps)
    )
