"""The GGUF container. The gguf package's reader takes seconds over a vocabulary, and its writer
cannot keep every value's type."""

import mmap
import struct
from collections.abc import Mapping
from math import prod
from numbers import Integral
from typing import Any, BinaryIO

import numpy as np

from tilequant_kernels.layout.counting import round_up

from . import containers
from .containers import MOST_TENSORS, Contents, require_within
from .entries import Entry, Maker, Packed, blaming, quoted
from .gguf_companions import TRANSPOSED, transposed_names
from .gguf_metadata import Reader, text_bytes, value_bytes
from .gguf_tensors import Stored, entry_from, scale_name, stored_as, takes_scale, type_of

MAGIC = b"GGUF"
MOST_KEYS = 1 << 16
SPLIT_KEYS = "split.no", "split.count", "split.tensors.count"
_VERSIONS = 2, 3
_ALIGNMENT = "general.alignment"
_MOST_AXES, _LONGEST_NAME, _WIDEST_ALIGNMENT = 4, 63, 1 << 31  # ggml's limits


def read(data: mmap.mmap) -> Contents:
    header = Reader(data)
    metadata, listed = _read_header(header)
    alignment, entries, spans = _alignment(metadata), {}, []
    for name, (shape, number, offset) in listed.items():
        kind, start = type_of(number), round_up(header.at, alignment) + offset
        if offset % alignment or (shape or (1,))[-1] % kind.values:
            raise ValueError(
                f"tensor {quoted(name)}, {kind.name} of shape {shape} at offset {offset}, is not "
                "whole blocks at an aligned offset."
            )
        nbytes = prod(shape) // kind.values * kind.nbytes
        entries[name] = entry_from(number, shape, containers.span(data, name, start, nbytes))
        spans.append((start, start + nbytes, name))
    containers.require_apart(spans)
    return Contents(entries, metadata)


def _read_header(header: Reader) -> tuple[dict[str, Any], dict[str, Any]]:
    """The metadata, and each tensor's shape, type and offset."""
    header.take(len(MAGIC))
    _require_version(header.take(4))
    tensor_count, key_count = header.integer(8), header.integer(8)
    require_within("tensors", tensor_count, MOST_TENSORS)
    require_within("metadata keys", key_count, MOST_KEYS)
    metadata = _named("key", [(header.text(), header.value()) for _ in range(key_count)])
    return metadata, _named("tensor", [_description(header) for _ in range(tensor_count)])


def _require_version(field: bytes) -> None:
    if int.from_bytes(field, "big") in _VERSIONS:
        raise ValueError("its byte order is big-endian. Convert it with gguf-convert-endian.")
    if (version := int.from_bytes(field, "little")) not in _VERSIONS:
        raise ValueError(f"it is GGUF version {version}, but only versions 2 and 3 are read.")


def _description(header: Reader) -> tuple[str, tuple[tuple[int, ...], int, int]]:
    name, rank = header.text(), header.integer(4)
    require_within(f"axes in tensor {quoted(name)}", rank, containers.MOST_AXES)
    innermost_first = struct.unpack(f"<{rank}Q", header.take(8 * rank))
    shape = containers.checked_shape(name, innermost_first[::-1])
    return name, (shape, header.integer(4), header.integer(8))


def _named(what: str, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for name, value in pairs:
        if name in named:
            raise ValueError(f"it lists the {what} {quoted(name)} twice.")
        named[name] = value
    return named


def _alignment(metadata: Mapping[str, Any]) -> int:
    alignment = metadata.get(_ALIGNMENT, 32)
    if not isinstance(alignment, Integral) or alignment < 0 or int(alignment).bit_count() != 1:
        raise ValueError(f"general.alignment is {quoted(alignment)}, not a power of two.")
    return int(alignment)


def write(file: BinaryIO, makers: Mapping[str, Maker], metadata: Mapping[str, Any]) -> None:
    alignment, may_be_views = _alignment(metadata), transposed_names(metadata)
    require_within("tensors", len(makers), MOST_TENSORS)
    require_within("bytes of alignment", alignment, _WIDEST_ALIGNMENT)
    views: dict[str, None] = {}

    def stored_entry(name: str) -> Entry:
        entry = makers[name]()
        if name in may_be_views and isinstance(entry, Packed) and entry.axes:
            views[name] = None
            return entry.transposed()
        return entry

    planned = {}
    for name in makers:
        with blaming(f"tensor {quoted(name)}"):
            planned[name] = _plan(name, stored_entry(name))
    _require_own_scales(planned)
    header = _header(planned, _own_metadata(metadata, list(views)), alignment)
    _read_header(Reader(header))  # so the reader's limits are met before any tensor is written
    file.write(header + bytes(-len(header) % alignment))

    for name in makers:
        with blaming(f"tensor {quoted(name)}"):
            _write_data(file, stored_as(name, stored_entry(name)), planned[name], alignment)


def _own_metadata(metadata: Mapping[str, Any], views: list[str]) -> dict[str, Any]:
    """The keys that describe the container are made true of this file."""
    own = {key: metadata[key] for key in metadata if key not in (*SPLIT_KEYS, TRANSPOSED)}
    if _ALIGNMENT in own:
        own[_ALIGNMENT] = np.uint32(own[_ALIGNMENT])  # ggml takes no other type
    return own | ({TRANSPOSED: views} if views else {})


def _header(planned: dict[str, list[Stored]], metadata: dict[str, Any], alignment: int) -> bytes:
    tensors = _named("tensor", [(one.name, one) for some in planned.values() for one in some])
    pieces = [MAGIC, struct.pack("<IQQ", _VERSIONS[-1], len(tensors), len(metadata))]
    for key, value in metadata.items():
        with blaming(f"metadata {quoted(key)}"):
            pieces += text_bytes(key), value_bytes(value)
    offset = 0
    for name, number, shape, nbytes, _ in tensors.values():
        place = struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], number, offset)
        pieces += text_bytes(name), place
        offset += round_up(nbytes, alignment)
    return b"".join(pieces)


def _plan(name: str, entry: Entry) -> list[Stored]:
    """Without the data, so that a lazy tensor is let go until its turn."""
    planned = [stored._replace(data=()) for stored in stored_as(name, entry)]
    require_within("axes", len(planned[0].shape), _MOST_AXES)
    for stored in planned:
        require_within("bytes of name", len(text_bytes(stored.name)) - 8, _LONGEST_NAME)
    return planned


def _require_own_scales(planned: dict[str, list[Stored]]) -> None:
    """`w.scale` is the name of `w`'s scale and of `w.weight`'s, and may be an array's too."""
    for name in (name for name, stored in planned.items() if len(stored) > 1):
        layer, scale = name.removesuffix(".weight"), scale_name(name)
        twin = planned.get(f"{layer}.weight" if name == layer else layer)
        is_shared = twin and takes_scale(type_of(twin[0].type).name)
        if is_shared or scale in planned:
            rival = twin[0].name if twin and is_shared else scale
            raise ValueError(
                f"the scale of {quoted(name)} is stored as {quoted(scale)}, which clashes with "
                f"tensor {quoted(rival)}. Rename one, or save them as .safetensors."
            )


def _write_data(
    file: BinaryIO, tensors: list[Stored], planned: list[Stored], alignment: int
) -> None:
    if [stored._replace(data=()) for stored in tensors] != planned:
        raise ValueError("it changed while it was being saved.")
    for stored in tensors:
        for chunk in stored.data:
            file.write(chunk.data)
        file.write(bytes(-file.tell() % alignment))
