"""`save`."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from . import folders, gguf_file, native, safetensors_file
from .checkpoint import Checkpoint
from .entries import Entry, Maker, blaming, entry_of, quoted

_WRITERS = {".gguf": gguf_file.write, ".safetensors": safetensors_file.write}


def save(
    path: str | os.PathLike[str],
    tensors: Mapping[str, Any],
    *,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Write quantized tensors and plain arrays, by name, to a .gguf or .safetensors file.

    GGUF takes the GGML formats, `mxfp4` and `nvfp4`; safetensors takes every format. Nothing is
    rounded. The file is replaced only once the new one is whole, so it may be the one being read.

    tensors   a lazy mapping is asked for each tensor twice, and holds one at a time
    metadata  text, numbers and lists. By default, what `load` returned keeps its own.

    >>> w = tq.quantize(np.ones((4, 256)), "q4_k")
    >>> tq.save("w.gguf", {"w": w}, metadata={"general.architecture": "mine"})
    """
    if isinstance(path, Mapping):
        raise TypeError("save: the path comes first, and then the tensors.")
    target = Path(path)
    if (write := _WRITERS.get(target.suffix.lower())) is None:
        raise ValueError(
            f"save: {target} must end in .gguf or .safetensors, to say which to write."
        )
    if isinstance(tensors, Checkpoint) and folders.is_shard(target, tensors._shards):
        raise ValueError(
            f"save: {target} names one of several shards, but one whole file is written. "
            f"Choose another name, such as whole{target.suffix}."
        )
    if metadata is None:
        metadata = tensors.metadata if isinstance(tensors, Checkpoint) else {}
    for what, mapping in ("tensors", tensors), ("metadata", metadata):
        if not isinstance(mapping, Mapping):
            raise TypeError(f"save: {what} must be a mapping, but got {type(mapping).__name__}.")
        if strays := [key for key in mapping if not isinstance(key, str)]:
            raise TypeError(f"save: the names in {what} must be text, but got {quoted(strays[0])}.")

    makers = tensors._makers if isinstance(tensors, Checkpoint) else _makers_of(tensors)
    with blaming(f"save: {target}"), _replacing(target) as file:
        write(file, makers, metadata)


def _makers_of(tensors: Mapping[str, Any]) -> dict[str, Maker]:
    """A torch state dict has each quantized tensor as several arrays, which are joined again."""
    names = set(tensors)
    split = {name for name in names if name + native.DESCRIPTION in names}
    parts = {name + suffix for name in split for suffix in native.SUFFIXES if suffix}

    def entry_named(name: str) -> Entry:
        return native.joined(name, tensors) if name in split else entry_of(tensors[name])

    return {name: partial(entry_named, name) for name in tensors if name not in parts}


@contextlib.contextmanager
def _replacing(target: Path) -> Iterator[BinaryIO]:
    """A draft that takes the place of `target` once it is on the disk.

    A link is replaced, not followed: in Hugging Face's cache, other models share what it points to.
    """
    if target.exists() and not target.is_file():
        raise ValueError("it is not a regular file.")
    draft = target.with_name(f".{target.name[:48]}.{secrets.token_hex(4)}.partial")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        if error.errno and error.filename in (None, str(draft)):
            raise OSError(error.errno, error.strerror, str(target)) from None
        raise
    finally:
        with contextlib.suppress(OSError):  # it was renamed, or could not be made
            draft.unlink()
