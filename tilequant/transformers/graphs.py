"""Replays the steps of `generate` as a CUDA graph, when its cache is static.

transformers would call `torch.compile`, which takes a minute, and cannot see the fused layers. It
still does for a model whose layers are not all fused, or a cache with a sliding window.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import StaticLayer

from tilequant.interop.torch_compat import has_hooks

from .fusion import FusedForward

_MASK_ALIGNMENT = 16  # of a mask's rows, without which torch's attention copies it in every layer


def replay_steps(model: nn.Module) -> None:
    is_fused = any(isinstance(vars(one).get("forward"), FusedForward) for one in model.modules())
    if is_fused and hasattr(model, "generate"):
        model.get_compiled_call = StepCompiler(model)


class StepCompiler:
    """Stands as a model's `get_compiled_call`, which each `generate` asks once. Pickles name it."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)  # a cycle would keep a model until the collector ran
        self._history = _History()

    def __reduce__(self) -> tuple[Any, ...]:
        return StepCompiler, (self._model(),)

    def __call__(self, compile_config: Any) -> Callable[..., Any]:
        model: Any = self._model()
        if compile_config is None and _can_be_captured(model):
            return _Steps(model, self._history)
        return type(model).get_compiled_call(model, compile_config)


def _can_be_captured(model: Any) -> bool:
    """A replay runs no Python, so nothing may watch a step, or choose by its data."""
    layers = getattr(model.get_decoder(), "layers", ())
    forwards = [vars(layer).get("forward") for layer in layers]
    if not forwards or not all(
        isinstance(one, FusedForward) and one.is_usable() for one in forwards
    ):
        return False
    if len({str(one.device) for one in model.parameters()}) > 1 or model.device.type != "cuda":
        return False
    kind = str(model.config.get_text_config(decoder=True).rope_parameters)
    is_watched = any(has_hooks(one) for one in model.modules())
    is_dynamic = "dynamic" in kind or "longrope" in kind
    return model._can_compile_fullgraph and not (is_watched or is_dynamic or model.training)


class _History(threading.local):
    """What one thread keeps of a model, from one `generate` to the next.

    warm    the layouts of steps that have run. Kernels and plans are made then, not in a capture.
    latest  by device: a stream, and the graph that keeps their shared pool of memory alive
    """

    def __init__(self) -> None:
        self.warm: set[str] = set()
        self.latest: dict[Any, tuple] = {}


class _Steps:
    """A step that is like the one before it is captured, and then replayed."""

    def __init__(self, model: nn.Module, history: _History) -> None:
        self._model, self._history = model, history
        self._graph: Any = None
        self._signature: Any = None

    def __call__(self, **inputs: Any) -> Any:
        if not _is_static(inputs.get("cache")):
            return type(self._model).get_compiled_call(self._model, None)(**inputs)
        if (signature := _signature_of(inputs)) is None:
            return self._model(**inputs)
        if signature != self._signature:
            layout = repr((self._model.dtype, signature[0]))
            is_ready = self._signature is None and layout in self._history.warm
            self._graph, self._signature = None, signature
            if not is_ready:
                self._history.warm.add(layout)
                return self._model(**inputs)
        with torch.cuda.device(self._model.device):
            if self._graph is None:
                self._capture(inputs)
            for static, given in zip(_tensors_in(self._inputs), _tensors_in(inputs), strict=True):
                static.copy_(given)
            self._graph.replay()
            # Assisted decoding keeps each step's logits.
            return type(self._outputs)(**{**self._outputs, "logits": self._outputs.logits.clone()})

    def _capture(self, inputs: dict[str, Any]) -> None:
        self._inputs, graph, device = (
            _mapped(torch.clone, inputs),
            torch.cuda.CUDAGraph(),
            self._model.device,
        )
        stream, earlier = self._history.latest.get(device) or (torch.cuda.Stream(), None)
        with torch.cuda.stream(stream):
            graph.capture_begin(earlier and earlier.pool(), capture_error_mode="thread_local")
            try:
                masks = {"attention_mask": self._inputs.get("attention_mask")}
                self._outputs = self._model(**self._inputs | _mapped(self._additive, masks))
            finally:
                graph.capture_end()
        self._graph, self._history.latest[device] = graph, (stream, graph)

    def _additive(self, mask: Tensor) -> Tensor:
        """As torch's attention would make it, but once for all the layers."""
        if mask.dtype is not torch.bool or mask.ndim != 4:
            return mask
        *outer, keys = mask.shape
        rows = mask.new_zeros((*outer, keys + -keys % _MASK_ALIGNMENT), dtype=self._model.dtype)
        return rows[..., :keys].masked_fill_(~mask, -torch.inf)


def _mapped(function: Callable[[Tensor], Any], inputs: dict[str, Any]) -> dict[str, Any]:
    """Some models have a mask for each kind of layer, in a dictionary."""

    def of(one: Any) -> Any:
        if isinstance(one, dict):
            return _mapped(function, one)
        return function(one) if isinstance(one, Tensor) else one

    return {name: of(one) for name, one in inputs.items()}


def _tensors_in(inputs: dict[str, Any]) -> list[Tensor]:
    _mapped((found := list[Tensor]()).append, inputs)
    return found


def _is_static(cache: Any) -> bool:
    kinds = {type(layer) for layer in getattr(cache, "layers", ())}
    return kinds == {StaticLayer} and not cache.offloading


def _signature_of(inputs: dict[str, Any]) -> Any:
    """All that a graph takes to be constant. None unless this is a plain step of one token."""
    ids, layers = inputs.get("input_ids"), inputs["cache"].layers
    if ids is None or ids.shape[-1] != 1 or not all(layer.is_initialized for layer in layers):
        return None
    if any(value for name, value in inputs.items() if name.startswith("output_")):
        return None  # the caller would keep each step's, and a replay overwrites them
    # A beam search replaces the cache's tensors.
    addresses = [one.data_ptr() for layer in layers for one in (layer.keys, layer.values)]
    return layers[0].keys.shape, addresses, _mapped(lambda one: (one.shape, one.dtype), inputs)
