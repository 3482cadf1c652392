"""torch's Python functions that keep a `PackedTensor` packed, without a trip through ATen."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tilequant.ops.matmul import matmul
from tilequant.tensor import assemble

from . import ops
from .packed import FUNCTIONS, PackedTensor


def is_traced(x: Any) -> bool:
    return torch.compiler.is_compiling() or isinstance(x, torch.fx.Proxy) or torch.jit.is_tracing()


def is_unwatched(x: Tensor, bias: Tensor | None = None) -> bool:
    """Whether nothing records this call. The operators cost more than a small product."""
    if type(x) is not Tensor or is_traced(x):
        return False
    return not (torch.is_grad_enabled() and (x.requires_grad or bias is not None))


def autocast(x: Tensor) -> Tensor:
    device = "cuda" if x.is_cuda else "cpu"
    is_cast = torch.is_autocast_enabled(device) and x.is_floating_point()
    return x.to(torch.get_autocast_dtype(device)) if is_cast and x.itemsize < 8 else x


def holds_matrices(w: Any, ndim: int = 2) -> bool:
    """Whether it is a packed matrix or stack, with its last two axes stored last."""
    if not isinstance(w, PackedTensor) or not len(w.form.shape) == len(w.form.axes) == ndim:
        return False
    return min(w.form.axes[-2:]) == ndim - 2


def times(
    x: Tensor, w: PackedTensor, bias: Tensor | None, transposes: bool, activations: str | None
) -> Tensor:
    """`x @ w + bias`, or if it `transposes`, `x @ w.mT + bias`."""
    outputs, sums_rows = w.form.product(transposes)
    if is_unwatched(x, bias) and x.itemsize < 8 and len(w.form.axes) == 2:
        return matmul(x, w.stored if sums_rows else w.stored.T, bias=bias, activations=activations)
    return ops.product(x, w.key, bias, outputs, sums_rows, activations)


def _linear(input: Tensor, weight: Any, bias: Tensor | None = None) -> Any:
    if not holds_matrices(weight) or isinstance(input, PackedTensor) or not _is_row(bias):
        return NotImplemented
    return times(autocast(input), weight, bias, True, weight.form.activations)


def _addmm(input: Tensor, mat1: Tensor, mat2: Any, *others: Any, **options: Any) -> Any:
    if others or options or not holds_matrices(mat2) or input.shape != mat2.form.shape[1:]:
        return NotImplemented
    return _matmul(mat1, mat2, bias=input)


def _matmul(input: Tensor, other: Any, *, out: Any = None, bias: Tensor | None = None) -> Any:
    if out is not None or not holds_matrices(other) or isinstance(input, PackedTensor):
        return NotImplemented
    return times(autocast(input), other, bias, False, other.form.activations)


def _is_row(bias: Tensor | None) -> bool:
    return bias is None or (bias.ndim == 1 and len(bias) > 1)


def _attention(query: Tensor, key: Tensor, value: Tensor, *others: Any, **options: Any) -> Any:
    """For a strided input, torch would expand the weights to a batch, which decodes them."""
    q = query.contiguous()
    k = q if key is query else key.contiguous()
    v = k if value is key else value.contiguous()
    return functional.multi_head_attention_forward(q, k, v, *others, **options)


def excerpt(w: PackedTensor, key: Any) -> Any:
    """`w[key]`, packed. NotImplemented if that would cut a block."""
    if w.form.is_reshaped or type(w.key) is not Tensor:
        return NotImplemented
    try:
        part = _reordered(w, key[1]) if _permutes_columns(w, key) else w.source[key]
    except (IndexError, ValueError):  # if it is a mistake, torch will say so
        return NotImplemented
    if w.form.is_filters:
        return part
    return PackedTensor.of(part, w.dtype, activations=w.form.activations, is_excerpt=True)


def _permutes_columns(w: PackedTensor, key: Any) -> bool:
    match key:
        case (slice(start=None, stop=None, step=None), Tensor() as order) if w._axes == (0, 1):
            return np.array_equal(np.sort(order.cpu().numpy()), np.arange(w.shape[1]))
    return False


def _reordered(w: PackedTensor, order: Tensor) -> Any:
    places = np.argsort(order.cpu().numpy())
    places = places if w._order is None else places[w._order]
    return assemble(w.fact, w.stored.device, w.stored._read, order=places)


def _getitem(w: Any, key: Any) -> Any:
    if not isinstance(w, PackedTensor) or is_traced(w):
        return NotImplemented
    return excerpt(w, key.cpu().numpy() if isinstance(key, Tensor) else key)


def _setitem(w: Any, key: Any, new: Any) -> Any:
    if not isinstance(w, PackedTensor):
        return NotImplemented
    values = w.decoded(torch.float32)
    values[key] = new.to(values.dtype) if isinstance(new, Tensor) else new
    return w.write(values.detach())


def _fill_diagonal(w: PackedTensor, *others: Any, **options: Any) -> Any:
    """torch would write to a view."""
    w.write(w.decoded(torch.float32).fill_diagonal_(*others, **options))
    return w


FUNCTIONS[Tensor.fill_diagonal_] = _fill_diagonal
FUNCTIONS[functional.linear] = _linear
FUNCTIONS[functional.multi_head_attention_forward] = _attention
FUNCTIONS[torch.addmm] = _addmm
FUNCTIONS.update(dict.fromkeys([torch.matmul, Tensor.matmul, Tensor.__matmul__], _matmul))
FUNCTIONS[Tensor.__getitem__], FUNCTIONS[Tensor.__setitem__] = _getitem, _setitem
FUNCTIONS[Tensor.numpy] = lambda w, force=False: w.decoded().numpy(force=force)
FUNCTIONS[Tensor.tolist] = lambda w: w.decoded().tolist()
