"""Resampling on a GPU: one thread for each value of the result."""

import numpy as np
from numba import cuda

from tilequant_kernels.cuda.intrinsics.portable import KINDS, device, load_float, store_float
from tilequant_kernels.cuda.runtime.current import runtime
from tilequant_kernels.cuda.runtime.kernel import Kernel
from tilequant_kernels.cuda.runtime.strided_copy import copy
from tilequant_kernels.cuda.runtime.workspace import Scratch, Workspace
from tilequant_kernels.layout.counting import ceil_div
from tilequant_kernels.layout.target import Device
from tilequant_kernels.planning.resample import (
    NO_RESAMPLING,
    SPATIAL,
    Resampling,
    Resizing,
    corner_finder,
)
from tilequant_kernels.storage.views import View

THREADS = 128


def resample_values(gpu: Device) -> Kernel:
    place_of, corner_of = corner_finder(device)

    def kernel(params: Resampling) -> None:
        flat = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
        pixel, channel = divmod(flat, params.channels)
        if pixel < params.pixels:
            place, total = place_of(params, pixel), np.float32(-0.0)
            for index in range(1 << SPATIAL * params.is_linear):
                source, weight = corner_of(place, index)
                if weight or not index:
                    total += weight * load_float(
                        params.x, source * params.channels + channel, params.kind
                    )
            store_float(total, params.out, flat, params.kind)

    return Kernel(kernel, NO_RESAMPLING, THREADS)


def resample(gpu: Device, resizing: Resizing, x: View, out: View, space: Workspace) -> None:
    if out.size:
        with runtime.using(gpu.name), Scratch(space) as scratch:
            source = x
            if not x.is_dense(out.dtype):
                source = View.dense(scratch.take(x.size * out.dtype.itemsize), x.shape, out.dtype)
                copy(gpu, x, source, space.stream)
            params = resizing.params(
                x.shape[0], x.shape[-1], source.address, out.address, KINDS[out.dtype]
            )
            runtime.launcher(gpu, resample_values)(
                params, ceil_div(out.size, THREADS), space.stream
            )
