"""The storage of a `Buffer`: a stack of matrices, each with room for more rows."""

import itertools
import weakref

import numpy as np

from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.layout.counting import ceil_div, round_up
from tilequant_kernels.storage.base import BAND_ROWS, Band, Storage, bands

from .layout import panel_fact
from .matrix import HostMatrix


class GrowingStack:
    """Matrix `i` has the first `length` of the `pitch` rows of `whole` from `i * pitch` on.

    Each therefore begins a panel. The other rows hold zeros, or whatever was truncated or refused.
    """

    def __init__(self, scheme: Scheme, matrices: int, capacity: int, columns: int) -> None:
        self.matrices, self.length = matrices, 0
        self.pitch = round_up(max(capacity, 1), BAND_ROWS)
        self.whole = HostMatrix(scheme, matrices * self.pitch, columns, zeroed=True)
        self._views: weakref.WeakSet[LeadingRows] = weakref.WeakSet()
        self._viewed = 0  # no view has more rows than this
        self._latest: LeadingRows | None = None  # kept for the sake of its prepared calls

    known_length = property(lambda self: self.length)  # these differ on a GPU
    capacity = property(lambda self: self.pitch)

    def view(self) -> HostMatrix:
        if self._latest is None or self._latest.height != self.length:
            self._latest, self._viewed = LeadingRows(self), max(self._viewed, self.length)
            self._views.add(self._latest)
        return self._latest

    def truncate(self, length: int) -> None:
        self.length, self._latest = length, None

    def fill(self, source: Storage, length: int) -> None:
        """Take `length` rows for each matrix, from a stack that has just those."""
        for matrix, rows in itertools.product(range(self.matrices), bands(length, source.columns)):
            band = source.read(matrix * length + np.arange(rows.start, rows.stop))
            self.whole.write(matrix * self.pitch + rows.start, band)
        self.whole.finish()
        self.length = length

    def make_room(self, rows: int) -> bool:
        """Whether it had to move: the rows would not fit, or would overwrite some of a view's."""
        old = self.whole
        if self.length + rows > self.pitch:
            self._move(round_up(max(self.length + rows, 2 * self.pitch), BAND_ROWS))
        elif self._viewed > self.length:
            if any(view.height > self.length for view in self._views):
                self._move(self.pitch)
            self._viewed = self.length
        self.whole.row_terms.forget_from(self.length)
        return self.whole is not old

    def _move(self, pitch: int) -> None:
        old = self.whole
        new = HostMatrix(old.scheme, self.matrices * pitch, old.columns, zeroed=True)
        used = ceil_div(self.length, old.isa.nr)
        for source, target in zip(self._panels(old), self._panels(new), strict=True):
            target[:, :used] = source[:, :used]
        new.range_flags = old.range_flags
        for metric, known in list(old.row_terms.known.items()):
            terms = old.row_terms.memory[metric]
            new.row_terms.memory[metric] = np.pad(terms, (0, new.rows - old.rows))
            new.row_terms.known[metric] = min(known, self.length)
        self.whole, self.pitch = new, pitch
        self._views, self._viewed, self._latest = weakref.WeakSet(), 0, None

    def _panels(self, matrix: HostMatrix) -> list[np.ndarray]:
        """Each of its arrays, as [matrices, panels, the rest]."""
        codes, *others = matrix.buffers.values()
        streams = codes[:, : matrix.rows * matrix.packed.steps]
        panels = matrix.rows // max(self.matrices, 1) // matrix.isa.nr
        return [one.reshape(self.matrices, panels, -1) for one in (*streams, *others) if one.size]


class LeadingRows(HostMatrix):
    """The rows that a stack has now, in its own memory."""

    def __init__(self, stack: GrowingStack) -> None:
        self._whole, self.height = stack.whole, stack.length
        vars(self).update(vars(self._whole), prepared_calls={})
        self.rows = stack.matrices * stack.length
        self.gap = stack.pitch - stack.length if stack.matrices > 1 else 0
        self.fact = panel_fact(self.scheme, self.rows, self.columns, self.isa.nr)

    def alias(self) -> Storage:
        """A copy, since gaps suit only this shape, and the stack protects only its own views."""
        return self.gathered(np.arange(self.rows))

    def _stored(self, rows: np.ndarray) -> np.ndarray:
        return rows + rows // max(self.height, 1) * self.gap

    def read(self, rows: np.ndarray) -> Band:
        self.fact.require_rows(rows)
        return self._whole.read(self._stored(rows))

    def gathered(self, rows: np.ndarray) -> Storage:
        self.fact.require_rows(rows)
        return self._whole.gathered(self._stored(rows))

    def pick(self, rows: np.ndarray, out: np.ndarray, stream: int = 0) -> None:
        self._whole.pick(self._stored(rows), out)


def without_gaps(matrix: HostMatrix) -> HostMatrix:
    copy = HostMatrix(matrix.scheme, matrix.rows, matrix.columns)
    for rows in bands(matrix.rows, matrix.columns):
        copy.write(rows.start, matrix.read(np.arange(rows.start, rows.stop)))
    copy.finish()
    return copy
