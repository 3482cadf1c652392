"""`PackedTensor`: a `QuantizedTensor` that is also a torch tensor, and so can be a parameter.

torch sees a frozen tensor of floats. Each operation on it comes to one of the two tables here.
functions.py and operators.py fill them with those that keep it packed, and all others decode it.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tilequant.core.format import Format
from tilequant.core.presets import FORMATS, fitting
from tilequant.create.quantize import quantize
from tilequant.interop import torch_compat
from tilequant.manners import refusals
from tilequant.tensor import QuantizedTensor

from . import ops
from .excerpts import Excerpt, lost_write

_wrapper, without_overrides, _map_only = torch_compat.subclass_names()
Shape = tuple[int, ...]
# A handler that returns NotImplemented passes the call on.
FUNCTIONS: dict[Any, Callable[..., Any]] = {}  # torch's Python functions, above autograd
OPERATORS: dict[Any, Callable[..., Any]] = {}  # ATen's operators, below it
_CHANNELS_LAST = 0, 3, 1, 2

# Each tensor's copies by device, so that weights that are shared stay so when they move.
_COPIES: weakref.WeakKeyDictionary[QuantizedTensor, Any] = weakref.WeakKeyDictionary()


class Form(NamedTuple):
    """How torch's values come from the stored ones: permuted by `axes`, then given `shape`.

    is_reordered  its columns are sorted into their blocks, so rows cannot be decoded alone
    is_filters    as a `QuantizedTensor` it keeps its channels last, like `conv`'s weights
    is_excerpt    it stands for a view of another, but is a copy, so a write would be lost
    """

    shape: Shape
    stored_shape: Shape
    axes: Shape
    is_reordered: bool
    activations: str | None = None
    is_filters: bool = False
    is_excerpt: bool = False

    @property
    def layout(self) -> tuple:
        return self.shape, self.stored_shape, self.axes, self.is_reordered

    @property
    def is_reshaped(self) -> bool:
        return len(self.shape) != len(self.axes)

    def product(self, transposes: bool) -> tuple[int, bool]:
        """For `x @ w`, or `x @ w.mT`: its outputs, and whether it sums over the stored rows."""
        return self.shape[-2 if transposes else -1], (self.axes[-1] > self.axes[-2]) != transposes


class DeviceName(str):
    """A `QuantizedTensor`'s device is text. Code for torch compares it with a `torch.device`."""

    type = property(lambda self: torch.device(self).type)
    index = property(lambda self: torch.device(self).index)
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str | torch.device) and str(self) == str(other)

    def __ne__(self, other: object) -> bool:
        return not self == other


def viewed(w: QuantizedTensor, axes: Shape) -> QuantizedTensor:
    return w if axes == w._axes else QuantizedTensor(w._fact, w._handle, axes)


def without_torch(w: QuantizedTensor) -> QuantizedTensor:
    return w.source if isinstance(w, PackedTensor) else w


def moved(w: QuantizedTensor, device: Any) -> QuantizedTensor:
    if (name := str(device)) == w.device:
        return w
    copies = _COPIES.setdefault(w, weakref.WeakValueDictionary())
    if (copy := copies.get(name)) is None:
        copy = copies[name] = w.to(device)
    return copy


