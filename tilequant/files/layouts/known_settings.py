"""The keys of each library's quantization config that are understood, and their known values.

A key's rule is `ANY`, the values that are read (in lower case), or the rules of a nested table.
The rule under "*" is for every other key of its table, such as the names of layers.
"""

from typing import Any

Rules = dict[str, Any]
ANY = None


def _any(*lines: str) -> Rules:
    return dict.fromkeys(" ".join(lines).split(), ANY)


# These cannot change what stored codes mean, whichever library wrote them.
_HARMLESS = _any(
    # Who wrote it
    "quant_method method quant_library producer provider meta autoround_version",
    "model_name_or_path model_file_base_name global_compression_ratio quantization_status",
    # Which layers were quantized
    "ignore ignored_layers ignored_layers_match_mode exclude_modules modules_to_not_convert",
    "modules_to_convert modules_in_block_to_quantize block_name_to_quantize lm_head targets",
    "module_name_preceding_first_block to_quant_block_names quant_block_list supported_types",
    # How the codes were chosen
    "dataset tokenizer pad_token_id batch_size nsamples seqlen model_seqlen cache_block_outputs",
    "damp_percent damp_auto_increment true_sequential act_group_aware hyb_act mse iters lr",
    "minmax_lr amp gradient_accumulate_steps low_gpu_mem_usage enable_minmax_tuning",
    "enable_quanted_input enable_norm_bias_tuning train_bs observer observer_kwargs model_free",
    "disable_opt_rtn enable_alg_ext low_cpu_mem_usage",
    # How activations and the KV cache are rounded
    "activation activation_scheme activation_scale_ub input_activations output_activations",
    "attention_input_activations act_bits act_data_type act_group_size act_sym act_dynamic",
    "kv_cache_scheme kv_cache_quant_algo kv_cache_quantized_layers kv_cache_schema_version",
    "kv_cache_deployment_supported static_kv_dtype static_kv_granularity static_attention_dtype",
    "static_attention_granularity act_per_tensor",
    # Which kernels its own library should run
    "backend use_exllama disable_exllama exllama_config use_cuda_fp16 max_input_length do_fuse",
    "fuse_max_seq_len modules_to_fuse dequantize run_compressed use_optimized_inference",
)

_GROUPS = _HARMLESS | _any(
    "bits w_bit wbits group_size q_group_size sym zero_point desc_act static_groups pack_dtype",
    "scale_dtype",
)
_AUTO_ROUND_LAYER = _GROUPS | {
    "data_type": (
        *("int", "int_sym", "int_asym", "float", "fp", "fp8", "bf16", "fp16"),
        *("mx_fp", "mx_fp4", "mx_fp8", "mx_fp_rceil", "nv_fp", "nv_fp4"),
    )
}
# GPTQModel and AutoRound can give single layers other settings.
_INTEGERS = _AUTO_ROUND_LAYER | {
    "dynamic": {"*": _GROUPS},
    "extra_config": {"*": _AUTO_ROUND_LAYER},
}
_GPTQ = _INTEGERS | {"is_marlin_format": ("false",), "packing_format": ("auto_round:auto_gptq",)}
_GPTQ |= dict.fromkeys(("checkpoint_format", "format"), ("gptq", "gptq_v2"))
_AWQ = _INTEGERS | dict.fromkeys(("version", "checkpoint_format", "format"), ("gemm",))
_AWQ |= {"packing_format": ("auto_round:auto_awq",)}

_FP8_TYPES = "fp8", "e4m3", "e5m2", "float8_e4m3fn", "float8_e5m2"
_FP8_LAYER = _GROUPS | _any("weight_block_size weight_per_tensor")
_FP8_LAYER |= dict.fromkeys(("fmt", "format", "checkpoint_format"), _FP8_TYPES)
_FP8_LAYER |= {"weight_scale_method": ("tensor", "row", "block")}
_FP8 = _INTEGERS | _FP8_LAYER
_FP8 |= dict.fromkeys(("expert_dtype", "store_dtype"), ("fp8", "fp4", "mxfp4"))
_FP8 |= {
    "scale_fmt": ("float", "float32", "ue8m0"),
    "weight_scale_semantics": ("inverse",),
    "dynamic": {"*": _FP8_LAYER},
}

