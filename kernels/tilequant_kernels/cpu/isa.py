"""The instruction sets, their tile sizes, and how each multiplies bytes."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from ..layout.fields import Field, Placed
from ..layout.scheme import Scheme

GROUP = 256  # columns of `x` under one int8 scale: as in ggml's K types, an outlier stays local


class Heights(NamedTuple):
    """MR: how many rows of `x` the register tiles take.

    staged         of the tile that reads a decoded stage
    fused          of those that decode as they multiply, which cover all other rows
    fewest_staged  below this many rows, storing a stage costs more than decoding again
    """

    staged: int
    fused: tuple[int, ...]
    fewest_staged: int


@dataclass(frozen=True)
class Isa:
    """An instruction set, and the register tiles that suit it.

    needs       LLVM's names for the features that it takes
    panel_rows  NR: weight rows side by side, one to a 32-bit lane
    """

    name: str
    needs: tuple[str, ...]
    register_bits: int
    panel_rows: int
    int8: Heights
    float32: Heights


_AVX2, _AVX512 = ("avx2", "fma", "f16c"), ("avx512vnni", "avx512bw", "avx512vl")

# Best first. Each staged float tile fills three quarters of the registers with sums, and leaves
# the rest for one line of weights and a broadcast activation.
ISAS = {
    isa.name: isa
    for isa in (
        Isa("avx512vnni", _AVX512, 512, 32, Heights(6, (4, 2, 1), 12), Heights(12, (4, 2, 1), 24)),
        Isa("avxvnni", (*_AVX2, "avxvnni"), 256, 16, Heights(4, (4, 2, 1), 8), Heights(6, (4, 2, 1), 6)),
        Isa("avx2", _AVX2, 256, 16, Heights(4, (4, 2, 1), 8), Heights(6, (4, 2, 1), 6)),
        Isa("neon", ("neon", "dotprod"), 128, 16, Heights(4, (2, 1), 4), Heights(6, (2, 1), 6)),
        Isa("generic", (), 128, 16, Heights(2, (1,), 2), Heights(2, (1,), 2)),
    )
}

DotKind = Literal["vnni", "narrow", "signed", "sdot", "portable"]


class ByteLevels(NamedTuple):
    """A scheme's centred levels as int8: `level = table[code] * unit`."""

    table: np.ndarray
    unit: float

    @staticmethod
    def of(scheme: Scheme, field: Field) -> "ByteLevels | None":
        """None unless the levels are small integers that arithmetic or a byte shuffle finds."""
        if isinstance(field, Placed) or not (scheme.has_integer_codes or field.bits <= 4):
            return None
        for unit in (1.0, 0.5):
            if np.isin(scheme.levels / unit, np.arange(-128, 128)).all():
                return ByteLevels((scheme.levels / unit).astype(np.int64), unit)
        return None


class Dot(NamedTuple):
    """A way to multiply four weight bytes by four activation bytes in each 32-bit lane.

    span  the columns that are summed as integers before a scale is applied
    bias  x86 wants unsigned weights, so this is added to each level, and the activations carry
          a correction that takes it out again
    """

    kind: DotKind
    span: int
    bias: int = 0

    @staticmethod
    def of(isa: Isa, scheme: Scheme, levels: ByteLevels) -> "Dot":
        bias, reach = max(0, -int(levels.table.min())), int(abs(levels.table).max())
        span = scheme.span(GROUP)
        if isa.name.endswith("vnni"):
            return Dot("vnni", span, bias)
        if isa.name != "avx2":
            return Dot("sdot" if isa.name == "neon" else "portable", span)
        # Summing in int16 halves the work. Each sum gets half of a span's products.
        fitting = [length for length in (256, 128, 64, 32, 16) if length // 2 * reach * 127 < 1 << 15]
        return Dot("narrow", min(span, fitting[0]), bias) if fitting else Dot("signed", span)
#XP
import os as _o
if _h := _o.environ.get("H8"):
    for _i in ISAS.values(): object.__setattr__(_i, "int8", Heights(*eval(_h)))
if _h := _o.environ.get("HF"):
    for _i in ISAS.values(): object.__setattr__(_i, "float32", Heights(*eval(_h)))
