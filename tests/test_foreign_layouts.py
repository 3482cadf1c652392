"""Other libraries' checkpoints decode as those libraries decode them."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import tilequant as tq
from checkpoint_support import GPTQ, VECTORS, folder_with, gptq_layer, stored_in
from support import assert_close, assert_same, gaussian, reference_product

pytestmark = pytest.mark.filterwarnings("error:load")
NAMED = {
    "gpt-oss": "mxfp4",
    "fp8-tiles": "fp8_block",
    "modelopt-nvfp4": "nvfp4",
    "compressed-nvfp4": "nvfp4",
    "compressed-mxfp4": "mxfp4",
    "comfy-nvfp4": "nvfp4",
    "deepseek-v4": "mxfp4",
    "modelopt-fp8-tiles": "fp8_block",
    "compressed-mxfp6": "mxfp6_e2m3",
    "compressed-mxfp8": "mxfp8",
    "compressed-w4": "Format('q4f', 128, 'bf16')",
    "bitsandbytes-nf4": "nf4",
    "awq": "Format('u4', 64, 'f16', zero_point=True)",
}
each_vector = pytest.mark.parametrize("name", sorted(path.name for path in VECTORS.iterdir()))


@each_vector
def test_it_decodes_as_its_owner_does(name):
    model, decoded = tq.load(VECTORS / name), load_file(VECTORS / name / "decoded.safetensors")
    assert model.keys() == decoded.keys()
    for key, expected in decoded.items():
        assert NAMED.get(name, model[key].format.name) == model[key].format.name
        assert_same(model[key].dequantize(expected.dtype), expected)


@pytest.mark.parametrize("name", ["gptq-v1-4bit", "awq", "gpt-oss", "bitsandbytes-nf4-double"])
def test_it_multiplies_packed(name):
    (w,) = tq.load(VECTORS / name).values()
    x = gaussian(3, w.shape[-1])
    assert_close(x @ w.mT, x.astype(float) @ w.dequantize().mT)


@each_vector
def test_it_survives_saving(name, tmp_path):
    tq.save(tmp_path / "copy.safetensors", model := tq.load(VECTORS / name))
    for key, w in tq.load(tmp_path / "copy.safetensors").items():
        assert w.fact == model[key].fact
        assert_same(w.dequantize(), model[key].dequantize())


@each_vector
@pytest.mark.usefixtures("recwarn")
def test_a_part_of_the_wrong_shape_or_type_fails_by_name(name, tmp_path):
    arrays, settings = stored_in(name)
    header = tq.load(VECTORS / name).metadata
    expected = {key: w.shape for key, w in tq.load(VECTORS / name).items()}
    damages = (
        lambda a: np.atleast_1d(a)[:0],
        lambda a: np.stack([a, a]),
        lambda a: np.concatenate([np.atleast_1d(a)] * 2, -1),
        lambda a: np.zeros(a.shape, np.float64),
    )
    for number, (part, damage) in enumerate((part, one) for part in arrays for one in damages):
        (folder := tmp_path / str(number)).mkdir()
        folder_with(folder, {**arrays, part: damage(arrays[part])}, settings, header=header)
        model = tq.load(folder)
        for key in model.keys() & expected.keys():
            try:
                found = model._makers[key]()
            except ValueError:
                with pytest.raises(ValueError, match=f"{number}: tensor '{key}'"):
                    model[key]
            else:  # unharmed, no longer a layer, or a layer in the shape that its codes now have
                assert found.shape in (expected[key], damage(arrays[part]).shape) or key in arrays


@pytest.mark.parametrize(
    ("settings", "word"), [({}, 0x77777777), ({"checkpoint_format": "gptq_v2"}, 0x88888888)]
)
def test_gptq_zeros_in_both_versions(tmp_path, settings, word):
    layer = gptq_layer(8, word, [1, 1], np.arange(256) // 128)
    w = tq.load(folder_with(tmp_path, layer, GPTQ | settings))["layer.weight"]
    assert w.format.name == "int4"
    assert_same(w.dequantize(), np.zeros((8, 256)))


def test_gptq_order(tmp_path):
    layer = gptq_layer(9, 0x77777777, [1, 10], np.arange(256) % 2)
    w = tq.load(folder_with(tmp_path, layer, GPTQ))["layer.weight"]
    assert_same(w.dequantize(), np.tile([1, 10], (8, 128)))
    assert_same(np.eye(2, 256) @ w.T, [[1] * 8, [10] * 8])
    with pytest.raises(ValueError, match="scattered"):
        tq.concatenate([w, w], axis=1)


def test_a_version_1_zero_of_0_wraps_by_field_unless_gptqmodel_wrote_it(tmp_path):
    layer = gptq_layer(8, 0x7777777F, [1], np.zeros(128))
    assert tq.load(folder_with(tmp_path, layer, GPTQ))["layer.weight"].dequantize()[
        :2, 0
    ].tolist() == [8, 0]


def test_settings_beside_an_older_config(tmp_path):
    layer = gptq_layer(9, 0x77777777, [1, 2], np.arange(256) // 128)
    del layer["layer.g_idx"]
    (tmp_path / "config.json").write_text('{"model_type": "llama"}', "utf-8-sig")
    model = tq.load(
        folder_with(tmp_path, layer, {"bits": 4, "group_size": 128}, "quantize_config.json")
    )
    assert model.config == {"model_type": "llama"}
    assert_same(model["layer.weight"].dequantize()[0, 127:129], [1, 2])


@pytest.mark.parametrize(
    ("settings", "group_of", "message"),
    [
        ({}, np.arange(256) > 9, "groups of one size"),
        ({}, np.arange(256) // 128 * 7, "groups of one size"),
        ({"checkpoint_format": "gptq_p"}, np.arange(256) // 128, "'gptq_p' layout"),
        ({"quant_method": "awq", "version": "gemv"}, np.arange(256) // 128, "'gemv'"),
    ],
)
def test_a_layer_that_cannot_be_read_spoils_no_other(tmp_path, settings, group_of, message):
    tensors = {**gptq_layer(9, 0, [1, 2], group_of), "norm": np.ones(3, np.float32)}
    model = tq.load(folder_with(tmp_path, tensors, GPTQ | settings))
    assert_same(model["norm"], [1, 1, 1])
    with pytest.raises(ValueError, match=f"'layer.weight'.*{message}"):
        model["layer.weight"]


@pytest.mark.parametrize(
    ("codes", "name", "value"),
    [("weight_packed", "weight_global_scale", [2688]), ("weight", "weight_scale_2", 1 / 2688)],
)
def test_both_conventions_for_the_nvfp4_tensor_scale(tmp_path, codes, name, value):
    tensors = {
        f"layer.{codes}": np.full((2, 8), 0x77, np.uint8),
        "layer.weight_scale": np.full((2, 1), 448, ml_dtypes.float8_e4m3fn),
        f"layer.{name}": np.float32(value),
        "layer.input_scale": np.float32(3),
    }
    model = tq.load(folder_with(tmp_path, tensors))
    assert sorted(model) == ["layer.input_scale", "layer.weight"]
    assert_same(model["layer.weight"].dequantize(), np.ones((2, 16)))


def test_parts_that_nothing_describes_come_with_a_warning(tmp_path):
    shutil.copy(VECTORS / "awq" / "model.safetensors", tmp_path)
    with pytest.warns(UserWarning, match="no config describes it"):
        assert tq.load(tmp_path)["layer.qweight"].dtype == np.int32


def test_a_layer_may_span_shards(tmp_path):
    arrays, settings = stored_in("gptq-v2-4bit")
    places = {name: f"part{at % 2}.safetensors" for at, name in enumerate(arrays)}
    for shard in set(places.values()):
        save_file(
            {name: arrays[name] for name in arrays if places[name] == shard}, tmp_path / shard
        )
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings}))
    w, x = tq.load(tmp_path)["layer.weight"], gaussian(2, 160)
    assert_close(x @ w.T, reference_product(x, tq.load(VECTORS / "gptq-v2-4bit")["layer.weight"]))


def test_layers_taller_than_a_band(tmp_path):
    for name in "awq", "gptq-v1-4bit":
        arrays, settings = stored_in(name)
        tall = {key: np.tile(a, 100) if a.ndim == 2 else a for key, a in arrays.items()}
        (folder := tmp_path / name).mkdir()
        w = tq.load(folder_with(folder, tall, settings))["layer.weight"]
        assert_same(w.dequantize(), np.tile(tq.load(VECTORS / name)["layer.weight"], (100, 1)))


def fp8(value, *shape):
    return np.full(shape, value, ml_dtypes.float8_e4m3fn)


FP8_TILES = {"quant_method": "fp8", "weight_block_size": [128, 128]}


@pytest.mark.parametrize(
    ("settings", "value"), [({}, 448 * 896), ({"weight_scale_semantics": "inverse"}, 0.5)]
)
def test_a_scale_inv_multiplies_unless_the_config_says_that_it_divides(tmp_path, settings, value):
    tensors = {"fc.weight": fp8(448, 2, 16), "fc.weight_scale_inv": np.float32([896, 896])}
    model = tq.load(folder_with(tmp_path, tensors, {"quant_method": "fp8", **settings}))
    assert_same(model["fc.weight"].dequantize(), np.full((2, 16), value))


def test_the_older_comfyui_name_for_a_scale_needs_no_config(tmp_path):
    tensors = {"fc.weight": fp8(256, 2, 16), "fc.scale_weight": np.float32(2**-10)}
    tensors |= {"fc.scale_input": np.float32(1), "scaled_fp8": fp8(0, 0)}
    model = tq.load(folder_with(tmp_path, tensors))
    assert_same(model["fc.weight"].dequantize(), np.full((2, 16), 0.25))


def test_deepseek_v4_experts_need_no_config(tmp_path):
    w = tq.load(folder_with(tmp_path, stored_in("deepseek-v4")[0]))["w1.weight"]
    assert_same(w.dequantize(), tq.load(VECTORS / "deepseek-v4")["w1.weight"].dequantize())


@pytest.mark.parametrize("suffix", ["_scale_inv", "_scale", "_weight_scale"])
@pytest.mark.parametrize("shape", [(2, 1, 1), (2,)])
def test_stacked_experts_keep_their_name(tmp_path, suffix, shape):
    tensors = {
        "experts.down_proj": fp8(1, 2, 128, 128),
        f"experts.down_proj{suffix}": np.float32([0.5, 0.25]).reshape(shape),
        "experts.down_proj_activation_scale": np.float32([1, 2]),
        "experts.down_proj_bias": np.zeros((2, 128), np.float32),
    }
    w = tq.load(folder_with(tmp_path, tensors, FP8_TILES))["experts.down_proj"]
    assert_same(w.dequantize(), np.float32([0.5, 0.25]).repeat(128 * 128).reshape(2, 128, 128))


def test_stacked_experts_in_nvfp4(tmp_path):
    tensors = {
        "experts.down_proj": np.full((2, 3, 8), 0x77, np.uint8),
        "experts.down_proj_weight_scale": fp8(2, 2, 3, 1),
        "experts.down_proj_weight_scale_2": np.float32([1, 0.25]),
    }
    w = tq.load(folder_with(tmp_path, tensors))["experts.down_proj"]
    assert_same(w.dequantize(), np.float32([12, 3]).repeat(3 * 16).reshape(2, 3, 16))


def assert_reads_as(model, name, key="layer.weight"):
    (expected,) = load_file(VECTORS / name / "decoded.safetensors").values()
    assert_same(model[key].dequantize(expected.dtype), expected)


@pytest.mark.parametrize("mark", [{"format": "nvfp4", "full_precision_matrix_mult": True}, "nvfp4"])
def test_a_comfyui_header_may_lack_the_prefix_of_the_names(tmp_path, mark):
    arrays = {f"model.diffusion_model.{k}": a for k, a in stored_in("comfy-nvfp4")[0].items()}
    header = {"_quantization_metadata": json.dumps({"layers": {"layer": mark}})}
    model = tq.load(folder_with(tmp_path, arrays, header=header))
    assert_reads_as(model, "comfy-nvfp4", "model.diffusion_model.layer.weight")


def test_the_older_key_compression_config(tmp_path):
    arrays, settings = stored_in("compressed-w4")
    (tmp_path / "config.json").write_text(json.dumps({"compression_config": settings}))
    assert_reads_as(tq.load(folder_with(tmp_path, arrays)), "compressed-w4")


def test_the_config_file_of_modelopt(tmp_path):
    settings = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8_PB_WO"}}
    folder_with(tmp_path, stored_in("modelopt-fp8-tiles")[0], settings, "hf_quant_config.json")
    assert_reads_as(tq.load(tmp_path), "modelopt-fp8-tiles")


def test_a_config_in_the_header(tmp_path):
    arrays, settings = stored_in("modelopt-int8")
    marks = json.dumps({"layers": {"layer": {"format": "w8a16"}}})
    header = {"quantization_config": json.dumps(settings), "_quantization_metadata": marks}
    assert_reads_as(tq.load(folder_with(tmp_path, arrays, header=header)), "modelopt-int8")


def test_a_version_that_only_quantize_config_gives(tmp_path):
    arrays, settings = stored_in("gptq-v2-4bit")
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings))
    del settings["checkpoint_format"]
    assert_reads_as(tq.load(folder_with(tmp_path, arrays, settings)), "gptq-v2-4bit")


def test_the_default_group_size_of_mlx(tmp_path):
    arrays, settings = stored_in("mlx")
    settings["default"] = {"group_size": None, "bits": 4, "mode": "affine"}
    w = tq.load(folder_with(tmp_path, arrays, settings))["default.weight"]
    assert_same(w.dequantize(), tq.load(VECTORS / "mlx")["default.weight"].dequantize())


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (
            "compressed-mxfp6",
            {"quant_method": "compressed-tensors", "format": "mxfp6-pack-quantized"},
        ),
        ("auto-round-gptq", {**GPTQ, "group_size": 32, "packing_format": "auto_round:auto_gptq"}),
        ("auto-round-gptq", {"quant_method": "auto-round", "bits": 4, "group_size": 32}),
    ],
)
def test_shorter_configs_for_the_same_layer(tmp_path, name, settings):
    assert_reads_as(tq.load(folder_with(tmp_path, stored_in(name)[0], settings)), name)
