"""The products as torch operators, which autograd and `torch.compile` can see.

Operators take only tensors and numbers. So they are given a *key*: a tensor of one element, whose
storage carries the weights, with their axes as stored. Being an input, it lets like layers share
compiled code, and keeps the weights alive until a backward pass is done with them.
"""

from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tilequant.interop import gpu_arrays
from tilequant.ops.conv import conv
from tilequant.ops.grouped import routed_matmul
from tilequant.ops.matmul import matmul
from tilequant.tensor import QuantizedTensor
from tilequant_kernels.storage.conv_weights import matrix_in


def key_of(weights: QuantizedTensor) -> Tensor:
    with torch.inference_mode(False):  # autograd cannot save an inference tensor
        key = torch.zeros(1, dtype=torch.uint8, device=weights.device)
    attach(key, weights)
    return key


def attach(key: Tensor, weights: QuantizedTensor) -> None:
    key.untyped_storage().quantized_weights = weights


def weights_of(key: Tensor) -> QuantizedTensor:
    if (weights := getattr(key.untyped_storage(), "quantized_weights", None)) is None:
        raise RuntimeError(
            "A quantized layer's buffer was replaced, which a compiled model cannot follow. Move "
            "the layer with .to()."
        )
    return weights


@torch.library.custom_op("tilequant::decoded", mutates_args=())
def decoded(key: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    return torch.as_tensor(weights_of(key).dequantize(), device=key.device).to(dtype)


@decoded.register_fake
def _decoded_shape(key: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    return key.new_empty(shape, dtype=dtype)


@torch.library.custom_op("tilequant::product", mutates_args=())
def product(
    x: Tensor,
    key: Tensor,
    bias: Tensor | None,
    outputs: int,
    transposed: bool,
    activations: str | None,
) -> Tensor:
    """`x @ w.mT + bias`, or if `transposed`, `x @ w + bias`."""
    w, bias = weights_of(key), None if bias is None else bias.detach()
    y = matmul(x.detach(), w if transposed else w.mT, bias=bias, activations=activations)
    return y.to(x.dtype)


@product.register_fake
def _product_shape(x: Tensor, key: Tensor, bias: Any, outputs: int, *_: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], outputs))


def _keep_key(ctx: Any, inputs: tuple, output: Tensor) -> None:
    """Not by `save_for_backward`, whose hooks may copy the key, and so lose the weights."""
    x, key, _, *ctx.settings = inputs
    # A key of its own keeps these weights, whatever is written before the backward pass.
    ctx.key = key_of(weights_of(key)) if type(key) is Tensor else key
    ctx.shape = x.shape


def _bias_gradient(ctx: Any, grad: Tensor) -> Tensor | None:
    return grad.reshape(-1, grad.shape[-1]).sum(0) if ctx.needs_input_grad[2] else None


def _product_backward(ctx: Any, grad: Tensor) -> tuple:
    key, (_, transposed, _), of_x = ctx.key, ctx.settings, None
    if ctx.needs_input_grad[0]:
        of_x = product(grad, key, None, ctx.shape[-1], not transposed, None)
    return of_x, None, _bias_gradient(ctx, grad), None, None, None


product.register_autograd(_product_backward, setup_context=_keep_key)


@torch.library.custom_op("tilequant::routed", mutates_args=())
def routed(
    x: Tensor, key: Tensor, routes: Tensor, outputs: int, transposed: bool, activations: str | None
) -> Tensor:
    """As `product`, with the matrix of a stack that each route names."""
    w = weights_of(key)
    y = routed_matmul(x.detach(), w if transposed else w.mT, routes, activations=activations)
    return y.to(x.dtype)


@routed.register_fake
def _routed_shape(x: Tensor, key: Tensor, routes: Tensor, outputs: int, *_: Any) -> Tensor:
    return x.new_empty((*routes.shape, outputs))


def _keep_routes(ctx: Any, inputs: tuple, output: Tensor) -> None:
    _keep_key(ctx, inputs, output)
    ctx.save_for_backward(inputs[2])


