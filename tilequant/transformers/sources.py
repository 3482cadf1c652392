"""A checkpoint's tensors as torch's, each read when it is asked for, and how they are named."""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    WeightTransform,
)
from transformers.modeling_utils import load_state_dict

from tilequant.core.raw_rows import drop_if_mapped
from tilequant.files import Checkpoint, load, native
from tilequant.files.checkpoint import open_file
from tilequant.files.gguf_companions import UnappliedCompanions
from tilequant.files.layouts.leftovers import is_for_activations
from tilequant.files.recognition import UnreadLayers
from tilequant.interop import host_arrays
from tilequant.tensor import QuantizedTensor
from tilequant.torch.packed import PackedTensor

# In a file's metadata: its tensors have the model's own names and shapes, and need no converting.
AS_IN_THE_MODEL = "tilequant.as_in_the_model"


class Source(NamedTuple):
    """`release` lets go of the file's pages that the tensors read so far have used.

    is_foreign  its packed layers are (N, K), whatever the model's own are
    """

    readers: Mapping[str, Callable[[], Tensor]]
    transforms: list[WeightTransform]
    release: Callable[[], None]
    is_foreign: bool = False


class Reader:
    def __init__(self, path: str, device: str, dtype: torch.dtype) -> None:
        with warnings.catch_warnings():
            for kind in UnreadLayers, UnappliedCompanions:
                warnings.simplefilter("error", kind)
            try:
                self.checkpoint: Checkpoint = load(path, device=device)
            except (UnreadLayers, UnappliedCompanions) as doubt:
                raise ValueError(f"{path}: {str(doubt).removeprefix('load: ')}") from None
        self.dtype, self._mapped = dtype, list[np.ndarray]()

    def __call__(self, name: str) -> Tensor:
        """Floats are a view of the file."""
        if isinstance(tensor := self.checkpoint[name], QuantizedTensor):
            return PackedTensor.of(tensor, self.dtype)
        self._mapped.append(tensor)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            return torch.as_tensor(host_arrays.in_kind(torch.empty(0), tensor))

    def release(self) -> None:
        while self._mapped:
            drop_if_mapped(self._mapped.pop())

    def readers(self) -> dict[str, Callable[[], Tensor]]:
        return {name: functools.partial(self, name) for name in self.checkpoint}


def source_in(files: list[str], model: PreTrainedModel, device: str, dtype: torch.dtype) -> Source:
    transforms = get_model_conversion_mapping(model)
    if not files[0].endswith(".safetensors"):
        state: dict[str, Any] = {}
        for file in files:
            state |= load_state_dict(file)
        takers = {name: functools.partial(state.pop, name) for name in state}
        return Source(takers, transforms, lambda: None)

    read, own = Reader(files[0], device, dtype), model.state_dict()
    readers = {k: one for k, one in read.readers().items() if k in own or not is_for_activations(k)}
    if AS_IN_THE_MODEL in read.checkpoint.metadata:
        # Another class may hold the same layers under other names.
        is_this_class = readers.keys() <= own.keys()
        transforms = [t for t in transforms if isinstance(t, WeightRenaming) and not is_this_class]
    elif any(".switch_mlp." in name and name not in own for name in readers):
        transforms = [*transforms, *_for_mlx_experts(transforms)]
    stored = (open_file(shard).contents.entries for shard in read.checkpoint._shards)
    is_ours = any(name.endswith(native.DESCRIPTION) for names in stored for name in names)
    for name in [name for name in readers if name.removesuffix(".weight") in own]:
        readers[name.removesuffix(".weight")] = readers.pop(name)  # gpt-oss's stacks of experts
    return Source(readers, transforms, read.release, is_foreign=not is_ours)


def _for_mlx_experts(transforms: list[WeightTransform]) -> list[WeightTransform]:
    """mlx-lm stacks each projection's experts itself, under `switch_mlp`.

    They fit only a model that stacks its experts and puts the gate's rows before the up
    projection's. One that transposes or interleaves them could have the same shapes.
    """
    if not any(
        isinstance(one, WeightConverter)
        and one.target_patterns[0].endswith("experts.gate_up_proj")
        and [type(step) for step in one.operations] == [MergeModulelist, Concatenate]
        for one in transforms
    ):
        return []
    gate, up, down = (f".switch_mlp.{name}_proj.weight" for name in ("gate", "up", "down"))
    return [
        WeightConverter([gate, up], ".experts.gate_up_proj", [Concatenate(dim=1)]),
        WeightRenaming(down, ".experts.down_proj"),
    ]
