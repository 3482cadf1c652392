"""Sums of products over labelled axes, as in `einsum`, with the largest tensor left packed.

One that is a matrix product runs the tuned kernels. Any other decodes a band of rows at a time.
"""

from math import prod
from typing import Any, NamedTuple

import numpy as np

from tilequant.core.indexing import reshaped
from tilequant.core.tensor_base import TensorBase
from tilequant.ops.shapes import MOST_BATCH_AXES

from . import decoding, products

Labels = list[int]


class Term(NamedTuple):
    array: Any
    labels: Labels

    @property
    def is_packed(self) -> bool:
        return isinstance(self.array, TensorBase)

    def as_stored(self) -> "Term":
        """A packed one with its axes in their stored order, so that blocks run along the last."""
        if not self.is_packed:
            return self
        w, axes = self.array, self.array._axes
        stored = type(w)(w._fact, w._handle, tuple(range(w.ndim)))
        return Term(stored, [self.labels[axes.index(axis)] for axis in range(w.ndim)])


def contract(op: str, terms: list[Term], output: Labels, dtype: np.dtype) -> Any:
    """An array, or NotImplemented if the tensor is empty, not summed, or read on a diagonal."""
    sizes = _sizes(op, terms)
    terms = [term.as_stored() for term in terms]
    w = max((term for term in terms if term.is_packed), key=lambda term: prod(term.array.shape))
    if not all(sizes.values()) or len({*w.labels}) < len(w.labels) or {*w.labels} <= {*output}:
        return NotImplemented
    others = [_beside(w, term) for term in terms if term is not w]
    result = _as_product(w, others[0], output, dtype) if len(others) == 1 else None
    return _by_bands(w, others, output, sizes, dtype) if result is None else result


def _sizes(op: str, terms: list[Term]) -> dict[int, int]:
    sizes: dict[int, int] = {}
    for array, labels in terms:
        for label, size in zip(labels, array.shape, strict=True):
            if sizes.setdefault(label, size) == 1:
                sizes[label] = size
            elif size not in (1, sizes[label]):
                shapes = " and ".join(str(term.array.shape) for term in terms)
                raise ValueError(
                    f"{op}: shapes {shapes} do not match: an axis of {sizes[label]} meets one of "
                    f"{size}. Weights are (N, K)."
                )
    return sizes


def _beside(w: Term, other: Term) -> Term:
    """Another tensor stays packed only if its rows are those of `w`, and so are cut alike."""
    if not other.is_packed:
        return other
    same_rows = other.labels[:-1] == w.labels[:-1] and other.array.shape[:-1] == w.array.shape[:-1]
    if same_rows and other.labels[-1] not in w.labels[:-1]:
        return other
    return Term(np.asarray(other.array), other.labels)


def _as_product(w: Term, x: Term, output: Labels, dtype: np.dtype) -> np.ndarray | None:
    """As `x @ w.mT` or `x @ w`, where leading axes of `w` are a batch. None if it is neither."""
    ours, theirs = (dict(zip(one.labels, one.array.shape, strict=True)) for one in (w, x))
    shared = [label for label in w.labels if label in theirs]
    is_plain = len(theirs) == len(x.labels) and all(ours[one] == theirs[one] for one in shared)
    if x.is_packed or dtype not in products.DTYPES or not is_plain:
        return None
    batch = [label for label in shared if label in output]
    summed = [label for label in shared if label not in output]
    kept = [label for label in w.labels if label not in theirs]
    free = [label for label in x.labels if label not in ours]
    is_along = w.labels == batch + kept + summed and len(summed) == 1 and bool(kept or not batch)
    is_across = w.labels == batch + summed + kept and len(kept) == 1 and bool(summed)
    if not (is_along or is_across) or {*kept, *free} - {*output} or len(batch) > MOST_BATCH_AXES:
        return None

    sizes, matrices = ours | theirs, w.array
    stack = [sizes[label] for label in batch]
    if matrices.ndim > len(batch) + 2:
        matrices = reshaped(matrices, (*stack, -1, matrices.shape[-1]))
    if is_along and kept:
        *outer, rows, columns = matrices._axes
        matrices = TensorBase(matrices._fact, matrices._handle, (*outer, columns, rows))
    floats = x.array.transpose([x.labels.index(label) for label in batch + free + summed])
    floats = floats.reshape(*stack, -1, prod(sizes[label] for label in summed))
    labels = batch + free + kept
    result = products.product(floats, matrices, dtype).reshape([sizes[one] for one in labels])
    return result.transpose([labels.index(label) for label in output])


def _by_bands(
    w: Term, others: list[Term], output: Labels, sizes: dict[int, int], dtype: np.dtype
) -> np.ndarray:
    result, terms = np.zeros([sizes[label] for label in output], dtype), [w, *others]
    tensors = {term.array._handle: term.array for term in terms if term.is_packed}
    is_worth_planning = len(sizes) > len(w.labels)  # then a band's sum may be one for the BLAS
    for box in decoding.boxes(w.array):
        # An axis of length 1 broadcasts, so it is not cut, and does not cut the others.
        pieces = zip(w.labels, box, w.array.shape, strict=False)
        cuts = {label: part for label, part, size in pieces if size > 1}
        bands = {handle: decoding.decoded(one, box) for handle, one in tensors.items()}
        arguments: list[Any] = []
        for term in terms:
            part = bands[term.array._handle] if term.is_packed else _cut(term, cuts)
            arguments += part.astype(dtype, copy=False), term.labels
        _cut(Term(result, output), cuts)[...] += np.einsum(
            *arguments, output, optimize=is_worth_planning
        )
    return result


def _cut(term: Term, cuts: dict[int, slice]) -> np.ndarray:
    axes, whole = zip(term.labels, term.array.shape, strict=True), slice(None)
    return term.array[*(cuts.get(label, whole) if size > 1 else whole for label, size in axes), ...]
