"""Finds the GPUs, or what stands in their way. It imports nothing that may be absent."""

import functools
import importlib.util
from dataclasses import replace
from typing import Any, NamedTuple

from tilequant_kernels.cuda.intrinsics.isa import SIMULATED
from tilequant_kernels.jit import compiler_thread
from tilequant_kernels.layout.numbers import E2M1
from tilequant_kernels.layout.target import Device, cuda_device

_NO_EXTRA = (
    "The CUDA extra is not installed. Install tilequant again with [cuda13], or with [cuda12] "
    "for drivers older than 580, as in: pip install '.[cuda13]'."
)


class Found(NamedTuple):
    devices: tuple[Device, ...]
    obstacle: str = ""


@functools.cache
def found() -> Found:
    if SIMULATED:
        return Found((cuda_device(75, 2, model="simulator"),))
    return compiler_thread.call(_search)


def _search() -> Found:
    if importlib.util.find_spec("numba_cuda") is None:
        return Found((), _NO_EXTRA)
    try:
        gpus = tuple(map(_as_compiled_for, _runtime("driver").describe_devices()))
    except (ImportError, OSError, RuntimeError) as error:
        cause = str(error).strip().splitlines()[0]
        return Found(
            (), f"No NVIDIA GPU with a working driver was found. Check nvidia-smi. {cause}"
        )
    if not gpus:
        return Found((), "The NVIDIA driver reports no GPU. Check nvidia-smi.")
    return Found(gpus, too_old(gpus[0]) if all(map(too_old, gpus)) else "")


def _runtime(module: str) -> Any:
    return compiler_thread.imported(f"{__package__}.{module}")


def _as_compiled_for(gpu: Device) -> Device:
    """A GPU that the compiler does not know runs portable PTX, which cannot convert E2M1."""
    if gpu.capability in _runtime("architectures").supported() or E2M1 in gpu.emulated:
        return gpu
    return replace(gpu, emulated=(*gpu.emulated, E2M1), converts_e2m1_pairs=False)


def too_old(gpu: Device) -> str:
    """Why the installed compiler cannot serve a GPU, or "" if it can."""
    return "" if SIMULATED else _runtime("architectures").too_old(gpu)


def current_ordinal() -> int:
    """The GPU that this thread last used, through any library."""
    return 0 if SIMULATED else _runtime("driver").current_ordinal()
