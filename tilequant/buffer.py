"""`Buffer`: quantized rows that grow in place."""

import operator
from typing import Any

from tilequant_kernels.cpu.runtime import thread_count
from tilequant_kernels.jit.compiler_thread import imported

from .core.buffer_base import BufferBase
from .core.facts import BlockQuantFact
from .interop.operand import Operand
from .ops import heads
from .ops.call import keep
from .tensor import QuantizedTensor


class Buffer(BufferBase):
    """Empty room of shape (..., capacity, K), for a key-value cache or an index of embeddings.

    `len()` counts the rows so far. When it is full, it doubles. It is kept only on the CPU, and
    its format must have no scale that spans rows.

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
            stack = self._stack
            if (known := stack.whole.prepared_calls.get(rows.layout)) is None:
                known = *heads.new_rows("append", self, rows), None
            new, layout, launch = known
            if not rows.data.size:
                stack.length += new.positions
                return
            if stack.make_room(new.positions) or launch is None:
                kernels = imported("tilequant_kernels.cpu.attention.append")
                launch = kernels.Append(stack, self._format.recipe, new)
                keep(stack.whole, rows.layout, (new, layout, launch))
            if not launch.run(stack.whole, stack.length, layout.array_of(rows), thread_count.count):
                raise heads.not_held("append", self, rows)
            stack.length += new.positions

    def truncate(self, n: int) -> None:
        """Keep the first `n` rows."""
        if isinstance(n, bool) or not hasattr(n, "__index__"):
            raise TypeError(f"truncate: needs an integer, but got {n!r}.")
        with self._lock:
            if not 0 <= operator.index(n) <= len(self):
                raise ValueError(f"truncate: can keep 0 to {len(self)} rows, but got {n}.")
            self._stack.truncate(operator.index(n))

    @property
    def tensor(self) -> QuantizedTensor:
        """The rows so far. Nothing is copied, and nothing done to the buffer later changes it."""
        with self._lock:
            fact = BlockQuantFact(self._format, self._shape_with(len(self)))
            return QuantizedTensor(fact, self._stack.view(), tuple(range(len(fact.shape))))

    def __reduce__(self) -> tuple[Any, ...]:
        return restore_buffer, (self.tensor, self._stack.pitch)


def restore_buffer(rows: QuantizedTensor, capacity: int) -> Buffer:
    """What unpickling calls. Pickles know it as `tilequant.pickling.restore_buffer`."""
    *outer, length, columns = rows.shape
    buffer = Buffer(rows.format, (*outer, max(length, capacity), columns))
    buffer._stack.fill(rows._storage, length)
    return buffer
