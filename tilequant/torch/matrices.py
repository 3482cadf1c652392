"""Finds a model's matrices, and what each is for. That decides its blocks, and its least bits."""

from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase
from math import prod
from typing import Any, NamedTuple

from torch import Tensor, nn

from tilequant.core.mixtures import SHORTEST_ROW
from tilequant.interop import torch_compat

HEAD, TIED = "the output head", "a tied embedding"
POSITIONS, UNKNOWN = "a table of positions", "a matrix of unknown use"
_HEADS = "lm_head", "classifier", "score"
_POSITION_TABLES = "*pos*", "wpe", "*relative*", "*rel_*", "*token_type*"
# Not multiplied, or else a router, where a small error sends a token to another expert.
_KEPT = "*bias*", "*norm*", "*scale*", "*_log", "*router*", "*gate.weight", "*_token"


class Matrix(NamedTuple):
    """One name of a parameter. A tied one has several.

    axis       the one that products sum over, or None if it is to be packed as one row an output
    sensitive  what it is, if that needs more bits than the rest
    obstacle   why it must stay as floats
    """

    layer: str
    attribute: str
    axis: int | None = -1
    sensitive: str | None = None
    obstacle: str | None = None

    @property
    def name(self) -> str:
        return f"{self.layer}.{self.attribute}".lstrip(".")

    @property
    def label(self) -> str:
        return self.layer if self.attribute == "weight" and self.layer else self.name

    def rows_of(self, values: Tensor) -> Tensor:
        return values.flatten(1) if self.axis is None else values.movedim(self.axis, -1)

    def columns(self, shape: Any) -> int:
        return prod(shape[1:]) if self.axis is None else shape[self.axis]


def tied_groups(model: nn.Module, ties: dict[str, str]) -> list[list[Matrix]]:
    """The matrices that share each parameter, or will once `ties` take each name to its source."""
    heads = {id(head) for module in model.modules() if (head := _head_of(module)) is not None}
    groups, adapters = defaultdict(list), tuple(_adapters_in(model))
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name, parameter in parameters.items():
        if parameter.ndim < 2:
            continue
        layer, _, attribute = name.rpartition(".")
        matrix = _described(Matrix(layer, attribute), module := model.get_submodule(layer))
        if name.startswith(adapters):
            matrix = matrix._replace(obstacle="it is an adapter, and stays trainable")
        elif not parameter.is_floating_point() or parameter.itemsize < 2:
            matrix = matrix._replace(obstacle=f"its weight holds {parameter.dtype}")
        elif id(module) in heads or layer.rpartition(".")[2] in _HEADS:
            matrix = matrix._replace(sensitive=HEAD)
        groups[id(parameters.get(ties.get(name, name), parameter))].append(matrix)

    def marked(group: list[Matrix]) -> list[Matrix]:
        kinds = {isinstance(model.get_submodule(one.layer), nn.Embedding) for one in group}
        return [one._replace(sensitive=TIED) for one in group] if len(kinds) > 1 else group

    return [marked(group) for group in groups.values()]


def _head_of(module: nn.Module) -> nn.Module | None:
    try:
        return module.get_output_embeddings()
    except (AttributeError, NotImplementedError):  # only transformers' models say
        return None


def _adapters_in(model: nn.Module) -> Iterator[str]:
    """peft's layers list their trainable parts, and its models may hold a learnt prompt."""
    for name, module in model.named_modules(remove_duplicate=False):
        prompts = ["prompt_encoder"] * hasattr(module, "peft_config")
        for part in *getattr(type(module), "adapter_layer_names", ()), *prompts:
            yield f"{name}.{part}.".lstrip(".")


def _described(matrix: Matrix, module: nn.Module) -> Matrix:
    shape = torch_compat.parameters_of(module)[matrix.attribute].size()
    is_weight = matrix.attribute == "weight"
    if is_weight and isinstance(module, nn.Embedding):
        if module.max_norm is not None:
            return matrix._replace(obstacle="max_norm changes its rows in place")
        is_positions = _is_named(matrix.layer.rpartition(".")[2], _POSITION_TABLES)
        return matrix._replace(sensitive=POSITIONS if is_positions else None)
    if is_weight and isinstance(module, nn.Linear):
        return matrix
    if is_weight and type(module).__name__ == "Conv1D":  # transformers' (K, N) linear layer
        return matrix._replace(axis=0)
    if is_weight and isinstance(module, nn.Conv1d | nn.Conv2d) and module.groups == 1:
        return matrix._replace(axis=1)
    if isinstance(module, nn.MultiheadAttention) and matrix.attribute.endswith("proj_weight"):
        return matrix
    if isinstance(module, nn.RNNBase):
        return matrix._replace(obstacle="torch's recurrent layers need floats")
    if _is_named(".".join(matrix.name.split(".")[-1 - is_weight :]), _KEPT):
        return matrix._replace(obstacle="by its name, it is a router or is not multiplied")
    if len(shape) == 3 and "expert" in f"{matrix.name} {type(module).__name__}".lower():
        return matrix._replace(axis=-2 if getattr(module, "is_transposed", False) else -1)
    if max(shape) == prod(shape) or prod(shape[1:]) < SHORTEST_ROW:
        return matrix._replace(obstacle="it is a vector, or its rows are short")
    return matrix._replace(axis=-1 if shape[-1] >= SHORTEST_ROW else None, sensitive=UNKNOWN)


def _is_named(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name.lower(), pattern) for pattern in patterns)
