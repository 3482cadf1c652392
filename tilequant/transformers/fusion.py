"""Runs a decoder layer as fused products and `attention`. A call that these cannot serve goes to
the layer's own code.

Each product empties the processor's caches, so Python is slow here, and little is done twice.
"""

import ctypes
import sys
import weakref
from types import NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import DynamicCache, StaticCache

from tilequant.interop.torch_compat import children_of, has_global_hooks, has_hooks, parameters_of
from tilequant.ops.attention import attention
from tilequant.ops.matmul import matmul
from tilequant.torch.functions import is_unwatched
from tilequant.torch.layers import Linear
from tilequant.torch.packed import PackedTensor
from tilequant_kernels.planning.attention import LARGEST_HEAD

from . import known_layers
from .caches import buffers_in, updated

_OMP_PAUSE_SOFT = 1
_pause_openmp: Any = sys.platform == "linux" and getattr(
    ctypes.CDLL(None), "omp_pause_resource_all", 0
)


def fuse(layer: nn.Module) -> None:
    if known_layers.is_decoder_layer(layer) and "forward" not in vars(layer):
        layer.forward = FusedForward(layer)


class FusedForward:
    """Stands as one layer's `forward`. Pickles name it."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer = weakref.ref(layer)  # a cycle would keep a model until the collector ran
        self._seen: list[Any] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return FusedForward, (self._layer(),)

    def __call__(self, hidden_states: Tensor, *others: Any, **options: Any) -> Tensor:
        layer: Any = self._layer()
        if others or not _is_plain_inference(hidden_states) or not self._is_fusable(layer):
            return type(layer).forward(layer, hidden_states, *others, **options)
        if hidden_states.is_cpu:
            x = self._attended(hidden_states.numpy(), options)
        else:
            x = self._attended_on_gpu(hidden_states, options)
        if x is None:
            normalised = layer.input_layernorm(hidden_states)
            options.setdefault("attention_mask", None)
            x = _array_of(hidden_states + layer.self_attn(hidden_states=normalised, **options)[0])
        named = self._named
        norm, gate = _norm_of(named["post_attention_layernorm"]), _weights_of(named["gate_proj"])
        function = known_layers.FUNCTIONS[type(named["act_fn"])]
        inner = _product(named["up_proj"], x, norm=norm, gate=gate, function=function)
        y = _product(named["down_proj"], inner, residual=x)
        return torch.from_numpy(y) if hidden_states.is_cpu else y

    def is_usable(self) -> bool:
        layer: Any = self._layer()
        return self._is_fusable(layer) and self._head_norms is not None

    def _is_fusable(self, layer: nn.Module) -> bool:
        """An adapter, a hook or a patch can come at any moment."""
        own = children_of(layer)
        named = own | children_of(own["self_attn"]) | children_of(own["mlp"])
        parts = named.values()
        seen = [*parts, *[type(part).forward for part in parts], *known_layers.code_in(layer)]
        if seen != self._seen:
            self._has_mlp = known_layers.has_gated_mlp(layer)
            self._head_norms = known_layers.head_norms_of(layer)
            self._named, self._seen = named, seen
        if not self._has_mlp or parameters_of(named["gate_proj"])["bias"] is not None:
            return False
        return all(map(_is_untouched, parts)) and not has_global_hooks()

    def _attended(self, x: np.ndarray, options: dict[str, Any]) -> Any:
        """`x` plus its attention, or None. It rounds the cache, which `activations` must allow."""
        named, heads = self._named, self._named["self_attn"]
        if self._head_norms is None or named["k_proj"].activations != "int8":
            return None
        (batch, positions, _), size = x.shape, heads.head_dim
        if size % 32 or size > LARGEST_HEAD or not _is_causal_only(heads, options):
            return None
        shape = batch, named["k_proj"].out_features // size, size
        if (buffers := buffers_in(options.get("cache"), heads.layer_idx, shape)) is None:
            return None
        if heads.layer_idx == 0:
            _rest_torchs_threads()

        norm = _norm_of(named["input_layernorm"])
        q, k, v = (
            _product(named[name], x, norm=norm).reshape(batch, positions, -1, size)
            for name in ("q_proj", "k_proj", "v_proj")
        )
        for part, (weight, eps) in zip((q, k), map(_norm_of, self._head_norms), strict=False):
            part *= weight / np.sqrt(np.vecdot(part, part) / size + eps)[..., None]
        both = _turned(np.concatenate((q, k), 2), *options["position_embeddings"]).swapaxes(1, 2)
        new = both[:, q.shape[2] :], v.swapaxes(1, 2)
        y = attention(both[:, : q.shape[2]], *buffers, scale=heads.scaling, causal=True, append=new)
        return _product(named["o_proj"], y.swapaxes(1, 2).reshape(batch, positions, -1), residual=x)

    def _attended_on_gpu(self, x: Tensor, options: dict[str, Any]) -> Any:
        """For one position, in few launches. The cache stays transformers' own, in floats."""
        named, heads, (batch, positions, _) = self._named, self._named["self_attn"], x.shape
        if self._head_norms is None or positions > 1 or not _is_plain_sdpa(heads, options):
            return None
        if type(cache := options.get("cache")) not in (NoneType, DynamicCache, StaticCache):
            return None
        norm, size = _norm_of(named["input_layernorm"]), heads.head_dim
        widths = [named[name].out_features for name in ("q_proj", "k_proj")]
        both = x.new_empty(batch, 1, sum(widths))
        for name, out in zip(("q_proj", "k_proj"), both.split(widths, -1), strict=True):
            _product(named[name], x, norm=norm, out=out)
        v = _product(named["v_proj"], x, norm=norm).view(batch, -1, 1, size)
        both, counts = both.view(batch, -1, 1, size), [width // size for width in widths]
        for part, module in zip(both.split(counts, 1), self._head_norms, strict=False):
            weight, eps = _norm_of(module)
            part.copy_(functional.rms_norm(part, (size,), weight.to(x.dtype), eps))
        q, k = _turned_on_gpu(both, *options["position_embeddings"]).split(counts, 1)
        if cache is not None:
            k, v = updated(cache, k, v, heads.layer_idx)
        # The heads that share keys stand as their positions, so the cache is not repeated.
        q, mask = q.view(batch, counts[1], -1, size), options.get("attention_mask")
        y = functional.scaled_dot_product_attention(q, k, v, mask, scale=heads.scaling)
        return _product(named["o_proj"], y.reshape(batch, 1, -1), residual=x)


def _is_plain_inference(x: Tensor) -> bool:
    if not is_unwatched(x) or torch.is_grad_enabled() or x.ndim != 3 or not x.numel():
        return False
    if x.is_cuda:
        return x.itemsize < 8 and not torch.is_autocast_enabled("cuda")
    return x.is_cpu and x.dtype is torch.float32 and not torch.is_autocast_enabled("cpu")


def _is_untouched(part: nn.Module) -> bool:
    if type(part) is Linear and type(part.weight) is not PackedTensor:  # as `functional_call` can
        return False
    return not has_hooks(part) and "forward" not in part.__dict__


def _is_plain_sdpa(heads: nn.Module, options: dict[str, Any]) -> bool:
    """Whether it is torch's own attention, with one mask for all heads."""
    if heads.config._attn_implementation != "sdpa" or heads.training:
        return False
    mask = options.get("attention_mask")
    is_shared = mask is None or (mask.ndim == 4 and mask.shape[1] == 1)
    is_changed = options.get("softcap") is not None or options.get("position_bias") is not None
    return is_shared and not (is_changed or options.get("output_attentions"))


def _is_causal_only(heads: nn.Module, options: dict[str, Any]) -> bool:
    """transformers gives `sdpa` no mask when that would only be causal."""
    if options.get("attention_mask") is not None or not _is_plain_sdpa(heads, options):
        return False
    return heads.is_causal and options.get("is_causal") in (None, True)


def _rest_torchs_threads() -> None:
    """After choosing a token, they would spin on our threads' cores for milliseconds."""
    if _pause_openmp:
        _pause_openmp(_OMP_PAUSE_SOFT)


def _array_of(x: Tensor) -> Any:
    """On the CPU, NumPy's arrays are quicker to pass than torch's."""
    return x.numpy() if x.is_cpu else x


def _norm_of(module: nn.Module) -> tuple[Any, float]:
    return _array_of(parameters_of(module)["weight"]), module.variance_epsilon


def _weights_of(layer: nn.Module) -> Any:
    w = parameters_of(layer)["weight"]
    return w.stored if layer._is_view else w.stored.T


def _product(layer: nn.Module, x: Any, **fused: Any) -> Any:
    bias = parameters_of(layer)["bias"]
    return matmul(x, _weights_of(layer), bias=bias, activations=layer.activations, **fused)


def _turned(x: np.ndarray, cos: Tensor, sin: Tensor) -> np.ndarray:
    """By the model's own angles, so that any positions, and any scaling of them, are followed."""
    half = x.shape[-1] // 2
    turned = np.concatenate((-x[..., half:], x[..., :half]), -1)
    turned *= sin.numpy()[:, :, None]
    x *= cos.numpy()[:, :, None]
    x += turned
    return x


def _turned_on_gpu(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    turned, (first, second), sines = x * cos[:, None], x.chunk(2, -1), sin[:, None].chunk(2, -1)
    left, right = turned.chunk(2, -1)
    left.addcmul_(second, sines[0], value=-1)
    right.addcmul_(first, sines[1])
    return turned
