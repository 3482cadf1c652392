"""Layers of small floats and codebooks: MXFP4, MXFP6, NVFP4, FP8 and bitsandbytes."""

from dataclasses import replace
from math import gcd, prod

import numpy as np

from tilequant.core.format import BLOCK_MULTIPLE, Format
from tilequant.core.presets import FORMATS
from tilequant.files.containers import checked_shape, json_object
from tilequant.files.entries import Packed, quoted
from tilequant_kernels.layout.counting import ceil_div

from .integers import require_zeros, signed_zeros, with_zeros
from .layers import (
    E8M0,
    FLOATS,
    Layer,
    blocked,
    configured_tiles,
    count,
    packed_from,
    scale_name,
)
from .stored_codes import StoredCodes

FP8 = {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}
_QUANT_STATE = {"quant_type", "blocksize", "dtype", "shape"}
_QUANT_STATE |= {"nested_blocksize", "nested_dtype", "nested_offset"}


def gpt_oss(layer: Layer) -> Packed:
    blocks = layer.array("blocks", "uint8", rank=3)
    scales = layer.array("scales", *E8M0, shape=blocks.shape[:-1])
    *rows, groups = scales.shape
    words = layer.array("blocks", shape=(*scales.shape, 16)).reshape(*rows, 16 * groups)
    return packed_from(FORMATS["mxfp4"], (*rows, 32 * groups), words, scales)


