"""`Linear`, `Embedding` and `Conv2d`. Gradients reach the input and the bias, not the weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from tilequant.ops.dispatch import checked_options
from tilequant.ops.spatial import per_axis
from tilequant.tensor import QuantizedTensor

from . import ops
from .functions import autocast, is_traced, times
from .module import QuantizedModule
from .packed import PackedTensor

_PADDING_MODES = "zeros", "reflect", "replicate", "circular"


def _require_tensor(layer: QuantizedModule, x: object) -> None:
    if not isinstance(x, (Tensor, torch.fx.Proxy)):
        name, given = type(layer).__name__, type(x).__name__
        raise TypeError(f"{name}: the input must be a torch tensor, but got {given}.")


def _as_input(x: Tensor) -> Tensor:
    if forward_ad.unpack_dual(x).tangent is not None:
        raise NotImplementedError("Quantized layers have no forward-mode gradient. Use backward().")
    return autocast(x)


class Linear(QuantizedModule, nn.Linear):
    """`x @ weight.T + bias`, from (..., K) to (..., N), for a `weight` of shape (N, K).

    `activations` is as in `matmul`. It does not apply to the backward pass.

    >>> layer = tq.torch.Linear(tq.quantize(np.ones((2, 32)), "q4_0"))
    >>> layer(torch.ones(32))
    tensor([32., 32.])
    """

    axes = "N", "K"

    def __init__(
        self, weight: QuantizedTensor, bias: Any = None, *, activations: str | None = None
    ) -> None:
        super().__init__(weight, bias)
        self.activations = checked_options("Linear", activations, None).activations
        self.out_features, self.in_features = weight.shape

    def forward(self, x: Tensor) -> Tensor:
        _require_tensor(self, x)
        x, bias = _as_input(x), self.bias
        if is_traced(x):
            settings = self.out_features, self._is_view, self.activations
            return ops.product(x, self._key, bias, *settings)
        if type(w := self.weight) is not PackedTensor:  # `functional_call` can put floats here
            return nn.functional.linear(x, w, bias)
        return times(x, w, bias, True, self.activations)


class Embedding(QuantizedModule, nn.Embedding):
    """Decodes the rows of a `weight` of shape (V, D), from indices (...) to (..., D).

    The result has `dtype`, which follows `.to()`. An index out of range is refused on the CPU.
    On a GPU, where a check would stall the stream, it gives NaN.

    >>> table = tq.torch.Embedding(tq.quantize([[1.0, 2.0], [3.0, 4.0]], "mxfp4"))
    >>> table(torch.tensor([1]))
    tensor([[3., 4.]])
    """

    axes = "V", "D"
    max_norm, norm_type, scale_grad_by_freq, sparse = None, 2.0, False, False

    def __init__(self, weight: QuantizedTensor, *, dtype: torch.dtype | None = None) -> None:
        if dtype not in (None, torch.float16, torch.bfloat16, torch.float32, torch.float64):
            raise TypeError(f"Embedding: cannot decode to {dtype}. Use a float of 16 bits or more.")
        super().__init__(weight, None, dtype)
        self.num_embeddings, self.embedding_dim = weight.shape
        self.padding_idx: int | None = None  # models read it, though it affects only training

    def _require_fitting(self, w: Any) -> None:
        super()._require_fitting(w)
        w._require_stored_order("Embedding")

    def forward(self, indices: Tensor) -> Tensor:
        _require_tensor(self, indices)
        if is_traced(indices):
            return ops.rows(indices, self._key, self.embedding_dim, self.weight.dtype)
        if type(w := self.weight) is not PackedTensor:
            return nn.functional.embedding(indices, w)
        return ops.decoded_rows(w.stored, indices, w.dtype)


class Conv2d(QuantizedModule, nn.Conv2d):
    """As `torch.nn.Conv2d` with one group, from (B, C, H, W) to (B, O, H', W').

    `weight` is (O, height, width, C): PyTorch's, with axis 1 moved to the end. Input in the
    `channels_last` memory format saves two copies.

    >>> layer = tq.torch.Conv2d(tq.quantize(np.ones((8, 3, 3, 32)), "q8_0"), padding="same")
    >>> layer(torch.ones(1, 32, 5, 5)).shape
    torch.Size([1, 8, 5, 5])
    """

    axes = "O", "height", "width", "C"
    transposed, output_padding = False, (0, 0)

    def __init__(
        self,
        weight: QuantizedTensor,
        bias: Any = None,
        *,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] | str = 0,
        dilation: int | Sequence[int] = 1,
        padding_mode: str = "zeros",
    ) -> None:
        super().__init__(weight, bias)
        if padding_mode not in _PADDING_MODES:
            raise ValueError(f"Conv2d: padding_mode is one of {_PADDING_MODES}: {padding_mode!r}.")
        self.out_channels, self.in_channels, self.groups = weight.shape[0], weight.shape[-1], 1
        self.kernel_size, self.padding, self.padding_mode = weight.shape[1:3], padding, padding_mode
        self.stride = per_axis("Conv2d", "stride", stride, 2, least=1)
        self.dilation = per_axis("Conv2d", "dilation", dilation, 2, least=1)
        self._before, self._after = self._margins(padding)

    def _require_fitting(self, w: Any) -> None:
        super()._require_fitting(w)
        w._require_stored_order("Conv2d")

    def _margins(self, padding: Any) -> tuple[list[int], list[int]]:
        if padding != "same":
            even = list(per_axis("Conv2d", "padding", 0 if padding == "valid" else padding, 2, 0))
            return even, even
        if self.stride != (1, 1):
            raise ValueError(f"Conv2d: padding='same' needs a stride of 1, but got {self.stride}.")
        totals = [
            gap * (taps - 1) for gap, taps in zip(self.dilation, self.kernel_size, strict=True)
        ]
        return [total // 2 for total in totals], [total - total // 2 for total in totals]

    def forward(self, x: Tensor) -> Tensor:
        _require_tensor(self, x)
        if x.ndim not in (3, 4) or x.shape[-3] != self.in_channels:
            raise ValueError(
                f"Conv2d: x must be (B, {self.in_channels}, H, W), but has shape {tuple(x.shape)}."
            )
        if x.ndim == 3:
            return self.forward(x[None])[0]
        x, padding, is_planar = _as_input(x), self._before, x.is_contiguous()
        if self.padding_mode != "zeros" or self._before != self._after:
            (top, left), (bottom, right) = self._before, self._after
            mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
            x, padding = torch.nn.functional.pad(x, (left, right, top, bottom), mode), [0, 0]
        settings = self._shape, self.stride, padding, self.dilation
        key = self._key if is_traced(x) else self.weight.key
        y = ops.convolve(x.movedim(1, -1), key, self.bias, *settings).movedim(-1, 1)
        return y.contiguous() if is_planar else y
