"""What a quantized tensor holds. The operations build on this, and `QuantizedTensor` on them."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tilequant.interop import host_arrays
from tilequant_kernels.jit.float_mode import in_default_mode
from tilequant_kernels.storage.base import Band, Storage, bands
from tilequant_kernels.storage.conv_weights import StorageHandle

from . import hardware
from .buffer_base import advice_for
from .facts import BlockQuantFact
from .format import Format
from .raw_rows import RawRows

BandReader = Callable[[slice], Band]  # gives the band that holds some flat rows


class TensorBase:
    """A view of packed weights: a fact, the storage that all views share, and an order of axes."""

    def __init__(
        self, fact: BlockQuantFact, storage: Storage | StorageHandle, axes: tuple[int, ...]
    ) -> None:
        """`axes` gives, for each axis of this view, its axis in `fact.shape`."""
        if not isinstance(storage, StorageHandle):
            if not isinstance(storage, Storage):
                raise TypeError("Make a QuantizedTensor with quantize, frombuffer or from_parts.")
            storage = StorageHandle(storage)
        self._fact, self._handle, self._axes = fact, storage, axes

    @property
    def shape(self) -> tuple[int, ...]:
        """The extents, in values."""
        return tuple([self._fact.shape[axis] for axis in self._axes])

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._axes)

    @property
    def format(self) -> Format:
        """How the values are stored."""
        return self._fact.format

    @property
    def fact(self) -> BlockQuantFact:
        """The format and the stored shape, which a transposed view shares with its source."""
        return self._fact

    @property
    def nbytes(self) -> int:
        """The size of the codes and scales in the format's own layout."""
        return self._fact.nbytes

    @property
    def device(self) -> str:
        """Where the codes are: "cpu", or a name such as "cuda:0"."""
        return self._storage.device

    @property
    def _storage(self) -> Storage:
        return self._handle.storage

    @property
    def _order(self) -> np.ndarray | None:
        """If the columns were sorted into their blocks, the true place of each."""
        return None if self._handle.order is None else self._handle.order.columns

    @property
    def _blocked_axis(self) -> int:
        return self._axes.index(len(self._axes) - 1)

    @in_default_mode
    def dequantize(self, dtype: DTypeLike = np.float32) -> Any:
        """The values: a NumPy array, or on a GPU a Numba device array.

        They are computed in float32 and rounded once, to float16 or bfloat16 if asked.

        >>> tq.quantize([[6.0, -1.4, 0.0]], "mxfp4").dequantize()
        array([[ 6. , -1.5,  0. ]], dtype=float32)
        """
        chosen = host_arrays.as_result_dtype("dequantize", dtype)
        if order := self._handle.order:
            stored = self._storage.dequantize(self._fact.shape, tuple(range(self.ndim)), chosen)
            return order.restored(stored, self._axes)
        return self._storage.dequantize(self._fact.shape, self._axes, chosen)

    def _read(self, rows: slice) -> Band:
        return self._storage.read(np.arange(rows.start, rows.stop))

    def _require_runs(self, op: str) -> None:
        if self._handle.order:
            raise ValueError(
                f"{op}: this tensor's blocks are scattered over its columns, as GPTQ's desc_act "
                "leaves them, and this needs each to be a run. Dequantize it first."
            )

    def _require_stored_order(self, op: str) -> None:
        self._require_runs(op)
        if self._axes != tuple(range(self.ndim)):
            raise ValueError(
                f"{op}: this is a transposed view, of shape {self.shape}, and blocks must run "
                "along the last axis. Transpose it back first."
            )

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        size = prod(self.shape)
        bits = 8 * self.nbytes / size if size else self.format.bits_per_weight
        return (
            f"QuantizedTensor({self.format}, shape={self.shape}, "
            f"{round(bits, 2):g} bits per weight, device={self.device!r})"
        )


def require_quantized(op: str, name: str, w: object, advice: str = "Quantize it.") -> None:
    if not isinstance(w, TensorBase):
        given, advice = type(w).__name__, advice_for(w, advice)
        raise TypeError(f"{op}: {name} must be a QuantizedTensor, but got {given}. {advice}")


@in_default_mode
def packed(
    fact: BlockQuantFact,
    device: str,
    band_of: BandReader,
    axes: tuple[int, ...] | None = None,
    order: np.ndarray | None = None,
) -> TensorBase:
    """New storage on `device`, whose flat rows come from `band_of`, a few at a time."""
    storage = hardware.allocate(device, fact)
    if isinstance(band_of, RawRows):
        band_of.repack_into(storage, fact)
    else:
        for rows in bands(fact.m, fact.k):
            storage.write(rows.start, band_of(rows))
    storage.finish()
    columns = None if order is None else hardware.column_order(device, order)
    return TensorBase(fact, StorageHandle(storage, columns), axes or tuple(range(len(fact.shape))))
