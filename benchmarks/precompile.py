"""Compiles the kernels of test_cuda_matmul.py on every core: 30 minutes' work for one of them.

    python benchmarks/precompile.py

`report.py cuda` runs it first.
"""

import contextlib
import itertools
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch

import cuda_shapes
import cuda_weights
import humming_peer
import test_cuda_matmul as suite
import tilequant as tq
from tilequant.ops import dispatch
from tilequant_kernels.cpu.storage.matrix import HostMatrix
from tilequant_kernels.cuda.gemm import planning
from tilequant_kernels.cuda.gemm.launch import kernel_of
from tilequant_kernels.cuda.runtime import build
from tilequant_kernels.layout.target import Device
from tilequant_kernels.planning.problem import Problem


def products() -> Iterator[tuple[str, Problem, dispatch.Options, str | None]]:
    """Each one's format, problem, options and variant."""
    for (dtype, engines), (n, k) in itertools.product(suite.OURS.items(), suite.SHAPES):
        rows = dict(zip(cuda_shapes.BANDS, cuda_shapes.rows_for((n, k)), strict=True))
        for engine, band in itertools.product(engines, rows):
            name, variant = (*engine.split(), None)[:2]
            options = dispatch.Options(variant if variant in dispatch.ACTIVATIONS else None)
            if cuda_weights.fits(name, k) and suite.is_raced(engine, band):
                yield name, Problem(rows[band], n, k, dtype), options, variant
    for (name, decode), m in itertools.product(suite.STRATEGIES, suite.STRATEGY_ROWS):
        yield name, Problem(m, 14336, 4096, "float16"), dispatch.Options(decode=decode), None


def cubins(gpu: Device) -> set[tuple]:
    """The arguments of `build.cubin` for each planned product."""
    found = set()
    for name, problem, options, variant in products():
        format = tq.FORMATS[name]
        empty = HostMatrix(format.scheme, 0, problem.k)
        wgmma = None if variant == "mma.sync" else planning.WGMMA_CAPABILITY
        planning.plan_product.cache_clear()
        with mock.patch.object(planning, "WGMMA_CAPABILITY", wgmma):
            make, arguments = kernel_of(dispatch.plan("", gpu, format, empty, problem, options))
        found.add((make, gpu, *arguments))
    return found


def compile_humming(shape: tuple[int, int]) -> None:
    with contextlib.suppress(pytest.skip.Exception):
        dense = torch.randn(shape, device="cuda")
        layers = humming_peer.layers("int4", dense, torch.float16, 1)
        for m in cuda_shapes.rows_for(shape):
            humming_peer.calls(layers, dense.new_ones(m, shape[1], dtype=torch.float16))[0]()


def compile_encoder(name: str) -> None:
    cuda_weights.sample_values(name, 1024)


def jobs() -> Iterator[tuple]:
    """The longest first."""
    yield from ((compile_humming, shape) for shape in suite.SHAPES)
    yield from ((compile_encoder, name) for name in (*suite.FOUR_BITS, *suite.WIDER))
    yield from ((build.cubin, *arguments) for arguments in cubins(tq.devices()[1]))


def main() -> None:
    with ProcessPoolExecutor(tq.get_num_threads(), multiprocessing.get_context("spawn")) as pool:
        for job in [pool.submit(*job) for job in jobs()]:
            job.result()


if __name__ == "__main__":
    main()
