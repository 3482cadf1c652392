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
        shape, strides = (1, 1, *view.shape), (0, 0, *view.strides)
        batches = [pair for pair in zip(shape[:-3], strides[:-3], strict=True) if pair[0] > 1]
        if view.dtype == host_arrays.FLOAT32 and strides[-1] == 4 and len(batches) <= 1:
            return HeadLayout(Strides(batches[0][1] if batches else 0, *strides[-3:-1]), False)
        return HeadLayout(Strides(*dense_strides(shape, 4)[-4:-1]), True)

    def array_of(self, x: Operand) -> np.ndarray:
        return host_arrays.as_float32(x.data) if self.is_copied else x.data


def host_view(op: str, x: Operand) -> View:
    if x.library:
        raise host_arrays.not_in_host_memory(op, x.what)
    return x.float_view(op)


def new_rows(op: str, buffer: BufferBase, x: Operand) -> tuple[NewRows, HeadLayout]:
    if isinstance(x.given, TensorBase):
        raise TypeError(f"{op}: {x.what} is already quantized. To round again, dequantize it.")
    view, outer = host_view(op, x), buffer._outer
    if len(view.shape) < 2 or view.shape != buffer._shape_with(view.shape[-2]):
        wanted = ", ".join(map(str, (*outer, "rows", buffer._columns)))
        raise ValueError(f"{op}: the buffer takes ({wanted}), but {x.what} has shape {view.shape}.")
    layout, was_float16 = HeadLayout.of(view), view.dtype.name == "float16"
    return NewRows(outer[-1] if outer else 1, view.shape[-2], layout.strides, was_float16), layout


def not_held(op: str, buffer: BufferBase, x: Operand) -> ValueError:
    """Why the encoder refused a row."""
    is_finite = np.isfinite(host_arrays.as_float32(x.data))
    if is_finite.all():
        return ValueError(
            f"{op}: {buffer._format} cannot hold {x.what}, which reaches {abs(x.data).max():g}: a "
            "block would overflow. Scale the values down. Nothing was appended."
        )
    index = np.argwhere(~is_finite)[0]
    return ValueError(
        f"{op}: {x.what}[{', '.join(map(str, index))}] is {x.data[*index]}, but values must be "
        "finite in float32. Nothing was appended."
    )
