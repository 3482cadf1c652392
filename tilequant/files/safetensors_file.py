"""The safetensors container. Its own library neither maps FP8 for NumPy nor writes in a stream."""

import json
import mmap
from collections.abc import Callable, Iterator, Mapping
from math import prod
from typing import Any, BinaryIO

import numpy as np

from tilequant_kernels.layout.numbers import as_dtype

from . import containers, native
from .containers import LONGEST_HEADER, MOST_TENSORS, Contents, require_within
from .entries import Entry, Maker, Opaque, Packed, blaming, quoted
from .native import Part

CONTAINER = "safetensors"
DTYPES = {
    "BOOL": "bool", "U8": "uint8", "I8": "int8", "U16": "uint16", "I16": "int16",
    "U32": "uint32", "I32": "int32", "U64": "uint64", "I64": "int64", "C64": "complex64",
    "F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64",
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz",
}  # fmt: skip
_TAGS = {name: tag for tag, name in DTYPES.items()}
_METADATA = "__metadata__"
_NOT_TEXT = "tilequant.metadata"  # the format holds only text, so other values go here as JSON
# The arrays that hold an entry, and their contents in pieces, each array's in order.
Split = tuple[dict[str, Part], Iterator[tuple[str, np.ndarray]]]
Splitter = Callable[[str, Packed], Split]


def read(data: mmap.mmap) -> Contents:
    if data[8:9] != b"{":
        raise ValueError(f"it is neither GGUF nor safetensors: it begins with {data[:16]!r}.")
    start = 8 + int.from_bytes(data[:8], "little")
    require_within("bytes of header", start - 8, LONGEST_HEADER)
    if start > len(data):
        raise ValueError(
            f"it is truncated: its header needs {start} bytes, but it has {len(data)}."
        )
    metadata, descriptions = _read_header(data[8:start])
    entries, spans = {}, []
    for name, (tag, shape, first, last) in descriptions.items():
        raw = containers.span(data, name, start + first, last - first)
        entries[name] = _entry(name, tag, shape, raw)
        spans.append((first, last, name))
    containers.require_apart(spans)
    if spare := len(data) - start - sum(last - first for first, last, _ in spans):
        raise ValueError(f"{spare} of its bytes belong to no tensor.")
    return Contents(entries, metadata)


def _read_header(text: bytes) -> tuple[dict[str, Any], dict[str, Any]]:
    """The metadata, and each tensor's type, shape, start and end."""
    require_within("bytes of header", len(text), LONGEST_HEADER)
    require_within("tensors", text.count(b'"data_offsets"'), MOST_TENSORS)
    header = containers.json_object(text, "its header")
    metadata = _read_metadata(header.pop(_METADATA, None) or {})
    return metadata, {name: _description(name, fields) for name, fields in header.items()}


def _read_metadata(texts: Any) -> dict[str, Any]:
    if not isinstance(texts, dict) or not all(isinstance(text, str) for text in texts.values()):
        raise ValueError(f"its {_METADATA} is not a table of text.")
    others = containers.json_object(texts.pop(_NOT_TEXT, "{}"), _NOT_TEXT)
    return texts | others


def _description(name: str, description: Any) -> tuple[str, tuple[int, ...], int, int]:
    match description:
        case {"dtype": str(tag), "shape": shape, "data_offsets": [int(first), int(last)]} if (
            0 <= first <= last
        ):
            return tag, containers.checked_shape(name, shape), first, last
    raise ValueError(f"tensor {quoted(name)} is described as {quoted(description)}.")


def _entry(name: str, tag: str, shape: tuple[int, ...], raw: np.ndarray) -> Entry:
    if tag not in DTYPES:
        return Opaque(CONTAINER, tag if tag.isidentifier() else quoted(tag), shape, raw)
    dtype = as_dtype(DTYPES[tag])
    if prod(shape) * dtype.itemsize != raw.size:
        raise ValueError(f"tensor {quoted(name)} is {tag} of shape {shape}, in {raw.size} bytes.")
    return raw.view(dtype).reshape(shape)


