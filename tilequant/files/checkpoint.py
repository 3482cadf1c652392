"""`load`, and the mapping that it returns."""

import os
import warnings
import weakref
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilequant.core import hardware
from tilequant.tensor import QuantizedTensor

from . import containers, folders, gguf_companions, gguf_file, gguf_tensors, safetensors_file
from .containers import Contents
from .entries import Entry, Maker, Opaque, Packed, blaming, listed, quoted
from .recognition import UnreadLayers, recognise

# `save` writes one shard at a time, and marks each in its metadata. The others may be yet to come.
SAVED_ALONE = "tilequant.saved_alone"


class Checkpoint(Mapping[str, QuantizedTensor | np.ndarray]):
    """What `load` returns: tensors by name, each read from the file when it is asked for.

    Plain arrays are read-only views of the mapped file. A quantized tensor goes straight
    into its device's layout, and is kept only for as long as you keep it.

    path      what was opened
    metadata  the file's own: GGUF's keys, or safetensors' `__metadata__`
    config    the config.json beside a safetensors file, if there is one

    >>> tq.save("tiny.gguf", {"norm": np.ones(2)}, metadata={"general.name": "Tiny"})
    >>> model = tq.load("tiny.gguf")
    >>> list(model), model.metadata
    (['norm'], {'general.name': 'Tiny'})
    """

    path: Path
    metadata: dict[str, Any]
    config: dict[str, Any]

    def __init__(
        self,
        path: Path,
        shards: list[Path],
        makers: dict[str, Maker],
        metadata: dict[str, Any],
        config: dict[str, Any],
    ) -> None:
        self.path, self.metadata, self.config = path, metadata, config
        self._shards, self._makers, self._device = shards, makers, "cpu"
        self._in_use: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()

    def __getitem__(self, name: str) -> QuantizedTensor | np.ndarray:
        if (tensor := self._in_use.get(name)) is None:
            make = self._makers[name]
            with blaming(f"{self.path}: tensor {quoted(name)}"):
                if isinstance(entry := make(), Opaque):
                    raise entry.refusal()
                tensor = entry.tensor(self._device) if isinstance(entry, Packed) else entry
                self._in_use[name] = tensor
        return tensor

    def _entry(self, name: str) -> Entry:
        """What is stored under a name, with none of it read yet."""
        with blaming(f"{self.path}: tensor {quoted(name)}"):
            return self._makers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._makers

    def __iter__(self) -> Iterator[str]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)

    def __reduce__(self) -> tuple[Any, ...]:
        return load, (self.path,), {"metadata": self.metadata, "_device": self._device}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Like a tensor, it returns to its GPU only if that is present."""
        vars(self).update(state)
        self._device = hardware.or_cpu(self._device)

    def __repr__(self) -> str:
        return f"Checkpoint({str(self.path)!r}, {len(self)} tensors)"


def load(path: str | os.PathLike[str], *, device: Any = "cpu") -> Checkpoint:
    """Map a GGUF or safetensors file, or a model's folder, as name -> QuantizedTensor or ndarray.

    Only headers are read. A quantized layer appears once, as `<layer>.weight` of shape (N, K),
    with its codes and scales unchanged. A tensor that cannot be read raises when it is asked for.
    Quantized tensors go straight to `device`, such as "cuda". Plain arrays stay on the host.

    >>> tq.save("w.safetensors", {"w": tq.quantize(np.ones((4, 64)), "nf4")})
    >>> tq.load("w.safetensors")["w"]
    QuantizedTensor(nf4, shape=(4, 64), 4.5 bits per weight, device='cpu')
    """
    # Naming the CPU as `present` does would import the compiler.
    device = device if device == "cpu" else hardware.present("load", device).name
    given = Path(path).absolute()
    first = folders.model_in(given) if given.is_dir() else given
    files = folders.files_of(first)
    doubts: list[Warning] = [UserWarning(files.doubt)] if files.doubt else []
    if missing := [shard.name for shard in files.shards if not shard.exists()]:
        if given in files.shards and _was_saved_alone(given):
            doubts.append(UserWarning(f"{given}: other parts are missing: {listed(missing)}."))
        elif len(files.shards) > 1 or files.places:
            folders.require_present(files.shards, given)
    opened = {shard: open_file(shard) for shard in files.shards if shard == given or shard.exists()}
    model, more = assembled(given, opened, files.places)
    model._device = device
    for doubt in doubts + more:
        warnings.warn(f"load: {doubt}", type(doubt), 2)
    return model


class Opened(NamedTuple):
    is_gguf: bool
    contents: Contents

    @staticmethod
    def of(path: Path) -> "Opened":
        data = containers.mapped(path)
        is_gguf = data[:4] == gguf_file.MAGIC
        return Opened(is_gguf, (gguf_file if is_gguf else safetensors_file).read(data))


def open_file(path: Path) -> Opened:
    with blaming(path):
        return Opened.of(path)


def _was_saved_alone(path: Path) -> bool:
    return path.exists() and SAVED_ALONE in open_file(path).contents.metadata


def assembled(
    given: Path, opened: dict[Path, Opened], places: dict[str, Path]
) -> tuple[Checkpoint, list[Warning]]:
    """The model that these files hold together, and what `load` must warn of."""
    entries, metadata = _joined(opened)
    metadata.pop(SAVED_ALONE, None)
    for name, shard in places.items():
        if shard in opened and name not in opened[shard].contents.entries:
            raise ValueError(f"{shard}: it lacks {quoted(name)}, which its index puts there.")

    doubts: list[Warning] = []
    if all(is_gguf for is_gguf, _ in opened.values()):
        _require_whole_split({shard: contents for shard, (_, contents) in opened.items()})
        gguf_tensors.join_tensor_scales(entries)
        gguf_companions.restore_views(entries, metadata)
        doubts += gguf_companions.unapplied(entries, metadata)
        metadata = {key: metadata[key] for key in metadata if key not in gguf_file.SPLIT_KEYS}
        makers: dict[str, Maker] = {name: partial(entries.__getitem__, name) for name in entries}
        return Checkpoint(given, list(opened), makers, metadata, {}), doubts
    try:
        config, settings = folders.configs_in(next(iter(opened)).parent)
    except ValueError as fault:
        if given.is_dir():
            raise
        # It may be another program's, or it may have described quantized layers.
        doubts.append(UnreadLayers(f"{fault} It is ignored."))
        config, settings = {}, []
    with blaming(given):
        makers, unread = recognise(entries, settings, metadata)
    return Checkpoint(given, list(opened), makers, metadata, config), doubts + unread


def _joined(opened: dict[Path, Opened]) -> Contents:
    entries: dict[str, Entry] = {}
    metadata: dict[str, Any] = {}
    for shard, (_, contents) in opened.items():
        if repeated := [name for name in contents.entries if name in entries]:
            raise ValueError(f"{shard}: tensor {quoted(repeated[0])} is in an earlier part too.")
        entries |= contents.entries
        metadata = contents.metadata | metadata
    return Contents(entries, metadata)


def _require_whole_split(parts: dict[Path, Contents]) -> None:
    """Each part of a split GGUF knows its number, and the counts of parts and of tensors."""
    total = sum(len(contents.entries) for contents in parts.values())
    for number, (path, (_, metadata)) in enumerate(parts.items()):
        claimed = [metadata.get(key) for key in gguf_file.SPLIT_KEYS]
        # llama.cpp's merged files keep a count of 0.
        if (claimed[1] or len(parts) > 1) and claimed != [number, len(parts), total]:
            raise ValueError(
                f"{path}: its split.no, split.count and split.tensors.count are {quoted(claimed)}, "
                f"but it was found as part {number + 1} of {len(parts)}, with {total} tensors. "
                "Keep all parts together, with names that end in -00001-of-0000N.gguf."
            )
