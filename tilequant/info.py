"""`tilequant info`: what this machine offers, and what the dispatcher makes of it."""

import platform
from importlib.metadata import version

from rich import box
from rich.console import Console
from rich.table import Table

from tilequant_kernels import cache
from tilequant_kernels.cuda import discovery
from tilequant_kernels.layout.fields import Quant
from tilequant_kernels.layout.numbers import E2M1, E4M3

from . import __version__
from .hardware import devices
from .presets import FORMATS


def show_info(console: Console) -> None:
    libraries = ", ".join(f"{name} {version(name)}" for name in ("numba", "numpy"))
    console.print(f"tilequant {__version__} on Python {platform.python_version()}, {libraries}")

    table = Table("device", "model", "isa", "cores", "E2M1", "FP8", box=box.SIMPLE_HEAD)
    for device in devices():
        fp4, fp8 = (Quant(number).read_on(device).strategy for number in (E2M1, E4M3))
        table.add_row(device.name, device.model, device.isa, str(device.processors), fp4, fp8)
    console.print(table)

    if obstacle := discovery.found().obstacle:
        console.print(f"CUDA: {obstacle}")
    console.print(f"Kernel cache: {cache.folder()}", soft_wrap=True)
    console.print(f"Formats: {' '.join(FORMATS)}")
