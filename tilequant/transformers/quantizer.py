"""Our side of transformers' quantizer interface: it loads, finishes and saves a model."""

import warnings
from collections import defaultdict
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.integrations.accelerate import get_device
from transformers.quantizers import HfQuantizer, register_quantizer

from tilequant.core import hardware
from tilequant.files import native
from tilequant.files.entries import listed
from tilequant.torch import placing, state
from tilequant.torch.packed import PackedTensor

from . import experts, fusion, gguf_models, graphs
from .config import METHOD, Config, Formats
from .loading import Loader, NotLoaded
from .sources import AS_IN_THE_MODEL, source_in


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    """It loads the weights itself, before transformers would, and hides them from that pass.

    transformers knows only our parts and not the tensors that they make, and would keep a whole
    float file's pages in memory.
    """

    quantization_config: Config
    is_trainable = is_compileable = True
    is_qat_trainable = True  # or `Trainer` would refuse to train a new head without adapters

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def update_device_map(self, device_map: Any) -> Any:
        if isinstance(device_map, str):  # "auto" and its kin would count the weights as floats
            return {"": 0 if torch.cuda.is_available() else "cpu"}
        if device_map and "disk" in device_map.values():
            raise ValueError("from_pretrained: packed weights cannot be offloaded to a disk.")
        return device_map

    def _process_model_before_weight_loading(
        self, model: PreTrainedModel, device_map: Any, checkpoint_files: Any, **_: Any
    ) -> None:
        config, dtype = self.quantization_config, model.config.dtype
        if not (checkpoint_files or config._gguf):
            raise ValueError(
                "from_pretrained: Config needs files. With a state_dict, use quantize_."
            )

        def device_of(name: str) -> torch.device:
            return _named(get_device(device_map, name))

        places = {str(_named(place)) for place in (device_map or {"": "cpu"}).values()}
        first = places.pop() if len(places) == 1 else "cpu"
        request = None if self.pre_quantized else config._request()
        with torch.device("cpu"):  # the model is being built on the meta device
            loader = Loader(model, request, config.activations, device_of)
            if config._gguf:
                loader.run(gguf_models.source_of(config._gguf, model, first, dtype), dtype)
            else:
                loader.run(source_in(checkpoint_files, model, first, dtype), dtype)

        names = SimpleNamespace(missing_keys=set(), unexpected_keys=loader.left_over)
        model._adjust_missing_and_unexpected_keys(names)
        if names.unexpected_keys:
            problem = (
                f"{type(model).__name__} has no use for {listed(sorted(names.unexpected_keys))}."
            )
            warnings.warn(problem, NotLoaded, stacklevel=1)

        def hide(module: nn.Module, entries: dict[str, Any], *_: Any) -> None:
            for name in loader.loaded:
                entries.pop(name, None)

        ignored, model._keys_to_ignore_on_load_unexpected = (
            model._keys_to_ignore_on_load_unexpected,
            {".*"},
        )
        self._undo = model.register_state_dict_post_hook(hide), ignored
        model.quantization_report, config._gguf = loader.report, None

    def update_weight_conversions(self, weight_conversions: Any, model: Any = None) -> list:
        return []

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **_: Any) -> Any:
        hook, model._keys_to_ignore_on_load_unexpected = self.__dict__.pop("_undo")
        hook.remove()
        names = defaultdict(list)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if isinstance(parameter, PackedTensor):
                names[id(parameter)].append(name)
        for tied in names.values():
            placing.place(model, tied, model.get_parameter(tied[0]))
        _finish(model, self)
        return model

    def get_state_dict_and_metadata(self, model: PreTrainedModel) -> tuple[dict, dict]:
        """Under the model's own names: codes cannot be split as the original's floats were."""
        entries, seen = model.state_dict(), set()
        ties = model.get_expanded_tied_weights_keys(all_submodels=True)
        parameters = dict(model.named_parameters(remove_duplicate=False))
        for name in sorted(parameters, key=ties.__contains__):
            if not isinstance(w := parameters[name], PackedTensor) or name not in entries:
                continue
            if name in ties and id(w) in seen:
                for suffix in native.SUFFIXES:
                    entries.pop(name + suffix, None)
            elif isinstance(entries[name], PackedTensor):  # its module is new, and has no hooks
                entries |= state.arrays_of(name, w)
            seen.add(id(w))
        # A table that the model can compute again would come back as floats.
        unsaved = model._keys_to_ignore_on_save or ()
        model._keys_to_ignore_on_save = {
            k for k in unsaved if k + native.DESCRIPTION not in entries
        }
        model.config.quantization_config, model._weight_conversions = self.quantization_config, []
        return entries, {AS_IN_THE_MODEL: ""}


def _named(device: Any) -> torch.device:
    name = str(torch.device(device))
    return torch.device(name if name == "cpu" else hardware.present("from_pretrained", name).name)


def _finish(model: nn.Module, quantizer: Quantizer) -> None:
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.hf_quantizer = quantizer
        experts.route(module)
        fusion.fuse(module)
    graphs.replay_steps(model)


def adopt(model: nn.Module, format: Formats, activations: str | None) -> None:
    """After `quantize_`, so that `save_pretrained` writes what `from_pretrained` opens."""
    _finish(model, Quantizer(Config(format, activations=activations)))


def disown(model: PreTrainedModel) -> None:
    """For a model with nothing packed, so that it converts and saves as transformers' own would."""
    quantizer = model.hf_quantizer
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            quantizer.remove_quantization_config(module)
            vars(module.config).pop("_is_quantized", None)
