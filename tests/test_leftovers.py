"""Whatever a checkpoint holds that could change a layer, and is not applied, raises or warns."""

import json
import re

import ml_dtypes
import numpy as np
import pytest

import tilequant as tq
from checkpoint_support import GPTQ, VECTORS, folder_with, gptq_layer, stored_in
from support import assert_same

pytestmark = pytest.mark.filterwarnings("error:load")
E4M3 = ml_dtypes.float8_e4m3fn
ONE_OF_EACH = (
    *("awq", "auto-round-gptq", "bitsandbytes-nf4", "comfy-scaled-fp8", "compressed-w4"),
    *("compressed-nvfp4", "fp8-tiles", "gptq-v2-4bit", "mlx-nvfp4-experts", "modelopt-nvfp4"),
    "modelopt-int8",
)


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def warnings_of(folder):
    with pytest.warns(UserWarning, match="^load: ") as caught:
        tq.load(folder)
    return "\n".join(str(warning.message) for warning in caught)


def with_setting(settings, path, value):
    *tables, key = path.split("/")
    table = settings
    for name in tables:
        table = table.setdefault(name, {})
    table[key] = value
    return settings


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_any_unknown_tensor_beside_a_quantized_weight_is_named(tmp_path, name):
    arrays, settings = stored_in(name)
    extras = {
        "pre_quant_scale": ones(96),
        "input_scale": ones(96),  # one for each channel
        "svdquant_lora_a": ones(2, 96),
        "v_input.weight": ones(16, 16),
        "weight_scale_3": ones(),
        "perm": ones(96, dtype=np.int32),
        "s": ones(),
    }
    tensors = arrays | {f"layer.{suffix}": array for suffix, array in extras.items()}
    said = warnings_of(folder_with(tmp_path, tensors, settings))
    for suffix in extras:
        assert f"'layer.weight' without 'layer.{suffix}'" in said


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_biases_and_the_scales_of_activations_stay_beside_it(tmp_path, name):
    arrays, settings = stored_in(name)
    scalars = "input_scale", "input_global_scale", "input_zero_point", "output_scale", "k_scale"
    others = {f"layer.{suffix}": ones() for suffix in scalars}
    others |= {"layer.bias": ones(20), "layer.v_scale": ones(8, 1), "layer_scale": ones(20)}
    others |= {"layer2.weight": ones(4, 32), "layer.e_score_correction_bias": ones(20)}
    model = tq.load(folder_with(tmp_path, arrays | others, settings))
    assert model.keys() == {"layer.weight", *others}


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("fp8-experts", "experts.down_proj_zero"),
        ("gpt-oss", "experts.down_proj_rotation"),
        ("fp8-tiles", "layer.weight_scale"),  # a second scale, which another layout would read
        ("compressed-fp8-rows", "layer.weight_global_scale"),
        ("compressed-nvfp4", "layer.weight_zero_point"),
        ("compressed-int8", "layer.weight_g_idx"),
        ("awq", "layer.g_idx"),
    ],
)
def test_a_part_that_its_layout_does_not_have(tmp_path, name, extra):
    arrays, settings = stored_in(name)
    assert extra in warnings_of(folder_with(tmp_path, arrays | {extra: ones(1)}, settings))


@pytest.mark.parametrize(
    ("codes", "dtype", "scale"),
    [
        ("fc.weight", E4M3, "fc.qscale_weight"),  # Mistral
        ("fc.weight", E4M3, "fc.alpha"),
        ("fc.weight", ml_dtypes.float8_e4m3fnuz, "fc.weight_scale"),
        ("fc.weight", np.int8, "fc.SCB"),  # bitsandbytes
        ("fc.weight", np.uint32, "fc.scales"),  # MLX
        ("fc.weight._data", np.int8, "fc.weight._scale"),  # Quanto
        ("fc._weight_qdata", np.int8, "fc._weight_scale"),  # torchao
        ("fc.W_q", np.uint8, "fc.zero"),  # HQQ
        ("fc.codes", np.int16, "fc.codebooks"),  # AQLM
        ("fc.trellis", np.int16, "fc.suh"),  # EXL3
        ("embed.embedding_quantized", np.uint8, "embed.embedding_scale"),  # Gemma
        ("experts.w13", E4M3, "experts.w13_sf"),
        ("weight", np.int8, "weight.q_scale"),
        ("fc.weight", np.int8, "fc.q_scale"),
        ("fc.weight", E4M3, "fc.weight_quantizer._amax"),
        ("fc.weight", E4M3, "fc_scale"),
        ("fc.weight", E4M3, "scales.fc.weight"),
        ("fc.kernel", E4M3, "fc.alpha"),
        ("experts.w1", E4M3, "experts.w1_s"),
    ],
)
def test_codes_in_no_known_layout_come_as_stored_with_a_warning(tmp_path, codes, dtype, scale):
    folder_with(tmp_path, {codes: ones(4, 32, dtype=dtype), scale: ones(4, 1)})
    with pytest.warns(UserWarning, match=f"'{codes}': these are codes .* no config describes it"):
        assert tq.load(tmp_path)[codes].dtype == dtype


