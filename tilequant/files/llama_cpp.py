"""What llama.cpp needs of a GGUF's tensors, as of its commit f5e6915c2.

It aborts on a quantized tensor that it adds, transposes or convolves with, refuses a file that
has a tensor it does not read, and may read a scale yet never apply it.
"""

import fnmatch
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from math import prod
from typing import Any, NamedTuple

from .entries import Entry, Packed, listed
from .gguf_tensors import needs_scale_tensor

# `general.file_type` for a file that is mostly of one format: `llama_ftype` in llama.h.
FILE_TYPES = {
    "q4_0": 2, "q4_1": 3, "q8_0": 7, "q5_0": 8, "q5_1": 9, "q2_k": 10, "q3_k": 11, "q4_k": 14,
    "q5_k": 16, "q6_k": 18, "iq4_nl": 25, "iq4_xs": 30, "tq1_0": 36, "tq2_0": 37,
    "ggml_mxfp4": 38, "ggml_nvfp4": 39, "q1_0": 40, "q2_0": 41,
}  # fmt: skip


def _any_of(*patterns: str) -> Callable[[str], object]:
    return re.compile("|".join(map(fnmatch.translate, patterns))).match


# What llama-quantize leaves: `tensor_allows_quantization` in src/llama-quant.cpp. The last is
# Gemma 3's projection, which the converter leaves since the graph transposes it.
is_left_everywhere = _any_of(
    "*_norm.weight*", "*ffn_gate_inp.weight*", "*ffn_gate_tid2eid.weight*", "*engram_gate.weight*",
    "*altup*", "*laurel*", "*per_layer_model_proj*", "position_embd.weight", "token_types.weight",
    "*ssm_conv1d*", "*shortconv.conv.weight*", "*conv2d_spatial.weight*", "a.conv1d.*", "*conv_dw*",
    "a.gen.wav.quant.*", "*indexer.[qk]_proj.weight*", "*time_mix_first.weight*",
    "*time_mix_[wvag][012].weight*", "*time_mix_decay_w[12].weight*", "*time_mix_lerp_fused*",
    "*attn_rel_b.weight*", "*.position_embd*", "*sam.pos_embd*", "*sam.neck.*", "*sam.net_*",
    "*.rel_pos*", "*.patch_embd*", "*.patch_merger*", "*a.rvq.codebook*", "*mm.a.code_embd*",
    "mm.input_projection.weight",
)  # fmt: skip
_INDEXER = "*indexer.attn_q_b*", "*indexer.attn_k*", "*indexer.proj*"
_INKLING = "*_res_query.weight", "*attn_rel_bias.weight", "*.loop_*"
_LEFT_IN = {
    "glm5-next": _any_of(
        "*hc_*", *_INDEXER, "*indexer_compressor_gate*", "*ssm_[fg]_[ab].weight",
        "*ssm_beta.weight", "*attn_kv_a_mqa.weight", "*attn_[kv]_b.weight",
    ),
    "inkling2": _any_of(*_INKLING),
    "inkling2_loop": _any_of(*_INKLING),
    "kimi-k31": _any_of(*_INDEXER),
    "limite": _any_of("*attn_gate.weight", "*attn_ve_gate.weight", "*mudd_*"),
    "metis16": _any_of("depth_mem_*", "cont_*", "*attn_pass_lora*", "*ffn_exp_embd*", "*hc_*"),
    "vllm-decision2": _any_of("decision.*"),
    "xing4_0": _any_of("*hc_*"),
    "zaya1": _any_of("*ffn_router_*", "*cca_conv_grp*"),
}  # fmt: skip
# Others that are neither multiplied nor looked up, by `LLM_TENSOR_INFOS` in src/llama-arch.cpp.
# llama-quantize has no rule for them, since they are mostly vectors or have short rows.
_is_elementwise = _any_of(
    "*conv.weight", "*conv[12].weight", "*conv1d*", "convnext.*.dw.*", "*_base.*", "*_ape.*",
    "*_lerp_*", "*time_mix_[kr]_[ka].*", "*time_mix_decay.*", "*.ssm_[ad].*", "*_res_score.*",
    "*_resid_*", "*attn_pass_gate.*", "*stream_embd*", "masked_embd_*", "lilicorr.*_embedding.*",
    "*_clip.weight", "*ssmax*",
)  # fmt: skip
# Of all that is left, those on which it aborts. The rest are left for their accuracy.
_needs_floats = _any_of(
    "*_norm.*", "*.bias", "*.patch_embd*", "v.position_embd*", "mm.input_projection.weight"
)
# Projectors (tools/mtmd) have no such table, and use their tensors in many ways. These are the
# linear layers of their transformer blocks and MLPs.
_is_projectors_linear_layer = _any_of(
    "*blk.*attn_[qkv].weight", "*blk.*attn_qkv.weight", "*blk.*attn_out.weight",
    "*blk.*.ffn_up*", "*blk.*.ffn_gate*", "*blk.*.ffn_down*", "*.fc.weight", "*.fc[12].weight",
    "mm.[0-9].weight", "mm.*.mlp.[0-9].weight", "mm.up.*", "mm.gate.*", "mm.down.*",
    "v.sam.blk.*.attn.qkv.*", "v.sam.blk.*.attn.out.*", "v.sam.blk.*.mlp.*",
)  # fmt: skip

