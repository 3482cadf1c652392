"""`tilequant info`: what this machine offers, and what the dispatcher makes of it."""

import platform
from importlib.metadata import version
from typing import Any

from tilequant import __version__
from tilequant.core.hardware import devices
from tilequant.core.presets import FORMATS
from tilequant.progress import printable
from tilequant_kernels.cuda.runtime import discovery
from tilequant_kernels.jit import cache
from tilequant_kernels.layout.fields import Quant
from tilequant_kernels.layout.numbers import E2M1, E4M3
from tilequant_kernels.layout.target import Device

from .output import print_json, print_table


def _described(device: Device) -> dict[str, Any]:
    fp4, fp8 = (Quant(number).read_on(device).strategy for number in (E2M1, E4M3))
    facts = {"device": device.name, "model": device.model, "isa": device.isa}
    return facts | {"E2M1": fp4, "FP8": fp8, "cores": device.processors}


def show_info(as_json: bool) -> None:
    versions = {"tilequant": __version__, "Python": platform.python_version()}
    versions |= {name: version(name) for name in ("numba", "numpy")}
    found, obstacle = list(map(_described, devices())), discovery.found().obstacle
    if as_json:
        facts = {"versions": versions, "devices": found, "cuda": obstacle or "available"}
        print_json({**facts, "cache": str(cache.folder()), "formats": list(FORMATS)})
        return
    print(", ".join(f"{name} {number}" for name, number in versions.items()), end="\n\n")
    print_table(list(found[0]), [list(device.values()) for device in found], words=5)
    print()
    if obstacle:
        print(printable(f"CUDA: {obstacle}"))
    print(printable(f"Kernel cache: {cache.folder()}"))
    print(f"Formats: {' '.join(FORMATS)}")
