"""A kernel of your own over packed weights, written once for the CPU and the GPU.

    python examples/numba_distances.py

It finds the nearest of many quantized vectors by the L1 distance, which no product gives.
"""

import numba
import numpy as np

import tilequant as tq
from tilequant import jit

N, K, THREADS = 20_000, 96, 128


@numba.njit
def l1_distance(w, i, query):
    """Both kernels call this, and Numba compiles it for the device of each."""
    total = np.float32(0)
    for j in range(w.shape[1]):
        total += abs(jit.value(w, i, j) - query[j])
    return total


@numba.njit(parallel=True)
def on_cpu(w, query):
    distances = np.empty(len(w), np.float32)
    for i in numba.prange(len(w)):
        distances[i] = l1_distance(w, i, query)
    return distances


def on_gpu(w, query):
    from numba import cuda

    @cuda.jit
    def kernel(w, query, distances):
        i = cuda.grid(1)
        if i < len(w):
            distances[i] = l1_distance(w, i, query)

    distances = cuda.device_array(len(w), np.float32)
    kernel[-(-len(w) // THREADS), THREADS](w, cuda.to_device(query), distances)
    return distances.copy_to_host()


def main() -> None:
    random = np.random.default_rng(0)
    vectors = random.standard_normal((N, K), np.float32)
    w, query = tq.quantize(vectors, "q4_0"), vectors[1234]
    exact = abs(w.dequantize(np.float64) - query).sum(axis=1)
    # The CUDA simulator would compile `l1_distance` for the CPU.
    for device in tq.devices()[: 1 if numba.config.ENABLE_CUDASIM else 2]:
        distances = (on_cpu if device.name == "cpu" else on_gpu)(w.to(device), query)
        error = np.linalg.norm(distances - exact) / np.linalg.norm(exact)
        print(f"{device.name}: row {distances.argmin()} is nearest, relative error {error:.1e}")


if __name__ == "__main__":
    main()
