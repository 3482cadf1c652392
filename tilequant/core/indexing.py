"""New tensors from the rows and blocks of old ones. Codes and scales move; nothing is rounded."""

from typing import Any

import numpy as np

from tilequant.interop import host_arrays
from tilequant_kernels.codec.encode.recipes import superblock_length
from tilequant_kernels.storage.base import Band

from .facts import BlockQuantFact
from .format import Format
from .tensor_base import TensorBase, packed


def select(tensor: TensorBase, key: Any) -> TensorBase:
    """`tensor[key]`, by NumPy's rules."""
    fact, (key, cut) = tensor.fact, _split_key(tensor, key)
    if range(fact.k)[cut] != range(fact.k):
        tensor._require_runs("A slice of the packed axis")
    columns = _whole_blocks(fact, cut)

    # Let NumPy index the rows' numbers. The axis that follows the blocked one's length is it.
    numbers = np.arange(fact.m).reshape(*fact.shape[:-1], 1)
    narrow, wide = (
        np.broadcast_to(numbers, (*fact.shape[:-1], length)).transpose(tensor._axes)[key]
        for length in (1, 2)
    )
    blocked = int(np.not_equal(narrow.shape, wide.shape).argmax())
    chosen = np.moveaxis(narrow, blocked, -1)
    shape, rows = (*chosen.shape[:-1], len(columns)), chosen.reshape(-1)
    axes = list(range(chosen.ndim - 1))
    axes.insert(blocked, chosen.ndim - 1)

    def band_of(band: slice) -> Band:
        codes, scale_tensors = tensor._storage.read(rows[band])
        return Band(
            codes[:, columns.start : columns.stop],
            tuple(
                held[:, columns.start // scales.block :][:, : scales.width(len(columns))]
                if scales.block
                else held
                for held, scales in zip(
                    scale_tensors, fact.format.scheme.scale_tensors, strict=True
                )
            ),
        )

    format = regrouped(fact.format, shape, fact.format._scale_rows(fact.shape, rows))
    return packed(BlockQuantFact(format, shape), tensor.device, band_of, tuple(axes), tensor._order)


def _split_key(tensor: TensorBase, key: Any) -> tuple[tuple, slice]:
    """The key with the blocked axis left whole, and the slice that it asked of that axis."""
    parts = [_as_index(part) for part in (key if isinstance(key, tuple) else (key,))]
    spans = [_axes_taken(part) for part in parts]
    axis, rest = 0, tensor.ndim - sum(spans)
    if rest < 0:
        raise IndexError(f"Got {sum(spans)} indices for a tensor of shape {tensor.shape}.")
    for place, (part, span) in enumerate(zip(parts, spans, strict=True)):
        if axis <= tensor._blocked_axis < axis + span:
            if not isinstance(part, slice):
                raise IndexError(
                    f"Axis {tensor._blocked_axis} of shape {tensor.shape} is packed in "
                    f"{tensor.format} blocks, so it takes only slices. To pick single values, "
                    "index the other axes, then dequantize."
                )
            return (*parts[:place], slice(None), *parts[place + 1 :]), part
        axis += rest if part is ... else span
    return tuple(parts), slice(None)


def _as_index(part: Any) -> Any:
    if host_arrays.is_torch(part):
        return part.cpu().numpy()
    if host_arrays.is_on_gpu(part):
        return part.get() if hasattr(part, "get") else part.copy_to_host()  # CuPy's, or Numba's
    return np.asarray(part) if isinstance(part, list | tuple) and len(part) else part


def _axes_taken(part: Any) -> int:
    if part is None or part is ... or isinstance(part, bool | np.bool_):
        return 0
    return part.ndim if isinstance(part, np.ndarray) and part.dtype == bool else 1


def block_length(format: Format) -> int:
    """The columns that must stay together."""
    return format.layout.values if format.layout else superblock_length(format.scheme) or 1


def _whole_blocks(fact: BlockQuantFact, cut: slice) -> range:
    columns, block = range(fact.k)[cut], block_length(fact.format)
    if not columns:
        return range(0)
    if columns.step != 1:
        raise ValueError(
            f"A slice of the packed axis takes no step, but got {cut}. Dequantize first."
        )
    if columns.start % block or (columns.stop % block and columns.stop < fact.k):
        raise ValueError(
            f"A slice of the packed axis must keep {fact.format}'s blocks of {block} whole, "
            f"but got {columns}. Use multiples of {block}, or dequantize first."
        )
    return columns


def regrouped(format: Format, shape: tuple[int, ...], origins: np.ndarray) -> Format:
    """`format`, or its twin with scales for each row if rows that must share scales do not.

    `origins` says, for each new row, which old row of scales it has.
    """
    if format.block != "tensor" and not isinstance(format.block, tuple):
        return format
    is_foreign = np.diff(origins) != 0
    if not (is_foreign & (np.diff(format._scale_rows(shape, np.arange(len(origins)))) == 0)).any():
        return format
    return Format(
        format.value,
        format.block[1] if isinstance(format.block, tuple) else "row",
        format.scale,
        tensor_scale=format.tensor_scale,
        zero_point=format.zero_point,
        offset=format.offset,
        codebook=format.codebook,
    )
