"""New tensors from the rows and blocks of old ones. Codes and scales move; nothing is rounded."""

import functools
import operator
from math import prod
from types import EllipsisType, NoneType
from typing import Any

import numpy as np

from tilequant.interop import dlpack, gpu_arrays, host_arrays
from tilequant_kernels.codec.encode.recipes import superblock_length
from tilequant_kernels.jit.compiler_thread import imported
from tilequant_kernels.jit.float_mode import in_default_mode
from tilequant_kernels.storage.base import Band
from tilequant_kernels.storage.conv_weights import StorageHandle
from tilequant_kernels.storage.views import View

from .facts import BlockQuantFact
from .format import Format
from .tensor_base import TensorBase, packed


def select(tensor: TensorBase, key: Any) -> TensorBase:
    """`tensor[key]`, by NumPy's rules."""
    if _is_lookup(tensor, key):
        return _looked_up(tensor, key)
    if ids := _ids_on_its_gpu(tensor, key):
        return _picked(tensor, key, ids)
    fact, (key, cut) = tensor.fact, _split_key(tensor, key)
    if range(fact.k)[cut] != range(fact.k):
        tensor._require_runs("A slice of the packed axis")
    columns = _whole_blocks(fact, cut)

    # Let NumPy check the key and place the axes, on arrays that take no memory. The blocked axis
    # of the result is the one whose length changes with the source's.
    narrow, wide = (_hollow(tensor, length)[key].shape for length in (1, 2))
    blocked = int(np.not_equal(narrow, wide).argmax())
    chosen = np.moveaxis(_row_numbers(tensor, key, narrow), blocked, -1)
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


@in_default_mode
def reshaped(tensor: TensorBase, extents: tuple) -> TensorBase:
    """`tensor.reshape(*extents)`. Rows keep their order, so they stay where they are."""
    fact = tensor.fact
    shape = np.broadcast_to(np.int8(0), tensor.shape).reshape(*extents).shape  # NumPy checks them
    if shape == tensor.shape:
        return tensor
    if tensor._axes != tuple(range(tensor.ndim)):
        raise ValueError(
            f"reshape: this is a transposed view, of shape {tensor.shape}. Reshape the tensor "
            "first, and transpose the result."
        )
    if shape[-1:] != (fact.k,) or prod(shape[:-1]) != fact.m:
        raise ValueError(
            f"reshape: blocks run along the last axis, so shape {fact.shape} must keep its "
            f"{fact.m} rows of {fact.k}, but got {shape}. To change that axis, dequantize first."
        )
    format = fact.format
    if format._block_spans_rows:
        format = regrouped(format, shape, format._scale_rows(fact.shape, np.arange(fact.m)))
    handle = StorageHandle(tensor._handle.laid_out().alias(), tensor._handle.order)
    return TensorBase(BlockQuantFact(format, shape), handle, tuple(range(len(shape))))


def _is_lookup(tensor: TensorBase, key: Any) -> bool:
    """Whether it is valid ids for a table of embeddings, which a model looks up for every token."""
    if type(key) is not np.ndarray or key.dtype.kind != "i" or tensor._axes != (0, 1):
        return False
    return key.size > 0 and key.min() >= 0 and key.max() < tensor._fact.shape[0]


@in_default_mode
def _looked_up(table: TensorBase, ids: np.ndarray) -> TensorBase:
    fact, rows = table.fact, ids.astype(np.int64).reshape(-1)
    shape = *ids.shape, fact.k
    format = regrouped(fact.format, shape, fact.format._scale_rows(fact.shape, rows))
    handle = StorageHandle(table._storage.gathered(rows), table._handle.order)
    return TensorBase(BlockQuantFact(format, shape), handle, tuple(range(len(shape))))


def _ids_on_its_gpu(table: TensorBase, key: Any) -> View | None:
    """Of a key that is int32 or int64 ids for a matrix, with up to four axes."""
    if not host_arrays.is_on_gpu(key) or table._axes != (0, 1) or table._handle.order:
        return None
    if not str(getattr(key, "dtype", "")).endswith(("int32", "int64")) or not all(table.shape):
        return None
    ids = gpu_arrays.library_of(key).view("Indexing", "the index", key, integers=True)
    is_plain = ids.dtype.kind == "i" and ids.size and len(ids.shape) <= 4
    return ids if is_plain and ids.device == table.device else None