# The weights whose `.scale` it reads: `load_tensors` in src/llama-model.cpp.
reads_scale_of = re.compile(
    r"output\.weight|blk\.\d+\.(attn_(q|k|v|qkv|gate|output)|ffn_(gate|up|down)(_exps|_shexp)?"
    r"|ffn_gate_up_exps|ssm_(in|out|alpha|beta)|nextn\.(eh_proj|shared_head_head))\.weight"
).fullmatch
# Where it also applies them, in build 9222 as well. That build ignores Qwen2's scales, and even
# the newest ignores that of DeepSeek's `attn_q`. tests/test_llama_cpp.py runs each of these.
SCALED_ARCHITECTURES = "llama", "qwen3", "qwen3moe"
_is_scaled = re.compile(
    r"(output|blk\.\d+\.(attn_(q|k|v|output)|ffn_(gate|up|down)(_exps)?))\.weight"
).fullmatch
_IN_A_BLOCK = re.compile(r"(^|\.)blk\.\d")


class Rules(NamedTuple):
    """For one of its models."""

    architecture: str

    def keeps_as_floats(self, name: str, shape: tuple[int, ...]) -> bool:
        is_vector = prod(shape[:-1]) == 1  # ggml drops leading axes of length 1
        if is_vector or not name.endswith("weight") or is_left_everywhere(name):
            return True
        if self.architecture == "clip":
            is_filter = len(shape) > 2 and "_exps." not in name
            return is_filter or not _is_projectors_linear_layer(name)
        is_left_here = _LEFT_IN.get(self.architecture)
        return bool(_is_elementwise(name) or (is_left_here and is_left_here(name)))

    def applies_scale_of(self, name: str) -> bool:
        return self.architecture in SCALED_ARCHITECTURES and bool(_is_scaled(name))


def rules_for(names: Collection[str], metadata: Mapping[str, Any]) -> Rules | None:
    """None unless the model is named as llama.cpp's are: other programs use GGUF too."""
    architecture = str(metadata.get("general.architecture", ""))
    is_named_so = "token_embd.weight" in names or any(map(_IN_A_BLOCK.search, names))
    return Rules(architecture) if is_named_so or architecture == "clip" else None


def objections(entries: Mapping[str, Entry], metadata: Mapping[str, Any]) -> Iterator[str]:
    """Each reason why llama.cpp may not run a model of its own, once it holds these tensors."""
    if not (rules := rules_for(entries, metadata)):
        return
    packed = {name: entry for name, entry in entries.items() if isinstance(entry, Packed)}
    if floats := [name for name in packed if _needs_floats(name) or _is_elementwise(name)]:
        yield f"llama.cpp may abort, since it expects floats in {listed(floats)}."
    scaled = [name for name in packed if needs_scale_tensor(packed[name].fact.format)]
    if unread := [name for name in scaled if not reads_scale_of(name)]:
        yield (
            f"llama.cpp may refuse it, since it reads no tensor scale for {listed(unread)}. Use "
            "ggml_nvfp4 or another format for them."
        )
    elif unsure := [name for name in scaled if not rules.applies_scale_of(name)]:
        yield (
            f"llama.cpp may ignore the tensor scales of {listed(unsure)}, depending on its build "
            "and the architecture. ggml_nvfp4 has none."
        )
