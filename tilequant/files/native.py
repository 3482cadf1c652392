"""Our own layout of a quantized tensor as named arrays, for safetensors and torch's state dicts.

docs/checkpoints.md specifies it. A change to it needs a new `VERSION`, and the old ones must
still open: tests/checkpoints/ keeps a file of each.
"""

import json
from collections.abc import Collection, Iterator, Mapping
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tilequant.convert import bitstreams
from tilequant.convert.block_bytes import block_reader, blocks_of
from tilequant.convert.portable import describe, restore_format
from tilequant.core.facts import BlockQuantFact
from tilequant.core.format import Format
from tilequant_kernels.layout.counting import ceil_div

from .containers import checked_shape, json_object
from .entries import Packed, entry_of, quoted
from .layouts.layers import Layer, packed_from
from .layouts.settings import Settings

VERSION = 2
DESCRIPTION = ".tilequant"
_SCALE_SUFFIXES = {"scale": ".scales", "zero": ".zeros", "offset": ".offsets"}
_TENSOR_SCALE, _ORDER = ".tensor_scale", ".order"
SUFFIXES: tuple[str, ...] = "", DESCRIPTION, *_SCALE_SUFFIXES.values(), _TENSOR_SCALE, _ORDER
_BYTE = np.dtype(np.uint8)


class Part(NamedTuple):
    type: str
    shape: tuple[int, ...]
    nbytes: int

    @staticmethod
    def of(dtype: np.dtype, shape: tuple[int, ...]) -> "Part":
        return Part(dtype.name, shape, prod(shape) * dtype.itemsize)


def _row_bytes(fact: BlockQuantFact) -> int:
    format = fact.format
    bits = fact.k * format.scheme.field.bits
    return format._nbytes((fact.k,)) if format.layout else ceil_div(bits, 8)


def _codes_shape(fact: BlockQuantFact, version: int = VERSION) -> tuple[int, ...]:
    """Without the extra axis, other loaders would take 8-bit codes for a float layer's weights."""
    return *fact.shape[:-1], *(1,) * (version > 1), _row_bytes(fact)


def _stored_scales(fact: BlockQuantFact) -> dict[str, tuple[np.dtype, tuple[int, ...]]]:
    """The dtype and shape of each grid that is stored apart, by its suffix."""
    format, scale_tensors = fact.format, {}
    for position, scales in enumerate(() if format.layout else format.scheme.scale_tensors):
        dtype = scales.field.scale_format.dtype if scales.field.bits > 8 else _BYTE
        if position and scales.role == "scale":  # one for each row, since joined rows can differ
            scale_tensors[_TENSOR_SCALE] = dtype, (*fact.shape[:-1], 1)
        else:
            scale_tensors[_SCALE_SUFFIXES[scales.role]] = (
                dtype,
                format._scales_shape(fact.shape, position),
            )
    return scale_tensors


def _small_arrays(entry: Packed) -> dict[str, np.ndarray]:
    fields = {"version": VERSION, "format": describe(entry.fact.format), "shape": entry.fact.shape}
    text = json.dumps(fields | ({"axes": entry.axes} if entry.axes else {}))
    arrays = {DESCRIPTION: np.frombuffer(text.encode(), np.uint8)}
    return arrays if entry.order is None else arrays | {_ORDER: entry.order.astype(np.int32)}


def parts_of(name: str, entry: Packed) -> dict[str, Part]:
    small = {suffix: (array.dtype, array.shape) for suffix, array in _small_arrays(entry).items()}
    layouts = {"": (_BYTE, _codes_shape(entry.fact)), **_stored_scales(entry.fact), **small}
    return {name + suffix: Part.of(*layout) for suffix, layout in layouts.items()}


def parts_among(names: Collection[str]) -> set[str]:
    """The names that belong to the quantized tensors among `names`, other than their own."""
    owners = (name for name in names if name + DESCRIPTION in names)
    return {name + suffix for name in owners for suffix in SUFFIXES if suffix}


