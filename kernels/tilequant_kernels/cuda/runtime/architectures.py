"""Which GPUs the installed CUDA compiler knows, and what to compile for one that it does not."""

import functools

from cuda.bindings import nvrtc

from tilequant_kernels.layout.target import Device

_OLDEST_FOR_CUDA_12 = 70  # it compiles for older cards too, but the kernels need Volta


@functools.cache
def supported() -> tuple[int, ...]:
    """The compute capabilities that there can be cubins for, in ascending order."""
    return tuple(sorted(n for n in nvrtc.nvrtcGetSupportedArchs()[1] if n >= _OLDEST_FOR_CUDA_12))


def target_of(capability: int) -> tuple:
    """The architecture to compile for, such as (8, 0) or (9, 0, "a").

    From Hopper on, the instructions that we need are specific to one architecture, marked "a".
    An unknown GPU gets the newest architecture before it, unmarked, whose PTX any later one runs.
    """
    if capability in supported():
        return (*divmod(capability, 10), *"a" * (capability >= 90))
    return divmod(max((n for n in supported() if n < capability), default=capability), 10)


def too_old(gpu: Device) -> str:
    """Why the compiler cannot serve a GPU, or "" if it can."""
    if gpu.capability >= supported()[0]:
        return ""
    card = f"{gpu.model or gpu.name} is {gpu.isa}"
    if gpu.capability < _OLDEST_FOR_CUDA_12:
        return f"{card}, and tilequant needs sm_{_OLDEST_FOR_CUDA_12} or later. Use the CPU."
    major, minor = nvrtc.nvrtcVersion()[1:]
    return (
        f"{card}, but the installed compiler, CUDA {major}.{minor}, needs sm_{supported()[0]} or "
        "later. Install tilequant with [cuda12] in a new environment, or use the CPU."
    )
