"""Weights for the GPU's benchmarks: a few rows are quantized, and their tiles repeated."""

import functools
from types import SimpleNamespace

import torch

import tilequant as tq
from graphs import copies
from tilequant.core.facts import BlockQuantFact
from tilequant_kernels.cuda.storage.layout import BLOCK_K, TILE_N
from tilequant_kernels.cuda.storage.matrix import DeviceMatrix

SAMPLE_ROWS = 128


def fits(name: str, k: int) -> bool:
    return not tq.FORMATS[name].layout or k % tq.FORMATS[name].layout.values == 0


@functools.cache
def sample(k: int) -> torch.Tensor:
    random = torch.Generator("cuda").manual_seed(k)
    return torch.randn(SAMPLE_ROWS, k, device="cuda", generator=random) / 16


def dense(n: int, k: int) -> torch.Tensor:
    return sample(k).repeat(n // SAMPLE_ROWS, 1)


@functools.cache
def quantized_sample(name: str, k: int) -> tq.QuantizedTensor:
    return tq.quantize(sample(k), tq.FORMATS[name])


@functools.lru_cache(maxsize=32)
def sample_values(name: str, k: int) -> torch.Tensor:
    return torch.as_tensor(quantized_sample(name, k).dequantize(), device="cuda").double()


def _buffers(matrix: DeviceMatrix) -> list[torch.Tensor]:
    """Each as bytes [places along K, all rows' tiles there]. `storage/layout.py` has the layout."""
    packed, buffers = matrix.packed, matrix.fact.buffers
    sizes = {
        packed.codes: (packed.k_tiles, buffers["codes"].shape[1]),
        packed.scales: (packed.columns // BLOCK_K, buffers["scales"].shape[1]),
        packed.factors: (1, 8 * TILE_N),  # it replaces empty scales, whose address it shares
    }

    def viewed(address: int, depth: int, tile_bytes: int) -> torch.Tensor:
        shape = depth, packed.n_tiles * tile_bytes
        interface = {"shape": shape, "typestr": "|u1", "data": (address, False), "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")

    return [viewed(address, *size) for address, size in sizes.items()]


def _repeated(few: tq.QuantizedTensor, n: int) -> tq.QuantizedTensor:
    source, k = few._storage, few.shape[1]
    matrix = source.like(source.scheme, n, k)
    for target, tiles in zip(_buffers(matrix), _buffers(source), strict=True):
        target.view(len(tiles), n // SAMPLE_ROWS, -1).copy_(tiles[:, None])
    matrix.range_flags, matrix.prescale = source.range_flags, source.prescale
    return tq.QuantizedTensor(BlockQuantFact(few.format, (n, k)), matrix, (0, 1))


@functools.lru_cache(maxsize=24)
def quantized(name: str, n: int, k: int) -> list[tq.QuantizedTensor]:
    """Enough copies to overflow the cache. N and K are multiples of 128."""
    count = copies(int(n * k * tq.FORMATS[name].bits_per_weight / 8))
    return [_repeated(quantized_sample(name, k), n) for _ in range(count)]


def error_of(result: torch.Tensor, x: torch.Tensor, rows: torch.Tensor) -> float:
    """Of `result` as `x @ w.T`, where `w` repeats `rows`. It covers every element."""
    exact = (x.double() @ rows.double().T)[:, None]
    wrong = result.reshape(len(x), -1, SAMPLE_ROWS) - exact.float()
    return float(wrong.norm() / exact.norm()) / wrong.shape[1] ** 0.5
