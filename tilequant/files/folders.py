"""Finds the files of a checkpoint: its shards, and the config that says how it is quantized."""

import contextlib
import errno
import os
import re
from fnmatch import fnmatchcase
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from . import containers
from .entries import blaming, listed, quoted

_SHARD = re.compile(r"(.*)-(\d{5})-of-(0?\d{5})(\.gguf|\.safetensors)", re.DOTALL)
INDEX = ".safetensors.index.json"
_INDEXED_STEMS = "model", "diffusion_pytorch_model", "consolidated"  # Hugging Face's and Mistral's
# Older GPTQ, AWQ and ModelOpt checkpoints keep their settings beside config.json.
OTHER_CONFIGS = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}


def read_json(path: Path) -> dict[str, Any]:
    with blaming(path), containers.mapped(path) as data:
        containers.require_within("bytes", len(data), containers.LONGEST_HEADER)
        return containers.json_object(data[:], "it")


def configs_in(folder: Path) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The model's config, and each copy of its quantization settings, the most trusted last."""
    config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    match config:
        case (
            {"quantization_config": dict(settings)}
            | {"quantization": dict(settings)}
            | {"text_config": {"quantization_config": dict(settings)}}
        ) if settings:
            pass
        case {"compression_config": {"config_groups": _} | {"quant_method": _} as older}:
            settings = {"quant_method": "compressed-tensors", **older}
        case _:
            settings = {}
    for name, method in OTHER_CONFIGS.items():
        # The library's own file may have settings that its copy in config.json lacks.
        if (not settings or settings.get("quant_method") == method) and (folder / name).is_file():
            return config, [{"quant_method": method, **read_json(folder / name)}, settings]
    return config, [settings]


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


class Files(NamedTuple):
    """A model's `shards`, the `places` where its index puts each tensor, and any `doubt`."""

    shards: list[Path]
    places: dict[str, Path]
    doubt: str | None = None

    @staticmethod
    def listed_in(index: Path) -> "Files":
        places = indexed(index)
        return Files(sorted(set(places.values())), places)


def files_of(path: Path) -> Files:
    """The model that `path` is, indexes, or is a shard of. `path` itself need not exist yet."""
    if path.name.endswith(".index.json"):
        return Files.listed_in(path)
    if not (match := _SHARD.fullmatch(path.name)):
        return _files_of_unnumbered(path) if path.suffix == ".safetensors" else Files([path], {})
    if match[4] == ".safetensors" and (index := path.with_name(match[1] + INDEX)).is_file():
        files = Files.listed_in(index)
        if path in files.shards:
            return files
    return Files(siblings(path), {})


def _files_of_unnumbered(path: Path) -> Files:
    """Only an index can say that it is a shard, and one that is broken or stale may be wrong."""
    for stem in path.stem, *_INDEXED_STEMS:
        if not os.path.isfile(index := path.with_name(stem + INDEX)):  # even if it is too long
            continue
        alone = f"Only {path.name} is loaded."
        try:
            files = Files.listed_in(index)
        except (ValueError, OSError) as fault:
            return Files([path], {}, f"{str(fault).rstrip('.')}. {alone}")
        if {path} < set(files.shards):
            if missing := [
                file.name for file in files.shards if file != path and not file.exists()
            ]:
                return Files([path], {}, f"{index} lists the missing {listed(missing)}. {alone}")
            return files
    return Files([path], {})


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
    with contextlib.suppress(ValueError, OSError):  # `files_of` reports a broken index
        if whole.is_file() and {whole} < set(indexed(index).values()):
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
