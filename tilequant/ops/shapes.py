"""Reduces a product's operands to rows of `x` against stored matrices, or says why it cannot."""

import functools
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from tilequant.core.buffer_base import advice_for
from tilequant.core.facts import BlockQuantFact
from tilequant.core.indexing import regrouped
from tilequant.core.tensor_base import TensorBase, packed
from tilequant_kernels.planning.problem import Grouping, Problem
from tilequant_kernels.storage.views import View

Shape = tuple[int, ...]
MOST_BATCH_AXES = 13


@dataclass(frozen=True, eq=False)
class GemmDescription:
    """How the caller's arrays meet a `Problem`.

    result      the shape that the caller gets
    biases      the shapes that a bias may have
    swaps_x     whether the float operand is on the right, so that its last two axes swap
    swaps_out   likewise for the result
    fuses_bias  whether a bias runs along the weights' outputs, where the epilogue adds it. If not,
                it is added by the copy that transposes the result.

    The functions that make these cache them, so they compare by identity, which is quick.
    """

    problem: Problem
    result: Shape
    biases: tuple[Shape, ...]
    swaps_x: bool = False
    swaps_out: bool = False
    fuses_bias: bool = True

    def x_rows(self, x: Any) -> Any:
        return x.swapaxes(-1, -2) if self.swaps_x else x

    def out_rows(self, out: Any) -> Any:
        return out.swapaxes(-1, -2) if self.swaps_out else out


def split(op: str, a: Any, b: Any) -> tuple[Any, TensorBase, bool]:
    """The operand that is read as floats, the one that stays packed, and whether that is `a`."""
    if not isinstance(a, TensorBase):
        if not isinstance(b, TensorBase):
            advice = advice_for(a, advice_for(b, "Quantize the weights first."))
            raise TypeError(
                f"{op}: needs a QuantizedTensor, but got {type(a).__name__} and "
                f"{type(b).__name__}. {advice}"
            )
        return a, b, False
    is_left = not isinstance(b, TensorBase) or prod(a.shape) > prod(b.shape)
    return (b, a, True) if is_left else (a, b, False)


def with_whole_matrices(op: str, w: TensorBase) -> TensorBase:
    """`w`, with its rows gathered again if a transposition has scattered its matrices."""
    last = len(w._axes) - 1
    if last < 2 or w._axes[-1] + w._axes[-2] == 2 * last - 1:
        return w
    if w._blocked_axis < last - 1:
        raise ValueError(
            f"{op}: the blocks of this view, of shape {w.shape}, run along a batch axis, and must "
            "run along one of the last two. Use .mT, not .T, to transpose a stack."
        )
    order = [axis for axis in w._axes if axis != last]
    rows = np.arange(w.fact.m).reshape(w.fact.shape[:-1]).transpose(order)
    shape, flat = (*rows.shape, w.fact.k), rows.reshape(-1)
    fact = BlockQuantFact(
        regrouped(w.format, shape, w.format._scale_rows(w.fact.shape, flat)), shape
    )
    axes = None if w._blocked_axis == last else (*range(last - 1), last, last - 1)
    return packed(fact, w.device, lambda band: w._storage.read(flat[band]), axes, w._order)


def row_strides(shape: Shape) -> Shape:
    """The strides of a dense array, in elements, with zero wherever it can broadcast."""
    return tuple(prod(shape[axis + 1 :]) * (size != 1) for axis, size in enumerate(shape))


def require_depth(op: str, left: Shape, right: Shape, hint: str = "Make them equal.") -> None:
    if not left or not right:
        raise ValueError(f"{op}: cannot multiply by a scalar. Give an array of one axis or more.")
    if left[-1] != right[-2:][0]:
        raise ValueError(
            f"{op}: shapes {left} and {right} do not match: the first has {left[-1]} columns and "
            f"the second {right[-2:][0]} rows. {hint}"
        )


@functools.lru_cache(maxsize=4096)
def describe_matmul(
    op: str, x: Shape, stored: Shape, axes: Shape, is_left: bool
) -> GemmDescription:
    """For `matmul`, and a view `axes` of weights whose matrices are whole."""
    x, w = tuple(x), tuple(stored[axis] for axis in axes)
    left, right = (w, x) if is_left else (x, w)
    is_untransposed = x[-1:] == w[-1:]
    hint = f"Weights are (N, K), so write x @ w.{'m' * (len(w) > 2)}T."
    require_depth(op, left, right, *[hint] * is_untransposed)
    batch = _broadcast(op, left, right)

    transposed = axes[-1 if is_left else -2 :][0] != len(axes) - 1
    rows = x[-1:] if is_left and len(x) > 1 else x[-2:-1]
    outputs = w[-2:-1] if is_left or len(w) == 1 else w[-1:]
    result = (*batch, *outputs, *rows) if is_left else (*batch, *rows, *outputs)
    shape, grouping = (*batch, *rows), None
    if prod(w[:-2]) != 1:
        stack = row_strides(stored[:-2])
        w_strides = (*(stack[axis] for axis in axes[:-2]), *(0 for _ in rows))
        strides = (row_strides((*x[:-2], *rows)), w_strides)
        x_strides, w_strides = ((0,) * (len(shape) - len(given)) + given for given in strides)
        grouping = Grouping("batches", shape, x_strides, w_strides)
    problem = Problem(
        prod(shape), prod(outputs), left[-1], "float32", transposed, prod(w[:-2]), grouping
    )
    swaps_out = is_left and bool(rows and outputs)
    fuses_bias = not result or (bool(outputs) and not swaps_out)
    biases = (result[-1:] or (1,),)
    return GemmDescription(problem, result, biases, is_left and len(x) > 1, swaps_out, fuses_bias)


def _broadcast(op: str, left: Shape, right: Shape) -> Shape:
    if max(len(left), len(right)) - 2 > MOST_BATCH_AXES:
        raise ValueError(
            f"{op}: takes at most {MOST_BATCH_AXES} batch axes. Reshape to merge some."
        )
    try:
        return np.broadcast_shapes(left[:-2], right[:-2])
    except ValueError:
        raise ValueError(
            f"{op}: the batch axes of shapes {left} and {right} do not broadcast. Each pair must "
            "be equal, or have a 1."
        ) from None


def require_bias(op: str, bias: Shape, gemm: GemmDescription) -> None:
    if (bias or (1,)) not in gemm.biases:  # a scalar will do for a single column
        raise ValueError(
            f"{op}: bias needs one value for each output column, shape "
            f"{' or '.join(map(str, gemm.biases))}, but has shape {bias}."
        )


def require_out(op: str, out: View, shape: Shape, dtype: np.dtype) -> None:
    if out.shape != shape or out.dtype != dtype:
        raise ValueError(
            f"{op}: out must have shape {shape} and dtype {dtype}, but has shape {out.shape} "
            f"and dtype {out.dtype}. Allocate it so, or leave it out."
        )
    repeats = any(size > 1 and not stride for size, stride in zip(shape, out.strides, strict=True))
    if not out.writable or (repeats and all(shape)):
        raise ValueError(
            f"{op}: out is read-only, broadcast or a negated view. Give an array that can be "
            "written."
        )
