"""`tilequant quantize` with `--calibrate`, `--imatrix` and `--bits`, judged by what it writes."""

import struct
from pathlib import Path

import gguf
import numpy as np
import pytest

import tilequant as tq
from support import gaussian
from test_cli import json_from
from test_llama_cpp import saved
from tilequant.cli import main

transformers = pytest.importorskip("transformers", "5.27")
import torch  # noqa: E402

import test_pretrained_gguf as ggufs  # noqa: E402
from test_evaluate import save_tokenizer  # noqa: E402
from tilequant.transformers import calibrating, from_pretrained  # noqa: E402
from tiny_transformers import tiny  # noqa: E402

LLAMA = "LlamaForCausalLM"
IDS = [3 + at * at % 50 for at in range(64)]
CALIBRATE = "--calibrate", "text.txt", "--context", "32", "--tokens", "64"
UP, EXPERTS = "blk.0.ffn_up.weight", "blk.0.ffn_up_exps.weight"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tokenizer(False)
    Path("text.txt").write_text(" ".join(f"w{one}" for one in IDS))


@pytest.fixture
def words(monkeypatch):
    """The tiny GGUFs have no tokenizer that transformers reads."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("base")
    monkeypatch.setattr(calibrating, "tokenizer_of", lambda path: tokenizer)


@torch.no_grad()
def error_of(path, base):
    ids = torch.tensor(IDS).view(2, 32)
    ours, exact = (from_pretrained(one) for one in (path, base))
    inputs = {"use_cache": False}
    inputs |= {"decoder_input_ids": ids} if exact.config.is_encoder_decoder else {}
    return (ours(ids, **inputs).logits - exact(ids, **inputs).logits).norm().item()


@pytest.mark.parametrize("name", [*ggufs.MODELS, "quantized"])
def test_a_calibrated_gguf_keeps_its_names_and_the_order_of_its_rows(capsys, words, name):
    if name == "quantized":
        tensors, metadata = ggufs.llama()
        model = (
            {k: tq.quantize(v, "q8_0") if v.ndim > 1 else v for k, v in tensors.items()},
            metadata,
        )
    saved(Path("in.gguf"), model if name == "quantized" else ggufs.MODELS[name]())
    command = "quantize", "--format", "blk.*=q4_0", "in.gguf"
    plain = json_from(capsys, *command, "plain.gguf", "--method", "search")
    ours = json_from(capsys, *command, "ours.gguf", *CALIBRATE)
    assert ours["tensors"] == plain["tensors"]
    assert ours["notes"].keys() - plain["notes"].keys() <= {"blk.0.ssm_out.weight"}
    assert error_of("ours.gguf", "in.gguf") < 0.8 * error_of("plain.gguf", "in.gguf")


@pytest.mark.parametrize(
    "name",
    [LLAMA, "GPT2LMHeadModel", "MixtralForCausalLM", "T5ForConditionalGeneration"],
)
def test_a_calibrated_folder(capsys, name):
    tiny(name).save_pretrained("base")
    for folder, options in {"plain": ("--method", "search"), "ours": CALIBRATE}.items():
        Path(folder).mkdir()
        Path(folder, "config.json").write_text(Path("base/config.json").read_text())
        files = "base", f"{folder}/model.safetensors"
        found = json_from(capsys, "quantize", *files, "--format", "*.[0-9].*=int4", *options)
        assert not any("not calibrated" in note for note in found["notes"].values())
    assert error_of("ours", "base") < 0.8 * error_of("plain", "base")


def test_repeated_layers_each_get_their_own_inputs(capsys):
    (model := tiny(LLAMA)).model.layers[1].load_state_dict(model.model.layers[0].state_dict())
    model.save_pretrained("base")
    json_from(capsys, "quantize", "base", "out.safetensors", "--format", "q4_0", *CALIBRATE)
    first, second = (
        tq.load("out.safetensors")[f"model.layers.{at}.mlp.up_proj.weight"] for at in "01"
    )
    assert first.tobytes() != second.tobytes()


@pytest.mark.parametrize(("format", "bits"), [("nvfp4", ()), ("int4", ("--bits", "16"))])
def test_calibrated_layers_that_vllm_joins_stay_alike(capsys, format, bits):
    tiny(LLAMA).save_pretrained("base")
    options = "--format", format, "--layout", "compressed-tensors"
    json_from(capsys, "quantize", "base", "plain", *options, "--method", "search")
    found = json_from(capsys, "quantize", "base", "ours", *options, *CALIBRATE, *bits)
    assert not any("not calibrated" in note for note in found["notes"].values())
    joined = [tq.load("ours")[f"model.layers.0.self_attn.{one}_proj.weight"] for one in "qkv"]
    assert len({(w.format, str(w.parts().tensor_scale)) for w in joined}) == 1
    assert error_of("ours", "base") < 0.8 * error_of("plain", "base")


@pytest.mark.parametrize("options", [(), CALIBRATE], ids=["weights", "text"])
def test_a_budget_is_for_the_whole_file(capsys, words, options):
    saved(Path("in.gguf"), ggufs.experts())
    command = "quantize", "in.gguf", "out.gguf", "--format", "q4_k", *options
    assert 5.7 < json_from(capsys, *command, "--bits", "6")["total"]["bits_per_weight"] <= 6
    written = Path("out.gguf").read_bytes()
    assert main([*command, "--bits", "2"]) == 1
    assert "2 bits for each weight are too few" in capsys.readouterr().err
    assert Path("out.gguf").read_bytes() == written


def write_imatrix(path, sums):
    """As llama-imatrix does. The suffix picks the kind."""
    if path.endswith(".dat"):
        entries = (
            struct.pack(f"<i{len(name)}sii", len(name), name.encode(), 7, one.size) + one.tobytes()
            for name, one in sums.items()
        )
        return Path(path).write_bytes(struct.pack("<i", len(sums)) + b"".join(entries))
    writer = gguf.GGUFWriter(path, "")
    for name, one in sums.items():
        writer.add_tensor(f"{name}.in_sum2", one)
        writer.add_tensor(f"{name}.counts", np.full((len(one), 1), 7, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    return writer.close()


def searched(values, importance):
    return tq.quantize(values, "q4_0", method="search", importance=importance).dequantize()


@pytest.mark.parametrize("path", ["imatrix.gguf", "imatrix.dat"])
def test_an_imatrix_weighs_each_expert(capsys, path):
    tensors = {
        UP: gaussian(8, 64),
        EXPERTS: gaussian(3, 8, 64),
        "blk.1.ffn_up.weight": gaussian(8, 64),
    }
    sums = {UP: gaussian(1, 64, seed=1) ** 4, EXPERTS: gaussian(3, 64, seed=2) ** 4}
    sums[EXPERTS][1] = 0  # it saw no token
    tq.save("in.gguf", tensors, metadata={"general.architecture": "llama"})
    write_imatrix(path, sums)
    found = json_from(
        capsys, "quantize", "in.gguf", "out.gguf", "--format", "q4_0", "--imatrix", path
    )
    assert found["notes"] == {"blk.1.ffn_up.weight": "a plain search: the imatrix lacks it"}
    out = tq.load("out.gguf")
    assert np.array_equal(out[UP].dequantize(), searched(tensors[UP], sums[UP][0]))
    for w, values, line in zip(
        out[EXPERTS].dequantize(), tensors[EXPERTS], sums[EXPERTS], strict=True
    ):
        assert np.array_equal(w, searched(values, line if line.any() else None))


def test_an_imatrix_serves_a_folder_under_its_own_names(capsys):
    tiny("MixtralForCausalLM").save_pretrained("base")
    base, name = tq.load("base"), "model.layers.0.block_sparse_moe.experts.2.w3.weight"
    write_imatrix("i.gguf", sums := {EXPERTS: gaussian(4, base[name].shape[1]) ** 4})
    json_from(
        capsys, "quantize", "base", "o.safetensors", "--format", "q4_0", "--imatrix", "i.gguf"
    )
    assert np.array_equal(
        tq.load("o.safetensors")[name].dequantize(), searched(base[name], sums[EXPERTS][2])
    )


def test_a_guide_gives_the_head_the_bits_that_llama_quantize_does(capsys):
    tq.save(
        "in.gguf",
        {UP: gaussian(8, 256), "token_embd.weight": gaussian(8, 256)},
        metadata={"general.architecture": "llama"},
    )
    write_imatrix("i.gguf", {UP: np.ones((1, 256), np.float32)})
    json_from(capsys, "quantize", "in.gguf", "out.gguf", "--format", "q4_0", "--imatrix", "i.gguf")
    assert [w.format.name for w in tq.load("out.gguf").values()] == ["q4_0", "q6_k"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--imatrix", "wide.gguf"], "96 numbers for 'blk.0.ffn_up.weight'"),
        (["--imatrix", "other.gguf"], "none of the chosen matrices"),
        (["--imatrix", "nan.dat"], "negative or not finite"),
        (["--imatrix", "cut.dat"], "not a whole file"),
        (["--imatrix", "in.gguf"], "not a whole file"),
        (["--imatrix", "text.txt"], "text.txt: "),
        (["--imatrix", "absent"], "absent: No such file"),
        (["--calibrate", "in.gguf"], "not text in UTF-8"),
        (["--calibrate", "text.txt", "--method", "up"], "--calibrate guides a search"),
        (["--calibrate", "text.txt", "--device", "cuda:9"], "cuda:9"),
        (["--bits", "-1"], "above zero"),
        (["--calibrate", "text.txt", "--imatrix", "wide.gguf"], "Give only one"),
    ],
)
def test_refusals(capsys, options, message):
    tq.save("in.gguf", {UP: gaussian(8, 64)}, metadata={"general.architecture": "llama"})
    write_imatrix("wide.gguf", {UP: np.ones((1, 96), np.float32)})
    write_imatrix("other.gguf", {EXPERTS: np.ones((1, 64), np.float32)})
    write_imatrix("nan.dat", {UP: np.full(64, np.nan, np.float32)})
    Path("cut.dat").write_bytes(Path("nan.dat").read_bytes()[:-1])
    assert main(["quantize", "in.gguf", "out.gguf", "--format", "q4_0", *options]) == 1
    assert message in capsys.readouterr().err
    assert not Path("out.gguf").exists()


@pytest.mark.parametrize(
    ("target", "format", "message"),
    [
        ("absent/out.gguf", "q4_0", "No such file"),
        ("out", "q4_0", "must end in .gguf"),
        ("out.gguf", "int4", "no type for int4"),
    ],
)
def test_a_bad_output_is_refused_before_calibrating(capsys, monkeypatch, target, format, message):
    tq.save("in.gguf", {UP: gaussian(8, 64)}, metadata={"general.architecture": "llama"})
    monkeypatch.delattr(calibrating, "Calibration")
    assert main(["quantize", "in.gguf", target, "--format", format, *CALIBRATE]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "message"), [("BertForMaskedLM", "unknown to the tokenizer"), (LLAMA, "tokenizer")]
)
def test_a_folder_without_a_tokenizer_is_refused(capsys, name, message):
    tiny(name).save_pretrained("bare")
    assert main(["quantize", "bare", "out.safetensors", "--format", "q4_0", *CALIBRATE]) == 1
    assert message in capsys.readouterr().err


def test_a_gguf_has_its_own_tokenizer_whatever_lies_beside_it():
    tensors, metadata = ggufs.llama()
    metadata["tokenizer.ggml.scores"] = [0.0] * ggufs.VOCABULARY
    saved(Path("base/in.gguf"), (tensors, metadata))
    assert len(calibrating.tokenizer_of("base/in.gguf")) >= ggufs.VOCABULARY


def test_a_budget_shrinks_what_is_already_in_the_format(capsys):
    tensors = {f"blk.{at}.ffn_up.weight": tq.quantize(gaussian(8, 64), "q8_0") for at in range(2)}
    tq.save("in.gguf", tensors, metadata={"general.architecture": "llama"})
    found = json_from(
        capsys, "quantize", "in.gguf", "out.gguf", "--format", "q8_0", "--bits", "7.5"
    )
    assert 6 < found["total"]["bits_per_weight"] <= 7.5


def test_an_old_models_template_does_not_outlive_it(capsys):
    tiny(LLAMA).save_pretrained("base")
    Path("out").mkdir()
    for name in "chat_template.jinja", "notes.txt":
        Path("out", name).write_text("old")
    json_from(
        capsys, "quantize", "base", "out", "--format", "int4", "--layout", "compressed-tensors"
    )
    assert Path("out/notes.txt").exists()
    assert not Path("out/chat_template.jinja").exists()
