"""Layers of integer codes: GPTQ, AWQ, compressed-tensors and MLX."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tilequant.convert import bitstreams
from tilequant.core.format import Block, Format
from tilequant.core.presets import FORMATS, LARGEST_NVFP4
from tilequant.files.entries import Packed, quoted
from tilequant_kernels.layout.counting import ceil_div

from .known_settings import AUTO_ROUND_PACKINGS
from .layers import (
    FLOATS,
    Layer,
    Shape,
    blocked,
    configured_tiles,
    count,
    packed_from,
)
from .stored_codes import AWQ_SLOTS, StoredCodes

_WORDS = "int32", "int16", "int8", "int64"
_MLX_FLOATS = {"mxfp4": 32, "mxfp8": 32, "nvfp4": 16}  # and their blocks


def with_zeros(
    block: Block,
    shape: Shape,
    codes: StoredCodes,
    scales: np.ndarray,
    zeros: np.ndarray | None,
    order: np.ndarray | None = None,
) -> Packed:
    """`scale * (code - zero)`. If every zero is the middle code, the faster signed codes do."""
    bits = codes.bits
    middle = np.uint8(1 << bits - 1)
    is_signed = bits in (2, 4, 8) and (zeros is None or bool((zeros == middle).all()))

    codes = replace(codes, flip=codes.flip ^ int(middle) * is_signed, order=order)
    value = f"q{bits}f" if is_signed else f"u{bits}"
    format = Format(value, block, scales.dtype.name, zero_point=not is_signed)
    zeros = np.broadcast_to(middle, scales.shape) if zeros is None else zeros
    scale_tensors = [scales] if is_signed else [scales, zeros]
    return packed_from(format, shape, codes, *scale_tensors)._replace(order=order)


def _sorted_into_groups(group_of: np.ndarray, groups: int) -> tuple[Block, np.ndarray | None]:
    """The block, and the order of the columns that makes each group a run, unless they are."""
    size, order = np.count_nonzero(group_of == 0), np.argsort(group_of, kind="stable")
    columns = np.arange(len(group_of))
    if not size or (group_of[order] != columns // size).any() or group_of.max() != groups - 1:
        raise ValueError(f"its g_idx does not cut the columns into {groups} groups of one size.")
    return int(size) if groups > 1 else "row", order if (order != columns).any() else None


def _group_block(layer: Layer, shape: Shape, scales: np.ndarray) -> Block:
    return blocked(shape, scales, configured_tiles(layer.settings) * (scales.shape[1] > 1))[0]


def packing(layer: Layer) -> Mapping[str, Any]:
    """The settings that say how a `qweight` is packed: its `quant_method`, and any version."""
    if layer.method == "auto-round":
        name = layer.settings.get("packing_format") or layer.settings.get("backend") or "auto"
        return AUTO_ROUND_PACKINGS.get(str(name).lower(), {})
    version = layer.settings.get("checkpoint_format") or layer.settings.get("format")
    return {"quant_method": layer.method, "checkpoint_format": str(version).lower()}


def _is_version_2(layer: Layer) -> bool:
    return packing(layer).get("checkpoint_format") == "gptq_v2"


def gptq(layer: Layer) -> Packed:
    settings = layer.settings
    words, scales = layer.array("qweight", *_WORDS, rank=2), layer.array("scales", *FLOATS, rank=2)
    packed_zeros, (groups, rows) = layer.array("qzeros", *_WORDS, rank=2), scales.shape[-2:]
    # A config can give single layers other widths, so the shapes decide.
    bits = 8 * packed_zeros.nbytes // max(1, scales.size)
    if bits not in (2, 3, 4, 8) or words.shape[1:] != (rows,) or len(packed_zeros) != groups:
        raise ValueError(
            f"qweight {words.shape}, qzeros {packed_zeros.shape} and scales {scales.shape} are "
            "not a GPTQ layer of 2, 3, 4 or 8 bits."
        )
    shape, order = (rows, 8 * words.itemsize * len(words) // bits), None
    if layer.has("g_idx"):
        group_of = layer.array("g_idx", "int32", "int64", shape=shape[1:])
        block, order = _sorted_into_groups(group_of, groups)
    elif groups > 1 and settings.get("desc_act") and not settings.get("static_groups"):
        raise ValueError("the config's desc_act scatters its groups, but its g_idx is missing.")
    else:
        block = _group_block(layer, shape, scales.T)
    if _is_version_2(layer):
        zeros = bitstreams.unpack(packed_zeros, bits, rows)
    else:
        zeros = _zeros_plus_one(packed_zeros, bits, rows, settings)
    codes = StoredCodes.of(words.T, bits, shape[1])
    return with_zeros(block, shape, codes, scales.T, zeros.T, order)


def gptq_label_doubt(layer: Layer) -> str | None:
    """Symmetric zero points are all the middle code, so they show which version stored them."""
    words, scales = layer.array("qzeros", *_WORDS, rank=2), layer.array("scales", rank=2)
    bits = 8 * words.nbytes // max(1, scales.size)
    if not layer.settings.get("sym", True) or bits not in (2, 3, 4, 8):
        return None
    middle = 1 << bits - 1
    label, other, sign = (2, 1, middle - 1) if _is_version_2(layer) else (1, 2, middle)
    if (bitstreams.unpack(words[0], bits, scales.shape[-1]) != sign).any():
        return None
    return (
        f"the config says symmetric GPTQ v{label}, but the qzeros are those of v{other}. The "
        "label is followed, so every weight may be one step off. If it is wrong, set "
        f"checkpoint_format to {'gptq_v2' if other == 2 else 'gptq'!r}."
    )


def _zeros_plus_one(words: np.ndarray, bits: int, rows: int, settings: Mapping) -> np.ndarray:
    """Version 1 stores zero - 1. GPTQModel subtracts from whole words, so a 0 borrows."""
    if bits != 3 and "gptqmodel" in str(settings.get("meta")).lower():
        ones = bitstreams.pack(np.ones(8 * words.itemsize // bits, np.uint8), bits)
        return bitstreams.unpack(words + ones.view(words.dtype), bits, rows)
    return bitstreams.unpack(words, bits, rows) + np.uint8(1) & np.uint8((1 << bits) - 1)


def awq(layer: Layer) -> Packed:
    if (bits := count(layer.settings, "bits", "w_bit")) != 4:
        raise ValueError(f"of AWQ's layouts only 4-bit gemm is read, but this has {bits} bits.")
    words = layer.array("qweight", "int32", rank=2)
    groups, shape = len(layer.array("scales", rank=2)), (8 * words.shape[-1], words.shape[-2])
    scales = layer.array("scales", *FLOATS, shape=(groups, shape[0])).T
    zero_words = layer.array("qzeros", "int32", shape=(groups, *words.shape[1:]))
    zeros = StoredCodes(zero_words.T, 4, groups, row_slots=AWQ_SLOTS).unpacked(slice(0, shape[0]))
    codes = StoredCodes(words.T, 4, shape[1], row_slots=AWQ_SLOTS)
    return with_zeros(_group_block(layer, shape, scales), shape, codes, scales, zeros)


def compressed_tensors(layer: Layer) -> Packed:
    """`pack-quantized`. Codes and zeros are stored plus the middle code."""
    words = layer.array("weight_packed", "int32", rank=2)
    sizes = layer.array("weight_shape", "int64", "int32", shape=(words.ndim,))
    shape = (*words.shape[:-1], int(sizes[-1]))
    widths = layer.settings.choices("num_bits")
    fitting = [
        n for n in range(1, 9) if n in widths and ceil_div(n * shape[-1], 32) == words.shape[-1]
    ]
    if len(fitting) != 1 or tuple(sizes) != shape:
        raise ValueError(f"words of shape {words.shape} fit no one num_bits, for {sizes.tolist()}.")
    (bits,), order, zeros = fitting, None, None
    scales = layer.array("weight_scale", *FLOATS)
    block, scales = blocked(shape, scales, configured_tiles(layer.settings))
    require_zeros(layer)
    if layer.has("weight_g_idx"):
        group_of = layer.array("weight_g_idx", "int32", "int64", shape=shape[-1:])
        if (group_of != -1).any():  # which stands for no order
            block, order = _sorted_into_groups(group_of, scales.shape[-1])
    elif _is_always(layer, "actorder", "group", "dynamic", True):
        raise ValueError("the config's actorder scatters its groups, but weight_g_idx is missing.")
    if layer.has("weight_zero_point", "int32"):
        lines = ceil_div(bits * scales.shape[-2], 32)
        down = layer.array("weight_zero_point", shape=(*scales.shape[:-2], lines, scales.shape[-1]))
        zeros = bitstreams.unpack(down.mT, bits, scales.shape[-2]).mT
    elif layer.has("weight_zero_point"):
        zeros = signed_zeros(layer, shape, bits)
    codes = StoredCodes.of(words, bits, shape[-1])
    return with_zeros(block, shape, codes, scales, zeros, order)


def _is_always(layer: Layer, key: str, *values: object) -> bool:
    groups = layer.settings.layer_groups
    return bool(groups) and all(group.get(key) in values for group in groups)


def require_zeros(layer: Layer) -> None:
    if not layer.has("weight_zero_point") and _is_always(layer, "symmetric", False):
        raise ValueError("the config says that it is not symmetric, but it has no zero points.")


def signed_zeros(layer: Layer, shape: Shape, bits: int) -> np.ndarray:
    stored = layer.array("weight_zero_point", "int8")
    zeros = blocked(shape, stored, configured_tiles(layer.settings))[1]
    return zeros.view(np.uint8) + np.uint8(1 << bits - 1)


def mlx(layer: Layer) -> Packed:
    """A layer's own settings, under its name, replace the model's."""
    own = layer.settings.get(layer.prefix.removesuffix("."))
    settings = (
        {**layer.settings, "mode": "affine", **own} if isinstance(own, dict) else layer.settings
    )
    words, mode = layer.array("weight", "uint32", rank=2), settings.get("mode", "affine")
    if settings.get("group_size", 0) is None:  # which stands for the mode's default
        settings = {**settings, "group_size": _MLX_FLOATS.get(str(mode), 64)}
    bits, block = count(settings, "bits"), count(settings, "group_size")
    if not 0 < bits <= 8 or block < 1 or 32 * words.shape[-1] % (bits * block):
        raise ValueError(
            f"words of shape {words.shape} are not groups of {block} {bits}-bit codes."
        )
    shape = (*words.shape[:-1], 32 * words.shape[-1] // bits)
    blocks = (*shape[:-1], shape[-1] // block)
    for part, its_mode in ("biases", "affine"), ("global_scale", "nvfp4"):
        if layer.has(part) and mode != its_mode:
            raise ValueError(f"it has {part}, which MLX's mode {quoted(mode)} does not use.")
    if mode == "affine":
        scales = layer.array("scales", *FLOATS, shape=blocks)
        offsets = layer.array("biases", scales.dtype.name, shape=blocks)
        format = Format(f"u{bits}", block, scales.dtype.name, offset=True)
        return packed_from(format, shape, words, scales, offsets)
    if _MLX_FLOATS.get(str(mode)) != block:
        raise ValueError(f"MLX's mode {quoted(mode)}, in groups of {block}, is not read.")
    tensor_scale = [np.ones((), np.float32)] * (mode == "nvfp4")
    if layer.has("global_scale") or (mode == "nvfp4" and settings.get("global_scale")):
        largest = layer.array("global_scale", "float32")  # magnitude, of each matrix
        tensor_scale = [blocked(shape, np.asarray(largest / LARGEST_NVFP4), [])[1]]
    scales = layer.array("scales", "uint8", shape=blocks)
    return packed_from(FORMATS[mode], shape, words, scales, *tensor_scale)
