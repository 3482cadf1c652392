"""Expert layers, gradients and convolutions on a GPU, beside PyTorch and cuDNN."""

import pytest

import tilequant as tq
from layers import BATCH, EXPERTS, RESNET, SLOTS, TOKENS, WIDTH, routings

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


def timed(benchmark, record, group, engine, calls, multiply_adds=1):
    from graphs import Replay

    replay = Replay(calls, multiply_adds)
    benchmark.group = f"{torch.cuda.get_device_name()}, {group}"
    benchmark.pedantic(replay, rounds=5)
    record(benchmark.group, engine, replay.seconds)
    return replay.result


def is_near(ours, exact, tolerance):
    return (ours.float() - exact).norm() < tolerance * exact.norm()


@pytest.mark.parametrize("engine", ["torch dense", "tilequant mxfp4"])
@pytest.mark.parametrize("tokens", TOKENS)
def test_experts(benchmark, record, tokens, engine):
    """PyTorch's rows are sorted and gathered beforehand. Ours are, inside the time."""
    x = torch.randn(tokens, WIDTH).cuda().bfloat16()
    dense = torch.randn(EXPERTS, WIDTH, WIDTH, device="cuda")
    tables = [torch.as_tensor(routes).cuda() for routes in routings(tokens, 8)]
    if engine == "torch dense":
        stack, calls = dense.bfloat16().mT, []
        for routes in tables:
            rows = x[routes.ravel().argsort(stable=True) // SLOTS]
            ends = torch.bincount(routes.ravel(), minlength=EXPERTS).cumsum(0).int()
            calls.append(lambda rows=rows, ends=ends: torch._grouped_mm(rows, stack, ends))
    else:
        stacks = [tq.quantize(dense, "mxfp4").mT for _ in range(3)]
        calls = [lambda b=b, r=r: tq.routed_matmul(x, b, r) for r in tables for b in stacks]
    work = tokens * SLOTS * WIDTH**2
    result = timed(benchmark, record, f"experts, {tokens} tokens", engine, calls, work)
    first = int(tables[0].argmin()) if engine == "torch dense" else 0
    exact = x[first // SLOTS].float() @ dense[tables[0].ravel()[first]].T
    assert is_near(result.reshape(-1, WIDTH)[0], exact, 0.2)


@pytest.mark.parametrize("engine", ["forward", "tilequant"])
@pytest.mark.parametrize("name", ["int4", "q4_0", "mxfp4", "nvfp4", "int8"])
def test_gradient(benchmark, record, shape, name, engine):
    """`grad @ w`, beside our own `x @ w.T`."""
    dense = torch.randn(shape, device="cuda") / 16
    weights = [tq.quantize(dense, name) for _ in range(4)]
    dense, weights = (dense.T, [w.T for w in weights]) if engine == "forward" else (dense, weights)
    a = torch.randn(512, len(dense), device="cuda").half()
    calls = [lambda b=b: a @ b for b in weights]
    group, work = f"grad @ w, {shape}, M = 512", 512 * dense.numel()
    result = timed(benchmark, record, group, f"{engine} {name}", calls, work)
    assert is_near(result, a.float() @ dense, 0.2)


@pytest.mark.parametrize("engine", ["cuDNN dense", "tilequant int8"])
@pytest.mark.parametrize("layer", RESNET, ids=str)
def test_conv(benchmark, record, monkeypatch, layer, engine):
    """cuDNN gets channels last, and times its algorithms first. Both keep their data in L2."""
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    side, channels, stride = layer
    x = torch.randn(BATCH, side, side, channels, device="cuda").half()
    dense = (torch.randn(channels, 3, 3, channels, device="cuda") / 16).half()
    w, theirs = tq.quantize(dense, "int8"), [array.permute(0, 3, 1, 2) for array in (x, dense)]
    runs = {
        "cuDNN dense": lambda: torch.conv2d(*theirs, stride=stride, padding=1).permute(0, 2, 3, 1),
        "tilequant int8": lambda: tq.conv(x, w, stride=stride, padding=1),
    }
    result = timed(
        benchmark, record, f"3x3 (side, channels, stride) = {layer}", engine, [runs[engine]]
    )
    assert is_near(result, runs["cuDNN dense"]().float(), 0.02)
