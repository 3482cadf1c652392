"""Other libraries' layers of integer codes: GPTQ, AWQ, compressed-tensors and MLX."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tilequant.convert import bitstreams
from tilequant.core.format import Block, Format
from tilequant.core.presets import FORMATS
from tilequant_kernels.layout.counting import ceil_div

from .entries import Packed, quoted
from .layers import FLOATS, CodeReader, Layer, Shape, blocked, count, packed_from, stream_reader

_WORDS = "int32", "int16", "int8", "int64"
_AWQ_SLOTS = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of each of a word's eight output columns
_MLX_FLOATS = {"mxfp4": 32, "mxfp8": 32, "nvfp4": 16}  # and their blocks


def with_zeros(
    bits: int,
    block: Block,
    shape: Shape,
    codes_of: CodeReader,
    scales: np.ndarray,
    zeros: np.ndarray | None,
    order: np.ndarray | None = None,
) -> Packed:
    """`scale * (code - zero)`. If every zero is the middle code, the faster signed codes do."""
    middle = np.uint8(1 << bits - 1)
    is_signed = bits in (2, 4, 8) and (zeros is None or bool((zeros == middle).all()))

    def stored_codes(rows: slice) -> np.ndarray:
        codes = codes_of(rows) if order is None else codes_of(rows).take(order, axis=1)
        return codes ^ middle if is_signed else codes

    value = f"q{bits}f" if is_signed else f"u{bits}"
    format = Format(value, block, scales.dtype.name, zero_point=not is_signed)
    zeros = np.broadcast_to(middle, scales.shape) if zeros is None else zeros
    scale_tensors = [scales] if is_signed else [scales, zeros]
    return packed_from(format, shape, stored_codes, *scale_tensors)._replace(order=order)


def _sorted_into_groups(group_of: np.ndarray, groups: int) -> tuple[Block, np.ndarray | None]:
    """The block, and the order of the columns that makes each group a run, unless they are."""
    size, order = np.count_nonzero(group_of == 0), np.argsort(group_of, kind="stable")
    columns = np.arange(len(group_of))
    if not size or (group_of[order] != columns // size).any() or group_of.max() != groups - 1:
        raise ValueError(f"its g_idx does not cut the columns into {groups} groups of one size.")
    return int(size) if groups > 1 else "row", order if (order != columns).any() else None


def _group_block(layer: Layer, shape: Shape, scales: np.ndarray) -> Block:
    size = count(layer.settings, "group_size", "q_group_size")
    return blocked(shape, scales, [(1, size)] * (scales.shape[1] > 1))[0]


def gptq(layer: Layer) -> Packed:
    settings = layer.settings
    variant = str(settings.get("checkpoint_format", settings.get("format", "gptq"))).lower()
    if variant not in ("gptq", "gptq_v2") or settings.get("is_marlin_format"):
        raise ValueError(f"GPTQ's {quoted(variant)} layout is not read; gptq and gptq_v2 are.")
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
    else:
        block = _group_block(layer, shape, scales.T)
    if variant == "gptq":
        zeros = _zeros_plus_one(packed_zeros, bits, rows, settings)
    else:
        zeros = bitstreams.unpack(packed_zeros, bits, rows)
    codes_of = stream_reader(words.T, bits, shape[1])
    return with_zeros(bits, block, shape, codes_of, scales.T, zeros.T, order)


def _zeros_plus_one(words: np.ndarray, bits: int, rows: int, settings: Mapping) -> np.ndarray:
    """Version 1 stores zero - 1. GPTQModel subtracts from whole words, so a 0 borrows."""
    if bits != 3 and "gptqmodel" in str(settings.get("meta")).lower():
        ones = bitstreams.pack(np.ones(8 * words.itemsize // bits, np.uint8), bits)
        return bitstreams.unpack(words + ones.view(words.dtype), bits, rows)
    return bitstreams.unpack(words, bits, rows) + np.uint8(1) & np.uint8((1 << bits) - 1)


def awq(layer: Layer) -> Packed:
    variant = str(layer.settings.get("version", layer.settings.get("format", "gemm"))).lower()
    if variant != "gemm" or count(layer.settings, "bits", "w_bit") != 4:
        raise ValueError(
            f"of AWQ's layouts only 4-bit gemm is read, but this is {quoted(variant)}."
        )
    words = layer.array("qweight", "int32", rank=2)
    groups, shape = len(layer.array("scales", rank=2)), (8 * words.shape[-1], words.shape[-2])
    scales = layer.array("scales", *FLOATS, shape=(groups, shape[0])).T
    zeros = _awq_rows(layer.array("qzeros", "int32", shape=(groups, *words.shape[1:])))

    def codes_of(rows: slice) -> np.ndarray:
        return _awq_rows(words[:, rows.start // 8 : ceil_div(rows.stop, 8)])

    return with_zeros(4, _group_block(layer, shape, scales), shape, codes_of, scales, zeros)


def _awq_rows(words: np.ndarray) -> np.ndarray:
    """[K, N / 8] words to [N, K] codes."""
    shifts = 4 * np.array(_AWQ_SLOTS, np.int32)[:, None]
    codes = np.ascontiguousarray(words.T)[:, None] >> shifts & 15
    return codes.astype(np.uint8).reshape(8 * words.shape[1], len(words))


def weight_settings(layer: Layer) -> list[dict[str, Any]]:
    """compressed-tensors' groups of settings, of which a layer has one."""
    groups = layer.settings.get("config_groups")
    schemes = groups.values() if isinstance(groups, dict) else ()
    found = (scheme.get("weights") for scheme in schemes if isinstance(scheme, dict))
    return [weights for weights in found if isinstance(weights, dict)]


