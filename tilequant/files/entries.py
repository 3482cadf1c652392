"""What a file holds under a name. An entry is cheap: its bytes are read only when it is used."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilequant.core.facts import BlockQuantFact
from tilequant.interop import host_arrays
from tilequant.tensor import QuantizedTensor, assemble
from tilequant_kernels.storage.base import Band, bands


class Packed(NamedTuple):
    """A quantized tensor that gives its flat rows a band at a time, so that files can stream.

    axes   those of a transposed view
    order  if the columns were sorted into their blocks, the true place of each
    """

    fact: BlockQuantFact
    band_of: Callable[[slice], Band]
    axes: tuple[int, ...] | None = None
    order: np.ndarray | None = None

    @staticmethod
    def of(tensor: QuantizedTensor) -> "Packed":
        axes = None if tensor._axes == tuple(range(tensor.ndim)) else tensor._axes
        return Packed(tensor.fact, tensor._read, axes, tensor._order)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.fact.shape[axis] for axis in self.axes or range(len(self.fact.shape)))

    @property
    def nbytes(self) -> int:
        return self.fact.nbytes

    def transposed(self) -> "Packed":
        """A view with the last two axes swapped."""
        *stack, rows, columns = self.axes or range(len(self.fact.shape))
        axes = *stack, columns, rows
        return self._replace(axes=None if list(axes) == sorted(axes) else axes)

    def bands(self) -> Iterator[tuple[slice, Band]]:
        return ((rows, self.band_of(rows)) for rows in bands(self.fact.m, self.fact.k))

    def tensor(self, device: str = "cpu") -> QuantizedTensor:
        return assemble(self.fact, device, self.band_of, self.axes, self.order)


class Opaque(NamedTuple):
    """A tensor of a type that has no decoder here. It can be copied to the same kind of file.

    `data` is None if not even the type's size is known.
    """

    container: str
    type: str
    shape: tuple[int, ...]
    data: np.ndarray | None

    @property
    def nbytes(self) -> int:
        return 0 if self.data is None else self.data.nbytes

    def refusal(self) -> ValueError:
        return ValueError(f"its type, {self.type}, is not one that tilequant reads.")

    def bytes_for(self, container: str) -> np.ndarray:
        if self.data is None or container != self.container:
            raise self.refusal()
        return self.data


Entry = np.ndarray | Packed | Opaque
Maker = Callable[[], Entry]


def entry_of(tensor: Any) -> Entry:
    if isinstance(tensor, QuantizedTensor):
        return Packed.of(tensor)
    return host_arrays.as_numpy(
        "save", "it", tensor.cpu() if host_arrays.is_torch(tensor) else tensor
    )


def type_name(entry: Entry) -> str:
    if isinstance(entry, np.ndarray):
        return entry.dtype.name
    return entry.type if isinstance(entry, Opaque) else entry.fact.format.name


def quoted(text: object) -> str:
    """For messages: short, and with no control characters."""
    shown = repr(text)
    return shown if len(shown) <= 120 else f"{shown[:120]}..."


def listed(names: Sequence[str], most: int = 8) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(quoted, names[:most])) + more


@contextlib.contextmanager
def blaming(culprit: object) -> Iterator[None]:
    """Says whose fault a refusal is."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{culprit}: {error}") from None
    except TypeError as error:
        raise TypeError(f"{culprit}: {error}") from None
