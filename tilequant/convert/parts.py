"""Tensors to and from their parts: unpacked codes, and grids of scales."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tilequant.core.facts import BlockQuantFact, fact_for
from tilequant.core.format import Format
from tilequant.core.tensor_base import TensorBase, packed
from tilequant.interop import host_arrays
from tilequant_kernels.codec.decoders import decode_array
from tilequant_kernels.codec.scheme import ScaleTensor
from tilequant_kernels.jit.float_mode import in_default_mode
from tilequant_kernels.layout.fields import Field, Float, Fp8, Index
from tilequant_kernels.layout.numbers import F32, HALVED, FloatFormat, IntegerFormat
from tilequant_kernels.storage.base import Band, bands


class Parts(NamedTuple):
    """The arguments of `from_parts`, which `from_parts(format, **parts._asdict())` takes back.

    codes         the tensor's shape. int8 for signed integers; otherwise uint8, a float's bits
    scales        one for each block, in the scale's own dtype, or as uint8 for ggml's scale
                  bytes. A format with several kinds has a tuple: its scales from fine to
                  coarse, then any offsets likewise, or sums. IQ1 to IQ3 have float32 sub-scales
    zeros         uint8, one for each block, if the format has zero points
    tensor_scale  a float32, if the format has one; shape (..., 1) if joined rows differ in it

    >>> tq.quantize([[127.0, -64.0]], "int8").parts().scales
    array([[1.]], dtype=float32)
    """

    codes: np.ndarray
    scales: Any
    zeros: np.ndarray | None = None
    tensor_scale: Any = None


@in_default_mode
def pack_parts(
    format: str | Format, codes: ArrayLike, scales: Any, zeros: Any, tensor_scale: Any
) -> TensorBase:
    """The work of `from_parts`."""
    given = host_arrays.as_numpy("from_parts", "codes", codes)
    fact = fact_for("from_parts", format, given.shape)
    format, flat = fact.format, given.reshape(fact.m, fact.k)
    scales_of = scales_reader(fact, _listed_scales(format, scales, zeros, tensor_scale))

    def storable_band_of(rows: slice) -> Band:
        band = Band(_as_codes("codes", format.scheme.field, 0, flat[rows]), scales_of(rows))
        try:
            if format.layout:
                format.layout.require_held((band.codes, *band.scale_tensors))
        except ValueError as error:
            raise ValueError(f"from_parts: {format} {error}") from None
        return band

    return packed(fact, "cpu", storable_band_of)


def scales_reader(
    fact: BlockQuantFact, given: Sequence[Any]
) -> Callable[[slice], tuple[np.ndarray, ...]]:
    """Make the reader of a band's scale tensors, from the numbers of each of the scheme's grids."""
    format = fact.format
    grids = [_checked_scales(fact, position, numbers) for position, numbers in enumerate(given)]

    def rows_of(position: int, rows: slice) -> np.ndarray:
        if len(grid := grids[position]) == fact.m:
            return grid[rows]
        if format.tensor_scale and position == len(grids) - 1:
            return grid.repeat(rows.stop - rows.start, axis=0)
        return grid[format._scale_rows(fact.shape, np.arange(rows.start, rows.stop))]

    return lambda rows: tuple(rows_of(position, rows) for position in range(len(grids)))


def _has_tuple_of_scales(format: Format) -> bool:
    return len(format.scheme.scale_tensors) - format.zero_point - format.tensor_scale > 1


def _scales_name(format: Format, position: int) -> str:
    if _has_tuple_of_scales(format):
        return f"scales[{position}]"
    return ["scales", *["zeros"] * format.zero_point, "tensor_scale"][position]


def _listed_scales(format: Format, scales: Any, zeros: Any, tensor_scale: Any) -> Sequence[Any]:
    optional = {
        "zeros": (format.zero_point, zeros),
        "tensor_scale": (format.tensor_scale, tensor_scale),
    }
    for name, (is_needed, array) in optional.items():
        if is_needed != (array is not None):
            advice = f"needs {name}=" if is_needed else f"has no use for {name}. Leave it out"
            raise ValueError(f"from_parts: {format} {advice}.")
    if _has_tuple_of_scales(format):
        if not isinstance(scales, tuple) or len(scales) != len(format.scheme.scale_tensors):
            roles = ", ".join(f"{one.role} per {one.block}" for one in format.scheme.scale_tensors)
            raise ValueError(f"from_parts: for {format}, scales is a tuple of arrays: {roles}.")
        return scales
    return [scales, *(array for is_needed, array in optional.values() if is_needed)]


def _checked_scales(fact: BlockQuantFact, position: int, given: Any) -> np.ndarray:
    """The grid's codes, as [grid rows, width]."""
    name = _scales_name(fact.format, position)
    scales = fact.format.scheme.scale_tensors[position]
    array = host_arrays.as_numpy("from_parts", name, given)
    shape = fact.format._scales_shape(fact.shape, position)
    if name == "tensor_scale":
        shape = (1,) if array.size == 1 else (*fact.shape[:-1], 1)
    # One scale for each row, or for the tensor, may come without its axes of length one.
    is_squeezed = shape[-1] == 1 and (array.shape == shape[:-1] or array.size == prod(shape) == 1)
    if array.shape != shape and not is_squeezed:
        raise ValueError(
            f"from_parts: for {fact.format} codes of shape {fact.shape}, {name} must have shape "
            f"{shape}, but has {array.shape}."
        )
    rows = array.reshape(prod(shape[:-1]), shape[-1])
    return _as_codes(name, scales.field, scales.zero_point, rows).astype(scales.dtype, copy=False)


