"""`concatenate`: joins tensors. Codes and scales move; nothing is rounded."""

import operator
from collections.abc import Iterable

import numpy as np

from tilequant.core.buffer_base import advice_for
from tilequant.core.facts import BlockQuantFact
from tilequant.core.indexing import block_length, regrouped
from tilequant.tensor import QuantizedTensor, assemble
from tilequant_kernels.storage.base import Band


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
    cells = interleaved(p.format._scale_rows(p.fact.shape, np.arange(p.fact.m)) for p in pieces)

    def band_of(band: slice) -> Band:
        present = np.unique(owners[band])
        read = [pieces[owner]._storage.read(rows[band][owners[band] == owner]) for owner in present]
        order = np.argsort(np.argsort(owners[band], kind="stable"))
        columns = zip(*((piece.codes, *piece.scale_tensors) for piece in read), strict=True)
        codes, *scale_tensors = (np.concatenate(column)[order] for column in columns)
        return Band(codes, tuple(scale_tensors))

    format = regrouped(first.format, tuple(shape), cells * len(pieces) + owners)
    return assemble(BlockQuantFact(format, shape), first.device, band_of, first._axes, first._order)


def _joined_axis(pieces: list[QuantizedTensor], axis: int) -> int:
    """Check that the pieces fit together, and give `axis` in the stored order."""
    if not pieces:
        raise ValueError("concatenate: needs at least one tensor.")
    if strangers := [piece for piece in pieces if not isinstance(piece, QuantizedTensor)]:
        raise TypeError(
            f"concatenate: joins QuantizedTensors, but got {type(strangers[0]).__name__}. "
            + advice_for(strangers[0], "Quantize it first.")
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
    block = block_length(pieces[0].format)
    for piece in [piece for piece in pieces if piece.fact.k][:-1]:
        if piece.fact.k % block:
            raise ValueError(
                f"concatenate: rows of {piece.fact.k} end in a short block, which cannot be "
                f"followed by another. Use multiples of {block}, or dequantize first."
            )
    return pieces[0].ndim - 1


def _side_by_side(pieces: list[QuantizedTensor], rows: slice) -> Band:
    read = [piece._read(rows) for piece in pieces if piece.fact.k] or [pieces[0]._read(rows)]
    scale_tensors = []
    for position, scales in enumerate(pieces[0].format.scheme.scale_tensors):
        held = [band.scale_tensors[position] for band in read]
        if scales.block is None and any((other != held[0]).any() for other in held):
            raise ValueError(
                f"concatenate: {pieces[0].format} has a scale that spans each row, and these "
                "tensors differ in it. Join them along another axis, or dequantize first."
            )
        scale_tensors.append(np.hstack(held) if scales.block else held[0])
    return Band(np.hstack([band.codes for band in read]), tuple(scale_tensors))
