"""How many threads the CPU kernels may use."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

MAX_THREADS = 1024
_LIMIT_VARIABLES = "OMP_NUM_THREADS", "OMP_THREAD_LIMIT", "NUMBA_NUM_THREADS"
# The files that hold a quota and its period, in cgroup v2 and in v1.
_QUOTA_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


def quotas(root: Path = Path("/")) -> Iterator[int]:
    """The cores allowed by this process's control group, and by each group above it."""
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, group = line.split(":", 2)
        for controller in _QUOTA_FILES.keys() & controllers.split(","):
            path = Path(group.lstrip("/"))
            for folder in (
                root / "sys/fs/cgroup" / controller / at for at in (path, *path.parents)
            ):
                with contextlib.suppress(OSError, ValueError):  # not mounted, or a quota of "max"
                    texts = ((folder / name).read_text() for name in _QUOTA_FILES[controller])
                    quota, period = map(int, " ".join(texts).split())
                    if quota > 0:
                        yield math.ceil(quota / period)


def _requested() -> Iterator[int]:
    """The limits in the environment, where joblib, Dask and job schedulers put their workers'."""
    for variable in _LIMIT_VARIABLES:
        # OpenMP takes a list, with a number for each level of nesting.
        with contextlib.suppress(ValueError):
            if (limit := int(os.environ.get(variable, "").partition(",")[0])) > 0:
                yield limit


def _available() -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return min(cores, MAX_THREADS, *quotas(), *_requested())


count = _available()
