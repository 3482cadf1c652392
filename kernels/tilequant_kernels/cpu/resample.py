"""Resampling on the CPU. Tasks take runs of output pixels, and vectors run along the channels."""

import numpy as np
from numba.types import float32

from tilequant_kernels.cpu.intrinsics.njit import Task, inline
from tilequant_kernels.cpu.intrinsics.vec import load, store
from tilequant_kernels.cpu.runtime.loader import compiled, pack_params
from tilequant_kernels.layout.counting import ceil_div
from tilequant_kernels.planning.resample import NO_RESAMPLING, SPATIAL, Resampling, corner_finder

from .runtime import pool, thread_count

TASK_PIXELS = 256


def resample_pixels() -> Task:
    place_of, corner_of = corner_finder(inline)

    @inline
    def task(params: Resampling, number: int) -> None:
        for pixel in range(number * TASK_PIXELS, min((number + 1) * TASK_PIXELS, params.pixels)):
            place, target = place_of(params, pixel), params.out + 4 * pixel * params.channels
            for index in range(1 << SPATIAL * params.is_linear):
                source, weight = corner_of(place, index)
                source = params.x + 4 * source * params.channels
                for at in range(params.channels if weight or not index else 0):
                    so_far = load(float32, target + 4 * at) if index else np.float32(-0.0)
                    store(so_far + weight * load(float32, source + 4 * at), target + 4 * at)

    return task


def resample(params: Resampling) -> None:
    entry = compiled(resample_pixels, NO_RESAMPLING)
    pool.run(entry, pack_params(params), ceil_div(params.pixels, TASK_PIXELS), thread_count.count)
