"""What every format lowers to: codes in a field, and grids of numbers beside them.

Kernels specialise on a `Scheme`, and never learn which named format it came from.
"""

from dataclasses import dataclass
from math import gcd
from typing import Literal

import numpy as np

from tilequant_kernels.jit.lock_free import cached_property
from tilequant_kernels.layout.axes import KB, NB, Axis
from tilequant_kernels.layout.counting import ceil_div
from tilequant_kernels.layout.fields import Field, Index

from .decoders import decode_array

Role = Literal["scale", "zero", "offset", "spare"]


@dataclass(frozen=True)
class ScaleTensor:
    """For each row, one number per `block` columns, or a single one if `block` is None.

    A number is `decode(code) - zero_point`. A scale that several rows share is repeated for
    each, so that rows can be gathered and kernels read every grid alike. Kernels ignore spares.
    """

    role: Role
    field: Field
    block: int | None
    zero_point: float = 0

    @property
    def axes(self) -> tuple[Axis, ...]:
        """The blocked axes that the grid spans."""
        return (NB,) if self.block is None else (NB, KB)

    @property
    def dtype(self) -> np.dtype:
        """The unsigned type that holds one code."""
        return np.dtype(f"u{ceil_div(self.field.bits, 8)}")

    def width(self, columns: int) -> int:
        return 1 if self.block is None else ceil_div(columns, self.block)

    def decode(self, codes: np.ndarray) -> np.ndarray:
        if self.field.bits <= 8:
            return self._numbers.take(codes)
        return decode_array(self.field, codes)

    @cached_property
    def _numbers(self) -> np.ndarray:
        return decode_array(self.field, np.arange(256)) - np.float32(self.zero_point)


@dataclass(frozen=True)
class Scheme:
    """`value = (level - zero) * unit * scale + offset_sign * offset`.

    level   the decoded code, or the codebook's entry for it
    zero    the number in the zero grid, or else `zero_point`
    scale   the product of the scale grids, which go from fine to coarse
    offset  the product of the offset grids, or else nothing

    A ternary scheme's encoders keep to three of the four codes.
    """

    field: Field
    scale_tensors: tuple[ScaleTensor, ...]
    zero_point: int = 0
    unit: float = 1.0
    offset_sign: int = 1
    codebook: tuple[float, ...] | None = None
    is_ternary: bool = False

    def with_role(self, role: Role) -> tuple[ScaleTensor, ...]:
        return tuple(scales for scales in self.scale_tensors if scales.role == role)

    @cached_property
    def is_affine(self) -> bool:
        """Whether blocks are shifted as well as scaled. Products then need sums of `x`."""
        return bool(self.with_role("zero") or self.with_role("offset"))

    @cached_property
    def group_scales(self) -> tuple[int, ...]:
        """The positions of the grids that a kernel reads inside its loop over K."""
        return tuple(
            position
            for position, scales in enumerate(self.scale_tensors)
            if scales.role != "spare" and position not in self.channel_scales
        )

    @cached_property
    def channel_scales(self) -> tuple[int, ...]:
        """The positions of the scales that omit KB, and so can multiply a finished sum."""
        return tuple(
            position
            for position, scales in enumerate(self.scale_tensors)
            if scales.role == "scale" and KB not in scales.axes
            if position > 0 or not self.is_affine  # a shift is counted in the first scale
        )

    def group_size(self, longest: int) -> int:
        """The longest run of columns that divides `longest` and has one scale and shift."""
        return gcd(
            longest, *(self.scale_tensors[position].block or 0 for position in self.group_scales)
        )

    @property
    def implicit_zero(self) -> int:
        """What products subtract from every level. Small levels make cheap, accurate sums."""
        if self.is_affine and self.codebook is None:
            return 1 << (self.field.bits - 1)
        return self.zero_point

    @cached_property
    def levels(self) -> np.ndarray:
        """`level - implicit_zero` for every code."""
        if self.codebook is not None:
            return np.array(self.codebook, np.float32)
        return decode_array(self.field, np.arange(1 << self.field.bits)) - np.float32(
            self.implicit_zero
        )

    @cached_property
    def peak_level(self) -> float:
        return float(abs(self.levels[np.isfinite(self.levels)]).max())

    @property
    def has_integer_codes(self) -> bool:
        """Whether a level is its code, give or take a sign bit and a constant."""
        is_integer = isinstance(self.field, Index) or self.field.strategy == "sign-extended"
        return is_integer and self.codebook is None

    @property
    def sign_bit(self) -> int:
        """For integer codes: `level - implicit_zero == (code ^ sign_bit) - code_bias`."""
        return 0 if isinstance(self.field, Index) else 1 << (self.field.bits - 1)

    @property
    def code_bias(self) -> int:
        return self.sign_bit + self.implicit_zero
