"""A product over blocks of a matrix's rows, on a Dask cluster.

    python examples/dask_row_blocks.py

Each block is sent to a worker once, packed, and stays there for every later product.
"""

import operator
import pickle

import numpy as np
from distributed import Client, Future, LocalCluster

import tilequant as tq

N, K, BLOCK_ROWS = 2000, 1024, 512


def product(client: Client, x: np.ndarray, blocks: list[Future]) -> np.ndarray:
    (shared,) = client.scatter([x], broadcast=True)
    columns = [client.submit(operator.matmul, shared, block) for block in blocks]
    return np.concatenate(client.gather(columns), axis=-1)


def main() -> None:
    random = np.random.default_rng(0)
    w = tq.quantize(random.standard_normal((N, K)), "q4_0")
    cluster = LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    )
    with cluster, Client(cluster) as client:
        client.run(tq.set_num_threads, 1)  # Dask shares out the cores
        blocks = client.scatter([w[at : at + BLOCK_ROWS].T for at in range(0, N, BLOCK_ROWS)])
        for m in 1, 64:
            x = random.standard_normal((m, K), np.float32)
            exact = x @ w.dequantize(np.float64).T
            error = np.linalg.norm(product(client, x, blocks) - exact) / np.linalg.norm(exact)
            print(f"M = {m}: relative error {error:.1e}")
    print(f"Weights travel at {8 * len(pickle.dumps(w)) / (N * K):.2f} bits each")


if __name__ == "__main__":
    main()
