"""What changes a GGUF tensor's meaning from outside it: other tensors, and metadata."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from .entries import Entry, Packed, listed

# GGUF has no transposed views. This key names the tensors that are stored as the view's transpose.
TRANSPOSED = "tilequant.transposed"
# These describe a layer's input, output or cache. Its weights are right without them.
_OF_ACTIVATIONS = (
    "bias", "input_scale", "k_scale", "v_scale",
    "input_min", "input_max", "output_min", "output_max",
)  # fmt: skip
_ROTATED = "prism.hadamard.weight_names", "prism.hadamard.inverse_weight_names"


class UnappliedCompanions(UserWarning):
    """Some weights are given as stored, and are the model's only together with something else."""


def unapplied(entries: Mapping[str, Entry], metadata: Mapping[str, Any]) -> Iterator[Warning]:
    """A warning for each kind that is left, once the scales that can be joined have been."""
    if companions := [name for name in entries if _is_companion(name, entries)]:
        yield UnappliedCompanions(
            f"{listed(companions)} may change the weights of the same name, which are given as "
            "stored. llama.cpp multiplies each matrix by its value in `.scale`."
        )
    if rotated := [name for key in _ROTATED for name in _names_under(key, metadata)]:
        yield UnappliedCompanions(
            f"{listed(rotated)} are stored rotated, so the input needs the Hadamard transform that "
            "the prism.hadamard metadata describes."
        )


def _is_companion(name: str, entries: Mapping[str, Entry]) -> bool:
    layer, _, suffix = name.rpartition(".")
    if suffix == "weight" or suffix in _OF_ACTIVATIONS or isinstance(entries[name], Packed):
        return False
    weight = entries.get(f"{layer}.weight", entries.get(layer))
    if weight is None or len(weight.shape) < 2:
        return False
    has_codes = not isinstance(weight, np.ndarray) or weight.itemsize == 1
    return "scale" in suffix or (has_codes and f"{layer}.weight" in entries)


def _names_under(key: str, metadata: Mapping[str, Any]) -> list[str]:
    names = metadata.get(key)
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def transposed_names(metadata: Mapping[str, Any]) -> set[str]:
    return set(_names_under(TRANSPOSED, metadata))


def restore_views(entries: dict[str, Entry], metadata: Mapping[str, Any]) -> None:
    """Gives the tensors that `TRANSPOSED` names the shapes that they were saved with."""
    for name in transposed_names(metadata) & entries.keys():
        if isinstance(entry := entries[name], Packed) and len(entry.shape) > 1:
            entries[name] = entry.transposed()
        elif isinstance(entry, np.ndarray) and entry.ndim > 1:  # another program decoded it
            entries[name] = entry.swapaxes(-1, -2)