@pytest.mark.parametrize("name", ["fc.weight", "experts.down_proj"])
def test_codes_whose_scales_are_missing(tmp_path, name):
    arrays, settings = stored_in("fp8-tiles")
    folder_with(tmp_path, arrays | {name: ones(4, 32, dtype=E4M3)}, settings)
    assert f"'{name}': these are codes" in warnings_of(tmp_path)


@pytest.mark.parametrize("suffix", ["pre_quant_scale", "scale_weight", "weight_scale"])
@pytest.mark.parametrize("format", [None, "q8_0"])
def test_the_scale_of_a_quantizer_beside_any_other_weight(tmp_path, suffix, format):
    w = tq.quantize(ones(4, 32), format) if format else ones(4, 32)
    tq.save(tmp_path / "model.safetensors", {"fc.weight": w, f"fc.{suffix}": ones(32)})
    assert f"'fc.{suffix}'" in warnings_of(tmp_path)


@pytest.mark.parametrize("dtype", [np.float16, E4M3])
def test_an_ordinary_model_gives_no_warning_even_when_cast_to_fp8(tmp_path, dtype):
    matrices = (
        *("attn.qkv.weight", "attn.in_proj_weight", "attn.logit_scale", "conv.weight_v"),
        *("scale_shift_table", "audio_scale_shift_table", "positional_embedding", "mask_token"),
    )
    vectors = (
        *("attn.qkv.bias", "attn.in_proj_bias", "attn.k_scale", "norm.weight", "norm.scale"),
        *("layer_scale_1", "ls1.gamma", "conv.weight_g", "logit_scale", "dense.biases"),
    )
    tensors = {name: ones(4, 32, dtype=dtype) for name in matrices}
    tensors |= {name: ones(32, dtype=dtype) for name in vectors}
    tensors |= {
        "attn.qkv.input_scale": ones(),
        "router.scale": ones(),
        "attn.bias": ones(1, 1, 8, 8, dtype=np.uint8),
        "attn.relative_position_index": ones(9, 9, dtype=np.int32),
        "mask": ones(8, 8, dtype=np.uint8),
        "position_ids": ones(1, 8, dtype=np.int64),
        "tokens": ones(2, 8, dtype=np.int8),
        "bn.num_batches_tracked": ones(dtype=np.int64),
    }
    model = tq.load(folder_with(tmp_path, tensors, header={"quantized_by": "nobody"}))
    assert model.keys() == tensors.keys()
    assert all(model[name].dtype == array.dtype for name, array in tensors.items())


@pytest.mark.parametrize(
    ("name", "path", "value"),
    [
        ("gptq-v2-4bit", "rotation", "hadamard"),
        ("gptq-v2-4bit", "adapter", {"name": "lora"}),
        ("gptq-v2-4bit", "dynamic/+:.*/format", "gptq"),
        ("auto-round-gptq", "rotation_config", {"block_size": 32}),
        ("auto-round-gptq", "extra_config/layer/data_type", "nf4"),
        ("awq", "low_nibble_first", False),
        ("fp8-tiles", "scale_layout", "column_major"),
        ("fp8-tiles", "quant_method", "quark"),
        ("modelopt-int8", "weight_scale_encoding", "ue5m3"),
        ("modelopt-int8", "quantized_layers/layer/quant_algo", "W8A8_ROTATED"),
        ("compressed-w4", "config_groups/group_0/weights/sub_block_structure", [1, 16]),
        ("compressed-w4", "config_groups/group_0/weights/type", "codebook"),
        ("compressed-w4", "config_groups/group_0/format", "marlin-24"),
        ("compressed-w4", "sparsity_config/format", "sparse-24-bitmask"),
        ("mlx-nvfp4-experts", "hadamard", {"group_size": 16}),
        ("mlx-nvfp4-experts", "layer/rotated", 1),
    ],
)
def test_a_setting_that_is_not_understood_warns(tmp_path, name, path, value):
    arrays, settings = stored_in(name)
    said = warnings_of(folder_with(tmp_path, arrays, with_setting(settings, path, value)))
    assert re.search(f"'layer.weight': the setting .*{path.split('/')[-1]}'? = ", said)


