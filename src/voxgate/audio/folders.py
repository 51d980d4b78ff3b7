"""The recordings among some files and folders."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from voxgate.errors import VoxgateError

_AUDIO = "wav wave w64 rf64 flac mp3 mp2 ogg oga opus spx m4a m4b aac ac3 wma aif aiff aifc au caf amr wv ape sph mka"
_VIDEO = "mp4 m4v mov mkv webm avi wmv flv mpg mpeg ts mts m2ts 3gp ogv"
SUFFIXES = frozenset(f".{suffix}" for suffix in f"{_AUDIO} {_VIDEO}".split())


@dataclass(frozen=True)
class Recording:
    path: Path
    name: str  # its path within the folder that was given, or else its own name


def files_within(folder: Path) -> Iterator[Path]:
    """At any depth, in order, less the hidden ones. macOS leaves one beside each file that it copies."""
    for home, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(home, name) for name in sorted(names) if not name.startswith("."))


def _within(folder: Path) -> list[Recording]:
    paths = [path for path in files_within(folder) if path.suffix.lower() in SUFFIXES]
    if not paths:
        raise VoxgateError(f"{folder} holds no recordings: no file in it ends in .wav, .mp3, .flac or the like.")
    return [Recording(path, path.relative_to(folder).as_posix()) for path in paths]


def find_recordings(paths: Iterable[str | Path]) -> list[Recording]:
    """A file that is named itself is taken whatever its suffix."""
    given = map(Path, paths)
    return [found for path in given for found in (_within(path) if path.is_dir() else [Recording(path, path.name)])]