def _number_of(field: Field) -> IntegerFormat | FloatFormat | None:
    if isinstance(field, Index):
        return None
    return field.format if isinstance(field, Float | Fp8) else field.value_format


def _as_codes(name: str, field: Field, zero_point: float, array: np.ndarray) -> np.ndarray:
    number, mask = _number_of(field), (1 << field.bits) - 1
    if zero_point % 1:
        return _half_integer_codes(name, np.arange(mask + 1) - zero_point, array)
    is_integer = array.dtype.kind in "iu" or not array.size
    is_bits = is_integer and field.bits <= 8 and (name == "codes" or array.dtype == np.uint8)
    if isinstance(number, FloatFormat) and not is_bits:
        has_dtype = bool(number.dtype_name)
        return _float_bits(name, number, array) if has_dtype else _looked_up(name, field, array)
    low = -(1 << field.bits - 1) if isinstance(number, IntegerFormat) else -zero_point
    if not is_integer:
        raise TypeError(f"from_parts: {name} must be integers, but holds {array.dtype}.")
    may_stray = (array.dtype, low, mask) != (np.uint8, 0, 0xFF)
    if may_stray and array.size and not low <= array.min() <= array.max() <= low + mask:
        raise ValueError(
            f"from_parts: {name} must lie in {low} to {low + mask}, but runs from {array.min()} "
            f"to {array.max()}. Give one unpacked code for each value."
        )
    if array.dtype == np.uint8 and not zero_point:  # the check above leaves nothing to mask
        return array
    return (array.astype(np.uint8) + np.uint8(zero_point)) & np.uint8(mask)


def _half_integer_codes(name: str, numbers: np.ndarray, array: np.ndarray) -> np.ndarray:
    if not (is_held := np.isin(array, numbers)).all():
        raise ValueError(
            f"from_parts: {name} must be {numbers[0]} to {numbers[-1]} in steps of 1, but holds "
            f"{array[~is_held][0]}."
        )
    return numbers.searchsorted(array)


def _require_real(name: str, array: np.ndarray) -> None:
    if not np.can_cast(array.dtype, float):
        raise TypeError(f"from_parts: {name} must be real numbers, but holds {array.dtype}.")


