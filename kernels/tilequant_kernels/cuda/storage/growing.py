"""The storage of a `Buffer` on a GPU: a stack of matrices, each with room for more rows.

It never moves, and its length is kept on the device, so that a graph can append to it.
"""

import warnings
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.cuda.runtime.current import runtime
from tilequant_kernels.jit.params import Address
from tilequant_kernels.layout.counting import round_up
from tilequant_kernels.layout.target import Device
from tilequant_kernels.planning.attention import ONE_BITS
from tilequant_kernels.storage.base import BAND_ROWS, RangeFlags
from tilequant_kernels.storage.conv_weights import StorageHandle

from .layout import PackedWeights, rows_of, tile_fact
from .matrix import DeviceMatrix, is_extreme

# The driver queues about this many launches before it blocks. Past that, the kernels' own check
# still gives NaN and a warning.
_QUEUED_REPLAYS = 1024


class State(NamedTuple):
    """What kernels keep of a stack, as uint32 in device memory.

    overflowed  whether an append found no room, and so added nothing
    arrivals    the thread blocks of a running append that have read the length
    refused     zero, or the capacity less the position of the first row that is not held
    bound_bits  of a float32 bound on every weight that was ever written
    """

    length: int = 0
    overflowed: int = 0
    arrivals: int = 0
    refused: int = 0
    bound_bits: int = 0


LENGTH, OVERFLOWED, ARRIVALS, REFUSED, BOUND = range(0, 4 * len(State._fields), 4)


class Stack(NamedTuple):
    """A stack as kernels see it. Matrix `i` starts at row `i * pitch`.

    A tensor has no `state`, and all its `capacity` rows are in use.
    """

    weights: PackedWeights
    pitch: int
    capacity: int
    state: Address = 0


class DeviceStack:
    """`known_length` is the host's count. Once a graph can append, only the device's is true."""

    def __init__(
        self, scheme: Scheme, matrices: int, capacity: int, columns: int, gpu: Device
    ) -> None:
        self.matrices, self.capacity, self.pitch = matrices, capacity, round_up(capacity, BAND_ROWS)
        self.known_length, self._rows_in_graphs = 0, 0
        self._appended = 0  # rows since the host last waited, which may not have arrived yet
        self.whole = DeviceMatrix(scheme, matrices * self.pitch, columns, gpu, zeroed=True)
        self._context = runtime.using(gpu.name)
        with self._context:
            self._state = runtime.allocate(4 * len(State._fields))
            runtime.synchronize()
        self.params = Stack(self.whole.packed, self.pitch, capacity, self._state.address)
        self._views: weakref.WeakKeyDictionary[StorageHandle, int] = weakref.WeakKeyDictionary()
        self._latest: StorageHandle | None = None  # kept for the sake of its prepared calls

    @property
    def length(self) -> int:
        return self.settled().length if self._rows_in_graphs else self.known_length

    def ample_length(self, positions: int) -> int | None:
        """A recent length, if even every replay that may still be queued would leave room.

        Waiting for the true one at each layer would make a prompt take half as long again.
        """
        if not self._rows_in_graphs:
            return self.known_length if self.known_length + positions <= self.capacity else None
        runtime.peek(self._state.address, words := np.zeros(2, np.uint32))
        length, overflowed = words.tolist()
        pending = self._appended + _QUEUED_REPLAYS * self._rows_in_graphs
        return None if overflowed or length + pending + positions > self.capacity else length

    def note_append(self, positions: int, is_capturing: bool) -> None:
        if is_capturing:
            self._rows_in_graphs += positions
        else:
            self.known_length += positions
            self._appended += positions

    def settled(self) -> State:
        """It waits for every stream, since a graph may be replayed on any."""
        words = np.zeros(len(State._fields), np.uint32)
        with self._context:
            runtime.synchronize_all()
            runtime.download(self._state.address, words)
        state = State(*words.tolist())
        self.known_length, self._appended = state.length, 0
        if state.overflowed:
            self.restore(state := state._replace(overflowed=0))
            warnings.warn(
                f"A graph appended to a Buffer that had no room beyond its {self.capacity} rows. "
                "Those rows were dropped, and attention gave NaN.",
                stacklevel=2,
            )
        return state

    def restore(self, state: State) -> None:
        with self._context:
            runtime.upload(np.array(state, np.uint32), self._state.address)
            runtime.synchronize()
        self.known_length = state.length

    def require_sound(self, op: str, state: State) -> None:
        if state.refused:
            row = self.capacity - state.refused
            raise ValueError(
                f"{op}: row {row} of the buffer was appended with a value that is not finite, or "
                f"is too large for its format. Use truncate({row})."
            )

    def truncate(self, length: int) -> None:
        """A view that has rows beyond `length` takes a copy, since appends will overwrite them."""
        state, self._latest = self.settled(), None
        for view in [view for view, height in self._views.items() if height > length]:
            view.replace(view.storage.gathered(np.arange(view.storage.rows)))
            del self._views[view]
        self.whole.row_terms.forget_from(length)
        refused = state.refused * (self.capacity - state.refused < length)
        self.restore(state._replace(length=length, refused=refused) if length else State())

    def view(self) -> StorageHandle:
        self.require_sound("tensor", state := self.settled())
        if self._latest is None or self._views[self._latest] != state.length:
            extreme = is_extreme(np.uint32(state.bound_bits).view(np.float32))
            flags = RangeFlags(extreme=extreme, has_spare_rows=True)
            self._latest = StorageHandle(
                LeadingRows(self.whole, self.matrices, state.length, flags)
            )
            self._views[self._latest] = state.length
        return self._latest


class LeadingRows(DeviceMatrix):
    """The first `height` rows of each matrix of a stack, in its own memory."""

    def __init__(self, whole: DeviceMatrix, matrices: int, height: int, flags: RangeFlags) -> None:
        vars(self).update(vars(whole), prepared_calls={}, range_flags=flags)
        self._matrices, self.height = matrices, height
        self.rows = matrices * height
        self.gap = whole.rows // matrices - height if matrices > 1 else 0
        self.fact = tile_fact(self.scheme, self.rows, self.columns)
        self.packed, self.prescale = whole.packed._replace(rows=self.rows), ONE_BITS

    def alias(self) -> DeviceMatrix:
        """A copy, since gaps suit only this shape, and the stack protects only its own views."""
        return self.gathered(np.arange(self.rows))

    def _stored(self, rows: np.ndarray) -> np.ndarray:
        return rows + rows // max(self.height, 1) * self.gap

    def _runs(self) -> Iterator[PackedWeights]:
        for matrix in range(self._matrices):
            yield rows_of(self.packed, self.scheme, matrix * (self.height + self.gap), self.height)
