"""Finds the quantized layers among a safetensors checkpoint's arrays, and accounts for the rest."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any

from . import native
from .containers import json_object
from .entries import Entry, Maker, Packed, quoted
from .layouts import comfy, doubts
from .layouts.doubts import Doubt, Found
from .layouts.layers import Layer
from .layouts.settings import Settings
from .layouts.table import LAYOUTS, Layout

_NATIVE = Layout(native.DESCRIPTION, native.SUFFIXES, native.read, name=lambda prefix: prefix)
_MARKERS = tuple(layout.marker for layout in (_NATIVE, *LAYOUTS))
_MOST_WARNINGS, _MOST_NAMES = 32, 4


class UnreadLayers(UserWarning):
    """Some plain arrays may be codes, scales or transforms, and not the model's weights."""


class DoubtfulSettings(UserWarning):
    """A setting that could change a layer's values is not applied, or may be wrong."""


def recognise(
    entries: Mapping[str, Entry], configs: Sequence[Mapping[str, Any]], header: Mapping[str, Any]
) -> tuple[dict[str, Maker], list[Warning]]:
    """A maker for each layer and for each array that is part of none, in the file's order.

    A layer is checked when it is made, so one that is damaged or unknown spoils no other. The
    warnings are for `load` to issue: `save` comes here too, to see that its file will open.
    """
    own = _settings_in(header)
    settings = Settings(own, *configs, tensors=entries)
    # ModelOpt can write ComfyUI's header too, but keeps its own packing under it.
    marks = comfy.marks_in(entries, {} if own.method == "modelopt" else header)
    owners: dict[str, tuple[str, Maker]] = {}
    foreign: list[Found] = []
    for layout, layer in _candidates(entries, settings, marks):
        if layer.prefix + layout.marker in owners or not layout.applies(layer):
            continue
        parts = [layer.prefix + suffix for suffix in (layout.marker, *layout.others)]
        if owners.keys().isdisjoint(parts):
            found = Found(layout.name(layer.prefix), layout, layer)
            owner = found.name, partial(_read, layout, layer)
            owners |= {part: owner for part in parts if part in entries}
            foreign += [found] * (layout is not _NATIVE and not layer.settings.refusal)
    makers: dict[str, Maker] = {}
    for part in entries:
        name, make = owners.get(part) or (part, partial(entries.__getitem__, part))
        if makers.setdefault(name, make) is not make:
            raise ValueError(f"it holds {quoted(name)} both as an array and as a quantized layer.")

    unclaimed = {name: entry for name, entry in entries.items() if name not in owners}
    of_tensors = _messages(doubts.of_tensors(foreign, unclaimed, settings))
    of_settings = chain(
        doubts.of_transforms([found.name for found in foreign] or makers, settings),
        doubts.of_settings(foreign, settings, header),
        doubts.of_contents(foreign),
    )
    unread = list(islice(of_tensors, _MOST_WARNINGS))
    # Our own layers describe themselves, so a model of ours that has none is simply floats.
    is_another_method = settings.get("quant_method") and settings.method != "tilequant"
    if is_another_method and not owners and not unread:
        unread.append(
            f"no layer of quant_method {quoted(settings.method)} is recognised in this model. "
            "Its parts are given as they are stored."
        )
    doubtful = islice(_messages(of_settings), _MOST_WARNINGS)
    return makers, [*map(UnreadLayers, unread), *map(DoubtfulSettings, doubtful)]


def _settings_in(header: Mapping[str, Any]) -> Settings:
    """A model in a single file may carry its config."""
    if (text := header.get("quantization_config")) is None:
        return Settings({})
    try:
        return Settings(text if isinstance(text, dict) else json_object(str(text), "it"))
    except ValueError:
        return Settings({"quant_method": text})


def _candidates(
    entries: Mapping[str, Entry], settings: Settings, marks: Mapping[str, Settings]
) -> Iterator[tuple[Layout, Layer]]:
    marked = [name for name in entries if name.endswith(_MARKERS)]
    for layout in _NATIVE, *LAYOUTS:
        for name in marked:
            if name.endswith(layout.marker):
                prefix = name.removesuffix(layout.marker)
                yield layout, Layer(entries, prefix, marks.get(prefix, settings))


def _read(layout: Layout, layer: Layer) -> Packed:
    if layout is not _NATIVE and layer.settings.refusal:
        raise ValueError(layer.settings.refusal)
    return layout.read(layer)


def _messages(found: Iterable[Doubt]) -> Iterator[str]:
    """One for each fault, since a model has the same fault in hundreds of layers."""
    names_by_fault: dict[str, list[str]] = {}
    for name, fault in found:
        names_by_fault.setdefault(fault, []).append(name)
    for fault, names in names_by_fault.items():
        more = f" and {len(names) - _MOST_NAMES} more" * (len(names) > _MOST_NAMES)
        yield f"{', '.join(names[:_MOST_NAMES])}{more}: {fault}"
