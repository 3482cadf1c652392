"""`resample`: nearest and linear resizing of the spatial axes."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from tilequant.core import hardware
from tilequant.core.tensor_base import TensorBase
from tilequant.interop import host_arrays
from tilequant_kernels.jit.compiler_thread import imported
from tilequant_kernels.planning.resample import SPATIAL, Resizing
from tilequant_kernels.storage.views import View

from . import call
from .spatial import per_axis, require_image

_MODES = {"nearest": False, "linear": True, "bilinear": True, "trilinear": True}
_STAGE_VALUES = 1 << 18  # float32 that stay in L2 between decoding and reading


def resample(x: Any, size: int | Sequence[int], *, mode: str = "nearest") -> Any:
    """Resize (B, *spatial, C) to (B, *size, C), as PyTorch's `interpolate` does by default.

    `mode` is "nearest" or "linear". `x` is a float array or a `QuantizedTensor`, and the result
    is of the kind that `matmul` or `dequantize` would give.

    >>> tq.resample(np.array([[[0.0], [4.0]]]), 4, mode="linear").ravel()
    array([0., 1., 3., 4.], dtype=float32)
    """
    if not isinstance(mode, str) or mode not in _MODES:
        raise ValueError(f"resample: mode is 'nearest' or 'linear', but got {mode!r}.")
    is_packed = isinstance(x, TensorBase) and x.device == "cpu" and x._blocked_axis == x.ndim - 1
    source = None if is_packed else call.float_operand("resample", x, None)
    view = source.float_view("resample") if source else View(0, x.shape, (), host_arrays.FLOAT32)
    axes = require_image("resample", view.shape)
    images, *sizes, channels = view.shape
    counts = per_axis("resample", "size", size, axes, least=1)
    if not all(sizes):
        raise ValueError(f"resample: x of shape {view.shape} has no pixels to resample.")
    ones = (1,) * (SPATIAL - axes)
    resizing = Resizing((*sizes, *ones), (*counts, *ones), _MODES[mode])
    shape = (images, *counts, channels)
    dtype = host_arrays.result_dtype(view.dtype)

    if source and (library := source.library):
        on_gpu = imported("tilequant_kernels.cuda.resample").resample
        gpu = hardware.present("resample", view.device or "cuda")
        made, address = library.allocator(source.given, gpu.name, shape, dtype)(source.given)
        out = View.dense(address, shape, dtype)
        on_gpu(gpu, resizing, view, out, library.workspace(source.given))
        library.release(source.given)
        return library.in_kind(source.given, made)
    result = np.empty(shape, dtype)
    if result.size:
        _on_host(resizing, source.data if source else x, result)
    return host_arrays.in_kind(x, result)


def _on_host(resizing: Resizing, x: Any, out: np.ndarray) -> None:
    """Decodes or converts `x` a stage at a time: some images, or some lines of one."""
    run = imported("tilequant_kernels.cpu.resample").resample
    (_, *other_sizes), (count, *other_counts), _ = resizing
    image_values = max(prod(x.shape[1:]), prod(out.shape[1:]))
    images = max(1, _STAGE_VALUES // image_values)
    lines = max(1, count * _STAGE_VALUES // image_values)
    is_dense = isinstance(x, np.ndarray) and x.flags.c_contiguous
    if is_dense and x.dtype == out.dtype == host_arrays.FLOAT32:
        images, lines = len(x), count
    for image in range(0, len(x), images):
        for first in range(0, count, lines):
            target = out[image : image + images, first : first + lines]
            held = resizing.stage(0, first, target.shape[1])
            stage = host_arrays.as_float32(
                np.asarray(x[image : image + images, held.start : held.stop])
            )
            values = (
                target if out.dtype == host_arrays.FLOAT32 else np.empty(target.shape, np.float32)
            )
            params = resizing.params(len(stage), x.shape[-1], stage.ctypes.data, values.ctypes.data)
            offset = params.offsets[0] + params.scales[0] * first - params.divisors[0] * held.start
            run(
                params._replace(
                    sizes=(len(held), *other_sizes),
                    counts=(target.shape[1], *other_counts),
                    offsets=(offset, *params.offsets[1:]),
                    pixels=prod(target.shape[:-1]),
                )
            )
            if values is not target:
                target[...] = values