def narrow_floats(layer: Layer, name: str, codes: str, scale: str, *overall: np.ndarray) -> Packed:
    """Codes of under 8 bits, lowest first, in the format `name`. DeepSeek-V4 types them as int8."""
    words, format = layer.array(codes, "uint8", "int8", rank=2), FORMATS[name]
    shape = (*words.shape[:-1], 8 * words.shape[-1] // format.scheme.field.bits)
    dtypes = ("float8_e4m3fn", "uint8") if name == "nvfp4" else E8M0
    scales = layer.array(scale, *dtypes, shape=format._scales_shape(shape))
    return packed_from(format, shape, words, scales, *overall)


def tensor_scale(layer: Layer, suffix: str, codes: str) -> np.ndarray:
    """It is repeated for each row, since a stack of experts has one for each."""
    scales = layer.array(suffix, *FLOATS).astype(np.float32)
    return blocked(layer.array(codes, rank=2).shape, scales, [])[1]


def _reciprocal(scales: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore", over="ignore"):
        return np.asarray(1 / scales.astype(np.float32))


def modelopt_nvfp4(layer: Layer, codes: str, scale: str) -> Packed:
    return narrow_floats(layer, "nvfp4", codes, scale, tensor_scale(layer, f"{scale}_2", codes))


def compressed_floats(layer: Layer) -> Packed:
    """compressed-tensors, which stores the reciprocal of NVFP4's tensor scale."""
    codes, scale = "weight_packed", "weight_scale"
    if layer.has(scale, *E8M0) and not layer.has("weight_global_scale"):
        block_bytes = layer.array(codes).size / max(1, layer.array(scale).size)
        is_named = layer.settings.get("format") == "mxfp6-pack-quantized"
        is_fp6 = block_bytes == 24 and (is_named or 6 in layer.settings.choices("num_bits"))
        return narrow_floats(layer, "mxfp6_e2m3" if is_fp6 else "mxfp4", codes, scale)
    overall = _reciprocal(tensor_scale(layer, "weight_global_scale", codes))
    return narrow_floats(layer, "nvfp4", codes, scale, overall)


def scaled_bytes(layer: Layer, codes: str, scale: str) -> Packed:
    """FP8 or int8. Scales multiply, even the ones named `scale_inv`, except GPTQModel's."""
    words = layer.array(codes, *FP8, "int8", rank=2)
    shape, is_integer = words.shape, words.dtype == np.int8
    divides = any(map(layer.settings.get, ("weight_scale_semantics", "weight_scale_method")))
    scales = layer.array(scale, *FLOATS, *E8M0 * (not is_integer and not divides))
    scales, tiles = _reciprocal(scales) if divides else scales, configured_tiles(layer.settings)
    is_mx = scales.dtype.name in E8M0 and scales.shape == FORMATS["mxfp8"]._scales_shape(shape)
    if layer.method == "modelopt" and words.ndim == 2 and scales.shape[1::2] == (1, 1):
        # Its tiles are square, and their scales keep an axis for each of a tile's own.
        scales = scales[:, 0, :, 0]
        tiles = [(size, size) for size in (128, *layer.settings.choices("group_size"))]
    block, scales = blocked(shape, scales, [(1, 32)] if is_mx else tiles)
    has_zeros = layer.has("weight_zero_point")
    if is_integer:
        unsigned = replace(StoredCodes.of(words, 8, shape[-1]), flip=0x80)
        zeros = signed_zeros(layer, shape, 8) if has_zeros else None
        require_zeros(layer)
        return with_zeros(block, shape, unsigned, scales, zeros)
    if has_zeros and layer.array("weight_zero_point").astype(float).any():
        raise ValueError("FP8 codes with a zero point are not read.")
    format = Format(FP8[words.dtype.name], block, scale_name(scales))
    if is_mx:
        format = FORMATS["mxfp8" if format.value == "e4m3" else "mxfp8_e5m2"]
    return packed_from(format, shape, words, scales)


def bitsandbytes(layer: Layer, state: str) -> Packed:
    """Its blocks run over the flattened tensor, so one that crosses a row's end is cut in two."""
    fields = json_object(layer.array(state, "uint8").tobytes(), "its quant_state")
    shape, size = checked_shape("quant_state", fields.get("shape")), count(fields, "blocksize")
    if unknown := fields.keys() - _QUANT_STATE:
        raise ValueError(f"its quant_state has {quoted(min(unknown))}, which is not understood.")
    if size < 1 or not shape or (block := gcd(size, shape[-1])) % BLOCK_MULTIPLE:
        raise ValueError(
            f"blocks of {size} cut the rows of shape {shape} into runs that are not multiples of "
            f"{BLOCK_MULTIPLE}."
        )
    data = layer.array("weight").reshape(-1).view(np.uint8)  # whatever its quant_storage
    if 2 * data.size != prod(shape):
        raise ValueError(f"{data.size} bytes are not the codes of shape {shape}.")
    absmax = _absmax(layer, fields, ceil_div(prod(shape), size))
    scales = absmax if size == block else absmax.repeat(min(size, prod(shape)) // block)
    scales = scales[: prod(shape) // block]
    codes = StoredCodes.of(data.reshape(*shape[:-1], shape[-1] // 2), 4, shape[-1], high_first=True)
    codebook = layer.array("weight.quant_map", "float32", shape=(16,))
    format = Format("u4", block, "f32", codebook=codebook)
    return packed_from(format, shape, codes, scales.reshape(format._scales_shape(shape)))


def _absmax(layer: Layer, fields: dict, blocks: int) -> np.ndarray:
    """Double quantization is undone, to the float32 that bitsandbytes computes."""
    if not layer.has("weight.nested_absmax"):
        return layer.array("weight.absmax", "float32", shape=(blocks,))
    size, offset = count(fields, "nested_blocksize"), fields.get("nested_offset")
    if not 0 < size < 1 << 31 or not isinstance(offset, float):
        raise ValueError("its quant_state lacks a nested_blocksize or a nested_offset.")
    levels = layer.array("weight.nested_quant_map", "float32", shape=(256,))
    outer = layer.array("weight.nested_absmax", "float32", shape=(ceil_div(blocks, size),))
    inner = levels[layer.array("weight.absmax", "uint8", shape=(blocks,))]
    return inner * outer[np.arange(blocks) // size] + np.float32(offset)
