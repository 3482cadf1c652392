"""`save`."""

import contextlib
import os
import secrets
import shutil
import sys
import warnings
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from . import folders, gguf_file, llama_cpp, native, safetensors_file
from .checkpoint import SAVED_ALONE, Checkpoint, Opened, assembled, open_file
from .entries import Entry, Maker, blaming, entry_of, listed, quoted

_WRITERS = {".gguf": gguf_file.write, ".safetensors": safetensors_file.write}


def save(
    path: str | os.PathLike[str],
    tensors: Mapping[str, Any],
    *,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Write quantized tensors and plain arrays, by name, to a .gguf or .safetensors file.

    GGUF takes the GGML formats, `mxfp4`, `nvfp4`, and E4M3 with one scale for each matrix;
    safetensors takes every format. Nothing is rounded. The file is replaced only once the new one
    is whole and `load` can open it, so it may be the one being read.

    tensors   a lazy mapping is asked for each tensor twice, and holds one at a time
    metadata  text, numbers and lists. By default, what `load` returned keeps its own.

    >>> w = tq.quantize(np.ones((4, 256)), "q4_k")
    >>> tq.save("w.gguf", {"w": w}, metadata={"general.architecture": "mine"})
    """
    if isinstance(path, Mapping):
        raise TypeError("save: the path comes first, and then the tensors.")
    write = writer_for(target := Path(path), tensors)
    if metadata is None:
        metadata = tensors.metadata if isinstance(tensors, Checkpoint) else {}
    for what, mapping in ("tensors", tensors), ("metadata", metadata):
        if not isinstance(mapping, Mapping):
            raise TypeError(f"save: {what} must be a mapping, but got {type(mapping).__name__}.")
        if strays := [key for key in mapping if not isinstance(key, str)]:
            raise TypeError(f"save: the names in {what} must be text, but got {quoted(strays[0])}.")

    makers = tensors._makers if isinstance(tensors, Checkpoint) else _makers_of(tensors)
    with blaming(f"save: {target}"), _replacing(target) as file:
        files = folders.files_of(target.absolute())
        mark = {SAVED_ALONE: ""} if len(files.shards) > 1 else {}
        try:
            write(file, makers, {**metadata, **mark})
        except RecursionError:
            raise ValueError("its metadata is nested too deeply, or holds itself.") from None
        file.flush()
        doubts = _trial_load(target.absolute(), Path(file.name), files)
    for doubt in doubts:
        warnings.warn(f"save: {target}: {doubt}", stacklevel=2)


def writer_for(target: Path, tensors: object) -> Any:
    """It refuses a name that will not do."""
    if (write := _WRITERS.get(target.suffix.lower())) is None:
        raise ValueError(
            f"save: {target} must end in .gguf or .safetensors, to say which to write."
        )
    is_whole = isinstance(tensors, Checkpoint) or write is gguf_file.write
    known = tensors._shards if isinstance(tensors, Checkpoint) else []
    if is_whole and folders.is_shard(target, known):
        raise ValueError(
            f"save: {target} names one of several shards, but one whole file is written. "
            f"Choose another name, such as whole{target.suffix}."
        )
    return write


def _trial_load(target: Path, draft: Path, files: folders.Files) -> list[str]:
    """Opens the model as `load` will once the draft is in place, and gives what to warn of."""
    with blaming("`load` would not open it"):
        present = [shard for shard in files.shards if shard != target and shard.exists()]
        others = {shard: open_file(shard) for shard in present}
        is_gguf, (entries, metadata) = new = Opened.of(draft)
        model, _ = assembled(target, dict(sorted((others | {target: new}).items())), files.places)
    if others and target.exists():
        _require_nothing_dropped(target, entries)
    if is_gguf:
        joined = {name: make() for name, make in model._makers.items()}
        return list(llama_cpp.objections(joined, metadata))
    is_whole = len(files.shards) == 1  # or else a layer's other parts may be yet to come
    return list(_unsound_layers(model, entries))[:1] if is_whole else []


def _unsound_layers(model: Checkpoint, stored: Collection[str]) -> Iterator[str]:
    """One of ours is refused. Another library's is only doubted, since its config may follow."""
    for name, make in model._makers.items():
        try:
            make()
        except ValueError as fault:
            if name + native.DESCRIPTION in stored:
                raise ValueError(f"`load` would not read {quoted(name)}: {fault}") from None
            yield f"`load` takes some arrays for parts of {quoted(name)}, but {fault}"


def _require_nothing_dropped(shard: Path, names: Collection[str]) -> None:
    """Without an index, nothing would show that the model had lost a tensor."""
    try:
        old = Opened.of(shard).contents.entries
    except ValueError:  # a damaged shard may be replaced
        return
    # In another format, the same tensor has other parts.
    parts = native.parts_among(old)
    if lost := [name for name in old if name not in names and name not in parts]:
        raise ValueError(
            f"it is one of several shards, and the model would lose {listed(lost)}. Choose another "
            "name, or delete the old shards first."
        )


def _makers_of(tensors: Mapping[str, Any]) -> dict[str, Maker]:
    """A torch state dict has each quantized tensor as several arrays, which are joined again."""
    parts = native.parts_among(set(tensors))

    def entry_named(name: str) -> Entry:
        is_split = name + native.DESCRIPTION in parts
        return native.joined(name, tensors) if is_split else entry_of(tensors[name])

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
                copy_access(target, file)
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


def copy_access(old: Path, new: BinaryIO) -> None:
    """The owner and group, as far as this user may give them, then the mode and any ACL."""
    if sys.platform != "win32":
        status = old.stat()
        for owner, group in (-1, status.st_gid), (status.st_uid, -1):
            with contextlib.suppress(OSError):
                os.fchown(new.fileno(), owner, group)
    shutil.copystat(old, new.name)  # writing will set the time again
