"""What the layers share: a packed parameter, and its key as a buffer for compiled code."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tilequant.core.tensor_base import require_quantized
from tilequant.interop import host_arrays, torch_compat
from tilequant.tensor import QuantizedTensor

from . import state as state_dicts
from .packed import PackedTensor, moved

# Layers that an earlier release pickled with one tensor get one parameter.
_MIGRATED: weakref.WeakKeyDictionary[QuantizedTensor, Any] = weakref.WeakKeyDictionary()


class QuantizedModule(torch_compat.ExtraWeights, nn.Module):
    """`weight` is a `QuantizedTensor` with the given `axes`, and `bias` is a parameter or None."""

    axes: tuple[str, ...]
    holds_only_packed_weights = True

    def __init__(
        self, weight: QuantizedTensor, bias: Any, dtype: torch.dtype | None = None
    ) -> None:
        nn.Module.__init__(self)  # torch's own layer would allocate floats
        self._require_fitting(weight)
        self._hold(self._parameter_of(weight, dtype or torch.get_default_dtype()))
        if bias is not None:
            if not host_arrays.is_torch(bias):
                bias = state_dicts.as_tensor(host_arrays.as_floats("bias", "bias", bias))
            bias = bias.to(weight.device)
            if bias.shape != weight.shape[:1]:
                raise ValueError(
                    f"{type(self).__name__}: weights of shape {tuple(weight.shape)} need a bias of "
                    f"shape {tuple(weight.shape[:1])}, but got {tuple(bias.shape)}."
                )
        is_ready = bias is None or isinstance(bias, nn.Parameter)
        self.register_parameter("bias", bias if is_ready else nn.Parameter(bias.detach()))

    @property
    def weight(self) -> PackedTensor:
        """The packed weights. Assign a tensor of the same shape to replace them."""
        return torch_compat.parameters_of(self)["weight"]

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            return super().__setattr__(name, value)
        self._require_fitting(value)
        is_tied = isinstance(value, nn.Parameter) and value.form.is_filters == (len(self.axes) == 4)
        return self._hold(value if is_tied else self._parameter_of(value, self.weight.dtype))

    def __delattr__(self, name: str) -> None:
        if name == "weight":
            raise TypeError("Packed weights cannot be parametrized. Do so before quantize_.")
        super().__delattr__(name)

    def register_parameter(self, name: str, param: Any) -> None:
        if name == "weight_orig":
            raise TypeError("Packed weights cannot be pruned. Do so before quantize_.")
        super().register_parameter(name, param)

    def _require_fitting(self, w: Any) -> None:
        name, held = type(self).__name__, torch_compat.parameters_of(self).get("weight")
        require_quantized(name, "weight", w, "Use tq.quantize, or quantize_ on a model.")
        if len(w._axes) != len(self.axes) or (held is not None and held.shape != w.shape):
            wanted = f"({', '.join(self.axes)})" if held is None else tuple(held.shape)
            raise ValueError(f"{name}: weight must have shape {wanted}, but has {tuple(w.shape)}.")

    def _parameter_of(self, w: QuantizedTensor, dtype: torch.dtype) -> PackedTensor:
        return nn.Parameter(PackedTensor.of(w, dtype, is_filters=len(self.axes) == 4))

    def _hold(self, w: PackedTensor) -> None:
        torch_compat.parameters_of(self)["weight"] = w
        self._shape, self._is_view = w.form.stored_shape, w.form.axes == (1, 0)
        self.register_buffer("_key", w.key, persistent=False)

    def _convert(
        self, convert: Callable[[Tensor], Tensor], convert_tensors: Callable[[], Any]
    ) -> None:
        """Not by torch's `swap_tensors`, which refuses a parameter that anything refers to."""
        parameters, w = torch_compat.parameters_of(self), self.weight
        new = convert(w)
        if isinstance(new, PackedTensor):  # `to_empty` gives floats
            w.data = new
        parameters["weight"] = None
        try:
            convert_tensors()
        finally:
            self._hold(w)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        torch_compat.unshare_buffers(self)
        if (old := self.__dict__.pop("_weight", None)) is None:
            return self._hold(self.weight)
        if (w := _MIGRATED.get(old, lambda: None)()) is None or w.dtype != self._key.dtype:
            w = self._parameter_of(moved(old, self._key.device), self._key.dtype)
            _MIGRATED[old] = weakref.ref(w)
        return self._hold(w)

    def reset_parameters(self) -> None:
        """Packed weights are constants."""

    def _save_weights(self, state: dict[str, Any], prefix: str) -> None:
        state_dicts.save_packed(self, state, prefix)

    def _load_weights(self, state: dict[str, Any], prefix: str, errors: list[str]) -> None:
        state_dicts.load_packed(self, state, prefix, errors)

    def extra_repr(self) -> str:
        w = self.weight
        return f"{w.format}, shape={tuple(w.shape)}, bias={self.bias is not None}"
