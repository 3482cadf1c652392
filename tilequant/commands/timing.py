"""Times products whose weights come from memory, not from a cache."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

WORKING_SET = 192 << 20  # bytes of weights in rotation
MOST_COPIES = 64
SECONDS = 0.25  # for each figure


def copies(nbytes: int) -> range:
    return range(min(WORKING_SET // nbytes + 1, MOST_COPIES))


def seconds(multiply: Callable[[Any], Any], weights: Iterator[Any]) -> float:
    multiply(next(weights))  # it may have to compile
    times: list[float] = []
    while sum(times) < SECONDS or len(times) < 3:
        operand, start = next(weights), time.perf_counter()
        multiply(operand)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def rest_after_blas() -> None:
    """NumPy's threads spin for a while after its last product."""
    time.sleep(0.3)
