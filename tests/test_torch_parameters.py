"""Packed weights as parameters: torch computes with, counts, copies, moves and offloads them."""

import copy
import io
import warnings

import numpy as np
import pytest

import tilequant as tq
from support import quantized

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional

from tilequant.torch import Linear, quantize_  # noqa: E402
from torch_support import Tiny, assert_near, gradient_of, tiny_pair, tokens  # noqa: E402


class Scaled(nn.Embedding):
    def forward(self, indices):
        return super().forward(indices) * 3


class Mixed(nn.Module):
    """None of these layers is replaced."""

    def __init__(self):
        super().__init__()
        self.table, self.window = Scaled(40, 32), nn.Conv1d(32, 64, 3, stride=2, padding=1)
        self.attention = nn.MultiheadAttention(64, 2, batch_first=True)
        self.projection = nn.Parameter(torch.randn(64, 32))
        self.gain = nn.Parameter(torch.ones(32))

    def forward(self, indices):
        x = self.window((self.table(indices) * self.gain).mT).mT
        x = self.attention(x, x, x)[0] + self.attention(x, x * 2, x * 3)[0]
        return x @ self.projection @ self.table.weight.T


def mixed_pair():
    torch.manual_seed(0)
    model = copy.deepcopy(reference := Mixed())
    assert quantize_(model, "q8_0") == {}
    for name, w in model.named_parameters():
        assert isinstance(w, tq.QuantizedTensor) == (w.ndim > 1)
        reference.get_parameter(name).data = torch.tensor(np.asarray(w.detach()))
    return model, reference


INDICES = tokens(8)[0]


@pytest.fixture
def decodes(monkeypatch):
    """Has an entry for each time that whole weights are decoded."""
    calls, theirs = [], tq.QuantizedTensor.dequantize
    monkeypatch.setattr(tq.QuantizedTensor, "dequantize", lambda *a: calls.append(a) or theirs(*a))
    return calls


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_modules_that_keep_their_class_compute_on_packed_weights(mode, decodes):
    model, reference = mixed_pair()
    decodes.clear()
    with mode():
        assert_near(y := model(INDICES), expected := reference(INDICES))
    assert decodes == []
    if y.requires_grad:
        assert_near(gradient_of(y, model.gain), gradient_of(expected, reference.gain))


def test_they_compile_without_a_break_and_move_afterwards():
    model, reference = mixed_pair()
    y = torch.compile(model, fullgraph=True, backend="aot_eager")(INDICES)
    assert_near(y, expected := reference(INDICES))
    assert_near(gradient_of(y, model.gain, False), gradient_of(expected, reference.gain))
    assert_near(model.double()(INDICES).float(), expected)


USES = [
    lambda w: w * 2,
    lambda w: 1 - w,
    lambda w: w[2:5] + 0,
    lambda w: w[3, 5:9],
    lambda w: w[torch.tensor([[1, 0]])] + 0,
    lambda w: w[:, torch.arange(64).flip(0)] @ torch.arange(64.0),
    lambda w: w[torch.tensor(1)].sum(),
    lambda w: w.t()[:, :3].contiguous() + 0,
    lambda w: w.view(2, 4, 64).sum(0),
    lambda w: w.half().float() @ torch.ones(64, 2),
    lambda w: w.to(torch.int32),
    lambda w: torch.cat([w, w]).mean(1),
    lambda w: torch.cat([w, torch.ones(1, 64)]),
    lambda w: torch.stack([w, w]).mT + 0,
    lambda w: torch.bmm(torch.ones(2, 3, 8), torch.stack([w, w])),
    lambda w: torch.einsum("nk,mk->mn", w, torch.ones(3, 64)),
    lambda w: torch.addmm(torch.ones(3, 8), torch.ones(3, 64), w.T, alpha=2),
    lambda w: w.chunk(4)[1] + w.split([3, 5])[0][:2],
    lambda w: w.chunk(4, 1)[1],
    lambda w: w @ w.T,
    lambda w: functional.normalize(w),
    lambda w: torch.tensor(w.tolist()) + torch.tensor(w.detach().numpy()),
    lambda w: sum(row for row in w),
]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("use", USES, ids=range(len(USES)))
def test_a_weight_acts_as_its_values(use, mode):
    w = Linear(quantized("q4_0", 8, 64)).weight
    values = torch.from_numpy(w.dequantize())
    with mode():
        torch.testing.assert_close(use(w), use(values), atol=1e-2 * (use is USES[9]) + 1e-4, rtol=0)


