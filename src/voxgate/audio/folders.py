"""The recordings among some files and folders."""

import os
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from voxgate.errors import VoxgateError

_AUDIO = "wav wave w64 rf64 flac mp3 mp2 ogg oga opus spx m4a m4b aac ac3 wma aif aiff aifc au caf amr wv ape sph mka"
_VIDEO = "mp4 m4v mov mkv webm avi wmv flv mpg mpeg ts mts m2ts 3gp ogv"
SUFFIXES = frozenset(f".{suffix}" for suffix in f"{_AUDIO} {_VIDEO}".split())


@dataclass(frozen=True)
class Found:
    """A file, or a place that could not be looked into."""

    path: Path
    name: str  # its path within the folder that was given, or else its own name
    problem: str | None = None  # why it cannot be read


def _problem(path: Path) -> str | None:
    """To open a named pipe would wait for good."""
    try:
        return None if stat.S_ISREG(path.stat().st_mode) else "it is not a plain file"
    except FileNotFoundError:
        return "it is a link to a file that is not there" if path.is_symlink() else "No such file or directory"
    except OSError as error:
        return error.strerror


def found_within(top: Path) -> Iterator[Found]:
    """At any depth, in order, less the hidden ones. macOS leaves one beside each file that it copies."""
    real_top, followed = top.resolve(), set[Path]()

    def is_new(folder: Path) -> bool:
        """A link may lead to what is found anyway, or round in a circle."""
        real = folder.resolve()
        leads_back = folder.is_symlink() and (real.is_relative_to(real_top) or real_top.is_relative_to(real))
        is_first = real not in followed and not leads_back
        followed.update([real] * is_first)
        return is_first

    def walk(folder: Path) -> Iterator[Found]:
        try:
            paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
        except OSError as error:
            yield Found(folder, f"{folder.relative_to(top)}/", f"this folder cannot be read: {error.strerror}")
            return
        folders = dict.fromkeys(filter(os.path.isdir, paths))
        yield from (Found(path, str(path.relative_to(top)), _problem(path)) for path in paths if path not in folders)
        for inner in filter(is_new, folders):
            yield from walk(inner)

    return walk(top)


def _may_be_recording(found: Found) -> bool:
    """A broken link without a suffix may have led to a folder of them."""
    is_lost_folder = found.name.endswith("/") or (not found.path.suffix and not os.path.exists(found.path))
    return is_lost_folder or found.path.suffix.lower() in SUFFIXES


def _recordings_within(folder: Path) -> list[Found]:
    if recordings := list(filter(_may_be_recording, found_within(folder))):
        return recordings
    raise VoxgateError(f"{folder} holds no recordings: no file in it ends in .wav, .mp3, .flac or the like.")


def find_recordings(paths: Iterable[str | Path], pipes: bool = False) -> list[Found]:
    """A file that is named itself is taken whatever its suffix. With `pipes`, it need not be a plain file either."""
    recordings = []
    for path in map(Path, paths):
        if os.path.isdir(path):
            recordings += _recordings_within(path)
        else:
            recordings.append(Found(path, path.name, None if pipes else _problem(path)))
    return recordings
