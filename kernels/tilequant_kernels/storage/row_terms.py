"""What searches keep of the norms of a matrix's rows."""

from typing import Any


class RowTerms:
    """For each metric that has been used: a float32 for each of `capacity` rows, on their device.

    The first `known[metric]` are computed. All the views of a buffer share one of these, so a
    search computes only those of the rows that were appended since the last.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.memory: dict[int, Any] = {}
        self.known: dict[int, int] = {}

    def forget_from(self, row: int) -> None:
        """Call this before that row or any later one is overwritten."""
        for metric, known in list(self.known.items()):
            self.known[metric] = min(known, row)
