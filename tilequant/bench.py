"""`tilequant bench`: speed against NumPy, size and error, on random weights."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from .encoding import quantize
from .facts import fact_for
from .hardware import host, set_num_threads
from .product import matmul

ROWS = (1, 16, 256)
ACTIVATIONS = (None, "int8")
WORKING_SET = 192 << 20  # bytes of weights in rotation, so that they come from memory
MOST_COPIES = 64
SECONDS = 0.25  # for each figure
BLAS_REST = 0.3  # NumPy's threads spin for a while after its last product


def _copies(nbytes: int) -> range:
    return range(min(WORKING_SET // nbytes + 1, MOST_COPIES))


def _seconds(multiply: Callable[[Any], Any], weights: Iterator[Any]) -> float:
    times: list[float] = []
    while sum(times) < SECONDS or len(times) < 3:
        operand, start = next(weights), time.perf_counter()
        multiply(operand)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _error(ours: np.ndarray, exact: np.ndarray) -> str:
    return f"{np.sqrt(np.square(ours - exact).sum() / np.square(exact).sum()):.2%}"


def _measure(
    names: Sequence[str], shape: tuple[int, int], report: Callable[[str], None]
) -> Iterator[list[str]]:
    """The table's rows. `report` hears of each step before it starts."""
    random = np.random.default_rng(0)
    weights = random.standard_normal(shape, np.float32)
    inputs = [random.standard_normal((m, shape[1]), np.float32) for m in ROWS]

    report("timing NumPy")
    exact = inputs[1] @ weights.T
    ring = itertools.cycle([weights.copy().T for _ in _copies(weights.nbytes)])
    baselines = [_seconds(partial(np.matmul, x), ring) for x in inputs]
    milliseconds = [f"{1e3 * seconds:.2f} ms" for seconds in baselines]
    yield ["NumPy", "float32", f"{weights.nbytes / 2**20:.1f}", "", *milliseconds]
    time.sleep(BLAS_REST)

    for name in names:
        report(f"quantizing to {name}")
        w = quantize(weights, name)
        packed = itertools.cycle([w[:].T for _ in _copies(w.nbytes)])
        for activations in ACTIVATIONS:
            label = activations or "float32"
            report(f"compiling and timing {name} with {label} activations")
            error = _error(matmul(inputs[1], w.T, activations=activations), exact)
            times = [_seconds(partial(matmul, x, activations=activations), packed) for x in inputs]
            speeds = [
                f"{theirs / ours:.1f}x" for theirs, ours in zip(baselines, times, strict=True)
            ]
            yield [name, label, f"{w.nbytes / 2**20:.1f}", error, *speeds]


def show_bench(
    console: Console, status: Console, names: Sequence[str], shape: Any, threads: int | None
) -> None:
    """Print the table to `console`, and progress to `status`."""
    if min(shape) < 1:
        raise ValueError(f"bench: N and K must be positive, but got {shape}.")
    names = [fact_for("bench", name, shape).format.name for name in names]
    if threads is not None:
        set_num_threads(threads)
    cpu = host()
    table = Table("format", "x", "MiB", "error", *(f"M = {m}" for m in ROWS), box=box.SIMPLE_HEAD)
    for column in table.columns[2:]:
        column.justify = "right"

    columns = BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
    with Progress(*columns, console=status, transient=True, disable=not status.is_terminal) as bar:
        task = bar.add_task("", total=2 + len(names) * (1 + len(ACTIVATIONS)))

        def report(step: str) -> None:
            bar.update(task, description=step, advance=1)
            if not status.is_terminal:
                status.print(step)

        for row in _measure(names, shape, report):
            table.add_row(*row)

    console.print(f"x @ w.T for w of shape {shape}, on {cpu.isa} with {cpu.processors} threads")
    console.print(table)
    console.print("Speeds are multiples of NumPy's. Errors are the product's, against float32.")
