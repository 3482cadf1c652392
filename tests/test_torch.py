"""`tilequant.torch`, against torch's own layers on the dequantized weights."""

import copy
import io

import numpy as np
import pytest

import tilequant as tq
from support import CHECKPOINTS, quantized

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional

from tilequant.torch import Conv2d, Embedding, Linear, quantize_  # noqa: E402
from torch_support import Tiny, assert_near, gradient_of, tiny_pair, tokens  # noqa: E402


def dense(w):
    return torch.from_numpy(w.dequantize())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("shape", [(96,), (2, 5, 96), (0, 96)])
def test_linear_and_its_gradients(shape, dtype):
    w, bias = quantized("q4_0", 7, 96), torch.randn(7, dtype=dtype, requires_grad=True)
    layer, x = Linear(w, bias), torch.randn(shape, dtype=dtype, requires_grad=True)
    y, expected = layer(x), functional.linear(x.double(), dense(w).double(), bias.double())
    assert y.dtype == dtype
    assert_near(y, expected)
    assert_near(gradient_of(y, x), gradient_of(expected, x))
    assert_near(gradient_of(y, layer.bias), gradient_of(expected, bias))
    with torch.inference_mode():
        assert torch.equal(layer(x.detach()), y)


def test_linear_takes_what_load_gives():
    w = tq.load(CHECKPOINTS / "vectors" / "gptq-v1-4bit")["layer.weight"]
    layer, x = (
        Linear(w, np.broadcast_to(np.float16(2), 32)),
        torch.randn(3, 160, requires_grad=True),
    )
    layer.load_state_dict(layer.state_dict())
    assert_near(layer(x), expected := x @ dense(w).T + 2)
    assert_near(gradient_of(layer(x), x), gradient_of(expected, x))


def test_autocast_and_rounded_activations():
    w, x = quantized("q4_0", 7, 96), torch.randn(3, 96)
    with torch.autocast("cpu"):
        assert Linear(w)(x).dtype == torch.bfloat16
    assert torch.equal(Linear(w, activations="int8")(x), tq.matmul(x, w.T, activations="int8"))


def test_embedding():
    table = Embedding(w := quantized("q4_0", 70, 64))
    for indices in (
        torch.tensor([[69, 0], [3, 3]]).T,
        torch.tensor(5).int(),
        torch.tensor([]).long(),
    ):
        assert torch.equal(table(indices), dense(w)[indices])
    assert table.half()(torch.tensor([1])).dtype == torch.float16
    for index in -1, 70:
        with pytest.raises(IndexError, match=f"index {index}, but there are 70"):
            table(torch.tensor([index]))
    with pytest.raises(TypeError, match="int64"):
        table(torch.ones(2))


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 3, "stride": 2, "padding": 1},
        {"kernel_size": 1, "bias": False},
        {"kernel_size": (2, 3), "padding": "same", "dilation": (1, 2)},
        {"kernel_size": 3, "padding": (1, 2), "padding_mode": "reflect"},
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_conv2d_and_its_gradients(options):
    model = nn.Sequential(theirs := nn.Conv2d(5, 6, **options))
    assert quantize_(model, "int8") == {}
    theirs.weight.data.copy_(dense(model[0].weight).movedim(-1, 1))
    planar = torch.randn(2, 5, 8, 9)
    for x in planar, planar[0], planar.to(memory_format=torch.channels_last):
        y, expected = model(x.requires_grad_()), theirs(x)
        assert y.stride() == expected.stride()
        assert_near(y, expected)
        for source in x, *(one for one in model.parameters() if one.requires_grad):
            assert_near(gradient_of(y, source), gradient_of(expected, source))


def test_quantize_keeps_ties_and_results():
    model, reference = tiny_pair()
    assert model.head.weight is model.table.weight
    assert_near(model(tokens()), reference(tokens()))
    model.double().float()
    assert model.head.weight is model.table.weight


