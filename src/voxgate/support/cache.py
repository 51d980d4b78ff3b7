"""A cache keyed by content, safe to share between processes and to delete between runs."""

import os
import shutil
import time
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

import xxhash
from filelock import FileLock

import voxgate

KEPT_DAYS = 14
_PACKAGE = Path(voxgate.__file__).parent
_NOT_SHARED = ("cli", "convert", "fixtures", "parity", "runtime")


def root() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("VOXGATE_CACHE") or home / "voxgate").absolute()


def digest(*parts: object) -> str:
    """A digest of values whose `repr` is their content."""
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


def digest_files(paths: Iterable[Path]) -> str:
    hasher = xxhash.xxh3_128()
    for path in paths:
        hasher.update(repr((path.name, path.stat().st_size)).encode())
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                hasher.update(block)
    return hasher.hexdigest()


@cache
def digest_code(*folders: Path) -> str:
    """A digest of the shared modules and these folders: between releases, a version number would not change."""
    shared = [path for path in _PACKAGE.iterdir() if path.name not in _NOT_SHARED]
    found = [path for home in sorted([*shared, *folders]) for path in (home, *sorted(home.rglob("*")))]
    return digest_files(path for path in found if path.is_file() and "__pycache__" not in path.parts)


def lock(name: str) -> FileLock:
    (root() / "locks").mkdir(parents=True, exist_ok=True)
    return FileLock(root() / "locks" / digest(name))


def entry(kind: str, key: str, build: Callable[[Path], object]) -> Path:
    """The folder for `key`, which `build` fills if no process has yet."""
    folder = root() / kind / key
    with lock(key):
        if not folder.exists():
            _drop_unused(folder.parent)
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            try:
                build(partial)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
        folder.touch()
    return folder


def _drop_unused(shelf: Path) -> None:
    for folder in shelf.glob("[0-9a-f]" * 32 + "*"):
        try:
            if time.time() - folder.stat().st_mtime > KEPT_DAYS * 86400:
                shutil.rmtree(folder.rename(folder.with_suffix(".dropped")))
        except FileNotFoundError:  # another process was quicker
            continue
