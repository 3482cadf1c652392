"""The cache's folder, whom it trusts, and its key in installs that have no source files."""

import compileall
import errno
import os
import shutil
import stat
from pathlib import Path

import pytest

import tilequant_kernels
from support import run_python
from tilequant_kernels.jit import cache

posix = pytest.mark.skipif(os.name != "posix", reason="needs owners and modes")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEQUANT_CACHE", str(tmp_path / "cache"))
    before = os.umask(0o022)
    yield tmp_path / "cache"
    os.umask(before)


def lookup(built, key="key"):
    """What the cache has, or else `built`."""
    return cache.cached(key, lambda: built)


@posix
def test_a_tilde_is_expanded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TILEQUANT_CACHE", "~/x")
    assert lookup(b"first") == lookup(b"second") == b"first"
    assert cache.folder() == tmp_path / "home/x"
    monkeypatch.setenv("TILEQUANT_CACHE", "~no-such-user/x")
    assert (lookup(b"first"), lookup(b"second")) == (b"first", b"second")
    assert os.listdir(tmp_path) == ["home"]


@posix
@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o755), (0, 0o755), (0o077, 0o700)])
def test_others_may_read_it_if_the_umask_allows_but_never_write(folder, umask, mode):
    os.umask(umask)
    lookup(b"code")
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())]
    assert modes == [mode, mode & 0o666]


@posix
def test_roots_cache_is_trusted_and_another_users_is_not(folder, monkeypatch):
    lookup(b"warmed")
    is_roots = os.geteuid() == 0
    monkeypatch.setattr(os, "geteuid", lambda: 54321)
    if is_roots:
        assert lookup(b"built") == b"warmed"
        for path in (folder, *folder.iterdir()):
            os.chown(path, 12345, -1)
    assert lookup(b"built") == b"built"


@posix
@pytest.mark.parametrize("mode", [0o777, 0o1777, 0o775])
def test_a_folder_that_others_can_write_gets_a_private_one_inside(folder, mode):
    lookup(b"left by a stranger")
    folder.chmod(mode)
    assert lookup(b"ours") == lookup(b"again") == b"ours"
    assert cache.folder().parent == folder
    cache.folder().chmod(mode)
    assert lookup(b"again") == b"again"


@posix
def test_a_file_that_others_can_write_is_replaced(folder):
    lookup(b"old")
    (folder / cache.digest("key")).chmod(0o666)
    assert lookup(b"new") == lookup(b"newer") == b"new"


def test_one_kernels_file_cannot_pass_for_anothers(folder):
    lookup(b"other", "other key")
    (folder / cache.digest("other key")).rename(folder / cache.digest("key"))
    assert lookup(b"right") == b"right"


FULL_DISK = """
import resource
from tilequant_kernels.jit import cache
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
print(*(len(cache.cached(size, lambda: bytes(size))) for size in (1000, 1 << 20)))
"""


@posix
def test_a_full_disk_leaves_no_litter(folder):
    assert run_python(FULL_DISK).split() == ["1000", str(1 << 20)]
    assert not os.listdir(folder)


def test_a_failed_rename_leaves_no_litter(folder, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", refuse)
    assert lookup(b"code") == b"code"
    assert not os.listdir(folder)


VERSION = """
from tilequant_kernels.codec.release import NAME
from tilequant_kernels.jit import cache
import sys
print(cache.cached("key", lambda: f"{NAME} {sys.argv[1]}".encode()).decode())
"""


@pytest.mark.parametrize("form", ["zip", "bytecode", "zip of bytecode"])
def test_two_versions_without_source_files_each_get_their_own_code(folder, tmp_path, form):
    installs = {}
    for name in "old", "new":
        package = tmp_path / name / "tilequant_kernels"
        source = Path(tilequant_kernels.__file__).parent / "jit"
        shutil.copytree(source, package / "jit", ignore=shutil.ignore_patterns("__pycache__"))
        (package / "codec").mkdir()
        (package / "__init__.py").touch()
        (package / "codec/__init__.py").touch()
        (package / "codec/release.py").write_text(f"NAME = {name!r}")
        if "bytecode" in form:
            compileall.compile_dir(package, quiet=1, legacy=True)
            for path in list(package.rglob("*.py")):
                path.unlink()
        root = package.parent
        installs[name] = shutil.make_archive(root, "zip", root) if "zip" in form else root

    def run(name, turn):
        return run_python(VERSION.replace("sys.argv[1]", str(turn)), first_on_path=[installs[name]])

    assert [run("old", 1), run("new", 2), run("old", 3)] == ["old 1", "new 2", "old 1"]


def test_nothing_is_cached_if_the_modules_cannot_be_read(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_source_digest", cache._source_digest.__wrapped__)
    monkeypatch.setattr(cache.importlib.resources, "files", lambda package: tmp_path)
    assert (lookup(b"first"), lookup(b"second")) == (b"first", b"second")
