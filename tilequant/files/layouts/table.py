"""Every layout that is read: the names that make up one of its layers, and its reader."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tilequant.files.entries import Packed

from . import comfy, floats, integers
from .layers import E8M0, Layer


class Layout(NamedTuple):
    """A name that ends in `marker` starts a layer, if it `applies`. `others` end the rest.

    `doubt` gives a warning, if the layer's contents and its config disagree.
    """

    marker: str
    others: tuple[str, ...]
    read: Callable[[Layer], Packed]
    applies: Callable[[Layer], bool] = lambda layer: True
    name: Callable[[str], str] = lambda prefix: f"{prefix}weight"
    doubt: Callable[[Layer], str | None] | None = None


def _bitsandbytes(kind: str) -> Layout:
    state = f"weight.quant_state.bitsandbytes__{kind}"
    parts = "", ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map"
    others = tuple(f"weight{part}" for part in parts)
    return Layout(state, others, partial(floats.bitsandbytes, state=state))


def _comfy(scale: str) -> Layout:
    others = "weight", "weight_scale_2", comfy.MARK
    return Layout(scale, others, partial(comfy.read, scale=scale), lambda at: at.method == "comfy")


def _modelopt_nvfp4(codes: str, scale: str) -> Layout:
    read = partial(floats.modelopt_nvfp4, codes=codes, scale=scale)
    return Layout(f"{scale}_2", (codes, scale), read, name=lambda prefix: prefix + codes)


def _mxfp4(codes: str, scale: str) -> Layout:
    def applies(layer: Layer) -> bool:
        if not layer.settings:  # then only DeepSeek-V4's names and types can say so
            return scale == "scale" and layer.has(codes, "int8") and layer.has(scale, E8M0[1])
        is_typed = layer.has(codes, "int8", "uint8") and layer.has(scale, *E8M0)
        return is_typed and layer.method in ("fp8", "modelopt")

    read = partial(floats.narrow_floats, name="mxfp4", codes=codes, scale=scale)
    return Layout(scale, (codes,), read, applies, lambda prefix: prefix + codes)


def _scaled_bytes(codes: str, scale: str) -> Layout:
    def applies(layer: Layer) -> bool:
        if layer.method == "fbgemm_fp8" and not codes:
            return False  # its experts are transposed, and not all of their scales are
        is_int8 = layer.has(codes, "int8") and layer.method in ("compressed-tensors", "modelopt")
        is_described = bool(layer.settings) or scale == "scale_weight"  # a name only ComfyUI uses
        return is_int8 or (is_described and layer.has(codes, *floats.FP8))

    read = partial(floats.scaled_bytes, codes=codes, scale=scale)
    return Layout(scale, (codes, "weight_zero_point"), read, applies, lambda at: at + codes)


def _is_packed_by(method: str) -> Callable[[Layer], bool]:
    return lambda layer: integers.packing(layer).get("quant_method") == method


def _is_gpt_oss(layer: Layer) -> bool:
    is_paired = layer.has("blocks", "uint8") and layer.has("scales", "uint8")
    return layer.prefix.endswith(("_", ".")) and (is_paired or layer.method == "mxfp4")


def _gpt_oss_name(prefix: str) -> str:
    return f"{prefix[:-1].removesuffix('_weight').removesuffix('.weight')}.weight"


# The endings of codes and their scales. Stacked experts are parameters with no ".weight".
_PAIRS = (
    *(("weight", scale) for scale in ("weight_scale_inv", "weight_scale", "scale_weight", "scale")),
    *(("", scale) for scale in ("_scale_inv", "_weight_scale", "_scale")),
)

# Where two could claim a tensor, the first does.
LAYOUTS = (
    _bitsandbytes("nf4"),
    _bitsandbytes("fp4"),
    _comfy("weight_scale"),
    _comfy("scale_weight"),
    Layout("blocks", ("scales",), floats.gpt_oss, _is_gpt_oss, _gpt_oss_name),
    _modelopt_nvfp4("", "_weight_scale")._replace(applies=lambda layer: layer.has("", "uint8")),
    _modelopt_nvfp4("weight", "weight_scale"),
    Layout(
        "weight_packed",
        ("weight_scale", "weight_global_scale"),
        floats.compressed_floats,
        lambda layer: layer.has("weight_packed", "uint8"),
    ),
    Layout(
        "weight_packed",
        ("weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx"),
        integers.compressed_tensors,
        lambda layer: layer.method == "compressed-tensors",
    ),
    Layout(
        "qweight",
        ("qzeros", "scales", "g_idx"),
        integers.gptq,
        _is_packed_by("gptq"),
        doubt=integers.gptq_label_doubt,
    ),
    Layout("qweight", ("qzeros", "scales"), integers.awq, _is_packed_by("awq")),
    Layout(
        "scales",
        ("weight", "biases", "global_scale"),
        integers.mlx,
        lambda layer: "bits" in layer.settings and layer.has("weight", "uint32"),
    ),
    *(_mxfp4(*pair) for pair in _PAIRS),
    *(_scaled_bytes(*pair) for pair in _PAIRS),
)
