"""The Numba type of a quantized tensor, and what both devices can do with one.

A value of it is a `Matrix`, and on the CPU also a counted reference to its *loan*: the Python
object that keeps the packed memory alive, and that prepares kernels when they are first needed.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types
from numba.extending import box, lower_builtin, models, register_model, type_callable, unbox

from tilequant_kernels.codec.decoders.ops import Lanes, Ops
from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.cpu.storage import layout as panels
from tilequant_kernels.cuda.storage import layout as tiles
from tilequant_kernels.jit import numba_compat
from tilequant_kernels.jit.cache import digest
from tilequant_kernels.jit.llvmlite_compat import stack_slot
from tilequant_kernels.jit.params import Address

from . import traced, values
from .traced import FLOAT, I64, Traced

LEND = "_lend_to_numba"  # the tensor's method that makes a loan
_PLACE = np.dtype(np.uint32)


class Matrix(NamedTuple):
    """What compiled code knows of a tensor, and shares among its views.

    weights   the `PackedWeights` of its device
    shape     as it is stored
    places    int32: where each column is stored. Null unless the columns were reordered.
    launches  on the CPU, a `Launches`
    """

    weights: Any
    shape: tuple[int, ...]
    places: Address = 0
    launches: Address = 0


class Description(NamedTuple):
    """All that compiled code is specialised for. `nr` is the CPU's panel height, or 0 on a GPU."""

    scheme: Scheme
    nr: int
    is_reordered: bool
    version: str

    def value_reader(self, ops: Ops, load: values.Load) -> Callable[..., Lanes]:
        """Make `value(matrix, row, column)`, for indices in the stored order of axes."""
        if self.nr:
            read = values.panel_reader(self.scheme, self.nr, ops, load)
        else:
            read = values.tile_reader(self.scheme, ops, load)

        def value(matrix: Matrix, row: Lanes, column: Lanes) -> Lanes:
            place = load(_PLACE, matrix.places + 4 * column) if self.is_reordered else column
            return read(matrix.weights, row, place)

        return value


_descriptions: dict[str, Description] = {}


class TensorType(types.Type):
    """Numba's cache compares types, so `key_text` has a digest of the description and our source.

    That cache also unpickles the types of earlier versions. So a type holds only plain values, and
    this class must stay where it is.
    """

    def __init__(self, label: str, key_text: str, axes: tuple[int, ...]) -> None:
        self.label, self.key_text, self.axes, self.ndim = label, key_text, axes, len(axes)
        super().__init__(f"QuantizedTensor({label}, axes={axes}, {key_text})")

    @property
    def description(self) -> Description:
        return _descriptions[self.key_text]

    @property
    def is_on_gpu(self) -> bool:
        return not self.description.nr

    @property
    def is_transposed(self) -> bool:
        return self.axes == (1, 0)

    @property
    def transposed(self) -> "TensorType":
        return TensorType(self.label, self.key_text, self.axes[::-1])

    @property
    def example(self) -> Matrix:
        return Matrix((tiles if self.is_on_gpu else panels).NO_WEIGHTS, (0,) * self.ndim)

    def require_device(self, is_for_gpu: bool) -> None:
        if self.is_on_gpu != is_for_gpu:
            decorator, device = ("@cuda.jit", "cuda") if is_for_gpu else ("@njit", "cpu")
            raise numba.TypingError(
                f"A {decorator} function cannot read a tensor that is on "
                f"{'a GPU' if self.is_on_gpu else 'the CPU'}. Pass w.to({device!r})."
            )

    def require_matrix(self, op: str) -> None:
        if self.ndim != 2:
            raise numba.TypingError(
                f"{op}: compiled code needs a tensor of two axes, but this has {self.ndim}. "
                "Index or reshape it before the call."
            )


@functools.cache  # which also keeps each type alive, as the dispatchers need
def tensor_type(name: str, description: Description, axes: tuple[int, ...]) -> TensorType:
    _descriptions[key_text := digest(description)] = description
    return TensorType(f"{name}, {'cpu' if description.nr else 'cuda'}", key_text, axes)


@register_model(TensorType)
class _TensorModel(models.StructModel):
    def __init__(self, manager: Any, kind: TensorType) -> None:
        members = [("matrix", numba.typeof(kind.example)), ("loan", numba_compat.owner_type())]
        super().__init__(manager, kind, members[:1] if kind.is_on_gpu else members)


