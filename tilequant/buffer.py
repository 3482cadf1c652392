"""`Buffer`: quantized rows that grow in place."""

import operator
from typing import Any

from .core.buffer_base import BufferBase
from .core.facts import BlockQuantFact
from .interop.operand import Operand
from .ops import appending
from .tensor import QuantizedTensor


class Buffer(BufferBase):
    """Empty room of shape (..., capacity, K), for a key-value cache or an index of embeddings.

    `len()` counts the rows so far. When it is full, it doubles on the CPU. On a GPU it refuses
    more, and keeps its length there, so that a graph can append. Its format must have no scale
    that spans rows.

    >>> keys = tq.Buffer("q8_0", (8, 4096, 128))
    >>> keys.append(np.ones((8, 5, 128)))
    >>> keys.truncate(3)
    >>> len(keys), keys.tensor
    (3, QuantizedTensor(q8_0, shape=(8, 3, 128), 8.5 bits per weight, device='cpu'))
    """

    def append(self, x: Any) -> None:
        """Add floats of shape (..., rows, K), as the bytes that `quantize` gives them."""
        rows = Operand("append", "x", x)
        with self._lock:
            (appending.on_cpu if self.device == "cpu" else appending.on_gpu)(self, rows)

    def truncate(self, n: int) -> None:
        """Keep the first `n` rows."""
        if isinstance(n, bool) or not hasattr(n, "__index__"):
            raise TypeError(f"truncate: needs an integer, but got {n!r}.")
        with self._lock:
            length = len(self)
            if not 0 <= operator.index(n) <= length:
                raise ValueError(f"truncate: can keep 0 to {length} rows, but got {n}.")
            self._stack.truncate(operator.index(n))

    @property
    def tensor(self) -> QuantizedTensor:
        """The rows so far. Nothing is copied, and nothing done to the buffer later changes it."""
        with self._lock:
            rows = self._stack.view()
            fact = BlockQuantFact(self._format, self._shape_with(self._stack.known_length))
            return QuantizedTensor(fact, rows, tuple(range(len(fact.shape))))

    def __reduce__(self) -> tuple[Any, ...]:
        return restore_buffer, (self.tensor, self._stack.capacity)


def restore_buffer(rows: QuantizedTensor, capacity: int) -> Buffer:
    """What unpickling calls. Pickles know it as `tilequant.pickling.restore_buffer`."""
    *outer, length, columns = rows.shape
    buffer = Buffer(rows.format, (*outer, max(length, capacity), columns), device=rows.device)
    appending.encoded(buffer, rows._storage, length)
    return buffer
