"""One layer's weights, sharded over two processes with torch.distributed, along N and along K.

    python examples/sharded_torch.py

Shards are cut without rounding, and they travel packed, as their pickles.
"""

import os
import pickle
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

import tilequant as tq

RANKS, N, K = 2, 512, 1024


def my_shard(shards: list[tq.QuantizedTensor] | None) -> tq.QuantizedTensor:
    dist.scatter_object_list(received := [None], shards, src=0)
    return received[0]


def along_n(x: torch.Tensor, w: tq.QuantizedTensor | None) -> torch.Tensor:
    """Each rank has some rows of the weights, and so makes some columns of the result."""
    height = N // RANKS
    shard = my_shard(None if w is None else [w[at : at + height] for at in range(0, N, height)])
    columns = [torch.empty(len(x), height) for _ in range(RANKS)]
    dist.all_gather(columns, x @ shard.T)
    return torch.cat(columns, dim=1)


def along_k(x: torch.Tensor, w: tq.QuantizedTensor | None) -> torch.Tensor:
    """Each rank has some whole blocks of every row, and so makes a part of every sum."""
    width = K // RANKS
    shard = my_shard(None if w is None else [w[:, at : at + width] for at in range(0, K, width)])
    dist.all_reduce(sums := x.split(width, dim=1)[dist.get_rank()] @ shard.T)
    return sums


def work(rank: int, meeting_place: str) -> None:
    dist.init_process_group("gloo", meeting_place, world_size=RANKS, rank=rank)
    tq.set_num_threads(max(1, tq.get_num_threads() // RANKS))
    torch.manual_seed(0)
    x, w = torch.randn(8, K), None if rank else tq.quantize(torch.randn(N, K), "q4_0")
    for product in along_n, along_k:
        y = product(x, w)
        if w is not None:
            exact = x.double() @ torch.from_numpy(w.dequantize("float64")).T
            print(f"{product.__name__}: relative error {(y - exact).norm() / exact.norm():.1e}")
    if w is not None:
        print(f"Weights travel at {8 * len(pickle.dumps(w)) / (N * K):.2f} bits each")
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(work, (Path(folder, "ranks").as_uri(),), nprocs=RANKS)
