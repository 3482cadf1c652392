"""Finds the layers that a checkpoint stores as (K, N), where torch's `Linear` has (N, K)."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tilequant.files.entries import Entry, Packed

Shapes = Mapping[str, tuple[int, ...]]

# transformers' `Conv1D`. GPT-BigCode, GPT-Neo and Qwen give the same names to `Linear` layers.
_CONV1D = "c_attn.weight", "q_attn.weight", "c_proj.weight", "c_fc.weight"
_MODELS_OF_CONV1D = "gpt2", "openai-gpt", "imagegpt", "decision_transformer", "gpt-sw3"
_ALWAYS = ".kernel", "/kernel", "text_projection", "visual.proj"  # Flax's layers; CLIP's heads
_FUSED_EXPERTS = {"gate_up_proj": "down_proj", "experts.fc1": "experts.fc2"}


def transposed_layers(entries: Iterable[tuple[str, Entry]], config: Mapping[str, Any]) -> set[str]:
    """Their names. A transposed view is not one, since its blocks already run along K."""
    shapes, packed, views = {}, set(), set()
    for name, entry in entries:
        shapes[name] = entry.shape
        if isinstance(entry, Packed):
            packed.add(name)
            views |= {name} if entry.axes else set()
    matrices = {name for name in shapes if len(shapes[name]) == 2}
    found = {name for name in matrices if name.endswith(_ALWAYS) or _has_bias_across(name, shapes)}

    # Square layers look alike either way, so they follow the others. Quantized ones are judged
    # apart, since GPTQ and its kin transpose the layers that they quantize.
    named = {name for name in matrices if name.endswith(_CONV1D)}
    is_declared = config.get("model_type") in _MODELS_OF_CONV1D
    for group, by_default in (named - packed, is_declared), (named & packed, False):
        qkv = [shapes[name] for name in group if name.endswith("c_attn.weight")]
        is_tall = any(rows == 3 * columns for rows, columns in qkv)
        is_wide = any(columns == 3 * rows for rows, columns in qkv)
        if group & found or is_wide or (by_default and not is_tall):
            found |= group
    return (found | set(_transposed_experts(shapes))) - views


def _has_bias_across(name: str, shapes: Shapes) -> bool:
    """A bias has one value for each output."""
    rows, columns = shapes[name]
    bias = shapes.get(f"{name.removesuffix('weight')}bias")
    return name.endswith(".weight") and rows != columns and bias == (columns,)


def _transposed_experts(shapes: Shapes) -> Iterator[str]:
    """Llama 4, gpt-oss and Aria stack (E, width, 2 * inner) and (E, inner, width)."""
    for first, second in _FUSED_EXPERTS.items():
        for up in (name for name in shapes if first in name and len(shapes[name]) == 3):
            experts, width, doubled = shapes[up]
            if shapes.get(down := up.replace(first, second)) == (experts, doubled / 2, width):
                yield from (up, down)