# AutoRound's `packing_format` for integers, as the settings of the layout that it copies.
AUTO_ROUND_PACKINGS = {
    "auto": {"quant_method": "gptq"},
    "auto_round:auto_gptq": {"quant_method": "gptq"},
    "auto_round:gptq": {"quant_method": "gptq"},
    "auto_round": {"quant_method": "gptq", "checkpoint_format": "gptq_v2"},
    "auto_round:gptqmodel": {"quant_method": "gptq", "checkpoint_format": "gptq_v2"},
    "auto_round:auto_awq": {"quant_method": "awq"},
    "auto_round:awq": {"quant_method": "awq"},
}
_AUTO_ROUND = _FP8 | {
    "packing_format": (
        *AUTO_ROUND_PACKINGS,
        *("auto_round:llm_compressor", "auto_round:fp8", "auto_round:fp8_static"),
        *("auto_round:mlx", "mlx"),
    )
}

_PACKINGS = (
    *("dense", "fakequant", "mixed-precision", "naive-quantized", "int-quantized"),
    *("float-quantized", "pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized"),
    *("mxfp6-pack-quantized", "mxfp8-quantized"),
)
_SCALE_TYPES = "uint8", "float8_e8m0fnu", "float8_e4m3fn", "float16", "bfloat16", "float32"
_WEIGHTS = _HARMLESS | _any("num_bits symmetric group_size block_structure dynamic zp_dtype")
_WEIGHTS |= {
    "type": ("int", "float"),
    "strategy": ("tensor", "channel", "group", "tensor_group", "block"),
    "actorder": ("false", "true", "weight", "static", "group", "dynamic"),
    "scale_dtype": (*_SCALE_TYPES, *(f"torch.{name}" for name in _SCALE_TYPES)),
}
_SCHEME = _HARMLESS | {"weights": _WEIGHTS, "format": _PACKINGS}
_SPARSITY = _HARMLESS | _any("global_sparsity sparsity_structure registry_requires_subclass")
_COMPRESSED_TENSORS = _HARMLESS | _any("version transform_config moe_sparsity_config")
_COMPRESSED_TENSORS |= {
    "format": _PACKINGS,
    "config_groups": {"*": _SCHEME},
    "sparsity_config": _SPARSITY | {"format": ("dense",)},
}

# The last two stand for tensors, which are accounted for if they are there.
_MODELOPT_LAYER = _HARMLESS | _any("group_size pre_quant_scale lora_rank")
_MODELOPT_LAYER |= {
    "has_zero_point": ("false",),
    "quant_algo": (
        *("fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "fp8_pb_real", "mxfp8"),
        *("nvfp4", "nvfp4_awq", "nvfp4_svd", "w4a16_nvfp4", "w4a8_nvfp4_fp8"),
        *("mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8", "w8a16", "w8a8_sq_per_channel"),
        "mixed_precision",
    ),
}
_MODELOPT = _MODELOPT_LAYER | {
    "config_groups": {"*": _SCHEME | _MODELOPT_LAYER},
    "quantized_layers": {"*": _MODELOPT_LAYER},
}

_BITSANDBYTES = _GROUPS | _any(
    "load_in_4bit load_in_8bit _load_in_4bit _load_in_8bit bnb_4bit_compute_dtype",
    "bnb_4bit_quant_type bnb_4bit_use_double_quant bnb_4bit_quant_storage llm_int8_threshold",
    "llm_int8_skip_modules llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight",
    "format checkpoint_format block_size compress_statistics",  # each layer has its own copy
)

_COMFY_FORMATS = "nvfp4", "mxfp8", "float8_e4m3fn", "float8_e5m2", "int8_tensorwise"
_COMFY = _any("quant_method full_precision_matrix_mult num_experts convrot_groupsize")
_COMFY |= {"format": _COMFY_FORMATS, "convrot": ("false",)}

KNOWN: dict[str, Rules] = {
    "gptq": _GPTQ,
    "awq": _AWQ,
    "auto-round": _AUTO_ROUND,
    "compressed-tensors": _COMPRESSED_TENSORS,
    "modelopt": _MODELOPT,
    "bitsandbytes": _BITSANDBYTES,
    "mlx": _HARMLESS | _any("bits group_size mode global_scale"),
    "comfy": _COMFY,
    "mxfp4": _HARMLESS,
    **dict.fromkeys(("fp8", "mxfp8", "fbgemm_fp8", ""), _FP8),
}
