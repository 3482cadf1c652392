"""What a script pays besides the arithmetic: starting, calling, sharing cores, and odd sizes."""

import functools
import itertools
import os
import pickle
import statistics
import subprocess
import sys
import time

import numpy as np
import pytest

import ceilings
import tilequant as tq
from checks import check_product
from racing import Race, seconds_of, track, wait_for_quiet
from tilequant_kernels.cpu.gemm.planning import FEW_ROWS, MC

FIRST_PRODUCT = """
import pickle, sys, time, numpy as np
start = time.perf_counter()
import tilequant as tq
w = pickle.load(sys.stdin.buffer)
assert tq.matmul(np.ones((64, 256), "f"), w.T, activations={activations!r}).all()
print(time.perf_counter() - start)
"""
SWEEP = """
import time, numpy as np, tilequant as tq
x, start = np.random.default_rng(0).standard_normal((64, 512), "f"), time.perf_counter()
for format in {formats}:
    assert abs(tq.quantize(x, format).dequantize() - x).mean() < 0.5
print(time.perf_counter() - start)
"""
SWEPT = (
    "q4_0 q8_0 q4_k q6_k iq4_nl int2 int4 int8 nf4 mxfp4 mxfp6_e2m3 mxfp8 nvfp4 fp8_e4m3 fp8_block"
)
NEW_CODEBOOK = """
import time, numpy as np, tilequant as tq
random = np.random.default_rng(0)
for _ in range(2):
    x, start = random.standard_normal((64, 512), "f"), time.perf_counter()
    w = tq.quantize(x, tq.Format("u4", 64, "f16", codebook=np.sort(random.standard_normal(16))))
    assert np.allclose(x @ w.T, x @ w.dequantize().T, atol=1e-3)
print(time.perf_counter() - start)
"""
IMPORT = """
import time, numpy
start = time.perf_counter()
import tilequant
print(time.perf_counter() - start)
"""


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def weights(n, k):
    return tq.quantize(normal(32, k), "q4_0")[np.arange(n) % 32].T


def product(x, w, activations="int8"):
    """A call that has been checked, and so has compiled what it needs."""
    call = functools.partial(tq.matmul, x, w, activations=activations)
    check_product("tilequant", call()[-4:], x[-4:], w.T[:32].dequantize(), activations)
    return call


def seconds_printed_by(program, given=b"", **settings):
    command, environment = [sys.executable, "-c", program], os.environ | settings
    return float(subprocess.check_output(command, input=given, env=environment))


@pytest.mark.parametrize("options", ["", "bias", "bias out"])
def test_tiny_product(benchmark, record, options):
    x, w = np.ones((1, 64), np.float32), tq.quantize(np.ones((32, 64)), "q4_0")
    arrays = {"bias": np.zeros(32, np.float32), "out": np.empty((1, 32), np.float32)}
    given = {name: arrays[name] for name in options.split()}
    assert benchmark(lambda: tq.matmul(x, w.T, **given)).sum() == 32 * 64
    record("a tiny product", f"tilequant q4_0 {options}".strip(), benchmark.stats["median"])


@pytest.mark.parametrize("rows", [(64,), (1 << 22,), (1 << 11, 1 << 11)], ids=str)
def test_one_row(benchmark, record, rows):
    """The time should not grow with the tensor."""
    w, key = tq.frombuffer(bytes(18 * np.prod(rows)), "q4_0", (*rows, 32)), (5,) * len(rows)
    assert w[key].shape == (32,)
    benchmark(lambda: w[key])
    record("indexing one row", f"tilequant q4_0 of {w.shape}", benchmark.stats["median"])


def test_import(benchmark, record):
    times = []
    benchmark.pedantic(lambda: times.append(seconds_printed_by(IMPORT)), rounds=5)
    record("importing, after NumPy", "tilequant package", statistics.median(times))


@pytest.mark.parametrize("activations", [None, "int8"])
@pytest.mark.parametrize("name", ["q4_0", "q4_k"])
def test_first_product(benchmark, record, tmp_path, name, activations):
    """From before the import, with a tensor that was stored."""
    program, times = FIRST_PRODUCT.format(activations=activations), []
    given = pickle.dumps(tq.quantize(normal(256, 256), name))

    def run():
        times.append(seconds_printed_by(program, given, TILEQUANT_CACHE=str(tmp_path)))

    run()  # the cold start, which would swamp the tracked time
    benchmark.pedantic(run, rounds=3)
    record("first product, cold", f"tilequant {name} {activations}", times[0])
    record("first product, warm", f"tilequant {name} {activations}", statistics.median(times[1:]))


