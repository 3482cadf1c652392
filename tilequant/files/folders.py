"""Finds the files of a checkpoint: its shards, and the config that says how it is quantized."""

import errno
import re
from fnmatch import fnmatchcase
from pathlib import Path, PureWindowsPath
from typing import Any

from . import containers
from .entries import blaming, quoted

_SHARD = re.compile(r"(.*)-(\d{5})-of-(0?\d{5})(\.gguf|\.safetensors)", re.DOTALL)
INDEX = ".safetensors.index.json"
# Older GPTQ, AWQ and ModelOpt checkpoints keep their settings beside config.json.
_OTHER_CONFIGS = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}


def read_json(path: Path) -> dict[str, Any]:
    with blaming(path), containers.mapped(path) as data:
        containers.require_within("bytes", len(data), containers.LONGEST_HEADER)
        return containers.json_object(data[:], "it")


def configs_in(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The model's config, and its quantization settings. Either may be empty."""
    config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    match config:
        case (
            {"quantization_config": dict(settings)}
            | {"quantization": dict(settings)}
            | {"text_config": {"quantization_config": dict(settings)}}
        ) if settings:
            return config, settings
    for name, method in _OTHER_CONFIGS.items():
        if (folder / name).is_file():
            return config, {"quant_method": method, **read_json(folder / name)}
    return config, {}


def siblings(path: Path) -> list[Path]:
    """Every shard of the set that `path` is named as one of, or else just it."""
    if not (match := _SHARD.fullmatch(path.name)):
        return [path]
    stem, own, total, suffix = match.groups()
    if int(own) > int(total):
        raise ValueError(f"{path}: it is named as part {int(own)} of only {int(total)}.")
    shards = [path.with_name(f"{stem}-{at:05}-of-{total}{suffix}") for at in range(int(total) + 1)]
    return shards if int(own) == 0 or shards[0].exists() else shards[1:]  # gpt-oss counts from 0


def is_shard(path: Path, known: list[Path]) -> bool:
    """Whether `path` is one of several, by its name or among the `known` files of a model."""
    # Only folders are resolved, since a link to a shard can be replaced without harm.
    files = {file.parent.resolve() / file.name for file in known}
    return len(siblings(path)) > 1 or files > {path.parent.resolve() / path.name}


def places_for(path: Path) -> dict[str, Path] | None:
    """What the index says, if `path` is one, or is a shard that the one beside it lists."""
    if path.name.endswith(".index.json"):
        return indexed(path)
    if (match := _SHARD.fullmatch(path.name)) and match[4] == ".safetensors":
        places = indexed(index) if (index := path.with_name(match[1] + INDEX)).is_file() else {}
        return places if path in places.values() else None
    return None


def require_present(shards: list[Path], of: Path) -> None:
    for shard in shards:
        if not shard.exists():
            raise FileNotFoundError(errno.ENOENT, f"A part of {of} is missing", str(shard))


def indexed(index: Path) -> dict[str, Path]:
    """The shard that should hold each tensor."""
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
        raise ValueError(f"{index}: it has no weight_map from tensors to file names.")
    shards = {name: index.parent / name for name in set(places.values())}
    for name in shards:
        # Windows has the most separators. Links are followed: Hugging Face's cache is made of them.
        if PureWindowsPath(name).name != name or name in ("", "..") or "\0" in name:
            raise ValueError(f"{index}: {quoted(name)} is not the name of a file in its folder.")
    return {tensor: shards[name] for tensor, name in places.items()}


def model_in(folder: Path) -> Path:
    """The index, or the file or first shard, of the one model in a folder."""
    # macOS leaves a hidden "._" twin of each file on other file systems.
    paths = [path for path in folder.iterdir() if path.name[0] != "."]
    index, whole = folder / f"model{INDEX}", folder / "model.safetensors"
    if whole.is_file() and index.is_file() and {whole} < set(indexed(index).values()):
        return index  # since model.safetensors is only one of the shards
    for pattern in (whole.name, index.name, f"*{INDEX}", "*.safetensors", "*.gguf"):
        found = {siblings(path)[0] for path in paths if fnmatchcase(path.name.lower(), pattern)}
        if len(found) == 1:
            return found.pop()
        if found:
            names = ", ".join(sorted(quoted(path.name) for path in found)[:8])
            raise ValueError(f"{folder}: it holds several models. Name one of {names}.")
    has_pickles = any(path.suffix in (".bin", ".pt", ".pth") for path in paths)
    note = " PyTorch's pickles are never opened." * has_pickles
    raise ValueError(f"{folder}: it holds no .safetensors or .gguf file.{note}")
