"""`quantize --layout compressed-tensors`, with transformers and that package as the judges."""

import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import tilequant as tq
from tilequant.cli import main
from tilequant.commands import guiding
from tilequant.files import compressed_folder

Q, K, V, OUT = (f"model.layers.0.self_attn.{part}_proj.weight" for part in "qkvo")
GATE, UP, DOWN = (f"model.layers.0.mlp.{part}_proj.weight" for part in ("gate", "up", "down"))


def llama(folder, width=128, inner=256, dtype=np.float32, more=None, **settings):
    """Each matrix has its own magnitude, so that no two would choose one tensor scale."""
    rng = np.random.default_rng(0)
    shapes = dict.fromkeys((Q, K, V, OUT), (width, width))
    shapes |= {GATE: (inner, width), UP: (inner, width), DOWN: (width, inner)}
    shapes |= {"model.embed_tokens.weight": (40, width), "lm_head.weight": (40, width)}
    tensors = {
        name: (rng.normal(size=shape) * rng.uniform(0.01, 0.1)).astype(dtype)
        for name, shape in (shapes | (more or {})).items()
    }
    folder.mkdir()
    tq.save(folder / "model.safetensors", tensors)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **settings}))
    (folder / "tokenizer.json").write_text("new")
    return tensors


def run(source, target, format, *options):
    layout = "--layout", "compressed-tensors"
    return main(["quantize", str(source), str(target), "--format", format, *layout, *options])


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def source(tmp_path):
    return tmp_path / "in"


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def convert(source, target, capsys):
    """Gives the format of each tensor, and the notes."""

    def converted(format, *options):
        assert run(source, target, format, "--json", *options) == 0
        found = json.loads(capsys.readouterr().out)
        return {one["name"]: one["format"] for one in found["tensors"]}, found["notes"]

    return converted


@pytest.mark.parametrize("format", ["int4", "int8", "fp8_e4m3", "fp8_block", "mxfp8", "mxfp4"])
@pytest.mark.filterwarnings("ignore:.*now bfloat16")
def test_load_gives_what_quantize_does(source, target, convert, format):
    tensors = llama(source)
    convert(format)
    model = tq.load(target)
    assert model.keys() == tensors.keys()
    for name, values in tensors.items():
        expected = tq.quantize(values, format) if "layers" in name else values
        np.testing.assert_array_equal(model[name], expected)
    if format != "int8":  # the layout cannot say that the code -128 is unused
        assert model[DOWN].format.name == format


def test_joined_layers_share_a_global_scale(source, target, convert):
    tensors = llama(source, dtype=ml_dtypes.bfloat16, torch_dtype="bfloat16")
    convert("nvfp4")
    model = tq.load(target)
    for names in (Q, K, V), (GATE, UP), (DOWN,):
        joined = tq.quantize(np.concatenate([tensors[name] for name in names]), "nvfp4")
        found = np.concatenate([model[name].dequantize() for name in names])
        np.testing.assert_allclose(found, joined.dequantize(), rtol=3e-7)  # through a reciprocal


@pytest.mark.parametrize("formats", [("nvfp4", "nvfp4"), ("int4", "int8")])
def test_the_writer_refuses_what_vllm_would_join_wrongly(source, target, formats):
    tensors = llama(source)
    packed = [tq.quantize(tensors[name], one) for name, one in zip((Q, K), formats, strict=True)]
    makers = {
        name: lambda w=w: guiding.Packed.of(w) for name, w in zip((Q, K), packed, strict=True)
    }
    with pytest.raises(ValueError, match="must share"):
        compressed_folder.save_folder(target, makers, tq.load(source))
    assert list(target.parent.iterdir()) == [source]


def test_joined_layers_share_a_format(source, convert):
    llama(source)
    formats, notes = convert("*.v_proj=int8,int4", "--exclude", UP)
    assert [formats[name] for name in (Q, K, V, OUT)] == ["int8"] * 3 + ["int4"]
    assert formats[GATE] == "float32"
    assert all("vLLM joins" in notes[name] for name in (Q, K, GATE))


@pytest.mark.parametrize(
    ("format", "width", "expected"),
    [
        ("int4", 192, ["Format('q4f', 64, 'f16')"] * 2),
        ("int4", 96, ["Format('q4f', 32, 'f16')"] * 2),
        ("int4", 80, ["float32", "int4"]),
        ("fp8_block", 192, ["fp8_e4m3", "fp8_block"]),
    ],
)
def test_rows_that_are_not_whole_groups(source, convert, format, width, expected):
    llama(source, width)
    formats, notes = convert(format)
    assert [formats[Q], formats[DOWN]] == expected
    assert "whole" in notes[Q]


