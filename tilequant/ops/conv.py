"""`conv`: cross-correlation as a product whose rows are windows."""

import functools
from collections.abc import Sequence
from math import prod
from typing import Any

from tilequant.core.tensor_base import TensorBase, require_quantized
from tilequant_kernels.planning.conv_windows import RANK, Convolution
from tilequant_kernels.planning.problem import Problem

from . import call
from .dispatch import Options
from .shapes import GemmDescription, Shape
from .spatial import LONGEST_AXIS, per_axis, require_image


def conv(
    x: Any,
    w: TensorBase,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    bias: Any = None,
) -> Any:
    """Cross-correlation in 1, 2 or 3 dimensions, channels last, with no im2col copy of `x`.

    x     (B, *spatial, C), and the result is (B, *spatial, O)
    w     (O, *window, C), quantized along C. From PyTorch's, move axis 1 to the end first.
    bias  (O,)

    `stride`, `padding` (zeros, on both sides) and `dilation` are one number, or one for each axis.

    >>> w = tq.quantize(np.ones((8, 3, 3, 3)), "int8")
    >>> tq.conv(np.ones((1, 32, 32, 3)), w, stride=2, padding=1).shape
    (1, 16, 16, 8)
    """
    require_quantized("conv", "w", w)
    w._require_stored_order("conv")
    source = call.float_operand("conv", x, w)
    axes = require_image("conv", source.shape)
    settings = (
        per_axis("conv", "stride", stride, axes, least=1),
        per_axis("conv", "padding", padding, axes, least=0),
        per_axis("conv", "dilation", dilation, axes, least=1),
    )
    gemm = _describe(source.shape, w.shape, *settings)
    return call.run("conv", gemm, source, w, Options(), bias)


@functools.lru_cache(maxsize=4096)
def _describe(
    x: Shape, w: Shape, stride: Shape, padding: Shape, dilation: Shape
) -> GemmDescription:
    if len(w) != len(x) or w[-1] != x[-1] or not all(w[1:]):
        raise ValueError(
            f"conv: needs x of shape (B, *spatial, C) and w of shape (O, *window, C), with at "
            f"least one tap and channel, but got x {x} and w {w}. Channels come last in both."
        )

    def widened(extents: Shape, absent: int, batch: int) -> Shape:
        return (batch, *[absent] * (RANK - 1 - len(extents)), *extents)

    geometry = Convolution(
        widened(x[1:-1], 1, x[0]),
        widened(w[1:-1], 1, 1),
        widened(stride, 1, 1),
        widened(padding, 0, 0),
        widened(dilation, 1, 1),
        x[-1],
    )
    spatial = geometry.output[-len(stride) :]
    padded = tuple(size + 2 * margin for size, margin in zip(x[1:-1], padding, strict=True))
    if min(spatial) < 1:
        reach = tuple(gap * (taps - 1) + 1 for gap, taps in zip(dilation, w[1:-1], strict=True))
        raise ValueError(
            f"conv: the window reaches over {reach}, but the padded input is only {padded}. "
            "Add padding, or use a smaller window or dilation."
        )
    if max(padded) > LONGEST_AXIS:
        raise ValueError(f"conv: the padded input is {padded}, and no axis may pass 2**29.")
    result, pixels = (x[0], *spatial, w[0]), x[0] * prod(spatial)
    is_pointwise = geometry.taps == 1 and spatial == x[1:-1] == padded
    if is_pointwise:
        return GemmDescription(Problem(pixels, w[0], w[-1]), result, (w[:1],))
    depth = geometry.taps * geometry.padded_channels
    return GemmDescription(Problem(pixels, w[0], depth, convolution=geometry), result, (w[:1],))
