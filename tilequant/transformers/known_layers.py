"""Recognises a decoder layer by its code.

transformers copies code from model to model, so many have the very instructions of one of the
references here. A numerical probe could miss what shows only at some positions or magnitudes.
"""

import inspect
import os
import sys
from pathlib import Path
from typing import Any

import transformers
from torch import nn
from transformers.activations import ACT2FN
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama as llama
from transformers.models.mistral.modeling_mistral import MistralAttention
from transformers.models.qwen2.modeling_qwen2 import Qwen2Attention
from transformers.models.qwen3.modeling_qwen3 import Qwen3Attention

from tilequant.interop.torch_compat import children_of
from tilequant.torch.layers import Linear

FUNCTIONS = {type(ACT2FN["silu"]): "silu", nn.SiLU: "silu", nn.ReLU: "relu"}
# transformers wraps some of its functions with those of Hugging Face's `kernels`.
_SITE = Path(transformers.__file__).parents[1]
_FOLDERS = tuple(f"{_SITE / package}{os.sep}" for package in ("transformers", "kernels"))
_ATTENTIONS = llama.LlamaAttention, MistralAttention, Qwen2Attention
_ROTARY = "apply_rotary_pos_emb", "rotate_half"


def is_decoder_layer(module: nn.Module) -> bool:
    return _computes_as(module, llama.LlamaDecoderLayer)


def has_gated_mlp(layer: nn.Module) -> bool:
    mlp = layer.mlp
    return (
        is_decoder_layer(layer)
        and _computes_as(mlp, llama.LlamaMLP)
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
    is_unpatched = _is_transformers_own(ALL_ATTENTION_FUNCTIONS["sdpa"])
    return norms if are_rms and are_packed and is_unpatched else None


def _are_ours(*layers: nn.Module) -> bool:
    return all(type(one) is Linear for one in layers)


def code_in(layer: nn.Module) -> list[Any]:
    """What a patch might replace, besides the `forward` of each part."""
    names = vars(sys.modules[type(children_of(layer)["self_attn"]).__module__])
    return [type(layer).forward, ALL_ATTENTION_FUNCTIONS["sdpa"], *map(names.get, _ROTARY)]


def _is_transformers_own(function: Any) -> bool:
    """Patches, such as Liger's, change the references too."""
    file = getattr(getattr(function, "__code__", None), "co_filename", "")
    inner = getattr(function, "__wrapped__", None)
    return file.startswith(_FOLDERS) and (inner is None or _is_transformers_own(inner))


def _are_alike(*functions: Any) -> bool:
    def instructions(function: Any) -> Any:
        code = function.__code__
        constants = code.co_consts[function.__doc__ is not None :]
        return code.co_code, code.co_names, constants, function.__defaults__

    if not all(map(_is_transformers_own, functions)):
        return False
    ours, theirs = map(inspect.unwrap, functions)
    return instructions(ours) == instructions(theirs)


def _computes_as(module: nn.Module, reference: Any) -> bool:
    if not _are_alike(type(module).forward, reference.forward):
        return False
    ours, theirs = (inspect.unwrap(one.forward) for one in (type(module), reference))
    helpers = _ROTARY if _ROTARY[0] in ours.__code__.co_names else ()
    return all(_are_alike(_global_of(ours, name), _global_of(theirs, name)) for name in helpers)


def _global_of(function: Any, name: str) -> Any:
    if isinstance(found := function.__globals__.get(name), nn.Module):  # as `kernels` makes it
        return inspect.getclosurevars(type(found).forward).nonlocals.get("func")
    return found
