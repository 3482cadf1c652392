"""Recognises a decoder layer by its code.

transformers copies code from model to model, so many have the very instructions of one of the
references here. A numerical probe could miss what shows only at some positions or magnitudes.
"""

import functools
import inspect
from typing import Any

from torch import nn
from transformers.activations import ACT2FN
from transformers.models.llama import modeling_llama as llama
from transformers.models.mistral.modeling_mistral import MistralAttention
from transformers.models.qwen2.modeling_qwen2 import Qwen2Attention
from transformers.models.qwen3.modeling_qwen3 import Qwen3Attention

from tilequant.torch.layers import Linear

FUNCTIONS = {type(ACT2FN["silu"]): "silu", nn.SiLU: "silu", nn.ReLU: "relu"}
_ATTENTIONS = llama.LlamaAttention, MistralAttention, Qwen2Attention
_ROTARY = "apply_rotary_pos_emb", "rotate_half"


def is_decoder_layer(module: nn.Module) -> bool:
    return _computes_as(module, llama.LlamaDecoderLayer)


def has_gated_mlp(layer: nn.Module) -> bool:
    mlp = layer.mlp
    return (
        _computes_as(mlp, llama.LlamaMLP)
        and _computes_as(layer.post_attention_layernorm, llama.LlamaRMSNorm)
        and _are_ours(mlp.gate_proj, mlp.up_proj, mlp.down_proj)
        and type(mlp.act_fn) in FUNCTIONS
    )


def head_norms_of(layer: nn.Module) -> list[nn.Module] | None:
    """Those of the queries and keys, if it has any. None if its attention is not one we know."""
    heads = layer.self_attn
    if _computes_as(heads, Qwen3Attention):
        norms = [heads.q_norm, heads.k_norm]
    elif any(_computes_as(heads, one) for one in _ATTENTIONS):
        norms = []
    else:
        return None
    are_rms = all(_computes_as(one, llama.LlamaRMSNorm) for one in (layer.input_layernorm, *norms))
    are_packed = _are_ours(heads.q_proj, heads.k_proj, heads.v_proj, heads.o_proj)
    return norms if are_rms and are_packed else None


def _are_ours(*layers: nn.Module) -> bool:
    return all(type(one) is Linear for one in layers)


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
