"""Which matrices `tilequant quantize` takes, along which axis, and with what scales."""

import json

import gguf
import ml_dtypes
import numpy as np
import pytest

import tilequant as tq
import tiny_models
from checkpoint_support import folder_with, stored_in
from support import assert_same, gaussian, quantized, relative_error, weights
from tilequant.cli import main
from tilequant.commands import timing


@pytest.fixture
def convert(tmp_path, capsys):
    """Gives the path written, the command's JSON, and its warnings."""

    def run(tensors, metadata=None, format="q4_0", to=".gguf", options=()):
        source = tmp_path / ("in.gguf" if metadata else "in.safetensors")
        tq.save(source, tensors, metadata=metadata)
        target = tmp_path / f"out{to}"
        command = ["quantize", str(source), str(target), "--format", format, *options]
        assert main([*command, "--json"]) == 0
        printed, warned = capsys.readouterr()
        return target, json.loads(printed), warned

    return run


def types_in(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def test_a_projector_keeps_what_is_not_a_linear_layer(convert):
    tensors, metadata = tiny_models.projector()
    left = ["v.sam.blk.0.attn.pos_h.weight", "resampler.query", "a.blk.0.conv_pw1.weight"]
    tensors |= dict.fromkeys(left, weights(4, 64)) | {"mm.0.weight": weights(4, 4, 32, 32)}
    path, report, warned = convert(tensors, metadata)
    left += "v.position_embd.weight", "v.patch_embd.weight", "mm.input_projection.weight"
    assert {*left, "mm.0.weight"} == set(report["left"]) == set(report["notes"])
    assert ({types_in(path)[name] for name in left}, warned) == ({"F32"}, "")
    *_, warned = convert(tensors, metadata, options=["--include", "mm.i*"])
    assert "llama.cpp may abort" in warned and "mm.input_projection.weight" in warned


@pytest.mark.parametrize(("architecture", "kind"), [("llama", "Q4_0"), ("limite", "F32")])
def test_some_rules_are_one_architectures(convert, architecture, kind):
    tensors = dict.fromkeys(["blk.0.attn_gate.weight", "blk.0.attn_q.weight"], weights(4, 64))
    path, *_ = convert(tensors, {"general.architecture": architecture})
    assert list(types_in(path).values()) == [kind, "Q4_0"]


def test_nvfp4_gets_a_scale_only_where_llama_cpp_applies_it(convert):
    sizes = {"attn_q": 0.001, "attn_q_a": 0.02, "ssm_x": 0.001}
    tensors = {f"blk.0.{name}.weight": gaussian(8, 64) * size for name, size in sizes.items()}
    path, report, warned = convert(tensors, {"general.architecture": "llama"}, "nvfp4")
    assert list(types_in(path).values()) == ["NVFP4", "F32", "NVFP4", "Q4_0"]
    assert (list(report["notes"]), warned) == (list(tensors)[1:], "")
    model = tq.load(path)
    assert model.metadata["general.file_type"] == gguf.LlamaFileType.MOSTLY_NVFP4
    assert all(relative_error(model[name], values) < 0.12 for name, values in tensors.items())


@pytest.mark.parametrize("architecture", ["llama", "gemma4"])
@pytest.mark.parametrize("format", ["nvfp4", "ggml_nvfp4"])
def test_a_scale_that_the_model_has_is_kept_in_its_values(convert, architecture, format):
    tensors, metadata = tiny_models.mixture(architecture, has_scale=True)
    path, *_ = convert(tensors, metadata, format)
    scaled = tensors["blk.0.ffn_down_exps.weight"] * np.reshape([4, 0.5, 8, 2], (4, 1, 1))
    for got, expected in zip(tq.load(path)["blk.0.ffn_down_exps.weight"], scaled, strict=True):
        assert relative_error(got, expected) < 0.11


def test_a_scale_goes_along_with_other_formats(convert):
    path, _, warned = convert(*tiny_models.mixture(has_scale=True))
    with pytest.warns(UserWarning, match="'blk.0.ffn_down_exps.scale' may change"):
        assert (tq.load(path)["blk.0.ffn_down_exps.scale"].tolist(), warned) == ([4, 0.5, 8, 2], "")


def test_types_without_an_encoder_are_requantized_or_passed_through(convert, capsys):
    blocks = np.random.default_rng(0).integers(0, 48, (2, 66), np.uint8)
    iq = tq.frombuffer(blocks.tobytes(), "iq2_xxs", (2, 256))
    fp8 = gaussian(2, 64).astype(ml_dtypes.float8_e4m3fn)
    tensors = {"kept.weight": iq, "iq.weight": iq, "fp8.weight": fp8, "pair.weight": fp8}
    tensors["pair.scale"] = np.float32([0.25])
    options = "--exclude", "kept.*"
    path, report, _ = convert(tensors, {"general.architecture": "mine"}, "q8_0", options=options)
    model = tq.load(path)
    assert (report["left"], model["kept.weight"].tobytes()) == (["kept.weight"], iq.tobytes())
    floats = fp8.astype(np.float32)
    for name, values in ("iq", iq.dequantize()), ("fp8", floats), ("pair", floats / 4):
        assert model[f"{name}.weight"].tobytes() == tq.quantize(values, "q8_0").tobytes()
    assert main(["quantize", str(path), str(path), "--format", "iq2_xxs"]) == 1
    assert "no encoder" in capsys.readouterr().err


def test_a_gguf_without_an_architecture_gets_a_warning(convert):
    tensors = {"model.layers.0.mlp.up_proj.weight": weights(4, 64)}
    *_, warned = convert(tensors)
    assert "llama.cpp will not run" in warned and "convert_hf_to_gguf.py" in warned
    assert convert(tensors, to=".safetensors")[2] == ""


def test_every_matrix_that_is_left_is_named(convert, tmp_path, capsys):
    left = {f"{at}.router.weight": weights(4, 64) for at in range(20)}
    left |= {dtype: np.ones((2, 64), dtype) for dtype in ("int8", "uint8", "int32", "bool")}
    left["fp8"] = np.ones((2, 64), ml_dtypes.float8_e4m3fn)
    left |= {"empty": np.ones((0, 64)), "excluded": weights(4, 64), "odd": weights(4, 40)}
    tensors = left | {"taken": weights(4, 64), "vector": weights(64)}
    _, report, _ = convert(tensors, to=".safetensors", options=["--exclude", "excluded"])
    assert set(report["left"]) == left.keys() == {*report["notes"], "excluded"}
    files = str(tmp_path / "in.safetensors"), str(tmp_path / "out.safetensors")
    assert main(["quantize", *files, "--format", "q4_0", "--include", "taken"]) == 0
    assert left.keys() <= set(capsys.readouterr().out.replace(",", "").replace(":", "").split())


@pytest.mark.parametrize(("extra", "code"), [({}, 0), ({"layer.rotation": weights(32, 32)}, 1)])
def test_only_tensors_that_might_be_taken_for_weights_stop_it(tmp_path, capsys, extra, code):
    arrays, settings = stored_in("gptq-v2-4bit")
    folder_with(tmp_path, arrays | extra, settings | {"new_option": 1})
    assert main(["quantize", str(tmp_path), str(tmp_path / "a.gguf"), "--format", "q8_0"]) == code
    assert ("--include" if code else "'new_option'") in capsys.readouterr().err


def gpt2(width=64):
    shapes = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4)}
    return {f"h.0.{name}.weight": weights(k * width, n * width) for name, (k, n) in shapes.items()}


