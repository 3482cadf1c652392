"""Fields: the slot that one value takes in a 32-bit word, and the strategy that reads it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from .numbers import (
    E2M1,
    E4M3,
    E5M2,
    F16,
    HALVED_UE4M3,
    HALVED_UE8M0,
    INTEGERS,
    OCP_FLOATS,
    PLACEABLE,
    SCALE_FORMATS,
    SMALL_FLOATS,
    UE4M3,
    UE8M0,
    WIDE_FLOATS,
    FloatFormat,
    IntegerFormat,
    NumberFormat,
)

if TYPE_CHECKING:
    from .target import Device


def _require(field: str, format: object, allowed: Sequence[NumberFormat]) -> None:
    if format not in allowed:
        names = ", ".join(option.name for option in allowed)
        raise ValueError(f"{field} cannot hold {format!r}. Give it one of {names}.")


class Field:
    """A slot of `bits` bits. Values fill a word from its lowest bits and never straddle two.

    >>> field = Field.of_scale(F16)
    >>> field, field.bits, field.per_word, field.scale_format
    (Float(format=F16), 16, 2, F16)
    >>> Field.of_float(E4M3), Field.of_float(E4M3).scale_format
    (Fp8(format=E4M3), UE4M3)
    >>> fp4 = Quant(E2M1).read_on(Device(emulated=(E2M1,)))
    >>> fp4.strategy, fp4.value_format, fp4.holds_e2m1, fp4.lift, fp4.placed().lift
    ('placed', E2M1, True, 1, 16384)
    """

    @property
    def bits(self) -> int:
        """The slot's width."""
        raise NotImplementedError

    @property
    def strategy(self) -> str:
        """The name of the decoder, as `decode=` and `Plan.decode` spell it."""
        raise NotImplementedError

    @property
    def per_word(self) -> int:
        """The values that one 32-bit word holds."""
        return 32 // self.bits

    @property
    def lift(self) -> int:
        """The factor that this field's decoder leaves for its consumer to apply."""
        return 1

    @property
    def holds_e2m1(self) -> bool:
        """Whether the codes are FP4, by any strategy."""
        return isinstance(self, Quant | Placed | ConvertedE2M1) and self.format == E2M1

    @property
    def value_format(self) -> NumberFormat:
        """The format that quantizing into this field targets."""
        if isinstance(self, Quant | Minifloat | Placed | ConvertedE2M1):
            return self.format
        raise ValueError(f"{self} is not a quantization target. Use a Quant field.")

    @property
    def scale_format(self) -> FloatFormat:
        """The format of the scales that this field holds."""
        if isinstance(self, Float | Fp8) and self.format != E5M2:
            return UE4M3 if self.format == E4M3 else self.format
        raise ValueError(f"{self} cannot hold scales. Use Field.of_scale.")

    def read_on(self, device: Device) -> Field:
        """The field that reads the same bits best on `device`."""
        if isinstance(self, Quant) and isinstance(self.format, FloatFormat):
            if self.format in device.emulated or self.format not in OCP_FLOATS:
                return Placed(self.format, lifted=True)
            if self.format == E2M1 and device.converts_e2m1_pairs:
                return ConvertedE2M1()
        return self

    def placed(self) -> Field:
        """This field with the lift left to the consumer, if it has one."""
        return replace(self, lifted=False) if isinstance(self, Placed) else self

    @staticmethod
    def of_float(format: FloatFormat) -> Field:
        """The field that holds floats of `format`, special values included."""
        return Fp8(format) if format.bits == 8 else Float(format)

    @staticmethod
    def of_scale(format: FloatFormat) -> Field:
        """The field whose `scale_format` is `format`."""
        _require("A scale field", format, SCALE_FORMATS)
        return Field.of_float(E4M3 if format == UE4M3 else format)


@dataclass(frozen=True)
class Quant(Field):
    """A quantized value, read by its format's complete decoder.

    >>> Quant(E2M1).strategy, Quant(E4M3).strategy
    ('reinterpreted', 'byte')
    """

    format: NumberFormat

    def __post_init__(self) -> None:
        _require("Quant", self.format, (*INTEGERS, *PLACEABLE))

    @property
    def bits(self) -> int:
        return self.format.bits

    @property
    def strategy(self) -> str:
        if isinstance(self.format, IntegerFormat):
            return "sign-extended"
        return "reinterpreted" if self.format == E2M1 else "byte"


@dataclass(frozen=True)
class Minifloat(Field):
    """A small float that cannot be placed. Up to four bits it is looked up, as a codebook is."""

    format: FloatFormat

    def __post_init__(self) -> None:
        _require("Minifloat", self.format, [one for one in SMALL_FLOATS if one not in PLACEABLE])

    @property
    def bits(self) -> int:
        return self.format.bits

    @property
    def strategy(self) -> str:
        return "reinterpreted" if self.bits <= 4 else "byte"


def value_field(format: NumberFormat) -> Field:
    """The field that stores values of `format`."""
    if isinstance(format, FloatFormat) and format not in PLACEABLE:
        return Minifloat(format)
    return Quant(format)


@dataclass(frozen=True)
class Index(Field):
    """An unsigned code: a position in a codebook, or a level counted from a zero point.

    >>> Index(3).per_word
    10
    """

    width: int
    strategy = "unsigned"

    def __post_init__(self) -> None:
        if not isinstance(self.width, int) or not 1 <= self.width <= 8:
            raise ValueError(f"Index needs a width of 1 to 8 bits, but got {self.width!r}.")

    @property
    def bits(self) -> int:
        return self.width


@dataclass(frozen=True)
class ConvertedE2M1(Field):
    """E2M1 codes that the hardware converts in pairs.

    >>> Quant(E2M1).read_on(Device(converts_e2m1_pairs=True))
    ConvertedE2M1()
    """

    format = E2M1
    bits = 4
    strategy = "converted"


@dataclass(frozen=True)
class Placed(Field):
    """A small float whose bits are moved into a float16, which divides it by a power of two.

    A `lifted` read multiplies that power back in. An unlifted read leaves it to the consumer,
    which folds `lift` into a scale once per block.

    >>> Placed(E2M1).shortfall, Placed(E2M1).lift, Placed(E2M1, lifted=False).lift
    (16384, 1, 16384)
    """

    format: FloatFormat
    lifted: bool = True
    strategy = "placed"

    def __post_init__(self) -> None:
        _require("Placed", self.format, PLACEABLE)

    @property
    def bits(self) -> int:
        return self.format.bits

    @property
    def shortfall(self) -> int:
        """How many times too small the placed float16 is."""
        return 1 << (F16.bias - self.format.bias)

    @property
    def lift(self) -> int:
        return 1 if self.lifted else self.shortfall


@dataclass(frozen=True)
class Fp8(Field):
    """An 8-bit float that no device may read by placement, so special values always survive.

    >>> Packing(Fp8(UE8M0)).unpack([0x807F], 2).tolist()
    [1.0, 2.0]
    """

    format: FloatFormat
    bits = 8
    strategy = "byte"

    def __post_init__(self) -> None:
        _require("Fp8", self.format, (E4M3, E5M2, UE8M0, HALVED_UE4M3, HALVED_UE8M0))


@dataclass(frozen=True)
class Float(Field):
    """A 16- or 32-bit float, viewed in place.

    >>> Packing(Float(F16)).unpack([0xC0003C00]).tolist()
    [1.0, -2.0]
    """

    format: FloatFormat
    strategy = "bits"

    def __post_init__(self) -> None:
        _require("Float", self.format, WIDE_FLOATS)

    @property
    def bits(self) -> int:
        return self.format.bits
