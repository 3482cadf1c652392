"""What every format lowers to: codes in a field, and tensors of scales beside them.

Kernels specialise on a `Scheme`, and never learn which named format it came from.
"""

from dataclasses import dataclass
from math import gcd
from typing import Literal, NamedTuple

import numpy as np

from tilequant_kernels.jit.lock_free import cached_property
from tilequant_kernels.layout.axes import KB, NB, Axis, K, blocked
from tilequant_kernels.layout.counting import ceil_div
from tilequant_kernels.layout.fields import Field

from .decoders import decode_array
from .decoders.forms import Codes

Role = Literal["scale", "zero", "offset", "spare"]


@dataclass(frozen=True)
class ScaleTensor:
    """Scales, zero points or offsets: for each row, one per `block` columns, or else just one.

    A number is `decode(code) - zero_point`. A scale that several rows share is repeated for each,
    so that rows can be gathered and kernels read every scale tensor alike. Kernels ignore spares.
    """

    role: Role
    field: Field
    block: int | None
    zero_point: float = 0

    @property
    def axes(self) -> tuple[Axis, ...]:
        """The blocked axes along which the numbers vary."""
        return (NB,) if self.block is None else (NB, KB)

    @property
    def dtype(self) -> np.dtype:
        """The unsigned type that holds one code."""
        return np.dtype(f"u{ceil_div(self.field.bits, 8)}")

    def width(self, columns: int) -> int:
        """The extent along KB."""
        return 1 if self.block is None else ceil_div(columns, self.block)

    def decode(self, codes: np.ndarray) -> np.ndarray:
        if self.field.bits <= 8:
            return self._numbers.take(codes)
        return decode_array(self.field, codes)

    @cached_property
    def _numbers(self) -> np.ndarray:
        return decode_array(self.field, np.arange(256)) - np.float32(self.zero_point)


class ScaleLoads(NamedTuple):
    """Which part of a GEMM loads each scale tensor, by its position in the scheme."""

    mainloop: tuple[int, ...]
    epilogue: tuple[int, ...]


@dataclass(frozen=True)
class Scheme:
    """`value = (level - zero) * unit * scale + offset_sign * offset`.

    level   the decoded code, or the codebook's entry for it
    zero    the number in the "zero" tensor, or else `zero_point`
    scale   the product of the "scale" tensors, which go from fine to coarse
    offset  the product of the "offset" tensors, or else nothing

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

    def scale_loads(self, contracted: Axis) -> ScaleLoads:
        """For a product that sums over the weights' K, or over their N as `grad @ w` does.

        A scale that omits the contracted axis factors out of the sum, so the epilogue applies it
        once. The exception is an affine scheme's first scale, since its offset is added after it.
        """
        block, _ = blocked(contracted)
        read = [(at, one) for at, one in enumerate(self.scale_tensors) if one.role != "spare"]
        epilogue = tuple(
            at
            for at, scales in read
            if scales.role == "scale" and block not in scales.axes
            if at > 0 or not self.is_affine
        )
        return ScaleLoads(tuple(at for at, _ in read if at not in epilogue), epilogue)

    def loads_channel_scales_in_mainloop(self, contracted: Axis) -> bool:
        return any(at in self.channel_scales for at in self.scale_loads(contracted).mainloop)

    @cached_property
    def group_scales(self) -> tuple[int, ...]:
        """The positions of the scale tensors that are stored beside the codes, along K."""
        return self.scale_loads(K).mainloop

    @cached_property
    def channel_scales(self) -> tuple[int, ...]:
        """The positions of the scales that are stored multiplied together, one for each row."""
        return self.scale_loads(K).epilogue

    def group_size(self, longest: int) -> int:
        """The longest run of columns that divides `longest` and has one scale and one offset."""
        return gcd(longest, *(self.scale_tensors[at].block or 0 for at in self.group_scales))

    @property
    def implicit_zero(self) -> int:
        """What products subtract from every level, to keep the sums small, cheap and accurate.

        If zero points vary, it is the middle code, and the rest of each counts as an offset.
        """
        if self.is_affine and self.codebook is None:
            return 1 << (self.field.bits - 1)
        return self.zero_point

    @cached_property
    def levels(self) -> np.ndarray:
        """`level - implicit_zero` for every code."""
        if self.codebook is not None:
            return np.array(self.codebook, np.float32)
        every_code = np.arange(1 << self.field.bits)
        return decode_array(self.field, every_code) - np.float32(self.implicit_zero)

    def codes(self, field: Field | None = None) -> Codes:
        """What a decoder needs to read the codes by `field`'s strategy, or else by their own."""
        is_codebook = self.codebook is not None
        return Codes(field or self.field, self.levels, is_codebook, self.implicit_zero)