def test_a_weight_is_still_a_quantized_tensor(tmp_path):
    w = Linear(source := quantized("q4_0", 8, 64)).weight
    assert (w.shape, w.device, w.nbytes, w.tobytes()) == ((8, 64), "cpu", 288, source.tobytes())
    assert w.to("cpu") is w
    assert np.array_equal(np.ones(64) @ w.T, np.ones(64) @ source.T)
    assert np.array_equal(tq.concatenate([w[2:], w[:1]]), source[[2, 3, 4, 5, 6, 7, 0]])
    tq.save(tmp_path / "w.gguf", {"w": w})
    assert tq.load(tmp_path / "w.gguf")["w"].tobytes() == source.tobytes()


def test_torch_counts_the_packed_bytes_and_finds_the_device():
    (w,) = Linear(quantized("q4_0", 8, 64)).parameters()
    assert (w.numel(), w.numel() * w.element_size()) == (512, 288)
    assert torch.device("cpu") == w.device == torch.device("cpu")
    assert (w.device.type, torch.ones(1).to(w.device).device) == ("cpu", w.device)


def test_the_weights_stay_frozen():
    model = mixed_pair()[0].requires_grad_().share_memory()
    assert {w.ndim for w in model.parameters() if w.requires_grad} == {1}


@pytest.mark.parametrize("pair", [tiny_pair, mixed_pair])
def test_copies_of_saved_tensors_and_buffers_are_harmless(pair):
    (model, reference), graph = pair(), torch.autograd.graph
    given = tokens() if pair is tiny_pair else INDICES
    expected = gradient_of(reference(given), reference.gain)
    for hooks in graph.saved_tensors_hooks(torch.clone, torch.clone), graph.save_on_cpu():
        with hooks:
            y = model(given)
        assert_near(gradient_of(y, model.gain), expected)
    copies = {k: one.clone() for k, one in [*model.named_parameters(), *model.named_buffers()]}
    assert torch.equal(torch.func.functional_call(model, copies, given), model(given))


def test_distributed_data_parallel(tmp_path):
    (model, reference), distributed = tiny_pair(), torch.distributed
    distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(model)
        (wrapped(tokens()) + wrapped(tokens())).sum().backward()
    finally:
        distributed.destroy_process_group()
    (reference(tokens()) * 2).sum().backward()
    assert_near(model.gain.grad, reference.gain.grad)
    assert model.mix.weight.format.name == "int8"


def test_accelerate_offloads_a_model():
    model, reference = tiny_pair()
    pytest.importorskip("accelerate").cpu_offload(model, "cpu")
    assert model.gain.is_meta
    assert_near(model(tokens()), reference(tokens()))


def test_tracing():
    model, x = nn.Sequential(Linear(quantized("q4_0", 8, 64), torch.ones(8))), torch.randn(2, 64)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert torch.equal(torch.jit.trace(model, x * 2)(x), model(x))
    assert torch.equal(torch.export.export(model, (x * 2,)).module()(x), model(x))


def test_a_write_reaches_the_layer_in_eight_bits():
    layer, x = Linear(w := quantized("q4_0", 8, 64)), torch.eye(64)
    spare, expected = layer.weight.clone(), torch.from_numpy(w.dequantize())
    layer.weight.data.copy_(expected)
    assert layer.weight.source is w
    with pytest.warns(UserWarning, match="q4_0 were written to, and are now in q8_0"):
        layer.weight.data += 0.05
    layer.weight[2] = 1
    expected += 0.05
    expected[2] = 1
    torch.testing.assert_close(layer(x).T, expected, atol=expected.abs().max() / 127, rtol=0)
    assert spare.source is w
    with pytest.raises(RuntimeError, match="a write would not reach"):
        layer.weight[2].zero_()


def reloaded(thing, **options):
    torch.save(thing, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), **options)


