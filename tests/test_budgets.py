"""`quantize_(..., bits=)`: it keeps to the budget, and spends it where the outputs gain most."""

import copy
import itertools

import numpy as np
import pytest

import tilequant as tq
from tilequant.create.budgets import Offer, family_of, spend

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402

from test_calibration import NETS, WIDTH, correlated, error_of  # noqa: E402
from tilequant.torch import quantize_  # noqa: E402


class Branches(nn.Module):
    """Two like layers, of which the output takes far more from one."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.loud, self.quiet = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))

    def forward(self, x):
        return self.loud(x) + self.quiet(x) / 30


def bits_of(model):
    parameters = [*model.parameters()]
    return 8 * sum(one.nbytes for one in parameters) / sum(one.numel() for one in parameters)


def test_the_layer_that_matters_gets_the_bits():
    even, ours = map(copy.deepcopy, [original := Branches()] * 2)
    quantize_(even, "q5_1", calibration=[correlated(1)])
    report = quantize_(ours, "q4_0", calibration=[correlated(1)], bits=6.5)
    assert ours.loud.weight.format.name == "q8_0"
    assert ours.quiet.weight.format.bits_per_weight == 4.5
    assert report["loud"] == "q8_0 instead: it suits the budget best"
    assert error_of(ours, original, correlated(2)) < 0.3 * error_of(even, original, correlated(2))


@pytest.mark.parametrize("calibration", [None, [correlated(1)]], ids=["weights", "inputs"])
@pytest.mark.parametrize(("format", "bits"), [("q4_0", 5.8), ("int4", 5), ("mxfp4", 6)])
def test_the_budget_is_nearly_spent_within_the_family(format, bits, calibration):
    model = NETS["blocks"]()
    quantize_(model, format, calibration=calibration, bits=bits)
    assert bits - 0.4 < bits_of(model) <= bits
    formats = {one.format for one in model.parameters() if one.ndim > 1}
    assert len(formats) > 1
    assert formats <= set(family_of(tq.FORMATS[format]))


def test_exceptions_and_floats_stay_and_are_counted():
    model = NETS["blocks"]()
    formats = {"blocks.0.up": "q8_0", "last": None, "*": "q4_0"}
    quantize_(model, formats, calibration=[correlated(1)], bits=7.8)
    assert model.blocks[0].up.weight.format.name == "q8_0"
    assert type(model.last) is nn.Linear
    assert 7.6 < bits_of(model) <= 7.8


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.enable_grad])
def test_gradients_and_their_flags_are_left_alone(mode):
    model = NETS["blocks"]()
    model.last.bias.grad, bias = torch.ones(WIDTH), model.blocks[0].up.bias.requires_grad_(False)
    with mode():
        quantize_(model, "q4_0", calibration=[correlated(1)], bits=5.5)
    assert model.last.bias.grad.eq(1).all()
    assert not bias.requires_grad
    assert model.blocks[0].down.bias.grad is None


@pytest.mark.parametrize(
    ("bits", "kind", "message"),
    [
        (3, ValueError, r"3 bits for each weight are too few.* need 4\.5\."),
        (0, ValueError, "above zero"),
        (np.nan, ValueError, "finite"),
        ("4", TypeError, "a number"),
    ],
)
def test_a_refusal_changes_nothing(bits, kind, message):
    before = copy.deepcopy((model := Branches()).state_dict())
    with pytest.raises(kind, match=message):
        quantize_(model, "q4_0", calibration=[correlated(1)], bits=bits)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "GPT2LMHeadModel", "MixtralForCausalLM"])
def test_language_models_gain_on_one_format_of_that_size(name):
    pytest.importorskip("transformers", "5.27")
    import tiny_transformers as tiny

    even, ours = map(copy.deepcopy, [original := tiny.tiny(name)] * 2)
    quantize_(even, {"*.*": "q5_0"}, calibration=[tiny.inputs_for(name)])
    quantize_(ours, "q5_0", calibration=[tiny.inputs_for(name)], bits=bits_of(even))
    assert bits_of(ours) <= bits_of(even)
    exact = tiny.output_of(original, name)
    errors = [tiny.error_of(tiny.output_of(one, name), exact) for one in (ours, even)]
    assert errors[0] < errors[1]


def test_spending_is_near_the_best_of_all_choices():
    random, formats = np.random.default_rng(0), family_of(tq.FORMATS["int4"])[:3]
    each = [
        {
            one: Offer(size * bits, need / 4**bits)
            for one, bits in zip(formats, (2, 3, 5), strict=True)
        }
        for size, need in zip(random.integers(8, 12, 7), random.lognormal(0, 2, 7), strict=True)
    ]
    totals = np.sum([*itertools.product(*(offers.values() for offers in each))], axis=1)
    chosen = spend("", 8 * 230, 1, 0, dict(enumerate(each))).values()
    nbytes, loss = np.sum([offers[one] for offers, one in zip(each, chosen, strict=True)], axis=0)
    assert nbytes <= 230
    assert loss < 1.1 * totals[totals[:, 0] <= 230, 1].min()


@pytest.mark.parametrize(
    "format",
    [*tq.FORMATS.values(), tq.Format("u3", 64, "bf16", offset=True), tq.Format("e2m1", 16, "f16")],
    ids=str,
)
def test_every_family_has_a_choice(format):
    assert len({one.bits_per_weight for one in family_of(format)}) > 1
