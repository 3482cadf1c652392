"""Times every tiling of the tensor-core kernels beside the planner's choice, on a Hopper GPU.

    python benchmarks/sweep_tiles.py int4 int8 int4:fp8 int4:mma.sync > times.csv

The constants of the models in `cuda/costs.py` are fitted to these times, by a random search for the
least loss against the best tiling.
"""

import functools
import itertools
import multiprocessing
import sys

import tilequant as tq
from tilequant.core.hardware import bind
from tilequant.interop.gpu_arrays import library_of
from tilequant_kernels.cuda.gemm import planning
from tilequant_kernels.cuda.gemm.launch import kernel_of
from tilequant_kernels.cuda.runtime import build
from tilequant_kernels.layout.target import cuda_device
from tilequant_kernels.planning.problem import Problem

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
        tilings = (tiling for tiling in every if tiling.shape.rounding == (variant or None))

    def could_win(tiling) -> bool:
        shape, m = tiling.shape, problem.m
        blocks = -(-m // shape.tokens) * problem.n // shape.rows
        is_sized = min(m, 1024) / 8 <= shape.tokens <= max(1.5 * m, 128 * bool(variant))
        return is_sized and (tiling.splits == 1 or blocks * tiling.splits < 4 * H100.processors)

    field = scheme.field.read_on(H100).placed()
    return [planning.planned(H100, scheme, field, problem, t) for t in tilings if could_win(t)]


def compile_kernel(make, options) -> None:
    build.cubin(make, H100.capability, *options)


def run(product, x, y) -> None:
    library = library_of(x)
    product(
        library.view("sweep", "x", x), None, library.view("sweep", "y", y), library.workspace(x)
    )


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

    print("case;n;k;m;shape;splits;microseconds")
    for (case, n, k), some in work.items():
        weights = quantized(case.partition(":")[0], n, k)
        for plan in some:
            m, (shape, splits) = plan.problem.m, plan.tuning[:2]
            x, y = (torch.randn(m, size, device="cuda", dtype=torch.half) for size in (k, n))
            calls = [functools.partial(run, bind(w._storage, plan), x, y) for w in weights]
            replay = Replay(calls, m)
            replay()
            print(case, n, k, m, shape, splits, f"{1e6 * replay.seconds:.2f}", sep=";")


if __name__ == "__main__":
    main(*sys.argv[1:])
