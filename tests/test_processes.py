"""Imports, the cache of compiled code, forks and Python threads."""

import multiprocessing
import os
import shutil
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest

import tilequant as tq
import tilequant_kernels
from support import (
    assert_same,
    gaussian,
    output_of,
    quantized,
    run_python,
    start_python,
    threads,
    weights,
)


def decoding(name="int4"):
    """A program that needs only the kernels that compile fastest. It prints "-1.5"."""
    return f"import tilequant as tq; print(tq.from_parts({name!r}, [-3], [0.5]).dequantize()[0])"


def stamps(folder):
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.iterdir()}


@pytest.fixture(scope="module")
def raced(tmp_path_factory):
    """A cache that eight cold processes filled at once, and what they printed."""
    folder = tmp_path_factory.mktemp("cache")
    processes = [start_python(decoding(), TILEQUANT_CACHE=folder) for _ in range(8)]
    return folder, [output_of(process) for process in processes]


@pytest.fixture
def cache(raced, tmp_path):
    return shutil.copytree(raced[0], tmp_path / "cache")


def test_importing_loads_no_compiler_and_no_optional_library():
    code = "import sys, tilequant; print(*{name.partition('.')[0] for name in sys.modules})"
    heavy = {"numba", "llvmlite", "torch", "cupy", "gguf", "rich", "safetensors", "ml_dtypes"}
    loaded = heavy.intersection(run_python(code).split())
    assert not loaded


def test_eight_cold_processes_at_once(raced):
    assert raced[1] == ["-1.5"] * 8


def test_a_warm_cache_is_only_read(cache):
    before = stamps(cache)
    assert run_python(decoding(), TILEQUANT_CACHE=cache) == "-1.5"
    assert before
    assert stamps(cache) == before


NEW_SHAPES = """
import numpy as np, tilequant as tq
from tilequant_kernels.cpu.runtime import loader
tq.set_num_threads(2)
counts = set()
for m, n, k in [(1, 512, 512), (7, 33, 96), (600, 5, 2048), (64, 700, 32)]:
    w = tq.from_parts("q4_0", np.zeros((n, k), "u1"), np.ones((n, k // 32)))
    for activations in None, "int8":
        assert (tq.matmul(np.ones((m, k)), w.T, activations=activations) < -7 * k).all()
    counts.add(len(loader._loaded))
print(len(counts))
"""


def test_a_new_shape_never_recompiles():
    assert run_python(NEW_SHAPES) == "1"


def test_a_second_format_gets_its_own_code(cache):
    before = stamps(cache)
    assert run_python(decoding("int8"), TILEQUANT_CACHE=cache) == "-1.5"
    assert stamps(cache).items() > before.items()


def test_truncated_files_are_rebuilt(cache):
    halved = {path: path.stat().st_size // 2 for path in cache.iterdir()}
    for path, size in halved.items():
        os.truncate(path, size)
    assert run_python(decoding(), TILEQUANT_CACHE=cache) == "-1.5"
    assert all(path.stat().st_size > size for path, size in halved.items())


def test_an_edited_decoder_takes_effect(cache, tmp_path):
    package = Path(tilequant_kernels.__file__).parent
    decoders = (
        shutil.copytree(package, tmp_path / "edited" / package.name) / "codec/decoders/integers.py"
    )
    source, line = decoders.read_text(), "return to_float(code ^ sign) - excess"
    assert line in source
    decoders.write_text(source.replace(line, f"{line} - excess"))
    output = run_python(decoding(), first_on_path=[tmp_path / "edited"], TILEQUANT_CACHE=cache)
    assert output == "-5.5"


def test_no_usable_home(tmp_path):
    home = tmp_path / "home"
    home.touch()  # not even root can make a folder inside a file
    assert run_python(decoding(), HOME=home, TILEQUANT_CACHE=None, XDG_CACHE_HOME=None) == "-1.5"


FORK = """
import os, signal, numpy as np, tilequant as tq
tq.set_num_threads(3)
values = np.random.default_rng(0).standard_normal((512, 512), np.float32)
def product():
    return (values[:19] @ tq.quantize(values, "q4_0").T).tobytes()
expected = product()
if not (child := os.fork()):
    signal.alarm(120)
    os._exit(product() != expected)
print(os.waitpid(child, 0)[1], product() == expected)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_product_before_and_after_a_fork():
    assert run_python(FORK) == "0 True"


def test_four_python_threads_at_once():
    shared = quantized("q4_0", 555, 512)

    def work(seed):
        x, own = gaussian(1 + seed % 20, 512, seed=seed), weights(200, 512, seed=seed)
        return x @ shared.T, tq.matmul(x, tq.quantize(own, "q4_0").T, activations="int8")

    with threads(3), ThreadPoolExecutor(4) as pool:
        together = list(pool.map(work, range(200)))
    for seed, results in enumerate(together):
        for got, expected in zip(results, work(seed), strict=True):
            assert_same(got, expected)


def test_spawned_workers():
    w, x = quantized("q4_0", 37, 96), gaussian(3, 96)
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for y in pool.map(tq.matmul, [x] * 3, [w.T] * 3):
            assert_same(y, x @ w.T)


@pytest.mark.parametrize("start", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore:This .*(DataLoader|multi-threaded)")
def test_data_loader_workers(start):
    data = pytest.importorskip("torch.utils.data")
    w, rows = quantized("q4_0", 555, 96), gaussian(4, 19, 96)
    with threads(3):
        expected = [x @ w.T for x in rows]  # so that a fork leaves live workers behind
        options = {"num_workers": 2, "multiprocessing_context": start, "batch_size": None}
        results = list(data.DataLoader(rows, collate_fn=w.T.__rmatmul__, **options))
    assert_same(results, expected)
