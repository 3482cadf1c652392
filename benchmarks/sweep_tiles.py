"""Times every tiling of the wgmma kernel beside the planner's choice. It needs a Hopper GPU.

    python benchmarks/sweep_tiles.py [FORMAT] > times.csv

The constants of the model in `cuda/planning.py` are a least-squares fit to these times.
"""

import functools
import itertools
import sys

import torch

import tilequant as tq
from conftest import SHAPES
from graphs import Replay, copies
from tilequant.gpu_arrays import library_of
from tilequant_kernels.cuda import planning


def main(name: str = "int4") -> None:
    print("n,k,m,tokens,teams,resident,splits,is_chosen,microseconds")
    for (n, k), m in itertools.product(SHAPES, (32, 64, 128, 256, 512, 4096)):
        w = tq.quantize(torch.randn(n, k, device="cuda"), name)
        weights = [w[:] for _ in range(copies(w.nbytes))]
        x, y = torch.randn(m, k, device="cuda").half(), torch.empty(m, n, device="cuda").half()
        chosen = tq.explain(x, w.T)
        for tiling in planning.many_rows_tilings(chosen.scheme, chosen.problem):
            plan = planning.planned(
                chosen.device, chosen.scheme, chosen.field, chosen.problem, tiling
            )
            replay = Replay(
                [functools.partial(run, w._storage.bind(plan), x, y) for w in weights], m
            )
            for _ in range(3):
                replay()
            shape, splits = tiling[:2]
            row = (
                n,
                k,
                m,
                shape.tokens,
                shape.teams,
                shape.resident,
                splits,
                tiling == chosen.tuning,
            )
            print(*row, f"{1e6 * replay.seconds:.2f}", sep=",")


def run(product, x: torch.Tensor, y: torch.Tensor) -> None:
    library = library_of(x)
    product(
        library.view("sweep", "x", x), None, library.view("sweep", "y", y), library.workspace(x)
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