def test_what_is_not_a_linear_layer_stays(source, convert):
    more = {"model.layers.0.mlp.gate.weight": (4, 128), "model.layers.0.mixer.A_log": (64, 128)}
    more |= {"model.layers.0.mlp.experts.down_proj": (2, 64, 128)}
    more |= {"mtp.layers.0.mlp.experts.0.down_proj.weight": (64, 128)}
    llama(source, more=more, tie_word_embeddings=True)
    formats, notes = convert("int8", "--include", "*")
    for name in (*more, "lm_head.weight", "model.embed_tokens.weight"):
        assert formats[name] == "float32"
        assert notes[name].startswith("left as float32")


def test_refusals_write_nothing(tmp_path, source, target, capsys):
    tensors = llama(source)
    tq.save(tmp_path / "bare.safetensors", tensors)
    tq.save(source / "other.gguf", tensors)
    llama(tmp_path / "llama4", model_type="llama4_text")
    llama(tmp_path / "moe", more={"model.layers.0.mlp.experts.0.up_proj.weight": (64, 128)})
    assert run(source, tmp_path / "done", "int4") == 0
    before = contents(tmp_path)
    for message, *arguments in [
        ("cannot hold q4_0", source, target, "*.mlp.*=int4,q4_0"),
        ("cannot hold q4_k", source, target, "q4_k_m"),
        ("cannot hold fp8_e5m2", source, target, "fp8_e5m2"),
        ("needs a transformers model", source / "other.gguf", target, "int4"),
        ("needs a transformers model", tmp_path / "bare.safetensors", target, "int4"),
        ("already quantized", tmp_path / "done", target, "int8"),
        ("Llama 4", tmp_path / "llama4", target, "int4"),
        ("all its experts", tmp_path / "moe", target, "int4", "--exclude", "*.experts.*"),
        ("whole folder", source, tmp_path / "out.safetensors", "int4"),
        ("whole folder", source, source / "tokenizer.json", "int4"),
        ("does not exist", source, target / "deeper", "int4"),
        ("none of the chosen", source, target, "int4", "--include", "*embed*"),
    ]:
        assert run(*arguments) == 1
        assert message in capsys.readouterr().err
        assert contents(tmp_path) == before


def test_only_the_old_model_is_replaced(source, target, convert, monkeypatch):
    llama(source)
    (source / "additional_chat_templates").mkdir()
    copied = "LICENSE", "chat_template.jinja", "additional_chat_templates/tools.jinja"
    for name in (*copied, "README.md", "pytorch_model.bin"):
        (source / name).write_text("new")
    llama(target)
    for name in "README.md", "notes.txt", "tokenizer.json":
        (target / name).write_text("old")
    (target / "config.json").chmod(0o600)

    def weights():
        return sorted(path.name for path in target.glob("*.safetensors*"))

    with monkeypatch.context() as patch:
        patch.setattr(compressed_folder, "SHARD_BYTES", 100_000)
        convert("int4")
    shards = [f"model-0000{at}-of-00002.safetensors" for at in (1, 2)]
    assert weights() == [*shards, "model.safetensors.index.json"]
    assert tq.load(target)[DOWN].format.name == "int4"
    convert("int8")
    assert weights() == ["model.safetensors"]
    (target / "mine.safetensors").write_text("old")
    convert("int8")  # an index keeps vLLM from reading the other file
    assert weights() == ["mine.safetensors", "model.safetensors", "model.safetensors.index.json"]
    assert tq.load(target)[DOWN].format.block == "row"
    assert {(target / name).read_text() for name in (*copied, "tokenizer.json")} == {"new"}
    assert {(target / name).read_text() for name in ("README.md", "notes.txt")} == {"old"}
    assert not [*target.glob(".*"), *target.glob("*.bin")]
    assert (target / "config.json").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("place", ["new", "old", "in"])
def test_an_interrupted_run_changes_nothing(tmp_path, source, monkeypatch, place):
    llama(source)
    llama(tmp_path / "old", width=64)
    before, calls = contents(tmp_path), []

    def failing(function, at, error):
        def call(*arguments, **options):
            calls.append(None)
            if len(calls) == at:
                raise error
            return function(*arguments, **options)

        calls.clear()
        return call

    with monkeypatch.context() as patch:
        interrupted = failing(guiding.quantize_source, 3, KeyboardInterrupt)
        patch.setattr(guiding, "quantize_source", interrupted)
        assert run(source, tmp_path / place, "int4") == 130
    assert contents(tmp_path) == before
    for at in range(1, {"new": 1, "old": 6, "in": 4}[place] + 1):
        with monkeypatch.context() as patch:
            patch.setattr(Path, "rename", failing(Path.rename, at, OSError(28, "No space")))
            assert run(source, tmp_path / place, "int4") == 1
        assert contents(tmp_path) == before


