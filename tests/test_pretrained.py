"""`tilequant.transformers`: opening safetensors checkpoints, and saving them."""

import json
import os

import numpy as np
import pytest

import tilequant as tq
from tilequant.cli import main

transformers = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")

from safetensors.torch import load_file, save_file  # noqa: E402

from tilequant.torch import quantize_  # noqa: E402
from tilequant.transformers import Config, from_pretrained  # noqa: E402
from tiny_transformers import TOKENS, VOCABULARY, error_of, output_of, tiny  # noqa: E402

LLAMA, Auto = "LlamaForCausalLM", transformers.AutoModelForCausalLM


def saved(folder, name=LLAMA, **changes):
    (model := tiny(name, **changes)).save_pretrained(folder)
    return model


def rewritten(folder, change, settings=None):
    tensors = load_file(file := folder / "model.safetensors")
    change(tensors)
    save_file({name: one.clone() for name, one in tensors.items()}, file, {"format": "pt"})
    if settings:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def decoded_twin(model, name):
    """transformers' own model, with the same values as floats."""
    twin = tiny(name)
    twin.load_state_dict({k: w.detach() + 0 for k, w in model.named_parameters()}, strict=False)
    return twin


@pytest.mark.parametrize("name", [LLAMA, "MixtralForCausalLM"])
def test_a_model_left_in_floats_saves_as_transformers_would(tmp_path, name):
    original = saved(tmp_path / "a", name)
    from_pretrained(tmp_path / "a").float().save_pretrained(tmp_path / "b")
    assert "tilequant" not in (tmp_path / "b" / "config.json").read_text()
    assert set(tq.load(tmp_path / "b")) == set(tq.load(tmp_path / "a"))
    assert torch.equal(output_of(Auto.from_pretrained(tmp_path / "b")), output_of(original))


def test_a_config_that_packed_nothing_opens_again(tmp_path):
    original = saved(tmp_path / "a")
    config = Config("q4_0", exclude="*")
    Auto.from_pretrained(tmp_path / "a", quantization_config=config).save_pretrained(tmp_path / "b")
    for again in from_pretrained(tmp_path / "b"), Auto.from_pretrained(tmp_path / "b"):
        assert torch.equal(output_of(again), output_of(original))
    packed = from_pretrained(tmp_path / "b", format="q8_0")
    assert isinstance(packed.lm_head.weight, tq.QuantizedTensor)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tied_weights_are_stored_once_and_stay_tied(tmp_path, dtype):
    saved(tmp_path / "a")
    model = from_pretrained(tmp_path / "a", format="int4", activations="int8", dtype=dtype)
    model.save_pretrained(tmp_path / "b")
    assert not any("lm_head" in name for name in tq.load(tmp_path / "b"))
    for again in from_pretrained(tmp_path / "b"), Auto.from_pretrained(tmp_path / "b"):
        again.tie_weights()
        assert again.lm_head.weight is again.model.embed_tokens.weight
        assert isinstance(again.lm_head, tq.torch.Linear)
        assert (again.dtype, again.lm_head.activations) == (dtype, "int8")
        assert torch.equal(output_of(again), output_of(model))
        again.save_pretrained(tmp_path / "c")
        for file in os.listdir(tmp_path / "b"):
            assert (tmp_path / "c" / file).stat().st_size == (tmp_path / "b" / file).stat().st_size


def test_packed_weights_are_not_rounded_again(tmp_path):
    quantize_(model := tiny(LLAMA), "q8_0")
    model.save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, format="q4_0", torch_dtype=torch.bfloat16)
    assert set(model.quantization_report.values()) == {"left: it is already q8_0"}
    assert model.dtype == torch.bfloat16


def test_config_serves_transformers_own_call_and_a_new_head(tmp_path):
    saved(tmp_path, tie_word_embeddings=False)
    config = Config({"*.mlp": "nf4", "*": "q4_k_m"}, exclude=["*.o_proj", "score"])
    kind = transformers.AutoModelForSequenceClassification
    model = kind.from_pretrained(tmp_path, quantization_config=config, device_map="auto")
    layer = model.model.layers[0]
    assert (layer.mlp.up_proj.weight.format.name, type(layer.self_attn.o_proj)) == (
        "nf4",
        torch.nn.Linear,
    )
    assert model.score.weight.requires_grad
    assert output_of(model).isfinite().all()