def _as_ours(name: str, entry: Packed) -> Split:
    return native.parts_of(name, entry), native.pieces_of(name, entry)


def write(
    file: BinaryIO,
    makers: Mapping[str, Maker],
    metadata: Mapping[str, Any],
    layout: Splitter = _as_ours,
) -> None:
    require_within("tensors", len(makers), MOST_TENSORS)
    planned: dict[str, dict[str, Part]] = {}
    parts: dict[str, Part] = {}
    taken = {_METADATA}
    for name, make in makers.items():
        with blaming(f"tensor {quoted(name)}"):
            planned[name] = _split(name, make(), layout)[0]
            taken |= _claimed(name, len(planned[name]) > 1, taken)
        parts |= planned[name]

    header: dict[str, Any] = {_METADATA: _metadata_texts(metadata)} if metadata else {}
    offset = 0
    # The format allows no gaps, so the widest elements go first to keep all aligned.
    for name, (kind, shape, nbytes) in sorted(parts.items(), key=lambda pair: -_width(pair[1])):
        offsets = offset, offset + nbytes
        header[name] = {"dtype": _TAGS.get(kind, kind), "shape": shape, "data_offsets": offsets}
        offset += nbytes
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    _read_header(text)  # so the reader's limits are met before any tensor is written
    file.write(len(text).to_bytes(8, "little") + text)

    places = {name: 8 + len(text) + header[name]["data_offsets"][0] for name in parts}
    for name, make in makers.items():
        with blaming(f"tensor {quoted(name)}"):
            _write_data(file, places, planned[name], *_split(name, make(), layout))


def _claimed(name: str, is_quantized: bool, taken: set[str]) -> set[str]:
    """The names that a reader would take to belong to this tensor."""
    if name.endswith(native.DESCRIPTION):
        raise ValueError("it would be read as the description of another tensor. Rename it.")
    names = {name + suffix for suffix in (native.SUFFIXES if is_quantized else [""])}
    if names & taken:
        raise ValueError(f"the name {quoted(min(names & taken))} is taken. Rename it.")
    return names


def _width(part: Part) -> int:
    return part.nbytes // max(1, prod(part.shape))


def _split(name: str, entry: Entry, layout: Splitter) -> Split:
    if isinstance(entry, Opaque):
        data = entry.bytes_for(CONTAINER)
        return {name: Part(entry.type, entry.shape, data.size)}, iter([(name, data)])
    if not isinstance(entry, np.ndarray):
        return layout(name, entry)
    if entry.dtype.name not in _TAGS:
        raise ValueError(f"safetensors has no type for {entry.dtype}.")
    return {name: Part.of(entry.dtype, entry.shape)}, iter([(name, entry)])


def _write_data(
    file: BinaryIO,
    places: dict[str, int],
    planned: dict[str, Part],
    parts: dict[str, Part],
    pieces: Iterator[tuple[str, np.ndarray]],
) -> None:
    if parts != planned:
        raise ValueError("it changed while it was being saved.")
    for name, piece in pieces:
        file.seek(places[name])
        for chunk in containers.chunks(piece):
            places[name] += file.write(chunk.data)


def _metadata_texts(metadata: Mapping[str, Any]) -> dict[str, str]:
    def as_builtin(value: Any) -> Any:
        if not isinstance(value, np.ndarray | np.generic):
            raise ValueError(f"metadata must be text, numbers or lists, but has {quoted(value)}.")
        return value.tolist()

    texts = {
        key: text for key, text in metadata.items() if isinstance(text, str) and key != _NOT_TEXT
    }
    if others := {key: value for key, value in metadata.items() if key not in texts}:
        texts[_NOT_TEXT] = json.dumps(others, default=as_builtin)
    return texts
