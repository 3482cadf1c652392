"""Replaces the model in a folder once the new one is whole, and leaves the folder's other files."""

import contextlib
import os
import secrets
import shutil
import signal
import threading
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from . import folders
from .saving import copy_access

CONFIG, WHOLE, INDEX = "config.json", "model.safetensors", f"model{folders.INDEX}"
_SHARDS = "model-[0-9]*-of-[0-9]*.safetensors"
_LARGEST_COMPANION = 10**8  # bytes; the largest tokenizers have a third of that
_NOT_COMPANIONS = (
    ".*", CONFIG, *folders.OTHER_CONFIGS, "adapter_config.json", "*.index.json", "*.safetensors",
    "*.gguf", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.h5", "*.msgpack", "*.ot", "*.onnx*",
    "*.tflite", "*.npz",
)  # fmt: skip
_SUBFOLDERS = "additional_chat_templates", "[0-9]_*"  # the latter are sentence-transformers'
# These must be the new model's. Any other file that the target has, such as a README, is kept.
_READ_BY_LOADERS = (
    "*token*.json", "*_config.json", "vocab.*", "merges.txt", "chat_template.*", "*.model", "*.spm",
    "*.tiktoken", "tekken.json", "normalizer.json", "modules.json", "modeling_*.py",
    "configuration_*.py", "tokenization_*.py", "*processing_*.py", "*/*",
)  # fmt: skip
# Those of the old model would override the new one's, even where that has none.
_STALE = (
    "tokenizer.json", "tokenizer.model", "tokenizer_config.json", "added_tokens.json",
    "special_tokens_map.json", "vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja",
    "chat_template.json", "generation_config.json",
)  # fmt: skip
_ENDINGS = [one for one in signal.Signals if one.name in ("SIGINT", "SIGTERM", "SIGHUP")]


def require_folder(target: Path) -> None:
    if target.is_dir():
        return
    if os.path.lexists(target) or target.suffix.lower() in (".gguf", ".safetensors"):
        raise ValueError(f"{target} names a file, but this layout is a whole folder.")
    if not target.parent.is_dir():
        raise ValueError(f"{target}: the folder {target.parent} does not exist.")


def copy_companions(source: Path, draft: Path, target: Path) -> None:
    """The tokenizer and the other small files. Links are followed, out of Hugging Face's cache."""
    if target.exists() and source.samefile(target):
        return
    paths = [path for path in source.iterdir() if not _matches(path.name, _NOT_COMPANIONS)]
    inner = (path for pattern in _SUBFOLDERS for path in source.glob(f"{pattern}/[!.]*"))
    for path in (*paths, *inner):
        name = path.relative_to(source).as_posix()
        is_wanted = _matches(name, _READ_BY_LOADERS) or not os.path.lexists(target / name)
        if is_wanted and path.is_file() and path.stat().st_size <= _LARGEST_COMPANION:
            (draft / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, draft / name)


def other_weights(folder: Path) -> list[Path]:
    """The safetensors files that replacing the model will leave."""
    return sorted(set(folder.glob("*.safetensors")) - set(_old_weights(folder)))


@contextlib.contextmanager
def replacing_model(target: Path, source: Path) -> Iterator[Path]:
    """An empty folder, whose files take the place of the model in `target` if all goes well."""
    require_folder(target)
    exists, token = target.is_dir(), secrets.token_hex(4)
    # Inside the target, so that renames stay on its file system even if it is a mount point.
    draft = (target if exists else target.parent) / f".model.{token}.partial"
    try:
        draft.mkdir()
        yield draft
        for name in _files_in(draft):
            with (draft / name).open("r+b") as file:
                if (target / name).is_file():
                    copy_access(target / name, file)
                    os.utime(draft / name)
                os.fsync(file.fileno())
        if exists:
            with _signals_deferred():
                stale = () if source.samefile(target) else _STALE
                _exchange(draft, target, draft.with_suffix(".old"), stale)
        else:
            draft.rename(target)
    except OSError as error:
        if error.errno and error.filename in (None, str(draft)):
            raise OSError(error.errno, error.strerror, str(target)) from None
        raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _exchange(draft: Path, target: Path, attic: Path, stale: tuple[str, ...]) -> None:
    """Several files cannot be renamed at once, so the old ones wait in `attic` until all is done.

    The config leaves first and comes last. So even a kill between two renames leaves no mixture
    that transformers or vLLM would load.
    """
    new = sorted(_files_in(draft), key=lambda name: name == CONFIG)
    names = dict.fromkeys([CONFIG, *(path.name for path in _old_weights(target)), *stale, *new])
    old = [name for name in names if os.path.lexists(target / name)]
    if in_the_way := [name for name in old if (target / name).is_dir()]:
        raise ValueError(f"{target / in_the_way[0]} is a folder, where a file must go.")
    moves = [(target / name, attic / name) for name in old]
    moves += [(draft / name, target / name) for name in new]
    done = []
    try:
        for start, end in moves:
            end.parent.mkdir(parents=True, exist_ok=True)
            start.rename(end)
            done.append((start, end))
    except BaseException:
        for start, end in reversed(done):
            end.rename(start)
        shutil.rmtree(attic, ignore_errors=True)  # not reached if an old file failed to return
        raise
    shutil.rmtree(attic, ignore_errors=True)


def _old_weights(folder: Path) -> list[Path]:
    """Those that a loader would take for the model, and that could shadow the new ones."""
    paths = [folder / WHOLE, folder / INDEX, *folder.glob(_SHARDS)]
    with contextlib.suppress(ValueError, OSError):  # there is no index, or a broken one
        indexed = folders.Files.listed_in(folder / INDEX).shards
        paths += [path for path in indexed if path.suffix == ".safetensors"]
    return paths


@contextlib.contextmanager
def _signals_deferred() -> Iterator[None]:
    """A mask would not do, since the kernels' threads would take the signal."""
    caught: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    endings = [one for one in _ENDINGS if is_main and signal.getsignal(one) is not None]
    handlers = {one: signal.signal(one, lambda number, _: caught.append(number)) for one in endings}
    try:
        yield
    finally:
        for one, handler in handlers.items():
            signal.signal(one, handler)
        for number in caught:
            signal.raise_signal(number)


def _files_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name.lower(), pattern) for pattern in patterns)
