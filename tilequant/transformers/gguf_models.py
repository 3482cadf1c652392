"""A GGUF as transformers sees it: its config, its names, and the order of its rows.

All three come from transformers, whose own reader would decode the weights.
"""

import functools
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers import modeling_gguf_pytorch_utils as tables
from transformers.integrations.gguf import utils as transforms
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tilequant.files import Checkpoint, save
from tilequant.files.entries import Packed, quoted
from tilequant.torch.packed import PackedTensor

from .sources import Reader, Source

_ROPE_FACTORS = "rope_freqs.weight"
_SPACING = 2.0**12  # between a tracer's values, so that arithmetic on them shows


def config_of(checkpoint: Checkpoint) -> PreTrainedConfig:
    """transformers takes many seconds over a vocabulary, so it is shown a copy without one."""
    metadata = checkpoint.metadata
    if "general.architecture" not in metadata:
        raise ValueError(f"{checkpoint.path} has no general.architecture, so it is not a model.")
    short = {
        key: [""] if key.startswith("tokenizer.") and np.ndim(value[:1]) else value
        for key, value in metadata.items()
        if isinstance(value, list | np.ndarray)
    }
    with tempfile.TemporaryDirectory() as folder:
        stubs = dict.fromkeys(checkpoint, np.zeros(1, np.float32))
        save(Path(folder, "stub.gguf"), stubs, metadata=metadata | short)
        config = AutoConfig.from_pretrained(folder, gguf_file="stub.gguf")
    if "token_embd.weight" in checkpoint:
        config.vocab_size = checkpoint._entry("token_embd.weight").shape[0]
    _scale_positions(config, checkpoint)
    return config


def _scale_positions(config: PreTrainedConfig, checkpoint: Checkpoint) -> None:
    """transformers leaves this out, which shows only as worse text."""
    prefix = f"{checkpoint.metadata['general.architecture']}.rope.scaling."
    scaling = {k.removeprefix(prefix): v for k, v in checkpoint.metadata.items() if prefix in k}
    if _ROPE_FACTORS not in checkpoint and scaling.get("type", "none") == "none":
        return
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    if _ROPE_FACTORS in checkpoint and scaling.get("type", "none") != "none":
        raise ValueError(
            f"{checkpoint.path}: it has both {prefix}type and {_ROPE_FACTORS}, and transformers "
            "can follow only one of them."
        )
    if scaling.get("type") in ("linear", "yarn"):
        rope |= {"rope_type": scaling["type"], "factor": float(scaling.get("factor", 1))}
        if scaling["type"] == "yarn":
            length = scaling.get("original_context_length", config.max_position_embeddings)
            rope["original_max_position_embeddings"] = int(length)
    elif _ROPE_FACTORS not in checkpoint:
        raise ValueError(f"{checkpoint.path}: its {prefix}type is not linear or yarn.")
    elif rope["rope_type"] == "default":
        # The file has what each frequency is divided by. Llama 3.1 to 3.3 differ in one setting.
        factors = np.asarray(checkpoint[_ROPE_FACTORS], np.float64)
        rope |= {"rope_type": "llama3", "factor": factors.max().item(), "low_freq_factor": 1.0}
        rope |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
        plain = rope["rope_theta"] ** -(np.arange(len(factors)) / len(factors))
        scaled = ROPE_INIT_FUNCTIONS["llama3"](config)[0].numpy()
        if scaled.shape != factors.shape or not np.allclose(scaled * factors, plain, 1e-4, 0):
            raise ValueError(f"{checkpoint.path}: {_ROPE_FACTORS} is not Llama 3's scaling.")


def source_of(path: str, model: PreTrainedModel, device: str, dtype: torch.dtype) -> Source:
    read = Reader(path, device, dtype)
    architecture = read.checkpoint.metadata["general.architecture"]
    if transforms.is_gguf_arch_supported(architecture):  # in torch, which packed tensors follow
        mapping = transforms.get_gguf_conversion_mapping(architecture, model.config)
        return Source(read.readers(), mapping, read.release)
    return Source(_processed(read, model, architecture), [], read.release)