class PackedTensor(QuantizedTensor, Tensor):
    """Tensors that share a `key` are views of each other. Where both bases have a name, it gives
    what `QuantizedTensor` gives, in a kind that torch can use too, or else what torch gives.
    """

    key: Tensor
    form: Form
    successor: Tensor | None = None  # what a state dict has put in its place

    def __new__(cls, key: Tensor, form: Form, dtype: torch.dtype) -> PackedTensor:
        with torch.inference_mode(False):
            return _wrapper(cls, form.shape, dtype=dtype, device=key.device)

    def __init__(self, key: Tensor, form: Form, dtype: torch.dtype) -> None:
        self.key, self.form = key, form

    @staticmethod
    def of(w: QuantizedTensor, dtype: torch.dtype, **form: Any) -> PackedTensor:
        w = without_torch(w)
        axes = _CHANNELS_LAST if form.get("is_filters") else w._axes
        shape = form.pop("shape", None) or tuple(w.fact.shape[axis] for axis in axes)
        stored = viewed(w, tuple(range(w.ndim)))
        described = Form(shape, w.fact.shape, axes, w._order is not None, **form)
        return PackedTensor(ops.key_of(stored), described, dtype)

    @property
    def stored(self) -> QuantizedTensor:
        return ops.weights_of(self.key)

    @property
    def source(self) -> QuantizedTensor:
        """The same weights, with nothing of torch."""
        return viewed(self.stored, self._axes)

    _fact = property(lambda self: self.stored._fact)
    _handle = property(lambda self: self.stored._handle)

    @property
    def _axes(self) -> Shape:  # type: ignore[override]
        return (0, 1, 2, 3) if self.form.is_filters else self.form.axes

    @property
    def shape(self) -> Shape:
        return torch.Size(self.form.stored_shape if self.form.is_filters else self.form.shape)

    @property
    def ndim(self) -> int:
        return len(self.form.shape)

    @property
    def device(self) -> str:
        return DeviceName(self.key.device)

    def element_size(self) -> float:
        """A fraction, so that `numel() * element_size()` counts the packed bytes."""
        return self.nbytes / max(prod(self.form.shape), 1)

    def dequantize(self, dtype: Any = np.float32) -> Any:
        values = self.source.dequantize(dtype)
        return values.reshape(self.form.shape) if self.form.is_reshaped else values

    def decoded(self, dtype: torch.dtype | None = None) -> Tensor:
        values = ops.decoded(self.key, self.form.stored_shape, dtype or self.dtype)
        return values.permute(self.form.axes).contiguous().view(self.form.shape)

    def permuted(self, order: Any) -> Tensor:
        if self.form.is_reshaped:
            return self.decoded().permute(*order)
        shape, axes = (tuple(one[at] for at in order) for one in (self.form.shape, self.form.axes))
        form = self.form._replace(shape=shape, axes=axes, is_filters=False)
        return PackedTensor(self.key, form, self.dtype)

    @property
    def T(self) -> Any:
        return self.source.T if self.form.is_filters else self.permuted(range(self.ndim)[::-1])

    @property
    def mT(self) -> Any:
        if self.form.is_filters or self.ndim < 2:
            return self.source.mT
        return self.permuted([*range(self.ndim - 2), -1, -2])

    def converted(self, device: Any = None, dtype: torch.dtype | None = None) -> PackedTensor:
        """A copy. The packed bytes never change, so on one device they are shared."""
        key = self.key
        if type(key) is Tensor:  # and not a compiler's stand-in
            key = ops.key_of(moved(self.stored, device or key.device))
        elif device not in (None, key.device):
            raise NotImplementedError("Compiled code cannot move packed weights. Move them first.")
        return PackedTensor(key, self.form._replace(is_excerpt=False), dtype or self.dtype)

    def write(self, values: Tensor) -> None:
        """Round new values to 8 bits. With fewer, most of a small change would round away."""
        form, old = self.form, self.format
        if form.is_excerpt:
            raise lost_write()
        values = values.reshape([form.stored_shape[axis] for axis in form.axes])
        values = values.permute(np.argsort(form.axes).tolist()).to(self.key.device)
        if not torch.equal(values.float(), ops.decoded(self.key, form.stored_shape, torch.float32)):
            ops.attach(self.key, _in_eight_bits(values, old))

    @property
    def data(self) -> Any:
        return PackedTensor(self.key.detach(), self.form, self.dtype)

    @data.setter
    def data(self, new: Tensor) -> None:
        if not isinstance(new, PackedTensor):
            if tuple(new.shape) == self.form.shape:
                values, new = new.detach(), self.converted(new.device, new.dtype)
                new.write(values)
            else:
                w = _in_eight_bits(new.detach(), self.format)
                new = PackedTensor.of(w, new.dtype, activations=self.form.activations)
        with without_overrides():
            Tensor.data.__set__(self, new)
        self.key.data, self.form = new.key, new.form  # a layer may hold this key

    # Packed weights are constants. `model.requires_grad_()` must still work on the rest.
    requires_grad = property(lambda self: False, lambda self, wanted: None)

    def requires_grad_(self, requires_grad: bool = True) -> PackedTensor:
        return self

    def share_memory_(self) -> PackedTensor:
        return self

    to = Tensor.to
    __array_priority__ = Tensor.__array_priority__
    __getitem__ = Tensor.__getitem__
    dtype, size, reshape = Tensor.dtype, Tensor.size, Tensor.reshape
    vars().update({name: getattr(Tensor, name) for name in refusals.OPERATORS})

    def __matmul__(self, other: Any) -> Any:
        return torch.matmul(self, other) if isinstance(other, Tensor) else self.source @ other

    def __rmatmul__(self, other: Any) -> Any:
        return torch.matmul(other, self) if isinstance(other, Tensor) else other @ self.source

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, operands: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        with without_overrides():
            if function in FUNCTIONS:
                result = FUNCTIONS[function](*operands, **options)
                if result is not NotImplemented:
                    return result
            return function(*operands, **options)

    @classmethod
    def __torch_dispatch__(
        cls, operator: Any, types: Any, operands: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        if operator in OPERATORS:
            result = OPERATORS[operator](*operands, **options)
        else:  # inference mode skips the step that spells `linear` as `t` and `mm`
            result = operator.decompose(*operands, **options)
        return _on_floats(operator, operands, options) if result is NotImplemented else result

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["key"], (self.form, self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], rest: Any, *_: Any) -> PackedTensor:
        return PackedTensor(inner["key"], *rest)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        is_parameter = isinstance(self, torch.nn.Parameter)
        return restore, (self.stored, self.key, self.dtype, is_parameter, *self.form)

    def __deepcopy__(self, memo: dict) -> PackedTensor:
        copy = self.converted()
        return torch.nn.Parameter(copy) if isinstance(self, torch.nn.Parameter) else copy

    def __repr__(self) -> str:
        return repr(self.source) if type(self.key) is Tensor else f"PackedTensor({self.form})"


