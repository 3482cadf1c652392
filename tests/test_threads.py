"""The default thread count, and what the pool's threads do between products."""

import os
import platform
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest

from support import run_python
from tilequant_kernels.cpu.intrinsics.njit import inline
from tilequant_kernels.cpu.runtime import atomics, pool, thread_count
from tilequant_kernels.cpu.runtime.loader import address_of, compiled, pack_params
from tilequant_kernels.cpu.runtime.thread_count import quotas

V1 = "4:memory:/other\n1:cpu,cpuacct:/docker/one\n0::/\n"


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/\n", {"cpu.max": "150000 100000\n"}, [2]),
        ("0::/\n", {"cpu.max": "max 100000\n"}, []),
        ("0::/pods/one\n", {"pods/one/cpu.max": "max 1", "pods/cpu.max": "300 100"}, [3]),
        (V1, {"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, [1]),
        (V1, {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, []),
        (None, {}, []),
    ],
)
def test_a_containers_quota_is_found(tmp_path, groups, files, expected):
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (texts | {"proc/self/cgroup": groups} if groups else texts).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(quotas(tmp_path)) == expected


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_the_default_count_respects_affinity():
    pin = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    assert run_python(f"{pin}; import tilequant; print(tilequant.get_num_threads())") == "1"


IDLE = """
import os, pathlib, time, numpy as np, tilequant as tq
others = set(os.listdir("/proc/self/task"))
tq.set_num_threads(3)
x, w = np.ones((8, 512), "f"), tq.quantize(np.ones((512, 512)), "q4_0")
x @ w.T
def workers():
    return sorted(set(os.listdir("/proc/self/task")) - others)
def statuses(key):
    files = (pathlib.Path(f"/proc/self/task/{thread}/status") for thread in workers())
    return [file.read_text().partition(f"\\n{key}:")[2].split()[0] for file in files]
def holds_soon(condition):
    return any(time.sleep(0.01) or condition() for _ in range(6000))
print(holds_soon(lambda: len(workers()) == 2 and statuses("State") == ["S", "S"]))
time.sleep(0.1)
sleeps = statuses("voluntary_ctxt_switches")
print(holds_soon(lambda: (x @ w.T).all() and all(
    now != before for now, before in zip(statuses("voluntary_ctxt_switches"), sleeps)
)))
"""


@pytest.mark.skipif(not os.path.exists("/proc/self/task"), reason="needs Linux")
def test_idle_workers_go_to_sleep_and_a_product_wakes_them():
    assert run_python(IDLE).split() == ["True", "True"]


ON_ONE_CORE = """
import os, numpy as np, tilequant as tq
from tilequant_kernels.cpu.runtime import pool
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
*locks, current_core = pool._function_addresses()
pool._function_addresses = lambda: [*locks, current_core * {knows_its_core}]
x, w = np.ones((8, 512), "f"), tq.quantize(np.ones((512, 512)), "q4_0")
tq.set_num_threads(5)
print(all((step * x @ w.T == step * 512).all() for step in range(200)))
"""


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
@pytest.mark.parametrize("knows_its_core", [True, False], ids=["linux", "as on macos"])
def test_workers_that_share_the_callers_core_finish_every_task(knows_its_core):
    assert run_python(ON_ONE_CORE.format(knows_its_core=knows_its_core)) == "True"


class Marking(NamedTuple):
    marks: int  # the address of a row for each task: its scratch's address, and its bad words
    salt: int


def marker():
    """A task that fills its scratch with a number of its own, and then checks that it is intact."""

    @inline
    def mark(params, index, scratch):
        for at in range(scratch, scratch + pool.SCRATCH_BYTES, 8):
            atomics.store_release(at, params.salt + index)
        spoilt = 0
        for at in range(scratch, scratch + pool.SCRATCH_BYTES, 8):
            spoilt += atomics.load_acquire(at) != params.salt + index
        atomics.store_release(params.marks + 16 * index, scratch)
        atomics.store_release(params.marks + 16 * index + 8, spoilt)

    return mark


def test_each_running_task_has_scratch_of_its_own():
    entry, callers, count = compiled(marker, Marking(0, 0)), 4, 3

    def call(number):
        marks = np.full((16, 2), -1, np.int64)
        pool.run(entry, pack_params(Marking(address_of(marks), 16 * number)), 16, count)
        return marks

    with ThreadPoolExecutor(callers) as executor:
        addresses, spoilt = np.concatenate(list(executor.map(call, range(200)))).T
    assert not spoilt.any()
    assert not (addresses % 64).any()
    assert (np.diff(np.unique(addresses)) >= pool.SCRATCH_BYTES).all()
    assert len(set(addresses)) < 50  # so calls reuse it


NO_LIMITS = dict.fromkeys(["OMP_NUM_THREADS", "OMP_THREAD_LIMIT", "NUMBA_NUM_THREADS"])


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, 8),
        ({"OMP_NUM_THREADS": "1"}, 1),
        ({"OMP_NUM_THREADS": " 3,2"}, 3),
        ({"OMP_THREAD_LIMIT": "2"}, 2),
        ({"OMP_NUM_THREADS": "4", "NUMBA_NUM_THREADS": "2"}, 2),
        ({"OMP_NUM_THREADS": "64"}, 8),
        ({"OMP_NUM_THREADS": "", "OMP_THREAD_LIMIT": "many", "NUMBA_NUM_THREADS": "0"}, 8),
    ],
)
def test_limits_in_the_environment(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(8), raising=False)
    monkeypatch.setattr(thread_count, "quotas", list)
    assert thread_count._available() == expected


