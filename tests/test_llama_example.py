"""examples/llama.py on tiny random models, and against llama.cpp."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

import tilequant as tq
import tiny_models
from support import assert_same, gaussian, relative_error
from test_llama_cpp import TOLERANCE, logits_of, saved

Llama = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "llama.py"))["Llama"]
TOKENS = [1, *(3 + byte for byte in "▁abc".encode())]  # what llama.cpp makes of "abc"


def model_of(architecture, is_tied=False):
    """Two layers of grouped heads. Attention is sharp and strong, so wrong positions would show."""
    tensors, metadata = tiny_models.dense(architecture, is_tied=is_tied)
    for part, factor in {"q": 4, "k": 4, "v": 1}.items():
        name, rows = f"blk.0.attn_{part}", 256 if part == "q" else 128
        tensors[f"{name}.weight"] = tensors[f"{name}.weight"][:rows] * factor
        if architecture == "qwen2":
            tensors[f"{name}.bias"] = gaussian(rows, seed=rows + factor) / 4
    if architecture == "llama":
        tensors["rope_freqs.weight"] = np.linspace(4, 1, 32, dtype=np.float32)
    layer = {name: one for name, one in tensors.items() if name.startswith("blk.0")}
    tensors |= {name.replace("blk.0", "blk.1"): one[::-1].copy() for name, one in layer.items()}
    settings = {"block_count": 2, "attention.head_count_kv": 2, "rope.freq_base": 100.0}
    return tensors, metadata | {f"{architecture}.{key}": one for key, one in settings.items()}


@pytest.mark.skipif(not shutil.which("llama-debug"), reason="needs llama.cpp")
@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3"])
def test_the_logits_are_those_of_llama_cpp(tmp_path, architecture, is_tied):
    tensors, metadata = model_of(architecture, is_tied)
    for name, values in tensors.items():
        if values.ndim == 2:
            tensors[name] = tq.quantize(values, "q8_0" if "attn_v" in name else "q4_0")
    path = saved(tmp_path / "m.gguf", (tensors, metadata))
    assert relative_error(Llama(path)(TOKENS), logits_of(path)) < TOLERANCE


def test_tokens_may_come_in_any_pieces(tmp_path):
    model = Llama(saved(tmp_path / "m.gguf", model_of("qwen3")), context=8)
    tokens = np.random.default_rng(0).integers(259, size=1100).tolist()
    at_once = model(tokens)
    assert (at_once.shape, at_once.dtype) == ((259,), np.float32)
    model.reset()
    for piece in tokens[:700], tokens[700:-2], tokens[-2:-1]:
        model(piece)
    for wrong in [], [259], [-1]:
        with pytest.raises(ValueError, match="from 0 to 258"):
            model(wrong)
    assert relative_error(model(tokens[-1:]), at_once) < TOLERANCE
    model.reset()
    assert_same(model(tokens), at_once)


def test_an_interrupted_call_adds_no_tokens(tmp_path, monkeypatch):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    model = Llama(saved(tmp_path / "m.gguf", model_of("llama")))
    expected = model(TOKENS), model([9])
    model.reset()
    model(TOKENS)
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(model.layers[1], "attend", interrupt)
        model([5, 6])
    assert_same(model([9]), expected[1])


def test_it_refuses_what_it_would_get_wrong(tmp_path):
    tensors, metadata = model_of("llama")
    models = {
        "not a dense model": tiny_models.mixture(),
        "scales its positions": (tensors, metadata | {"llama.rope.scaling.type": "yarn"}),
        "ffn_gate.bias": (tensors | {"blk.1.ffn_gate.bias": gaussian(256)}, metadata),
    }
    for message, model in models.items():
        with pytest.raises(ValueError, match=message):
            Llama(saved(tmp_path / "m.gguf", model))
