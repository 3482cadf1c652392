"""Narrows a plan to what transformers and vLLM run from compressed-tensors' layout."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from math import gcd
from pathlib import Path
from typing import Any

import numpy as np

from tilequant.core.format import Format
from tilequant.core.mixtures import Mixture
from tilequant.core.presets import FORMATS, LARGEST_NVFP4
from tilequant.files import Checkpoint
from tilequant.files.compressed_folder import columns_of_block, dtype_in
from tilequant.files.compressed_schemes import (
    GROUPS,
    LAYOUT,
    WIDE_SCALES,
    fused_groups,
    is_expert,
    needs_bfloat16,
    required_scheme,
    scheme_of,
    tower_of,
)
from tilequant.files.entries import Packed, quoted, type_name
from tilequant.files.folder_drafts import require_folder

from .planning import IN_A_BLOCK, Plan, Step
from .weights import NOT_WEIGHTS, Choice, Weight, matrices_of

# Tables and routers, and Mamba's small projections, which its code reads as plain parameters.
_NOT_LINEAR = *NOT_WEIGHTS, "*.gate.*", "*_gate.weight", "*.x_proj.*", "*.dt_proj.*"
# What stands in for experts, at about the same size, and why.
_FOR_NVFP4 = Format("q4f", 32, "f16"), "transformers drops the global scales of NVFP4 experts"
_FOR_FP8 = Format("q8s", 128, "f16"), "vLLM runs FP8 experts only with rounded activations"
_MIXED = (
    "the budget chose several formats. transformers loads such a folder only for some models, "
    "such as Llama, and never with dequantize=True."
)


def require_request(target: Path, mixture: Mixture) -> None:
    for format in mixture.formats:
        required_scheme(format)
    require_folder(target)


def require_source(model: Checkpoint) -> None:
    if model._shards[0].suffix.lower() == ".gguf" or "model_type" not in model.config:
        raise ValueError(
            f"{model.path}: the {LAYOUT} layout needs a transformers model: safetensors with a "
            "config.json that has its model_type. A GGUF has other names and no such config."
        )
    is_packed = any(isinstance(weight.entry, Packed) for _, weight in matrices_of(model))
    if is_packed or _setting(model, "quantization_config"):
        raise ValueError(f"{model.path}: it is already quantized. Start from the model's floats.")
    if model.config["model_type"] in ("llama4", "llama4_text"):
        raise ValueError(
            f"{model.path}: in the {LAYOUT} layout, transformers expects Llama 4's stacked "
            "experts to be apart, and would give them random weights. Write one file, without "
            "--layout."
        )


def for_layout(plan: Plan, model: Checkpoint, mixture: Mixture, choice: Choice) -> Plan:
    """Each step of the result can be written as it is, so nothing is rounded a second time."""
    weights, notes = dict(matrices_of(model)), dict(plan.notes)
    asked = mixture.choices(weights)
    formats: dict[str, Format | None] = dict.fromkeys(weights)
    are_apart = all(is_expert(name) for name in weights if ".experts." in name)
    for name, weight in weights.items():
        is_named = bool(choice.include) or not asked[name].is_default
        reason = _reason_to_leave(name, weight, model, is_named)
        if ".experts." in name and not are_apart:
            reason = reason or "not all of the experts are stored apart, as linear layers"
        if reason and (name in plan.steps or "--include" in notes.get(name, "")):
            notes[name] = f"left as {type_name(weight.entry)}: {reason}"
        elif name in plan.steps:
            formats[name] = plan.steps[name].format

    # transformers decodes all of a model's experts by one scheme.
    experts = [name for name in weights if is_expert(name)]
    kin: dict[Format | None, list[str]] = defaultdict(list)
    for names in fused_groups(name for name in weights if not is_expert(name)):
        kin[_settle({name: weights[name] for name in names}, formats, notes)] += names
    _settle({name: weights[name] for name in experts}, formats, notes)
    if experts and are_apart and not formats[experts[0]] and any(formats.values()):
        why = next((f" One is {notes[name]}." for name in experts if name in notes), "")
        raise ValueError(
            f"{model.path}: transformers loads a model in the {LAYOUT} layout only if all its "
            f"experts are quantized, but these would stay floats.{why}"
        )
    for names in kin.values():
        _narrow_alike(names, formats, notes)

    steps = _steps_for(formats, weights, model, notes)
    if not steps:
        name = max(plan.steps, key=lambda name: (weights[name].is_transposed, "mlp" in name))
        raise ValueError(
            f"{model.path}: the {LAYOUT} layout can hold none of the chosen matrices, so nothing "
            f"was written. For example, {quoted(name)} is {notes[name]}."
        )
    return Plan(steps, notes, [name for name in weights if name not in steps])


def _steps_for(
    formats: Mapping[str, Format | None],
    weights: Mapping[str, Weight],
    model: Checkpoint,
    notes: dict[str, str],
) -> dict[str, Step]:
    """With the scales that the loaders need: of the model's dtype, and shared by joined layers."""
    steps: dict[str, Step] = {}
    dtype = "bfloat16" if needs_bfloat16(formats.values()) else dtype_in(model.config)
    for names in fused_groups(weights):
        if format := formats[names[0]]:
            is_shared = format.tensor_scale and len(names) > 1
            scale = _tensor_scale([weights[name] for name in names]) if is_shared else None
            stored = _with_scales_in(dtype or type_name(weights[names[0]].entry), format)
            steps |= dict.fromkeys(names, Step(stored, False, tensor_scale=scale))
            for name in notes.keys() & names:
                notes[name] = notes[name].replace(f"{format} instead", f"{stored} instead")
    return steps


