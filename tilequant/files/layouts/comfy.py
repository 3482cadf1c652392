"""ComfyUI's layers. Only a mark tells its NVFP4 from ModelOpt's, which is packed differently."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tilequant.core.presets import FORMATS
from tilequant.files.containers import json_object
from tilequant.files.entries import Entry, Packed
from tilequant_kernels.layout.counting import ceil_div

from .floats import FP8, scaled_bytes, tensor_scale
from .layers import E8M0, Layer, packed_from
from .settings import Settings
from .stored_codes import StoredCodes

MARK, HEADER_KEY = "comfy_quant", "_quantization_metadata"
_LONGEST_MARK = 1 << 16
_DEEPEST_NAME = 64


def marks_in(entries: Mapping[str, Entry], header: Mapping[str, Any]) -> dict[str, Settings]:
    """The settings of each of ComfyUI's layers, by its prefix."""
    listed, marks = _listed(header), {}
    for name in entries:
        if name.endswith((".weight_scale", ".scale_weight")):
            layer = Layer(entries, name[: name.rindex(".") + 1], Settings({}))
            # Tools add and remove prefixes such as "model.diffusion_model." and leave the header.
            words = layer.prefix[:-1].split(".", _DEEPEST_NAME)
            endings = (".".join(words[at:]) for at in range(len(words)))
            if (known := next((end for end in endings if end in listed), None)) is not None:
                marks[layer.prefix] = _settings(listed[known])
            elif layer.has(MARK):
                marks[layer.prefix] = _settings(_stored_mark(layer))
    if marks or HEADER_KEY in header:
        for name in entries:
            prefix = name.removesuffix("weight_scale_2")
            if prefix != name and prefix not in marks:
                marks[prefix] = _settings(None)
    return marks


def _listed(header: Mapping[str, Any]) -> dict[str, Any]:
    try:
        layers = json_object(str(header.get(HEADER_KEY)), HEADER_KEY).get("layers")
    except ValueError:
        return {}
    return layers if isinstance(layers, dict) else {}


def _stored_mark(layer: Layer) -> dict[str, Any] | None:
    try:
        return json_object(layer.array(MARK, "uint8").ravel()[:_LONGEST_MARK].tobytes(), MARK)
    except ValueError:
        return None


def _settings(mark: object) -> Settings:
    fields = mark if isinstance(mark, dict) else {"format": mark}
    if isinstance(params := fields.get("params"), dict):  # another place for the same fields
        fields = {**params, **fields, "params": None}
    settings = Settings({**fields, "quant_method": "comfy"})
    if not fields.get("format"):
        settings.refusal = (
            f"the file is ComfyUI's, but neither its {HEADER_KEY} nor a {MARK} tensor gives this "
            "layer's format, so its packing is unknown."
        )
    return settings


def read(layer: Layer, scale: str) -> Packed:
    """Rows and columns that ComfyUI added as padding stay, since the file has no other shape."""
    name = layer.settings["format"].lower()
    if name == "nvfp4":
        words = layer.array("weight", "uint8", rank=2)
        shape = (*words.shape[:-1], 2 * words.shape[-1])
        scales = _untiled(layer, scale, ("float8_e4m3fn", "uint8"), (*shape[:-1], shape[-1] // 16))
        overall = tensor_scale(layer, "weight_scale_2", "weight")
        codes = StoredCodes.of(words, 4, shape[-1], high_first=True)
        return packed_from(FORMATS[name], shape, codes, scales, overall)
    if layer.has("weight_scale_2"):
        raise ValueError(f"it is marked as {name}, which has no weight_scale_2.")
    if name == "mxfp8":
        words = layer.array("weight", "float8_e4m3fn", rank=2)
        scales = _untiled(layer, scale, E8M0, FORMATS[name]._scales_shape(words.shape))
        return packed_from(FORMATS[name], words.shape, words, scales)
    layer.array("weight", *(["int8"] if name == "int8_tensorwise" else FP8))
    return scaled_bytes(layer, "weight", scale)


def _untiled(layer: Layer, suffix: str, dtypes: tuple[str, ...], blocks: tuple[int, ...]) -> Any:
    """Scales in rows, from cuBLAS's padded tiles of 128 rows and 4 columns.

    Tiles follow each other along the rows. In each, rows go 0, 32, 64, 96, 1, 33, 65, 97, ...
    """
    *stack, rows, columns = blocks
    down, across = ceil_div(rows, 128), ceil_div(columns, 4)
    padded = (*stack, 128 * down, 4 * across)
    tiles = layer.array(suffix, *dtypes, shape=padded).reshape(*stack, down, across, 32, 4, 4)
    return np.swapaxes(tiles, -4, -2).reshape(padded)[..., :rows, :columns]
