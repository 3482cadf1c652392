"""Packing: how an array's elements hold values, plainly or several to a word."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tilequant_kernels.layout.counting import ceil_div
from tilequant_kernels.layout.fields import Field, Float, Placed, Quant
from tilequant_kernels.layout.numbers import (
    E4M3,
    E5M2,
    Q8S,
    SCALE_FORMATS,
    FloatFormat,
    NumberFormat,
    as_dtype,
)

from .decoders import decode_array

if TYPE_CHECKING:
    from tilequant_kernels.layout.target import Device

WORD = np.dtype("<u4")
_PLAIN_VALUES: dict[str, NumberFormat] = {"int8": Q8S, E4M3.dtype_name: E4M3, E5M2.dtype_name: E5M2}
_PLAIN_SCALES = {format.dtype_name: format for format in SCALE_FORMATS}


@dataclass(frozen=True)
class Packing:
    """`Packing(field)` packs the last axis into words; `Packing.plain(dtype)` does not pack.

    >>> q4, plain = Packing(Quant(Q4F)), Packing.plain(np.float16)
    >>> q4.unpack([0xFEDCBA98])
    array([-8., -7., -6., -5., -4., -3., -2., -1.], dtype=float32)
    >>> q4.value_format, q4.factor, q4.elements(16), q4.values(2), plain.scale_format, plain.factor
    (Q4F, 8, 2, 16, F16, 1)
    >>> fp8 = Packing(Quant(E4M3)).read_on(Device(emulated=(E4M3,))).placed()
    >>> hex(fp8.pack([448])[0]), fp8.unpack([0x7E], 1).tolist(), fp8.lift  # 448 = 1.75 * 256
    ('0x7e', [1.75], 256)
    """

    field: Field | None
    dtype: np.dtype = WORD

    def __post_init__(self) -> None:
        if not isinstance(self.field, Field | None):
            raise TypeError(f"Packing takes a field, such as Index(4), but got {self.field!r}.")

    @staticmethod
    def plain(dtype: DTypeLike) -> Packing:
        """One value to each element of `dtype`."""
        return Packing(None, as_dtype(dtype))

    @property
    def factor(self) -> int:
        """Values per stored element."""
        return self.field.per_word if self.field else 1

    @property
    def lift(self) -> int:
        """What `unpack` leaves for its caller to multiply by."""
        return self.field.lift if self.field else 1

    @property
    def value_format(self) -> NumberFormat:
        """The format that quantizing into this storage targets."""
        if self.field:
            return self.field.value_format
        if str(self.dtype) not in _PLAIN_VALUES:
            raise ValueError(f"Plain {self.dtype} is not a quantization target. Use int8 or FP8.")
        return _PLAIN_VALUES[str(self.dtype)]

    @property
    def scale_format(self) -> FloatFormat:
        """The format of the scales that this storage holds."""
        if self.field:
            return self.field.scale_format
        if str(self.dtype) not in _PLAIN_SCALES:
            names = ", ".join(_PLAIN_SCALES)
            raise ValueError(f"Plain {self.dtype} cannot hold scales. Use one of {names}.")
        return _PLAIN_SCALES[str(self.dtype)]

    def elements(self, values: int) -> int:
        """The stored elements that `values` values occupy."""
        return ceil_div(values, self.factor)

    def values(self, elements: int) -> int:
        """The values that a line of `elements` stored elements serves."""
        return elements * self.factor

    def read_on(self, device: Device) -> Packing:
        """The packing that reads the same bits best on `device`."""
        return Packing(self.field.read_on(device)) if self.field else self

    def placed(self) -> Packing:
        """This packing with the lift left to the consumer, if it has one."""
        return Packing(self.field.placed()) if self.field else self

    def pack(self, values: ArrayLike) -> np.ndarray:
        """Store values that are already on the grid. The read strategy plays no part."""
        values = np.atleast_1d(values)
        with np.errstate(invalid="ignore", over="ignore"):
            if self.field is None:
                stored = values.astype(self.dtype)
                read = stored.astype(np.float64)
            else:
                field = Quant(self.field.format) if isinstance(self.field, Placed) else self.field
                codes = _nearby_codes(field, values)
                stored, read = pack_codes(codes, field.bits), decode_array(field, codes)
        wrong = (read != values) & ~(np.isnan(read) & np.isnan(values))
        if wrong.any():
            raise ValueError(
                f"pack: {values[wrong][0]} is not a value of {self.field or self.dtype}. "
                "Round the values first, or use quantize."
            )
        return stored

    def unpack(self, stored: ArrayLike, count: int | None = None) -> np.ndarray:
        """The first `count` values along the last axis, as float32 divided by `lift`."""
        stored = np.atleast_1d(np.asarray(stored, self.dtype))
        held = self.values(stored.shape[-1])
        if count is not None and not 0 <= count <= held:
            raise ValueError(f"unpack: asked for {count} values, but the last axis holds {held}.")
        if self.field is None:
            return stored[..., :count].astype(np.float32)
        return decode_array(self.field, unpack_codes(stored, self.field.bits)[..., :count])


def _nearby_codes(field: Field, values: np.ndarray) -> np.ndarray:
    """The code of each value that is on the grid, and some code for each that is not."""
    if isinstance(field, Float):
        return values.astype(field.format.dtype).view(f"u{field.bits // 8}")

    def keys(floats: np.ndarray) -> np.ndarray:  # bits tell the two zeros apart
        return np.where(np.isnan(floats), np.nan, floats).astype(np.float32).view(np.uint32)

    grid = keys(decode_array(field, np.arange(1 << field.bits)))
    if keys(np.array(-0.0)) not in grid:
        values = values + 0
    order = np.argsort(grid, kind="stable").astype(np.uint8)
    return order.take(np.searchsorted(grid[order], keys(values)), mode="clip")


def _carrier(bits: int) -> np.dtype:
    """The narrowest unit that codes do not straddle. Narrow units are faster in NumPy."""
    return np.dtype("u1" if 8 % bits == 0 else "<u2" if bits == 16 else "<u4")


def pack_codes(codes: np.ndarray, bits: int) -> np.ndarray:
    """Pack unsigned codes along the last axis into words. Unused bits are zero."""
    carrier = _carrier(bits)
    per_carrier = 8 * carrier.itemsize // bits
    words = np.zeros((*codes.shape[:-1], ceil_div(codes.shape[-1], 32 // bits)), WORD)
    for slot in range(per_carrier):
        part = codes[..., slot::per_carrier].astype(carrier)
        words.view(carrier)[..., : part.shape[-1]] |= part << (slot * bits)
    return words


def unpack_codes(words: np.ndarray, bits: int) -> np.ndarray:
    """Every slot of every word, as unsigned codes."""
    carriers = np.ascontiguousarray(words).view(_carrier(bits))
    per_carrier = 8 * carriers.itemsize // bits
    codes = np.empty((*words.shape[:-1], carriers.shape[-1] * per_carrier), carriers.dtype)
    for slot in range(per_carrier):
        codes[..., slot::per_carrier] = (carriers >> (slot * bits)) & ((1 << bits) - 1)
    return codes