COUNTING = """
import os, time, numpy as np, tilequant as tq
def running():
    return len(os.listdir("/proc/self/task"))
before = running()
def workers_after_a_product():
    assert (np.ones((8, 512), "f") @ tq.quantize(np.ones((512, 512)), "q4_0").T == 512).all()
    for _ in range(3000):  # the compiler's thread may still be ending
        if running() - before < tq.get_num_threads():
            break
        time.sleep(0.01)
    return running() - before
"""
counts_threads = pytest.mark.skipif(not os.path.exists("/proc/self/task"), reason="needs Linux")


@counts_threads
def test_an_explicit_count_overrides_the_environment():
    code = (
        "print(workers_after_a_product()); tq.set_num_threads(3); print(workers_after_a_product())"
    )
    assert run_python(COUNTING + code, NUMBA_NUM_THREADS=1).split() == ["0", "2"]


THREADPOOLCTL = """
import threadpoolctl
tq.set_num_threads(3)
with threadpoolctl.threadpool_limits(1):
    print(workers_after_a_product())
with threadpoolctl.threadpool_limits(1, user_api="blas"):
    print(workers_after_a_product())
print(*(p["num_threads"] for p in threadpoolctl.threadpool_info() if p["user_api"] == "tilequant"))
"""


@counts_threads
def test_threadpoolctl_limits_the_pool():
    pytest.importorskip("threadpoolctl")
    assert run_python(COUNTING + THREADPOOLCTL, OPENBLAS_NUM_THREADS=1).split() == ["0", "2", "3"]


JOBLIB = """
import joblib, tilequant as tq
print(*joblib.Parallel(joblib.cpu_count() + 1)([joblib.delayed(tq.get_num_threads)()]))
"""


def test_joblibs_workers_share_the_cores():
    pytest.importorskip("joblib")
    assert run_python(JOBLIB, **NO_LIMITS) == "1"


REFUSED = """
from tilequant_kernels.cpu.runtime import pool
from tilequant_kernels.jit import native_threads
before, usual = running(), native_threads.STACK_BYTES
native_threads.STACK_BYTES = 1 << 60  # so that the system refuses every thread
tq.set_num_threads(3)
print(workers_after_a_product())
native_threads.STACK_BYTES = usual
time.sleep(pool._RETRY_SECONDS)
print(workers_after_a_product())
"""


@counts_threads
def test_a_product_runs_when_no_thread_can_start_and_the_pool_grows_later():
    assert run_python(COUNTING + REFUSED).split() == ["0", "2"]


# Each thread that is created after the mode is set inherits it.
FLOAT_MODE = """
import ctypes, hashlib, struct, numpy as np, tilequant as tq
libc, environment = ctypes.CDLL(None), ctypes.create_string_buffer(32)
def controls():
    libc.fegetenv(environment)
    return struct.unpack_from("I", environment, 28)[0] & ~0x3F
random = np.random.default_rng(0)
values, x = random.standard_normal((2, 512, 512), "f")
tiny_values, tiny_x = values * np.float32(1e-38), x * np.float32(1e-37)
doubles = x[:8].astype(float) * 1e-37
struct.pack_into("I", environment, 28, mode := controls() | {bits})
libc.fesetenv(environment)
w, results = tq.quantize(values / 64, "q4_0"), set()
for threads in 3, 1, 2, 3:
    tq.set_num_threads(threads)
    arrays = [tq.matmul(tiny_x[:m], w.T, activations=a) for m in (1, 40) for a in (None, "int8")]
    arrays.append(doubles @ w.T)
    arrays += [tq.quantize(tiny_values, name)[:].dequantize() for name in ("mxfp4", "fp8_e4m3")]
    arrays.append(tq.matmul(w, tiny_values[:3].T, bias=tiny_values[0, :3]))
    subnormal = tq.from_parts("int8", [[1, 3]], [1e-39])
    arrays += [subnormal.dequantize(float), np.asarray(subnormal, float)]
    results.add(hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest())
print(*results, controls() == mode)
"""
FLUSH_TO_ZERO, ROUND_UP = 0x8040, 0x4000  # bits of x86's MXCSR


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs MXCSR")
def test_the_callers_float_mode_changes_no_result_and_is_left_alone():
    usual, *others = (run_python(FLOAT_MODE.format(bits=n)) for n in (0, FLUSH_TO_ZERO, ROUND_UP))
    assert usual.split()[1:] == ["True"]
    assert others == [usual] * 2
