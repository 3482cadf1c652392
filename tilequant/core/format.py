"""`Format`: a declaration of how values are stored, which lowers to the kernels' `Scheme`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from numbers import Integral
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from tilequant_kernels.codec.encode.recipes import Recipe
from tilequant_kernels.codec.scheme import ScaleTensor, Scheme
from tilequant_kernels.layout.blocks import BlockLayout
from tilequant_kernels.layout.counting import ceil_div
from tilequant_kernels.layout.fields import Field, Index, value_field
from tilequant_kernels.layout.numbers import (
    F16,
    F32,
    SCALE_FORMATS,
    UE4M3,
    VALUE_FORMATS,
    WIDE_FLOATS,
    FloatFormat,
)

Block = int | tuple[int, int] | Literal["row", "tensor"]

BLOCK_MULTIPLE = 16  # a tensor core sums 16 columns at once, so they must share a scale
LONGEST_BLOCK = 1 << 30

_VALUES: dict[str, Field] = {
    **{number.name.lower(): value_field(number) for number in VALUE_FORMATS},
    **{f"u{bits}": Index(bits) for bits in range(1, 9)},
}
_VALUE_NAMES = (
    "q2f to q8f, q2s to q8s, u1 to u8, or eXmY with X + Y from 1 to 7, such as e3m0 (a sign is "
    "one more bit)"
)
_SCALES = {number.name.lower(): number for number in SCALE_FORMATS}
_SPELLINGS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16", "e8m0": "ue8m0"}


@dataclass(frozen=True, init=False, repr=False)
class Format:
    """How a tensor's values are stored: a code for each, and a scale for each block.

    value         "q2f" to "q8f" or "q2s" to "q8s" (full or symmetric signed integers); "u1" to
                  "u8" (unsigned); or "eXmY", such as "e2m1" or "e3m0": a float of up to 8 bits,
                  with a sign, X bits of exponent and Y of mantissa
    block         values per scale along the last axis, a multiple of 16; a (rows, columns)
                  tile; "row"; or "tensor". The last block of an axis may be short.
    scale         "f32", "f16", "bf16", "ue4m3" or "ue8m0"
    tensor_scale  adds a float32 scale over the whole tensor
    zero_point    codes are unsigned, and each block subtracts a zero point from them
    offset        codes are unsigned, and each block adds a float of the scale's type, as in MLX
    codebook      codes are positions in these `2 ** bits` numbers

    A named format may also have what these cannot say: a fixed zero point, sub-scales, a layout
    or its owner's rounding. So take it from `FORMATS`, and tell it by its `name`.

    >>> Format("q4s", 64, "bf16").bits_per_weight
    4.25
    """

    value: str
    block: Block
    scale: str
    tensor_scale: bool
    zero_point: bool
    offset: bool
    codebook: tuple[float, ...] | None
    name: str = field(compare=False)
    scheme: Scheme = field(hash=False)  # what kernels see
    layout: BlockLayout | None = field(hash=False)  # the bytes of an interleaved block
    recipe: Recipe | None = field(hash=False)  # the owner's encoder, if we have it

    def __init__(
        self,
        value: str,
        block: int | Sequence[int] | str,
        scale: str,
        *,
        tensor_scale: bool = False,
        zero_point: bool = False,
        offset: bool = False,
        codebook: ArrayLike | None = None,
    ) -> None:
        value = _choose("value", value, _VALUES, _VALUE_NAMES)
        scale = _choose("scale", scale, _SCALES, ", ".join(_SCALES))
        shape, codes = _block(block), _VALUES[value]
        options = {"tensor_scale": tensor_scale, "zero_point": zero_point, "offset": offset}
        _require_flags(**options)
        _require_mode(value, zero_point, offset, codebook is not None)
        if offset and (tensor_scale or _SCALES[scale] not in WIDE_FLOATS):
            raise ValueError(
                "Format: an offset needs 'f16', 'bf16' or 'f32' scales, and no tensor scale."
            )
        if tensor_scale:
            _require_two_levels(shape, _SCALES[scale])
        if zero_point or offset or codebook is not None:
            value, codes = f"u{codes.bits}", Index(codes.bits)
        levels = None if codebook is None else _levels(codebook, codes.bits)

        columns = (
            shape[1] if isinstance(shape, tuple) else None if isinstance(shape, str) else shape
        )
        scale_tensors = (
            ScaleTensor("scale", Field.of_scale(_SCALES[scale]), columns),
            *[ScaleTensor("zero", codes, columns)] * bool(zero_point),
            *[ScaleTensor("offset", Field.of_scale(_SCALES[scale]), columns)] * bool(offset),
            *[ScaleTensor("scale", Field.of_scale(F32), None)] * bool(tensor_scale),
        )
        shown = [repr(value), repr(shape), repr(scale)]
        shown += [f"{option}=True" for option, chosen in options.items() if chosen]
        shown += ["codebook=..."] * (levels is not None)
        vars(self).update(
            value=value,
            block=shape,
            scale=scale,
            tensor_scale=bool(tensor_scale),
            zero_point=bool(zero_point),
            offset=bool(offset),
            codebook=levels,
            name=f"Format({', '.join(shown)})",
            scheme=Scheme(codes, scale_tensors, codebook=levels),
            layout=None,
            recipe=Recipe("up"),
        )

    def _with(self, **changes: Any) -> Format:
        """A copy with what only the named formats may set."""
        changed = object.__new__(Format)
        vars(changed).update(vars(self), **changes)
        return changed

    @property
    def bits_per_weight(self) -> float:
        """Codes and scales together, for a large tensor of whole blocks."""
        if self.layout:
            return 8 * self.layout.nbytes / self.layout.values
        rows = self.block[0] if isinstance(self.block, tuple) else 1
        shares = (
            scales.field.bits / (scales.block * rows)
            for scales in self.scheme.scale_tensors
            if scales.block
        )
        return self.scheme.field.bits + sum(shares)

    @property
    def _block_spans_rows(self) -> bool:
        return self.block == "tensor" or isinstance(self.block, tuple)

    def _scales_shape(self, shape: Sequence[int], position: int = 0) -> tuple[int, ...]:
        """The shape of the scales (or of the scheme's grid `position`) for a tensor of `shape`."""
        *outer, columns = shape
        if self.block == "tensor":
            return (1,) * len(shape)
        if isinstance(self.block, tuple) and outer:
            outer[-1] = ceil_div(outer[-1], self.block[0])
        return (*outer, self.scheme.scale_tensors[position].width(columns))

    def _scale_rows(self, shape: Sequence[int], rows: np.ndarray) -> np.ndarray:
        """For each of these flat rows of the tensor, its flat row in the scales."""
        if self.block == "tensor":
            return np.zeros_like(rows)
        if not isinstance(self.block, tuple) or len(shape) < 2:
            return rows
        matrix, row = np.divmod(rows, max(1, shape[-2]))
        return matrix * ceil_div(shape[-2], self.block[0]) + row // self.block[0]

    def _nbytes(self, shape: Sequence[int]) -> int:
        """The size of a tensor of `shape`, codes and scales together."""
        rows, columns = prod(shape[:-1]), shape[-1]
        if self.layout:
            return rows * (columns // self.layout.values) * self.layout.nbytes
        block_bits = (
            sum(one.field.bits for one in self.scheme.scale_tensors) - 32 * self.tensor_scale
        )
        scales = ceil_div(prod(self._scales_shape(shape)) * block_bits, 8) + 4 * self.tensor_scale
        return rows * ceil_div(columns * self.scheme.field.bits, 8) + scales

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return self.name if self.name.startswith("Format(") else f"FORMATS[{self.name!r}]"


def _choose(option: str, name: object, known: dict[str, Any], names: str) -> str:
    spelt = str(getattr(name, "name", name)).lower().replace("uint", "u")
    spelt = _SPELLINGS.get(spelt, spelt)
    if spelt not in known:
        raise ValueError(f"Format: {name!r} is not a {option} type. Use one of {names}.")
    return spelt


def _block(block: Any) -> Block:
    if isinstance(block, str) and block.lower() in ("row", "tensor"):
        return "row" if block.lower() == "row" else "tensor"
    sizes = list(block) if isinstance(block, tuple | list) else [block]
    are_counts = all(
        isinstance(size, Integral) and 0 < int(size) <= LONGEST_BLOCK for size in sizes
    )
    while are_counts and len(sizes) > 1 and sizes[0] == 1:
        del sizes[0]
    if not are_counts or len(sizes) not in (1, 2):
        raise ValueError(
            f"Format: {block!r} is not a block. Give a count of values from {BLOCK_MULTIPLE} to "
            "2**30, a (rows, columns) tile, 'row' or 'tensor'."
        )
    if missing := -sizes[-1] % BLOCK_MULTIPLE:
        raise ValueError(
            f"Format: blocks must be a multiple of {BLOCK_MULTIPLE} long on the last axis, but "
            f"got {block!r}. Use {sizes[-1] + missing}, or 'row'."
        )
    return int(sizes[0]) if len(sizes) == 1 else (int(sizes[0]), int(sizes[1]))


def _require_flags(**flags: object) -> None:
    for option, flag in flags.items():
        if not isinstance(flag, bool | np.bool_):
            raise TypeError(
                f"Format: {option} is True or False, but got {flag!r}. "
                "To supply the numbers yourself, give them to from_parts."
            )


def _require_mode(value: str, has_zero_point: bool, has_offset: bool, has_codebook: bool) -> None:
    modes = {"a zero point": has_zero_point, "an offset": has_offset, "a codebook": has_codebook}
    chosen = [mode for mode, is_chosen in modes.items() if is_chosen]
    if len(chosen) > 1:
        raise ValueError(f"Format: got both {chosen[0]} and {chosen[1]}. Choose one.")
    if value[0] == "u" and not chosen:
        raise ValueError(
            f"Format: unsigned {value!r} codes have no negative values. "
            "Add zero_point=True, offset=True or a codebook, or use a signed value type."
        )
    if value[0] == "e" and (has_zero_point or has_offset):
        raise ValueError(
            f"Format: {chosen[0]} needs integer codes, but got {value!r}. Use one of u1 to u8."
        )


def _require_two_levels(block: Block, scale: FloatFormat) -> None:
    if block == "tensor":
        raise ValueError("Format: block='tensor' already has one scale. Drop tensor_scale.")
    if scale not in (F16, UE4M3):
        raise ValueError(
            f"Format: {scale.name} block scales span float32's range, so a tensor scale over "
            "them would underflow. Use 'ue4m3' or 'f16' scales, or drop tensor_scale."
        )


def _levels(codebook: ArrayLike, bits: int) -> tuple[float, ...]:
    entries = np.asarray(codebook)
    if entries.ndim != 1 or len(entries) < 1 << bits or not np.can_cast(entries.dtype, float):
        raise ValueError(
            f"Format: {bits}-bit codes need a codebook of {1 << bits} real numbers, but got "
            f"{entries.dtype} of shape {entries.shape}. Lengthen it, or use narrower codes."
        )
    with np.errstate(over="ignore"):
        levels = entries[: 1 << bits].astype(np.float32)
    if not (np.isfinite(levels).all() and levels.any()):
        raise ValueError(
            f"Format: a codebook must be finite in float32 and not all zero, but got {levels}."
        )
    return tuple(levels.tolist())