def _picked(table: TensorBase, key: Any, ids: View) -> TensorBase:
    """The host never sees the ids, so any two rows may have different scales, if the table's do."""
    fact, shape = table.fact, (*ids.shape, table.fact.k)
    differ = fact.format._scale_rows(fact.shape, np.array([fact.m - 1])).any()
    format = regrouped(fact.format, shape, np.arange(ids.size) * differ)
    library = gpu_arrays.library_of(key)
    space_now = functools.partial(library.workspace, key)
    rows = imported("tilequant_kernels.cuda.storage.picked").PickedRows(
        table._handle, ids, space_now
    )
    library.release(key)
    return TensorBase(BlockQuantFact(format, shape), rows, tuple(range(len(shape))))


def _hollow(tensor: TensorBase, columns: int) -> np.ndarray:
    """An array of one repeated byte, shaped like `tensor` with rows of `columns`."""
    return np.broadcast_to(np.int8(0), (*tensor.fact.shape[:-1], columns)).transpose(tensor._axes)


def _row_numbers(tensor: TensorBase, key: tuple, result: tuple[int, ...]) -> np.ndarray:
    """The flat stored row of each place in the `result` of a valid key, with rows of one value.

    It is a sum with a term for each axis. Each term lists only the positions that the key picks
    from its axis, so the cost follows the size of the result, and not of the tensor.
    """
    parts, places = _by_axis(key, tensor.ndim)
    numbers, shape = np.zeros(result, np.int64), [*tensor.shape]
    shape[tensor._blocked_axis] = 1
    for axis, (place, stored) in enumerate(zip(places, tensor._axes, strict=True)):
        part, stride = parts[place], prod(tensor.fact.shape[stored + 1 : -1])
        if shape[axis] <= 1:
            continue
        if isinstance(part, int):
            numbers += part % shape[axis] * stride
            continue
        if isinstance(part, slice):
            picked, local = np.arange(*part.indices(shape[axis])), slice(None)
        else:
            picked = np.ravel(part).astype(np.int64) % shape[axis]
            local = np.arange(len(picked)).reshape(np.shape(part))  # type: ignore[assignment]
        before, after = shape[:axis], shape[axis + 1 :]
        term = (picked * stride).reshape(-1, *[1] * len(after))
        source = np.broadcast_to(term, (*before, len(picked), *after))
        numbers += source[(*parts[:place], local, *parts[place + 1 :])]
    return numbers


def _by_axis(key: tuple, ndim: int) -> tuple[list[Any], list[int]]:
    """An equivalent key with one slice or array of integers for each axis, and their places."""
    parts: list[Any] = []
    places: list[int] = []
    rest = ndim - sum(map(_axes_taken, key))
    if not any(part is ... for part in key):
        key = (*key, ...)
    for part in key:
        if _is_mask(part) and _axes_taken(part):
            spelt: list[Any] = [*np.nonzero(part)]
        elif part is ... and rest:
            spelt = [slice(None)] * rest
        elif _axes_taken(part):
            spelt = [part]
        else:  # even an empty `...` must stay, since NumPy treats the arrays around it as apart
            parts.append(part)
            continue
        places += range(len(parts), len(parts) + len(spelt))
        parts += spelt
    return parts, places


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
        if gpu_arrays.library_of(part).is_lent:
            view, _ = dlpack.borrowed("Indexing", "the index", part)
            return gpu_arrays.to_host(view, str(view.device), 0)
        return part.get() if hasattr(part, "get") else part.copy_to_host()  # CuPy's, or Numba's
    if isinstance(part, NoneType | EllipsisType | slice | int | np.generic | np.ndarray):
        return part
    if dlpack.device_of(part):  # such arrays have `__index__`, whatever their shape
        return host_arrays.as_numpy("Indexing", "the index", part)
    if hasattr(part, "__index__"):
        return operator.index(part)
    array = np.asarray(part)
    if array.dtype.kind in "biu":
        return array
    return part if array.size else array.astype(np.int64)  # NumPy will refuse it, unless empty


def _is_mask(part: Any) -> bool:
    return isinstance(part, np.ndarray) and part.dtype == bool


def _axes_taken(part: Any) -> int:
    if part is None or part is ... or isinstance(part, bool | np.bool_):
        return 0
    return part.ndim if _is_mask(part) else 1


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
    if not format._block_spans_rows:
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
