"""What a pickle holds: the portable layout, never a kernel's, so it opens on any machine.

A tensor returns to its GPU if that is present, and otherwise stays on the CPU.

Version 1 is `restore(1, format, shape, axes, device, data)`. `format` is a name, or the arguments
of `Format`. `data` is an interleaved format's bytes. For any other it is the codes as one stream
of bits for each row, lowest first, followed by the rest of `Parts`, with scales as their bits.
A tensor whose columns are sorted into blocks has their order as one more argument.
"""

from math import prod
from typing import Any

import numpy as np

from tilequant.core.format import Format
from tilequant.core.hardware import or_cpu
from tilequant.core.presets import FORMATS, as_format
from tilequant.core.tensor_base import TensorBase, packed
from tilequant_kernels.storage.column_permutation import ColumnOrder
from tilequant_kernels.storage.conv_weights import StorageHandle

from . import bitstreams
from .block_bytes import pack_bytes, to_bytes
from .parts import as_numbers, pack_parts, to_parts

VERSION = 1


def flatten(tensor: TensorBase) -> tuple[Any, ...]:
    fact, format = tensor.fact, tensor.format
    stored = TensorBase(fact, tensor._storage, tuple(range(tensor.ndim)))
    data: Any
    if format.layout:
        data = to_bytes(stored)
    else:
        codes, scales, zeros, tensor_scale = to_parts(stored)
        bits = format.scheme.field.bits
        stream = bitstreams.pack(codes.view(np.uint8) & (1 << bits) - 1, bits)
        data = (
            stream,
            np.asarray(scales).view(format.scheme.scale_tensors[0].dtype),
            zeros,
            tensor_scale,
        )
    order = () if tensor._order is None else (tensor._order,)
    return VERSION, describe(format), fact.shape, tensor._axes, tensor.device, data, *order


def unflatten(version: int, *contents: Any) -> TensorBase:
    if version != VERSION:
        raise ValueError(f"This pickle is version {version}, not {VERSION}. Upgrade tilequant.")
    description, shape, axes, device, data, *order = contents
    format = restore_format(description)
    if format.layout:
        stored = pack_bytes(data, format, shape)
    else:
        (stream, scales, zeros, tensor_scale), field = data, format.scheme.field
        rows = stream.reshape(*shape[:-1], prod(stream.shape[len(shape) - 1 :]))
        codes = as_numbers(field, 0, bitstreams.unpack(rows, field.bits, shape[-1]))
        scales = as_numbers(format.scheme.scale_tensors[0].field, 0, scales)
        scales = tuple(scales) if format.offset else scales
        stored = pack_parts(format, codes, scales, zeros, tensor_scale)
    if or_cpu(device) != "cpu":
        return packed(stored.fact, device, stored._read, axes, *order)
    return TensorBase(stored.fact, StorageHandle(stored._storage, *map(ColumnOrder, order)), axes)


def describe(format: Format) -> str | dict[str, Any]:
    if FORMATS.get(format.name) == format:
        return format.name
    options = "value", "block", "scale", "tensor_scale", "zero_point", "offset", "codebook"
    return {option: getattr(format, option) for option in options}


def restore_format(description: str | dict[str, Any]) -> Format:
    if isinstance(description, str):
        return as_format("unpickling", description)
    return Format(**description)
