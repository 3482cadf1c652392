"""The NumPy functions that work on packed data. They give what they would on the decoded array.

Each first runs NumPy's own function on tiny operands. That checks the arguments in NumPy's words,
and shows the result's dtype, and whether it is a scalar.
"""

import string
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tilequant.core.tensor_base import TensorBase
from tilequant.ops.matmul import matmul

from . import decoding, products
from .contractions import Labels, Term, contract

_LETTERS = string.ascii_uppercase + string.ascii_lowercase  # as einsum's integer labels count
_UFUNCS = {"matvec": "...ij,...j->...i", "vecmat": "...i,...ij->...j", "vecdot": "...i,...i->..."}


def call_function(function: Any, operands: tuple, options: dict[str, Any]) -> Any:
    """For `__array_function__`. A handler that returns NotImplemented passes the call on."""
    name = f"{function.__module__}.{function.__name__}".replace("numpy", "np", 1)
    if not hasattr(function, "_implementation"):
        raise TypeError(f"{name} cannot make an array `like` a QuantizedTensor. Use tq.quantize.")
    with decoding.on_behalf_of(name):
        handler = _HANDLERS.get(function)
        if handler and (result := handler(*operands, **options)) is not NotImplemented:
            return result
        return function._implementation(*operands, **options)  # it decodes through __array__


def call_ufunc(ufunc: Any, method: str, operands: tuple, options: dict[str, Any]) -> Any:
    """For `__array_ufunc__`, but for `np.matmul`."""
    name = ufunc.__name__
    if name == "vecdot" and all(options.get("axis") in (-1, np.ndim(one) - 1) for one in operands):
        del options["axis"]  # the default, spelt out
    if name not in _UFUNCS or method != "__call__" or options.keys() - {"out", "dtype"}:
        raise TypeError(f"np.{name} cannot work on packed weights. Call dequantize() first.")
    (out,) = options.pop("out", (None,))
    w, x = operands if name == "matvec" else operands[::-1]
    is_foreign = hasattr(x, "shape") and not isinstance(x, np.ndarray | np.generic | TensorBase)
    if is_foreign and name != "vecdot" and w.ndim == 2:  # then it keeps its kind, as with `@`
        dtype = options.get("dtype", products.double_for(x))
        return matmul(x, w.T if name == "matvec" else w, out=out, dtype=dtype)
    first, second = map(_as_operand, operands)
    sample = ufunc(_sample(first), _sample(second), out=_sample(out), **options)
    if first.shape[-1] != second.shape[-2 if name == "vecmat" else -1]:
        raise _mismatch(f"np.{name}", first, second)
    if name != "matvec" and isinstance(first, np.ndarray):
        first = first.conj()
    with decoding.on_behalf_of(f"np.{name}"):
        return _einsum(_UFUNCS[name], first, second, out=out, dtype=sample.dtype, casting="unsafe")


def _as_operand(given: Any) -> Any:
    """A NumPy array, or a tensor of the plainest class, which NumPy can decode."""
    if not isinstance(given, TensorBase):
        return np.asarray(given)
    plain = getattr(given, "source", given)  # torch's packed parameter may have another shape
    return plain if plain.shape == given.shape else np.asarray(given)


def _sample(array: Any, longest: int = 1) -> Any:
    if array is None:
        return None
    return np.ones([max(1, min(size, longest)) for size in array.shape], array.dtype)


def _mismatch(op: str, a: Any, b: Any) -> ValueError:
    return ValueError(
        f"{op}: shapes {a.shape} and {b.shape} differ in the axes that are summed. Weights are "
        "(N, K)."
    )


def _contracted(op: str, terms: list[Term], output: Labels, sample: Any) -> Any:
    if not hasattr(sample, "dtype"):  # a sum of Python objects
        return NotImplemented
    is_packed = any(term.is_packed for term in terms)
    result = contract(op, terms, output, sample.dtype) if is_packed else NotImplemented
    if result is NotImplemented:
        arguments = [part for array, labels in terms for part in (np.asarray(array), labels)]
        result = np.einsum(*arguments, output, dtype=sample.dtype, casting="unsafe", optimize=True)
    return np.asarray(result) if isinstance(sample, np.ndarray) else result[()]


def _einsum(*given: Any, out: Any = None, order: Any = "K", **options: Any) -> Any:
    arguments, is_text = [*given], isinstance(given[0], str | bytes)
    places = range(1, len(given)) if is_text else range(0, len(given) - 1, 2)
    arrays = [_as_operand(given[place]) for place in places]
    for place, array in zip(places, arrays, strict=True):
        arguments[place] = _sample(array, 2)  # einsum takes shortcuts for axes of length 1
    if any(isinstance(one, TensorBase) for one in arguments):
        raise ValueError("np.einsum: give the subscripts, and then the operands.")
    if not isinstance(out, np.ndarray | None):
        raise TypeError(f"np.einsum: out must be a NumPy array, but got {type(out).__name__}.")
    sample = np.einsum(*arguments, out=_sample(out, 2), order=order, **options)
    terms, output = _labelled(arrays, *(_spelt(given[0]) if is_text else _listed(given)))
    if out is None:
        result = _contracted("np.einsum", terms, output, sample)
        return np.asarray(result, order=order) if output else result
    dtype = options.get("dtype") or np.result_type(*(array.dtype for array in arrays), out.dtype)
    np.copyto(out, _contracted("np.einsum", terms, output, np.empty((), dtype)), casting="unsafe")
    return out


