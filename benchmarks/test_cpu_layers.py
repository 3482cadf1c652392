"""Expert layers, gradients and convolutions on the CPU, beside ggml and PyTorch."""

import functools
import itertools

import numpy as np
import pytest

import ggml_peer
import tilequant as tq
from checks import check_product
from layers import BATCH, EXPERTS, RESNET, SLOTS, TOKENS, WIDTH, routings
from racing import wait_for_quiet
from support import assert_close

COPIES = 3  # of all the experts: 420 MB


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def timed(benchmark, record, group, engine, run):
    wait_for_quiet()
    benchmark.group = group
    benchmark(run)
    record(group, engine, benchmark.stats["median"])


@pytest.mark.parametrize("library", ["ggml", "tilequant"])
@pytest.mark.parametrize("tokens", TOKENS)
def test_experts(benchmark, record, tokens, library):
    x, expert, routes = normal(tokens, WIDTH), normal(WIDTH, WIDTH), routings(tokens, 8)
    if library == "ggml":
        blocks = np.stack([ggml_peer.library().encode("mxfp4", expert)] * EXPERTS)
        rows = ggml_peer.library().decode("mxfp4", blocks[0], expert.shape)
        threads = tq.get_num_threads()
        weights = ggml_peer.GgmlWeights("mxfp4", blocks, WIDTH, COPIES, threads, "CPU_REPACK")
        calls = [call for table in routes for call in weights.products(x, table)]
    else:
        stacks = [tq.quantize(expert[None], "mxfp4")[[0] * EXPERTS].mT for _ in range(COPIES)]
        rows = stacks[0].mT[0].dequantize()
        product = functools.partial(tq.routed_matmul, x, activations="int8")
        calls = [functools.partial(product, stack, table) for table in routes for stack in stacks]
    ring = itertools.cycle(calls)

    def run():
        return next(ring)()

    for _ in range(COPIES):
        check_product(library, run()[-4:].reshape(-1, SLOTS * WIDTH), x[-4:], rows, "int8")
    timed(benchmark, record, f"CPU, experts, {tokens} tokens", f"{library} mxfp4", run)


@pytest.mark.parametrize("engine", ["forward", "tilequant"])
@pytest.mark.parametrize("name", ["q4_0", "int8"])
def test_gradient(benchmark, record, shape, name, engine):
    """`grad @ w`, beside our own `x @ w.T`."""
    w = tq.quantize(normal(*shape), name)
    b = w.T if engine == "forward" else w
    a = normal(512, len(b))
    check_product(engine, (a @ b)[-4:], a[-4:], b.T.dequantize())
    timed(benchmark, record, f"CPU, grad @ w, {shape}, M = 512", f"{engine} {name}", lambda: a @ b)


@pytest.mark.parametrize("engine", ["torch dense", "tilequant int8"])
@pytest.mark.parametrize("layer", RESNET, ids=str)
def test_conv(benchmark, record, layer, engine):
    """PyTorch gets channels last, its faster layout here."""
    torch = pytest.importorskip("torch")
    torch.set_num_threads(tq.get_num_threads())
    side, channels, stride = layer
    x = normal(BATCH, side, side, channels)
    w = tq.quantize(normal(channels, 3, 3, channels), "int8")
    theirs = [torch.from_numpy(array).permute(0, 3, 1, 2) for array in (x, w.dequantize())]
    runs = {
        "torch dense": lambda: torch.conv2d(*theirs, stride=stride, padding=1).permute(0, 2, 3, 1),
        "tilequant int8": lambda: tq.conv(x, w, stride=stride, padding=1),
    }
    exact = torch.conv2d(*(array.double() for array in theirs), stride=stride, padding=1)
    assert_close(np.asarray(runs[engine]()), exact.permute(0, 2, 3, 1).numpy())
    timed(benchmark, record, f"CPU, 3x3 (side, channels, stride) = {layer}", engine, runs[engine])
