"""The instruction sets, their tile sizes, and how each multiplies bytes."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.codec.strands import STRAND

# The columns that a micro-kernel takes at once. A longer block of weights counts as several.
SUPERBLOCK = 256


DotKind = Literal["vnni", "narrow", "signed", "sdot", "portable"]

_USUAL_X = 90  # the mean magnitude of 8 or 16 int8 activations is seldom above this


class MrChoices(NamedTuple):
    """MR: how many rows of `x` the micro-kernels take.

    staged         of the one that reads a decoded stage
    fused          of those that decode as they multiply, which cover all other rows
    fewest_staged  below this many rows, storing a stage costs more than decoding again
    fewest_left    from this many rows, a short last panel is faster on the staged micro-kernel
    """

    staged: int
    fused: tuple[int, ...]
    fewest_staged: int
    fewest_left: int


@dataclass(frozen=True)
class Isa:
    """An instruction set, and the register tiles that suit it.

    needs       LLVM's names for the features that it takes
    nr          weight rows side by side, one to a 32-bit lane
    cheap_rows  `fewest_staged` for int8 where a shift and a mask are all the decoding there is
    ahead       how many steps ahead the fused micro-kernels prefetch weights
    matrix      the int8 choices where a matrix unit (AMX) multiplies the stage
    is_narrow   set by a matrix whose lines have fewer than `nr` lanes, for the kernels that read it
    """

    name: str
    needs: tuple[str, ...]
    register_bits: int
    nr: int
    dot: DotKind
    int8: MrChoices
    float32: MrChoices
    cheap_rows: int = 0
    ahead: int = 8  # 512 bytes of each stream: on a Zen 4, twice that is 12% slower at one row
    matrix: MrChoices | None = None
    is_narrow: bool = False

    def has_matrix_unit_for(self, scheme: Scheme) -> bool:
        """Each group's sums leave the unit through memory, which a group of 16 cannot repay."""
        return self.matrix is not None and scheme.group_size(STRAND) == STRAND

    def mr_choices(self, scheme: Scheme, is_int8: bool) -> MrChoices:
        if not is_int8:
            return self.float32
        if self.matrix and self.has_matrix_unit_for(scheme):
            return self.matrix
        is_cheap_to_decode = scheme.field.bits.bit_count() == 1 and len(scheme.group_scales) <= 1
        if self.cheap_rows and is_cheap_to_decode:
            return self.int8._replace(fewest_staged=self.cheap_rows)
        return self.int8


# A panel is two registers wide on x86, so each broadcast activation is used twice. The figures
# behind these choices are from benchmarks/test_cpu_matmul.py on an Ice Lake.
_AVX512 = Isa(
    name="avx512vnni",
    needs=("avx512vnni", "avx512bw", "avx512vl"),
    register_bits=512,
    nr=32,
    dot="vnni",
    # Twelve chains hide the dot product's latency: 4 rows are 13% slower, and 8 rows spill.
    int8=MrChoices(6, (6, 4, 2, 1), fewest_staged=16, fewest_left=4),
    ahead=4,  # the same 512 bytes
    cheap_rows=48,  # fused is 27% faster at 16 rows, and breaks even at 64
    # Sums fill 24 of 32 registers. The stage spills to L2, which costs as much as 8 rows.
    float32=MrChoices(12, (4, 2, 1), fewest_staged=22, fewest_left=8),
)
_AVX2 = Isa(
    name="avx2",
    needs=("avx2", "fma", "f16c"),
    register_bits=256,
    nr=16,
    dot="narrow",
    # Each product needs a register until it is added: 5 rows are no faster, and 6 rows spill.
    int8=MrChoices(4, (4, 2, 1), fewest_staged=7, fewest_left=3),
    cheap_rows=12,  # on a Zen 4, fused is 4 to 26% faster at 8 rows, and breaks even at 12
    # Sums fill 12 of 16 registers, and leave one line of weights and a broadcast activation.
    float32=MrChoices(6, (4, 2, 1), fewest_staged=10, fewest_left=5),
)
# Groups of 16 never reach the matrix unit, and keep the Ice Lake's tiles.
_AMX = replace(
    _AVX512,
    name="amx",
    needs=(*_AVX512.needs, "amx-tile", "amx-int8"),
    matrix=MrChoices(16, (6, 4, 2, 1), fewest_staged=12, fewest_left=6),  # a tile register's height
    ahead=16,  # on a Xeon 8 to 32 are alike, and 8% faster than none
)
_AVX_VNNI = replace(
    _AVX2,
    name="avxvnni",
    needs=(*_AVX2.needs, "avxvnni"),
    dot="vnni",
    # Twelve chains, since no product waits in a register. The thresholds are unmeasured.
    int8=MrChoices(6, (4, 2, 1), fewest_staged=10, fewest_left=4),
)
# Unmeasured: AVX2's sums take the same share of NEON's registers.
_NEON = Isa(
    "neon",
    ("neon", "dotprod"),
    128,
    16,
    "sdot",
    MrChoices(4, (2, 1), 4, 3),
    MrChoices(6, (2, 1), 6, 5),
)
# Untuned: it is there to be correct on any processor.
_GENERIC = Isa(
    "generic", (), 128, 16, "portable", MrChoices(2, (1,), 2, 2), MrChoices(2, (1,), 2, 2)
)

ISAS = {isa.name: isa for isa in (_AMX, _AVX512, _AVX_VNNI, _AVX2, _NEON, _GENERIC)}  # best first


class Dot(NamedTuple):
    """A way to multiply four weight bytes by four bytes of `x` in each 32-bit lane.

    kind        "vnni" and "sdot" are single instructions. AVX2 has none: "narrow" sums its products
                in int16, and "signed" widens them at once, for levels too large for that.
    group_size  the columns under one scale of the weights. Up to 32 are summed as integers.
    bias        x86 wants unsigned weights, so this is added to each level, and `x` carries a
                correction that takes it out again
    x_limit     if not zero, an int16 sum is safe only while its magnitudes of `x` add up to no more
                than this. A superblock of `x` that is heavier takes the "signed" way.
    """

    kind: DotKind
    group_size: int
    bias: int = 0
    x_limit: int = 0

    @staticmethod
    def of(isa: Isa, scheme: Scheme) -> "Dot":
        levels = scheme.codes().as_bytes
        assert levels is not None
        bias, reach = max(0, -int(levels.table.min())), int(abs(levels.table).max())
        group_size = scheme.group_size(SUPERBLOCK)
        if isa.dot != "narrow":
            return Dot(isa.dot, group_size, bias * (isa.dot == "vnni"))
        # Summing in int16 halves the work. Each sum gets half of the products.
        x_limit = ((1 << 15) - 1) // max(reach, 1)
        for size in (group_size, STRAND // 2):
            products = min(size, STRAND) // 2
            if products * 127 <= x_limit:
                return Dot("narrow", size, bias)
            if products * _USUAL_X <= x_limit:
                return Dot("narrow", size, bias, x_limit)
        return Dot("signed", group_size)
