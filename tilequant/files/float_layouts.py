"""Other libraries' layers of small floats and codebooks: MXFP4, NVFP4, FP8 and bitsandbytes."""

from math import gcd, prod

import numpy as np

from tilequant.core.format import BLOCK_MULTIPLE, Format
from tilequant.core.presets import FORMATS
from tilequant_kernels.layout.counting import ceil_div

from .containers import checked_shape, json_object
from .entries import Packed
from .integer_layouts import configured_tiles, signed_zeros, with_zeros
from .layers import E8M0, FLOATS, Layer, blocked, count, packed_from, scale_name, stream_reader

FP8 = {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}


def gpt_oss(layer: Layer) -> Packed:
    blocks = layer.array("blocks", "uint8", rank=3)
    scales = layer.array("scales", *E8M0, shape=blocks.shape[:-1])
    *rows, groups = scales.shape
    words = layer.array("blocks", shape=(*scales.shape, 16)).reshape(*rows, 16 * groups)
    return packed_from(FORMATS["mxfp4"], (*rows, 32 * groups), words, scales)


def _fp4(layer: Layer, name: str, codes: str, *tensor_scale: np.ndarray) -> Packed:
    words, format = layer.array(codes, "uint8", rank=2), FORMATS[name]
    shape = (*words.shape[:-1], 2 * words.shape[-1])
    dtypes = E8M0 if name == "mxfp4" else ("float8_e4m3fn", "uint8")
    scales = layer.array("weight_scale", *dtypes, shape=format._scales_shape(shape))
    return packed_from(format, shape, words, scales, *tensor_scale)


def _for_each_row(layer: Layer, suffix: str, codes: str) -> np.ndarray:
    """A tensor scale, of which a stack of experts has one for each."""
    scales = layer.array(suffix, *FLOATS).astype(np.float32)
    return blocked(layer.array(codes, rank=2).shape, scales, [])[1]


def modelopt_nvfp4(layer: Layer) -> Packed:
    return _fp4(layer, "nvfp4", "weight", _for_each_row(layer, "weight_scale_2", "weight"))


def compressed_fp4(layer: Layer) -> Packed:
    """compressed-tensors, which stores the reciprocal of NVFP4's tensor scale."""
    if layer.has("weight_scale", *E8M0) and not layer.has("weight_global_scale"):
        return _fp4(layer, "mxfp4", "weight_packed")
    with np.errstate(divide="ignore", over="ignore"):
        tensor_scale = 1 / _for_each_row(layer, "weight_global_scale", "weight_packed")
    return _fp4(layer, "nvfp4", "weight_packed", tensor_scale)


def scaled_bytes(layer: Layer, codes: str, scale: str) -> Packed:
    """FP8 or int8. Scales multiply, even the ones named `scale_inv`."""
    words = layer.array(codes, *FP8, "int8", rank=2)
    shape, is_integer = words.shape, words.dtype == np.int8
    scales = layer.array(scale, *FLOATS, *E8M0 * (not is_integer))
    is_mx = scales.dtype.name in E8M0 and scales.shape == FORMATS["mxfp8"]._scales_shape(shape)
    block, scales = blocked(shape, scales, [(1, 32)] if is_mx else configured_tiles(layer))
    has_zeros = layer.has("weight_zero_point")
    if is_integer:
        signed = stream_reader(words, 8, shape[-1])
        zeros = signed_zeros(layer, shape, 8) if has_zeros else None
        return with_zeros(8, block, shape, lambda rows: signed(rows) ^ 0x80, scales, zeros)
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
    if size < 1 or not shape or (block := gcd(size, shape[-1])) % BLOCK_MULTIPLE:
        raise ValueError(
            f"blocks of {size} cut the rows of shape {shape} into runs that are not multiples of "
            f"{BLOCK_MULTIPLE}."
        )
    data = layer.array("weight").reshape(-1).view(np.uint8)  # whatever its quant_storage
    if 2 * data.size != prod(shape):
        raise ValueError(f"{data.size} bytes are not the codes of shape {shape}.")
    absmax = _absmax(layer, fields, ceil_div(prod(shape), size))
    scales = absmax.repeat(min(size, prod(shape)) // block)[: prod(shape) // block]
    lines = data.reshape(prod(shape[:-1]), shape[-1] // 2)

    def codes_of(rows: slice) -> np.ndarray:
        return np.stack([lines[rows] >> 4, lines[rows] & 15], -1).reshape(-1, shape[-1])

    codebook = layer.array("weight.quant_map", "float32", shape=(16,))
    format = Format("u4", block, "f32", codebook=codebook)
    return packed_from(format, shape, codes_of, scales.reshape(format._scales_shape(shape)))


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
