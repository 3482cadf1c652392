"""The named formats. Each is data: adding one touches no kernel."""

import difflib
from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from tilequant_kernels.codec.encode.recipes import QUICK, Recipe
from tilequant_kernels.codec.scheme import Role, ScaleTensor, Scheme
from tilequant_kernels.layout.blocks import Bits, BlockLayout, Place, Trits, half
from tilequant_kernels.layout.fields import Field, Float, Fp8, Index, Quant
from tilequant_kernels.layout.numbers import E2M1, F16, HALVED_UE4M3, HALVED_UE8M0, Q8F

from .format import Format
from .iq_presets import IQ_FORMATS
from .spellings import call_that_makes

# fmt: off
NF4_LEVELS = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# fmt: on

PlacedGrid = tuple[ScaleTensor, Place]

_UP, _OCP, _SEARCHED = Recipe("up"), Recipe("floor"), Recipe("up", budgets=(QUICK,))


def _separate(name: str, format: Format, recipe: Recipe = _UP, unit: float = 1.0) -> Format:
    return format._with(name=name, recipe=recipe, scheme=replace(format.scheme, unit=unit))


def _interleaved(
    name: str,
    size: tuple[int, int],
    codes: tuple[Field, Place],
    *scale_tensors: PlacedGrid,
    recipe: Recipe,
    **formula: Any,
) -> Format:
    """`size` is a block's values and bytes, and `formula` the rest of the `Scheme`."""
    (values, nbytes), (field, code_place) = size, codes
    scheme = Scheme(field, tuple(scales for scales, _ in scale_tensors), **formula)
    places = (code_place, *(place for _, place in scale_tensors))
    counts = (values, *(scales.width(values) for scales in scheme.scale_tensors))
    scale = scheme.with_role("scale")[-1].field.scale_format.name.removeprefix("HALVED_")
    return Format("q8f", values, scale)._with(
        name=name,
        value=f"u{field.bits}" if isinstance(field, Index) else field.value_format.name.lower(),
        offset=bool(scheme.with_role("offset")),
        codebook=scheme.codebook,
        scheme=scheme,
        layout=BlockLayout(values, nbytes, places, counts),
        recipe=recipe,
    )


def _f16(role: Role, block: int, at: int) -> PlacedGrid:
    return ScaleTensor(role, Float(F16), block), half(at)


def _split_nibbles(at: int, run: int = 16) -> Place:
    return (Bits(at, 4, run),)


def _six_bit(role: Role, at: int, nibble: int) -> PlacedGrid:
    """Eight numbers: four whole, and four made of a nibble and the first four's spare bits."""
    return ScaleTensor(role, Index(6), 32), (
        Bits(at, 6, run=4, count=4),
        Bits(12, 4, run=4, shift=4 * nibble, first=4, count=4),
        Bits(at, 2, run=4, low=4, shift=6, first=4, count=4),
    )


_K_HEADER = (
    _six_bit("scale", at=4, nibble=0),
    _f16("scale", 256, at=0),
    _six_bit("offset", at=8, nibble=1),
    _f16("offset", 256, at=2),
)

