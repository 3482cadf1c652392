"""Times CPU engines in alternating turns, so that a machine's moods reach them all alike."""

import collections
import functools
import itertools
import os
import statistics
import time
from collections.abc import Callable

import ceilings

Turn = list[Callable[[], object]]  # calls that each have their own copy of the weights
SHORTEST_RACE, SHORTEST_TRACK = 0.5, 0.1  # seconds
_LEVEL3_CACHE_SIZE = 194  # glibc's name for `sysconf`, which Python does not list


@functools.cache
def _sweep() -> ceilings.Ceiling:
    return ceilings.reading(max(256 << 20, 4 * os.sysconf(_LEVEL3_CACHE_SIZE)))


def wait_for_quiet() -> None:
    """Until the last engine's threads stop spinning."""
    for _ in range(200):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return


def seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def track(benchmark, calls: Turn) -> None:
    """Gives pytest-benchmark the time of one call, which `--benchmark-compare` can follow."""
    wait_for_quiet()
    ring = itertools.cycle(calls)
    rounds = max(3, round(SHORTEST_TRACK / seconds_of(next(ring))))
    benchmark.pedantic(lambda: next(ring)(), rounds=rounds)


class Race:
    """In each round every engine has a turn, after a long read has emptied the caches."""

    def __init__(self, turns: dict[str, Turn]) -> None:
        self.turns, self._times = turns, collections.defaultdict(list)
        self._sweeps: list[float] = []

    def run(self, rounds: int) -> None:
        """Short rounds are the noisiest, so they go on until the race has lasted a while."""
        end = time.perf_counter() + SHORTEST_RACE
        while (rounds := rounds - 1) >= 0 or time.perf_counter() < end:
            for engine, calls in self.turns.items():
                self._times[engine].append(self._turn(calls))

    def _turn(self, calls: Turn) -> float:
        wait_for_quiet()
        self._sweeps.append(seconds_of(_sweep()))
        time.sleep(0.002)  # our threads did the reading, and must be as asleep as any other's
        times = [seconds_of(call) for call in calls]
        return statistics.median(times[1:] or times)  # the first call wakes the threads

    @property
    def seconds(self) -> dict[str, float]:
        """Of each engine's best turn."""
        return {engine: min(times) for engine, times in self._times.items()}

    @property
    def bytes_per_second(self) -> float:
        """Of the fastest read between the turns."""
        return _sweep().amount / min(self._sweeps)