def assert_blocks_along_first_axis(w, values):
    assert_same(w.dequantize(), tq.quantize(np.asarray(values).mT, "q4_0").dequantize().mT)


@pytest.mark.parametrize("to", [".gguf", ".safetensors"])
def test_conv1d_keeps_its_shape_and_gets_blocks_along_k(convert, tmp_path, to):
    layers = gpt2()
    path, report, _ = convert(layers | {"wte.weight": weights(96, 64)}, to=to)
    assert set(report["transposed"]) == layers.keys()
    tq.save(copy := tmp_path / f"copy{to}", tq.load(path))
    assert main(["quantize", str(path), str(path), "--format", "q8_0"]) == 0
    for name, values in layers.items():
        assert_blocks_along_first_axis(tq.load(copy)[name], values)
        assert relative_error(tq.load(path)[name], values) < 0.12
    assert_same(tq.load(copy)["wte.weight"], quantized("q4_0", 96, 64))


def test_a_gguf_that_a_program_runs_keeps_its_stored_shapes(convert):
    path, report, _ = convert({"text_projection": weights(64, 32)}, {"general.architecture": "sd3"})
    assert (report["transposed"], list(gguf.GGUFReader(path).tensors[0].shape)) == ([], [32, 64])


def test_a_replaced_view_is_not_transposed_again(convert):
    path, *_ = convert(gpt2())
    w, name = quantized("q4_0", 64, 64), "h.0.attn.c_proj.weight"
    tq.save(path, {**tq.load(path), name: w}, metadata=tq.load(path).metadata)
    assert_same(tq.load(path)[name], w)


@pytest.mark.parametrize(
    ("shapes", "model_type", "count"),
    [
        ({"attn.c_proj.weight": (64, 64)}, "gpt2", 1),
        ({"attn.c_proj.weight": (64, 64), "attn.c_attn.weight": (96, 64)}, "gpt_bigcode", 0),
        ({"c_proj.weight": (64, 64), "c_attn.weight": (192, 64)}, "gpt2", 0),  # nanoGPT's
        ({"fc.weight": (64, 32), "fc.bias": (32,)}, None, 1),
        ({"fc.weight": (64, 32), "fc.bias": (64,)}, None, 0),
        ({"dense.kernel": (64, 64)}, None, 1),
        ({"experts.gate_up_proj": (2, 64, 64), "experts.down_proj": (2, 32, 64)}, None, 2),
        ({"experts.gate_up_proj": (2, 64, 64), "experts.down_proj": (2, 64, 32)}, None, 0),
    ],
)
@pytest.mark.parametrize("is_packed", [False, True])
def test_which_layers_are_transposed(convert, tmp_path, shapes, model_type, count, is_packed):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    tensors = {name: weights(*shape) for name, shape in shapes.items()}
    if is_packed:
        tensors |= {name: tq.quantize(w, "q8_0") for name, w in tensors.items() if w.ndim > 1}
    path, report, _ = convert(tensors, to=".safetensors")
    # GPTQ's square layers are (N, K) even in GPT-2.
    assert len(report["transposed"]) == (0 if is_packed and model_type else count)
    for name in report["transposed"]:
        assert_blocks_along_first_axis(tq.load(path)[name], tensors[name])


def test_compare_measures_along_k_too(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(timing, "SECONDS", 0)
    tq.save(path := tmp_path / "a.safetensors", {"c_attn.weight": weights(64, 192)})
    assert main(["compare", str(path), "--formats", "q4_0", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["timed_shape"] == [192, 64]