def _processed(read: Reader, model: PreTrainedModel, architecture: str) -> dict[str, Any]:
    """transformers rearranges most architectures in NumPy. To follow that without decoding, it is
    given a *tracer* in place of each matrix: an array that holds only the number of each row.
    """
    kind = tables.TENSOR_PROCESSORS.get(architecture, tables.TensorProcessor)
    config = model.config
    processor = kind({**config.to_dict(), **{k: getattr(config, k) for k in config.attribute_map}})
    names = _names_in(model, processor)
    found: dict[str, Any] = {}
    starts, rows = {}, 0

    def process(name: str, array: np.ndarray) -> None:
        parsed = {"tensors": found}
        result = processor.process(array, name, tensor_key_mapping=names, parsed_parameters=parsed)
        if result.name is not None:
            found[names.get(result.name, result.name)] = result.weights

    for name in read.checkpoint:
        entry = read.checkpoint._entry(name)
        if name == _ROPE_FACTORS:
            continue
        if not isinstance(entry, Packed) and (len(entry.shape) < 2 or "ssm_" in name):
            process(name, np.array(read.checkpoint[name], np.float32))
            continue
        *leading, columns = entry.shape
        starts[name], rows = rows, rows + int(np.prod(leading))
        tracer = (np.arange(starts[name], rows).reshape(*leading, 1) + 1) * _SPACING
        try:
            process(name, tracer)
        except ValueError:  # it is reshaped by its true width
            process(name, np.broadcast_to(tracer, (*leading, columns)))
            latest = next(reversed(found))
            found[latest] = found[latest][..., :1].copy()

    def reader(name: str, array: np.ndarray) -> Any:
        if array.dtype == np.float32:
            return functools.partial(torch.tensor, array)
        return functools.partial(_traced, read, starts, name, array)

    return {name: reader(name, np.asarray(array)) for name, array in found.items()}


def _names_in(model: PreTrainedModel, processor: Any) -> dict[str, str]:
    """transformers would build gguf's table again for every submodule, which takes seconds."""
    names: dict[str, str] = {}
    for prefix, part in (f"{model.base_model_prefix}.", model.base_model), ("", model):
        alone = SimpleNamespace(
            config=model.config, state_dict=part.state_dict, named_children=list
        )
        names |= tables.get_gguf_hf_weights_map(alone, processor, qual_name=prefix)
    return names


def _traced(read: Reader, starts: dict[str, int], name: str, tracer: np.ndarray) -> Tensor:
    """The tensor whose rows are those that `tracer` numbers."""
    if tracer.shape[-1] > 1:
        return _traced(read, starts, name, tracer.swapaxes(-1, -2)).mT
    numbers, firsts = tracer[..., 0] / _SPACING - 1, np.array([*starts.values()])
    if (numbers % 1).any() or numbers.min() < 0:
        raise ValueError(f"transformers changes the values of {quoted(name)}, or lacks a part.")
    owners = np.searchsorted(firsts, numbers, "right") - 1
    parts = []
    for owner in dict.fromkeys(owners.reshape(-1, owners.shape[-1])[0].tolist()):
        source = read([*starts][owner])
        rows = (numbers[owners == owner] - firsts[owner]).astype(np.int64)
        rows = rows.reshape(*numbers.shape[:-1], -1)
        is_whole = rows.shape == source.shape[:-1] and (np.diff(rows.ravel()) == 1).all()
        if not is_whole:
            index = np.unravel_index(rows, source.shape[:-1])
            source = source[index[0] if len(index) == 1 else index]
        parts.append(source.converted() if isinstance(source, PackedTensor) else source)
    return parts[0] if len(parts) == 1 else torch.cat(parts, -2)
