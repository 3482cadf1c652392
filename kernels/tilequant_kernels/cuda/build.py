"""Compiles a kernel to a cubin for any architecture, and caches it. It needs no GPU."""

import functools
import re
from importlib.metadata import version
from typing import Any

from cuda.bindings import nvjitlink

from ..cache import cached
from . import compat
from .kernel import Kernel, Maker

ENTRY = "kernel"
# Numba has no by-value struct argument, so PTX that names this gets its first one widened.
TENSOR_MAP = "TENSOR_MAP_ARGUMENT"
TENSOR_MAP_BYTES = 128


@functools.cache
def _toolchain() -> tuple:
    return version("numba"), version("numba-cuda"), nvjitlink.version()


def cubin(make: Maker, capability: int, *options: Any) -> bytes:
    key = make.__module__, make.__name__, capability, options, _toolchain()
    return cached(key, lambda: assemble(to_ptx(make(capability, *options), capability), capability))


def _architecture(capability: int) -> tuple:
    """From Hopper on, the instructions that we need are specific to the architecture."""
    return (*divmod(capability, 10), *"a" * (capability >= 90))


def to_ptx(kernel: Kernel, capability: int) -> str:
    bounds = kernel.threads, kernel.resident
    text = compat.to_ptx(kernel.function, kernel.example, _architecture(capability), bounds)
    text = text.replace(re.findall(r"\.entry (\w+)", text)[0], ENTRY)
    if TENSOR_MAP in text:
        first = f"{ENTRY}_param_0"
        widened = f".param .align 64 .b8 {first}[{TENSOR_MAP_BYTES}],"
        text = text.replace(f".param .u64 {first},", widened).replace(TENSOR_MAP, first)
    return text


def assemble(text: str, capability: int) -> bytes:
    source = text.encode() + b"\0"
    link = nvjitlink.create(1, ["-arch=sm_" + "".join(map(str, _architecture(capability)))])
    try:
        nvjitlink.add_data(link, nvjitlink.InputType.PTX, source, len(source), ENTRY)
        nvjitlink.complete(link)
        code = bytearray(nvjitlink.get_linked_cubin_size(link))
        nvjitlink.get_linked_cubin(link, code)
        return bytes(code)
    except nvjitlink.nvJitLinkError as error:
        log = bytearray(nvjitlink.get_error_log_size(link))
        nvjitlink.get_error_log(link, log)
        raise RuntimeError(f"Cannot assemble for sm_{capability}: {log.decode()[:2000]}") from error
    finally:
        nvjitlink.destroy(link)