def pieces_of(name: str, entry: Packed) -> Iterator[tuple[str, np.ndarray]]:
    """The contents of `parts_of`, some rows at a time."""
    fact, format = entry.fact, entry.fact.format
    scale_tensors, written = _stored_scales(fact), -1
    for suffix, array in _small_arrays(entry).items():
        yield name + suffix, array
    for rows, band in entry.bands():
        if format.layout:
            yield name, blocks_of(format, band)
            continue
        yield name, bitstreams.pack(band.codes, format.scheme.field.bits)
        cells = format._scale_rows(fact.shape, np.arange(rows.start, rows.stop))
        is_new, written = np.diff(cells, prepend=written) != 0, cells[-1]
        for (suffix, (dtype, _)), scales in zip(
            scale_tensors.items(), band.scale_tensors, strict=True
        ):
            yield name + suffix, (scales if suffix == _TENSOR_SCALE else scales[is_new]).view(dtype)
    if not fact.m and format.block == "tensor":  # no row has brought its one scale
        for suffix, (dtype, shape) in scale_tensors.items():
            yield name + suffix, np.zeros(shape, dtype)


def arrays_of(name: str, entry: Packed) -> dict[str, np.ndarray]:
    parts = parts_of(name, entry)
    pieces = {name: [np.empty(0, part.type)] for name, part in parts.items()}
    for owner, piece in pieces_of(name, entry):
        pieces[owner].append(piece.reshape(-1))
    return {name: np.concatenate(pieces[name]).reshape(part.shape) for name, part in parts.items()}


def read(layer: Layer) -> Packed:
    fields = json_object(layer.array(DESCRIPTION, "uint8").tobytes(), DESCRIPTION)
    (fact, axes), order = _described(fields), None
    codes = layer.array("", "uint8", shape=_codes_shape(fact, fields["version"]))
    codes = codes.reshape(*fact.shape[:-1], _row_bytes(fact))
    if layer.has(_ORDER):
        order = layer.array(_ORDER, "int32", shape=(fact.k,))
        if (np.sort(order) != np.arange(fact.k)).any():
            raise ValueError(f"its {_ORDER} does not name each column once.")
    if fact.format.layout:
        return Packed(fact, block_reader(fact, codes), axes, order)
    scale_tensors = [
        layer.array(suffix, dtype.name, shape=shape)
        for suffix, (dtype, shape) in _stored_scales(fact).items()
    ]
    return packed_from(fact.format, fact.shape, codes, *scale_tensors)._replace(
        axes=axes, order=order
    )


def joined(name: str, parts: Mapping[str, Any]) -> Packed:
    """From the arrays of a state dict."""
    names = [name + suffix for suffix in SUFFIXES if name + suffix in parts]
    arrays = {part: entry_of(parts[part]) for part in names}
    if any(isinstance(array, Packed) for array in arrays.values()):
        raise ValueError(
            f"{quoted(name + DESCRIPTION)} would be read as its description. Rename it."
        )
    return read(Layer(arrays, name, Settings({})))


def _described(fields: dict[str, Any]) -> tuple[BlockQuantFact, tuple[int, ...] | None]:
    if (version := fields.get("version")) not in range(1, VERSION + 1):
        raise ValueError(
            f"its layout is version {quoted(version)}, not 1 to {VERSION}. Upgrade tilequant."
        )
    shape, axes = checked_shape(DESCRIPTION, fields.get("shape")), fields.get("axes")
    try:
        format: Format = restore_format(fields["format"])
    except (KeyError, TypeError):
        raise ValueError(f"{quoted(fields.get('format'))} is not a format.") from None
    if axes is not None and sorted(checked_shape("axes", axes)) != list(range(len(shape))):
        raise ValueError(f"{quoted(axes)} is not an order of its {len(shape)} axes.")
    return BlockQuantFact(format, shape), tuple(axes) if axes else None