@pytest.mark.parametrize(
    ("name", "path", "value"),
    [
        ("gptq-v2-4bit", "is_marlin_format", True),
        ("gptq-v1-4bit", "packing_format", "auto_round"),
        ("awq", "format", "gemv_fast"),
        ("gptqmodel-fp8-row", "weight_scale_semantics", "logarithm"),
        ("fp8-tiles", "scale_fmt", "ue5m3"),
        ("modelopt-int8", "quant_algo", "W8A8_ROTATED"),
        ("modelopt-int8", "has_zero_point", True),
        ("compressed-nvfp4", "format", "nvfp4-swizzled"),
        ("compressed-w4", "config_groups/group_0/weights/symmetric", False),
        ("compressed-int8", "config_groups/group_0/weights/symmetric", False),
        ("compressed-w4", "config_groups/group_0/weights/actorder", "group"),
        ("auto-round-gptq", "desc_act", True),
        ("mlx-nvfp4-experts", "layer/mode", "affine"),
    ],
)
def test_another_packing_or_a_missing_part_refuses_the_layer(tmp_path, name, path, value):
    arrays, settings = stored_in(name)
    folder_with(tmp_path, arrays | {"norm": ones(2)}, with_setting(settings, path, value))
    model = tq.load(tmp_path)
    assert_same(model["norm"], [1, 1])
    with pytest.raises(ValueError, match=f"'layer.weight'.*{path.split('/')[-1]}"):
        model["layer.weight"]


def test_settings_that_are_empty_or_only_say_how_it_was_made(tmp_path):
    arrays, settings = stored_in("gptq-v2-4bit")
    settings |= {"rotation": None, "adapter": {}, "dataset": "c4", "damp_percent": 0.1}
    settings |= {"dynamic": {"-:.*gate": {}, "+:.*up": {"bits": 8}}, "use_exllama": True}
    assert list(tq.load(folder_with(tmp_path, arrays, settings))) == ["layer.weight"]


def transformed(folder, location):
    arrays, settings = stored_in("compressed-w4")
    uses = [{"targets": ["re:.*down"], "location": at} for at in ("weight_input", location)]
    settings["transform_config"] = {"config_groups": {"v": {"type": "hadamard", "apply": uses}}}
    return folder_with(folder, arrays, settings)


@pytest.mark.parametrize("location", ["input", "output", "k_cache", "q_attn"])
def test_an_online_transform(tmp_path, location):
    said = warnings_of(transformed(tmp_path, location))
    assert re.search(f"'layer.weight'.*transform_config.*'{location}' of .*down", said)


def test_transforms_that_are_folded_into_the_weights(tmp_path):
    assert list(tq.load(transformed(tmp_path, "weight_output"))) == ["layer.weight"]


@pytest.mark.parametrize(("label", "word"), [("gptq", 0x88888888), ("gptq_v2", 0x77777777)])
def test_symmetric_gptq_with_the_other_version_as_its_label(tmp_path, label, word):
    layer, settings = gptq_layer(8, word, [1], np.zeros(128)), GPTQ | {"checkpoint_format": label}
    said = warnings_of(folder_with(tmp_path, layer, settings | {"sym": True}))
    assert re.search("'layer.weight'.*qzeros.*checkpoint_format", said)
    assert list(tq.load(folder_with(tmp_path, layer, settings | {"sym": False})))


def marked(arrays, mark):
    return arrays | {"layer.comfy_quant": np.frombuffer(mark.encode(), np.uint8)}


@pytest.mark.parametrize(
    ("name", "mark", "message"),
    [
        ("modelopt-int8", '{"format": "int8_tensorwise", "convrot": true}', "convrot"),
        ("modelopt-int8", '{"format": "int8_tensorwise", "params": {"convrot": true}}', "convrot"),
        ("modelopt-int8", '{"format": "convrot_w4a4"}', "convrot_w4a4"),
        ("modelopt-int8", '{"format": "float8_e4m3fn"}', "holds int8"),
        ("comfy-nvfp4", '{"format": ', "packing is unknown"),
        ("modelopt-nvfp4", '{"format": "nvfp4"}', r"must have shape \(128, 8\)"),
    ],
)
def test_a_comfyui_mark_that_cannot_be_followed(tmp_path, name, mark, message):
    model = tq.load(folder_with(tmp_path, marked(stored_in(name)[0], mark)))
    with pytest.raises(ValueError, match=f"'layer.weight'.*{message}"):
        model["layer.weight"]


