"""Calibrates a checkpoint's matrices on a text, and gives them back as the checkpoint has them.

transformers renames, joins, stacks and reorders what it loads. So each stored row is found in the
model by its values, which needs no table of names and cannot pair the wrong rows.
"""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tilequant.core.facts import BlockQuantFact
from tilequant.core.format import Format
from tilequant.core.indexing import regrouped
from tilequant.create.budgets import Sensitivity
from tilequant.create.host_source import HostSource
from tilequant.files.entries import Packed
from tilequant.interop import host_arrays
from tilequant.tensor import QuantizedTensor
from tilequant.torch.calibration import calibrate, is_multiplied
from tilequant.torch.matrices import tied_groups
from tilequant.torch.placing import unpack
from tilequant.torch.planning import Step
from tilequant.torch.replaying import Call
from tilequant.torch.sensitivity import sensitivities

from .pretrained import from_pretrained
from .texts import tokenizer_of, windows_of

_FEW_TOKENS = 2048
_WINDOWS_ON_A_GPU = 16  # in a batch. Every batch takes the whole model there and back once.


class Place(NamedTuple):
    """A stored tensor's shape, and which flat `rows` of which `parameter` it holds."""

    shape: tuple[int, ...]
    parameter: str
    rows: np.ndarray


class Calibration:
    """A checkpoint as a model of floats on the CPU. Its blocks go to `device` one at a time."""

    def __init__(
        self, path: str, sources: Mapping[str, HostSource], device: str, *text: Any
    ) -> None:
        """`text` is the text, the length of its windows, and the most tokens to take."""
        kinds = {source.dtype.name for source in sources.values()}
        dtype = getattr(torch, kinds.pop() if device != "cpu" and len(kinds) == 1 else "float32")
        self._model, self._device = from_pretrained(path, dtype=dtype), device
        # One that pairs a text with a picture, as CLIP does, has a `logit_scale`.
        if self._model.main_input_name != "input_ids" or (
            hasattr(self._model, "logit_scale") and not self._model.can_generate()
        ):
            raise ValueError(
                f"{path}: {type(self._model).__name__} does not read text alone. In Python, give "
                "tilequant.torch.quantize_ its inputs as calibration."
            )
        contents, context, tokens = text
        self._windows = windows_of(
            contents, tokenizer_of(path), self._model.config, context, tokens
        )
        if (count := sum(map(len, self._windows))) < min(_FEW_TOKENS, tokens):
            warnings.warn(
                f"the text has only {count} tokens. Thousands gain far more.", stacklevel=1
            )
        unpack(self._model, is_trained=False)
        steps = (Step(group, [], method="search") for group in tied_groups(self._model, {}))
        self._steps = {step.name: step for step in steps if not step.matrices[0].obstacle}
        prints = {
            name: _Prints(step.matrices[0].rows_of(step.parameter_in(self._model).detach()))
            for name, step in self._steps.items()
        }
        found = {name: _place_of(name, one, dtype, prints) for name, one in sources.items()}
        self._places = {name: place for name, place in found.items() if place}

    def groups(self) -> list[list[str]]:
        """The stored tensors that make each parameter, and so must have one format."""
        names = defaultdict(list)
        for name, place in self._places.items():
            names[place.parameter].append(name)
        return [*names.values()]

    def is_table(self, name: str) -> bool:
        """Whether a stored tensor is of a kind that calibration has nothing to add to."""
        place = self._places.get(name)
        return bool(place and not is_multiplied(self._steps[place.parameter], self._model))

    def sensitivities(self) -> dict[str, Sensitivity]:
        steps = {place.parameter: self._steps[place.parameter] for place in self._places.values()}
        found = sensitivities(self._model, [*steps.values()], self._batches(1, "cpu"))
        return {
            name: Sensitivity(own.rows[place.rows], own.columns)
            for name, place in self._places.items()
            if (own := found.get(place.parameter)) and own.rows is not None
        }

    def packed(self, wanted: Mapping[str, tuple[Format, float | None]]) -> dict[str, Packed]:
        """Those that could be calibrated, each in its format and under its tensor scale."""
        steps: dict[str, Step] = {}
        for name, place in self._places.items():
            if name in wanted and place.parameter not in steps:
                format, scale = wanted[name]
                step = self._steps[place.parameter]
                steps[step.name] = step._replace(format=format, tensor_scale=scale)
        tensors: dict[str, QuantizedTensor] = {}

        def pack(step: Step, w: QuantizedTensor) -> None:
            # A later stack, such as a decoder, must see this one's error.
            step.parameter_in(self._model).data.copy_(torch.from_numpy(w.dequantize()))
            tensors[step.name] = w

        size = 1 if self._device == "cpu" else _WINDOWS_ON_A_GPU
        calibrate(self._model, [*steps.values()], self._batches(size, self._device), pack)
        return {
            name: packed
            for name, place in self._places.items()
            if (w := tensors.get(place.parameter)) is not None
            and wanted.get(name) == (w.format, steps[place.parameter].tensor_scale)
            and (packed := _rows_of(w, place))
        }

    def _batches(self, size: int, device: str) -> list[Call]:
        keys = ["input_ids", *["decoder_input_ids"] * self._model.config.is_encoder_decoder]
        return [
            Call((), {**dict.fromkeys(keys, ids), "use_cache": False})
            for _, alike in groupby(self._windows, len)
            for ids in torch.tensor([*alike], device=device).split(size)
        ]


def _hashes(rows: Tensor) -> np.ndarray:
    lines = rows.contiguous().flatten(0, -2).view(torch.uint8).numpy()
    return np.fromiter((hash(line.tobytes()) for line in lines), np.int64, len(lines))


class _Prints:
    """Finds a parameter's rows by their hashes."""

    def __init__(self, rows: Tensor) -> None:
        self._order = np.argsort(hashes := _hashes(rows), kind="stable")
        self._sorted = hashes[self._order]

    def rows_with(self, hashes: np.ndarray) -> np.ndarray | None:
        places = np.searchsorted(self._sorted, hashes).clip(max=len(self._sorted) - 1)
        return self._order[places] if (self._sorted[places] == hashes).all() else None


def _place_of(
    name: str, source: HostSource, dtype: torch.dtype, prints: Mapping[str, _Prints]
) -> Place | None:
    bands = (host_arrays.as_float32(source.values(rows)) for rows in source.bands())
    hashes = np.concatenate([_hashes(torch.tensor(band).to(dtype)) for band in bands])
    likely = (one for one, own in prints.items() if own.rows_with(hashes[:1]) is not None)
    for parameter in _nearest_first(name, likely):
        if (rows := prints[parameter].rows_with(hashes)) is not None:
            return Place(source.shape, parameter, rows)
    return None


def _nearest_first(name: str, parameters: Iterable[str]) -> list[str]:
    """Merged models repeat layers, and a head may be a copy of the embedding."""

    def traits(one: str) -> tuple[list[str], bool]:
        return re.findall(r"\.(\d+)\.", one)[:1], bool(re.search("emb|wte|shared", one))

    return sorted(parameters, key=lambda one: traits(one) != traits(name))


def _rows_of(w: QuantizedTensor, place: Place) -> Packed | None:
    """None if rows that share a scale in the file do not share one in the model."""
    origins = w.format._scale_rows(w.fact.shape, place.rows)
    if regrouped(w.format, place.shape, origins) != w.format:
        return None
    fact = BlockQuantFact(w.format, place.shape)
    return Packed(fact, lambda band: w._storage.read(place.rows[band]))
