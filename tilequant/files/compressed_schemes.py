"""What compressed-tensors can hold, what vLLM asks of it, and the config that describes it.

It follows compressed-tensors 0.21, transformers 5.27 and vLLM 0.36.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from tilequant.core.format import Format
from tilequant.core.presets import FORMATS

LAYOUT = "compressed-tensors"
NAMES = "int4", "int8", "fp8_e4m3", "fp8_block", "mxfp8", "nvfp4", "mxfp4"
GROUPS = 128, 64, 32  # of integers, in vLLM's Marlin kernels
WIDE_SCALES = "f32", "f16", "bf16"
INTEGERS = "pack-quantized"

_SMALL_SCALES = {
    FORMATS["nvfp4"]: ("nvfp4-pack-quantized", "tensor_group", "torch.float8_e4m3fn"),
    FORMATS["mxfp4"]: ("mxfp4-pack-quantized", "group", "torch.uint8"),
    FORMATS["mxfp8"]: ("mxfp8-quantized", "group", "torch.uint8"),
}
# Siblings that some model of vLLM joins into one matrix. To join too many costs almost nothing.
_FUSED = (
    "q_proj k_proj v_proj b_proj g_proj f_a_proj g_a_proj output_gate_proj",
    "gate_proj up_proj dense_h_to_4h",
    "q_a_proj kv_a_proj_with_mqa",
    "query key value",
    "q k v",
    "wq wk wv weights_proj",
    "wq_a wkv wgate",
    "wq_du wk_dv wv_dv wr_du",
    "key_proj value_proj",
    "w1 w3",
    "fc1 fc3",
    "c_fc_0 c_fc_1",
    "in_proj_qkv in_proj_z",
    "in_proj_b in_proj_a",
    "input_mix_weight_down block_inject_weight",
)
_FUSED_WITH = {part: line for line in _FUSED for part in line.split()}
# Linear modules that a checkpoint may lack, since they are tied or new, or has under another name.
_UNSEEN = (
    "lm_head", "decoder", "embed_out", "proj_out", "output_projection", "vocab_projector",
    "generator_lm_head", "head", "output", "score", "classifier", "router",
)  # fmt: skip
_EXPERT = re.compile(r"\.experts\.\d+\.[^.]+\.weight$")
_TOWER = re.compile(r"(?:^|\.)((?:vision|visual|audio)\w*)\.")
_EXPERTS = r"re:.*\.experts(\..*)?$"


def scheme_of(format: Format) -> dict[str, Any] | None:
    """Its config group, without the targets. Activations stay floats."""
    block, is_integer = format.block, format.value in ("q4f", "q4s", "q8f", "q8s")
    blocks: dict[str, Any]
    if format in _SMALL_SCALES:
        packing, strategy, dtype = _SMALL_SCALES[format]
        blocks = {"strategy": strategy, "group_size": block, "scale_dtype": dtype}
    elif format.layout or format.tensor_scale or format.scale not in WIDE_SCALES:
        return None
    elif block == "row" and (is_integer or format.value == "e4m3"):
        packing, blocks = INTEGERS if is_integer else "float-quantized", {"strategy": "channel"}
    elif is_integer and block in GROUPS:
        packing, blocks = INTEGERS, {"strategy": "group", "group_size": block}
    elif format.value == "e4m3" and block == (128, 128):
        packing, blocks = "float-quantized", {"strategy": "block", "block_structure": [128, 128]}
    else:
        return None
    codes = {"num_bits": format.scheme.field.bits, "type": "int" if is_integer else "float"}
    return {"format": packing, "weights": {**codes, "symmetric": True, "dynamic": False, **blocks}}


def required_scheme(format: Format) -> dict[str, Any]:
    if (scheme := scheme_of(format)) is None:
        raise ValueError(f"the {LAYOUT} layout cannot hold {format}. Use {', '.join(NAMES)}.")
    return scheme


def is_expert(name: str) -> bool:
    """Whether it is one routed expert's matrix, which both loaders stack with the others'."""
    return bool(_EXPERT.search(name))


def tower_of(name: str) -> str | None:
    """The name of the image or sound encoder that it is in."""
    return match[1] if (match := _TOWER.search(name)) else None


def needs_bfloat16(formats: Iterable[Format | None]) -> bool:
    """compressed-tensors decodes these to bfloat16, which a model of another dtype fails on."""
    return any(format in _SMALL_SCALES for format in formats)


def fused_groups(names: Iterable[str]) -> list[list[str]]:
    """These weights, by the matrix that vLLM makes of them. It has one scheme and global scale."""
    groups = defaultdict(list)
    for name in names:
        parent, _, own = name.removesuffix(".weight").rpartition(".")
        groups[parent, _FUSED_WITH.get(own, own)].append(name)
    return list(groups.values())


def quantization_config(formats: Mapping[str, Format | None]) -> dict[str, Any]:
    """`formats` has every matrix of the model, with None for those of floats.

    Loaders add prefixes and rename modules, and a module that the config misses gets random
    weights. So the commonest format targets the class `Linear`, and only exceptions have names.
    """
    towers = set(map(tower_of, formats)) - {tower_of(name) for name in formats if formats[name]}
    towers.discard(None)
    modules = {
        name.removesuffix(".weight"): format
        for name, format in formats.items()
        if ".experts." not in name and tower_of(name) not in towers
    }
    # vLLM takes `Linear` to cover experts, whatever a checkpoint calls them.
    experts = {format for name, format in formats.items() if ".experts." in name} or {None}
    if len(experts) > 1:
        raise ValueError("transformers decodes all experts alike, so they must share a format.")
    counts = Counter(filter(None, modules.values()))
    commonest = max(counts, key=counts.__getitem__, default=None)
    targets: dict[Format | None, list[str]] = defaultdict(list)
    for format in experts:
        targets[format].append(_EXPERTS)
    if commonest:
        targets[commonest].append("Linear")
    for module, pattern in _patterns(modules).items():
        # vLLM's head is not a `Linear`.
        if (format := modules[module]) is None or format != commonest or module.endswith("lm_head"):
            targets[format].append(pattern)
    quantized = {module.rpartition(".")[2] for module in modules if modules[module]}
    unseen = "|".join(name for name in _UNSEEN if name not in quantized)
    ignored = [*targets.pop(None, []), rf"re:(.*\.)?({unseen})$"]
    ignored += sorted(rf"re:(.*\.)?{tower}\." for tower in towers)

    # transformers decodes experts by the first group that mentions any. With `dequantize=True` it
    # decodes all other layers by one group: the widest then fails, where a narrower would misread.
    ordered = sorted(
        filter(None, targets), key=lambda one: (one not in experts, -one.scheme.field.bits)
    )
    groups = [
        {"targets": list(dict.fromkeys(targets[format])), **required_scheme(format)}
        for format in ordered
    ]
    packings = {group["format"] for group in groups}
    return {
        "quant_method": LAYOUT,
        "format": packings.pop() if len(packings) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{at}": group for at, group in enumerate(groups)},
        "ignore": list(dict.fromkeys(ignored)),
    }


def _patterns(modules: Mapping[str, Format | None]) -> dict[str, str]:
    """For each module, the shortest ending of its name that no module of another format has."""

    def endings(module: str) -> list[str]:
        parts = module.split(".")
        return [".".join(parts[at:]) for at in reversed(range(len(parts)))]

    formats = defaultdict(set)
    for module, format in modules.items():
        for ending in endings(module):
            formats[ending].add(format)
    patterns = {}
    for module in modules:
        own = next((ending for ending in endings(module) if len(formats[ending]) == 1), None)
        patterns[module] = rf"re:(.*\.)?{re.escape(own)}$" if own else f"re:{re.escape(module)}$"
    return patterns
