"""What the dispatcher may know about a device."""

from dataclasses import dataclass, field

from .mma import NVIDIA, MmaProperties
from .numbers import E2M1, E2M3, E3M2, E4M3, E5M2, FloatFormat


@dataclass(frozen=True)
class TargetProperties:
    """What is known of a target at compile time.

    >>> TargetProperties(NVIDIA).mma.plane_size
    32
    """

    mma: MmaProperties = field(default_factory=MmaProperties)


@dataclass(frozen=True)
class Device:
    """A processor's capabilities. It need not be present.

    name                 "cpu" or "cuda:0", as `QuantizedTensor.to` takes it
    isa                  such as "avx2" or "sm_90"
    processors           CPU threads, or streaming multiprocessors
    emulated             the small floats that it could convert only in software
    converts_e2m1_pairs  whether it can convert two E2M1 codes at once

    >>> device = Device("cuda:0", "sm_90")
    >>> device.backend, device.capability
    ('cuda', 90)
    """

    name: str = "cpu"
    isa: str = "generic"
    model: str = ""
    processors: int = 1
    emulated: tuple[FloatFormat, ...] = ()
    converts_e2m1_pairs: bool = False
    properties: TargetProperties = field(default_factory=TargetProperties)

    @property
    def backend(self) -> str:
        """Either "cpu" or "cuda"."""
        return self.name.partition(":")[0]

    @property
    def capability(self) -> int:
        """A GPU's compute capability, such as 90 for sm_90."""
        if not self.isa.startswith("sm_"):
            raise ValueError(f"Only a GPU has a compute capability, but the isa is {self.isa!r}.")
        return int(self.isa.removeprefix("sm_"))


def cpu_device(isa: str, threads: int, model: str = "") -> Device:
    # E2M1 is not listed: one byte shuffle decodes a whole vector of it.
    return Device("cpu", isa, model, threads, emulated=(E2M3, E3M2, E4M3, E5M2))


def cuda_device(capability: int, processors: int, ordinal: int = 0, model: str = "") -> Device:
    """`cvt` takes FP8 from sm_89 and E2M1 from sm_100. FP6 is placed on every card."""
    native_from = {E2M1: 100, E4M3: 89, E5M2: 89}
    lacking = (format for format, first in native_from.items() if capability < first)
    return Device(
        f"cuda:{ordinal}",
        f"sm_{capability}",
        model,
        processors,
        emulated=(E2M3, E3M2, *lacking),
        converts_e2m1_pairs=capability >= native_from[E2M1],
        properties=TargetProperties(NVIDIA),
    )
