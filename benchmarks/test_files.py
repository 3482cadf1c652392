"""What files cost: the time to open one with a large vocabulary, and the heap of `quantize`."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import tilequant as tq

TOKENS = 150_000
OPEN = """
import sys, time, tilequant as tq
start = time.perf_counter()
assert len(tq.load(sys.argv[1]).metadata["tokenizer.ggml.tokens"]) == int(sys.argv[2])
print(time.perf_counter() - start)
"""
# Anonymous memory is the heap. The mapped file is not, since the system can drop it.
QUANTIZE = """
import contextlib, pathlib, re, sys, threading, time
from tilequant.cli import main

def watch():
    while True:
        status = pathlib.Path("/proc/self/status").read_text()
        sizes.append(int(re.search(r"RssAnon:\\s*(\\d+)", status)[1]) << 10)
        time.sleep(0.002)

sizes = []
threading.Thread(target=watch, daemon=True).start()
with contextlib.redirect_stdout(sys.stderr):
    assert main(["quantize", *sys.argv[1:3], "--format", sys.argv[3]]) == 0
print(max(sizes))
"""


def printed_by(program, *arguments):
    return float(subprocess.check_output([sys.executable, "-c", program, *map(str, arguments)]))


def test_opening_a_large_vocabulary(benchmark, record, tmp_path):
    words, times = [f"Ġword{number}" for number in range(TOKENS)], []
    vocabulary = {
        "tokens": words,
        "merges": [f"{word[:3]} {word[3:]}" for word in words],
        "scores": np.zeros(TOKENS, np.float32),
        "token_type": np.ones(TOKENS, np.int32),
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    tensors = dict.fromkeys(map(str, range(400)), tq.quantize(np.ones((4, 256)), "q4_0"))
    tq.save(path := tmp_path / "a.gguf", tensors, metadata=metadata)
    benchmark.pedantic(lambda: times.append(printed_by(OPEN, path, TOKENS)), rounds=5)
    record("opening a GGUF, in a new process", "tilequant gguf", np.median(times))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("stored", "format"), [("bfloat16", "q4_0"), ("q8_0", "q4_0")])
def test_heap_of_quantize(benchmark, tmp_path, capsys, stored, format):
    """The runtime's share is that of the same command on a tiny file."""
    rows = np.random.default_rng(0).standard_normal((64, 4096)).astype(ml_dtypes.bfloat16)
    few = rows if stored == "bfloat16" else tq.quantize(rows, stored)
    largest, peaks = few[np.arange(14336) % 64], []
    source, target = tmp_path / "in.gguf", tmp_path / "out.gguf"

    def run():
        peaks.append(printed_by(QUANTIZE, source, target, format))

    tq.save(source, {"w": few})
    run(), run()  # the first may compile
    tq.save(source, dict.fromkeys(map(str, range((4 << 30) // largest.nbytes + 1)), largest))
    benchmark.pedantic(run, rounds=1)
    assert len(tq.load(target)) == len(tq.load(source))
    source.unlink(), target.unlink()
    with capsys.disabled():
        share = (peaks[2] - peaks[1]) / largest.nbytes
        print(f"\n{stored}: {share:.2f} of the largest tensor, beside {peaks[1] / 2**20:.0f} MiB")
