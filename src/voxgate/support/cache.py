"""A cache keyed by content, safe to share between processes and to delete between runs."""

import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

import xxhash
from filelock import FileLock

import voxgate

KEPT_DAYS = 14
_SEAL = ".voxgate-entry"  # empty while the entry is built, and then the digest of its files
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


def digest_content(path: Path) -> str:
    """The same under any name."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


@cache
def digest_code(*folders: Path) -> str:
    """A digest of the shared modules and these folders: between releases, a version number would not change."""
    shared = [path for path in _PACKAGE.iterdir() if path.name not in _NOT_SHARED]
    found = [path for home in sorted([*shared, *folders]) for path in (home, *sorted(home.rglob("*")))]
    return digest_files(path for path in found if path.is_file() and "__pycache__" not in path.parts)


def lock(name: str) -> FileLock:
    (root() / "locks").mkdir(parents=True, exist_ok=True)
    return FileLock(root() / "locks" / digest(name))


def _content(folder: Path) -> bytes:
    files = sorted(path for path in folder.rglob("[!.]*") if path.is_file())
    return digest_files(files).encode()


def _is_whole(folder: Path) -> bool:
    try:
        return (folder / _SEAL).read_bytes() == _content(folder)
    except OSError:
        return False


def find(kind: str, key: str) -> Path | None:
    """The folder for `key`, if it has been built and is unchanged."""
    folder = root() / kind / key
    if not _is_whole(folder):
        return None
    (folder / _SEAL).touch()
    return folder


def entry(kind: str, key: str, build: Callable[[Path], object]) -> Path:
    """The folder for `key`, which `build` fills if no process has yet, or if it has changed since."""
    folder = root() / kind / key
    with lock(key):
        if not _is_whole(folder):
            _drop_unused(folder.parent)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            try:
                (folder / _SEAL).touch()
                build(folder)
                (folder / _SEAL).write_bytes(_content(folder))
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
        (folder / _SEAL).touch()
    return folder


@cache  # once a process
def _drop_unused(shelf: Path) -> None:
    """Old entries, and those that a killed process left unfinished. A folder without a seal is not ours."""
    for seal in shelf.glob(f"*/{_SEAL}"):
        with suppress(OSError), lock(seal.parent.name).acquire(blocking=False):  # in use, or gone already
            found = seal.stat()
            if not found.st_size or time.time() - found.st_mtime > KEPT_DAYS * 86400:
                shutil.rmtree(seal.parent)
                Path(lock(seal.parent.name).lock_file).unlink()
