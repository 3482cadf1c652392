"""`QuantizedTensor`: the array type."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tilequant_kernels.jit.float_mode import in_default_mode

from .convert.block_bytes import to_bytes
from .convert.parts import Parts, to_parts
from .convert.portable import flatten, unflatten
from .core import hardware
from .core.facts import BlockQuantFact
from .core.indexing import reshaped, select
from .core.tensor_base import BandReader, TensorBase, packed
from .manners import decoding, functions, products, refusals
from .ops.matmul import matmul

# What NumPy passes for `x @= w`, if `x` is a vector and if it is not.
_IN_PLACE_AXES = [(-1,), (-2, -1), (-1,)], [(-2, -1)] * 3
_TAKEN = {"out", "dtype"}  # of `np.matmul`'s options


class QuantizedTensor(TensorBase):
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

    vars().update(refusals.OPERATORS)

    @property
    def dtype(self) -> np.dtype:
        """float32, which its values decode to. `format` says how they are stored."""
        return np.dtype(np.float32)

    @property
    def size(self) -> int:
        """The number of values."""
        return prod(self._fact.shape)

    def reshape(self, *shape: Any) -> QuantizedTensor:
        """The same rows under other leading axes. The last axis stays, and nothing is rounded.

        >>> tq.quantize(np.ones((6, 64)), "q8_0").reshape(2, -1, 64).shape
        (2, 3, 64)
        """
        # Without `order`, this makes `np.reshape` decode, and so take any shape.
        view = reshaped(self, shape)
        return self if view is self else as_public(view)

    __array_priority__ = 0.0  # an array's. Dask's `dot` asks for it.

    @property
    def T(self) -> QuantizedTensor:
        """A view with the axes reversed. Nothing is copied."""
        try:
            return self._transpose  # kept, since making it takes 7% of a tiny `x @ w.T`
        except AttributeError:
            view = QuantizedTensor(self._fact, self._handle, self._axes[::-1])
            self._transpose: QuantizedTensor = view
            return view

    @property
    def mT(self) -> QuantizedTensor:
        """A view with the last two axes swapped. Nothing is copied."""
        if self.ndim < 2:
            raise ValueError(f"mT: needs two axes or more, but the shape is {self.shape}.")
        *stack, rows, columns = self._axes
        return QuantizedTensor(self._fact, self._handle, (*stack, columns, rows))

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
        return to_bytes(self)

    def parts(self) -> Parts:
        """The codes, one for each value, and the scales, as `from_parts` takes them.

        >>> tq.quantize([[127.0, -64.0]], "int8").parts().codes
        array([[127, -64]], dtype=int8)
        """
        return to_parts(self)

    def matvec(self, x: Any) -> Any:
        """`self @ x` for a vector, as SciPy's solvers ask. It is float64 if `x` is.

        >>> tq.quantize(np.full((2, 32), 0.5), "q4_0").matvec(np.ones(32))
        array([16., 16.])
        """
        return products.as_operator("matvec", self, x)

    def rmatvec(self, x: Any) -> Any:
        """`self.T @ x` for a vector. It is float64 if `x` is."""
        return products.as_operator("rmatvec", self.T, x)

    def matmat(self, x: Any) -> Any:
        """`self @ x` for a matrix. It is float64 if `x` is."""
        return products.as_operator("matmat", self, x)

    def rmatmat(self, x: Any) -> Any:
        """`self.T @ x` for a matrix. It is float64 if `x` is."""
        return products.as_operator("rmatmat", self.T, x)

    def __matmul__(self, other: Any) -> Any:
        return products.operator_product(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return matmul(other, self)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        if options and options.get("axes") in _IN_PLACE_AXES:
            del options["axes"]
        if ufunc is not np.matmul or method != "__call__" or (options and options.keys() - _TAKEN):
            return functions.call_ufunc(ufunc, method, operands, options)
        if not options:
            return products.operator_product(*operands)
        out, dtype = options.get("out", [None])[0], options.get("dtype")
        return products.operator_product(*operands, out=out, dtype=dtype)

    def __array_function__(self, function: Any, types: Any, operands: Any, options: Any) -> Any:
        return functions.call_function(function, operands, options)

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
            return matmul(*operands)
        named = (options[name] for name in ("input", "other") if name in options)
        return matmul(*operands, *named, out=options.get("out"))

    def __getitem__(self, key: Any) -> QuantizedTensor:
        return as_public(select(self, key))

    def __iter__(self) -> Iterator[QuantizedTensor]:
        return (self[index] for index in range(len(self)))

    @in_default_mode
    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("A QuantizedTensor must be decoded to give an array: allow a copy.")
        decoding.warn_if_large(self)
        return np.asarray(self.to("cpu").dequantize(), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, flatten(self)

    def __copy__(self) -> QuantizedTensor:
        return self

    def __deepcopy__(self, memo: dict) -> QuantizedTensor:
        return self


def as_public(view: TensorBase) -> QuantizedTensor:
    return QuantizedTensor(view._fact, view._handle, view._axes)


def assemble(
    fact: BlockQuantFact,
    device: str,
    band_of: BandReader,
    axes: tuple[int, ...] | None = None,
    order: np.ndarray | None = None,
) -> QuantizedTensor:
    """A tensor whose flat rows come from `band_of`, a few at a time."""
    return as_public(packed(fact, device, band_of, axes, order))


def restore(version: int, *contents: Any) -> QuantizedTensor:
    """What unpickling calls. Pickles know it as `tilequant.pickling.restore`."""
    return as_public(unflatten(version, *contents))