def test_modules_that_keep_their_class_save_and_load():
    model, blank = mixed_pair()[0], Mixed()
    quantize_(blank, "q4_0")
    blank.load_state_dict(reloaded(model.state_dict()))
    for again in blank, copy.deepcopy(model), reloaded(model, weights_only=False):
        assert torch.equal(again(INDICES), model(INDICES))
        assert again.state_dict().keys() == model.state_dict().keys()
    with pytest.raises(RuntimeError, match=r"projection: it must have shape \(64, 32\)"):
        blank.load_state_dict({**model.state_dict(), **wrong_projection()})


def wrong_projection():
    parts = Linear(quantized("q8_0", 3, 32)).state_dict()
    return {name.replace("weight", "projection"): part for name, part in parts.items()}


def test_floats_that_an_earlier_release_left_load_whole():
    model, reference = mixed_pair()[0], Mixed()
    model.load_state_dict(reference.state_dict())
    assert torch.equal(model(INDICES), reference(INDICES))


def test_loading_keeps_a_tie_unless_the_entries_differ():
    model, blank = tiny_pair()[0], Tiny()
    quantize_(blank, "q4_0")
    state = model.state_dict()
    blank.load_state_dict({name: state[name] for name in state if "head" not in name})
    assert blank.head.weight is blank.table.weight
    blank.load_state_dict(state)
    assert blank.head.weight is blank.table.weight
    other = Linear(w := quantized("int8", 40, 32)).state_dict(prefix="head.")
    blank.load_state_dict(state | other)
    assert np.array_equal(blank.head.weight, w)
    assert np.array_equal(blank.table.weight, model.table.weight)


def formats_in(model):
    return [str(getattr(layer.weight, "format", "floats")) for layer in model.values()]


def test_heads_and_positions_get_more_bits_unless_a_pattern_names_them():
    def model():
        layers = {"positions": nn.Embedding(4, 256), "words": nn.Embedding(4, 256)}
        return nn.ModuleDict(layers | {name: nn.Linear(256, 4) for name in ("up", "lm_head")})

    report = quantize_(plain := model(), "q4_0")
    assert formats_in(plain) == ["q8_0", "q4_0", "q4_0", "q6_k"]
    assert report["lm_head"] == "q6_k instead: the output head needs more bits"
    quantize_(mapped := model(), {"lm_*": "nf4", "words": None, "*": "int4"})
    assert formats_in(mapped) == ["q8_0", "floats", "int4", "nf4"]
    quantize_(partly := model(), {"up": "q4_0"})
    assert formats_in(partly) == ["floats", "floats", "q4_0", "floats"]
    for wrong, error in ({"upp": "q4_0"}, ValueError), ({}, TypeError), (None, TypeError):
        with pytest.raises(error):
            quantize_(model(), wrong)


VIEWS = [
    lambda w: w[:, 3],
    lambda w: w[:, :5][1:],
    lambda w: w.narrow(0, 0, 4),
    lambda w: w.unbind()[0],
    lambda w: w.chunk(4, 1)[0],
    lambda w: w.diagonal(),
    lambda w: w.view(-1).detach(),
]


@pytest.mark.parametrize("view", VIEWS, ids=range(len(VIEWS)))
def test_a_write_to_a_view_is_refused(view):
    part = view(Linear(quantized("q4_0", 8, 64)).weight.data)
    with pytest.raises(RuntimeError, match="a write would not reach"):
        part.zero_()
    assert type(part.clone().zero_()) is torch.Tensor


def test_old_data_can_be_restored_and_a_backward_pass_keeps_its_weights():
    layer, x = Linear(w := quantized("q8_0", 8, 64)), torch.ones(64, requires_grad=True)
    old = layer.weight.data
    layer.weight.data = torch.ones(8, 64)
    assert layer.weight.fill_diagonal_(0).diagonal().sum() == 0
    layer.weight.data = old
    assert layer.weight.source is w
    y = layer(x).sum()
    layer.weight.mul_(2)
    y.backward()
    assert_near(x.grad, torch.from_numpy(w.dequantize()).sum(0))


def test_pruning_is_refused_and_leaves_the_layer_whole():
    from torch.nn.utils import prune

    layer = Linear(w := quantized("q4_0", 8, 64))
    with pytest.raises(TypeError, match="cannot be pruned"):
        prune.l1_unstructured(layer, "weight", 0.5)
    assert torch.equal(layer(torch.ones(64)), torch.ones(64) @ w.T)
