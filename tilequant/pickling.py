"""Pickles hold the portable layout, never a kernel's, so they open on any machine.

A tensor returns to its GPU if that is present, and otherwise stays on the CPU.

Version 1 is `restore(1, format, shape, axes, device, data)`. `format` is a name, or the arguments
of `Format`. `data` is an interleaved format's bytes. For any other it is the codes as one stream
of bits for each row, lowest first, followed by the rest of `Parts`, with scales as their bits.
"""

from typing import Any

import numpy as np

from tilequant_kernels.layout.packing import ceil_div

from .format import Format
from .hardware import devices
from .interleaved import frombuffer
from .parts import as_numbers, from_parts
from .presets import FORMATS, as_format
from .tensor import QuantizedTensor

VERSION = 1


def flatten(tensor: QuantizedTensor) -> tuple[Any, ...]:
    fact, format = tensor.fact, tensor.format
    stored = QuantizedTensor(fact, tensor._storage, tuple(range(tensor.ndim)))
    data: Any
    if format.layout:
        data = stored.tobytes()
    else:
        codes, scales, zeros, tensor_scale = stored.parts()
        stream = _to_stream(codes.view(np.uint8), format.scheme.field.bits)
        data = stream, scales.view(format.scheme.grids[0].dtype), zeros, tensor_scale
    return VERSION, describe(format), fact.shape, tensor._axes, tensor.device, data


def restore(version: int, *contents: Any) -> QuantizedTensor:
    if version != VERSION:
        raise ValueError(f"This pickle is version {version}, not {VERSION}. Upgrade tilequant.")
    description, shape, axes, device, data = contents
    format = restore_format(description)
    if format.layout:
        stored = frombuffer(data, format, shape)
    else:
        (stream, scales, zeros, tensor_scale), field = data, format.scheme.field
        codes = as_numbers(field, 0, _from_stream(stream, field.bits, shape[-1]))
        scales = as_numbers(format.scheme.grids[0].field, 0, scales)
        stored = from_parts(format, codes, scales, zeros=zeros, tensor_scale=tensor_scale)
    tensor = QuantizedTensor(stored.fact, stored._storage, axes)
    is_present = device != "cpu" and any(device == found.name for found in devices())
    return tensor.to(device) if is_present else tensor


def describe(format: Format) -> str | dict[str, Any]:
    if FORMATS.get(format.name) == format:
        return format.name
    options = "value", "block", "scale", "tensor_scale", "zero_point", "codebook"
    return {option: getattr(format, option) for option in options}


def restore_format(description: str | dict[str, Any]) -> Format:
    if isinstance(description, str):
        return as_format("unpickling", description)
    return Format(**description)


def _to_stream(codes: np.ndarray, bits: int) -> np.ndarray:
    """Eight codes fill `bits` bytes of a 64-bit word."""
    *leading, columns = codes.shape
    words = np.zeros((*leading, ceil_div(columns, 8)), "<u8")
    for slot in range(8):
        part = codes[..., slot::8] & (1 << bits) - 1
        words[..., : part.shape[-1]] |= part.astype("<u8") << slot * bits
    return np.ascontiguousarray(words[..., None].view(np.uint8)[..., :bits])


def _from_stream(stream: np.ndarray, bits: int, columns: int) -> np.ndarray:
    widened = np.zeros((*stream.shape[:-1], 8), np.uint8)
    widened[..., :bits] = stream
    words = widened.view("<u8")[..., 0]
    codes = np.empty((*words.shape[:-1], 8 * words.shape[-1]), np.uint8)
    for slot in range(8):
        codes[..., slot::8] = words >> slot * bits & (1 << bits) - 1
    return codes[..., :columns]
