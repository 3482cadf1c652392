"""`quantize_(..., calibration=)`, judged on inputs that it has not seen."""

import copy

import pytest

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402

from tilequant.torch import quantize_  # noqa: E402

WIDTH = 64


def correlated(seed, rows=512):
    mixing = torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(0))
    noise = torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(seed))
    return noise @ (mixing / torch.arange(1, WIDTH + 1)[:, None])


class Residual(nn.Module):
    """It writes to its input."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x, scale=1):
        x += scale * self.down(nn.functional.gelu(self.up(x)))
        return x


class Net(nn.Module):
    def __init__(self, blocks, between=lambda x: x):
        super().__init__()
        self.blocks, self.between = nn.ModuleList(blocks), between
        self.last, self.unused = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        x = x.clone()
        for block in self.blocks:
            x = self.between(block(x, scale=2))
        return self.last(x)


NETS = {
    "sequential": lambda: nn.Sequential(
        nn.Linear(WIDTH, WIDTH), nn.Dropout(), nn.ReLU(inplace=True), nn.Linear(WIDTH, 8)
    ),
    "no list": Residual,
    "blocks": lambda: Net([Residual() for _ in range(3)]),
    "work between blocks": lambda: Net([Residual() for _ in range(2)], torch.tanh),
    "work in place": lambda: Net([Residual() for _ in range(2)], lambda x: x.mul_(5).tanh_()),
    "one block thrice": lambda: Net([Residual()] * 3),
}


@torch.no_grad()
def error_of(model, original, x):
    return (model.eval()(x.clone()) - original.eval()(x.clone())).norm().item()


@pytest.mark.parametrize("name", NETS)
def test_it_lowers_the_error_of_a_search(name):
    torch.manual_seed(0)
    searched, ours = map(copy.deepcopy, [original := NETS[name]()] * 2)
    quantize_(searched, "q4_0", method="search")
    batches = [correlated(1), correlated(2, 300)]
    report = quantize_(ours, "q4_0", calibration=iter(batches))
    assert torch.equal(batches[0], correlated(1))
    assert all(module.training for module in ours.modules())
    assert ours.state_dict().keys() == searched.state_dict().keys()
    assert all(key == "unused" and "not calibrated" in note for key, note in report.items())
    assert len(report) == hasattr(ours, "unused")
    x = correlated(3)
    assert error_of(ours, original, x) < 0.7 * error_of(searched, original, x)


def test_later_layers_undo_the_error_of_earlier_ones():
    torch.manual_seed(0)
    original = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, 8))
    x, errors = torch.randn(4096, WIDTH), []
    for formats in {"0": "q4_0"}, {"0": "q4_0", "1": "q8_0"}:
        quantize_(model := copy.deepcopy(original), formats, calibration=[x])
        errors.append(error_of(model, original, torch.randn(4096, WIDTH)))
    assert errors[1] < 0.7 * errors[0]


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"calibration": []}, ValueError, "empty"),
        ({"calibration": correlated(1)}, TypeError, "list of batches"),
        ({"calibration": ["some text"]}, TypeError, "got str"),
        ({"calibration": [correlated(1)], "method": "up"}, ValueError, "method is 'up'"),
        ({"calibration": [correlated(1), torch.ones(2, 5)]}, RuntimeError, "shapes"),
    ],
)
def test_a_refusal_changes_nothing(options, kind, message):
    before = copy.deepcopy((model := NETS["blocks"]()).state_dict())
    with pytest.raises(kind, match=message):
        quantize_(model, "q4_0", **options)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training


def test_a_data_loader_or_one_buffer_gives_the_same():
    x, buffer, original = correlated(1), torch.empty(128, WIDTH), NETS["blocks"]()
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x), 128)
    models = [copy.deepcopy(original) for _ in range(3)]
    refilled = map(buffer.copy_, x.split(128))
    for model, batches in zip(models, (x.split(128), loader, refilled), strict=True):
        quantize_(model, "q4_0", calibration=batches)
    assert error_of(models[1], models[0], x) == error_of(models[2], models[0], x) == 0


def test_a_model_that_keeps_a_cache():
    pytest.importorskip("transformers", "5.27")
    from tiny_transformers import TOKENS, tiny

    (mask := torch.ones_like(TOKENS))[0, :3] = 0
    batch, outputs = {"input_ids": TOKENS, "attention_mask": mask}, []
    for use_cache in True, False:
        model = tiny("LlamaForCausalLM").base_model
        quantize_(model, "q4_0", calibration=[batch | {"use_cache": use_cache}])
        outputs.append(model(**batch)[0])
    assert torch.equal(*outputs)


def test_activations_that_are_not_finite_are_refused():
    (x := correlated(1))[3, 5] = torch.inf
    with pytest.raises(ValueError, match=r"inputs of blocks\.0\.up\.weight are not finite"):
        quantize_(NETS["blocks"](), "q4_0", calibration=[x])


@pytest.mark.parametrize(
    "name",
    [
        *("LlamaForCausalLM", "GPT2LMHeadModel", "MixtralForCausalLM", "GptOssForCausalLM"),
        *("T5ForConditionalGeneration", "WhisperForConditionalGeneration", "SwinModel"),
    ],
)
def test_transformers_models(name):
    pytest.importorskip("transformers", "5.27")
    import tiny_transformers as tiny

    searched, ours = map(copy.deepcopy, [original := tiny.tiny(name)] * 2)
    formats = {"*.[0-9].*": "q4_0"}  # the blocks
    expected = quantize_(searched, formats, method="search")
    assert quantize_(ours, formats, calibration=[tiny.inputs_for(name)]) == expected
    exact = tiny.output_of(original, name)
    errors = [tiny.error_of(tiny.output_of(one, name), exact) for one in (ours, searched)]
    assert errors[0] < 0.9 * errors[1]


def test_blocks_that_are_called_by_keyword_see_earlier_errors_too():
    class Named(Net):
        def forward(self, x):
            x = x.clone()
            for block in self.blocks:
                x = block(x=x, scale=2)
            return self.last(x)

    original, ours = NETS["blocks"]().double(), Named([Residual() for _ in range(3)]).double()
    ours.load_state_dict(original.state_dict())
    for model in original, ours:
        quantize_(model, "q4_0", calibration=[correlated(1).double()])
    assert ours.blocks[2].up.weight.tobytes() == original.blocks[2].up.weight.tobytes()


def test_a_few_huge_samples_do_not_drown_the_rest():
    torch.manual_seed(0)
    original, errors = nn.Sequential(nn.Linear(WIDTH, 256)), []
    (loud := correlated(1))[::128] = 1000 * torch.randn(4, WIDTH)
    for x in correlated(1), loud:
        quantize_(model := copy.deepcopy(original), "q4_0", calibration=[x])
        errors.append(error_of(model, original, correlated(2)))
    assert errors[1] < 1.1 * errors[0]
