"""What the layers share: weights that follow `.to()`, copies and state dicts."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tilequant.core.tensor_base import require_quantized
from tilequant.files import native
from tilequant.files.entries import Packed
from tilequant.interop import host_arrays, torch_compat
from tilequant.tensor import QuantizedTensor

from . import ops

# Each tensor's copies by device, so that layers with tied weights stay tied when they move.
_COPIES: weakref.WeakKeyDictionary[QuantizedTensor, Any] = weakref.WeakKeyDictionary()


def _moved(w: QuantizedTensor, device: torch.device) -> QuantizedTensor:
    copies = _COPIES.setdefault(w, weakref.WeakValueDictionary())
    if (copy := copies.get(device)) is None:
        copy = copies[device] = w.to(device)
    return copy


class _TypedWeight(QuantizedTensor):
    """The same weights, with the layer's `dtype`, which many models read to cast their input."""

    __slots__ = ("dtype", "source")

    def __init__(self, source: QuantizedTensor, dtype: torch.dtype) -> None:
        super().__init__(source.fact, source._handle, source._axes)
        self.source, self.dtype = source, dtype


_TYPED: weakref.WeakValueDictionary[tuple, _TypedWeight] = weakref.WeakValueDictionary()


def _as_tensor(array: Any) -> Tensor:
    if host_arrays.is_torch(array):
        return array
    return host_arrays.in_kind(
        torch.empty(0), np.array(host_arrays.as_floats("bias", "bias", array))
    )


class QuantizedModule(torch_compat.ExtraWeights, nn.Module):
    """`weight` is a `QuantizedTensor` with the given `axes`, and `bias` is a parameter or None."""

    axes: tuple[str, ...]

    def __init__(
        self, weight: QuantizedTensor, bias: Any, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.register_buffer("_key", torch.empty(0, dtype=dtype), persistent=False)
        self.weight = weight
        if bias is not None:
            bias = _as_tensor(bias).to(weight.device)
            if bias.shape != weight.shape[:1]:
                raise ValueError(
                    f"{type(self).__name__}: weights of shape {weight.shape} need a bias of shape "
                    f"{weight.shape[:1]}, but got {tuple(bias.shape)}."
                )
        is_ready = bias is None or isinstance(bias, nn.Parameter)
        self.register_parameter("bias", bias if is_ready else nn.Parameter(bias.detach()))

    @property
    def weight(self) -> QuantizedTensor:
        """The packed weights. Assign a tensor of the same shape to replace them."""
        return self._typed

    @weight.setter
    def weight(self, w: QuantizedTensor) -> None:
        self._require_fitting(w)
        with torch.inference_mode(False):  # autograd cannot save an inference tensor
            self._key: Tensor = torch.zeros(1, dtype=self._key.dtype, device=w.device)
        self._hold(w.source if isinstance(w, _TypedWeight) else w)

    def _require_fitting(self, w: Any) -> None:
        name, held = type(self).__name__, vars(self).get("_weight")
        require_quantized(name, "weight", w, "Use tq.quantize, or quantize_ on a model.")
        if w.ndim != len(self.axes) or (held is not None and held.shape != w.shape):
            wanted = f"({', '.join(self.axes)})" if held is None else held.shape
            raise ValueError(f"{name}: weight must have shape {wanted}, but has {w.shape}.")

    def _hold(self, w: QuantizedTensor) -> None:
        self._weight, self._shape = w, w.shape
        dtype = self._key.dtype
        # Layers with tied weights get one view, so that `a.weight is b.weight`.
        self._typed = _TYPED.setdefault((id(w), dtype), _TypedWeight(w, dtype))
        ops.attach(self._key, w)

    def _convert(
        self, convert: Callable[[Tensor], Tensor], convert_tensors: Callable[[], Any]
    ) -> None:
        moved = _moved(self._weight, convert(self._key).device)  # first, since it may be refused
        convert_tensors()
        self._hold(moved)

    def __getstate__(self) -> dict[str, Any]:
        """Without the views, each of which a pickle would hold in full."""
        state = super().__getstate__()
        return {key: state[key] for key in state if key not in ("_typed", "_transposed")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        torch_compat.unshare_buffers(self)  # a copy needs its own key
        self.weight = _moved(self._weight, self._key.device)  # `map_location` moves only the key

    def _saved_weights(self, prefix: str) -> dict[str, Any]:
        arrays = native.arrays_of(f"{prefix}weight", Packed.of(self._weight))
        return {name: host_arrays.in_kind(self._key, array) for name, array in arrays.items()}

    def _load_weights(
        self, state: dict[str, Any], prefix: str, missing: list[str], errors: list[str]
    ) -> dict[str, Any]:
        name = f"{prefix}weight"
        parts = {name + end: state[name + end] for end in native.SUFFIXES if name + end in state}
        others = {key: value for key, value in state.items() if key not in parts}
        if isinstance(bias := others.get(f"{prefix}bias"), np.ndarray):  # as `load` gives it
            others[f"{prefix}bias"] = _as_tensor(bias)
        if not parts:
            missing.append(name)
            return others
        try:
            self.weight = _stored_weights(name, parts, self._weight.device)
        except ValueError as error:
            errors.append(f"{name}: {error}")
        return others

    def extra_repr(self) -> str:
        return f"{self._weight.format}, shape={self._shape}, bias={self.bias is not None}"


def _stored_weights(name: str, parts: dict[str, Any], device: str) -> QuantizedTensor:
    if isinstance(whole := parts.get(name), QuantizedTensor):
        return whole.to(device)
    if name + native.DESCRIPTION not in parts:
        raise ValueError("it is not quantized. Load float weights first, and then call quantize_.")
    return native.joined(name, parts).tensor(device)
