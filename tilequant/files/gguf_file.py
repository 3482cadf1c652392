"""The GGUF container. The gguf package's reader takes seconds over a vocabulary, and its writer
cannot keep every value's type."""

import mmap
import struct
from collections.abc import Mapping
from math import prod
from typing import Any, BinaryIO

from tilequant_kernels.layout.counting import round_up

from . import containers
from .containers import LONGEST_HEADER, MOST_TENSORS, Contents, require_within
from .entries import Maker, blaming, quoted
from .gguf_metadata import Reader, text_bytes, value_bytes
from .gguf_tensors import Stored, entry_from, stored_as, type_of

MAGIC = b"GGUF"
MOST_KEYS = 1 << 16
SPLIT_KEYS = "split.no", "split.count", "split.tensors.count"
_VERSIONS = 2, 3
_MOST_AXES, _LONGEST_NAME = 4, 63  # ggml's limits


def read(data: mmap.mmap) -> Contents:
    header = Reader(data)
    header.take(len(MAGIC))
    _require_version(header.take(4))
    tensor_count, key_count = header.integer(8), header.integer(8)
    require_within("tensors", tensor_count, MOST_TENSORS)
    require_within("metadata keys", key_count, MOST_KEYS)
    metadata = _named("key", [(header.text(), header.value()) for _ in range(key_count)])
    listed = _named("tensor", [_description(header) for _ in range(tensor_count)])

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
    alignment = metadata.get("general.alignment", 32)
    if not hasattr(alignment, "bit_count") or alignment.bit_count() != 1 or alignment < 0:
        raise ValueError(f"general.alignment is {quoted(alignment)}, not a power of two.")
    return int(alignment)


def write(file: BinaryIO, makers: Mapping[str, Maker], metadata: Mapping[str, Any]) -> None:
    alignment = _alignment(metadata)
    pairs = [_pair_bytes(*pair) for pair in metadata.items() if pair[0] not in SPLIT_KEYS]
    planned = {name: _plan(name, make) for name, make in makers.items()}
    tensors = _named("tensor", [(one.name, one) for some in planned.values() for one in some])

    header = [MAGIC, struct.pack("<IQQ", _VERSIONS[-1], len(tensors), len(pairs)), *pairs]
    offset = 0
    for name, number, shape, nbytes, _ in tensors.values():
        place = struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], number, offset)
        header += text_bytes(name), place
        offset += round_up(nbytes, alignment)
    require_within("bytes of header", sum(map(len, header)), LONGEST_HEADER)
    file.writelines(header)
    file.write(bytes(-file.tell() % alignment))

    for name, make in makers.items():
        with blaming(f"tensor {quoted(name)}"):
            _write_data(file, stored_as(name, make()), planned[name], alignment)


def _pair_bytes(key: str, value: Any) -> bytes:
    with blaming(f"metadata {quoted(key)}"):
        return text_bytes(key) + value_bytes(value)


def _plan(name: str, make: Maker) -> list[Stored]:
    """Without the data, so that a lazy tensor is let go until its turn."""
    with blaming(f"tensor {quoted(name)}"):
        planned = [stored._replace(data=()) for stored in stored_as(name, make())]
        require_within("axes", len(planned[0].shape), _MOST_AXES)
        for stored in planned:
            require_within("bytes of name", len(text_bytes(stored.name)) - 8, _LONGEST_NAME)
        return planned


def _write_data(
    file: BinaryIO, tensors: list[Stored], planned: list[Stored], alignment: int
) -> None:
    if [stored._replace(data=()) for stored in tensors] != planned:
        raise ValueError("it changed while it was being saved.")
    for stored in tensors:
        for chunk in stored.data:
            file.write(chunk.data)
        file.write(bytes(-file.tell() % alignment))
