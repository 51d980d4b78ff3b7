"""Which reference transcript belongs to which recording."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from voxgate.audio.folders import SUFFIXES, Recording, files_within
from voxgate.errors import VoxgateError, some
from voxgate.parity.quality.tables import LIBRISPEECH_SUFFIX, Line, read_lines, read_text

_TABLES = ("metadata.csv", "metadata.tsv", "metadata.jsonl")
_NO_TEXT = re.compile(r"|#N/A|#[A-Z/0]+[!?]")  # a spreadsheet's error, such as #NAME?
Parts = tuple[str, ...]


@dataclass(frozen=True)
class References:
    origins: list[Path] = field(default_factory=list)
    texts: dict[Path, str] = field(default_factory=dict)  # by recording
    unmatched: list[str] = field(default_factory=list)  # the files that they name, and that were not given


@dataclass(frozen=True)
class _Reference:
    line: Line
    origin: Path

    @property
    def path(self) -> Path:
        return self.origin.parent / self.line.file.replace("\\", "/")

    @property
    def shortest_ending(self) -> int:
        """How many of its path's last parts a recording must share: all if that file exists, or any folder it names."""
        if os.path.isfile(self.path):
            return len(_parts(self.path))
        return 1 if self.path.parent == self.origin.parent else 2

    @property
    def is_empty(self) -> bool:
        return bool(_NO_TEXT.fullmatch(self.line.text.strip()))


def _parts(path: Path) -> Parts:
    """Without the suffix, since people convert their audio and keep the table; and as any file system spells it."""
    plain = Path(unicodedata.normalize("NFC", os.path.abspath(path)).casefold())
    return (plain.with_suffix("") if plain.suffix in SUFFIXES else plain).parts


def _is_list(path: Path) -> bool:
    return path.name.lower() in _TABLES or path.name.lower().endswith(LIBRISPEECH_SUFFIX)


def _read(path: Path) -> Iterator[_Reference]:
    return (_Reference(line, path) for line in read_lines(path))


def _found_among(paths: Sequence[Path], recordings: Sequence[Recording]) -> Iterator[_Reference]:
    """From the lists among these files, or if there are none from the `.txt` files that bear a recording's name."""
    if lists := list(filter(_is_list, paths)):
        yield from (reference for path in lists for reference in _read(path))
        return
    names = {_parts(recording.path)[-1] for recording in recordings}
    for path in paths:
        if path.suffix.lower() == ".txt" and _parts(path.with_suffix(""))[-1] in names:
            yield _Reference(Line(path.stem, read_text(path)), path)


def _beside(recording: Path) -> list[Path]:
    texts = (recording.with_suffix(".txt"), recording.with_name(f"{recording.name}.txt"))
    return [path for path in texts if path.is_file()]


def _gathered(given: Path | None, audio: Sequence[Path], recordings: Sequence[Recording]) -> list[_Reference]:
    if given and not given.is_dir():
        return list(_read(given))
    found = (files_within(path) if path.is_dir() else _beside(path) for path in ([given] if given else audio))
    return list(_found_among(list(dict.fromkeys(path for paths in found for path in paths)), recordings))


def _by_ending(references: Sequence[_Reference], recordings: Sequence[Recording]) -> dict[Parts, list[_Reference]]:
    """Under each ending of its path."""
    names, index = {_parts(recording.path)[-1] for recording in recordings}, defaultdict(list)
    for reference in references:
        if (parts := _parts(reference.path))[-1] in names:
            for start in range(len(parts) + 1 - reference.shortest_ending):
                index[parts[start:]].append(reference)
    return index


def _matched(references: Sequence[_Reference], recordings: Sequence[Recording]) -> dict[_Reference, Recording]:
    """Each goes to the recording whose path ends most like its own."""
    index, claims = _by_ending(references, recordings), defaultdict[_Reference, list[tuple[int, Recording]]](list)
    for recording in recordings:
        parts = _parts(recording.path)
        ending = next((parts[start:] for start in range(len(parts)) if parts[start:] in index), ())
        for reference in index.get(ending, ()):
            claims[reference].append((len(ending), recording))
    matched = {}
    for reference, rivals in claims.items():
        longest = max(length for length, _ in rivals)
        closest = [recording for length, recording in rivals if length == longest]
        closest = [one for one in closest if one.path.name == reference.path.name] or closest
        if len(closest) > 1:
            could = some(str(recording.path) for recording in closest)
            raise VoxgateError(
                f"{reference.line.file} in {reference.origin} could be any of {could}. Give its path there."
            )
        matched[reference] = closest[0]
    return matched


def find_references(given: Path | None, audio: Sequence[Path], recordings: Sequence[Recording]) -> References:
    """`given` is a list, or a folder to look in. Without it, any are taken that lie with the `audio`."""
    gathered = _gathered(given, audio, recordings)
    references = [reference for reference in gathered if not reference.is_empty]
    matched, texts = _matched(references, recordings), dict[Path, str]()
    for reference, recording in matched.items():
        if texts.setdefault(recording.path, reference.line.text).split() != reference.line.text.split():
            raise VoxgateError(f"{recording.path} has two different references, one in {reference.origin}. Keep one.")
    if given and not texts:
        named = f", such as {references[0].path}," if references else ""
        raise VoxgateError(
            f"No reference in {given}{named} is for one of the recordings, such as {recordings[0].path}."
        )
    unmatched = [reference.line.file for reference in references if reference not in matched]
    return References(list(dict.fromkeys(reference.origin for reference in gathered)), texts, unmatched)