@unbox(TensorType)
def _unbox(kind: TensorType, tensor: Any, c: Any) -> Any:
    kind.require_device(is_for_gpu=False)
    return numba_compat.unbox_loan(c, kind, tensor, LEND)


@box(TensorType)
def _box(kind: TensorType, value: Any, c: Any) -> Any:
    return numba_compat.box_loan(c, kind, value, "view", kind.axes)


def _refuse_constant(context: Any, builder: Any, kind: TensorType, tensor: Any) -> None:
    raise numba.TypingError(
        "A compiled function cannot take a QuantizedTensor from a global or a closure, since its "
        "address would be frozen into the code. Pass it as an argument."
    )


def loan_in(context: Any, builder: Any, value: Any) -> Any:
    return numba_compat.owned_object(context, builder, builder.extract_value(value, 1))


def _traced(builder: Any, example: Any, value: Any) -> Any:
    if not isinstance(example, tuple):
        return Traced(builder, value)
    parts = (
        _traced(builder, one, builder.extract_value(value, at)) for at, one in enumerate(example)
    )
    return getattr(example, "_make", tuple)(parts)


def _matrix_in(builder: Any, kind: TensorType, value: Any) -> Any:
    return _traced(builder, kind.example, builder.extract_value(value, 0))


def _shape_type(kind: TensorType) -> Any:
    return types.UniTuple(types.int64, kind.ndim)


def _shape(context: Any, builder: Any, kind: TensorType, value: Any) -> Any:
    stored = _matrix_in(builder, kind, value).shape
    sizes = [stored[axis].value for axis in kind.axes]
    return numba_compat.make_tuple(context, builder, _shape_type(kind), sizes)


numba_compat.define_constant(TensorType, _refuse_constant)
numba_compat.define_attribute(TensorType, "shape", _shape_type, _shape)
numba_compat.define_attribute(
    TensorType, "ndim", lambda kind: types.int64, lambda context, b, kind, value: I64(kind.ndim)
)
numba_compat.define_attribute(
    TensorType, "T", lambda kind: kind.transposed, numba_compat.new_reference
)


@type_callable(len)
def _type_len(context: Any) -> Any:
    return lambda w: types.int64 if isinstance(w, TensorType) else None


@lower_builtin(len, TensorType)
def _len(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.extract_value(_shape(context, builder, signature.args[0], arguments[0]), 0)


def traced_integers(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Traced]:
    """The arguments after the first."""
    return [
        Traced(builder, numba_compat.cast(context, builder, value, kind, types.int64))
        for value, kind in zip(arguments[1:], signature.args[1:], strict=True)
    ]


def _value(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    kind: TensorType = signature.args[0]
    kind.require_device(traced.is_for_gpu(builder))
    matrix = _matrix_in(builder, kind, arguments[0])
    given = traced_integers(context, builder, signature, arguments)
    row, column = (
        index + (index >> 63 & size)  # a negative one counts from the end
        for index, size in zip(given[:: -1 if kind.is_transposed else 1], matrix.shape, strict=True)
    )
    is_inside = (row >= 0) & (row < matrix.shape[0]) & (column >= 0) & (column < matrix.shape[1])
    read, result = (
        kind.description.value_reader(traced.TRACED, traced.load),
        stack_slot(builder, FLOAT),
    )
    with builder.if_else(is_inside.is_set, likely=True) as (inside, outside):
        with inside:
            builder.store(read(matrix, row, column).value, result)
        with outside:
            if kind.is_on_gpu:  # where nothing can be raised
                builder.store(FLOAT(np.nan), result)
            else:
                loan = loan_in(context, builder, arguments[0])
                numba_compat.call_python(context, builder, loan, "note_refusal")
                error = IndexError("jit.value: an index is out of bounds for the tensor's shape.")
                numba_compat.emit_raise(context, builder, error)
    return builder.load(result)


def define_value(value: Callable[..., Any]) -> None:
    """Compile calls of `value(w, i, j)`."""

    def result_of(w: Any, i: Any, j: Any) -> Any:
        if not isinstance(w, TensorType) or not all(isinstance(n, types.Integer) for n in (i, j)):
            raise numba.TypingError(
                f"jit.value: needs a QuantizedTensor and two integers, but got {w}, {i} and {j}."
            )
        w.require_matrix("jit.value")
        return types.float32

    type_callable(value)(lambda context: result_of)
    lower_builtin(value, TensorType, types.Integer, types.Integer)(_value)
