"""Which recording a reference is for.

A reference is for the file that it names. But people move their recordings, and convert them to other formats, and keep
the list. So the suffix does not count, and a folder that is no longer there may stand for one that is. That takes two
folders whose paths end more alike than either does with any other, so that a reference whose own recording is missing
never goes to a namesake.
"""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PureWindowsPath

from voxgate.audio.folders import SUFFIXES
from voxgate.comparison.tables import Line
from voxgate.errors import VoxgateError, some

Parts = tuple[str, ...]


def _plain(path: Path) -> Parts:
    """As any file system spells it."""
    return Path(unicodedata.normalize("NFC", os.path.normpath(path)).casefold()).parts


def _folder(path: Path) -> Parts:
    return _plain(path.absolute())[:-1]


def stem(path: Path) -> str:
    name = Path(unicodedata.normalize("NFC", path.name).casefold())
    return name.stem if name.suffix in SUFFIXES else name.name


@dataclass(frozen=True)
class Reference:
    line: Line
    origin: Path  # the file that holds it
    top: Path  # the folder in which that was found, or else its own

    @cached_property
    def _written(self) -> Path:
        return Path(self.line.file.replace("\\", "/"))

    @property
    def _is_absolute(self) -> bool:
        return self._written.is_absolute() or PureWindowsPath(self.line.file).is_absolute()

    @cached_property
    def path(self) -> Path:
        return self.origin.parent / self._written

    @cached_property
    def stated_folders(self) -> Parts:
        """Those that may have moved with the recording."""
        stated = self._written if self._is_absolute else self.origin.parent.relative_to(self.top) / self._written
        return tuple(part for part in _plain(stated)[:-1] if part != "..")

    @property
    def required_folders(self) -> int:
        """How many of its last folders a recording must share. An absolute path is from anywhere."""
        written = [part for part in _plain(self._written)[:-1] if part not in ("..", "/")]
        return min(len(written), 1) if self._is_absolute else len(written)

    @property
    def is_in_place(self) -> bool:
        """Whether the file or the folder that it names is there."""
        return os.path.isfile(self.path) or (self.required_folders > 0 and os.path.isdir(self.path.parent))


def _endings(folders: Iterable[Parts]) -> set[Parts]:
    return {folder[start:] for folder in set(folders) for start in range(len(folder) + 1)}


def _longest_ending(folder: Parts, among: Collection[Parts]) -> Parts:
    return next((folder[start:] for start in range(len(folder)) if folder[start:] in among), ())


def _moved(references: Sequence[Reference], recordings: Sequence[Path]) -> Iterable[tuple[Reference, list[Path]]]:
    """Each reference whose folder is gone, with the recordings that it could be for."""
    own_endings = _endings(map(_folder, recordings))
    stated_endings = _endings(reference.stated_folders for reference in references)
    by_stem, by_ending = defaultdict[str, list[Path]](list), defaultdict[tuple[Parts, str], list[Path]](list)
    for recording in recordings:
        by_stem[stem(recording)].append(recording)
        by_ending[_longest_ending(_folder(recording), stated_endings), stem(recording)].append(recording)
    named = [reference for reference in references if stem(reference.path) in by_stem]
    settled = set(map(_folder, recordings))
    doubted = {_folder(reference.path) for reference in named} - settled
    for reference in references if doubted else ():
        if (folder := _folder(reference.path)) in doubted and reference.is_in_place:
            doubted.remove(folder)
    for reference in named:
        ending = _longest_ending(reference.stated_folders, own_endings)
        if _folder(reference.path) in doubted and len(ending) >= reference.required_folders:
            name = stem(reference.path)
            yield reference, by_ending[ending, name] if reference.stated_folders else by_stem[name]


def _only(reference: Reference, candidates: Sequence[Path]) -> Path:
    closest = [path for path in candidates if path.name == reference.path.name] or candidates
    if len(closest) > 1:
        could = some(map(str, closest))
        raise VoxgateError(f"{reference.line.file} in {reference.origin} could be any of {could}. Give its path there.")
    return closest[0]


def match(references: Sequence[Reference], recordings: Sequence[Path], may_move: bool) -> dict[Reference, Path]:
    """Unless they `may_move`, a list's recordings must lie in its own folder or below it."""
    in_place = defaultdict[tuple[Parts, str], list[Path]](list)
    for recording in recordings:
        in_place[_folder(recording), stem(recording)].append(recording)
    matched = {}
    for reference in references:
        if candidates := in_place.get((_folder(reference.path), stem(reference.path))):
            matched[reference] = _only(reference, candidates)
    taken = set(matched.values())
    for reference, candidates in _moved(references, recordings):
        home = _folder(reference.origin)
        free = [path for path in candidates if path not in taken and (may_move or _folder(path)[: len(home)] == home)]
        if free:
            matched[reference] = _only(reference, free)
    return matched
