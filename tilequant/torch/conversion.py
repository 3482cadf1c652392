"""`quantize_`: swaps a model's layers for quantized ones."""

import weakref
from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

from tilequant.core.format import Format
from tilequant.core.presets import as_format, fitting, misfit
from tilequant.create.quantize import quantize, recipe_for
from tilequant.interop import torch_compat
from tilequant.ops.dispatch import checked_options
from tilequant.tensor import QuantizedTensor

from .layers import Conv2d, Embedding, Linear
from .module import QuantizedModule

_KINDS = nn.Linear, nn.Embedding, nn.Conv2d


def quantize_(
    module: nn.Module,
    format: str | Format,
    *,
    method: str | None = None,
    activations: str | None = None,
    exclude: str | Iterable[str] = (),
) -> dict[str, str]:
    """Replace each `nn.Linear`, `nn.Embedding` and `nn.Conv2d` inside `module`, in place.

    It returns, by name, what became of each layer that it had to leave or give another format.
    Replaced layers that shared a weight still do. `method` is as in `quantize`, and `activations`
    as in `matmul`.

    exclude  patterns for the names of layers to leave, such as "lm_head" or "*.router".
             A module's name leaves all inside it.

    >>> model = torch.nn.Sequential(torch.nn.Linear(64, 10), torch.nn.Linear(10, 2))
    >>> for name, outcome in tq.torch.quantize_(model, "q4_k").items():
    ...     print(name, outcome)
    0 q5_0 instead: rows of 64 are not whole q4_k blocks
    1 left: rows of 10 are not whole q4_k blocks
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"quantize_: needs a torch module, but got {type(module).__name__}.")
    if type(module) in _KINDS:
        raise ValueError("quantize_: a layer cannot replace itself. Put it in an nn.Sequential.")
    format = as_format("quantize_", format)
    patterns = [exclude] if isinstance(exclude, str) else [*exclude]
    recipe_for(format, method)
    checked_options("quantize_", activations, None)

    # Only names are held, so that each layer's floats are freed once it is replaced.
    names = [name for name, _ in module.named_modules(remove_duplicate=False)]
    left = {_place(module, name) for name in _matching(names, patterns)}
    excluded = {name for name in names if _place(module, name) in left}
    quantized = {name for name in names if isinstance(module.get_submodule(name), QuantizedModule)}
    replacer, report = _Replacer(format, method, activations), {}
    for name in names:
        layer = module.get_submodule(name)
        if name in quantized and name not in excluded:
            report[name] = f"left: it is already {layer.weight.format}"
        if name in excluded or not _has_matrix(layer):
            continue
        try:
            replacement = replacer.replacement(layer)
        except ValueError as obstacle:
            report[name] = f"left: {obstacle}"
            continue
        setattr(*_place(module, name), replacement)
        if (w := replacement.weight).format != format:
            report[name] = f"{w.format} instead: {misfit(format, w.shape[-1])}"
    return report


def _place(module: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The parent and attribute that hold a layer. In a shared block, two names have one place."""
    parent, _, child = name.rpartition(".")
    return module.get_submodule(parent), child


def _matching(names: list[str], patterns: list[str]) -> set[str]:
    found: set[str] = set()
    for pattern in patterns:
        if not (matches := [name for name in names if fnmatchcase(name, pattern)]):
            raise ValueError(
                f"quantize_: no module's whole name matches {pattern!r}. Use * for any text, "
                "and named_modules() to see the names."
            )
        found.update(matches, (name for name in names if fnmatchcase(name, f"{pattern}.*")))
    return found


def _has_matrix(layer: nn.Module) -> bool:
    return any(parameter.ndim > 1 for parameter in layer.parameters(recurse=False))


class _Replacer:
    def __init__(self, format: Format, method: str | None, activations: str | None) -> None:
        self._format, self._method, self._activations = format, method, activations
        self._done: dict[int, tuple[weakref.ref, QuantizedTensor]] = {}

    def replacement(self, layer: nn.Module) -> nn.Module:
        _require_replaceable(layer)
        w = self._quantized(layer.weight)
        if isinstance(layer, nn.Linear):
            made = Linear(w, layer.bias, activations=self._activations)
        elif isinstance(layer, nn.Embedding):
            made = Embedding(w)
            made.padding_idx = layer.padding_idx
        else:
            settings = "stride", "padding", "dilation", "padding_mode"
            made = Conv2d(w, layer.bias, **{name: getattr(layer, name) for name in settings})
        return made.to(layer.weight.dtype).train(layer.training)

    def _quantized(self, weight: nn.Parameter) -> QuantizedTensor:
        if (done := self._done.get(id(weight))) and done[0]() is weight:
            return done[1]
        values = weight.detach().movedim(1, -1)
        if (format := fitting(self._format, values.shape[-1])) is None:
            raise ValueError(misfit(self._format, values.shape[-1]))
        w = quantize(values, format, method=self._method)
        self._done[id(weight)] = weakref.ref(weight), w
        return w


def _require_replaceable(layer: nn.Module) -> None:
    # A subclass may compute something else, or have its weight read by its parent.
    if type(layer) not in _KINDS:
        raise ValueError(f"{type(layer).__name__} is not a plain Linear, Embedding or Conv2d")
    if torch_compat.has_hooks(layer) or "forward" in vars(layer):
        raise ValueError("its hooks would be lost")
    if getattr(layer, "groups", 1) != 1 or getattr(layer, "max_norm", None) is not None:
        raise ValueError("groups and max_norm are not supported")
    if not layer.weight.is_floating_point() or layer.weight.itemsize < 2:
        raise ValueError(f"its weight holds {layer.weight.dtype}")