_GGML = (
    _interleaved(
        "q4_0",
        (32, 18),
        (Index(4), _split_nibbles(at=2)),
        _f16("scale", 32, at=0),
        zero_point=8,
        recipe=Recipe("signed peak", -8, "up"),
    ),
    _interleaved(
        "q4_1",
        (32, 20),
        (Index(4), _split_nibbles(at=4)),
        _f16("scale", 32, at=0),
        _f16("offset", 32, at=2),
        recipe=Recipe("span", 15, "up"),
    ),
    _interleaved(
        "q5_0",
        (32, 22),
        (Index(5), (*_split_nibbles(at=6), Bits(2, 1, low=4))),
        _f16("scale", 32, at=0),
        zero_point=16,
        recipe=Recipe("signed peak", -16, "up"),
    ),
    _interleaved(
        "q5_1",
        (32, 24),
        (Index(5), (*_split_nibbles(at=8), Bits(4, 1, low=4))),
        _f16("scale", 32, at=0),
        _f16("offset", 32, at=2),
        recipe=Recipe("span", 31, "up"),
    ),
    _interleaved(
        "q8_0",
        (32, 34),
        (Quant(Q8F), (Bits(2, 8),)),
        _f16("scale", 32, at=0),
        recipe=Recipe("peak", 127, "away"),
    ),
    _interleaved(
        "q8_1",
        (32, 36),
        (Quant(Q8F), (Bits(4, 8),)),
        _f16("scale", 32, at=0),
        _f16("spare", 32, at=2),  # the block's sum
        recipe=Recipe("signed peak", 127, "away"),
    ),
    _interleaved(
        "q2_k",
        (256, 84),
        (Index(2), (Bits(16, 2, run=32),)),
        (ScaleTensor("scale", Index(4), 16), (Bits(0, 4, run=16),)),
        _f16("scale", 256, at=80),
        (ScaleTensor("offset", Index(4), 16), (Bits(0, 4, run=16, shift=4),)),
        _f16("offset", 256, at=82),
        offset_sign=-1,
        recipe=_SEARCHED,
    ),
    _interleaved(
        "q3_k",
        (256, 110),
        (Index(3), (Bits(32, 2, run=32), Bits(0, 1, run=32, low=2))),
        (ScaleTensor("scale", Index(6), 16, 32), (Bits(96, 4, run=8), Bits(104, 2, run=4, low=4))),
        _f16("scale", 256, at=108),
        zero_point=4,
        recipe=_SEARCHED,
    ),
    _interleaved(
        "q4_k",
        (256, 144),
        (Index(4), _split_nibbles(at=16, run=32)),
        *_K_HEADER,
        offset_sign=-1,
        recipe=_SEARCHED,
    ),
    _interleaved(
        "q5_k",
        (256, 176),
        (Index(5), (*_split_nibbles(at=48, run=32), Bits(16, 1, run=32, low=4))),
        *_K_HEADER,
        offset_sign=-1,
        recipe=_SEARCHED,
    ),
    _interleaved(
        "q6_k",
        (256, 210),
        (Index(6), (*_split_nibbles(at=0, run=64), Bits(128, 2, run=32, low=4))),
        (ScaleTensor("scale", Quant(Q8F), 16), (Bits(192, 8),)),
        _f16("scale", 256, at=208),
        zero_point=32,
        recipe=_SEARCHED,
    ),
    _interleaved(
        "iq4_nl",
        (32, 18),
        (Index(4), _split_nibbles(at=2)),
        _f16("scale", 32, at=0),
        codebook=IQ4_LEVELS,
        recipe=_SEARCHED,
    ),
    _interleaved(
        "iq4_xs",
        (256, 136),
        (Index(4), _split_nibbles(at=8)),
        (ScaleTensor("scale", Index(6), 32, 32), (Bits(4, 4), Bits(2, 2, low=4))),
        _f16("scale", 256, at=0),
        codebook=IQ4_LEVELS,
        recipe=_SEARCHED,
    ),
    _interleaved(
        "tq1_0",
        (256, 54),
        (Index(2), (Trits(0, 32, 5, 0), Trits(32, 16, 5, 160), Trits(48, 4, 4, 240))),
        _f16("scale", 256, at=52),
        zero_point=1,
        is_ternary=True,
        recipe=Recipe("peak", 1, "away"),
    ),
    _interleaved(
        "tq2_0",
        (256, 66),
        (Index(2), (Bits(0, 2, run=32),)),
        _f16("scale", 256, at=64),
        zero_point=1,
        is_ternary=True,
        recipe=Recipe("peak", 1, "away"),
    ),
    _interleaved(
        "q1_0",
        (128, 18),
        (Index(1), (Bits(2, 1),)),
        _f16("scale", 128, at=0),
        codebook=(-1, 1),
        recipe=Recipe("mean", 1, "sign"),
    ),
    _interleaved(
        "q2_0",
        (64, 18),
        (Index(2), (Bits(2, 2),)),
        _f16("scale", 64, at=0),
        zero_point=1,
        recipe=Recipe("peak", 1, "away"),
    ),
    _interleaved(
        "ggml_mxfp4",
        (32, 17),
        (Quant(E2M1), _split_nibbles(at=1)),
        (ScaleTensor("scale", Fp8(HALVED_UE8M0), 32), (Bits(0, 8),)),
        unit=2.0,
        recipe=Recipe("log2", ties="inward"),
    ),
    _interleaved(
        "ggml_nvfp4",
        (64, 36),
        (Quant(E2M1), _split_nibbles(at=4, run=8)),
        (ScaleTensor("scale", Fp8(HALVED_UE4M3), 16), (Bits(0, 8),)),
        unit=2.0,
        recipe=Recipe("half up", 6, "inward"),
    ),
)

