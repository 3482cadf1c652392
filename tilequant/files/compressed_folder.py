"""Writes packed entries as a model's folder in compressed-tensors' layout."""

import json
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tilequant.core.format import Format

from . import native, safetensors_file
from .checkpoint import Checkpoint
from .compressed_schemes import (
    INTEGERS,
    fused_groups,
    needs_bfloat16,
    quantization_config,
    required_scheme,
)
from .entries import Entry, Maker, Packed, blaming, listed, quoted
from .folder_drafts import CONFIG, INDEX, WHOLE, copy_companions, other_weights, replacing_model
from .native import Part

SHARD_BYTES = 5 * 10**9
_GLOBAL_SCALE = "_global_scale"
_RECAST = (
    "{}: the config's dtype is now bfloat16, since compressed-tensors decodes NVFP4 and MX formats "
    "to no other."
)
_SHADOWED = "{}: vLLM may prefer its consolidated safetensors files, which are not quantized."


def save_folder(target: Path, makers: Mapping[str, Maker], source: Checkpoint) -> None:
    """The config and the companion files are those of `source`. Nothing is rounded.

    Each maker is called three times, but a packed entry's bands are read only once.
    """
    formats, sizes = {}, {}
    for name, make in makers.items():
        with blaming(f"tensor {quoted(name)}"):
            entry = make()
            sizes[name] = {part: it.nbytes for part, it in _parts(name, entry).items()}
        if len(entry.shape) > 1:
            formats[name] = entry.fact.format if isinstance(entry, Packed) else None
    _require_shared("a format", formats)
    # `transformers_weights` would name the old file.
    config = {key: value for key, value in source.config.items() if key != "transformers_weights"}
    config["quantization_config"] = quantization_config(formats)
    is_recast = needs_bfloat16(formats.values()) and dtype_in(config) != "bfloat16"
    if is_recast:
        config = _in_bfloat16(config) | {"dtype": "bfloat16"}
    shards = _shards({name: sum(parts.values()) for name, parts in sizes.items()})
    global_scales: dict[str, float] = {}

    def split(name: str, entry: Packed) -> safetensors_file.Split:
        return _parts(name, entry), _pieces(name, entry, global_scales)

    with replacing_model(target, home := source._shards[0].parent) as draft:
        copy_companions(home, draft, target)
        for shard, names in shards.items():
            with (draft / shard).open("xb") as file:
                own = {name: makers[name] for name in names}
                safetensors_file.write(file, own, {"format": "pt"}, split)
        _require_shared("a tensor scale", global_scales)
        # Without an index, vLLM reads every safetensors file in the folder.
        if len(shards) > 1 or other_weights(target):
            places = {part: at for at in shards for name in shards[at] for part in sizes[name]}
            total = sum(sum(parts.values()) for parts in sizes.values())
            _write_json(draft / INDEX, {"metadata": {"total_size": total}, "weight_map": places})
        _write_json(draft / CONFIG, config)
    if is_recast:
        warnings.warn(_RECAST.format(target), stacklevel=1)
    if any(target.glob("consolidated*.safetensors")):
        warnings.warn(_SHADOWED.format(target), stacklevel=1)


def dtype_in(config: Mapping[str, Any]) -> Any:
    return config.get("dtype") or config.get("torch_dtype")


def _in_bfloat16(config: Mapping[str, Any]) -> dict[str, Any]:
    """With the configs of its parts too."""
    inner = {key: _in_bfloat16(value) for key, value in config.items() if isinstance(value, dict)}
    own = {key: "bfloat16" for key in ("dtype", "torch_dtype") if key in config}
    return {**config, **inner, **own}


def _require_shared(what: str, values: Mapping[str, Format | float | None]) -> None:
    """vLLM would apply one layer's to the others, and carry on."""
    for names in fused_groups(values):
        if len({values[name] for name in names}) > 1:
            raise ValueError(f"vLLM joins {listed(names)}, so they must share {what}.")


def _shards(sizes: Mapping[str, int]) -> dict[str, list[str]]:
    """The tensors of each file. A layer's arrays stay together."""
    runs: list[list[str]] = []
    room = 0
    for name, size in sizes.items():
        if size > room or not runs:
            runs.append([])
            room = SHARD_BYTES
        runs[-1].append(name)
        room -= size
    if len(runs) == 1:
        return {WHOLE: runs[0]}
    return {f"model-{at:05}-of-{len(runs):05}.safetensors": run for at, run in enumerate(runs, 1)}


def _parts(name: str, entry: Entry) -> dict[str, Part]:
    """The arrays that hold an entry. The codes are first."""
    if not isinstance(entry, Packed):
        return {name: Part("", entry.shape, entry.nbytes)}
    format, shape = entry.fact.format, entry.fact.shape
    scheme = required_scheme(format)
    is_plain = len(shape) == 2 and entry.axes is None and entry.order is None
    if not (is_plain and name.endswith(".weight")) or shape[1] % columns_of_block(format):
        raise ValueError(f"it is not a linear layer's weight in whole blocks of {format}.")
    ours = native.parts_of(name, entry)
    rows, nbytes, scales = shape[0], ours[name].nbytes, ours[f"{name}.scales"]
    if scheme["format"] == INTEGERS:
        return {
            f"{name}_packed": Part("int32", (rows, nbytes // rows // 4), nbytes),
            f"{name}_scale": scales,
            f"{name}_shape": Part("int64", (2,), 16),
        }
    if format.value == "e4m3":
        return {name: Part("float8_e4m3fn", shape, nbytes), f"{name}_scale": scales}
    parts = {f"{name}_packed": Part("uint8", (rows, nbytes // rows), nbytes)}
    if not format.tensor_scale:
        return parts | {f"{name}_scale": scales}
    return parts | {
        f"{name}_scale": scales._replace(type="float8_e4m3fn"),
        name + _GLOBAL_SCALE: Part("float32", (1,), 4),
    }


def columns_of_block(format: Format) -> int:
    """What K must be a multiple of. With a scale for each row, codes must still fill words."""
    return format.scheme.scale_tensors[0].block or 8


def _pieces(
    name: str, entry: Packed, global_scales: dict[str, float]
) -> Iterator[tuple[str, np.ndarray]]:
    """The contents of `_parts`. Their bytes are nearly those of our own layout."""
    format, codes = entry.fact.format, next(iter(_parts(name, entry)))
    signs = 0
    if required_scheme(format)["format"] == INTEGERS:
        # Codes are stored plus the middle one, which is two's complement with its sign flipped.
        signs = 0x88 if format.scheme.field.bits == 4 else 0x80
        yield f"{name}_shape", np.array(entry.shape, np.int64)
    for part, piece in native.pieces_of(name, entry):
        if part == name:
            yield codes, piece ^ np.uint8(signs)
        elif part == f"{name}.scales":
            yield f"{name}_scale", piece
        elif part == f"{name}.tensor_scale":
            first = global_scales.setdefault(name, float(piece.flat[0]))
            if (piece != first).any():
                raise ValueError("its rows have different tensor scales.")
    if format.tensor_scale:
        if global_scales[name] < np.finfo(np.float32).tiny:
            raise ValueError("its values are too small: their scale's reciprocal would overflow.")
        yield name + _GLOBAL_SCALE, 1 / np.array([global_scales[name]], np.float32)


def _write_json(path: Path, table: dict[str, Any]) -> None:
    path.write_text(json.dumps(table, indent=2) + "\n")