def restore(
    stored: QuantizedTensor, place: Tensor, dtype: torch.dtype, is_parameter: bool, *form: Any
) -> PackedTensor:
    """Pickles name this function. torch's `map_location` moves only `place`."""
    packed = PackedTensor(ops.key_of(moved(stored, place.device)), Form(*form), dtype)
    return torch.nn.Parameter(packed) if is_parameter else packed


def eight_bits(columns: int) -> Format:
    return fitting(FORMATS["q8_0"], columns) or FORMATS["int8"]


def _in_eight_bits(values: Tensor, old: Format) -> QuantizedTensor:
    new = eight_bits(values.shape[-1])
    w = quantize(values, new)
    if new != old:
        warnings.warn(f"Weights in {old} were written to, and are now in {new}.", stacklevel=1)
    return w


def _on_floats(operator: Any, operands: tuple, options: dict[str, Any]) -> Any:
    written: dict[int, tuple[PackedTensor, Tensor]] = {}

    def open_for_writing(w: PackedTensor) -> None:
        written[id(w)] = w, w.decoded(torch.float32)

    def floats_of(w: PackedTensor) -> Tensor:
        return written[id(w)][1] if id(w) in written else w.decoded()

    targets = torch_compat.written_arguments(operator, operands, options)
    _map_only(PackedTensor, open_for_writing, targets)
    # A view of an ordinary tensor may not be an inference tensor.
    with torch.inference_mode(torch.is_inference_mode_enabled() and not operator.is_view):
        operands, options = _map_only(PackedTensor, floats_of, (operands, options))
        result = operator(*operands, **options)
        if operator.is_view and type(operands[0]) is Tensor:  # and not a compiler's stand-in
            return Excerpt.of(result)
    for w, values in written.values():
        w.write(values)
        result = w if result is values else result
    return result