def _looked_up(name: str, field: Field, array: np.ndarray) -> np.ndarray:
    """The codes of values of a small float that NumPy has no type for."""
    _require_real(name, array)
    sign, values = 1 << field.bits - 1, array.astype(float)
    sizes = decode_array(field, np.arange(sign))
    if not (is_held := np.isin(abs(values), sizes)).all():
        raise ValueError(
            f"from_parts: {name} holds {values[~is_held][0]}, which is not a finite "
            f"{field.value_format} number. To round values, use quantize."
        )
    return (sizes.searchsorted(abs(values)) + sign * np.signbit(values)).astype(np.uint8)


def _float_bits(name: str, number: FloatFormat, array: np.ndarray) -> np.ndarray:
    _require_real(name, array)
    with np.errstate(over="ignore", invalid="ignore"):
        stored = array.astype(number.dtype, copy=False)
        if array.dtype != number.dtype:
            # Python's floats are wider than any kernel's, so they first round to float32.
            wanted = array.astype(np.float32)
            wrong = (stored.astype(np.float32) != wanted) | np.isinf(wanted)
            if wrong.any():
                raise _not_held(name, number, array[wrong][0])
    return stored.view(f"u{stored.itemsize}")


def _not_held(name: str, number: FloatFormat, value: np.generic) -> ValueError:
    if isinstance(value, np.integer) and number.bits <= 8:
        advice = "If these are the stored bytes, give them as uint8"
    elif np.isfinite(value.astype(number.dtype).astype(np.float32)):
        advice = f"To round it, use .astype({str(number.dtype)!r})"
    else:
        advice = "Give numbers within its range"
    return ValueError(
        f"from_parts: {name} holds {value}, which is not a finite {number} number. {advice}."
    )


def as_numbers(field: Field, zero_point: float, codes: np.ndarray) -> np.ndarray:
    """Unsigned codes, in the types that `Parts` gives them."""
    number = _number_of(field)
    if isinstance(field, Float | Fp8):
        # ggml's scale bytes are not quite the floats that they resemble.
        return codes if field.format in HALVED else codes.view(field.format.dtype)
    if isinstance(number, IntegerFormat):
        return (codes << 8 - field.bits).view(np.int8) >> 8 - field.bits
    if zero_point % 1:
        return codes - np.float32(zero_point)
    return codes.view(np.int8) - np.int8(zero_point) if zero_point else codes


def to_parts(tensor: TensorBase) -> Parts:
    tensor._require_stored_order("parts")
    fact, format = tensor.fact, tensor.format
    codes = np.empty((fact.m, fact.k), np.uint8)
    by_row = [
        np.empty((fact.m, scales.width(fact.k)), scales.dtype)
        for scales in format.scheme.scale_tensors
    ]
    for rows in bands(fact.m, fact.k):
        band = tensor._read(rows)
        for whole, piece in zip((codes, *by_row), (band.codes, *band.scale_tensors), strict=True):
            whole[rows] = piece

    def gathered(position: int, scales: ScaleTensor) -> np.ndarray:
        shape = format._scales_shape(fact.shape, position)
        cells = np.zeros((prod(shape[:-1]), shape[-1]), scales.dtype)
        cells[format._scale_rows(fact.shape, np.arange(fact.m))] = by_row[position]
        return as_numbers(scales.field, scales.zero_point, cells).reshape(shape)

    count = len(by_row) - format.tensor_scale
    scale_tensors = [gathered(*pair) for pair in enumerate(format.scheme.scale_tensors[:count])]
    return Parts(
        as_numbers(format.scheme.field, 0, codes).reshape(fact.shape),
        tuple(scale_tensors) if _has_tuple_of_scales(format) else scale_tensors[0],
        scale_tensors[1] if format.zero_point else None,
        _tensor_scale(fact, by_row[-1]) if format.tensor_scale else None,
    )


def _tensor_scale(fact: BlockQuantFact, codes: np.ndarray) -> Any:
    if (codes != codes[:1]).any():
        return codes.view(F32.dtype).reshape(*fact.shape[:-1], 1)
    return codes.view(F32.dtype)[0, 0] if fact.m else np.float32(1)