def _routed_backward(ctx: Any, grad: Tensor) -> tuple:
    (routes,), (_, transposed, _) = ctx.saved_tensors, ctx.settings
    of_slots = routed(grad, ctx.key, routes, ctx.shape[-1], not transposed, None)
    return of_slots if len(ctx.shape) == 3 else of_slots.sum(1), None, None, None, None, None


routed.register_autograd(_routed_backward, setup_context=_keep_routes)


@torch.library.custom_op("tilequant::rows", mutates_args=())
def rows(indices: Tensor, key: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    return decoded_rows(weights_of(key), indices, dtype)


@rows.register_fake
def _rows_shape(indices: Tensor, key: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    return indices.new_empty((*indices.shape, width), dtype=dtype)


def decoded_rows(w: QuantizedTensor, indices: Tensor, dtype: torch.dtype, taps: int = 1) -> Tensor:
    """On a GPU it does not wait, and a missing row gives NaN. Each `taps` rows count as one."""
    if indices.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"Embedding: indices must be int64 or int32, but are {indices.dtype}.")
    if str(indices.device) != w.device:
        raise ValueError(f"Embedding: indices are on {indices.device}, but weights on {w.device}.")
    matrix, flat = matrix_in(w._handle.laid_out(taps)), indices.reshape(-1).long().contiguous()
    shape = *indices.shape, matrix.columns
    if indices.is_cuda:
        out, library = indices.new_empty(shape, dtype=dtype), gpu_arrays.library_of(indices)
        wanted = library.view("Embedding", "indices", flat, integers=True)
        matrix.pick(wanted, library.view("Embedding", "the result", out), library.stream(out) or 0)
        return out
    wanted, values = flat.numpy().copy(), np.empty(shape, np.float32)
    if (strays := wanted[(wanted < 0) | (wanted >= matrix.rows)]).size:
        raise IndexError(f"Embedding: got index {strays[0]}, but there are {matrix.rows} rows.")
    matrix.pick(wanted, values)
    return torch.from_numpy(values).to(dtype)


@torch.library.custom_op("tilequant::convolve", mutates_args=())
def convolve(
    x: Tensor,
    key: Tensor,
    bias: Tensor | None,
    shape: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
) -> Tensor:
    """`conv` with filters of `shape`. Channels are last, in `x` too."""
    settings: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation}
    bias = None if bias is None else bias.detach()
    return conv(x.detach(), weights_of(key), bias=bias, **settings).to(x.dtype)


@convolve.register_fake
def _convolved_shape(x: Tensor, key: Tensor, bias: Any, shape: list[int], *steps: Any) -> Tensor:
    spatial = (
        (size + 2 * margin - gap * (taps - 1) - 1) // step + 1
        for size, taps, step, margin, gap in zip(x.shape[1:-1], shape[1:-1], *steps, strict=True)
    )
    return x.new_empty((x.shape[0], *spatial, shape[0]))


@torch.library.custom_op("tilequant::filters", mutates_args=())
def _filters(key: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    """Decoded from the layout that the convolution reads, whose channels are padded."""
    every = torch.arange(shape[0], device=key.device)
    padded = decoded_rows(weights_of(key), every, dtype, prod(shape[1:-1]))
    return padded.view(*shape[:-1], -1)[..., : shape[-1]].contiguous()


_filters.register_fake(_decoded_shape)


def _convolve_backward(ctx: Any, grad: Tensor) -> tuple:
    key, (shape, *steps), of_x = ctx.key, ctx.settings, None
    if ctx.needs_input_grad[0]:
        filters, (batch, *spatial, channels) = _filters(key, shape, grad.dtype), ctx.shape
        of_x = torch.nn.grad.conv2d_input(
            (batch, channels, *spatial), filters.movedim(-1, 1), grad.movedim(-1, 1), *steps
        ).movedim(1, -1)
    return of_x, None, _bias_gradient(ctx, grad), None, None, None, None


convolve.register_autograd(_convolve_backward, setup_context=_keep_key)
