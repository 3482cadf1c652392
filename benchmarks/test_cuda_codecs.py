"""`quantize` and `dequantize` on a GPU, beside a copy that moves as many bytes."""

import pytest

import tilequant as tq

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


def kernel_seconds(call):
    """The device's busy time, without the allocations and waits between."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
    on_device = torch.autograd.DeviceType.CUDA
    return sum(e.device_time for e in profile.events() if e.device_type == on_device) / 1e6


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("name", ["int4", "q4_0", "mxfp4", "nf4", "q8_0", "mxfp8", "nvfp4", "int8"])
@pytest.mark.parametrize("operation", ["quantize", "dequantize"])
def test_codec(benchmark, record, operation, name, dtype):
    from cuda_ceilings import copy_bandwidth

    x = torch.randn(28672, 8192, device="cuda", dtype=getattr(torch, dtype))
    w = tq.quantize(x, name)
    assert (torch.as_tensor(w.dequantize(dtype), device="cuda") - x)[-64:].norm() < 0.2 * x[
        -64:
    ].norm()
    call = (
        (lambda: tq.quantize(x, name)) if operation == "quantize" else lambda: w.dequantize(dtype)
    )
    benchmark.pedantic(call, rounds=5)
    group = f"{operation}, {dtype}"
    record(group, f"copy {name}", (x.nbytes + w.nbytes) / copy_bandwidth())
    record(group, f"tilequant {name} device", min(kernel_seconds(call) for _ in range(2)))
    record(group, f"tilequant {name} call", benchmark.stats["median"])