def test_an_unknown_field_of_a_comfyui_mark(tmp_path):
    arrays = marked(stored_in("comfy-nvfp4")[0], '{"format": "nvfp4", "hi_first": false}')
    assert "'hi_first' = False" in warnings_of(folder_with(tmp_path, arrays))


@pytest.mark.parametrize("text", ['{"layers": {"other": {"format": "nvfp4"}}}', "{", "[]"])
def test_nvfp4_that_a_comfyui_header_does_not_list(tmp_path, text):
    folder_with(tmp_path, stored_in("modelopt-nvfp4")[0], header={"_quantization_metadata": text})
    with pytest.raises(ValueError, match=r"'layer\.weight'.*packing is unknown"):
        tq.load(tmp_path)["layer.weight"]


def test_marks_in_the_header_that_are_not_followed(tmp_path):
    header = {
        "quantization_config": json.dumps({"quant_method": "modelopt", "quant_algo": "NVFP4"}),
        "_quantization_metadata": json.dumps({"layers": {"layer": {"format": "nvfp4"}}}),
        "nibble_order": "high",
    }
    said = warnings_of(folder_with(tmp_path, stored_in("modelopt-nvfp4")[0], header=header))
    assert "enable_swizzle_layout" in said
    assert "'layer.weight': the header's 'nibble_order'" in said


def test_an_unknown_field_of_a_quant_state(tmp_path):
    arrays, name = stored_in("bitsandbytes-nf4")[0], "layer.weight.quant_state.bitsandbytes__nf4"
    fields = json.loads(arrays[name].tobytes()) | {"packing_format_for_cpu": True}
    arrays[name] = np.frombuffer(json.dumps(fields).encode(), np.uint8)
    with pytest.raises(ValueError, match=r"'layer\.weight'.*packing_format_for_cpu"):
        tq.load(folder_with(tmp_path, arrays))["layer.weight"]


def test_our_copy_of_a_layer_owes_nothing_to_the_marks_and_config_around_it(tmp_path):
    model = tq.load(VECTORS / "comfy-nvfp4")
    tq.save(tmp_path / "model.safetensors", model, metadata=model.metadata)
    settings = GPTQ | {"checkpoint_format": "marlin"}
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings}))
    assert_same(tq.load(tmp_path)["layer.weight"].dequantize(), model["layer.weight"].dequantize())


def test_one_warning_serves_all_the_layers_with_one_fault(tmp_path):
    arrays = stored_in("modelopt-nvfp4")[0] | {"layer.pre_quant_scale": ones(96)}
    folder_with(tmp_path, {f"{n}.{name}": arrays[name] for n in range(50) for name in arrays})
    assert re.fullmatch("load: .* and 46 more: .*Multiply x by it first.", warnings_of(tmp_path))


@pytest.mark.parametrize("name", ["model.hadamard_matrix", "mlp.input_rot", "mlp.act.scales"])
def test_a_transform_that_is_kept_outside_the_layers(tmp_path, name):
    arrays, settings = stored_in("awq")
    assert f"'{name}'" in warnings_of(folder_with(tmp_path, arrays | {name: ones(16)}, settings))


@pytest.mark.parametrize("place", ["config", "header", "quantize_config.json"])
@pytest.mark.parametrize("other", ["gptq", "gptq_v2"])
def test_copies_of_the_config_must_agree_on_the_packing(tmp_path, place, other):
    arrays, settings = stored_in("gptq-v2-4bit")
    copy, header = {"quant_method": "gptq", "format": other}, {"gptq_quant_method": "gptq"}
    if place == "config":
        settings |= copy
    elif place == "header":
        header["quantization_config"] = json.dumps(copy)
    else:
        (tmp_path / place).write_text(json.dumps(copy))
    folder_with(tmp_path, arrays, settings, header=header)
    if other == "gptq":
        assert "checkpoint_format = 'gptq' and 'gptq_v2'" in warnings_of(tmp_path)
    else:
        assert list(tq.load(tmp_path)) == ["layer.weight"]