def _spelt(subscripts: str | bytes) -> tuple[list[list[Any]], list[Any] | None]:
    """Each operand's labels and the result's, if given, as `einsum` also takes them in lists."""

    def labels(term: str) -> list[Any]:
        return [... if letter == "." else _LETTERS.index(letter) for letter in term]

    text = subscripts if isinstance(subscripts, str) else subscripts.decode()
    inputs, arrow, output = text.replace(" ", "").replace("...", ".").partition("->")
    return [*map(labels, inputs.split(","))], labels(output) if arrow else None


def _listed(given: tuple) -> tuple[list[list[Any]], list[Any] | None]:
    return [[*labels] for labels in given[1::2]], [*given[-1]] if len(given) % 2 else None


def _labelled(
    arrays: list[Any], inputs: list[list[Any]], output: list[Any] | None
) -> tuple[list[Term], Labels]:
    """With a label for every axis that an ellipsis stands for."""
    named = [label for labels in inputs for label in labels if label is not ...]
    if output is None:
        output = [..., *sorted(label for label in named if named.count(label) == 1)]
    spare = [label for label in range(len(_LETTERS)) if label not in named]

    def expanded(labels: list[Any], count: int) -> Labels:
        return [
            one for label in labels for one in (spare[:count][::-1] if label is ... else [label])
        ]

    counts = [
        array.ndim - len(labels) + (... in labels)
        for array, labels in zip(arrays, inputs, strict=True)
    ]
    return [*map(Term, arrays, map(expanded, inputs, counts))], expanded(output, max(counts))


def _paired(op: str, a: Any, b: Any, axes: tuple[Any, Any], sample: Any) -> Any:
    """Sum over these pairs of axes, and keep the others of `a`, then of `b`."""
    if a.ndim + b.ndim > len(_LETTERS):
        return NotImplemented
    ours, theirs = [*range(a.ndim)], [*range(a.ndim, a.ndim + b.ndim)]
    for first, second in zip(*axes, strict=True):
        if a.shape[first] != b.shape[second]:
            raise _mismatch(op, a, b)
        theirs[second] = ours[first]
    output = [label for label in ours + theirs if (label in ours) != (label in theirs)]
    return _contracted(op, [Term(a, ours), Term(b, theirs)], output, sample)


def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = _as_operand(a), _as_operand(b)
    sample = np.tensordot(_sample(a), _sample(b), axes)
    pairs = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    first, second = (np.ravel(side).tolist() for side in pairs)
    return _paired("np.tensordot", a, b, (first, second), sample)


def _inner(a: Any, b: Any, /) -> Any:
    if any(isinstance(one, np.ndarray) and type(one) is not np.ndarray for one in (a, b)):
        return NotImplemented  # the result is of that subclass
    a, b = _as_operand(a), _as_operand(b)
    if not (a.ndim and b.ndim):
        return NotImplemented
    return _paired("np.inner", a, b, ([-1], [-1]), np.inner(_sample(a), _sample(b)))


def _norm(function: Callable[..., Any], x: Any, ord: Any, axis: Any, keepdims: bool) -> Any:
    """Any norm of the rows, or the Euclidean norm over any axes."""
    if not isinstance(w := _as_operand(x), TensorBase) or not all(w.shape):
        return NotImplemented
    sample = function(_sample(w), ord=ord, axis=axis, keepdims=keepdims)
    labels = [*range(w.ndim)]
    axes = normalize_axis_tuple(labels if axis is None else axis, w.ndim)
    is_of_vectors = len(axes) == 1 or function is np.linalg.vector_norm
    if axes == (w._blocked_axis,):
        norms = np.empty((*w.fact.shape[:-1], 1), sample.dtype)
        for box in decoding.boxes(w):
            norms[box] = function(decoding.decoded(w, box), ord=ord, axis=-1, keepdims=True)
        norms = norms.transpose(w._axes).squeeze(axes)
    elif ord in (None, "fro", "f") or (ord == 2 and is_of_vectors):
        kept = [label for label in labels if label not in axes]
        squares = contract("np.linalg.norm", [Term(w, labels)] * 2, kept, np.dtype(np.float64))
        if squares is NotImplemented:
            return NotImplemented
        norms = np.sqrt(squares).astype(sample.dtype)
    else:
        return NotImplemented
    return np.expand_dims(norms, axes) if keepdims else norms[()]


def _matrix_or_vector_norm(
    x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False
) -> Any:
    return _norm(np.linalg.norm, x, ord, axis, keepdims)


def _vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    return _norm(np.linalg.vector_norm, x, ord, axis, keepdims)


def _dot(a: Any, b: Any, out: Any = None) -> Any:
    is_matmul = {np.ndim(a), np.ndim(b)} <= {1, 2}
    return products.operator_product(a, b, out=out) if is_matmul else NotImplemented


def _size(a: Any, axis: Any = None) -> int:
    """Not `a.size`, which is a method of torch's packed parameter."""
    return np.size(np.broadcast_to(np.int8(0), a.shape), axis)


_HANDLERS: dict[Any, Callable[..., Any]] = {
    np.dot: _dot,
    np.linalg.matmul: products.operator_product,
    np.einsum: _einsum,
    np.tensordot: _tensordot,
    np.inner: _inner,
    np.linalg.norm: _matrix_or_vector_norm,
    np.linalg.vector_norm: _vector_norm,
    np.size: _size,
}
