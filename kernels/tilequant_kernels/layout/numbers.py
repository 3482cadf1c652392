"""The number formats that codes and scales are written in."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from tilequant_kernels.jit.compiler_thread import imported


def as_dtype(name: DTypeLike) -> np.dtype:
    """NumPy learns the narrow floats from ml_dtypes, which takes longer to import than we do."""
    if isinstance(name, str) and name.startswith(("bfloat", "float4", "float6_", "float8")):
        imported("ml_dtypes")
    return np.dtype(name)


@dataclass(frozen=True, repr=False)
class IntegerFormat:
    """Two's complement. A symmetric format's encoder never emits the most negative code."""

    bits: int
    symmetric: bool

    @property
    def name(self) -> str:
        return f"Q{self.bits}{'S' if self.symmetric else 'F'}"

    @property
    def largest(self) -> float:
        return (1 << (self.bits - 1)) - 1

    @property
    def lowest(self) -> float:
        return -self.largest if self.symmetric else -self.largest - 1

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, repr=False)
class FloatFormat:
    """Sign, exponent and mantissa, from the top bit down. `dtype` is its NumPy type, if any."""

    name: str
    bits: int
    exponent_bits: int
    mantissa_bits: int
    largest: float
    dtype_name: str

    @property
    def dtype(self) -> np.dtype:
        return as_dtype(self.dtype_name)

    @property
    def bias(self) -> int:
        """With no exponent bits it is 0, so that the values lie below 2, as MXINT8's do."""
        return (1 << max(self.exponent_bits - 1, 0)) - 1

    @property
    def lowest(self) -> float:
        return -self.largest

    def __repr__(self) -> str:
        return self.name


NumberFormat = IntegerFormat | FloatFormat

Q8F, Q4F, Q2F = (IntegerFormat(bits, symmetric=False) for bits in (8, 4, 2))
Q8S, Q4S, Q2S = (IntegerFormat(bits, symmetric=True) for bits in (8, 4, 2))

E2M1 = FloatFormat("E2M1", 4, 2, 1, 6.0, "float4_e2m1fn")
E2M3 = FloatFormat("E2M3", 6, 2, 3, 7.5, "float6_e2m3fn")
E3M2 = FloatFormat("E3M2", 6, 3, 2, 28.0, "float6_e3m2fn")
E4M3 = FloatFormat("E4M3", 8, 4, 3, 448.0, "float8_e4m3fn")
E5M2 = FloatFormat("E5M2", 8, 5, 2, 57344.0, "float8_e5m2")
OCP_FLOATS = (E2M1, E2M3, E3M2, E4M3, E5M2)
UE4M3 = FloatFormat("UE4M3", 8, 4, 3, 448.0, E4M3.dtype_name)  # E4M3 as a scale: never negative
UE8M0 = FloatFormat("UE8M0", 8, 8, 0, 2.0**127, "float8_e8m0fnu")
F16 = FloatFormat("F16", 16, 5, 10, 65504.0, "float16")
BF16 = FloatFormat("BF16", 16, 8, 7, (2 - 2.0**-7) * 2.0**127, "bfloat16")
F32 = FloatFormat("F32", 32, 8, 23, (2 - 2.0**-23) * 2.0**127, "float32")

# ggml's scale bytes have no NaN. They read as half their value, which keeps 2**128 in float32;
# formats that use them double their codes.
HALVED_UE8M0 = FloatFormat("HALVED_UE8M0", 8, 8, 0, 2.0**127, UE8M0.dtype_name)
HALVED_UE4M3 = FloatFormat("HALVED_UE4M3", 8, 4, 3, 224.0, UE4M3.dtype_name)
HALVED = (HALVED_UE8M0, HALVED_UE4M3)


def _small_float(exponent_bits: int, mantissa_bits: int) -> FloatFormat:
    """OCP's format, or else one made like its FP4 and FP6: every code is a finite number."""
    name = f"E{exponent_bits}M{mantissa_bits}"
    if standard := [one for one in OCP_FLOATS if one.name == name]:
        return standard[0]
    step = 2.0**-mantissa_bits
    largest = (2 - step) * 2 ** (1 << exponent_bits - 1) if exponent_bits else 2 - 2 * step
    bits = 1 + exponent_bits + mantissa_bits
    return FloatFormat(name, bits, exponent_bits, mantissa_bits, largest, dtype_name="")


_WIDTHS = range(2, 9)  # one bit leaves no positive number
INTEGERS = tuple(IntegerFormat(bits, symmetric) for bits in _WIDTHS for symmetric in (False, True))
SMALL_FLOATS = tuple(_small_float(x, bits - 1 - x) for bits in _WIDTHS for x in range(bits))
# Placing takes codes a byte apart, and an exponent that float16 holds. E2M1 has forms of its own,
# and E5M2's top exponent is float16's.
PLACEABLE = tuple(
    one for one in SMALL_FLOATS if one in (E2M1, E5M2) or (one.bits > 4 and one.exponent_bits < 5)
)
WIDE_FLOATS = (F32, F16, BF16)
VALUE_FORMATS: tuple[NumberFormat, ...] = (*INTEGERS, *SMALL_FLOATS)
SCALE_FORMATS = (*WIDE_FLOATS, UE4M3, UE8M0)
