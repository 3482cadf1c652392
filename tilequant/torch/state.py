"""Packed parameters in state dicts, where each is the plain tensors of our safetensors layout."""

from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tilequant.files import native
from tilequant.files.entries import Packed
from tilequant.interop import host_arrays, torch_compat
from tilequant.tensor import QuantizedTensor

from .packed import PackedTensor, without_torch

State = dict[str, Any]
_HOOKED = "_has_tilequant_hooks"


def as_tensor(array: np.ndarray) -> Tensor:
    return host_arrays.in_kind(torch.empty(0), np.array(array))


def parameter_like(old: Tensor, w: QuantizedTensor, module: nn.Module, **form: Any) -> PackedTensor:
    """`w` in the place of `old`. Filters may have their channels last, or be one row each."""
    shape, w = tuple(old.size()), without_torch(w)
    is_conv = isinstance(module, nn.Conv2d) and w._axes == (0, 1, 2, 3)
    if is_conv and w.shape == (shape[0], *shape[2:], shape[1]):
        form["is_filters"] = True
    elif w.shape != shape and (w.shape, w._axes) != ((shape[0], prod(shape[1:])), (0, 1)):
        raise ValueError(f"it must have shape {tuple(old.shape)}, but has {w.shape}.")
    return nn.Parameter(PackedTensor.of(w, old.dtype, shape=shape, **form))


def arrays_of(name: str, w: QuantizedTensor) -> State:
    arrays = native.arrays_of(name, Packed.of(without_torch(w)))
    return {part: host_arrays.in_kind(torch.empty(0), array) for part, array in arrays.items()}


def save_packed(module: nn.Module, state: State, prefix: str, *_: Any) -> None:
    """Pickles name this function and `load_packed`, which are hooks."""
    for attribute, parameter in torch_compat.parameters_of(module).items():
        if isinstance(parameter, PackedTensor):
            state.update(arrays_of(prefix + attribute, parameter))


def load_packed(module: nn.Module, state: State, prefix: str, *others: Any) -> None:
    """Each matrix takes the stored values exactly, in whatever format they are, or as floats.

    A packed one is replaced here, and `state` gets the replacement, which torch copies to itself.
    """
    errors = others[-1]
    for attribute, old in torch_compat.parameters_of(module).items():
        name = prefix + attribute
        if isinstance(state.get(name), np.ndarray) and name + native.DESCRIPTION not in state:
            state[name] = as_tensor(state[name])  # as `load` gives it
        try:
            if old is not None and (new := _taken(module, old, name, state)) is not None:
                state[name] = new
                if isinstance(old, PackedTensor):
                    setattr(module, attribute, new)
        except ValueError as error:
            errors.append(f"{name}: {error}")
            state[name] = old


def _taken(module: nn.Module, old: Tensor, name: str, state: State) -> Tensor | None:
    is_split = name + native.DESCRIPTION in state
    parts = {name + end: state.pop(name + end) for end in native.SUFFIXES if name + end in state}
    given: Any = native.joined(name, parts).tensor(str(old.device)) if is_split else parts.get(name)
    if not isinstance(old, PackedTensor):  # an adapter, which earlier releases quantized
        is_packed = isinstance(given, QuantizedTensor)
        return parameter_like(old, given, module).decoded() if is_packed else given

    # Layers with tied weights come here in turn. They stay tied, unless their entries differ.
    tied = old.successor
    if given is None:
        return tied
    if isinstance(given, QuantizedTensor):
        w = without_torch(given).to(old.device)
        new = parameter_like(old, w, module, activations=old.form.activations)
    elif getattr(module, "holds_only_packed_weights", False):
        raise ValueError("it is not quantized. Load float weights first, and then call quantize_.")
    elif given.shape != old.size():
        raise ValueError(f"it must have shape {tuple(old.size())}, but has {tuple(given.shape)}.")
    else:
        new = nn.Parameter(given.detach().to(old.key.device, old.dtype, copy=True))
    old.successor = tied if tied is not None and _are_equal(tied, new) else new
    return old.successor


def _are_equal(one: Tensor, other: Tensor) -> bool:
    ours, theirs = (
        arrays_of("", w) if isinstance(w, PackedTensor) else {"": w} for w in (one, other)
    )
    return ours.keys() == theirs.keys() and all(ours[part].equal(theirs[part]) for part in ours)


def add_hooks(module: nn.Module) -> None:
    """For a module that keeps its class."""
    if not vars(module).get(_HOOKED):
        module.register_state_dict_post_hook(save_packed)
        module.register_load_state_dict_pre_hook(load_packed)
        setattr(module, _HOOKED, True)
