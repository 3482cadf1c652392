"""Arrays of shape (..., heads, positions, size), as `attention` and `Buffer.append` take them."""

from typing import NamedTuple

import numpy as np

from tilequant.core.buffer_base import BufferBase
from tilequant.core.tensor_base import TensorBase
from tilequant.interop import host_arrays
from tilequant.interop.operand import Operand
from tilequant_kernels.planning.attention import NewRows, Strides
from tilequant_kernels.storage.views import View, dense_strides


class HeadLayout(NamedTuple):
    """Kernels read float32 where it lies, if its rows are dense and it has one batch axis."""

    strides: Strides
    is_copied: bool

    @staticmethod
    def of(view: View) -> "HeadLayout":
        strides = Strides.of(view)
        if strides and view.dtype == host_arrays.FLOAT32 and view.strides[-1] == 4:
            return HeadLayout(strides, False)
        return HeadLayout(Strides(*dense_strides((1, 1, *view.shape), 4)[-4:-1]), True)

    def array_of(self, x: Operand) -> np.ndarray:
        return host_arrays.as_float32(x.data) if self.is_copied else x.data


def new_rows(op: str, buffer: BufferBase, x: Operand) -> View:
    """Of an array that fits the buffer."""
    if isinstance(x.given, TensorBase):
        raise TypeError(f"{op}: {x.what} is already quantized. To round again, dequantize it.")
    view = x.float_view(op)
    if len(view.shape) < 2 or view.shape != buffer._shape_with(view.shape[-2]):
        wanted = ", ".join(map(str, (*buffer._outer, "rows", buffer._columns)))
        raise ValueError(f"{op}: the buffer takes ({wanted}), but {x.what} has shape {view.shape}.")
    return view


def host_rows(view: View) -> NewRows:
    heads, positions = (1, *view.shape)[-3:-1]
    return NewRows(heads, positions, HeadLayout.of(view).strides, view.dtype.name == "float16")


def not_held(op: str, buffer: BufferBase, what: str, x: np.ndarray) -> ValueError:
    """Why the encoder refused a row."""
    is_finite = np.isfinite(host_arrays.as_float32(x))
    if is_finite.all():
        return ValueError(
            f"{op}: {buffer._format} cannot hold {what}, which reaches {float(abs(x).max()):g}: a "
            "block would overflow. Scale the values down. Nothing was appended."
        )
    index = np.argwhere(~is_finite)[0]
    return ValueError(
        f"{op}: {what}[{', '.join(map(str, index))}] is {x[*index]}, but values must be "
        "finite in float32. Nothing was appended."
    )
