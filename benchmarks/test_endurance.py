"""Long runs: whether memory stays flat, and how soon Ctrl-C is heard."""

import gc
import re
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import tilequant as tq


def host_bytes():
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("work", ["products", "tensors"])
def test_memory_stays_flat(benchmark, capsys, device, work):
    values, x = np.ones((256, 1024), np.float16), np.ones((4, 1024), np.float16)
    meters = {"host": host_bytes}
    if device == "cuda":
        torch = pytest.importorskip("torch")
        if not torch.cuda.is_available():
            pytest.skip("needs an NVIDIA GPU")
        values, x = torch.as_tensor(values).cuda(), torch.as_tensor(x).cuda()
        meters["device"] = lambda: -torch.cuda.mem_get_info()[0]
    w, count = tq.quantize(values, "int4"), 100_000 if work == "products" else 1000

    def run(times):
        for _ in range(times):
            y = x @ (w if work == "products" else tq.quantize(values, "int4")).T
        assert abs(float(y[0, 0]) - 1024) < 100
        gc.collect()
        return {place: meter() for place, meter in meters.items()}

    before = run(count // 10)
    after = benchmark.pedantic(run, (count,))
    with capsys.disabled():
        for place in meters:
            print(f"\n{count} {work} on {device}: {place} {after[place] - before[place]:+,} bytes")


@pytest.mark.parametrize(("name", "method"), [("q4_k", None), ("iq4_xs", "search")])
def test_interrupting_quantize(benchmark, record, name, method):
    values = np.random.default_rng(0).standard_normal((32768, 8192), np.float32)
    tq.quantize(values[:32], name, method=method)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    delays = []

    def interrupted():
        wait = 0.1 + 0.07 * len(delays)
        threading.Timer(wait, signal.raise_signal, [signal.SIGINT]).start()
        start = time.perf_counter()
        with pytest.raises(KeyboardInterrupt):
            tq.quantize(values, name, method=method)
        delays.append(time.perf_counter() - start - wait)

    benchmark.pedantic(interrupted, rounds=5)
    record("the longest wait after Ctrl-C", f"tilequant {name} {method}", max(delays))