def test_a_signal_waits_for_the_last_renames(source, monkeypatch, request):
    tensors, rename = llama(source), Path.rename
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, usual))

    def signalled(start, end):
        signal.raise_signal(signal.SIGINT)
        return rename(start, end)

    monkeypatch.setattr(Path, "rename", signalled)
    assert run(source, source, "int4") == 130
    assert sorted(os.listdir(source)) == ["config.json", "model.safetensors", "tokenizer.json"]
    np.testing.assert_array_equal(tq.load(source)[Q], tq.quantize(tensors[Q], "int4"))


# Each folder must give the outputs of its twin, which holds the values that `load` reads from it.
JUDGE = """
import json, sys, torch, transformers
torch.set_num_threads(1)
errors, tokens = {}, torch.arange(24).reshape(2, 12) * 7 % 90
for kind, folder in json.loads(sys.argv[1]):
    load = getattr(transformers, kind).from_pretrained
    model, report = load(folder, output_loading_info=True)
    assert not any(report.values()), (folder, report)
    twin = load(folder + "-twin", dtype=model.dtype)
    with torch.no_grad():
        got, expected = model(tokens)[0].float(), twin(tokens)[0].float()
    errors[folder] = ((got - expected).norm() / expected.norm()).item()
assert "tilequant" not in sys.modules
print(json.dumps(errors))
"""
LLAMA = "LlamaForCausalLM"
CASES = [
    *((LLAMA, format, "bfloat16") for format in ("int4", "int8", "fp8_e4m3", "fp8_block")),
    *((LLAMA, format, "bfloat16") for format in ("mxfp8", "nvfp4", "mxfp4")),
    (LLAMA, "int4", "float32"),
    (LLAMA, "int8", "float16"),
    (LLAMA, "*.mlp.*=nvfp4,*.1.*=fp8_e4m3,int4", "float32"),
    ("LlamaModel", "*.0.mlp.*=int4,*.self_attn.*=int8", "bfloat16"),
    ("Qwen2ForCausalLM", "lm_head=int8,int4", "bfloat16"),
    ("GPTNeoXForCausalLM", "int4", "bfloat16"),
    ("MixtralForCausalLM", "nvfp4", "bfloat16"),
    ("DeepseekV3ForCausalLM", "*.experts.*=mxfp4,int8", "bfloat16"),
    ("Qwen2MoeForCausalLM", "fp8_e4m3", "bfloat16"),
    ("GptOssForCausalLM", "int4", "bfloat16"),
]


@pytest.mark.filterwarnings("ignore:.*now bfloat16")
def test_transformers_loads_the_same_values(tmp_path, monkeypatch):
    if not importlib.util.find_spec("compressed_tensors"):
        pytest.skip("needs compressed-tensors")
    torch, models = pytest.importorskip("torch"), pytest.importorskip("tiny_transformers")
    monkeypatch.setattr(compressed_folder, "SHARD_BYTES", 200_000)
    folders = []
    for at, (kind, format, dtype) in enumerate(CASES):
        folder = tmp_path / re.sub(r"\W", "_", f"{at}_{kind}_{format}")
        twin, is_bare = Path(f"{folder}-twin"), kind == "LlamaModel"
        kind = LLAMA if is_bare else kind
        sizes = {"hidden_size": 128, "intermediate_size": 384} if format == "fp8_block" else {}
        model = models.tiny(kind, **sizes).to(getattr(torch, dtype))
        (model.model if is_bare else model).save_pretrained(twin)  # its names lack "model."
        assert run(twin, folder, format) == 0
        values = {name: np.asarray(tensor) for name, tensor in tq.load(folder).items()}
        tq.save(twin / "model.safetensors", values, metadata={"format": "pt"})
        folders.append((kind, str(folder)))
    judge = [sys.executable, "-c", JUDGE, json.dumps(folders)]
    done = subprocess.run(judge, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    errors = json.loads(done.stdout.splitlines()[-1])
    # NVFP4's product of three factors can be rounded in another order.
    assert {name: it for name, it in errors.items() if not it <= 2e-3 * ("nvfp4" in name)} == {}
