"""What `tilequant quantize` does with each matrix, decided before anything is written."""

import re
from math import prod
from typing import NamedTuple

import numpy as np

from tilequant.core.format import Format
from tilequant.core.mixtures import Mixture, matches
from tilequant.core.presets import FORMATS, LARGEST_NVFP4, fitting, misfit
from tilequant.files import Checkpoint
from tilequant.files.entries import type_name
from tilequant.files.gguf_tensors import as_stored, scale_name
from tilequant.files.llama_cpp import Rules, reads_scale_of, rules_for
from tilequant.interop import host_arrays

from .weights import Choice, Weight, matrices_of, no_match

# Without a tensor scale, NVFP4's block scales become subnormal for weights of a lower root mean
# square. Gaussian weights have 9.6% of error above 0.1, 10.9% here and 12.7% at 0.01.
_LEAST_UNSCALED = 2.0**-6
_SAMPLED_ROWS = 64
IN_A_BLOCK = re.compile(r"\.\d+\.")
_FOR_HEADS = FORMATS["q6_k"]
_HEADS = "lm_head.weight", "embed_out.weight", "proj_out.weight"
_TABLES = "token_embd embed_tokens wte shared word_embeddings backbone.embeddings embed_in"
_EMBEDDINGS = tuple(f"{name}.weight" for name in _TABLES.split())


class Step(NamedTuple):
    """`absorbs` names a tensor of one scale for each matrix, which goes into NVFP4's own.

    A `tensor_scale` is one that the matrix shares with others, and must be encoded under.
    """

    format: Format
    is_transposed: bool
    absorbs: str | None = None
    tensor_scale: float | None = None


class Plan(NamedTuple):
    """A step for each matrix that changes, a note for each that is not as asked, and those left."""

    steps: dict[str, Step]
    notes: dict[str, str]
    left: list[str]

    def weight(self, model: Checkpoint, name: str) -> Weight:
        return Weight(model._entry(name), self.steps[name].is_transposed)


def is_head_or_table(name: str) -> bool:
    return _is_head(name) or name.endswith((*_EMBEDDINGS, "wpe.weight"))


def _is_head(name: str) -> bool:
    return name == "output.weight" or (name.endswith(_HEADS) and not IN_A_BLOCK.search(name))


def plan_for(
    model: Checkpoint, mixture: Mixture, choice: Choice, is_gguf: bool, spares_head: bool
) -> Plan:
    """If it `spares_head`, that gets the bits that a recipe gives it, in any format."""
    plan, rules, is_any_chosen = Plan({}, {}, []), rules_for(model, model.metadata), False
    formats = _formats_of(model, mixture, spares_head)
    for name, weight in matrices_of(model):
        chosen, note = None, choice.reason_to_leave(name, weight, rules)
        if (format := formats[name]) and choice.takes(name, weight, rules):
            is_any_chosen = True
            chosen, note = _fitted(format, weight, is_gguf)
        is_ggml_nvfp4 = is_gguf and chosen is not None and as_stored(chosen).name == "ggml_nvfp4"
        if chosen and is_ggml_nvfp4:
            chosen, note = _in_place_of_nvfp4(chosen, name, weight, model, rules)
        if chosen:
            absorbs = is_ggml_nvfp4 and chosen.name == "nvfp4" and scale_name(name) in model
            plan.steps[name] = Step(
                chosen, weight.is_transposed, scale_name(name) if absorbs else None
            )
        else:
            plan.left.append(name)
        if note:
            plan.notes[name] = note
    if not is_any_chosen:
        raise ValueError(f"{model.path}: no matrix of weights is chosen, so nothing was written.")
    return plan


def without_repeats(plan: Plan, model: Checkpoint) -> Plan:
    """To round a matrix again to the format that it has could only lose."""
    same = {
        name: f"left, since it is already {step.format}"
        for name, step in plan.steps.items()
        if type_name(model._entry(name)) == step.format.name
    }
    steps = {name: step for name, step in plan.steps.items() if name not in same}
    left, notes = {*plan.left, *same}, plan.notes | same
    ordered = {name: notes[name] for name in model if name in notes}
    return Plan(steps, ordered, [name for name in model if name in left])


def _formats_of(model: Checkpoint, mixture: Mixture, spares_head: bool) -> dict[str, Format | None]:
    for pattern in mixture.patterns:
        if not any(matches(name, pattern) for name in model):
            raise no_match(pattern)
    settings = (model.metadata | model.config).items()
    experts = [n for key, n in settings if key.endswith((".expert_count", "num_local_experts"))]
    choices = mixture.choices(model, experts[0] if experts else 0)
    formats = {name: choice.format for name, choice in choices.items()}
    heads = [*filter(_is_head, model)]
    if not heads or model.config.get("tie_word_embeddings"):
        heads += [name for name in model if name.endswith(_EMBEDDINGS)]
    for name in heads:
        is_coarse = (own := formats[name]) and own.bits_per_weight < _FOR_HEADS.bits_per_weight
        if choices[name].is_default and (mixture.recipe or (spares_head and is_coarse)):
            formats[name] = _FOR_HEADS
    return formats


def _fitted(format: Format, weight: Weight, is_gguf: bool) -> tuple[Format | None, str | None]:
    stored, columns = as_stored(format) if is_gguf else format, weight.shape[-1]
    if (chosen := fitting(stored, columns)) == stored:
        return format, None
    outcome = f"{chosen} instead" if chosen else f"left as {type_name(weight.entry)}"
    return chosen, f"{outcome}: {misfit(stored, columns)}"


def _in_place_of_nvfp4(
    format: Format, name: str, weight: Weight, model: Checkpoint, rules: Rules | None
) -> tuple[Format, str | None]:
    """GGUF keeps the tensor scale as a tensor of its own, which llama.cpp must read and apply."""
    if name == "token_embd.weight":
        return FORMATS["q8_0"], "q8_0 instead: llama.cpp refuses an NVFP4 table"
    is_as_it_was = type_name(weight.entry) == "nvfp4" and reads_scale_of(name)
    if format.name == "ggml_nvfp4" or is_as_it_was:
        return format, None
    if rules and not rules.applies_scale_of(name):
        reason = "llama.cpp may not apply a tensor scale here"
    elif scale_name(name) in model and not (rules and _can_absorb(weight, model[scale_name(name)])):
        reason = "its tensor scale's name is taken"
    else:
        return format, None
    if _fits_unscaled(weight):
        return FORMATS["ggml_nvfp4"], f"ggml_nvfp4 instead: {reason}"
    return FORMATS["q4_0"], f"q4_0 instead: {reason}, and these weights need one"


def _can_absorb(weight: Weight, scales: object) -> bool:
    if not isinstance(scales, np.ndarray) or scales.dtype.name not in host_arrays.FLOAT_NAMES:
        return False
    is_usable = np.isfinite(scales) & (scales > 0)
    return scales.size == prod(weight.shape[:-2]) and bool(is_usable.all())


def _fits_unscaled(weight: Weight) -> bool:
    source = weight.source()
    rows = np.linspace(0, prod(weight.shape[:-1]) - 1, _SAMPLED_ROWS).astype(int).tolist()
    sample = np.abs(np.concatenate([source.values(slice(at, at + 1)) for at in rows]).astype(float))
    return bool(sample.max() <= LARGEST_NVFP4 and np.mean(sample**2) >= _LEAST_UNSCALED**2)