def test_the_footprint_counts_packed_bytes(tmp_path):
    floats = saved(tmp_path)
    model = from_pretrained(tmp_path, format="q8_0")
    assert model.num_parameters() == floats.num_parameters()
    assert model.get_memory_footprint() / floats.get_memory_footprint() == pytest.approx(0.27, 0.03)
    assert model.device == torch.device("cpu")


@pytest.mark.parametrize("name", [LLAMA, "GPT2LMHeadModel", "MixtralForCausalLM"])
def test_the_commands_output_opens_packed(tmp_path, name):
    expected = output_of(saved(tmp_path, name))
    out = tmp_path / "small.safetensors"
    assert main(["quantize", str(tmp_path / "model.safetensors"), str(out), "--format=q8_0"]) == 0
    model = from_pretrained(out)
    floats = [k for k, w in model.named_parameters() if not isinstance(w, tq.QuantizedTensor)]
    assert all(model.get_parameter(k).ndim == 1 or k.endswith("gate.weight") for k in floats)
    assert error_of(output_of(model), expected) < 0.03


def as_gptq(tensors, is_conv1d):
    """Symmetric, in 4 bits, with groups that `g_idx` scatters. Each layer gets a bias."""
    for name in [k for k in tensors if tensors[k].ndim == 2 and ("attn" in k or "mlp" in k)]:
        if name.endswith("gate.weight"):
            continue
        w, layer = tensors.pop(name), name.removesuffix("weight")
        w = w if is_conv1d else w.T
        (k, n), scale = w.shape, (w.abs().max() / 7).half()
        codes = (w / scale).round().long() + 8
        words = (codes.view(k // 8, 8, n) << 4 * torch.arange(8)[:, None]).sum(1)
        tensors[layer + "qweight"] = words.to(torch.int32).contiguous()
        tensors[layer + "qzeros"] = torch.full((k // 32, n // 8), 0x77777777, dtype=torch.int32)
        tensors[layer + "scales"] = scale.expand(k // 32, n).contiguous()
        tensors[layer + "g_idx"] = torch.arange(k, dtype=torch.int32) % (k // 32)
        tensors.setdefault(layer + "bias", torch.zeros(n))
        yield name, ((codes - 8) * scale.float()) if is_conv1d else ((codes - 8) * scale.float()).T


@pytest.mark.parametrize("name", [LLAMA, "GPT2LMHeadModel"])
def test_a_gptq_checkpoint(tmp_path, name):
    reference, values = saved(tmp_path, name), {}
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": True}
    rewritten(tmp_path, lambda tensors: values.update(as_gptq(tensors, name != LLAMA)), settings)
    reference.load_state_dict(values, strict=False)
    model = from_pretrained(tmp_path)
    assert all(isinstance(model.get_parameter(one), tq.QuantizedTensor) for one in values)
    assert error_of(output_of(model), output_of(reference)) < 1e-5
    model.save_pretrained(tmp_path / "ours")
    assert torch.equal(output_of(Auto.from_pretrained(tmp_path / "ours")), output_of(model))


def test_fp8_experts_with_activation_scales_are_stacked(tmp_path):
    reference = saved(tmp_path, "MixtralForCausalLM")

    def to_fp8(tensors):
        for name in [name for name in tensors if "experts" in name]:
            scale = tensors[name].abs().max() / 448
            tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale"] = scale
            tensors[name.replace("weight", "input_scale")] = torch.ones(())

    rewritten(tmp_path, to_fp8, {"quant_method": "fp8", "activation_scheme": "static"})
    model = from_pretrained(tmp_path)
    assert model.model.layers[0].mlp.experts.gate_up_proj.format.bits_per_weight < 9
    assert error_of(output_of(model), output_of(reference)) < 0.01


def test_gpt_oss_experts_are_transposed_even_when_square(tmp_path):
    reference = saved(tmp_path, "GptOssForCausalLM", intermediate_size=64)

    def to_mxfp4(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            w = tq.quantize(tensors.pop(name).mT, "mxfp4")
            reference.get_parameter(name).data = torch.from_numpy(w.dequantize()).mT.contiguous()
            codes, scales = (torch.from_numpy(part.view(np.uint8)) for part in w.parts()[:2])
            blocks = codes[..., ::2] | codes[..., 1::2] << 4
            tensors[f"{name}_blocks"] = blocks.unflatten(-1, (-1, 16))
            tensors[f"{name}_scales"] = scales

    rewritten(tmp_path, to_mxfp4, {"quant_method": "mxfp4"})
    assert error_of(output_of(from_pretrained(tmp_path)), output_of(reference)) < 1e-5


UP = "model.layers.1.mlp.up_proj.weight"
FAULTS = {
    f"lacks '{UP}'": lambda tensors: tensors.pop(UP),
    "no use for 'stray.weight'": lambda tensors: tensors.update({"stray.weight": torch.ones(2)}),
    f"'{UP}': it must have shape": lambda tensors: tensors.update({UP: tensors[UP][1:]}),
    f"'{UP}'.* is nan": lambda tensors: tensors[UP].fill_(np.nan),
    f"'{UP}'.*int8": lambda tensors: tensors.update({UP: tensors[UP].to(torch.int8)}),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named(tmp_path, message):
    saved(tmp_path)
    rewritten(tmp_path, FAULTS[message])
    with pytest.raises(ValueError, match=message):
        from_pretrained(tmp_path, format="q4_0")


def test_wrong_arguments(tmp_path):
    saved(tmp_path)
    cases = [
        ({"format": "q4"}, ValueError, "no format is named"),
        ({"format": "q4_0", "exclude": "haed"}, ValueError, "matches 'haed'"),
        ({"activations": "int4"}, ValueError, "cannot round"),
        ({"device": "tpu"}, ValueError, "no device"),
        ({"device_map": "auto"}, TypeError, "sets device_map itself"),
    ]
    for options, error, message in cases:
        with pytest.raises(error, match=message):
            from_pretrained(tmp_path, **options)
    with pytest.raises(FileNotFoundError, match=r"no file .*x\.gguf"):
        from_pretrained(tmp_path / "x.gguf")


def test_torchs_own_pickles_load_too(tmp_path):
    model = saved(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    quantize_(model, "q4_0")
    assert torch.equal(output_of(from_pretrained(tmp_path, format="q4_0")), output_of(model))


@pytest.mark.filterwarnings("ignore:Weights in")
@pytest.mark.parametrize("is_tied", [True, False])
def test_resizing_the_vocabulary(tmp_path, is_tied):
    quantize_(model := tiny(LLAMA, tie_word_embeddings=is_tied), "q4_0")
    before = output_of(model)
    model.resize_token_embeddings(VOCABULARY + 5)
    assert error_of(output_of(model)[..., :VOCABULARY], before) < 0.01
    assert model(torch.tensor([[VOCABULARY + 4]])).logits.shape[-1] == VOCABULARY + 5
    model.save_pretrained(tmp_path)
    assert torch.equal(output_of(from_pretrained(tmp_path)), output_of(model))


def test_a_layer_kept_in_float32_does_not_overflow(tmp_path):
    model = tiny("T5ForConditionalGeneration")
    model.encoder.block[0].layer[1].DenseReluDense.wo.weight.data *= 1e5
    model.save_pretrained(tmp_path)
    converted = type(model).from_pretrained(tmp_path, dtype=torch.float16)
    quantize_(converted, "q8_0")
    for half in converted, from_pretrained(tmp_path, format="q8_0", dtype=torch.float16):
        y = half.encoder.block[0].layer[1].DenseReluDense(torch.ones(64).half())
        assert y.dtype == torch.float32
        assert 65504 < y.abs().max() < np.inf


@pytest.mark.parametrize("name", ["MixtralForCausalLM", "GptOssForCausalLM"])
def test_experts_and_their_gradients(name, monkeypatch):
    quantize_(model := tiny(name, num_experts_per_tok=2), "q4_0")
    twin = tiny(name, num_experts_per_tok=2)
    twin.load_state_dict({k: w.detach() + 0 for k, w in model.named_parameters()})
    monkeypatch.setattr(tq.QuantizedTensor, "dequantize", None)
    for one in model, twin:
        one(TOKENS, labels=TOKENS).loss.backward()
    ours, theirs = (one.model.layers[0].input_layernorm.weight.grad for one in (model, twin))
    assert error_of(ours, theirs) < 1e-4


@pytest.mark.parametrize("cache", [None, "static"])
def test_generating_gives_the_tokens_of_the_decoded_model(tmp_path, cache):
    saved(tmp_path)
    model = from_pretrained(tmp_path, format="q4_0")
    options = {"max_new_tokens": 8, "cache_implementation": cache}
    expected = decoded_twin(model, LLAMA).generate(TOKENS, **options)
    assert torch.equal(model.generate(TOKENS, **options), expected)
