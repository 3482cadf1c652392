"""Decoder layers on fused products and `attention`, against transformers' code on floats."""

import copy
import pickle
import weakref

import pytest

transformers = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")

from tilequant.torch import quantize_  # noqa: E402
from tilequant.transformers.caches import PackedLayer  # noqa: E402
from tiny_transformers import MODELS, TOKENS, error_of, tiny  # noqa: E402

LLAMA = "LlamaForCausalLM"
ROUNDED = 0.03  # int8 activations and a q8_0 cache
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 10.0}


def pair(name=LLAMA, activations="int8", **changes):
    """Attention is sharp, and no norm or bias is trivial, so that a wrong step would show."""
    twin = tiny(name, num_key_value_heads=1, **changes)
    for key, w in twin.named_parameters():
        w.data = w + torch.randn_like(w) / 8 if w.ndim == 1 else w * (1 + 4 * ("attn" in key))
    quantize_(model := copy.deepcopy(twin), "q4_0", activations=activations)
    twin.load_state_dict({k: w.detach() + 0 for k, w in model.named_parameters()}, strict=False)
    return model, twin


@torch.no_grad()
def stepped(model, cache=None, tokens=TOKENS, **options):
    """A prompt, and then a token at a time."""
    logits = []
    for part in tokens[:, :8], *tokens[:, 8:].split(1, 1):
        output = model(part, cache=cache, **options)
        logits, cache = [*logits, output.logits], output.cache
    return torch.cat(logits, 1), cache


def is_packed(cache):
    return [type(layer) for layer in cache.layers] == [PackedLayer] * len(cache.layers)


@pytest.mark.parametrize(
    ("name", "changes", "is_fused"),
    [
        (LLAMA, {}, True),
        (LLAMA, {"rope_parameters": YARN, "attention_bias": True, "hidden_act": "relu"}, True),
        ("Qwen2ForCausalLM", {}, True),
        ("Qwen3ForCausalLM", {}, True),
        ("MistralForCausalLM", {"sliding_window": 4}, False),
        (LLAMA, {"mlp_bias": True}, False),
        (LLAMA, {"hidden_act": "tanh"}, False),
        (LLAMA, {"head_dim": 16}, False),
        ("GraniteForCausalLM", {"residual_multiplier": 0.5}, False),
        ("GemmaForCausalLM", {}, False),
        ("HeliumForCausalLM", {}, False),  # only its rotary pairs differ
    ],
)
def test_a_model_computes_what_its_own_code_does(name, changes, is_fused, monkeypatch):
    monkeypatch.setitem(MODELS, name, {})
    for activations, tolerance in ("int8", ROUNDED), (None, 1e-5):
        model, twin = pair(name, activations, **changes)
        logits, cache = stepped(model)
        assert error_of(logits, stepped(twin)[0]) < tolerance
        assert is_packed(cache) == (is_fused and activations == "int8")


def test_padding_is_masked():
    (model, twin), mask = pair(), torch.ones_like(TOKENS)
    mask[0, :5] = 0
    with torch.no_grad():
        ours, theirs = (one(TOKENS, mask).logits[:, 5:] for one in (model, twin))
    assert error_of(ours, theirs) < ROUNDED


def test_a_cache_can_be_copied_read_cropped_and_continued():
    model, twin = pair()
    (_, cache), (_, floats) = stepped(model), stepped(twin)
    spare = copy.deepcopy(cache)
    assert error_of(cache.layers[1].keys, floats.layers[1].keys) < ROUNDED
    for one in cache, floats:
        one.crop(-3)
    assert error_of(stepped(model, cache)[0], stepped(twin, floats)[0]) < ROUNDED
    assert is_packed(spare)
    assert spare.get_seq_length() == TOKENS.shape[1]
    spare.reset()
    assert torch.equal(stepped(model, spare)[0], stepped(model)[0])


def test_a_beam_search_reorders_the_cache():
    model, twin = pair()
    options = {"num_beams": 3, "max_new_tokens": 4, "return_dict_in_generate": True}
    ours, theirs = (one.generate(TOKENS, output_scores=True, **options) for one in (model, twin))
    assert error_of(ours.sequences_scores, theirs.sequences_scores) < ROUNDED


@pytest.mark.parametrize("part", ["mlp.act_fn", "mlp.up_proj", "self_attn", "input_layernorm"])
def test_a_hook_is_called(part):
    model, calls = pair()[0], []
    model.model.layers[0].get_submodule(part).register_forward_hook(lambda *_: calls.append(1))
    stepped(model)
    assert len(calls) == 5


def test_copies_use_their_own_layers_and_a_model_is_freed_at_once():
    model = pair()[0]
    expected, copies = stepped(model)[0], [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    layer = weakref.ref(model.model.layers[0])
    del model
    assert layer() is None
    for again in copies:
        logits, cache = stepped(again)
        assert torch.equal(logits, expected)
        assert is_packed(cache)


@torch.no_grad()
def test_it_compiles_without_a_break():
    model, twin = pair(activations=None)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert error_of(compiled(TOKENS).logits, twin(TOKENS).logits) < 1e-5


@pytest.mark.parametrize("name", ["LlamaMLP.forward", "apply_rotary_pos_emb", "rotate_half"])
def test_a_patch_to_transformers_is_followed(name, monkeypatch):
    model, twin = pair()
    before = stepped(model)[0]
    patches = {"apply_rotary_pos_emb": lambda q, k, *_: (-q, k), "rotate_half": lambda x: x}
    patch = patches.get(name, lambda self, x: x)
    monkeypatch.setattr(f"transformers.models.llama.modeling_llama.{name}", patch)
    assert error_of(after := stepped(model)[0], stepped(twin)[0]) < ROUNDED
    assert error_of(after, before) > ROUNDED


@torch.no_grad()
def test_steps_of_several_tokens_are_neither_captured_nor_compiled(monkeypatch):
    """As in assisted decoding, where a compiled step would overwrite the scores of the last."""
    model, twin = pair(activations=None)
    monkeypatch.setattr("tilequant.transformers.graphs._can_be_captured", lambda model: True)
    monkeypatch.setattr(torch, "compile", lambda *_, **__: pytest.fail("It compiled."))
    step, cache = model.get_compiled_call(None), transformers.StaticCache(model.config, 32)
    logits = [step(input_ids=part, cache=cache).logits for part in TOKENS[:, :8].split(2, 1)]
    assert error_of(torch.cat(logits, 1), twin(TOKENS[:, :8]).logits) < 1e-5
