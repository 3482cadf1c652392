"""The instruction sets, their tile sizes, and how each multiplies bytes."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from ..layout.fields import Field, Placed
from ..layout.scheme import Scheme
from ..strands import STRAND


@dataclass(frozen=True)
class Isa:
    """An instruction set, and the register tiles that suit it.

    needs        LLVM's names for the features that it takes
    panel_rows   NR: weight rows side by side, one to a 32-bit lane
    int8_rows    MR for int8 activations, which hold an integer and a float sum per output
    float_rows   MR for float32 activations against a decoded stage
    fused_rows   the heights that cover the rows left over, with decoding fused in
    """

    name: str
    needs: tuple[str, ...]
    register_bits: int
    panel_rows: int
    int8_rows: int
    float_rows: int
    fused_rows: tuple[int, ...]


# Best first. Each float tile fills three quarters of the registers with sums, and leaves the
# rest for one line of weights and a broadcast activation.
ISAS = {
    isa.name: isa
    for isa in (
        Isa("avx512vnni", ("avx512vnni", "avx512bw", "avx512vl"), 512, 32, 4, 12, (4, 2, 1)),
        Isa("avx2", ("avx2", "fma", "f16c"), 256, 16, 4, 6, (4, 2, 1)),
        Isa("neon", ("neon", "dotprod"), 128, 16, 4, 6, (2, 1)),
        Isa("generic", (), 128, 16, 2, 2, (1,)),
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

    x86 wants unsigned weights, so `bias` is added to each level, and the activations carry a
    correction that takes it out again.
    """

    kind: DotKind
    bias: int = 0

    @staticmethod
    def of(isa: Isa, scheme: Scheme, levels: ByteLevels) -> "Dot":
        bias, reach = max(0, -int(levels.table.min())), int(abs(levels.table).max())
        if isa.name == "avx512vnni":
            return Dot("vnni", bias)
        if isa.name == "avx2":
            # Summing a span in int16 halves the work, if half its products fit in one.
            fits = scheme.span(STRAND) // 2 * reach * 127 < 1 << 15
            return Dot("narrow", bias) if fits else Dot("signed")
        return Dot("sdot" if isa.name == "neon" else "portable")
