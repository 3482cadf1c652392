"""The descriptors that kernels are built from. docs/descriptors.md shows each kind."""

from tilequant_kernels.codec.packing import Packing
from tilequant_kernels.layout.axes import (
    EXPERT,
    GROUP,
    KB,
    KI,
    MB,
    MI,
    NB,
    NI,
    SLOT,
    Cut,
    Dynamic,
    K,
    M,
    N,
    Partitioning,
    Space,
    axis_name,
    batch_axis,
    blocked,
    labels,
)
from tilequant_kernels.layout.compaction import Compaction
from tilequant_kernels.layout.fields import ConvertedE2M1, Field, Float, Fp8, Index, Placed, Quant
from tilequant_kernels.layout.mma import NVIDIA, RDNA3, RDNA4, Matrix, MmaProperties
from tilequant_kernels.layout.numbers import (
    BF16,
    E2M1,
    E2M3,
    E3M2,
    E4M3,
    E5M2,
    F16,
    F32,
    Q2F,
    Q2S,
    Q4F,
    Q4S,
    Q8F,
    Q8S,
    UE4M3,
    UE8M0,
)
from tilequant_kernels.layout.projection import (
    AxisMap,
    DynamicDivisor,
    DynamicOffset,
    DynamicScale,
    Projection,
)
from tilequant_kernels.layout.target import Device, TargetProperties

from .core.facts import BlockQuantFact
from .create.tract_panels import (
    PackedBlockQuantFact,
    PackedFormat,
    extract_value,
    simulate_precision_loss,
)

__all__ = [  # noqa: RUF022
    # Numbers
    "BF16", "E2M1", "E2M3", "E3M2", "E4M3", "E5M2", "F16", "F32", "UE4M3", "UE8M0",
    "Q2F", "Q2S", "Q4F", "Q4S", "Q8F", "Q8S",
    # Fields
    "ConvertedE2M1", "Field", "Float", "Fp8", "Index", "Packing", "Placed", "Quant",
    # Axes
    "EXPERT", "GROUP", "K", "KB", "KI", "M", "MB", "MI", "N", "NB", "NI", "SLOT",
    "Cut", "Dynamic", "Partitioning", "Space", "axis_name", "batch_axis", "blocked", "labels",
    # Projections
    "AxisMap", "Compaction", "DynamicDivisor", "DynamicOffset", "DynamicScale", "Projection",
    # Targets
    "NVIDIA", "RDNA3", "RDNA4", "Device", "Matrix", "MmaProperties", "TargetProperties",
    # Facts and panels
    "BlockQuantFact", "PackedBlockQuantFact", "PackedFormat", "extract_value",
    "simulate_precision_loss",
]  # fmt: skip
