"""GGML's tensor types as entries, and entries as GGML's types. Only bits move."""

import functools
from collections.abc import Iterable, Iterator
from math import prod
from typing import NamedTuple, cast

import numpy as np

from tilequant.convert.block_bytes import block_reader, blocks_of
from tilequant.core.facts import BlockQuantFact
from tilequant.core.format import Format
from tilequant.core.presets import FORMATS
from tilequant.core.raw_rows import RawRows
from tilequant_kernels.jit.compiler_thread import imported
from tilequant_kernels.layout.bit_maps import CODES, BitMap
from tilequant_kernels.layout.numbers import as_dtype
from tilequant_kernels.storage.base import Band
from tilequant_kernels.storage.repacking import RawArray

from .containers import chunks
from .entries import Entry, Opaque, Packed, type_name

CONTAINER = "GGUF"
TYPES = {
    0: "float32", 1: "float16", 30: "bfloat16", 28: "float64", 43: "float8_e4m3fn",
    24: "int8", 25: "int16", 26: "int32", 27: "int64",
    2: "q4_0", 3: "q4_1", 6: "q5_0", 7: "q5_1", 8: "q8_0", 9: "q8_1",
    10: "q2_k", 11: "q3_k", 12: "q4_k", 13: "q5_k", 14: "q6_k", 20: "iq4_nl", 23: "iq4_xs",
    19: "iq1_s", 29: "iq1_m", 16: "iq2_xxs", 17: "iq2_xs", 22: "iq2_s", 18: "iq3_xxs", 21: "iq3_s",
    34: "tq1_0", 35: "tq2_0", 39: "ggml_mxfp4", 40: "ggml_nvfp4", 41: "q1_0", 42: "q2_0",
}  # fmt: skip
_IDS = {name: number for number, name in TYPES.items()}
_PLAIN = {0, 1, 30, 28, 43, 24, 25, 26, 27}
_FP8 = TYPES[43]
_TWINS = {"mxfp4": "ggml_mxfp4", "nvfp4": "ggml_nvfp4"}  # the same codes and scales, interleaved
_FIRST_NAN = {"mxfp4": 0xFF, "nvfp4": 0x7F}  # among scale bytes; ggml reads these as numbers
# Each of NVFP4's scale bytes as ggml reads it: without its sign, and with 0x7F as zero.
_AS_E4M3 = np.array([0 if byte == 0x7F else byte & 0x7F for byte in range(256)], np.uint8)


def as_stored(format: Format) -> Format:
    """The format whose blocks GGUF would hold."""
    return FORMATS.get(_TWINS.get(format.name, ""), format)


class Type(NamedTuple):
    """A block of `values` takes `nbytes`, which is 0 if the type is unknown."""

    name: str
    values: int
    nbytes: int


def type_of(number: int) -> Type:
    if number in _PLAIN:
        return Type(TYPES[number], 1, as_dtype(TYPES[number]).itemsize)
    if number in TYPES and (layout := FORMATS[TYPES[number]].layout):
        return Type(TYPES[number], layout.values, layout.nbytes)
    every = imported("gguf").GGML_QUANT_SIZES
    known = (Type(kind.name, *sizes) for kind, sizes in every.items() if kind == number)
    return next(known, Type(f"GGML type {number}", 1, 0))


def entry_from(number: int, shape: tuple[int, ...], data: np.ndarray) -> Entry:
    name, _, nbytes = type_of(number)
    if number in _PLAIN:
        return data.view(as_dtype(name)).reshape(shape)
    if number in TYPES:
        fact = BlockQuantFact(name, shape)
        return Packed(fact, block_reader(fact, data))
    return Opaque(CONTAINER, name, shape, data if nbytes else None)


def scale_name(name: str) -> str:
    """Of the tensor in which llama.cpp keeps an NVFP4 or FP8 scale for each matrix."""
    return f"{name.removesuffix('.weight')}.scale"


def needs_scale_tensor(format: Format) -> bool:
    return format.name == "nvfp4" or _is_scaled_fp8(format)


def _is_scaled_fp8(format: Format) -> bool:
    return format.scheme == FORMATS["fp8_e4m3"].scheme


def takes_scale(kind: str) -> bool:
    """Whether a `.scale` tensor is joined to a tensor of this type."""
    return kind in ("ggml_nvfp4", _FP8)


def join_tensor_scales(entries: dict[str, Entry]) -> None:
    """Makes one `nvfp4` or `fp8_e4m3` tensor of each pair of codes and scale."""
    for name, entry in list(entries.items()):
        if not takes_scale(type_name(entry)) or not entry.shape:
            continue
        if not isinstance(scales := entries.get(scale_name(name)), np.ndarray):
            continue
        if scales.dtype == np.float32 and scales.size in (1, prod(entry.shape[:-2])):
            entries[name] = _with_tensor_scales(entry, scales.reshape(-1))
            del entries[scale_name(name)]