def test_quantize_reports_what_it_left_or_changed():
    model = nn.ModuleDict(
        {
            "fits": nn.Linear(256, 2),
            "narrow": nn.Linear(64, 2),
            "odd": nn.Linear(10, 2),
            "grouped": nn.Conv2d(256, 4, 1, groups=2),
            "attention": nn.MultiheadAttention(256, 2),
            "hooked": nn.Linear(256, 2),
            "broken": nn.Linear(256, 2),
            "router": nn.Linear(256, 2),
            "norm": nn.LayerNorm(4),
        }
    )
    model.hooked.register_forward_hook(print)
    model.broken.weight.data[1, 3] = np.nan
    report = quantize_(model, "q4_k", exclude="rout*")
    causes = {
        "narrow": "q5_0 instead", "odd": "left: rows of 10", "broken": "x[1, 3] is nan",
        "grouped": "q8_0 instead: a matrix of unknown use",
    }  # fmt: skip
    assert report.keys() == causes.keys()
    assert all(cause in report[name] for name, cause in causes.items())
    assert [name for name in model if isinstance(model[name], Linear)] == ["fits", "narrow"]
    assert model.hooked.weight.format == model.attention.in_proj_weight.format == tq.FORMATS["q4_k"]


def test_quantize_reports_layers_that_were_quantized_before():
    tq.torch.quantize_(model := torch.nn.Sequential(torch.nn.Embedding(4, 32, 1)), "q8_0")
    assert tq.torch.quantize_(model, "q4_0") == {"0": "left: it is already q8_0"}
    assert model[0].padding_idx == 1


def test_a_float_layer_cannot_take_codes_for_weights():
    tq.torch.quantize_(model := torch.nn.Sequential(torch.nn.Linear(32, 4)), "int8")
    with pytest.raises(RuntimeError, match="size mismatch"):
        torch.nn.Sequential(torch.nn.Linear(32, 4)).load_state_dict(model.state_dict(), False)


def test_torchs_own_transformer_layer_runs():
    layer, x = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval(), torch.randn(2, 3, 32)
    with torch.no_grad():
        expected = layer(x)
        quantize_(layer, "int8")
        torch.testing.assert_close(layer(x), expected, atol=0.02, rtol=0)


def through_a_file(thing, **options):
    torch.save(thing, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), **options)


def test_state_dicts_and_copies_round_trip(tmp_path):
    from safetensors.torch import load_file, save_file

    model, blank = tiny_pair()[0], Tiny()
    quantize_(blank, "q4_0")
    save_file(model.state_dict(), tmp_path / "a.safetensors")
    assert tq.load(tmp_path / "a.safetensors")["mix.weight"].fact == model.mix.weight.fact
    for state in through_a_file(model.state_dict()), load_file(tmp_path / "a.safetensors"):
        (loaded := copy.deepcopy(blank)).load_state_dict(state)
        assert torch.equal(loaded(tokens()), model(tokens()))
    for again in copy.deepcopy(model), through_a_file(model, weights_only=False):
        assert again.head.weight is again.table.weight
        assert torch.equal(again(tokens()), model(tokens()))


def test_a_layer_loads_a_checkpoint_with_its_bias(tmp_path):
    w = quantized("q4_0", 4, 64)
    layer, blank = Linear(w, torch.arange(4.0)), Linear(w[::-1], torch.zeros(4))
    tq.save(tmp_path / "a.safetensors", layer.state_dict())
    blank.load_state_dict(tq.load(tmp_path / "a.safetensors"))
    assert torch.equal(blank(torch.ones(64)), layer(torch.ones(64)))


@pytest.mark.parametrize("kind", [Linear, Embedding, Conv2d])
def test_layers_refuse_numpy_input(kind):
    layer = kind(quantized("q4_0", *[32] * len(kind.axes)))
    with pytest.raises(TypeError, match="must be a torch tensor, but got ndarray"):
        layer(np.ones(32, int))


def test_our_own_files_take_a_state_dict(tmp_path):
    from safetensors.torch import load_file

    model, blank = tiny_pair()[0], Tiny()
    quantize_(blank, "q4_0")
    tq.save(tmp_path / "a.safetensors", model.state_dict())
    blank.load_state_dict(load_file(tmp_path / "a.safetensors"))
    assert torch.equal(blank(tokens()), model(tokens()))


