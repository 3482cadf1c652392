"""Finds the quantized layers among a safetensors checkpoint's arrays, by their names."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from . import float_layouts as floats
from . import integer_layouts as integers
from . import native
from .entries import Entry, Maker, Packed, quoted
from .layers import Layer


class UnreadLayers(UserWarning):
    """Codes and scales may come as plain arrays, which are not the model's weights."""


class Layout(NamedTuple):
    """A name that ends in `marker` starts a layer, if it `applies`. `others` end the rest."""

    marker: str
    others: tuple[str, ...]
    read: Callable[[Layer], Packed]
    applies: Callable[[Layer], bool] = lambda layer: True
    name: Callable[[str], str] = lambda prefix: f"{prefix}weight"


def _bitsandbytes(kind: str) -> Layout:
    state = f"weight.quant_state.bitsandbytes__{kind}"
    parts = "", ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map"
    others = tuple(f"weight{part}" for part in parts)
    return Layout(state, others, partial(floats.bitsandbytes, state=state))


def _scaled_bytes(codes: str, scale: str) -> Layout:
    def applies(layer: Layer) -> bool:
        is_int8 = layer.has(codes, "int8") and layer.method == "compressed-tensors"
        return is_int8 or (bool(layer.settings) and layer.has(codes, *floats.FP8))

    read = partial(floats.scaled_bytes, codes=codes, scale=scale)
    return Layout(scale, (codes, "weight_zero_point"), read, applies)


def _is_gpt_oss(layer: Layer) -> bool:
    is_paired = layer.has("blocks", "uint8") and layer.has("scales", "uint8")
    return layer.prefix.endswith(("_", ".")) and (is_paired or layer.method == "mxfp4")


def _gpt_oss_name(prefix: str) -> str:
    return f"{prefix[:-1].removesuffix('_weight').removesuffix('.weight')}.weight"


LAYOUTS = (
    Layout(native.DESCRIPTION, native.SUFFIXES, native.read, name=lambda prefix: prefix),
    _bitsandbytes("nf4"),
    _bitsandbytes("fp4"),
    Layout("blocks", ("scales",), floats.gpt_oss, _is_gpt_oss, _gpt_oss_name),
    Layout("weight_scale_2", ("weight", "weight_scale"), floats.modelopt_nvfp4),
    Layout(
        "weight_packed",
        ("weight_scale", "weight_global_scale"),
        floats.compressed_fp4,
        lambda layer: layer.has("weight_packed", "uint8"),
    ),
    Layout(
        "weight_packed",
        ("weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx"),
        integers.compressed_tensors,
        lambda layer: layer.method == "compressed-tensors",
    ),
    Layout("qweight", ("qzeros", "scales", "g_idx"), integers.gptq, lambda at: at.method == "gptq"),
    Layout("qweight", ("qzeros", "scales"), integers.awq, lambda layer: layer.method == "awq"),
    Layout(
        "scales",
        ("weight", "biases"),
        integers.mlx,
        lambda layer: "bits" in layer.settings and layer.has("weight", "uint32"),
    ),
    _scaled_bytes("weight", "weight_scale_inv"),
    _scaled_bytes("weight", "weight_scale"),
    _scaled_bytes("weight", "scale"),
)
_MARKERS = tuple(layout.marker for layout in LAYOUTS)
_SIGNS_OF_A_LAYER = "qweight", "weight_packed", "weight_scale", "_scale_inv", ".SCB", ".biases"


def recognise(
    entries: Mapping[str, Entry], settings: Mapping[str, Any]
) -> tuple[dict[str, Maker], list[Warning]]:
    """A maker for each layer and for each array that is part of none, in the file's order.

    A layer is checked when it is made, so one that is damaged or unknown spoils no other. The
    warnings are for `load` to issue: `save` comes here too, to see that its file will open.
    """
    owners: dict[str, tuple[str, Maker]] = {}
    for layout, layer in _layers(entries, settings):
        names = [layer.prefix + suffix for suffix in (layout.marker, *layout.others)]
        if names[0] not in owners:
            owner = layout.name(layer.prefix), partial(layout.read, layer)
            owners |= {name: owner for name in names if name not in owners}
    makers: dict[str, Maker] = {}
    for part in entries:
        name, make = owners.get(part) or (part, partial(entries.__getitem__, part))
        if makers.setdefault(name, make) is not make:
            raise ValueError(f"it holds {quoted(name)} both as an array and as a quantized layer.")
    if doubt := _doubt(makers, settings.get("quant_method"), bool(owners)):
        return makers, [UnreadLayers(f"{doubt}. Its parts are given as they are stored.")]
    return makers, []


def _doubt(names: Iterable[str], method: object, has_layers: bool) -> str | None:
    cause = f"quant_method {quoted(method)} is not read" if method else "no config describes it"
    if stray := next((name for name in names if name.endswith(_SIGNS_OF_A_LAYER)), None):
        return f"{quoted(stray)} is part of a quantized layer, but {cause}"
    if method and not has_layers:
        return f"no layer of quant_method {quoted(method)} is recognised in this model"
    return None


def _layers(
    entries: Mapping[str, Entry], settings: Mapping[str, Any]
) -> Iterator[tuple[Layout, Layer]]:
    marked = [name for name in entries if name.endswith(_MARKERS)]
    for layout in LAYOUTS:
        for name in marked:
            layer = Layer(entries, name.removesuffix(layout.marker), settings)
            if name.endswith(layout.marker) and layout.applies(layer):
                yield layout, layer
