"""`QuantizedTensor`: the array type."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

import tilequant
from tilequant_kernels.folding import Holder
from tilequant_kernels.storage import Band, Storage, bands

from . import arrays, hardware
from .facts import BlockQuantFact
from .format import Format

if TYPE_CHECKING:
    from .parts import Parts


# What NumPy passes for `x @= w`, if `x` is a vector and if it is not.
_IN_PLACE_AXES = [(-1,), (-2, -1), (-1,)], [(-2, -1)] * 3


class QuantizedTensor:
    """An immutable array of narrow codes and their scales, which multiplies while packed.

    `quantize`, `load`, `frombuffer` and `from_parts` make one. Weights are (N, K), blocked along K.

    >>> w = tq.quantize(np.ones((4, 64)), "q8_0")
    >>> w
    QuantizedTensor(q8_0, shape=(4, 64), 8.5 bits per weight, device='cpu')
    >>> (np.ones((2, 64)) @ w.T).shape
    (2, 4)
    >>> w.ndim, w.mT.shape, w.fact.shape, w.format.name, w.nbytes, w.device
    (2, (64, 4), (4, 64), 'q8_0', 272, 'cpu')
    """

    __slots__ = ("__weakref__", "_axes", "_fact", "_holder")

    def __init__(
        self, fact: BlockQuantFact, storage: Storage | Holder, axes: tuple[int, ...]
    ) -> None:
        """`axes` gives, for each axis of this view, its axis in `fact.shape`."""
        if not isinstance(storage, Holder):
            if not isinstance(storage, Storage):
                raise TypeError("Make a QuantizedTensor with quantize, frombuffer or from_parts.")
            storage = Holder(storage)
        self._fact, self._holder, self._axes = fact, storage, axes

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
    def T(self) -> QuantizedTensor:
        """A view with the axes reversed. Nothing is copied."""
        return QuantizedTensor(self._fact, self._holder, self._axes[::-1])

    @property
    def mT(self) -> QuantizedTensor:
        """A view with the last two axes swapped. Nothing is copied."""
        if self.ndim < 2:
            raise ValueError(f"mT: needs two axes or more, but the shape is {self.shape}.")
        *stack, rows, columns = self._axes
        return QuantizedTensor(self._fact, self._holder, (*stack, columns, rows))

    @property
    def _storage(self) -> Storage:
        return self._holder.storage

    @property
    def _order(self) -> np.ndarray | None:
        """If the columns were sorted into their blocks, the true place of each."""
        return None if self._holder.order is None else self._holder.order.columns

    @property
    def _blocked_axis(self) -> int:
        return self._axes.index(len(self._axes) - 1)

    def dequantize(self, dtype: DTypeLike = np.float32) -> Any:
        """The values: a NumPy array, or on a GPU a Numba device array.

        They are computed in float32 and rounded once, to float16 or bfloat16 if asked.

        >>> tq.quantize([[6.0, -1.4, 0.0]], "mxfp4").dequantize()
        array([[ 6. , -1.5,  0. ]], dtype=float32)
        """
        chosen = arrays.as_result_dtype("dequantize", dtype)
        if order := self._holder.order:
            stored = self._storage.dequantize(self._fact.shape, tuple(range(self.ndim)), chosen)
            return order.restored(stored, self._axes)
        return self._storage.dequantize(self._fact.shape, self._axes, chosen)

    def to(self, device: Any) -> QuantizedTensor:
        """This tensor on "cpu", "cuda" or "cuda:N". It is copied, without loss, if it must move.

        >>> w = tq.quantize(np.ones((4, 64)), "q8_0")
        >>> w.to("cpu") is w
        True
        """
        name = hardware.present("to", device).name
        if name == self.device:
            return self
        return assemble(self._fact, name, self._read, self._axes, self._order)

    def tobytes(self) -> bytes:
        """The interleaved blocks of a GGML or tract format, row after row.

        >>> tq.quantize(np.zeros(32), "q4_0").tobytes()[:4].hex()
        '00808888'
        """
        from .interleaved import to_bytes

        return to_bytes(self)

    def parts(self) -> Parts:
        """The codes, one for each value, and the scales, as `from_parts` takes them.

        >>> tq.quantize([[127.0, -64.0]], "int8").parts().codes
        array([[127, -64]], dtype=int8)
        """
        from .parts import to_parts

        return to_parts(self)

    def _read(self, rows: slice) -> Band:
        return self._storage.read(np.arange(rows.start, rows.stop))

    def _require_runs(self, op: str) -> None:
        if self._holder.order:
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

    def __matmul__(self, other: Any) -> Any:
        return tilequant.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return tilequant.matmul(other, self)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        if options.get("axes") in _IN_PLACE_AXES:
            del options["axes"]
        if ufunc is not np.matmul or method != "__call__" or options.keys() - {"out"}:
            raise TypeError(
                f"np.{ufunc.__name__} cannot work on packed weights. Call dequantize() first."
            )
        return tilequant.matmul(*operands, out=options["out"][0] if options else None)

    def __array_function__(self, function: Any, types: Any, operands: Any, options: Any) -> Any:
        is_dot = function is np.dot and len(operands) == 2 and {*map(np.ndim, operands)} <= {1, 2}
        if is_dot or function is np.linalg.matmul:
            return tilequant.matmul(*operands, **options)
        return function._implementation(*operands, **options)  # it decodes through __array__

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, operands: Any = (), options: Any = None
    ) -> Any:
        """Without this, `x @ w` first makes torch word an error, which outlasts the product."""
        if function.__name__ not in ("matmul", "__matmul__"):
            raise TypeError(
                f"torch's {function.__name__} cannot work on packed weights. Use x @ w.T, a layer "
                "of tilequant.torch, or dequantize()."
            )
        if not options:
            return tilequant.matmul(*operands)
        named = (options[name] for name in ("input", "other") if name in options)
        return tilequant.matmul(*operands, *named, out=options.get("out"))

    def __getitem__(self, key: Any) -> QuantizedTensor:
        from .indexing import select

        return select(self, key)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[QuantizedTensor]:
        return (self[index] for index in range(len(self)))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("A QuantizedTensor must be decoded to give an array: allow a copy.")
        return np.asarray(self.to("cpu").dequantize(), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        from .pickling import flatten, restore

        return restore, flatten(self)

    def __copy__(self) -> QuantizedTensor:
        return self

    def __deepcopy__(self, memo: dict) -> QuantizedTensor:
        return self

    def __repr__(self) -> str:
        size = prod(self.shape)
        bits = 8 * self.nbytes / size if size else self.format.bits_per_weight
        return (
            f"QuantizedTensor({self.format}, shape={self.shape}, "
            f"{round(bits, 2):g} bits per weight, device={self.device!r})"
        )


def require_quantized(op: str, name: str, w: object, advice: str = "Quantize it.") -> None:
    if not isinstance(w, QuantizedTensor):
        given = type(w).__name__
        raise TypeError(f"{op}: {name} must be a QuantizedTensor, but got {given}. {advice}")


def assemble(
    fact: BlockQuantFact,
    device: str,
    band_of: Callable[[slice], Band],
    axes: tuple[int, ...] | None = None,
    order: np.ndarray | None = None,
) -> QuantizedTensor:
    """A tensor whose flat rows come from `band_of`, a few at a time."""
    storage = hardware.allocate(device, fact)
    for rows in bands(fact.m, fact.k):
        storage.write(rows.start, band_of(rows))
    storage.finish()
    columns = None if order is None else hardware.column_order(device, order)
    return QuantizedTensor(fact, Holder(storage, columns), axes or tuple(range(len(fact.shape))))
