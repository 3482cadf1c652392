"""Puts a packed parameter in a model: in one of our layers, or in the module that is there."""

from collections.abc import Iterable

from torch import nn

from tilequant.interop import torch_compat

from . import state
from .layers import Conv2d, Embedding, Linear
from .module import QuantizedModule
from .packed import PackedTensor

REPLACED = nn.Linear, nn.Embedding, nn.Conv2d


def place(model: nn.Module, names: Iterable[str], w: PackedTensor) -> None:
    replacements: dict[nn.Module, nn.Module] = {}
    for name in names:
        path, _, attribute = name.rpartition(".")
        layer = model.get_submodule(path)
        if path and attribute == "weight" and _is_replaceable(layer, w):
            if layer not in replacements:
                replacements[layer] = _replacement(layer, w)
            parent, _, child = path.rpartition(".")
            setattr(model.get_submodule(parent), child, replacements[layer])
        else:
            setattr(layer, attribute, w)
            accept_packed_state(layer)


def accept_packed_state(layer: nn.Module) -> None:
    if not isinstance(layer, QuantizedModule):
        state.add_hooks(layer)


def _is_replaceable(layer: nn.Module, w: PackedTensor) -> bool:
    """A subclass may compute something else, and hooks would be lost."""
    if type(layer) not in REPLACED or torch_compat.has_hooks(layer) or "forward" in vars(layer):
        return False
    if isinstance(layer, nn.Conv2d):
        return w.form.is_filters and layer.groups == 1
    return isinstance(layer, nn.Linear) or (w.form.axes == (0, 1) and not w.form.is_reordered)


def _replacement(layer: nn.Module, w: PackedTensor) -> nn.Module:
    made: nn.Module
    if isinstance(layer, nn.Linear):
        made = Linear(w, layer.bias, activations=w.form.activations)
    elif isinstance(layer, nn.Embedding):
        made = Embedding(w)
        made.padding_idx = layer.padding_idx
    else:
        settings = "stride", "padding", "dilation", "padding_mode"
        made = Conv2d(w, layer.bias, **{name: getattr(layer, name) for name in settings})
    made.weight = w  # which ties it
    return made.train(layer.training)


def unpack(model: nn.Module, is_trained: bool) -> None:
    """The inverse of `place`, for everything inside `model`."""
    for name, w in [*model.named_parameters(remove_duplicate=False)]:
        if isinstance(w, PackedTensor):
            path, _, attribute = name.rpartition(".")
            if isinstance(layer := model.get_submodule(path), QuantizedModule):
                del layer._key
                kind = next(kind for kind in REPLACED if isinstance(layer, kind))
                layer.__dict__.update({key: getattr(layer, key) for key in kind.__constants__})
                layer.__class__ = kind
            setattr(layer, attribute, nn.Parameter(w.decoded(), is_trained))