def resettled(plan: Plan, model: Checkpoint) -> Plan:
    """A plan of `for_layout`, once a budget has given its groups other formats that are `held`."""
    formats = {name: step.format for name, step in plan.steps.items()}
    weights = {name: plan.weight(model, name) for name in formats}
    if len({*formats.values()}) > 1:
        warnings.warn(_MIXED, stacklevel=1)
    return plan._replace(steps=_steps_for(formats, weights, model, plan.notes))


def groups_in(plan: Plan) -> list[list[str]]:
    """The matrices that must have one format."""
    return [*fused_groups(plan.steps), [*filter(is_expert, plan.steps)]]


def held(formats: Iterable[Format], weights: Mapping[str, Weight]) -> list[Format]:
    """What the layout makes of those `formats` that it has, for one group's weights."""
    return [*filter(None, (_fitted(one, weights)[0] for one in formats if scheme_of(one)))]


def _setting(model: Checkpoint, key: str) -> Any:
    inner = model.config.get("text_config")
    return model.config.get(key, inner.get(key) if isinstance(inner, dict) else None)


def _reason_to_leave(name: str, weight: Weight, model: Checkpoint, is_named: bool) -> str | None:
    """A file does not record which modules are `Linear`, so names and shapes must tell."""
    if len(weight.shape) != 2 or weight.is_transposed or not name.endswith(".weight"):
        return "this layout holds linear layers, and not Conv1D, convolutions or stacked experts"
    if name.split(".")[-2] == "lm_head":
        if _setting(model, "tie_word_embeddings") is not False:
            return "it may be tied to the embedding"
        return None if is_named else "not every model of vLLM takes a packed head; name it to try"
    is_table = "emb" in name.split(".")[-2] or not IN_A_BLOCK.search(name)
    if is_table or any(fnmatchcase(name, pattern) for pattern in _NOT_LINEAR):
        return "this layout is for the linear layers of blocks, and not embeddings or routers"
    if tower_of(name) and not is_named and {"vision_config", "audio_config"} & model.config.keys():
        return "the loaders often need image and sound encoders as floats; name it to try"
    return None


def _settle(
    weights: Mapping[str, Weight], formats: dict[str, Format | None], notes: dict[str, str]
) -> Format | None:
    """Fits the widest format that any of these was to have to them all, and returns it unfitted."""
    asked = [formats[name] for name in weights]
    if not any(asked):
        return None
    widest = None if None in asked else max(filter(None, asked), key=lambda it: it.bits_per_weight)
    chosen, misfit = _fitted(widest, weights) if widest else (None, None)
    for name, weight in weights.items():
        if formats[name] not in (None, chosen):
            joined = "the other experts" if is_expert(name) else "the layers that vLLM joins it to"
            outcome = f"{chosen} instead" if chosen else f"left as {type_name(weight.entry)}"
            notes[name] = f"{outcome}: {misfit or f'it must be like {joined}'}"
        formats[name] = chosen
    return widest


def _fitted(format: Format, weights: Mapping[str, Weight]) -> tuple[Format | None, str | None]:
    """`format` or what stands in for it, and why. The library refuses a short last group."""
    required_scheme(format)
    reason, columns = None, gcd(*(weight.shape[1] for weight in weights.values()))
    if any(map(is_expert, weights)):
        if format.tensor_scale:
            format, reason = _FOR_NVFP4
        elif format.value == "e4m3":
            format, reason = _FOR_FP8
        elif format.block == "row":
            format = Format(format.value, GROUPS[0], "f16")
            reason = "some of vLLM's kernels for experts need groups"
    if isinstance(format.block, tuple):
        # In a joined matrix, a short tile would put later layers' scales on the wrong rows.
        rows = [weight.shape[0] for weight in weights.values()] * (len(weights) > 1)
        if gcd(columns, *rows) % format.block[0]:
            format, reason = FORMATS["fp8_e4m3"], "vLLM needs whole tiles of 128"
    if columns % (block := columns_of_block(format)) == 0:
        return format, reason
    reason = reason or f"its rows are not whole groups of {block}"
    group = next((size for size in GROUPS if size < block and columns % size == 0), None)
    return Format(format.value, group, format.scale) if group else None, reason


def _narrow_alike(
    names: list[str], formats: dict[str, Format | None], notes: dict[str, str]
) -> None:
    """Layers that were to share a format keep one group, the largest that divides all their rows.

    With `dequantize=True`, transformers decodes all but the experts by one config group. It also
    renames the modules of some models, which only a single group is sure to survive.
    """
    grouped = {name: it for name in names if (it := formats[name]) and it.block in GROUPS}
    narrowest = max(grouped.values(), key=lambda format: format.bits_per_weight, default=None)
    for name, format in grouped.items():
        if format != narrowest:
            formats[name] = narrowest
            notes[name] = f"{narrowest} instead: other layers' rows need groups that small"


def _with_scales_in(dtype: str, format: Format) -> Format:
    """The loaders cast scales to the model's dtype, so codes are chosen for scales of that type."""
    if format.scale not in WIDE_SCALES or dtype not in ("float16", "bfloat16"):
        return format
    changed = Format(format.value, format.block, dtype)
    return format if changed.scale == format.scale else changed


def _tensor_scale(weights: list[Weight]) -> float | None:
    """What `quantize` would give them, were they one matrix."""
    sources = [weight.source() for weight in weights]
    peak = np.max([abs(one.ranges(rows, None)).max() for one in sources for rows in one.bands()])
    # The encoder says where a value is not finite.
    return float(peak / np.float32(LARGEST_NVFP4) or 1) if np.isfinite(peak) else None
