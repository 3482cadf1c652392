"""Times GPU work by replaying a graph of calls, each on its own copy of the weights."""

import gc
import statistics
import time

import torch

WORKING_SET = 200 << 20  # four times an H100's L2


def copies(nbytes: int) -> int:
    return min(max(2, -(-WORKING_SET // nbytes)), 64)


class Replay:
    """Calling it replays the graph once, and notes the device's time for each call."""

    def __init__(self, calls: list, m: int):
        # Long products would meet the power limit, and are not limited by memory anyway.
        self.calls = (calls * 4)[:4] if m > 256 else calls * max(1, 24 // len(calls))
        self.graph, self.times = torch.cuda.CUDAGraph(), []
        self.result = self.calls[0]()
        torch.cuda.synchronize()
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
