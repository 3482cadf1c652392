"""A GGUF as a model, against transformers' dequantized one, and against llama.cpp."""

import shutil

import numpy as np
import pytest

import tilequant as tq
import tiny_models
from support import gaussian, relative_error
from test_llama_cpp import TOLERANCE, logits_of, saved
from test_llama_example import TOKENS, model_of

transformers = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")

from tilequant.transformers import from_pretrained  # noqa: E402

WIDTH, VOCABULARY = tiny_models.WIDTH, len(tiny_models.TOKENS)


def llama(architecture="llama", is_tied=False):
    tensors, metadata = model_of(architecture, is_tied)
    tensors.pop("rope_freqs.weight", None)
    return tensors, metadata


def described(architecture, shapes, settings):
    tensors = {
        name: gaussian(*shape, seed=at) / 16 for at, (name, shape) in enumerate(shapes.items())
    }
    metadata = tiny_models.dense(architecture)[1]
    return tensors, metadata | {f"{architecture}.{key}": one for key, one in settings.items()}


def with_biases(architecture, **others):
    """The layers that GPT-2 and Bloom share."""
    layer = {"attn_qkv": (3 * WIDTH, WIDTH), "attn_output": (WIDTH, WIDTH), "attn_norm": (WIDTH,)}
    layer |= {"ffn_up": (4 * WIDTH, WIDTH), "ffn_down": (WIDTH, 4 * WIDTH), "ffn_norm": (WIDTH,)}
    shapes = {f"blk.0.{name}": shape for name, shape in layer.items()} | {"output_norm": (WIDTH,)}
    shapes |= others | {"token_embd": (VOCABULARY, WIDTH)}
    biases = {f"{name}.bias": shapes[name][:1] for name in shapes if not name.endswith("embd")}
    weights = {f"{name}.weight": shape for name, shape in shapes.items()}
    return described(architecture, weights | biases, {"attention.layer_norm_epsilon": 1e-5})


def experts():
    tensors, metadata = tiny_models.mixture("qwen3moe")
    for name in [name for name in tensors if "_exps" in name]:  # transformers' default width
        tensors[name] = np.repeat(tensors[name], 3, 2 if "down" in name else 1)
    return tensors, metadata | {"qwen3moe.attention.head_count_kv": 4}


def qwen35():
    """One layer of linear attention, whose heads llama.cpp reorders in rows and in columns."""
    layer = {"attn_qkv.weight": (256, WIDTH), "attn_gate.weight": (128, WIDTH), "ssm_a": (4,)}
    layer |= {f"ssm_{name}.weight": (4, WIDTH) for name in ("alpha", "beta")}
    layer |= {"ssm_conv1d.weight": (256, 4), "ssm_norm.weight": (32,), "ssm_dt.bias": (4,)}
    layer |= {"ssm_out.weight": (WIDTH, 128)}
    layer |= {f"{name}_norm.weight": (WIDTH,) for name in ("attn", "post_attention")}
    layer |= {f"ffn_{name}.weight": (WIDTH, WIDTH) for name in ("gate", "up", "down")}
    shapes = {f"blk.0.{name}": shape for name, shape in layer.items()}
    shapes |= {"token_embd.weight": (VOCABULARY, WIDTH), "output_norm.weight": (WIDTH,)}
    settings = {"ssm.conv_kernel": 4, "ssm.state_size": 32, "ssm.group_count": 2}
    settings |= {"ssm.time_step_rank": 4, "ssm.inner_size": 128, "full_attention_interval": 4}
    settings |= {"attention.key_length": 64, "attention.head_count_kv": 2, "rope.freq_base": 1e4}
    settings |= {"rope.dimension_count": 16, "rope.dimension_sections": [3, 3, 2, 0]}
    tensors, metadata = described("qwen35", shapes, settings)
    tensors["blk.0.ssm_a"] = -abs(tensors["blk.0.ssm_a"])
    return {name: one + ("norm" in name) for name, one in tensors.items()}, metadata


MODELS = {
    "llama": llama,
    "tied": lambda: llama(is_tied=True),
    "qwen2": lambda: llama("qwen2"),
    "gpt2": lambda: with_biases("gpt2", position_embd=(1024, WIDTH)),
    "bloom": lambda: with_biases("bloom", token_embd_norm=(WIDTH,)),
    "qwen3moe": experts,
    "qwen35": qwen35,
}


