"""Compiled code on disk, keyed by all kernel source, the compilers' versions and the target.

Numba's own cache watches a single file and misses closures, so it cannot serve these kernels.
"""

import contextlib
import functools
import hashlib
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    """`$TILEQUANT_CACHE`, or `tilequant` in the user's cache folder."""
    if chosen := os.environ.get("TILEQUANT_CACHE"):
        return Path(chosen)
    defaults = {"darwin": "~/Library/Caches", "win32": "~/AppData/Local"}
    base = os.environ.get("XDG_CACHE_HOME") or defaults.get(sys.platform, "~/.cache")
    return Path(os.path.expanduser(base), "tilequant")


@functools.cache
def _source_digest() -> bytes:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).digest()


def digest(key: object) -> str:
    """A name for `repr(key)` under today's kernel source."""
    return hashlib.sha256(_source_digest() + repr(key).encode()).hexdigest()[:32]


def cached(key: object, build: Callable[[], bytes]) -> bytes:
    """The result of `build`, stored under `key`. A broken cache costs only time."""
    path = folder() / digest(key)
    if path.parts[0] == "~":  # no home: never load code from wherever the process was started
        return build()
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if checksum == hashlib.sha256(code).digest():
            return code
    code = build()
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Renaming is atomic, so processes that race each see a whole file.
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
            draft.write(hashlib.sha256(code).digest() + code)
        os.replace(draft.name, path)
    return code
