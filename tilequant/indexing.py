"""New tensors from the rows and blocks of old ones. Codes and scales move; nothing is rounded."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from tilequant_kernels.encode.recipes import outer_block
from tilequant_kernels.storage import Band

from . import arrays
from .facts import BlockQuantFact
from .format import Format
from .tensor import QuantizedTensor, assemble


def select(tensor: QuantizedTensor, key: Any) -> QuantizedTensor:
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
        codes, grids = tensor._storage.read(rows[band])
        return Band(
            codes[:, columns.start : columns.stop],
            tuple(
                held[:, columns.start // grid.block :][:, : grid.width(len(columns))]
                if grid.block
                else held
                for held, grid in zip(grids, fact.format.scheme.grids, strict=True)
            ),
        )

    format = regrouped(fact.format, shape, fact.format._grid_rows(fact.shape, rows))
    return assemble(
        BlockQuantFact(format, shape), tensor.device, band_of, tuple(axes), tensor._order
    )


def _split_key(tensor: QuantizedTensor, key: Any) -> tuple[tuple, slice]:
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
    if arrays.is_torch(part):
        return part.cpu().numpy()
    if arrays.is_on_gpu(part):
        return part.get() if hasattr(part, "get") else part.copy_to_host()  # CuPy's, or Numba's
    return np.asarray(part) if isinstance(part, list | tuple) and len(part) else part


def _axes_taken(part: Any) -> int:
    if part is None or part is ... or isinstance(part, bool | np.bool_):
        return 0
    return part.ndim if isinstance(part, np.ndarray) and part.dtype == bool else 1


def _block_length(format: Format) -> int:
    """The columns that must stay together."""
    return format.layout.values if format.layout else outer_block(format.scheme) or 1


def _whole_blocks(fact: BlockQuantFact, cut: slice) -> range:
    columns, block = range(fact.k)[cut], _block_length(fact.format)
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
    if not (is_foreign & (np.diff(format._grid_rows(shape, np.arange(len(origins)))) == 0)).any():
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


def concatenate(tensors: Iterable[QuantizedTensor], axis: int = 0) -> QuantizedTensor:
    """Join tensors of one format and device along `axis`, without loss, or refuse.

    Rows keep their own tensor scales. Where joined rows cannot share a tile's scale, the result
    has the same format but with scales for each row.

    >>> w = tq.quantize(np.ones((2, 32)), "nvfp4")
    >>> tq.concatenate([w, w]).shape, tq.concatenate([w, w], axis=1).shape
    ((4, 32), (2, 64))
    """
    pieces = list(tensors)
    stored_axis = _joined_axis(pieces, axis)
    first, shape = pieces[0], list(pieces[0].fact.shape)
    shape[stored_axis] = sum(piece.fact.shape[stored_axis] for piece in pieces)
    for piece in pieces:
        if stored_axis == first.ndim - 1 or not np.array_equal(piece._order, first._order):  # type: ignore[arg-type]
            piece._require_runs("concatenate")
            first._require_runs("concatenate")
    if stored_axis == first.ndim - 1:
        fact = BlockQuantFact(first.format, shape)
        return assemble(fact, first.device, lambda rows: _side_by_side(pieces, rows), first._axes)

    def interleaved(per_piece: Iterable[np.ndarray]) -> np.ndarray:
        shaped = (
            a.reshape(piece.fact.shape[:-1]) for a, piece in zip(per_piece, pieces, strict=True)
        )
        return np.concatenate(list(shaped), stored_axis).reshape(-1)

    owners = interleaved(np.full(piece.fact.m, number) for number, piece in enumerate(pieces))
    rows = interleaved(np.arange(piece.fact.m) for piece in pieces)
    cells = interleaved(p.format._grid_rows(p.fact.shape, np.arange(p.fact.m)) for p in pieces)

    def band_of(band: slice) -> Band:
        present = np.unique(owners[band])
        read = [pieces[owner]._storage.read(rows[band][owners[band] == owner]) for owner in present]
        order = np.argsort(np.argsort(owners[band], kind="stable"))
        columns = zip(*((piece.codes, *piece.grids) for piece in read), strict=True)
        codes, *grids = (np.concatenate(column)[order] for column in columns)
        return Band(codes, tuple(grids))

    format = regrouped(first.format, tuple(shape), cells * len(pieces) + owners)
    return assemble(BlockQuantFact(format, shape), first.device, band_of, first._axes, first._order)


def _joined_axis(pieces: list[QuantizedTensor], axis: int) -> int:
    """Check that the pieces fit together, and give `axis` in the stored order."""
    if not pieces:
        raise ValueError("concatenate: needs at least one tensor.")
    if strangers := [piece for piece in pieces if not isinstance(piece, QuantizedTensor)]:
        raise TypeError(
            f"concatenate: joins QuantizedTensors, but got {type(strangers[0]).__name__}. "
            "Quantize it first."
        )
    first, axis = pieces[0], operator.index(axis)
    if not -first.ndim <= axis < first.ndim:
        raise ValueError(f"concatenate: shape {first.shape} has no axis {axis}.")

    def traits(piece: QuantizedTensor) -> tuple:
        others = [size for at, size in enumerate(piece.shape) if at != axis % first.ndim]
        return piece.format, piece.device, piece._axes, others

    for piece in pieces:
        if traits(piece) != traits(first):
            raise ValueError(
                f"concatenate: {first} and {piece} must agree in format, device, transposition "
                f"and every axis but {axis}."
            )
    return first._axes[axis] if first._axes[axis] < first.ndim - 1 else _last_axis(pieces)


def _last_axis(pieces: list[QuantizedTensor]) -> int:
    block = _block_length(pieces[0].format)
    for piece in [piece for piece in pieces if piece.fact.k][:-1]:
        if piece.fact.k % block:
            raise ValueError(
                f"concatenate: rows of {piece.fact.k} end in a short block, which cannot be "
                f"followed by another. Use multiples of {block}, or dequantize first."
            )
    return pieces[0].ndim - 1


def _side_by_side(pieces: list[QuantizedTensor], rows: slice) -> Band:
    read = [piece._read(rows) for piece in pieces if piece.fact.k] or [pieces[0]._read(rows)]
    grids = []
    for position, grid in enumerate(pieces[0].format.scheme.grids):
        held = [band.grids[position] for band in read]
        if grid.block is None and any((other != held[0]).any() for other in held):
            raise ValueError(
                f"concatenate: {pieces[0].format} has a scale that spans each row, and these "
                "tensors differ in it. Join them along another axis, or dequantize first."
            )
        grids.append(np.hstack(held) if grid.block else held[0])
    return Band(np.hstack([band.codes for band in read]), tuple(grids))
