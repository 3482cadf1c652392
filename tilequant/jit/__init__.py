"""Quantized tensors in your own Numba functions. docs/numba.md has the rules.

Once this is imported, `@njit` and `@cuda.jit` functions take a `QuantizedTensor` as an argument.

>>> import numba
>>> from tilequant import jit
>>> @numba.njit
... def scores(x, w):
...     return x @ w.T / w.shape[1]
>>> scores(np.ones(64, np.float32), tq.quantize(np.full((2, 64), 0.5), "q4_0")).tolist()
[0.5, 0.5]
"""

import ctypes
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tilequant.core.format import Format
from tilequant.core.tensor_base import require_quantized
from tilequant.tensor import QuantizedTensor
from tilequant_kernels.codec.decoders import NUMPY
from tilequant_kernels.extension import products, tensor_type
from tilequant_kernels.extension.decoder_type import FieldDecoder
from tilequant_kernels.jit.compiler_thread import imported
from tilequant_kernels.jit.float_mode import in_default_mode
from tilequant_kernels.jit.params import Address
from tilequant_kernels.layout.fields import Field

from . import loans

__all__ = ["decoder", "row", "value"]


def value(w: QuantizedTensor, i: int, j: int) -> np.float32:
    """`w.dequantize()[i, j]`, for a matrix. It works in `@njit`, in `@cuda.jit` and in Python.

    An index out of bounds raises `IndexError`, or in a CUDA kernel gives NaN.

    >>> from tilequant import jit
    >>> jit.value(tq.quantize([[6.0, -1.4, 0.0]], "mxfp4"), 0, 1)
    np.float32(-1.5)
    """
    _require_matrix("jit.value", w)
    indices = [_inside("jit.value", w, axis, index) for axis, index in enumerate((i, j))]
    return _read_value(w, *(indices[axis] for axis in w._axes))


def row(w: QuantizedTensor, i: int, out: np.ndarray) -> np.ndarray:
    """Decode row `i` of a matrix into the float vector `out`, and give that. It works in `@njit`.

    >>> from tilequant import jit
    >>> jit.row(tq.quantize([[6.0, -1.4, 0.0]], "mxfp4"), 0, np.empty(3, np.float32))
    array([ 6. , -1.5,  0. ], dtype=float32)
    """
    _require_matrix("jit.row", w)
    index, columns = _inside("jit.row", w, 0, i), w.shape[1]
    if not (isinstance(out, np.ndarray) and out.ndim == 1 and out.dtype.kind == "f"):
        raise TypeError(f"jit.row: out must be a float vector, but got {out!r}.")
    if len(out) != columns:
        raise ValueError(products.WRONG_OUT.format(w.shape, columns, len(out)))
    is_stored_row = w._axes == (0, 1)
    out[:] = np.asarray(w[index]) if is_stored_row else [value(w, i, j) for j in range(columns)]
    return out


def decoder(field: Field | str) -> Callable[[Any, Any], Any]:
    """Make `decode(word, position)`, which works in `@njit`, in `@cuda.jit` and in Python.

    It gives the float32 in one slot of a 32-bit word, as `Packing(field).unpack` does, by the
    portable decoder of tilequant's own kernels. Position 0 is the lowest bits. One that the word
    lacks raises `IndexError` in Python, and gives NaN in compiled code.

    `field` is one of `tilequant.layout`, or any `value` that a `Format` takes.

    >>> from tilequant import jit
    >>> jit.decoder(Quant(E2M1))(0xF7, 1), jit.decoder("q3s")(0o71, 1)
    (np.float32(-6.0), np.float32(-1.0))
    """
    if isinstance(field, str):
        field = Format(field, "row", "f32", zero_point=field.lower().startswith("u")).scheme.field
    if not isinstance(field, Field):
        raise TypeError(
            f"jit.decoder: needs a field of tilequant.layout, such as Quant(E2M1) or Index(4), but "
            f"got {field!r}."
        )
    return FieldDecoder(field)


def _require_matrix(op: str, w: QuantizedTensor) -> None:
    require_quantized(op, "w", w)
    if w.ndim != 2:
        raise ValueError(f"{op}: needs a tensor of two axes, but got {w.shape}. Index it first.")


def _inside(op: str, w: QuantizedTensor, axis: int, index: int) -> int:
    size, index = w.shape[axis], operator.index(index)
    if not -size <= index < size:
        raise IndexError(f"{op}: index {index} is out of bounds for axis {axis} of {w.shape}.")
    return index % size


@in_default_mode
def _read_value(w: QuantizedTensor, row: int, column: int) -> np.float32:
    """By the steps that compiled code takes. It launches nothing, so a simulated kernel can ask."""
    loan, read = loans.Loan(w), _value_reader(loans.type_of(w), w.device)
    with np.errstate(all="ignore"):
        return np.float32(read(loan.binding.matrix, row, column))


@functools.cache
def _value_reader(kind: tensor_type.TensorType, device: str) -> Callable[..., Any]:
    def load(dtype: np.dtype, address: Address) -> Any:
        number = np.empty(1, dtype)
        if device == "cpu":
            ctypes.memmove(number.ctypes.data, address, dtype.itemsize)
        else:
            runtime = imported("tilequant_kernels.cuda.runtime.current").runtime
            with runtime.using(device):
                runtime.download(address, number)
        return number[0] if dtype.kind == "f" else number.item()

    return kind.description.value_reader(NUMPY, load)


loans.register()
tensor_type.define_value(value)
products.define_row(row, value)
