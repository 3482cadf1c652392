"""Fills an empty model from a checkpoint, a parameter at a time, so that few floats ever exist."""

import copy
import re
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)
from transformers.pytorch_utils import Conv1D

from tilequant.files.entries import blaming, listed, quoted
from tilequant.torch import state
from tilequant.torch.packed import PackedTensor
from tilequant.torch.planning import Request, Step

from .sources import Source


class NotLoaded(UserWarning):
    """A checkpoint has a tensor that its model has no place for."""


class Loader:
    """After `run`, it has the names that it `loaded`, those `left_over`, and a `report`."""

    def __init__(
        self,
        model: PreTrainedModel,
        request: Request | None,
        activations: str | None,
        device_of: Callable[[str], torch.device],
    ) -> None:
        self._model, self._activations, self._device_of = model, activations, device_of
        self._empty: dict[str, Tensor] = model.state_dict()
        steps = request.steps(model, model.all_tied_weights_keys) if request else []
        self._steps = {matrix.name: step for step in steps for matrix in step.matrices}
        self.loaded: set[str] = set()
        self.left_over: set[str] = set()
        self.report: dict[str, str] = {}

    @torch.no_grad()
    def run(self, source: Source, dtype: torch.dtype) -> None:
        wider = self._model._get_dtype_plan(dtype)
        for name, tensor in self._converted(source):
            with blaming(f"from_pretrained: {quoted(name)}"):
                is_wider = (wider[pattern] for pattern in wider if re.search(pattern, name))
                self._set(name, tensor, next(is_wider, self._empty[name].dtype), source.is_foreign)
            del tensor
            source.release()

    def _converted(self, source: Source) -> Iterator[tuple[str, Tensor]]:
        """Under the model's names, and in its shapes."""
        model, empty, prefix = self._model, self._empty, self._model.base_model_prefix
        renamings = [one for one in source.transforms if isinstance(one, WeightRenaming)]
        converters = [one for one in source.transforms if isinstance(one, WeightConverter)]
        by_pattern = {pattern: one for one in converters for pattern in one.source_patterns}
        jobs: dict[str, Any] = {}
        from_packed, decoded = set[str](), list[str]()

        def read(name: str, stored: str) -> Tensor:
            if isinstance(tensor := source.readers[stored](), PackedTensor):
                from_packed.add(name)
            return tensor

        for stored in sorted(source.readers, key=dot_natural_key):
            name, pattern = rename_source_key(stored, renamings, converters, prefix, empty)
            if name not in empty and stored in empty:
                name, pattern = stored, None
            if name not in empty:
                # AutoGPTQ gives every layer a bias.
                if not (name.endswith(".bias") and self._is_zero_bias(name, source, stored)):
                    self.left_over.add(name)
                continue
            if pattern is None and name in jobs:
                self.left_over.add(stored)
                continue
            if name not in jobs:
                converter = pattern and copy.deepcopy(by_pattern[pattern])
                jobs[name] = converter or WeightRenaming(stored, name)
            jobs[name].add_tensor(name, stored, pattern or stored, partial(read, name, stored))
        # The largest come first, while there is the most room for their floats.
        for name in sorted(jobs, key=lambda name: -empty[name].numel()):
            made = jobs.pop(name).convert(name, model=model, config=model.config)
            while made:
                target, tensor = made.popitem()
                tensor = tensor.pop() if isinstance(tensor, list) else tensor
                stays_floats = not isinstance(tensor, PackedTensor) and target not in self._steps
                if stays_floats and name in from_packed:
                    decoded.append(target)
                yield target, tensor
        if decoded and source.is_foreign:
            warnings.warn(
                f"from_pretrained: {listed(sorted(decoded))} had to be decoded, since the stored "
                "layers cannot be joined or split while packed. Experts cannot if they differ in "
                "format or in the order of their columns. Pass format= to quantize them again.",
                stacklevel=1,
            )

    def _is_zero_bias(self, name: str, source: Source, stored: str) -> bool:
        is_of_layer = name.removesuffix("bias") + "weight" in self._empty
        return is_of_layer and not source.readers[stored]().any()

    def _set(self, name: str, tensor: Tensor, dtype: torch.dtype, is_foreign: bool) -> None:
        path, _, attribute = name.rpartition(".")
        module, device = self._model.get_submodule(path), self._device_of(name)
        old, step = getattr(module, attribute), self._steps.get(name)
        if isinstance(tensor, PackedTensor) and isinstance(old, nn.Parameter):
            w = tensor.source.to(str(device))
            for matrix in step.matrices if step else ():
                self.report[matrix.label] = f"left: it is already {w.format}"
            is_inverted = isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
            if is_foreign and is_inverted and w._blocked_axis == w.ndim - 1:
                w = w.mT if isinstance(module, Conv1D) or w.format.name == "mxfp4" else w
        elif tensor.shape != old.shape:  # transformers may have been told to allow that
            shapes = f"it must have shape {tuple(old.shape)}, but has {tuple(tensor.shape)}."
            warnings.warn(f"{quoted(name)}: {shapes}", NotLoaded, stacklevel=1)
            return
        elif old.is_floating_point() and not (tensor.is_floating_point() and tensor.itemsize > 1):
            raise ValueError(f"it holds {tensor.dtype}, which may be codes that lack their scales.")
        else:
            w = self._quantized(step, tensor, module, device)
        if w is not None:
            new = state.parameter_like(old.to(dtype), w, module, activations=self._activations)
        else:
            floats = tensor.decoded() if isinstance(tensor, PackedTensor) else tensor
            new = floats.to(device, dtype, copy=True, memory_format=torch.contiguous_format)
            new = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
        new._is_hf_initialized = True  # or transformers would give it random values
        setattr(module, attribute, new)
        self.loaded.add(name)

    def _quantized(
        self, step: Step | None, floats: Tensor, module: nn.Module, device: torch.device
    ) -> Any:
        if step is None:
            return None
        note = "left: it is tied to a layer that is excluded" if step.left else step.note
        self.report |= {matrix.label: note for matrix in step.matrices if note}
        return step.quantized(floats.to(device), module) if step.format and not step.left else None
