"""`tilequant.torch` on a GPU."""

import copy

import pytest

import tilequant as tq
from support import CHECKPOINTS

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

from tilequant.torch import Embedding, Linear, quantize_  # noqa: E402
from torch_support import Tiny, assert_near, gradient_of, tiny_pair, tokens  # noqa: E402

LAYERS = 4  # of `Tiny`, each of which rounds its result


def test_moving_there_and_back():
    model, reference = tiny_pair()
    model.to("cuda", torch.float16)
    assert model.head.weight is model.table.weight
    assert model.mix.weight.device == "cuda:0"
    y, expected = model(tokens().cuda()), reference(tokens())
    assert_near(y, expected, LAYERS)
    assert_near(gradient_of(y, model.gain), gradient_of(expected, reference.gain), 2 * LAYERS)
    quantize_(blank := Tiny().cuda().half(), "int8")
    blank.load_state_dict(model.state_dict())
    assert torch.equal(blank(tokens().cuda()), y)
    assert_near(copy.deepcopy(model).cpu()(tokens()), expected, LAYERS)


@torch.no_grad()
def test_a_captured_graph_sees_new_tokens():
    model, indices, graph = tiny_pair()[0].cuda().half(), tokens().cuda(), torch.cuda.CUDAGraph()
    model(indices)
    with torch.cuda.graph(graph):
        y = model(indices)
    indices.copy_(39 - indices)
    graph.replay()
    assert torch.equal(y, model(indices))


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiling(mode):
    model, reference = tiny_pair()
    compiled = torch.compile(model.cuda().half(), fullgraph=True, mode=mode)
    for turn in range(4):  # the later ones replay graphs
        indices = (tokens() + turn) % 40
        y, expected = compiled(indices.cuda()), reference(indices)
        assert_near(y, expected, LAYERS)
        y.float().square().sum().backward()
        expected.square().sum().backward()
        assert_near(model.gain.grad, reference.gain.grad, 2 * LAYERS)
        model.zero_grad(), reference.zero_grad()
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_an_index_out_of_range_gives_nan():
    w = tq.quantize(torch.randn(555, 200), "int4")
    y = Embedding(w).cuda()(torch.tensor([554, -1, 555, 3]).cuda()).cpu()
    assert y[1:3].isnan().all()
    assert torch.equal(y[[0, 3]], torch.from_numpy(w.dequantize()[[554, 3]]))


@pytest.mark.parametrize("m", [3, 70])
def test_reordered_weights_in_a_graph_and_backwards(m, both_planners):
    w = tq.load(CHECKPOINTS / "vectors" / "gptq-v1-4bit")["layer.weight"]
    layer, dense = Linear(w).cuda(), torch.from_numpy(w.dequantize()).cuda()
    x, graph = torch.zeros(m, 160, device="cuda").half(), torch.cuda.CUDAGraph()
    layer(x)
    with torch.cuda.graph(graph):
        y = layer(x)
    x.normal_()
    graph.replay()
    assert_near(y, x.float() @ dense.T)
    wide = x.requires_grad_().float()
    assert_near(gradient_of(layer(x), x), gradient_of(wide @ dense.T, wide))