def _with_tensor_scales(unscaled: Entry, scales: np.ndarray) -> Packed:
    fact = BlockQuantFact("nvfp4" if isinstance(unscaled, Packed) else "fp8_e4m3", unscaled.shape)

    def of_rows(rows: slice) -> np.ndarray:
        matrices = np.arange(rows.start, rows.stop) * len(scales) // fact.m
        return scales.view(np.uint32)[matrices, None]

    def band_of(rows: slice) -> Band:
        if not isinstance(unscaled, Packed):
            codes = np.asarray(unscaled).view(np.uint8).reshape(fact.m, fact.k)
            return Band(codes[rows], (of_rows(rows),))
        codes, (ggml_bytes,) = unscaled.band_of(rows)
        return Band(codes, (_AS_E4M3.take(ggml_bytes), of_rows(rows)))

    def arrays_of(rows: slice) -> list[RawArray]:
        if not isinstance(unscaled, Packed):
            return [RawArray.of(CODES, band_of(rows).codes), RawArray.of(1, of_rows(rows))]
        (blocks,) = cast(RawRows, unscaled.band_of).arrays_of(rows)
        return [
            blocks._replace(bit_map=_with_e4m3_scales(blocks.bit_map)),
            RawArray.of(2, of_rows(rows)),
        ]

    return Packed(fact, RawRows(band_of, arrays_of))


@functools.cache
def _with_e4m3_scales(ggml_nvfp4: BitMap) -> BitMap:
    return ggml_nvfp4.translated(1, _AS_E4M3)


class Stored(NamedTuple):
    """A tensor as GGUF will hold it. Nothing is read until `data` is iterated."""

    name: str
    type: int
    shape: tuple[int, ...]
    nbytes: int
    data: Iterable[np.ndarray]


def stored_as(name: str, entry: Entry) -> list[Stored]:
    if isinstance(entry, Opaque):
        raw, number = entry.bytes_for(CONTAINER), imported("gguf").GGMLQuantizationType[entry.type]
        return [Stored(name, number, entry.shape, raw.size, chunks(raw))]
    kind = type_name(entry)
    if isinstance(entry, np.ndarray) and kind in _IDS:
        return [Stored(name, _IDS[kind], entry.shape, entry.nbytes, chunks(entry))]
    if isinstance(entry, np.ndarray):
        raise _no_type(kind)
    require_type(entry.fact.format)
    if entry.axes or entry.order is not None:
        raise ValueError("GGUF cannot hold a transposed or reordered tensor. Use .safetensors.")
    bands = (band for _, band in entry.bands())
    if not needs_scale_tensor(entry.fact.format):
        return [_of_bands(name, entry.fact, bands)]
    scales = np.ones(prod(entry.shape[:-2]), np.float32)
    return [
        _of_bands(name, entry.fact, _moving_scales_to(scales, entry)),
        Stored(scale_name(name), _IDS["float32"], scales.shape, scales.nbytes, [scales]),
    ]


def _no_type(kind: str) -> ValueError:
    return ValueError(f"GGUF has no type for {kind}. Save it as .safetensors.")


def require_type(format: Format) -> None:
    """GGML's `int8` is a plain array, and not our format of that name, which has scales."""
    number = _IDS.get(as_stored(format).name)
    if (number is None or number in _PLAIN) and not _is_scaled_fp8(format):
        raise _no_type(format.name)


def _of_bands(name: str, fact: BlockQuantFact, bands: Iterator[Band]) -> Stored:
    if _is_scaled_fp8(fact.format):
        codes = (np.ascontiguousarray(band.codes) for band in bands)
        return Stored(name, _IDS[_FP8], fact.shape, fact.m * fact.k, codes)
    if fact.format.name in _TWINS:
        bands = _readable_by_ggml(bands, fact.format.name)
    stored = BlockQuantFact(as_stored(fact.format), fact.shape)
    data = (blocks_of(stored.format, band) for band in bands)
    return Stored(name, _IDS[stored.format.name], stored.shape, stored.nbytes, data)


def _moving_scales_to(tensor_scales: np.ndarray, entry: Packed) -> Iterator[Band]:
    """The bands without their last scales, which fill in `tensor_scales` as they go."""
    bits, height = tensor_scales.view(np.uint32), entry.fact.m // max(1, entry.fact.num_groups)
    for rows, (codes, (*inner, of_rows)) in entry.bands():
        matrix, row = np.divmod(np.arange(rows.start, rows.stop), height)
        bits[matrix[row == 0]] = of_rows[row == 0, 0]
        if (bits[matrix] != of_rows[:, 0]).any():
            raise ValueError(
                f"GGUF has one scale for each matrix, but this {type_name(entry)} has scales that "
                "differ within a matrix. Save it as .safetensors."
            )
        yield Band(codes, tuple(inner))


def _readable_by_ggml(bands: Iterator[Band], name: str) -> Iterator[Band]:
    for band in bands:
        if band.scale_tensors[0].max(initial=0) >= _FIRST_NAN[name]:
            raise ValueError(
                f"GGUF's {name} has no NaN or negative scales. Save it as .safetensors."
            )
        yield band