def test_a_shallow_copy_has_its_own_weights():
    layer, x = Linear(w := quantized("q4_0", 4, 32)), torch.randn(32, requires_grad=True)
    copy.copy(layer).weight = quantized("q4_0", 4, 32, seed=1)
    assert torch.equal(layer(x), x.detach() @ w.T)


def test_a_weight_tells_models_its_layers_dtype():
    quantize_(model := Tiny().bfloat16(), "int8")
    assert model.window.weight.dtype == model.head.weight.dtype == torch.bfloat16
    assert model.float().mix.weight.dtype == torch.float32


def test_excluding_a_module_leaves_all_inside_it_and_a_typo_changes_nothing():
    model = nn.ModuleDict({"inner": nn.Sequential(nn.Linear(32, 2)), "head": nn.Linear(32, 2)})
    with pytest.raises(ValueError, match="matches 'haed'"):
        quantize_(model, "int8", exclude=["inner", "haed"])
    assert type(model.head) is nn.Linear
    quantize_(model, "int8", exclude="inner")
    assert (type(model.inner[0]), type(model.head)) == (nn.Linear, Linear)


@pytest.mark.parametrize("name", ["0", "1", "1.0"])
def test_a_shared_block_is_excluded_by_either_name(name):
    block = nn.Sequential(nn.Linear(32, 32))
    model = nn.Sequential(block, block, nn.Linear(32, 2))
    quantize_(model, "int8", exclude=name)
    assert (type(block[0]), type(model[2])) == (nn.Linear, Linear)


def test_a_state_dict_that_does_not_fit_changes_no_weights():
    layer = Linear(w := quantized("int4", 4, 64))
    wrong = {
        "Missing.*weight": {},
        "not quantized": nn.Linear(64, 4, bias=False).state_dict(),
        "must have shape": Linear(quantized("int4", 5, 64)).state_dict(),
        "weight.scales' is missing": {
            k: v for k, v in layer.state_dict().items() if "sca" not in k
        },
    }
    for message, state in wrong.items():
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(state)
        assert layer.weight.source is w


def test_compiling_needs_no_graph_break():
    model, reference = tiny_pair()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for length in 4, 6:
        y, expected = compiled(tokens(length)), reference(tokens(length))
        assert_near(y, expected)
        assert_near(gradient_of(y, model.gain, False), gradient_of(expected, reference.gain))


def test_like_layers_share_compiled_code_but_not_weights():
    graphs, x = [], torch.randn(2, 32)

    def count(graph, _):
        graphs.append(graph)
        return graph

    for seed in range(3):
        layer = torch.compile(Linear(w := quantized("q4_0", 4, 32, seed=seed)), backend=count)
        assert torch.equal(layer(x), x @ w.T)
    assert len(graphs) == 1


def test_bad_arguments():
    w, ones = quantized("int8", 4, 32), (torch.ones(32),)
    cases = [
        (lambda: Linear(torch.ones(4, 32)), TypeError, "must be a QuantizedTensor"),
        (lambda: Linear(w, torch.ones(5)), ValueError, "bias of shape"),
        (lambda: Linear(w)(torch.ones(31)), ValueError, "do not match"),
        (lambda: Linear(w).to("meta"), ValueError, "no device is called"),
        (lambda: torch.func.jvp(Linear(w), ones, ones), NotImplementedError, "forward-mode"),
        (lambda: Embedding(w.T), ValueError, "transposed"),
        (lambda: Conv2d(w), ValueError, "O, height, width, C"),
        (lambda: quantize_(nn.Linear(32, 2), "int8"), ValueError, "cannot replace itself"),
        (lambda: quantize_(Tiny(), "int8", method="best"), ValueError, "no method"),
        (lambda: functional.linear(torch.ones(32), w), TypeError, "packed weights"),
    ]
    for call, error, message in cases:
        with pytest.raises(error, match=message):
            call()


def test_torchs_matmul_keeps_the_weights_packed():
    w, x = quantized("q4_0", 4, 32), torch.randn(2, 32)
    for y in x @ w.T, x @ w.T, torch.matmul(x, w.T), torch.matmul(x, other=w.T):
        assert_near(y, x @ dense(w).T)
