"""What GGUF and safetensors share: a header, and then each tensor's bytes."""

import ctypes
import itertools
import json
import mmap
import os
import sys
from collections.abc import Iterable, Iterator
from math import prod
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from tilequant.core.raw_rows import FileMapping

from .entries import Entry, quoted

LONGEST_HEADER = 100_000_000  # bytes, as in the safetensors library; also for JSON files
MOST_TENSORS = 1 << 18  # in one file
MOST_AXES = 32
_LONGEST_EMPTY = 1 << 24  # an empty tensor's other axes take no room, yet are looped over
_CHUNK_VALUES = 1 << 22
_MAP_FIXED = 0x10  # on Linux, macOS and the BSDs

_IMPOSTORS = {
    (b"version https://git-lfs",): "is a git-lfs pointer, not the data. Run `git lfs pull`.",
    (b"PK\x03\x04", b"\x80\x02\x8a"): (
        "is a zip archive or a PyTorch pickle, which is never unpickled. Use safetensors."
    ),
    (b"<!doctype", b"<!DOCTYPE", b"<html"): "is a web page. Download the file itself.",
}


class Contents(NamedTuple):
    entries: dict[str, Entry]
    metadata: dict[str, Any]


def mapped(path: Path) -> mmap.mmap:
    if not path.is_file():
        path.stat()  # which explains a missing one
        raise ValueError("it is not a regular file.")
    with path.open("rb") as file:
        start = file.read(32)
        if not start:
            raise ValueError("it is empty.")
        is_safetensors = start[4:9] == b"\0\0\0\0{"  # whose header's length may spell a signature
        for signatures, verdict in _IMPOSTORS.items():
            if start.startswith(signatures) and not is_safetensors:
                raise ValueError(f"it {verdict}")
        return _mapping_of(file)


def _mapping_of(file: BinaryIO) -> mmap.mmap:
    """One that holds no descriptor, since a model may have more shards than a process may open.

    Python's `mmap` keeps one open until 3.13's `trackfd`. So it only reserves the addresses and
    frees them, and the C library maps the file over them.
    """
    if sys.platform == "win32":  # which has no such limit
        return FileMapping(file.fileno(), 0, access=mmap.ACCESS_READ)
    size = os.fstat(file.fileno()).st_size
    mapping = FileMapping(-1, size, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
    address = np.frombuffer(mapping, np.uint8).ctypes.data
    c_mmap = ctypes.CDLL(None, use_errno=True).mmap
    c_mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
    c_mmap.restype = ctypes.c_void_p
    flags = mmap.MAP_SHARED | _MAP_FIXED
    if c_mmap(address, size, mmap.PROT_READ, flags, file.fileno(), 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), file.name)
    return mapping


def require_within(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise ValueError(f"it has {count} {what}, past the limit of {limit}.")


def checked_shape(name: str, sizes: Any) -> tuple[int, ...]:
    if not isinstance(sizes, list | tuple) or not all(type(n) is int and n >= 0 for n in sizes):
        raise ValueError(f"tensor {quoted(name)} has {quoted(sizes)} for a shape.")
    require_within(f"axes in tensor {quoted(name)}", len(sizes), MOST_AXES)
    if not all(sizes):
        count = prod(filter(None, sizes))
        require_within(f"rows in empty tensor {quoted(name)}", count, _LONGEST_EMPTY)
    return tuple(sizes)


def span(data: mmap.mmap, name: str, start: int, nbytes: int) -> np.ndarray:
    if start + nbytes > len(data):
        raise ValueError(
            f"it is truncated: tensor {quoted(name)} ends at byte {start + nbytes}, but the file "
            f"has {len(data)}."
        )
    return np.frombuffer(data, np.uint8, nbytes, start)


def require_apart(spans: Iterable[tuple[int, int, str]]) -> None:
    """Each is a tensor's start, end and name."""
    held = sorted(found for found in spans if found[1] > found[0])
    for (_, end, name), (start, _, following) in itertools.pairwise(held):
        if start < end:
            raise ValueError(f"tensors {quoted(name)} and {quoted(following)} overlap.")


def json_object(text: bytes | str, what: str) -> dict[str, Any]:
    try:
        found = json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(found, dict):
        raise ValueError(f"{what} is not a JSON object.")
    return found


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise ValueError(f"{quoted(key)} has two values.")
        found[key] = value
    return found


def chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    """The array's bytes in C order, little-endian, without copying it whole."""
    if array.size <= _CHUNK_VALUES:
        little = array if array.dtype.byteorder != ">" else array.astype(array.dtype.name)
        yield np.ascontiguousarray(little).reshape(-1).view(np.uint8)
    elif len(array) == 1:
        yield from chunks(array[0])
    else:
        yield from chunks(array[: len(array) // 2])
        yield from chunks(array[len(array) // 2 :])
