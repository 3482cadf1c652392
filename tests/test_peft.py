"""Adapters on packed layers: attach, train, save, reload and merge."""

import pytest

import tilequant as tq

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")

from tilequant.torch import quantize_  # noqa: E402
from tilequant.transformers import Config, from_pretrained  # noqa: E402
from tiny_transformers import TOKENS, error_of, output_of, tiny  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:Weights in", "ignore:fan_in_fan_out")
LLAMA = "LlamaForCausalLM"


def lora(**options):
    options.setdefault("target_modules", "all-linear")
    return peft.LoraConfig(r=4, task_type="CAUSAL_LM", **options)


def trained(model, folder):
    options = {"max_steps": 8, "learning_rate": 1e-2, "gradient_checkpointing": True}
    arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to=[], **options)
    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    transformers.Trainer(model, arguments, train_dataset=data).train()
    return model.eval()


@pytest.mark.parametrize("options", [{}, {"use_dora": True}])
@pytest.mark.parametrize("name", [LLAMA, "GPT2LMHeadModel"])
def test_the_whole_life_of_an_adapter(tmp_path, name, options):
    tiny(name).save_pretrained(tmp_path / "base")
    base = from_pretrained(tmp_path / "base", format="q4_0")
    before, loss = output_of(base), base(TOKENS, labels=TOKENS).loss
    model = trained(peft.get_peft_model(base, lora(**options)), tmp_path / "run")
    assert model(TOKENS, labels=TOKENS).loss < loss - 0.1
    after = output_of(model)

    model.save_pretrained(tmp_path / "adapter")
    base = from_pretrained(tmp_path / "base", format="q4_0")
    again = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert torch.equal(output_of(again), after)

    merged = again.merge_and_unload(safe_merge=bool(options))
    assert all(isinstance(w, tq.QuantizedTensor) for w in merged.parameters() if w.ndim > 1)
    assert error_of(output_of(merged), after) < 0.05 * error_of(before, after)
    merged.save_pretrained(tmp_path / "merged")
    assert torch.equal(output_of(from_pretrained(tmp_path / "merged")), output_of(merged))


def test_adapters_that_came_first_stay_trainable():
    model = peft.get_peft_model(tiny(LLAMA), lora(init_lora_weights=False))
    trainable = [name for name, w in model.named_parameters() if w.requires_grad]
    report = quantize_(model, "q4_0")
    assert all("adapter" in report[name.removesuffix(".weight")] for name in trainable)
    model(TOKENS, labels=TOKENS).loss.backward()
    assert [name for name, w in model.named_parameters() if w.grad is not None] == trainable
    assert isinstance(model.model.model.layers[0].mlp.up_proj.base_layer, tq.torch.Linear)


def test_an_adapter_that_an_earlier_release_quantized_loads_whole():
    quantize_(model := peft.get_peft_model(tiny(LLAMA), lora()), "q4_0")
    name = "base_model.model.model.layers.0.mlp.up_proj.lora_A.default"
    old = tq.torch.Linear(tq.quantize(torch.randn(4, 64), "q4_0"))
    model.load_state_dict(model.state_dict() | old.state_dict(prefix=f"{name}."))
    assert torch.equal(w := model.get_submodule(name).weight, old.weight)
    assert w.requires_grad


def test_modules_to_save_are_trained_as_floats():
    quantize_(model := tiny(LLAMA, tie_word_embeddings=False), "q4_0")
    model = peft.get_peft_model(model, lora(modules_to_save=["lm_head", "embed_tokens"]))
    model(TOKENS, labels=TOKENS).loss.backward()
    copies = [w for name, w in model.named_parameters() if "modules_to_save" in name]
    assert len(copies) == 2
    assert all(w.grad.any() for w in copies)


def test_a_learnt_prompt_stays_trainable():
    config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    config.encoder_hidden_size = 64
    model = peft.get_peft_model(tiny(LLAMA), config)
    before = model.get_nb_trainable_parameters()
    quantize_(model, "q4_0")
    assert model.get_nb_trainable_parameters() == before


def test_chosen_tokens_are_trained(tmp_path):
    quantize_(model := tiny(LLAMA), "q4_0")
    model = peft.get_peft_model(model, lora(trainable_token_indices=TOKENS[0, :2].tolist()))
    model(TOKENS, labels=TOKENS).loss.backward()
    (delta,) = [w for name, w in model.named_parameters() if "tokens_delta" in name]
    assert delta.grad.any()
    model.save_pretrained(tmp_path)


def test_a_new_head_is_trained_without_adapters(tmp_path):
    kind = transformers.AutoModelForSequenceClassification
    kind.from_config(tiny(LLAMA).config).save_pretrained(tmp_path)
    options = {"num_labels": 5, "ignore_mismatched_sizes": True}
    with pytest.warns(UserWarning, match="'score.weight': it must have shape"):
        model = kind.from_pretrained(tmp_path, quantization_config=Config("q4_0"), **options)
    before, data = model.score.weight.clone(), [{"input_ids": TOKENS[0], "labels": 4}]
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[], max_steps=2)
    transformers.Trainer(model, arguments, train_dataset=data).train()
    assert not torch.equal(model.score.weight, before)
