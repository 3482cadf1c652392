"""Other libraries' checkpoints decode as those libraries decode them."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import tilequant as tq
from support import CHECKPOINTS, assert_close, assert_same, gaussian, reference_product
from tilequant.files import containers, safetensors_file

VECTORS = CHECKPOINTS / "vectors"
NAMED = {
    "gpt-oss": "mxfp4",
    "fp8-tiles": "fp8_block",
    "modelopt-nvfp4": "nvfp4",
    "compressed-nvfp4": "nvfp4",
    "compressed-mxfp4": "mxfp4",
    "compressed-mxfp8": "mxfp8",
    "compressed-w4": "Format('q4f', 128, 'bf16')",
    "bitsandbytes-nf4": "nf4",
    "awq": "Format('u4', 64, 'f16', zero_point=True)",
}
each_vector = pytest.mark.parametrize("name", sorted(path.name for path in VECTORS.iterdir()))


def folder_with(path, tensors, settings=None, file="config.json"):
    save_file(
        {name: np.array(a, order="C") for name, a in tensors.items()}, path / "model.safetensors"
    )
    if settings:
        config = {"quantization_config": settings} if file == "config.json" else settings
        (path / file).write_text(json.dumps(config))
    return path


def stored_in(name):
    """The arrays and the settings of a vector, to be damaged."""
    config = VECTORS / name / "config.json"
    settings = next(iter(json.loads(config.read_text()).values())) if config.exists() else None
    data = containers.mapped(VECTORS / name / "model.safetensors")
    return safetensors_file.read(data).entries, settings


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
@pytest.mark.filterwarnings("ignore:load")
def test_a_part_of_the_wrong_shape_or_type_fails_by_name(name, tmp_path):
    arrays, settings = stored_in(name)
    expected = {key: w.shape for key, w in tq.load(VECTORS / name).items()}
    damages = (
        lambda a: np.atleast_1d(a)[:0],
        lambda a: np.stack([a, a]),
        lambda a: np.concatenate([np.atleast_1d(a)] * 2, -1),
        lambda a: np.zeros(a.shape, np.float64),
    )
    for number, (part, damage) in enumerate((part, one) for part in arrays for one in damages):
        (folder := tmp_path / str(number)).mkdir()
        folder_with(folder, {**arrays, part: damage(arrays[part])}, settings)
        model = tq.load(folder)
        for key in model.keys() & expected.keys():
            try:
                found = model._makers[key]()
            except ValueError:
                with pytest.raises(ValueError, match=f"{number}: tensor '{key}'"):
                    model[key]
            else:  # unharmed, no longer a layer, or a layer in the shape that its codes now have
                assert found.shape in (expected[key], damage(arrays[part]).shape) or key in arrays


def gptq_layer(code, zero_word, scales, group_of):
    k = len(group_of)
    return {
        "layer.qweight": np.full((k // 8, 8), code * 0x11111111, np.uint32).view(np.int32),
        "layer.qzeros": np.full((len(scales), 1), zero_word, np.uint32).view(np.int32),
        "layer.scales": np.float16(scales)[:, None].repeat(8, 1),
        "layer.g_idx": np.int32(group_of),
    }


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}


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
