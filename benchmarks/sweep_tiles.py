"""Times every tiling of the tensor-core kernels beside the planner's choice, on a Hopper GPU.

    python benchmarks/sweep_tiles.py int4 int8 int4:fp8 int4:mma.sync > times.csv

The constants of the models in `cuda/gemm/costs.py` are fitted to these times, by a random search
for the least loss against the best tiling.
"""

import itertools
import multiprocessing
import sys

import tilequant as tq
from tilequant.interop.gpu_arrays import library_of
from tilequant_kernels.cuda.gemm import planning
from tilequant_kernels.cuda.gemm.launch import kernel_of
from tilequant_kernels.cuda.runtime import build
from tilequant_kernels.layout.target import cuda_device
from tilequant_kernels.planning.problem import Problem
from tilequant_kernels.storage.views import Operands

SHAPES = [(4096, 4096), (14336, 4096), (4096, 14336), (28672, 8192), (2880, 2880), (1024, 4096)]
SHAPES += [(1536, 576)]  # where the start is most of the time
ROWS = 32, 64, 128, 256, 512, 4096
H100 = cuda_device(90, 132)


def plans(case: str, problem: Problem) -> list:
    name, _, variant = case.partition(":")
    scheme = tq.FORMATS[name].scheme
    if variant == "mma.sync":
        tilings = planning.mma_sync_tilings(H100, scheme, problem)
    else:
        every = planning.wgmma_tilings(scheme, problem, variant or None)
        tilings = (tiling for tiling in every if tiling.config.x_type == (variant or None))

    def could_win(tiling) -> bool:
        config, m = tiling.config, problem.m
        blocks = -(-m // config.block_m) * problem.n // config.block_n
        is_sized = min(m, 1024) / 8 <= config.block_m <= max(1.5 * m, 128 * bool(variant))
        return is_sized and (tiling.split_k == 1 or blocks * tiling.split_k < 4 * H100.processors)

    field = scheme.field.read_on(H100).placed()
    return [planning.planned(H100, scheme, field, problem, t) for t in tilings if could_win(t)]


def compile_kernel(make, options) -> None:
    build.cubin(make, H100, *options)


def call_of(plan, w, x, y):
    from tilequant_kernels.cuda.backend import device_launch

    library = library_of(x)
    operands = Operands(library.view("sweep", "x", x), library.view("sweep", "y", y))
    launch = device_launch(w._storage, None, plan, operands)
    return lambda: launch(x.data_ptr(), 0, y.data_ptr(), None, library.workspace(x))


def main(*cases: str) -> None:
    work = {
        (case, n, k): [p for m in ROWS for p in plans(case, Problem(m, n, k, "float16"))]
        for case, (n, k) in itertools.product(cases, SHAPES)
        if not k % 256 or "_k" not in case
    }
    with multiprocessing.Pool() as pool:  # before CUDA starts, which a fork would break
        pool.starmap(compile_kernel, {kernel_of(p) for some in work.values() for p in some}, 1)

    import torch

    from graphs import Replay
    from test_cuda_matmul import quantized

    print("case;n;k;m;config;split_k;microseconds")
    for (case, n, k), some in work.items():
        weights = quantized(case.partition(":")[0], n, k)
        for plan in some:
            m = plan.problem.m
            x, y = (torch.randn(m, size, device="cuda", dtype=torch.half) for size in (k, n))
            calls = [call_of(plan, w, x, y) for w in weights]
            replay = Replay(calls, m)
            replay()
            print(case, n, k, m, plan.config, plan.split_k, f"{1e6 * replay.seconds:.2f}", sep=";")


if __name__ == "__main__":
    main(*sys.argv[1:])
