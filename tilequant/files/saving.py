"""`save`."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from . import gguf_file, safetensors_file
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
    >>> tq.save(folder / "w.gguf", {"w": w}, metadata={"general.architecture": "mine"})
    """
    target = Path(path)
    if (write := _WRITERS.get(target.suffix.lower())) is None:
        raise ValueError(
            f"save: {target} must end in .gguf or .safetensors, to say which to write."
        )
    if metadata is None:
        metadata = tensors.metadata if isinstance(tensors, Checkpoint) else {}
    for what, mapping in ("tensors", tensors), ("metadata", metadata):
        if not isinstance(mapping, Mapping):
            raise TypeError(f"save: {what} must be a mapping, but got {type(mapping).__name__}.")
        if strays := [key for key in mapping if not isinstance(key, str)]:
            raise TypeError(f"save: the names in {what} must be text, but got {quoted(strays[0])}.")

    def entry_named(name: str) -> Entry:
        return entry_of(tensors[name])

    makers: Mapping[str, Maker] = {name: partial(entry_named, name) for name in tensors}
    with blaming(f"save: {target}"), _replacing(target) as file:
        write(file, tensors._makers if isinstance(tensors, Checkpoint) else makers, metadata)


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """A draft that takes the place of `path`, or of what it links to, once it is on the disk."""
    target = path.resolve()
    if target.exists() and not target.is_file():
        raise ValueError("it is not a regular file.")
    draft = target.with_name(f".{target.name[:64]}.{secrets.token_hex(4)}.partial")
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
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        draft.unlink(missing_ok=True)
