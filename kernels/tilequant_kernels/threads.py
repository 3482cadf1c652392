"""How many threads the CPU kernels may use."""

import contextlib
import math
import os
from pathlib import Path

MAX_THREADS = 1024


def _available() -> int:
    """The cores that this process may run on, within its container's quota."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # no cgroup, or a quota of "max"
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return min(cores, MAX_THREADS)


count = _available()