def configured_tiles(layer: Layer) -> list[Any]:
    tiles = [layer.settings.get("weight_block_size")]
    for weights in weight_settings(layer):
        tiles += weights.get("block_structure"), (1, weights.get("group_size"))
    return tiles


def compressed_tensors(layer: Layer) -> Packed:
    """`pack-quantized`. Codes and zeros are stored plus the middle code."""
    if "marlin" in str(layer.settings.get("format")):
        raise ValueError("compressed-tensors' marlin layouts are not read.")
    words = layer.array("weight_packed", "int32", rank=2)
    sizes = layer.array("weight_shape", "int64", "int32", shape=(words.ndim,))
    shape = (*words.shape[:-1], int(sizes[-1]))
    widths = [weights.get("num_bits") for weights in weight_settings(layer)]
    fitting = [
        n for n in range(1, 9) if n in widths and ceil_div(n * shape[-1], 32) == words.shape[-1]
    ]
    if len(fitting) != 1 or tuple(sizes) != shape:
        raise ValueError(f"words of shape {words.shape} fit no one num_bits, for {sizes.tolist()}.")
    (bits,), order, zeros = fitting, None, None
    scales = layer.array("weight_scale", *FLOATS)
    block, scales = blocked(shape, scales, configured_tiles(layer))
    if layer.has("weight_g_idx"):
        group_of = layer.array("weight_g_idx", "int32", "int64", shape=shape[-1:])
        if (group_of != -1).any():  # which stands for no order
            block, order = _sorted_into_groups(group_of, scales.shape[-1])
    if layer.has("weight_zero_point", "int32"):
        lines = ceil_div(bits * scales.shape[-2], 32)
        down = layer.array("weight_zero_point", shape=(*scales.shape[:-2], lines, scales.shape[-1]))
        zeros = bitstreams.unpack(down.mT, bits, scales.shape[-2]).mT
    elif layer.has("weight_zero_point"):
        zeros = signed_zeros(layer, shape, bits)
    codes_of = stream_reader(words, bits, shape[-1])
    return with_zeros(bits, block, shape, codes_of, scales, zeros, order)


def signed_zeros(layer: Layer, shape: Shape, bits: int) -> np.ndarray:
    zeros = blocked(shape, layer.array("weight_zero_point", "int8"), configured_tiles(layer))[1]
    return zeros.view(np.uint8) + np.uint8(1 << bits - 1)


def mlx(layer: Layer) -> Packed:
    """A layer's own settings, under its name, replace the model's."""
    own = layer.settings.get(layer.prefix.removesuffix("."))
    settings = (
        {**layer.settings, "mode": "affine", **own} if isinstance(own, dict) else layer.settings
    )
    words, mode = layer.array("weight", "uint32", rank=2), settings.get("mode", "affine")
    bits, block = count(settings, "bits"), count(settings, "group_size")
    if not 0 < bits <= 8 or block < 1 or 32 * words.shape[-1] % (bits * block):
        raise ValueError(
            f"words of shape {words.shape} are not groups of {block} {bits}-bit codes."
        )
    shape = (*words.shape[:-1], 32 * words.shape[-1] // bits)
    blocks = (*shape[:-1], shape[-1] // block)
    if mode == "affine":
        scales = layer.array("scales", *FLOATS, shape=blocks)
        offsets = layer.array("biases", scales.dtype.name, shape=blocks)
        format = Format(f"u{bits}", block, scales.dtype.name, offset=True)
        return packed_from(format, shape, words, scales, offsets)
    if _MLX_FLOATS.get(str(mode)) != block:
        raise ValueError(f"MLX's mode {quoted(mode)}, in groups of {block}, is not read.")
    tensor_scale = [np.ones((), np.float32)] * (mode == "nvfp4")
    scales = layer.array("scales", "uint8", shape=blocks)
    return packed_from(FORMATS[mode], shape, words, scales, *tensor_scale)
