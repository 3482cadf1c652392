"""What `load` must warn of: all in a checkpoint that could change values and is not applied."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from tilequant.files.entries import Entry, quoted

from . import comfy
from .known_settings import KNOWN
from .layers import Layer
from .leftovers import Leftovers
from .settings import Settings
from .table import Layout

Doubt = tuple[str, str]  # a quoted name, and what is wrong with that tensor

_MOST_SAMPLED = 32  # layers whose contents are checked, since each costs a read from the disk
_MOST_KEYS = 8
_PACKING_MARK = re.compile(
    r"quant(?!.{,12}(by|date|time)$)|pack(?!age)|swizzl|nibble|rotat|hadamard"
)
_SMOOTHING = "pre_quant_scale"
_NOT_THE_LAYER = "so x @ w.T may not be the whole layer."
_MAYBE_TILED = (
    f"ModelOpt wrote a {comfy.HEADER_KEY}, but does not record whether it tiled the scales. "
    "They are read as rows, which is wrong after enable_swizzle_layout."
)


class Found(NamedTuple):
    """A layer of another library's, and the name that it is given."""

    name: str
    layout: Layout
    layer: Layer

    @property
    def matrices(self) -> int:
        """How many experts it has, or 1."""
        parts = (self.layer.prefix + end for end in (self.layout.marker, *self.layout.others))
        shapes = [self.layer.entries[part].shape for part in parts if part in self.layer.entries]
        return max(shape[0] if len(shape) > 2 else 1 for shape in shapes)


def of_tensors(
    layers: list[Found], unclaimed: Mapping[str, Entry], settings: Settings
) -> Iterator[Doubt]:
    leftovers, told = Leftovers(unclaimed), set()
    for found in layers:
        for other in leftovers.beside(found.layer.prefix, found.matrices):
            told.add(other)
            suffix = other.removeprefix(found.layer.prefix).lstrip("._")
            yield f"{quoted(found.name)} without {quoted(other)}", _unapplied(suffix)
    unread = _unread(settings.method)
    for codes, scale in leftovers.codes():
        if codes not in told and (scale or settings.method):
            told |= {codes, scale or codes}
            beside = f" beside {quoted(scale.rpartition('.')[2])}" if scale else ""
            yield quoted(codes), f"these are codes{beside}, not weights, and {unread}"
    for part in leftovers.quantizer_parts():
        if part not in told:
            told.add(part)
            fault = f"this is part of a quantized layer, but {unread}"
            yield quoted(part), _unapplied(_SMOOTHING) if part.endswith(_SMOOTHING) else fault
    for part in leftovers.transforms() if layers else ():
        if part not in told:
            yield quoted(part), f"this may transform quantized layers' inputs, {_NOT_THE_LAYER}"


def _unapplied(suffix: str) -> str:
    advice = " Multiply x by it first." * (suffix == _SMOOTHING)
    return f"the layer's {quoted(suffix)} is not applied, {_NOT_THE_LAYER}{advice}"


def _unread(method: str) -> str:
    if not method:
        cause = "no config describes it"
    elif method in KNOWN:
        cause = f"it is in no layout of quant_method {quoted(method)} that is read"
    else:
        cause = f"quant_method {quoted(method)} is not read"
    return f"{cause}. Its parts are given as they are stored."


def of_settings(
    layers: list[Found], settings: Settings, header: Mapping[str, Any]
) -> Iterator[Doubt]:
    marks = [
        f"the header's {quoted(key)} = {quoted(value)}"
        for key, value in header.items()
        if _PACKING_MARK.search(key.lower())
        and key not in (comfy.HEADER_KEY, "quantization_config")
        and str(value).lower() != settings.method  # which only repeats the config
    ]
    for name, layout, layer in layers:
        unknown = [f"the setting {setting}" for setting in layer.settings.unknown[:_MOST_KEYS]]
        for setting in unknown + marks[:_MOST_KEYS]:
            yield quoted(name), f"{setting} is not understood. It may change the values."
        for conflict in layer.settings.conflicts:
            yield quoted(name), f"the config gives both {conflict}. Remove the wrong one."
        if layout.marker.endswith("_2") and comfy.HEADER_KEY in header:  # ModelOpt's NVFP4
            yield quoted(name), _MAYBE_TILED


def of_transforms(names: Iterable[str], settings: Settings) -> Iterator[Doubt]:
    for place, targets in islice(settings.online_transforms(), _MOST_KEYS):
        fault = (
            f"the config's transform_config has an online transform at the {quoted(place)} of "
            f"{quoted(targets)}. It is not applied, {_NOT_THE_LAYER}"
        )
        yield from ((quoted(name), fault) for name in names)


def of_contents(layers: list[Found]) -> Iterator[Doubt]:
    checked = [found for found in layers if found.layout.doubt]
    for name, layout, layer in checked[:: len(checked) // _MOST_SAMPLED + 1]:
        with contextlib.suppress(ValueError):  # a damaged layer raises when it is asked for
            if layout.doubt and (fault := layout.doubt(layer)):
                yield quoted(name), fault
