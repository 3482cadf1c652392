"""GGUF's typed values. They read as Python's own, and remember their type for writing.

llama.cpp refuses a key whose type is not the one it expects.
"""

import mmap
import struct
from typing import Any

import numpy as np

from .containers import LONGEST_HEADER, require_within
from .entries import quoted

MOST_ITEMS = 1 << 22  # of all arrays together; the largest vocabularies need a third of it
MOST_DEPTH = 8
_ANY_BYTES = "surrogateescape"  # some vocabularies hold pieces of UTF-8 sequences

UINT32, INT32, FLOAT32, BOOL, STRING, ARRAY, UINT64, INT64 = range(4, 12)
_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_NUMBERS = {kind: np.dtype(f"<{code}") for kind, code in _CODES.items()}
_KINDS = {dtype.name: kind for kind, dtype in _NUMBERS.items()}
_LENGTH = struct.Struct("<Q")


class Integer(int):
    kind: int


class Real(float):
    kind: int


class Array(list):
    kind: int  # of its items


def _typed(value: Any, kind: int) -> Any:
    value.kind = kind
    return value


class Reader:
    """A cursor in a header."""

    def __init__(self, data: mmap.mmap | bytes) -> None:
        self.at, self._data, self._end, self._items = 0, data, min(len(data), LONGEST_HEADER), 0

    def take(self, count: int) -> bytes:
        self._require(self.at + count)
        self.at += count
        return self._data[self.at - count : self.at]

    def _require(self, end: int) -> None:
        if end > len(self._data):
            raise ValueError(
                f"it is truncated or damaged: its header runs to byte {end}, but the file has "
                f"{len(self._data)}."
            )
        require_within("bytes of header", end, LONGEST_HEADER)

    def integer(self, nbytes: int) -> int:
        return int.from_bytes(self.take(nbytes), "little")

    def text(self) -> str:
        return self.take(self.integer(8)).decode(errors=_ANY_BYTES)

    def value(self) -> Any:
        kind = self.integer(4)
        if kind in (STRING, ARRAY):
            return self.text() if kind == STRING else self._array(1)
        (number,) = self._numbers(kind, 1)
        if kind == BOOL:
            return bool(number)
        # The shortest decimal, so that 1e-5 reads as it was written.
        return _typed(Real(str(number)) if number.dtype.kind == "f" else Integer(number), kind)

    def _numbers(self, kind: int, count: int) -> np.ndarray:
        if kind not in _NUMBERS:
            raise ValueError(f"its metadata has a value of unknown type {kind}.")
        return np.frombuffer(self.take(count * _NUMBERS[kind].itemsize), _NUMBERS[kind])

    def _array(self, depth: int) -> Array:
        kind, count = self.integer(4), self.integer(8)
        self._items += count * (64 if kind == ARRAY else 1)  # by the time that each takes
        require_within("items in its metadata's arrays", self._items, MOST_ITEMS)
        require_within("levels of nested arrays", depth, MOST_DEPTH)
        if kind == ARRAY:
            return _typed(Array(self._array(depth + 1) for _ in range(count)), kind)
        items = self._texts(count) if kind == STRING else self._numbers(kind, count).tolist()
        return _typed(Array(items), kind)

    def _texts(self, count: int) -> list[str]:
        """`text` in a tight loop, since a vocabulary is most of the time that opening takes."""
        data, at, end, length_at, texts = self._data, self.at, self._end, _LENGTH.unpack_from, []
        for _ in range(count):
            start = at + 8
            at = start + length_at(data, at)[0] if start <= end else start
            if at > end:
                self._require(at)
            texts.append(data[start:at].decode("utf-8", _ANY_BYTES))
        self.at = at
        return texts


def text_bytes(text: str) -> bytes:
    encoded = text.encode(errors=_ANY_BYTES)
    return _LENGTH.pack(len(encoded)) + encoded


def value_bytes(value: Any) -> bytes:
    """With its type. Python's own numbers get the 32-bit types that llama.cpp reads."""
    kind = _kind_of(value, (UINT32, INT32, INT64, UINT64))
    return struct.pack("<I", kind) + _items_bytes([value], kind)


def _kind_of(value: Any, integer_kinds: tuple[int, ...]) -> int:
    if isinstance(value, str):
        return STRING
    if isinstance(value, list | tuple | bytes) or (isinstance(value, np.ndarray) and value.ndim):
        return ARRAY
    if isinstance(value, Integer | Real):
        return value.kind
    if isinstance(value, np.generic | np.ndarray) and value.dtype.name in _KINDS:
        return _KINDS[value.dtype.name]
    if isinstance(value, bool | float):
        return BOOL if isinstance(value, bool) else FLOAT32
    for kind in integer_kinds if isinstance(value, int) else ():
        if np.iinfo(_NUMBERS[kind]).min <= value <= np.iinfo(_NUMBERS[kind]).max:
            return kind
    raise ValueError(f"GGUF holds text, numbers and lists of them, but not {quoted(value)}.")


def _type_read(kind: int) -> type:
    """Of the items that `Reader` gives. A list that has gained others is typed afresh."""
    if kind in (STRING, ARRAY):
        return str if kind == STRING else Array
    return type(_NUMBERS[kind].type().item())


def _item_kind(items: Any) -> int:
    if isinstance(items, np.ndarray) and items.ndim == 1 and items.dtype.name in _KINDS:
        return _KINDS[items.dtype.name]
    if isinstance(items, Array) and set(map(type, items)) <= {_type_read(items.kind)}:
        return items.kind
    kinds = {_kind_of(item, (INT32, INT64, UINT64)) for item in items} or {INT32}
    if len(kinds) > 1 and kinds & {STRING, ARRAY, BOOL}:
        raise ValueError("a GGUF list holds items of one type, but this one is mixed.")
    return FLOAT32 if FLOAT32 in kinds and len(kinds) > 1 else max(kinds)


def _items_bytes(items: Any, kind: int) -> bytes:
    if kind == STRING:
        return b"".join(map(text_bytes, items))
    if kind == ARRAY:
        return b"".join(map(_array_bytes, items))
    try:
        with np.errstate(over="raise"):
            return np.array(items, _NUMBERS[kind]).tobytes()
    except (OverflowError, FloatingPointError):
        raise ValueError(f"it does not fit {_NUMBERS[kind]}. Give it a NumPy type.") from None


def _array_bytes(items: Any) -> bytes:
    items = np.frombuffer(items, np.uint8) if isinstance(items, bytes) else items
    kind = _item_kind(items)
    return struct.pack("<IQ", kind, len(items)) + _items_bytes(items, kind)
