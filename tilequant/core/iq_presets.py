"""GGML's IQ1 to IQ3 types, which are read and written but not encoded.

Each lowers to integer levels, so that int8 activations apply. GGML's sub-scales are all
multiples of `s + 0.5`, and the scheme's unit has the multiple.
"""

from tilequant_kernels.codec.scheme import ScaleTensor, Scheme
from tilequant_kernels.layout.blocks import Bits, Place, WordBits, half
from tilequant_kernels.layout.fields import Float, Index
from tilequant_kernels.layout.numbers import F16

from .format import Format
from .grid_layout import GridLayout

BLOCK = 256
_FIRST_HALF = half(0)


def _signed(*magnitudes: int) -> tuple[int, ...]:
    return (*magnitudes, *(-magnitude for magnitude in magnitudes))


# IQ1's grid has -1, 0 and 1, and a sign says whether 1/8 is added or taken away. These are in
# eighths. A 0 in a codebook only fills a code that no block has.
_IQ1_M_LEVELS = (-7, 1, 9, 0, -9, -1, 7, 0)
# `g - 1/8` is `-(-g + 1/8)`. So where a whole sub-block shares the sign, it can move to the
# sub-scale, which leaves three levels and saves a bit of every code.
_IQ1_S_LEVELS = (-7, 1, 9, 1)
_IQ2_LEVELS = _signed(8, 25, 43, 0)
_IQ3_XXS_LEVELS = _signed(2, 6, 10, 14, 18, 22, 26, 31)  # halved, so that sums fit 16 bits
_IQ3_S_LEVELS = _signed(1, 3, 5, 7, 9, 11, 13, 15)


def _on_grid(
    name: str,
    nbytes: int,
    levels: tuple[int, ...],
    *,
    unit: float,
    indices: tuple[int, Place],
    signs: tuple[int, Bits | WordBits],
    sub_scales: tuple[int, Bits | WordBits],
    scale: Place = _FIRST_HALF,
) -> Format:
    """Each pair is how many values share one number, and where those numbers are."""
    codes, folds_sign = Index(len(levels).bit_length() - 1), signs[0] == sub_scales[0]
    sub_scale_field = Index(sub_scales[1].width + folds_sign)
    scale_tensors = (
        ScaleTensor("scale", sub_scale_field, sub_scales[0], zero_point=8 * folds_sign - 0.5),
        ScaleTensor("scale", Float(F16), BLOCK),
    )
    layout = GridLayout(
        BLOCK,
        nbytes,
        places=(indices[1], (signs[1],), (sub_scales[1],), scale),
        counts=(BLOCK // indices[0], BLOCK // signs[0], BLOCK // sub_scales[0], 1),
        ggml_type=name.upper(),
        top_bit=len(levels) // 2,
        sign_bits=signs[1].width,
        folds_sign=folds_sign,
    )
    return Format("q8f", BLOCK, "f16")._with(
        name=name,
        value=f"u{codes.bits}",
        codebook=levels,
        scheme=Scheme(codes, scale_tensors, unit=unit, codebook=levels),
        layout=layout,
        recipe=None,
    )


IQ_FORMATS = (
    _on_grid(
        "iq1_s",
        50,
        _IQ1_S_LEVELS,
        unit=1 / 4,
        indices=(8, (Bits(2, 8), WordBits(34, size=2, width=3, per_word=4, low=8))),
        signs=(32, WordBits(34, size=2, width=1, shift=15)),
        sub_scales=(32, WordBits(34, size=2, width=3, shift=12)),
    ),
    _on_grid(
        "iq1_m",
        56,
        _IQ1_M_LEVELS,
        unit=1 / 4,
        indices=(8, (Bits(0, 8), WordBits(32, size=1, width=3, per_word=2, pitch=4, low=8))),
        signs=(8, WordBits(32, size=1, width=1, per_word=2, pitch=4, shift=3)),
        sub_scales=(16, WordBits(48, size=2, width=3, per_word=4)),
        scale=tuple(Bits(49 + 2 * nibble, 4, low=4 * nibble, shift=4) for nibble in range(4)),
    ),
    _on_grid(
        "iq2_xxs",
        66,
        _IQ2_LEVELS,
        unit=1 / 4,
        indices=(8, (WordBits(2, size=4, width=8, per_word=4, stride=8),)),
        signs=(8, WordBits(6, size=4, width=7, per_word=4, stride=8)),
        sub_scales=(32, WordBits(6, size=4, width=4, shift=28, stride=8)),
    ),
    _on_grid(
        "iq2_xs",
        74,
        _IQ2_LEVELS,
        unit=1 / 4,
        indices=(8, (WordBits(2, size=2, width=9),)),
        signs=(8, WordBits(2, size=2, width=7, shift=9)),
        sub_scales=(16, Bits(66, 4)),
    ),
    _on_grid(
        "iq2_s",
        82,
        _IQ2_LEVELS,
        unit=1 / 4,
        indices=(8, (Bits(2, 8), Bits(66, 2, low=8))),
        signs=(8, Bits(34, 8)),
        sub_scales=(16, Bits(74, 4)),
    ),
    _on_grid(
        "iq3_xxs",
        98,
        _IQ3_XXS_LEVELS,
        unit=1.0,
        indices=(4, (Bits(2, 8),)),
        signs=(8, WordBits(66, size=4, width=7, per_word=4)),
        sub_scales=(32, WordBits(66, size=4, width=4, shift=28)),
    ),
    _on_grid(
        "iq3_s",
        110,
        _IQ3_S_LEVELS,
        unit=2.0,
        indices=(4, (Bits(2, 8), Bits(66, 1, low=8))),
        signs=(8, Bits(74, 8)),
        sub_scales=(32, Bits(106, 4)),
    ),
)
