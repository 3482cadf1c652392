"""Compiles a kernel to a cubin for any architecture, and caches it. It needs no GPU."""

import functools
import re
from dataclasses import replace
from importlib.metadata import version
from typing import Any

from cuda.bindings import nvrtc

from tilequant_kernels.codec.stand_ins import with_stand_ins
from tilequant_kernels.cuda.intrinsics.isa import TENSOR_MAP
from tilequant_kernels.jit import compiler_thread, linked
from tilequant_kernels.jit.cache import cached
from tilequant_kernels.layout.target import Device

from . import architectures, numba_cuda_compat
from .kernel import Kernel, Maker

ENTRY = "kernel"
TENSOR_MAP_BYTES = 128
_LAST_DIRECTIVE = ".address_size 64"  # of a module's header


@functools.cache
def _toolchain() -> tuple:
    return (
        version("numba"),
        version("numba-cuda"),
        nvrtc.nvrtcVersion()[1:],
        architectures.supported(),
    )


def cubin(make: Maker, gpu: Device, *options: Any) -> bytes:
    """What the driver loads. For a GPU newer than the compiler it is PTX, for it to assemble."""
    target = replace(gpu, name="cuda", model="", processors=1)  # like cards share their code
    capability, options = gpu.capability, with_stand_ins(options, keeps_scale=True)

    def build() -> bytes:
        with linked.collecting():  # which numbers the symbols
            text = to_ptx(make(target, *options), capability)
        if capability not in architectures.supported():
            return text.encode() + b"\0"
        return assemble(text, capability)[0]

    key = make.__module__, make.__name__, target, options
    return compiler_thread.call(lambda: cached((*key, _toolchain()), build))


def to_ptx(kernel: Kernel, capability: int) -> str:
    bounds = kernel.threads, kernel.occupancy
    text = numba_cuda_compat.to_ptx(
        kernel.function, kernel.example, architectures.target_of(capability), bounds
    )
    text = text.replace(re.findall(r"\.entry (\w+)", text)[0], ENTRY)
    if TENSOR_MAP in text:  # Numba cannot pass a struct by value, so widen the first parameter
        first = f"{ENTRY}_param_0"
        widened = f".param .align 64 .b8 {first}[{TENSOR_MAP_BYTES}],"
        text = text.replace(f".param .u64 {first},", widened).replace(TENSOR_MAP, first)
    symbols = {found[0]: found.groups() for found in linked.SYMBOL.finditer(text)}
    arrays = (
        f".visible .{at} .align 16 .b8 {name}[{size}];" for name, (at, size) in symbols.items()
    )
    return text.replace(_LAST_DIRECTIVE, "\n".join([_LAST_DIRECTIVE, *arrays]), 1)


def assemble(text: str, capability: int) -> tuple[bytes, str]:
    """The cubin, and the assembler's report of registers, spills and lost optimisations.

    nvJitLink assembles relocatable code, in which `setmaxnreg` is ignored. NVRTC assembles whole
    programs but takes no PTX, so the module is spliced between two empty kernels as inline text.
    """
    module = re.sub(r"(?m)^(//|\.(version|target|address_size|common)).*$", "", text)
    spliced = f"ret; }} {module} .entry after() {{"
    source = f'__global__ void before() {{ asm volatile(R"ptx({spliced})ptx"); }}'
    name = "sm_" + "".join(map(str, architectures.target_of(capability)))
    options = [f"-arch={name}".encode(), b"--ptxas-options=-v"]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        (failure,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        nvrtc.nvrtcGetProgramLog(
            program, log := bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        )
        if failure:
            raise RuntimeError(f"Cannot assemble for {name}: {log.decode()[:2000]}")
        nvrtc.nvrtcGetCUBIN(program, code := bytearray(nvrtc.nvrtcGetCUBINSize(program)[1]))
        return bytes(code), log.decode()
    finally:
        nvrtc.nvrtcDestroyProgram(program)
