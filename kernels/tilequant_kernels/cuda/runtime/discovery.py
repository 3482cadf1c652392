"""Finds the GPUs, or what stands in their way. It imports nothing that may be absent."""

import functools
import importlib.util
from typing import NamedTuple

from tilequant_kernels.cuda.intrinsics.isa import SIMULATED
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
    if importlib.util.find_spec("numba_cuda") is None:
        return Found((), _NO_EXTRA)
    try:
        from . import driver

        gpus = driver.describe_devices()
    except (ImportError, OSError, RuntimeError) as error:
        cause = str(error).strip().splitlines()[0]
        return Found(
            (), f"No NVIDIA GPU with a working driver was found. Check nvidia-smi. {cause}"
        )
    return Found(gpus, "" if gpus else "The NVIDIA driver reports no GPU. Check nvidia-smi.")


def current_ordinal() -> int:
    """The GPU that this thread last used, through any library."""
    if SIMULATED:
        return 0
    from . import driver

    return driver.current_ordinal()
