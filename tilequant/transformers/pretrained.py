"""`from_pretrained`: finds a checkpoint's files, config and class, and refuses a partial load."""

import copy
import os
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import cached_file

from tilequant.core import hardware
from tilequant.files import folders, load
from tilequant.files.entries import listed
from tilequant.torch.packed import PackedTensor

from . import gguf_models
from .config import METHOD, Config, Formats
from .loading import NotLoaded
from .quantizer import disown

_OP = "from_pretrained"
_FOR_THE_HUB = "cache_dir force_download local_files_only revision subfolder token"


def from_pretrained(
    path: str | os.PathLike[str],
    *,
    format: Formats = None,
    device: Any = "cpu",
    dtype: Any = None,
    activations: str | None = None,
    **options: Any,
) -> PreTrainedModel:
    """A transformers model whose weights stay packed, from a hub name, a folder or a GGUF.

    format   quantizes float weights as they load, as `tilequant.torch.quantize_` would. Its report
             is the model's `quantization_report`.
    dtype    of the activations and of all that stays floats. By default it is float32 on the CPU,
             and the checkpoint's on a GPU. A model that we saved keeps its own.
    options  `method` and `exclude`, as for `quantize_`. The rest go to transformers.

    >>> config = transformers.GPT2Config(n_embd=64, n_head=2, n_layer=1, vocab_size=50257)
    >>> transformers.GPT2LMHeadModel(config).save_pretrained("tiny")
    >>> model = tq.transformers.from_pretrained("tiny", format="q4_0")
    >>> model.transformer.h[0].mlp.c_fc.weight
    QuantizedTensor(q4_0, shape=(64, 256), 4.5 bits per weight, device='cpu')
    >>> model.quantization_report["lm_head"]
    'q8_0 instead: a tied embedding needs more bits'
    """
    own = {name: options.pop(name) for name in ("method", "exclude") if name in options}
    settings = Config(format, activations=activations, **own)
    if taken := options.keys() & {"device_map", "quantization_config", "output_loading_info"}:
        raise TypeError(f"{_OP}: it sets {min(taken)} itself. Give transformers' own a Config.")
    dtype = options.pop("torch_dtype", None) if dtype is None else dtype
    device = hardware.present(_OP, device).name
    # On a GPU transformers would download kernels, and patch them into the layers that we fuse.
    options.setdefault("use_kernels", False)
    hub = {name: options[name] for name in _FOR_THE_HUB.split() if name in options}
    name, file = _located(os.fspath(path), options.pop("gguf_file", None), hub)

    config = options.pop("config", None)
    is_gguf = file is not None and file.suffix.lower() == ".gguf"
    if not isinstance(config, PreTrainedConfig):
        if file and is_gguf and config is None:
            config = gguf_models.config_of(load(file))
        else:
            trust = options.get("trust_remote_code")
            config = AutoConfig.from_pretrained(config or name, trust_remote_code=trust, **hub)
    config, stored = _without_quantization(config, options)
    if stored.get("quant_method") == METHOD:
        settings.activations = activations or stored.get("activations")
    elif file is None:  # config.json need not mention the settings that lie beside it
        for beside in folders.OTHER_CONFIGS:
            cached_file(name, beside, _raise_exceptions_for_missing_entries=False, **hub)
    if dtype is None and stored.get("quant_method") != METHOD:
        dtype = torch.float32 if device == "cpu" else torch.float16 if is_gguf else None

    if is_gguf:
        settings._gguf, options["state_dict"] = str(file), {}
        options.setdefault("generation_config", GenerationConfig.from_model_config(config))
    elif file is not None:
        config.transformers_weights = file.name
    with warnings.catch_warnings():
        warnings.simplefilter("error", NotLoaded)
        try:
            model, outcome = _class_for(config, is_gguf).from_pretrained(
                None if is_gguf else name,
                config=config,
                dtype=dtype,
                device_map=None if device == "cpu" else {"": device},
                quantization_config=settings,
                output_loading_info=True,
                **options,
            )
        except NotLoaded as problem:
            raise ValueError(f"{path}: {problem}") from None
    if missing := sorted(outcome["missing_keys"]):
        raise ValueError(f"{path}: it lacks {listed(missing)}, which {type(model).__name__} needs.")
    vars(model.config).pop("transformers_weights", None)
    if format is None and stored.get("quant_method") == METHOD:
        settings.format = stored.get("format")
    if not any(isinstance(parameter, PackedTensor) for parameter in model.parameters()):
        disown(model)
    model.name_or_path = model.config.name_or_path = os.fspath(path)
    return model


def _located(path: str, gguf_file: str | None, hub: dict[str, Any]) -> tuple[str, Path | None]:
    """What transformers is to open, and the file in it, unless it can find that by itself."""
    if gguf_file is not None:
        return path, Path(cached_file(path, gguf_file, **hub))
    if os.path.isdir(path):
        folder = Path(path, hub.get("subfolder", ""))
        if any(folder.glob("model.safetensors*")) or any(folder.glob("pytorch_model*")):
            return path, None
        file = folders.model_in(folder)
    elif os.path.isfile(path):
        file, path = Path(path), str(Path(path).parent)
    elif path.lower().endswith((".gguf", ".safetensors")):
        raise FileNotFoundError(f"{_OP}: there is no file {path}.")
    else:
        return path, None
    return path, file


def _without_quantization(config: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A copy, or transformers would call on another library. `load` reads those settings itself."""
    config = copy.deepcopy(config)
    found: Any = {}
    for part in config.get_text_config(decoder=True), config:
        found = vars(part).pop("quantization_config", None) or found
    # MLX's key and compressed-tensors' older one would be saved again, beside arrays of ours.
    for key, mark in ("quantization", "bits"), ("compression_config", "config_groups"):
        if isinstance(older := vars(config).get(key), dict) and mark in older:
            delattr(config, key)
    for name in [name for name in options if hasattr(config, name) and name[0] != "_"]:
        setattr(config, name, options.pop(name))  # as transformers does with a config of its own
    return config, found if isinstance(found, dict) else found.to_dict()


def _class_for(config: PreTrainedConfig, is_gguf: bool) -> Any:
    remote = [name for name in getattr(config, "auto_map", ()) if name.startswith("AutoModel")]
    for name in *(config.architectures or ()), *sorted(remote, key=len, reverse=True):
        if hasattr(transformers, name):
            return getattr(transformers, name)
    if not is_gguf:
        return transformers.AutoModel
    is_pair = config.is_encoder_decoder
    kinds = transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING if is_pair else None
    return (kinds or transformers.MODEL_FOR_CAUSAL_LM_MAPPING)[type(config)]
