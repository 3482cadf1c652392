"""Times GPU work by replaying a graph of calls, each on its own copy of the weights."""

import gc
import statistics
import time

import torch

WORKING_SET = 200 << 20  # four times an H100's L2
# In one graph, about a millisecond. Longer ones would meet the power limit.
MOST_MULTIPLY_ADDS = 4e11
MOST_IDLE_BYTES = 16 << 30


def copies(nbytes: int) -> int:
    return max(2, -(-WORKING_SET // nbytes))


class Replay:
    """Calling it replays the graph once, and notes the device's time for each call."""

    def __init__(self, calls: list, multiply_adds: float = 1):
        most = max(2, int(MOST_MULTIPLY_ADDS / multiply_adds))
        self.calls = (calls * max(1, 24 // len(calls)))[:most]
        self.graph, self.times = torch.cuda.CUDAGraph(), []
        self.result = self.calls[0]()
        torch.cuda.synchronize()
        if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > MOST_IDLE_BYTES:
            torch.cuda.empty_cache()  # the pools of older graphs, which a capture cannot free
        # Freeing an older graph would spoil the capture. `torch.cuda.graph` collects all garbage
        # first, which takes longer than the benchmark.
        gc.disable()
        try:
            with torch.cuda.stream(torch.cuda.Stream()):
                self.graph.capture_begin()
                for call in self.calls:
                    call()
                self.graph.capture_end()
        finally:
            gc.enable()

    def __call__(self):
        start, stop = torch.cuda.Event(True), torch.cuda.Event(True)
        self.graph.replay()  # keeps the card busy while the timed replay is queued
        start.record()
        self.graph.replay()
        stop.record()
        stop.synchronize()
        seconds = start.elapsed_time(stop) / 1e3
        self.times.append(seconds / len(self.calls))
        time.sleep(4 * seconds)  # every engine rests twice as long as it works

    @property
    def seconds(self) -> float:
        return statistics.median(self.times)
