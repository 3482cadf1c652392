"""GGML's tensor types as entries, and entries as GGML's types. Only bits move."""

from collections.abc import Iterable, Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from tilequant.convert.block_bytes import block_reader, blocks_of
from tilequant.core.facts import BlockQuantFact
from tilequant.core.format import Format
from tilequant.core.presets import FORMATS
from tilequant_kernels.layout.numbers import as_dtype
from tilequant_kernels.storage.base import Band

from .containers import chunks
from .entries import Entry, Opaque, Packed, type_name

CONTAINER = "GGUF"
TYPES = {
    0: "float32", 1: "float16", 30: "bfloat16", 28: "float64",
    24: "int8", 25: "int16", 26: "int32", 27: "int64",
    2: "q4_0", 3: "q4_1", 6: "q5_0", 7: "q5_1", 8: "q8_0", 9: "q8_1",
    10: "q2_k", 11: "q3_k", 12: "q4_k", 13: "q5_k", 14: "q6_k", 20: "iq4_nl", 23: "iq4_xs",
    34: "tq1_0", 35: "tq2_0", 39: "ggml_mxfp4", 40: "ggml_nvfp4",
}  # fmt: skip
_IDS = {name: number for number, name in TYPES.items()}
_PLAIN = {0, 1, 30, 28, 24, 25, 26, 27}
_TWINS = {"mxfp4": "ggml_mxfp4", "nvfp4": "ggml_nvfp4"}  # the same codes and scales, interleaved
_FIRST_NAN = {"mxfp4": 0xFF, "nvfp4": 0x7F}  # among scale bytes; ggml reads these as numbers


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
    from gguf import GGML_QUANT_SIZES

    known = (Type(kind.name, *sizes) for kind, sizes in GGML_QUANT_SIZES.items() if kind == number)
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
    """Of the tensor in which llama.cpp keeps NVFP4's scale for each matrix."""
    return f"{name.removesuffix('.weight')}.scale"


def join_tensor_scales(entries: dict[str, Entry]) -> None:
    """Makes one `nvfp4` tensor of each pair of blocks and scale."""
    for name, entry in list(entries.items()):
        if not isinstance(entry, Packed) or type_name(entry) != "ggml_nvfp4":
            continue
        if not isinstance(scales := entries.get(scale_name(name)), np.ndarray):
            continue
        if scales.dtype == np.float32 and scales.size in (1, entry.fact.num_groups):
            entries[name] = _with_tensor_scales(entry, scales.reshape(-1))
            del entries[scale_name(name)]


def _with_tensor_scales(blocks: Packed, scales: np.ndarray) -> Packed:
    fact = blocks.fact

    def band_of(rows: slice) -> Band:
        codes, (ggml_bytes,) = blocks.band_of(rows)
        e4m3 = np.where(ggml_bytes == 0x7F, 0, ggml_bytes & 0x7F)  # as ggml reads them
        matrices = np.arange(rows.start, rows.stop) * len(scales) // fact.m
        return Band(codes, (e4m3, scales.view(np.uint32)[matrices, None]))

    return Packed(BlockQuantFact("nvfp4", fact.shape), band_of)


class Stored(NamedTuple):
    """A tensor as GGUF will hold it. Nothing is read until `data` is iterated."""

    name: str
    type: int
    shape: tuple[int, ...]
    nbytes: int
    data: Iterable[np.ndarray]


def stored_as(name: str, entry: Entry) -> list[Stored]:
    if isinstance(entry, Opaque):
        from gguf import GGMLQuantizationType

        raw = entry.bytes_for(CONTAINER)
        return [Stored(name, GGMLQuantizationType[entry.type], entry.shape, raw.size, chunks(raw))]
    kind = type_name(entry)
    if isinstance(entry, np.ndarray) and kind in _IDS:
        return [Stored(name, _IDS[kind], entry.shape, entry.nbytes, chunks(entry))]
    if isinstance(entry, np.ndarray) or _TWINS.get(kind, kind) not in _IDS:
        raise ValueError(f"GGUF has no type for {kind}. Save it as .safetensors.")
    if entry.axes or entry.order is not None:
        raise ValueError("GGUF cannot hold a transposed or reordered tensor. Use .safetensors.")
    fact = BlockQuantFact(_TWINS.get(kind, kind), entry.shape)
    scales = np.ones(prod(entry.shape[:-2]), np.float32)
    bands = _as_twin(entry, scales) if kind in _TWINS else (band for _, band in entry.bands())
    data = (blocks_of(fact.format, band) for band in bands)
    stored = [Stored(name, _IDS[fact.format.name], fact.shape, fact.nbytes, data)]
    if kind == "nvfp4":
        stored.append(
            Stored(scale_name(name), _IDS["float32"], scales.shape, scales.nbytes, [scales])
        )
    return stored


def _as_twin(entry: Packed, tensor_scales: np.ndarray) -> Iterator[Band]:
    """Fills in each matrix's tensor scale as it goes."""
    name, height = type_name(entry), entry.fact.m // max(1, entry.fact.num_groups)
    for rows, (codes, (scales, *outer)) in entry.bands():
        is_held = scales.max(initial=0) < _FIRST_NAN[name]
        for of_rows in outer:
            matrix, row = np.divmod(np.arange(rows.start, rows.stop), height)
            tensor_scales.view(np.uint32)[matrix[row == 0]] = of_rows[row == 0, 0]
            is_held &= (tensor_scales.view(np.uint32)[matrix] == of_rows[:, 0]).all()
        if not is_held:
            raise ValueError(
                f"GGUF's {name} has no NaN or negative scales, nor tensor scales that differ "
                "within a matrix. Save it as .safetensors."
            )
        yield Band(codes, (scales,))
