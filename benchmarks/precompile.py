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

import numpy as np
import pytest
import torch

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


def cubins(gpu: Device) -> set[tuple]:
    """The arguments of `build.cubin` for each planned product."""
    engines = [(*engine.split(), None)[:2] for engine in suite.OURS] + suite.STRATEGIES
    found = set()
    for (name, variant), (n, k), m, dtype in itertools.product(
        engines, suite.SHAPES, suite.ROWS, suite.DTYPES
    ):
        format, is_decode = suite.FORMATS[name], (name, variant) in suite.STRATEGIES
        if not suite.fits(name, k) or (is_decode and m not in suite.STRATEGY_ROWS):
            continue
        empty = HostMatrix(format.scheme, 0, k)
        activations = variant if variant in dispatch.ACTIVATIONS else None
        options = dispatch.Options(activations, variant if is_decode else None)
        wgmma = None if variant == "mma.sync" else planning.WGMMA_CAPABILITY
        with mock.patch.object(planning, "WGMMA_CAPABILITY", wgmma):
            plan = dispatch.plan("", gpu, format, empty, Problem(m, n, k, dtype), options)
        make, arguments = kernel_of(plan)
        found.add((make, gpu, *arguments))
    return found


def compile_humming(name: str, shape: tuple[int, int], dtype: str) -> None:
    with contextlib.suppress(pytest.skip.Exception):
        dense, kind = torch.randn(shape, device="cuda"), getattr(torch, dtype)
        layers = humming_peer.layers(name, dense, kind, 1)
        for m in suite.ROWS:
            humming_peer.calls(layers, dense.new_ones(m, shape[1], dtype=kind))[0]()


def compile_encoder(name: str) -> None:
    tq.quantize(torch.randn(64, 4096, device="cuda"), suite.FORMATS[name])[np.arange(32)]


def jobs() -> Iterator[tuple]:
    """The longest first."""
    for case in itertools.product(humming_peer.CONFIGS, suite.SHAPES, suite.DTYPES):
        yield compile_humming, *case
    yield from ((compile_encoder, name) for name in {engine.split()[0] for engine in suite.OURS})
    yield from ((build.cubin, *arguments) for arguments in cubins(tq.devices()[1]))


def main() -> None:
    with ProcessPoolExecutor(tq.get_num_threads(), multiprocessing.get_context("spawn")) as pool:
        for job in [pool.submit(*job) for job in jobs()]:
            job.result()


if __name__ == "__main__":
    main()
