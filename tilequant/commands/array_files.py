"""NumPy's own files, which `inspect` and `compare` take like checkpoints. Nothing is unpickled."""

import contextlib
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from tilequant.files import Checkpoint, load
from tilequant.files.entries import Maker, blaming

# What NumPy and zipfile let through. A zip that is locked or strangely packed is a RuntimeError.
_DAMAGE = (
    EOFError, OverflowError, RuntimeError, SyntaxError, TypeError,
    tokenize.TokenError, zipfile.BadZipFile, zlib.error,
)  # fmt: skip


def holds_arrays(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".npz") and not path.is_dir()


def load_any(given: str) -> Checkpoint:
    """A .npy file is mapped, under its stem. An array of a .npz is read when it is asked for."""
    if not holds_arrays(path := Path(given).absolute()):
        return load(given)
    makers: dict[str, Maker]
    with blaming(path), _reporting_damage():
        if path.suffix.lower() == ".npy":
            array = np.lib.format.open_memmap(path, "r")
            makers = {path.stem: lambda: array}
        else:
            with zipfile.ZipFile(path) as archive:
                members = archive.namelist()
            makers = {one.removesuffix(".npy"): partial(_member, path, one) for one in members}
    return Checkpoint(path, [path], makers, {}, {})


def _member(path: Path, name: str) -> np.ndarray:
    with _reporting_damage(), zipfile.ZipFile(path) as archive, archive.open(name) as file:
        return np.lib.format.read_array(file, allow_pickle=False)


@contextlib.contextmanager
def _reporting_damage() -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise ValueError(f"it is damaged, or not NumPy's: {error}") from None
