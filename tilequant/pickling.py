"""Pickles hold the portable layout, never a kernel's, so they open on any machine.

A tensor returns to its GPU if that is present, and otherwise stays on the CPU.

Version 1 is `restore(1, format, shape, axes, device, data)`. `format` is a name, or the arguments
of `Format`. `data` is an interleaved format's bytes. For any other it is the codes as one stream
of bits for each row, lowest first, followed by the rest of `Parts`, with scales as their bits.
A tensor whose columns are sorted into blocks has their order as one more argument.
"""

from math import prod
from typing import Any

import numpy as np

from tilequant_kernels.folding import Holder
from tilequant_kernels.ordering import ColumnOrder

from . import bitstreams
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
        bits = format.scheme.field.bits
        stream = bitstreams.pack(codes.view(np.uint8) & (1 << bits) - 1, bits)
        data = stream, np.asarray(scales).view(format.scheme.grids[0].dtype), zeros, tensor_scale
    order = () if tensor._order is None else (tensor._order,)
    return VERSION, describe(format), fact.shape, tensor._axes, tensor.device, data, *order


def restore(version: int, *contents: Any) -> QuantizedTensor:
    if version != VERSION:
        raise ValueError(f"This pickle is version {version}, not {VERSION}. Upgrade tilequant.")
    description, shape, axes, device, data, *order = contents
    format = restore_format(description)
    if format.layout:
        stored = frombuffer(data, format, shape)
    else:
        (stream, scales, zeros, tensor_scale), field = data, format.scheme.field
        rows = stream.reshape(*shape[:-1], prod(stream.shape[len(shape) - 1 :]))
        codes = as_numbers(field, 0, bitstreams.unpack(rows, field.bits, shape[-1]))
        scales = as_numbers(format.scheme.grids[0].field, 0, scales)
        scales = tuple(scales) if format.offset else scales
        stored = from_parts(format, codes, scales, zeros=zeros, tensor_scale=tensor_scale)
    holder = Holder(stored._storage, *map(ColumnOrder, order))
    tensor = QuantizedTensor(stored.fact, holder, axes)
    is_present = device != "cpu" and any(device == found.name for found in devices())
    return tensor.to(device) if is_present else tensor


def describe(format: Format) -> str | dict[str, Any]:
    if FORMATS.get(format.name) == format:
        return format.name
    options = "value", "block", "scale", "tensor_scale", "zero_point", "offset", "codebook"
    return {option: getattr(format, option) for option in options}


def restore_format(description: str | dict[str, Any]) -> Format:
    if isinstance(description, str):
        return as_format("unpickling", description)
    return Format(**description)
