"""The devices that are present, those that can be planned for, and the CPU's thread count."""

import operator
import re
from types import ModuleType
from typing import Any

import numpy as np

from tilequant_kernels.cpu.intrinsics.isa import ISAS
from tilequant_kernels.cpu.runtime import thread_count
from tilequant_kernels.cuda.runtime import discovery
from tilequant_kernels.jit.compiler_thread import imported
from tilequant_kernels.layout.target import Device, cpu_device, cuda_device
from tilequant_kernels.planning.plan import Plan
from tilequant_kernels.storage.base import Storage
from tilequant_kernels.storage.column_permutation import ColumnOrder

from .facts import BlockQuantFact

_OLDEST_GPU = 70
# Streaming multiprocessors of a T4, A100, L40S, H100, B200 and RTX 5090, for absent targets.
_TYPICAL_PROCESSORS = {75: 40, 80: 108, 89: 142, 90: 132, 100: 148, 120: 170}


def devices() -> list[Device]:
    """The CPU, then each usable GPU, with the capabilities that the dispatcher reads.

    >>> devices()[0].name
    'cpu'
    """
    return [host(), *(gpu for gpu in discovery.found().devices if not discovery.too_old(gpu))]


def host() -> Device:
    loader = imported("tilequant_kernels.cpu.runtime.loader")
    return cpu_device(loader.host_isa().name, thread_count.count, loader.processor_name())


def present(op: str, name: Any) -> Device:
    """The device called "cpu", "cuda" or "cuda:N", by a string, a `Device` or a torch device."""
    spelt = name.name if isinstance(name, Device) else str(name).lower()
    if spelt == "cpu":
        return host()
    if not (match := re.fullmatch(r"cuda(?::(\d{1,4}))?", spelt)):
        raise ValueError(f"{op}: no device is called {name!r}. Use 'cpu', 'cuda' or 'cuda:N'.")
    gpus, obstacle = discovery.found()
    if not gpus:
        raise RuntimeError(f"{op}: cannot use {spelt!r}. {obstacle}")
    ordinal = int(match[1]) if match[1] else discovery.current_ordinal()
    if ordinal >= len(gpus):
        names = ", ".join(gpu.name for gpu in gpus)
        raise ValueError(f"{op}: there is no {spelt}. The GPUs here are {names}.")
    if reason := discovery.too_old(gpus[ordinal]):
        raise RuntimeError(f"{op}: cannot use {spelt!r}. {reason}")
    return gpus[ordinal]


def or_cpu(name: str) -> str:
    """A device's name if it is present, as a pickle needs."""
    return name if name != "cpu" and any(name == found.name for found in devices()) else "cpu"


def target_device(op: str, target: str | Device) -> Device:
    """A device that need not be present: an instruction set, or a GPU such as "sm_100"."""
    if isinstance(target, Device):
        known = target_device(op, target.isa)
        if (known.backend, known.isa) != (target.backend, target.isa):
            raise ValueError(f"{op}: a device named {target.name!r} cannot be {target.isa!r}.")
        return target
    spelt = str(target).lower()
    if spelt in ISAS:
        return cpu_device(spelt, thread_count.count)
    if (match := re.fullmatch(r"sm_(\d{2,3})[af]?", spelt)) and int(match[1]) >= _OLDEST_GPU:
        return cuda_device(int(match[1]), _TYPICAL_PROCESSORS.get(int(match[1]), 100))
    if spelt.startswith(("cpu", "cuda")):
        return present(op, spelt)
    raise ValueError(
        f"{op}: no target is called {target!r}. Use a device, one of {', '.join(ISAS)}, "
        f"or a GPU architecture from sm_{_OLDEST_GPU} on, such as 'sm_90'."
    )


def allocate(device: str, fact: BlockQuantFact) -> Storage:
    """Room for a tensor on a device that is present, in that device's kernel layout."""
    if device == "cpu":
        matrix = imported("tilequant_kernels.cpu.storage.matrix")
        return matrix.HostMatrix(fact.format.scheme, fact.m, fact.k)
    gpu, matrix = present("to", device), imported("tilequant_kernels.cuda.storage.matrix")
    return matrix.DeviceMatrix(fact.format.scheme, fact.m, fact.k, gpu)


def backend(plan: Plan) -> ModuleType:
    """The module that prepares a plan's launch. It imports a compiler, so it is found late."""
    return imported(f"tilequant_kernels.{plan.backend}.backend")


def column_order(device: str, columns: np.ndarray) -> ColumnOrder:
    if device == "cpu":
        return ColumnOrder(columns)
    permutation = imported("tilequant_kernels.cuda.storage.column_permutation")
    return permutation.DeviceOrder(columns, present("to", device))


def set_num_threads(n: int) -> None:
    """Let CPU kernels use up to `n` threads. Results do not depend on it.

    >>> set_num_threads(get_num_threads())
    """
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise TypeError(f"set_num_threads: needs an integer, but got {n!r}.")
    if not 1 <= n <= thread_count.MAX_THREADS:
        raise ValueError(f"set_num_threads: needs 1 to {thread_count.MAX_THREADS}, but got {n}.")
    thread_count.count = operator.index(n)


def get_num_threads() -> int:
    """The CPU kernels' threads: at first, what affinity, containers and OMP_NUM_THREADS allow.

    >>> get_num_threads() >= 1
    True
    """
    return thread_count.count
