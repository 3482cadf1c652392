"""Runs a decoder layer as fused products and `attention`. A call that these cannot serve goes to
the layer's own code.

Each product empties the processor's caches, so Python is slow here, and little is done twice.
"""

import ctypes
import sys
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tilequant.interop.torch_compat import children_of, has_global_hooks, has_hooks, parameters_of
from tilequant.ops.attention import attention
from tilequant.ops.matmul import matmul
from tilequant.torch.functions import is_unwatched
from tilequant.torch.layers import Linear
from tilequant.torch.packed import PackedTensor
from tilequant_kernels.planning.attention import LARGEST_HEAD

from . import known_layers
from .caches import buffers_in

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
        if (x := self._attended(hidden_states.numpy(), options)) is None:
            normalised = layer.input_layernorm(hidden_states)
            options.setdefault("attention_mask", None)
            x = (hidden_states + layer.self_attn(hidden_states=normalised, **options)[0]).numpy()
        named = self._named
        norm, gate = _norm_of(named["post_attention_layernorm"]), _weights_of(named["gate_proj"])
        function = known_layers.FUNCTIONS[type(named["act_fn"])]
        inner = _product(named["up_proj"], x, norm=norm, gate=gate, function=function)
        return torch.from_numpy(_product(named["down_proj"], inner, residual=x))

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

    def _attended(self, x: np.ndarray, options: dict[str, Any]) -> np.ndarray | None:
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


def _is_plain_inference(x: Tensor) -> bool:
    if not is_unwatched(x) or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return False
    return x.is_cpu and x.dtype is torch.float32 and x.ndim == 3 and x.numel() > 0


def _is_untouched(part: nn.Module) -> bool:
    if type(part) is Linear and type(part.weight) is not PackedTensor:  # as `functional_call` can
        return False
    return not has_hooks(part) and "forward" not in part.__dict__


def _is_causal_only(heads: nn.Module, options: dict[str, Any]) -> bool:
    """transformers gives `sdpa` no mask when that would only be causal."""
    if heads.config._attn_implementation != "sdpa" or options.get("attention_mask") is not None:
        return False
    is_causal = heads.is_causal and options.get("is_causal") in (None, True)
    return is_causal and not heads.training and not options.get("output_attentions")


def _rest_torchs_threads() -> None:
    """After choosing a token, they would spin on our threads' cores for milliseconds."""
    if _pause_openmp:
        _pause_openmp(_OMP_PAUSE_SOFT)


def _norm_of(module: nn.Module) -> tuple[np.ndarray, float]:
    return parameters_of(module)["weight"].numpy(), module.variance_epsilon


def _weights_of(layer: nn.Module) -> Any:
    w = parameters_of(layer)["weight"]
    return w.stored if layer._is_view else w.stored.T


def _product(layer: nn.Module, x: np.ndarray, **fused: Any) -> np.ndarray:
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
