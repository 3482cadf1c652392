"""Runs a decoder layer as fused products and `attention`, when it is known to compute the same.

It is known by its code. transformers copies that from model to model, so many have the very
instructions of one of the references here. A numerical probe could miss what shows only at some
positions or magnitudes. Any call that this cannot serve goes to the layer's own `forward`.
"""

import functools
import inspect
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.models.llama import modeling_llama as llama
from transformers.models.mistral.modeling_mistral import MistralAttention
from transformers.models.qwen2.modeling_qwen2 import Qwen2Attention
from transformers.models.qwen3.modeling_qwen3 import Qwen3Attention

from tilequant.interop import torch_compat
from tilequant.ops.attention import attention
from tilequant.ops.matmul import matmul
from tilequant.torch.functions import is_unwatched
from tilequant.torch.layers import Linear
from tilequant.torch.packed import PackedTensor
from tilequant_kernels.planning.attention import LARGEST_HEAD

from .caches import buffers_in

_ATTENTIONS = llama.LlamaAttention, MistralAttention, Qwen2Attention, Qwen3Attention
_FUNCTIONS = {type(ACT2FN["silu"]): "silu", nn.SiLU: "silu", nn.ReLU: "relu"}
_ROTARY = "apply_rotary_pos_emb", "rotate_half"


def _instructions(function: Any) -> Any:
    if (code := getattr(function := inspect.unwrap(function), "__code__", None)) is None:
        return None
    constants = code.co_consts[function.__doc__ is not None :]
    return code.co_code, code.co_names, constants, function.__defaults__


def _computes_as(module: Any, reference: Any) -> bool:
    return _has_code_of(module.__class__, reference)


@functools.cache
def _has_code_of(kind: Any, reference: Any) -> bool:
    ours, theirs = (inspect.unwrap(one.forward) for one in (kind, reference))
    if _instructions(ours) != _instructions(theirs):
        return False
    helpers = _ROTARY if _ROTARY[0] in ours.__code__.co_names else ()
    return all(
        _instructions(ours.__globals__.get(name)) == _instructions(theirs.__globals__[name])
        for name in helpers
    )


def fuse(layer: nn.Module) -> None:
    if _computes_as(layer, llama.LlamaDecoderLayer) and "forward" not in vars(layer):
        layer.forward = FusedForward(layer)


class FusedForward:
    """Stands as one layer's `forward`. Pickles name it. It looks at the layer afresh each time,
    since an adapter or a hook can come at any moment.
    """

    def __init__(self, layer: nn.Module) -> None:
        self._layer = weakref.ref(layer)  # a cycle would keep a model until the collector ran

    def __reduce__(self) -> tuple[Any, ...]:
        return FusedForward, (self._layer(),)

    def __call__(self, hidden_states: Tensor, *others: Any, **options: Any) -> Tensor:
        layer: Any = self._layer()
        if others or not _is_plain_inference(hidden_states) or not _has_plain_mlp(layer):
            return type(layer).forward(layer, hidden_states, *others, **options)
        if (x := _attended(layer, hidden_states.detach().numpy(), options)) is None:
            normalised = layer.input_layernorm(hidden_states)
            options.setdefault("attention_mask", None)
            x = (hidden_states + layer.self_attn(hidden_states=normalised, **options)[0]).numpy()
        mlp, norm = layer.mlp, _norm_of(layer.post_attention_layernorm)
        gate, function = _weights_of(mlp.gate_proj), _FUNCTIONS[type(mlp.act_fn)]
        inner = _product(mlp.up_proj, x, norm=norm, gate=gate, function=function)
        return torch.from_numpy(_product(mlp.down_proj, inner, residual=x))


def _is_plain_inference(x: Tensor) -> bool:
    if not is_unwatched(x) or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return False
    return x.is_cpu and x.dtype is torch.float32 and x.ndim == 3 and x.numel() > 0


