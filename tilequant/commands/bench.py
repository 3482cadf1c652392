"""`tilequant bench`: speed against NumPy, size and error, on random weights."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilequant.core.facts import fact_for
from tilequant.core.hardware import host
from tilequant.create.quantize import quantize, recipe_for
from tilequant.ops.matmul import matmul
from tilequant.progress import progress

from .output import print_json, print_table
from .timing import copies, rest_after_blas, seconds

ROWS = (1, 16, 256)
ACTIVATIONS = (None, "int8")


def _measure(
    names: Sequence[str], shape: tuple[int, int], begin: Callable[[str], None]
) -> Iterator[dict[str, Any]]:
    """NumPy's result, and then ours. `seconds` has a time for each of `ROWS`."""
    random = np.random.default_rng(0)
    weights = random.standard_normal(shape, np.float32)
    inputs = [random.standard_normal((m, shape[1]), np.float32) for m in ROWS]

    begin("timing NumPy")
    exact = inputs[1] @ weights.T
    ring = itertools.cycle([weights.copy().T for _ in copies(weights.nbytes)])
    times = [seconds(partial(np.matmul, x), ring) for x in inputs]
    yield {"format": "NumPy", "x": "float32", "nbytes": weights.nbytes, "seconds": times}
    rest_after_blas()

    for name in names:
        begin(f"quantizing to {name}")
        w = quantize(weights, name)
        packed = itertools.cycle([w[:].T for _ in copies(w.nbytes)])
        for activations in ACTIVATIONS:
            label = activations or "float32"
            begin(f"compiling and timing {name} with {label} activations")
            misses = matmul(inputs[1], w.T, activations=activations) - exact
            error = float(np.sqrt(np.square(misses).sum() / np.square(exact).sum()))
            times = [seconds(partial(matmul, x, activations=activations), packed) for x in inputs]
            yield {"format": name, "x": label, "nbytes": w.nbytes, "error": error, "seconds": times}


def show_bench(names: Sequence[str], shape: Any, as_json: bool) -> None:
    if min(shape) < 1:
        raise ValueError(f"bench: N and K must be positive, but got {shape}.")
    formats = [fact_for("bench", name, shape).format for name in names]
    for format in formats:
        recipe_for(format, None)
    names, cpu = [format.name for format in formats], host()
    with progress(1 + len(names) * (1 + len(ACTIVATIONS)), is_logged=True) as begin:
        results = list(_measure(names, shape, begin))
    if as_json:
        setting = {"shape": shape, "isa": cpu.isa, "threads": cpu.processors, "m": ROWS}
        print_json({**setting, "results": results})
        return

    def row(result: dict[str, Any]) -> list[str]:
        start = [result["format"], result["x"], f"{result['nbytes'] / 2**20:.1f}"]
        if "error" not in result:
            return [*start, "", *(f"{1e3 * time:.2f} ms" for time in result["seconds"])]
        speeds = np.divide(results[0]["seconds"], result["seconds"])
        return [*start, f"{result['error']:.2%}", *(f"{speed:.1f}x" for speed in speeds)]

    print(f"x @ w.T for w of shape {shape}, on {cpu.isa} with {cpu.processors} threads\n")
    heads = "format", "x", "MiB", "error", *(f"M = {m}" for m in ROWS)
    print_table(heads, [row(result) for result in results], words=2)
    print("\nSpeeds are multiples of NumPy's. Errors are the product's, against float32.")
