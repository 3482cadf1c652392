"""Repacking a file's bytes for the CPU: its time beside a plain copy's, and its peak memory."""

import functools
import sys

import numpy as np
import pytest

import tilequant as tq
from racing import seconds_of
from stored_weights import NAME, WRITERS, check, repeated
from support import INTERLEAVED, run_python, threads

ROUNDS = 5
# The peak of resident memory counts the mapped file's pages as well as the heap.
PEAK = """
import pathlib, re, tilequant as tq

def kilobytes(field):
    return int(re.search(field + r":\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])

kept = tq.load({path!r})[{name!r}]  # so that loading code is not counted, nor reusing memory
pathlib.Path("/proc/self/clear_refs").write_text("5")
before = kilobytes("VmRSS")
w = tq.load({path!r})[{name!r}]
packed = sum(buffer.nbytes for buffer in w._storage.buffers.values())
print(1024 * (kilobytes("VmHWM") - before) / packed)
"""


def race(benchmark, record, label, repack, copy):
    """Best times, in alternating turns. Both sides fill new memory."""
    nbytes, counts = copy().nbytes, sorted({1, tq.get_num_threads()})
    times = {count: [] for count in [0, *counts]}
    for _ in range(ROUNDS):
        times[0].append(seconds_of(copy))
        for count in counts:
            with threads(count):
                times[count].append(seconds_of(repack))
    group = f"repacking {label}, {nbytes / 1e6:.0f} MB"
    record(group, "copy dense", min(times[0]), nbytes=nbytes)
    for count in counts:
        record(group, f"tilequant repack on {count} threads", min(times[count]))
    return benchmark.pedantic(repack)


@pytest.mark.parametrize("name", INTERLEAVED)
def test_frombuffer(benchmark, record, shape, name):
    w, weights = repeated(name, shape)
    data = np.frombuffer(w.tobytes(), np.uint8).copy()
    repack = functools.partial(tq.frombuffer, data, name, shape)
    check(race(benchmark, record, name, repack, data.copy), weights)


@pytest.mark.parametrize("packing", WRITERS)
def test_load(benchmark, record, tmp_path, shape, packing):
    """From the page cache, beside a plain read of the file. Each turn maps its pages anew."""
    path, weights = WRITERS[packing](tmp_path, shape)
    model, read = tq.load(path), functools.partial(np.fromfile, path, np.uint8)
    check(race(benchmark, record, packing, lambda: model[NAME], read), weights)
    path.unlink()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    "packing",
    [
        "gguf-q4_0",
        "gguf-q6_k",
        "gguf-iq2_xs",
        "safetensors-nvfp4",
        "compressed-4",
        "gptq-4-zeros",
        "awq-4",
    ],
)
def test_peak_memory(benchmark, capsys, tmp_path, shape, packing):
    """Over the size of the packed matrix."""
    path, _ = WRITERS[packing](tmp_path, shape)
    peak = float(benchmark.pedantic(run_python, [PEAK.format(path=str(path), name=NAME)]))
    benchmark.extra_info["peak_memory"] = peak
    with capsys.disabled():
        print(f"\n{packing}: the peak is {peak:.2f} times the packed size")
    assert peak < 1.25
