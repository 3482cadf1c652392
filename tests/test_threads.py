"""The default thread count, and what the pool's threads do between products."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest

from support import run_python
from tilequant_kernels.cpu.intrinsics.njit import inline
from tilequant_kernels.cpu.runtime import atomics, pool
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
