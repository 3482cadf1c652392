"""ATen's operators that keep a `PackedTensor` packed. Autograd has already recorded them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilequant.create.concatenate import concatenate

from . import ops
from .functions import excerpt, holds_matrices, times
from .packed import OPERATORS, PackedTensor

aten = torch.ops.aten


def _handles(*operators: Any) -> Callable[[Any], Any]:
    def register(handler: Any) -> Any:
        OPERATORS.update(dict.fromkeys(operators, handler))
        return handler

    return register


@_handles(aten.detach.default, aten.alias.default)
def _alias(w: PackedTensor) -> Any:
    return w.data


@_handles(aten.clone.default, aten._to_copy.default)
def _copy(w: PackedTensor, *, device: Any = None, dtype: Any = None, **_: Any) -> Any:
    is_float = dtype is None or (dtype.is_floating_point and dtype.itemsize > 1)
    # Code that copies some rows, as peft does for new tokens, may mean to train them.
    return w.converted(device, dtype) if is_float and not w.form.is_excerpt else NotImplemented


@_handles(aten.copy_.default)
def _copy_into(w: Any, new: Any, non_blocking: bool = False) -> Any:
    if not (isinstance(w, PackedTensor) and isinstance(new, PackedTensor)):
        return NotImplemented
    if w.form.layout != new.form.layout or w.form.is_excerpt:
        return NotImplemented
    ops.attach(w.key, new.converted(w.key.device).stored)
    return w


@_handles(aten.permute.default)
def _permute(w: PackedTensor, order: list[int]) -> Any:
    is_valid = sorted(axis % w.ndim for axis in order) == [*range(w.ndim)]
    return w.permuted(order) if is_valid and not w.form.is_reshaped else NotImplemented


@_handles(aten.transpose.int, aten.t.default)
def _transpose(w: PackedTensor, first: int = 0, second: int = -1) -> Any:
    order = [*range(w.ndim)]
    order[first], order[second] = order[second], order[first]
    return _permute(w, order)


@_handles(aten.view.default, aten._unsafe_view.default, aten.expand.default)
def _same_shape(w: PackedTensor, shape: list[int], **_: Any) -> Any:
    """`matmul` spells a batched product with these."""
    return w.data if tuple(shape) == w.form.shape else NotImplemented


@_handles(aten.split.Tensor, aten.split_with_sizes.default)
def _split(w: PackedTensor, sizes: Any, axis: int = 0) -> Any:
    if w.form.is_filters:
        return NotImplemented
    parts, start, before = [], 0, (slice(None),) * (axis % w.ndim)
    for piece in torch.empty(w.form.shape[axis], 0, device="meta").split(sizes):
        parts.append(excerpt(w, (*before, slice(start, start := start + len(piece)))))
    return NotImplemented if any(part is NotImplemented for part in parts) else parts


@_handles(aten.cat.default)
def _cat(parts: list[Any], axis: int = 0) -> Any:
    if not all(_is_plain(part) for part in parts):
        return NotImplemented
    try:
        joined = concatenate([part.source for part in parts], axis)
    except ValueError:  # they differ in format, or a block would be cut
        return NotImplemented
    return PackedTensor.of(joined, parts[0].dtype, activations=parts[0].form.activations)


@_handles(aten.stack.default)
def _stack(parts: list[Any], axis: int = 0) -> Any:
    if axis or not all(_is_plain(part) for part in parts):
        return NotImplemented
    return _cat([excerpt(part, None) for part in parts])


def _is_plain(w: Any) -> bool:
    is_packed = isinstance(w, PackedTensor) and type(w.key) is Tensor
    return is_packed and not (w.form.is_filters or w.form.is_reshaped)


@_handles(aten.mm.default, aten.bmm.default)
def _product(a: Any, b: Any) -> Any:
    if holds_matrices(b, a.ndim) and not isinstance(a, PackedTensor):
        return times(a, b, None, False, b.form.activations)
    if holds_matrices(a, b.ndim) and not isinstance(b, PackedTensor):
        return times(b.mT, a, None, True, a.form.activations).mT.contiguous()
    return NotImplemented


@_handles(aten.mv.default)
def _times_vector(w: Any, x: Any) -> Any:
    if not holds_matrices(w) or isinstance(x, PackedTensor):
        return NotImplemented
    return times(x, w, None, True, w.form.activations)


@_handles(aten.addmm.default)
def _add_product(addend: Any, a: Any, b: Any, **factors: Any) -> Any:
    product = NotImplemented if factors else _product(a, b)
    return product if product is NotImplemented else product.add_(addend)


@_handles(aten.embedding.default)
def _embedding(w: Any, indices: Tensor, *_: Any) -> Any:
    if not holds_matrices(w) or w.form.axes != (0, 1) or w.form.is_reordered:
        return NotImplemented
    return ops.rows(indices, w.key, w.form.shape[1], w.dtype)


@_handles(aten.convolution.default)
def _convolution(x: Tensor, w: Any, bias: Any, *settings: Any) -> Any:
    stride, padding, dilation, is_transposed, _, groups = settings
    if not isinstance(w, PackedTensor) or is_transposed or groups != 1 or w.form.is_reordered:
        return NotImplemented
    if w.form.axes != (0, x.ndim - 1, *range(1, x.ndim - 1)):
        return NotImplemented
    steps = ([*step] * ((x.ndim - 2) // len(step)) for step in (stride, padding, dilation))
    y = ops.convolve(x.movedim(1, -1), w.key, bias, w.form.stored_shape, *steps)
    return y.movedim(-1, 1).contiguous()
