"""transformers' models on a GPU, against their own code on floats."""

import copy

import pytest

transformers = pytest.importorskip("transformers", "5.27")
torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

from test_fused_layers import LLAMA, YARN, pair, stepped  # noqa: E402
from test_pretrained_gguf import llama, packed_file  # noqa: E402
from tilequant.transformers import from_pretrained  # noqa: E402
from tiny_transformers import MODELS, TOKENS, error_of, output_of, tiny  # noqa: E402

HALVES = 0.02  # a few layers' roundings, under sharp attention
FUSED = [
    (LLAMA, {}),
    (LLAMA, {"rope_parameters": YARN, "attention_bias": True}),
    ("Qwen2ForCausalLM", {}),
    ("Qwen3ForCausalLM", {}),
]


def generated(model, tokens, **options):
    """Every step's logits. The ids are forced, so that a near tie cannot send two models apart."""
    output = model.generate(
        tokens,
        max_new_tokens=6,
        prefix_allowed_tokens_fn=lambda row, ids: [3 + row + len(ids)],
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return torch.stack(output.logits).cpu()


@pytest.fixture
def replays(monkeypatch):
    calls, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: (calls.append(1), replay(g)))
    return calls


@pytest.mark.parametrize(
    ("name", "changes"), [*FUSED, ("MistralForCausalLM", {"sliding_window": 4})]
)
def test_fused_layers_compute_what_their_own_code_does(name, changes):
    model, twin = pair(name, None, **changes)
    assert error_of(stepped(model.cuda(), tokens=TOKENS.cuda())[0].cpu(), stepped(twin)[0]) < 1e-5


@pytest.mark.parametrize(("name", "changes"), FUSED)
def test_static_steps_replay_a_graph(name, changes, replays):
    (model, twin), mask = pair(name, None, **changes), torch.ones_like(TOKENS)
    model, mask[0, :5] = copy.deepcopy(model).to("cuda", torch.float16), 0
    for tokens, padding in (TOKENS[:1], None), (TOKENS, mask), (TOKENS[:1, :3], None):
        options = {"attention_mask": padding if padding is None else padding.cuda()}
        ours = generated(model, tokens.cuda(), cache_implementation="static", **options)
        assert error_of(ours, generated(twin, tokens, attention_mask=padding)) < HALVES
    assert len(replays) >= 3 * 4


def test_each_step_of_a_lookup_keeps_its_own_scores():
    model, twin = pair(activations=None)
    options = {"prompt_lookup_num_tokens": 1, "max_new_tokens": 8, "return_dict_in_generate": True}
    cache = transformers.StaticCache(config=model.config, max_cache_len=32)
    ours = model.cuda().generate(TOKENS[:1, :2].cuda(), cache=cache, output_scores=True, **options)
    theirs = twin.generate(TOKENS[:1, :2], output_scores=True, **options)
    assert error_of(torch.stack(ours.scores).cpu(), torch.stack(theirs.scores)) < 1e-4


def test_a_beam_search_with_a_static_cache():
    model, twin = pair(activations=None)
    options = {
        "num_beams": 3,
        "max_new_tokens": 6,
        "return_dict_in_generate": True,
        "output_scores": True,
    }
    ours = model.cuda().generate(TOKENS.cuda(), cache_implementation="static", **options)
    assert (
        error_of(ours.sequences_scores.cpu(), twin.generate(TOKENS, **options).sequences_scores)
        < 1e-4
    )


def test_other_models_are_compiled_by_transformers(replays, monkeypatch):
    monkeypatch.setitem(MODELS, "GemmaForCausalLM", {})
    model, twin = pair("GemmaForCausalLM", None)
    ours = generated(model.cuda(), TOKENS.cuda(), cache_implementation="static")
    assert error_of(ours, generated(twin, TOKENS)) < 1e-4
    assert replays


@pytest.mark.parametrize("name", [LLAMA, "GPT2LMHeadModel", "MixtralForCausalLM"])
@torch.no_grad()
def test_opening_saving_and_opening_again(tmp_path, name):
    tiny(name).save_pretrained(tmp_path / "floats")
    options = {"format": "q4_0", "dtype": torch.float32}
    model = from_pretrained(tmp_path / "floats", device="cuda", **options)
    logits = model(TOKENS.cuda()).logits
    assert error_of(logits.cpu(), output_of(from_pretrained(tmp_path / "floats", **options))) < 1e-5
    model.save_pretrained(tmp_path / "packed")
    assert torch.equal(
        from_pretrained(tmp_path / "packed", device="cuda")(TOKENS.cuda()).logits, logits
    )


@pytest.mark.parametrize("architecture", ["llama", "qwen2"])
@torch.no_grad()
def test_a_gguf(tmp_path, architecture):
    path = packed_file(tmp_path / "m.gguf", *llama(architecture))
    logits = from_pretrained(path, device="cuda")(TOKENS.cuda()).logits
    assert logits.dtype == torch.float16
    assert error_of(logits.cpu(), output_of(from_pretrained(path))) < HALVES
