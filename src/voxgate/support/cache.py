"""A cache keyed by content, safe to share between processes and to delete between runs."""

import errno
import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import xxhash
from filelock import FileLock

import voxgate
from voxgate.errors import VoxgateError
from voxgate.support import disks
from voxgate.support.snapshots import require_same_inputs

KEPT_DAYS = 14
OTHER_DISK = "point VOXGATE_CACHE at another disk"
_SEAL = ".voxgate-entry"  # empty while the entry is built, and then the digest of its files
_PACKAGE = Path(voxgate.__file__).parent
_SHARED = ("api.py", "audio", "errors.py", "files", "model", "request.py", "support")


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
    shared = [_PACKAGE / name for name in _SHARED]
    found = [path for home in sorted([*shared, *folders]) for path in (home, *sorted(home.rglob("*")))]
    return digest_files(path for path in found if path.is_file() and "__pycache__" not in path.parts)


def holds(path: Path) -> bool:
    return path.resolve().is_relative_to(root().resolve())


def _why_unwritable(error: Exception) -> str | None:
    """What is wrong with the cache, if that caused the error."""
    if not isinstance(error, OSError):
        return None
    if error.errno in disks.NO_ROOM or (not error.errno and disks.is_full(root())):  # NumPy's short write has none
        return "its disk is full"
    is_refused = error.errno in (errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.EEXIST)
    # To create the cache, its parents are created too.
    is_ours = error.filename and (holds(Path(error.filename)) or root().is_relative_to(error.filename))
    return str(error.strerror).lower() if is_refused and is_ours else None


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if reason := _why_unwritable(error):
            raise VoxgateError(
                f"The cache in {root()} cannot be written: {reason}. "
                "Point VOXGATE_CACHE at a folder that you can write to, on a disk with room."
            ) from error
        raise


def _lock_file(name: str) -> FileLock:
    return FileLock(root() / "locks" / digest(name))


@contextmanager
def lock(name: str) -> Iterator[None]:
    """Only one process at a time holds the lock of a name."""
    with _writing():
        (root() / "locks").mkdir(parents=True, exist_ok=True)
        held = _lock_file(name).acquire()
    with held:
        yield


def _content(folder: Path) -> bytes:
    files = sorted(path for path in folder.rglob("[!.]*") if path.is_file())
    return digest_files(files).encode()


def _is_whole(folder: Path) -> bool:
    try:
        return (folder / _SEAL).read_bytes() == _content(folder)
    except OSError:
        return False


def _mark_used(folder: Path) -> None:
    (folder / _SEAL).touch()
    _drop_unused(root())


def find(kind: str, key: str) -> Path | None:
    """The folder for `key`, if it has been built and is unchanged."""
    folder = root() / kind / key
    if not _is_whole(folder):
        return None
    with _writing():
        _mark_used(folder)
    return folder


def _build(folder: Path, build: Callable[[Path], object]) -> None:
    _drop_unused(root())  # first, to make room
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    try:
        with _writing():  # here, because a disk that was full has room again once the folder is removed
            (folder / _SEAL).touch()
            build(folder)
            require_same_inputs()  # or else the key is that of other bytes
            (folder / _SEAL).write_bytes(_content(folder))
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def entry(kind: str, key: str, build: Callable[[Path], object]) -> Path:
    """The folder for `key`, which `build` fills if no process has yet, or if it has changed since."""
    folder = root() / kind / key
    with lock(key), _writing():
        if not _is_whole(folder):
            _build(folder, build)
        _mark_used(folder)
    return folder


def _is_abandoned(seal: Path) -> bool:
    found = seal.stat()
    return not found.st_size or time.time() - found.st_mtime > KEPT_DAYS * 86400


@cache  # once a process
def _drop_unused(home: Path) -> None:
    """Old entries, and those that a killed process left unfinished. A folder without a seal is not ours."""
    for seal in home.glob(f"*/*/{_SEAL}"):
        with suppress(OSError):  # it is in use, or gone already
            if not _is_abandoned(seal):
                continue
            with _lock_file(seal.parent.name).acquire(blocking=False) as held:
                if _is_abandoned(seal):  # another process may have finished it meanwhile
                    shutil.rmtree(seal.parent)
                    Path(held.lock_file).unlink()