def packed_file(path, tensors, metadata):
    for name, values in tensors.items():
        if values.ndim > 1 and values.shape[-1] % 32 == 0 and "gate_inp" not in name:
            tensors[name] = tq.quantize(values, "q6_k" if "attn_v" in name else "q4_0")
    return saved(path, (tensors, metadata))


@torch.no_grad()
def logits(model):
    return model(torch.tensor([TOKENS]), use_cache=False).logits[0].numpy()


@pytest.mark.parametrize("name", MODELS)
def test_the_logits_are_those_of_transformers_dequantized_model(tmp_path, name):
    path = packed_file(tmp_path / "m.gguf", *MODELS[name]())
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="m.gguf")
    model = from_pretrained(path)
    assert relative_error(logits(model), logits(theirs)) < 2e-5
    sizes = [one.nbytes for one in tq.load(path).values()]
    assert sum(w.nbytes for w in model.parameters()) == sum(sizes)
    model.save_pretrained(tmp_path / "saved")
    assert np.array_equal(logits(from_pretrained(tmp_path / "saved")), logits(model))


def test_a_float_gguf_is_quantized_as_it_loads(tmp_path):
    tensors, metadata = llama()
    halves = {
        name: one.astype(np.float16) if one.ndim > 1 else one for name, one in tensors.items()
    }
    saved(tmp_path / "m.gguf", (halves, metadata))
    model = from_pretrained(tmp_path, format="q8_0")
    assert model.model.layers[0].self_attn.k_proj.weight.format.name == "q8_0"
    floats = from_pretrained(tmp_path, gguf_file="m.gguf")
    assert 0 < relative_error(logits(model), logits(floats)) < 0.03


def llama3_factors(base):
    """From Meta's description: long waves are slowed 32 times, and short ones are left."""
    waves = 2 * np.pi * base ** (np.arange(32) / 32)
    kept = np.clip((8192 / waves - 1) / 3, 0, 1)
    return np.float32(1 / (kept + (1 - kept) / 32))


@pytest.mark.skipif(not shutil.which("llama-debug"), reason="needs llama.cpp")
@pytest.mark.parametrize("kind", ["linear", "yarn"])
def test_scaled_positions_are_those_of_llama_cpp(tmp_path, kind):
    tensors, metadata = llama()
    settings = {"type": kind, "factor": 4.0, "original_context_length": 64}
    metadata |= {f"llama.rope.scaling.{key}": one for key, one in settings.items()}
    path = packed_file(tmp_path / "m.gguf", tensors, metadata)
    assert relative_error(logits(from_pretrained(path))[-1], logits_of(path)) < TOLERANCE


def test_llama_3s_frequencies_are_applied_and_saved(tmp_path):
    tensors, metadata = llama()
    tensors["rope_freqs.weight"], metadata["llama.rope.freq_base"] = llama3_factors(5e5), 5e5
    from_pretrained(packed_file(tmp_path / "m.gguf", tensors, metadata)).save_pretrained(tmp_path)
    frequencies = from_pretrained(tmp_path).model.rotary_emb.inv_freq.numpy()
    np.testing.assert_allclose(
        frequencies, 5e5 ** -(np.arange(32) / 32) / llama3_factors(5e5), 1e-5
    )


FAULTS = {
    "lacks 'model.layers.1.mlp.up_proj.weight'": {"blk.1.ffn_up.weight": None},
    "no use for 'blk.0.extra.weight'": {"blk.0.extra.weight": np.ones((2, 32), np.float32)},
    "rope_freqs.weight is not Llama 3's": {"rope_freqs.weight": np.arange(1, 33, dtype=np.float32)},
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named(tmp_path, message):
    tensors, metadata = llama()
    tensors = {name: one for name, one in (tensors | FAULTS[message]).items() if one is not None}
    with pytest.raises(ValueError, match=message):
        from_pretrained(packed_file(tmp_path / "m.gguf", tensors, metadata))


def test_two_scalings_of_positions_are_refused(tmp_path):
    tensors, metadata = llama()
    tensors["rope_freqs.weight"], metadata["llama.rope.scaling.type"] = llama3_factors(5e5), "yarn"
    with pytest.raises(ValueError, match="only one of them"):
        from_pretrained(packed_file(tmp_path / "m.gguf", tensors, metadata))
