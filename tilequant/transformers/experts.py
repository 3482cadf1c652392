"""Runs transformers' stacked experts through `routed_matmul`, which reads only those chosen."""

import copy

from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from tilequant.torch import ops
from tilequant.torch.functions import autocast, holds_matrices

from .config import METHOD


def route(module: nn.Module) -> None:
    """For any module that declares its layout with `use_experts_implementation`."""
    if hasattr(module, "has_gate") and hasattr(module, "is_transposed") and _is_packed(module):
        module.config = copy.copy(module.config)  # models with floats may share the original
        module.config._experts_implementation = METHOD


def _first_name(module: nn.Module) -> str:
    return "gate_up_proj" if module.has_gate else "up_proj"


def _is_packed(module: nn.Module) -> bool:
    stacks = (getattr(module, name, None) for name in (_first_name(module), "down_proj"))
    return all(holds_matrices(w, 3) for w in stacks) and not module._is_expert_parallel


def _project(module: nn.Module, name: str, x: Tensor, routes: Tensor) -> Tensor:
    w = getattr(module, name)
    outputs, sums_rows = w.form.product(transposes=not module.is_transposed)
    y = ops.routed(x, w.key, routes, outputs, sums_rows, w.form.activations)
    return y + getattr(module, f"{name}_bias")[routes].to(y.dtype) if module.has_bias else y


def _forward(
    module: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    if not _is_packed(module):  # a state dict has brought floats
        return ALL_EXPERTS_FUNCTIONS["auto"](module, hidden_states, top_k_index, top_k_weights)
    routes = top_k_index
    inner = _project(module, _first_name(module), autocast(hidden_states), routes).flatten(0, 1)
    inner = module._apply_gate(inner) if module.has_gate else module.act_fn(inner)
    y = _project(module, "down_proj", inner.unflatten(0, routes.shape), routes)
    if module.has_post_expert_norm:
        y = module._apply_post_expert_norm(y.flatten(0, 1), routes.flatten()).view_as(y)
    return (y * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


ALL_EXPERTS_FUNCTIONS.register(METHOD, _forward)
