"""Resampling on the CPU. Tasks take runs of output pixels, and vectors run along the channels."""

import numpy as np
from numba.types import float32

from tilequant_kernels.cpu.intrinsics.njit import Task, inline
from tilequant_kernels.cpu.intrinsics.vec import load, store
from tilequant_kernels.cpu.runtime.loader import compiled, pack_job
from tilequant_kernels.layout.counting import ceil_div
from tilequant_kernels.planning.resample import NO_RESAMPLING, SPATIAL, Resampling, corner_finder

from .runtime import pool, thread_count

TASK_PIXELS = 256


def resample_pixels() -> Task:
    place_of, corner_of = corner_finder(inline)

    @inline
    def task(job: Resampling, number: int) -> None:
        for pixel in range(number * TASK_PIXELS, min((number + 1) * TASK_PIXELS, job.pixels)):
            place, target = place_of(job, pixel), job.out + 4 * pixel * job.channels
            for index in range(1 << SPATIAL * job.is_linear):
                source, weight = corner_of(place, index)
                source = job.x + 4 * source * job.channels
                for at in range(job.channels if weight or not index else 0):
                    so_far = load(float32, target + 4 * at) if index else np.float32(-0.0)
                    store(so_far + weight * load(float32, source + 4 * at), target + 4 * at)

    return task


def resample(job: Resampling) -> None:
    entry = compiled(resample_pixels, NO_RESAMPLING)
    pool.run(entry, pack_job(job), ceil_div(job.pixels, TASK_PIXELS), thread_count.count)