def _is_untouched(module: nn.Module) -> bool:
    return not torch_compat.has_hooks(module) and "forward" not in vars(module)


def _are_ours(*layers: nn.Module) -> bool:
    return all(
        type(one) is Linear and type(one.weight) is PackedTensor and _is_untouched(one)
        for one in layers
    )


def _is_rms_norm(module: nn.Module) -> bool:
    is_alike = _computes_as(module, llama.LlamaRMSNorm)
    return is_alike and _is_untouched(module) and module.weight.ndim == 1


def _has_plain_mlp(layer: nn.Module) -> bool:
    mlp = layer.mlp
    if not (_computes_as(mlp, llama.LlamaMLP) and _is_untouched(mlp)):
        return False
    gate, function = mlp.gate_proj, mlp.act_fn
    if not (_are_ours(gate, mlp.up_proj, mlp.down_proj) and gate.bias is None):
        return False
    is_known = type(function) in _FUNCTIONS and _is_untouched(function)
    return is_known and _is_rms_norm(layer.post_attention_layernorm)


def _norm_of(module: nn.Module) -> tuple[np.ndarray, float]:
    return module.weight.detach().numpy(), module.variance_epsilon


def _weights_of(layer: Linear) -> Any:
    return layer.weight.source.T


def _product(layer: Linear, x: np.ndarray, **fused: Any) -> np.ndarray:
    return matmul(x, _weights_of(layer), bias=layer.bias, activations=layer.activations, **fused)


def _is_causal_only(heads: nn.Module, options: dict[str, Any]) -> bool:
    """transformers gives `sdpa` no mask when that would only be causal."""
    if heads.config._attn_implementation != "sdpa" or options.get("attention_mask") is not None:
        return False
    is_causal = heads.is_causal and options.get("is_causal") in (None, True)
    return is_causal and not heads.training and not options.get("output_attentions")


def _attended(layer: nn.Module, x: np.ndarray, options: dict[str, Any]) -> np.ndarray | None:
    """`x` plus its attention, or None. The cache is rounded, so `activations` must allow that."""
    heads, (batch, positions, _) = layer.self_attn, x.shape
    if not (any(_computes_as(heads, one) for one in _ATTENTIONS) and _is_untouched(heads)):
        return None
    inputs, size = (heads.q_proj, heads.k_proj, heads.v_proj), heads.head_dim
    head_norms = [heads.q_norm, heads.k_norm] if _computes_as(heads, Qwen3Attention) else []
    if not (
        _are_ours(*inputs, heads.o_proj)
        and heads.k_proj.activations == "int8"
        and size % 32 == 0
        and size <= LARGEST_HEAD
        and _is_causal_only(heads, options)
        and all(map(_is_rms_norm, (layer.input_layernorm, *head_norms)))
    ):
        return None
    shape = batch, heads.k_proj.out_features // size, size
    if (buffers := buffers_in(options.get("cache"), heads.layer_idx, shape)) is None:
        return None

    norm = _norm_of(layer.input_layernorm)
    q, k, v = (_product(one, x, norm=norm).reshape(batch, positions, -1, size) for one in inputs)
    for part, (weight, eps) in zip((q, k), map(_norm_of, head_norms), strict=False):
        part *= weight / np.sqrt(np.vecdot(part, part) / size + eps)[..., None]
    # By the model's own angles, so that any positions and any scaling of them are followed.
    cos, sin = (one.numpy()[:, :, None] for one in options["position_embeddings"])
    both = np.concatenate((q, k), 2)
    turned = np.concatenate((-both[..., size // 2 :], both[..., : size // 2]), -1) * sin
    turned += both * cos
    q, k = np.split(turned.swapaxes(1, 2), [q.shape[2]], 1)
    y = attention(q, *buffers, scale=heads.scaling, causal=True, append=(k, v.swapaxes(1, 2)))
    return _product(heads.o_proj, y.swapaxes(1, 2).reshape(batch, positions, -1), residual=x)
