"""Reduces the operands of `matmul` to its one case, `x @ w.T`, or says why it cannot."""

from math import prod
from typing import Any, NamedTuple

from .tensor import QuantizedTensor

Shape = tuple[int, ...]


class Arrangement(NamedTuple):
    """`m` rows of the float operand meet the weight's rows along K.

    With `swapped`, the product is `w @ x`: the last two axes of `x` and of the result swap.
    """

    m: int
    result: Shape
    swapped: bool


def split(op: str, a: Any, b: Any) -> tuple[Any, QuantizedTensor, bool]:
    """The float operand, the quantized one, and whether that is on the left."""
    is_left = isinstance(a, QuantizedTensor)
    if is_left == isinstance(b, QuantizedTensor):
        advice = "Dequantize the smaller one" if is_left else "Quantize the weights first"
        raise TypeError(
            f"{op}: needs one QuantizedTensor and one float array, but got "
            f"{type(a).__name__} and {type(b).__name__}. {advice}."
        )
    return (b, a, True) if is_left else (a, b, False)


def arrange(op: str, x: Shape, w: QuantizedTensor, is_left: bool) -> Arrangement:
    left, right = (w.shape, x) if is_left else (x, w.shape)
    if not x:
        raise ValueError(f"{op}: cannot multiply by a scalar. Give an array of one axis or more.")
    if left[-1] != right[-2:][0]:
        is_untransposed = not is_left and x[-1] == w.shape[-1]
        raise ValueError(
            f"{op}: shapes {left} and {right} do not match: the first has {left[-1]} columns and "
            f"the second {right[-2:][0]} rows. "
            + ("Weights are (N, K), so write x @ w.T." if is_untransposed else "Make them equal.")
        )
    if w.ndim > 2:
        raise ValueError(
            f"{op}: the quantized operand must be a matrix or a vector, but has shape {w.shape}. "
            "Index the stack, and multiply each matrix."
        )
    if w._blocked_axis != (w.ndim - 1 if is_left else 0):
        raise ValueError(
            f"{op}: shapes {left} and {right} would sum across the blocks of {w.format}, and the "
            "sum must run along them. Write x @ w.T or w @ x, or quantize the transposed weights."
        )
    outputs = w.fact.shape[:-1]
    if is_left and len(x) > 1:
        return Arrangement(prod(x[:-2]) * x[-1], (*x[:-2], *outputs, x[-1]), swapped=True)
    return Arrangement(prod(x[:-1]), (*x[:-1], *outputs), swapped=False)


def require_bias(op: str, bias: Shape, w: QuantizedTensor, arrangement: Arrangement) -> None:
    if arrangement.swapped:
        raise ValueError(f"{op}: a bias needs the weights on the right, as in x @ w.T.")
    if bias != (w.fact.m,):
        raise ValueError(
            f"{op}: bias needs one value for each output column, shape {(w.fact.m,)}, but has "
            f"shape {bias}."
        )


def require_out(op: str, shape: Shape, dtype: Any, wanted: Shape, wanted_dtype: Any) -> None:
    if shape != wanted or dtype != wanted_dtype:
        raise ValueError(
            f"{op}: out must have shape {wanted} and dtype {wanted_dtype}, but has shape {shape} "
            f"and dtype {dtype}. Allocate it so, or leave it out."
        )


def require_writable(op: str, shape: Shape, strides: Shape, writable: bool) -> None:
    repeats = any(size > 1 and not stride for size, stride in zip(shape, strides, strict=True))
    if not writable or (repeats and all(shape)):
        raise ValueError(f"{op}: out is read-only or broadcast. Give an array that can be written.")
