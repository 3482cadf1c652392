"""Compiled code on disk, keyed by all kernel source, the compilers' versions and the target.

Numba's own cache watches a single file and misses closures, so it cannot serve these kernels.
"""

import contextlib
import functools
import hashlib
import importlib.resources
import os
import stat
import sys
from collections.abc import Callable, Iterator
from importlib.resources.abc import Traversable
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    """`$TILEQUANT_CACHE`, or `tilequant` in the user's cache folder.

    If others can write there, as in /tmp, it is a folder of this user's own inside that one.
    """
    defaults = {"darwin": "~/Library/Caches", "win32": "~/AppData/Local"}
    base = os.environ.get("XDG_CACHE_HOME") or defaults.get(sys.platform, "~/.cache")
    chosen = os.environ.get("TILEQUANT_CACHE") or os.path.join(base, "tilequant")
    path = Path(os.path.expanduser(chosen))
    with contextlib.suppress(OSError):
        if not _is_trusted(path.stat()):
            return path / f"user-{os.geteuid()}"
    return path


def _is_trusted(status: os.stat_result) -> bool:
    """Whether only this user or root can write it. What is in the cache runs as this user."""
    if sys.platform == "win32":  # which has access lists, and no such owners or modes
        return True
    is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return status.st_uid in (0, os.geteuid()) and not is_shared


def _modules(package: Traversable, prefix: str = "") -> Iterator[tuple[str, bytes]]:
    """The name and bytes of each module, in a folder or a zip, as source or as bytecode alone."""
    for entry in sorted(package.iterdir(), key=lambda entry: entry.name):
        if entry.is_dir() and entry.name != "__pycache__":
            yield from _modules(entry, f"{prefix}{entry.name}/")
        elif entry.name.endswith((".py", ".pyc")):
            yield prefix + entry.name, entry.read_bytes()


@functools.cache
def _source_digest() -> bytes | None:
    """None if the modules cannot be read, as in a frozen application."""
    total, names = hashlib.sha256(), set()
    with contextlib.suppress(OSError):
        for name, content in _modules(importlib.resources.files("tilequant_kernels")):
            total.update(name.encode() + hashlib.sha256(content).digest())
            names.add(name.removesuffix("c"))
        if "jit/cache.py" in names:
            return total.digest()
    return None


def digest(key: object) -> str:
    """A name for `repr(key)` under today's kernel source."""
    return hashlib.sha256((_source_digest() or b"") + repr(key).encode()).hexdigest()[:32]


def cached(key: object, build: Callable[[], bytes]) -> bytes:
    """The result of `build`, stored under `key`. A broken cache costs only time."""
    path = folder() / digest(key)
    # With no home to expand, the path would be relative to wherever the process was started.
    if _source_digest() is None or path.parts[0].startswith("~"):
        return build()
    with contextlib.suppress(OSError):
        if (code := _read(path)) is not None:
            return code
    code = build()
    with contextlib.suppress(OSError):
        _write(path, code)
    return code


def _checksum(path: Path, code: bytes) -> bytes:
    """It covers the name too, so that one kernel's file cannot pass for another's."""
    return hashlib.sha256(path.name.encode() + code).digest()


def _read(path: Path) -> bytes | None:
    if not _is_trusted(path.parent.stat()):
        return None
    with path.open("rb") as file:
        if not _is_trusted(os.fstat(file.fileno())):
            return None
        checksum, code = file.read(_CHECKSUM_BYTES), file.read()
    return code if checksum == _checksum(path, code) else None


def _write(path: Path, code: bytes) -> None:
    """Others may read it, if the umask allows, so that root can warm the cache of an image."""
    path.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
    if not _is_trusted(path.parent.stat()):
        return
    draft = path.with_suffix(f".{os.urandom(8).hex()}")
    try:
        with open(draft, "xb", opener=functools.partial(os.open, mode=0o644)) as file:
            file.write(_checksum(path, code) + code)
        draft.replace(path)  # which is atomic, so processes that race each see a whole file
    finally:
        draft.unlink(missing_ok=True)