@pytest.mark.parametrize(
    ("label", "program"),
    [("15 formats", SWEEP.format(formats=SWEPT.split())), ("a second codebook", NEW_CODEBOOK)],
    ids=["sweep", "codebook"],
)
def test_cold_cache(benchmark, record, tmp_path, label, program):
    seconds = benchmark.pedantic(seconds_printed_by, [program], {"TILEQUANT_CACHE": str(tmp_path)})
    record("with a cold cache", f"tilequant {label}", seconds)


@pytest.mark.parametrize("m", [1, 16])
def test_directly_after_blas(benchmark, record, m):
    x, square = normal(m, 4096), normal(512, 512)
    ring = itertools.cycle([product(x, weights(4096, 4096)) for _ in range(50)])

    def run():
        next(ring)()

    for _ in range(50):
        run()
    wait_for_quiet()
    alone = statistics.median(seconds_of(run) for _ in range(100))
    benchmark.pedantic(run, setup=lambda: (square @ square, None)[1], rounds=100)
    record(f"after OpenBLAS, M = {m}", "alone q4_0", alone)
    record(f"after OpenBLAS, M = {m}", "tilequant q4_0", benchmark.stats["median"])
    record(f"after OpenBLAS, M = {m}", "tilequant q4_0 mean", benchmark.stats["mean"])


def test_idle_threads(benchmark, record):
    run = product(normal(16, 4096), weights(4096, 4096))
    wait_for_quiet()
    benchmark.pedantic(run, rounds=3)
    before = time.process_time()
    time.sleep(0.5)
    record("processor time in an idle half second", "tilequant q4_0", time.process_time() - before)


@pytest.mark.parametrize("activations", [None, "int8"])
def test_all_threads_against_one(benchmark, record, activations):
    """The ceiling, which only multiplies, shows how much the machine's cores add at best."""
    runs = {
        "q4_0": product(normal(512, 4096), weights(14336, 4096), activations),
        "ceiling": ceilings.multiplying(activations or "float32"),
    }
    count, turns = tq.get_num_threads(), {}

    def on(threads, run):
        tq.set_num_threads(threads)
        run()

    for name, run in runs.items():
        run()  # which may compile
        turns[f"one_thread {name}"] = [functools.partial(on, 1, run)] * 3
        turns[f"tilequant {name}"] = [functools.partial(on, count, run)] * 3
    contest = Race(turns)
    contest.run(5)
    track(benchmark, turns["tilequant q4_0"])
    for engine, seconds in contest.seconds.items():
        record(f"{count} threads, M = 512, activations={activations}", engine, seconds)


@pytest.mark.parametrize("activations", [None, "int8"])
def test_ten_times_the_size(benchmark, record, activations):
    """Each larger time is divided by ten, so a ratio of 1 is linear growth."""
    usual = 512, 2048, 4096
    sizes = {"usual q4_0": usual}
    for axis, name in enumerate("MNK"):
        sizes[f"tilequant q4_0 {name}"] = *usual[:axis], 10 * usual[axis], *usual[axis + 1 :]
    turns = {
        engine: [product(normal(m, k), weights(n, k), activations)]
        for engine, (m, n, k) in sizes.items()
    }
    contest = Race(turns)
    contest.run(5)
    track(benchmark, turns["usual q4_0"])
    for engine, seconds in contest.seconds.items():
        scale = np.prod(sizes[engine]) / np.prod(usual)
        record(f"ten times the size, activations={activations}", engine, seconds / scale)


@pytest.mark.parametrize("activations", [None, "int8"])
def test_neighbouring_values_of_m(benchmark, record, activations):
    """Records the pair whose times differ most, beyond the ratio of their rows."""
    w = weights(4096, 4096)
    rows = [*range(1, FEW_ROWS + 2), MC, MC + 1]  # across each change of plan
    contest = Race({m: [product(normal(m, 4096), w, activations)] for m in rows})
    contest.run(9)
    track(benchmark, contest.turns[FEW_ROWS])
    times = contest.seconds

    def cliff(pair):
        growth = times[pair[1]] / times[pair[0]]
        return max(growth * pair[0] / pair[1], 1 / growth)

    fewer, more = max(itertools.pairwise(rows), key=cliff)
    group = f"the steepest step in M, activations={activations}"
    record(group, f"fewer q4_0 M={fewer}", times[fewer])
    record(group, f"tilequant q4_0 M={more}", times[more])