_OTHERS = (
    _interleaved(
        "q2_0_t",
        (32, 10),
        (Index(2), (Bits(2, 2),)),
        _f16("scale", 32, at=0),
        zero_point=1,
        is_ternary=True,
        recipe=Recipe("mean", 1, "away"),
    ),
    _separate("mxfp4", Format("e2m1", 32, "ue8m0"), _OCP),
    _separate("mxfp6_e2m3", Format("e2m3", 32, "ue8m0"), _OCP),
    _separate("mxfp6_e3m2", Format("e3m2", 32, "ue8m0"), _OCP),
    _separate("mxfp8", Format("e4m3", 32, "ue8m0"), _OCP),
    _separate("mxfp8_e5m2", Format("e5m2", 32, "ue8m0"), _OCP),
    _separate("mxint8", Format("q8f", 32, "ue8m0"), _OCP, unit=1 / 64),
    _separate("nvfp4", Format("e2m1", 16, "ue4m3", tensor_scale=True), Recipe("nearest")),
    _separate("nf4", Format("u4", 64, "f32", codebook=NF4_LEVELS)),
    _separate("int2", Format("q2f", 128, "f16")),
    _separate("int4", Format("q4f", 128, "f16")),
    _separate("int8", Format("q8s", "row", "f32")),
    _separate("fp8_e4m3", Format("e4m3", "row", "f32")),
    _separate("fp8_e5m2", Format("e5m2", "row", "f32")),
    _separate("fp8_block", Format("e4m3", (128, 128), "f32")),
)

FORMATS: Mapping[str, Format] = MappingProxyType(
    {format.name: format for format in (*_GGML, *IQ_FORMATS, *_OTHERS)}
)


# Where rows are not whole blocks: the 32-wide types that llama.cpp puts in their place.
_NARROWER = {
    "q2_k": "q4_0", "q3_k": "q4_0", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0",
    "iq4_xs": "iq4_nl", "tq1_0": "q4_0", "tq2_0": "q4_0", "q2_0": "q4_0",
    "ggml_nvfp4": "ggml_mxfp4",
}  # fmt: skip


def fitting(format: Format, columns: int) -> Format | None:
    """`format` or else its 32-wide fallback, if either takes rows of `columns`."""
    choices = format, FORMATS.get(_NARROWER.get(format.name, ""), format)
    return next(
        (one for one in choices if not one.layout or columns % one.layout.values == 0), None
    )


def misfit(format: Format, columns: int) -> str:
    """Why `fitting` did not give `format`."""
    return f"rows of {columns} are not whole {format} blocks"


def as_format(op: str, format: str | Format) -> Format:
    """The format that a public call was given, by name or as itself."""
    if isinstance(format, Format):
        return format
    if not isinstance(format, str):
        raise TypeError(
            f"{op}: a format is a name such as 'q4_0' or a Format, but got {type(format).__name__}."
        )
    if format.lower() not in FORMATS:
        close = difflib.get_close_matches(format.lower()[:64], FORMATS, n=1)
        guess = f" Did you mean {close[0]!r}?" if close else ""
        if named := [name for name in FORMATS if name.startswith(f"{format.lower()}_")]:
            guess = f" Did you mean {named[0]!r}?"
        elif call := call_that_makes(format.lower()):
            guess = f" {call} makes it."
        raise ValueError(
            f"{op}: no format is named {format[:64]!r}.{guess} The names are {', '.join(FORMATS)}."
        )
    return FORMATS[format.lower()]


LARGEST_NVFP4 = 448 * 6  # under a tensor scale of one: the largest E4M3 times the largest E2M1
