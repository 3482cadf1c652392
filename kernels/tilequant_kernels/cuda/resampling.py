"""Resampling on a GPU: one thread for each value of the result."""

import numpy as np
from numba import cuda

from ..layout.packing import ceil_div
from ..layout.target import Device
from ..resampling import NO_RESAMPLING, SPATIAL, Resampling, Resizing, corner_finder
from .copying import dense
from .kernel import Kernel
from .portable import KINDS, device, load_float, store_float
from .runtime import runtime
from .views import View
from .workspace import Workspace

THREADS = 128


def resample_values(capability: int) -> Kernel:
    place_of, corner_of = corner_finder(device)

    def kernel(job: Resampling) -> None:
        flat = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
        pixel, channel = divmod(flat, job.channels)
        if pixel < job.pixels:
            place, total = place_of(job, pixel), np.float32(-0.0)
            for index in range(1 << SPATIAL * job.is_linear):
                source, weight = corner_of(place, index)
                if weight or not index:
                    total += weight * load_float(job.x, source * job.channels + channel, job.kind)
            store_float(total, job.out, flat, job.kind)

    return Kernel(kernel, NO_RESAMPLING, THREADS)


def resample(gpu: Device, resizing: Resizing, x: View, out: View, space: Workspace) -> None:
    if out.size:
        with runtime.using(gpu.name), space:
            source = dense(gpu, x, out.dtype, space)
            job = resizing.job(
                x.shape[0], x.shape[-1], source.address, out.address, KINDS[out.dtype]
            )
            runtime.launcher(gpu, resample_values)(job, ceil_div(out.size, THREADS), space.stream)
