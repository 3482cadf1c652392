"""llama.cpp's recipes and mappings of patterns, in the command and in `quantize_`."""

import shutil

import pytest

import tilequant as tq
import tiny_models
from test_llama_cpp import quantized_file, run, saved
from tilequant.cli import main
from tilequant.core.mixtures import RECIPES

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp")


def deep(model, layers=17):
    tensors, metadata = model
    first = {name: one for name, one in tensors.items() if name.startswith("blk.0")}
    for number in range(layers):
        tensors |= {name.replace("blk.0", f"blk.{number}"): one for name, one in first.items()}
    return tensors, metadata | {"llama.block_count": layers}


def formats_in(tensors):
    return {name: str(getattr(one, "format", "floats")) for name, one in tensors.items()}


def eight_experts():
    tensors, metadata = tiny_models.mixture()
    for name in [name for name in tensors if "_exps" in name or "gate_inp" in name]:
        tensors[name] = tensors[name].repeat(2, 0)
    return deep((tensors, metadata | {"llama.expert_count": 8}), 2)


@needs_llama_cpp
@pytest.mark.parametrize(
    ("recipe", "model"),
    [
        *((recipe, lambda: deep(tiny_models.dense())) for recipe in RECIPES),
        ("q4_k_m", lambda: deep(tiny_models.dense(inner=96, is_tied=True), 3)),
        ("q4_k_m", eight_experts),
    ],
)
def test_the_command_picks_the_types_that_llama_quantize_picks(tmp_path, recipe, model):
    source = saved(tmp_path / "m.gguf", model())
    run("llama-quantize", source, tmp_path / "theirs.gguf", recipe)
    ours, theirs = tq.load(quantized_file(source, recipe)), tq.load(tmp_path / "theirs.gguf")
    assert formats_in(ours) == formats_in(theirs)
    assert ours.metadata["general.file_type"] == theirs.metadata["general.file_type"]


def test_quantize_picks_the_same_under_transformers_names(tmp_path):
    pytest.importorskip("transformers")
    from tilequant.transformers import from_pretrained

    source = saved(tmp_path / "m.gguf", deep(tiny_models.dense()))
    tq.torch.quantize_(model := from_pretrained(source), "Q4_K_M")
    expected = from_pretrained(quantized_file(source, "q4_k_m"))
    ours, theirs = (formats_in(dict(one.named_parameters())) for one in (model, expected))
    assert ours == theirs
    assert {"q4_k", "q6_k"} == {ours[name] for name in ours if "down_proj" in name}


def test_the_command_takes_patterns(tmp_path, capsys):
    source, out = str(saved(tmp_path / "m.gguf", tiny_models.dense())), str(tmp_path / "o.gguf")
    assert main(["quantize", source, out, "--format", "*.ffn_*=q4_0,q8_0,output=q5_k"]) == 0
    found = formats_in(tq.load(out))
    names = "blk.0.ffn_up", "output", "blk.0.attn_q", "blk.0.ffn_norm"
    assert [found[f"{name}.weight"] for name in names] == ["q4_0", "q5_k", "q8_0", "floats"]
    assert main(["quantize", source, out, "--format", "*.fnn_*=q4_0"]) == 1
    assert "matches '*.fnn_*'" in capsys.readouterr().err
