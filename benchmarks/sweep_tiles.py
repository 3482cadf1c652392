"""Times the tilings of the tensor-core kernels that could win, beside cuBLAS, on a Hopper GPU.

    python benchmarks/sweep_tiles.py int4 q8_0 nf4:float32 int4:fp8 > times.jsonl

`fit_costs.py` fits the planner's models to these times.
"""

import json
import multiprocessing
import sys
from collections.abc import Callable, Iterator

import torch

import cuda_shapes
import cuda_weights
import tilequant as tq
from graphs import Replay, copies
from tilequant.interop.gpu_arrays import library_of
from tilequant_kernels.cuda.backend import device_launch
from tilequant_kernels.cuda.gemm import planning
from tilequant_kernels.cuda.gemm.configs import SmallMConfig, Tiling, WgmmaConfig
from tilequant_kernels.cuda.gemm.launch import kernel_of
from tilequant_kernels.cuda.gemm.plan import CudaPlan
from tilequant_kernels.cuda.runtime import build
from tilequant_kernels.layout.counting import ceil_div
from tilequant_kernels.layout.target import cuda_device
from tilequant_kernels.planning.problem import Problem
from tilequant_kernels.storage.base import RangeFlags
from tilequant_kernels.storage.views import Operands

H100 = cuda_device(90, 132)
# Small weights, where the start is most of the time, are rare among the random ones.
SHAPES = [(1024, 4096), (2048, 2048), (4096, 1024), (1536, 512), *cuda_shapes.random_shapes(16)]
MOST_COPIES = 32


def parsed(case: str) -> tuple[str, str, str | None]:
    """The format, the dtype of `x`, and what that may be rounded to."""
    name, _, variant = case.partition(":")
    return (name, "float16", variant) if "8" in variant else (name, variant or "float16", None)


def could_win(problem: Problem, tiling: Tiling) -> bool:
    config, m = tiling.config, problem.m
    blocks = ceil_div(m, config.block_m) * ceil_div(problem.n, config.block_n)
    if isinstance(config, SmallMConfig):
        return m <= 16 or blocks < (10_000 if problem.dtype == "float32" else 1000 * (m <= 128))
    if not isinstance(config, WgmmaConfig):
        return True
    is_sized = min(m, 1024) / 6 <= config.block_m <= max(1.5 * m, 128 * bool(config.x_type))
    return is_sized and (tiling.split_k == 1 or blocks * tiling.split_k < 2.5 * H100.processors)


def candidates(case: str, shape: tuple[int, int]) -> Iterator[tuple[Tiling, CudaPlan]]:
    name, dtype, x_type = parsed(case)
    scheme = tq.FORMATS[name].scheme
    field = scheme.field.read_on(H100).placed()
    rows = {*cuda_shapes.rows_for(shape), *cuda_shapes.rows_for(shape, seed=0)[1::2], 32}
    for m in sorted(rows) if cuda_weights.fits(name, shape[1]) else ():
        problem = Problem(m, *shape, dtype)
        for tiling in planning.tensor_core_tilings(H100, scheme, problem, RangeFlags(), x_type):
            if getattr(tiling.config, "x_type", None) == x_type and could_win(problem, tiling):
                yield tiling, planning.planned(H100, scheme, field, problem, tiling)


def compile_kernel(make: Callable, options: tuple) -> None:
    build.cubin(make, H100, *options)


def seconds(calls: list, problem: Problem) -> float:
    replay = Replay(calls, 2 * problem.m * problem.n * problem.k)
    replay()
    return replay.seconds


def timed(case: str, tiling: Tiling, plan: CudaPlan) -> dict:
    (m, n, k, dtype), name = plan.problem[:4], parsed(case)[0]
    x = torch.randn(m, k, device="cuda", dtype=getattr(torch, dtype))
    y, library = x.new_full((m, n), torch.nan), library_of(x)
    operands = Operands(library.view("sweep", "x", x), library.view("sweep", "y", y))

    def call_of(w: tq.QuantizedTensor) -> Callable[[], None]:
        launch = device_launch(w._storage, None, plan, operands)
        return lambda: launch(x.data_ptr(), 0, y.data_ptr(), None, library.workspace(x))

    calls = [call_of(w) for w in cuda_weights.quantized(name, n, k)[:MOST_COPIES]]
    return {
        "case": case,
        "problem": [m, n, k],
        "config": type(tiling.config).__name__,
        "tiling": tiling,
        "seconds": seconds(calls, plan.problem),
        "error": cuda_weights.error_of(y, x, cuda_weights.sample_values(name, k)),
    }


def timed_cublas(problem: Problem) -> dict:
    m, n, k, dtype = problem[:4]
    x = torch.randn(m, k, device="cuda", dtype=getattr(torch, dtype))
    dense = cuda_weights.dense(n, k).to(x.dtype)
    weights = [dense.clone() for _ in range(min(copies(dense.nbytes), MOST_COPIES))]
    calls = [lambda w=w: x @ w.T for w in weights]
    return {"case": f"cuBLAS:{dtype}", "problem": [m, n, k], "seconds": seconds(calls, problem)}


def main(*cases: str) -> None:
    work = [(case, *one) for shape in SHAPES for case in cases for one in candidates(case, shape)]
    with multiprocessing.Pool() as pool:  # before CUDA starts, which a fork would break
        pool.starmap(compile_kernel, {kernel_of(plan) for *_, plan in work}, 1)
    for problem in {plan.problem for *_, plan in work}:
        print(json.dumps(timed_cublas(problem)))
    for one in work:
        print(json.dumps(timed(*one)))


if __name__ == "__main__":
    main(*sys.argv[1:])
